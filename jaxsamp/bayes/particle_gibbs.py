"""Particle Gibbs with ancestor sampling (Lindsten, Jordan and Schön, 2014)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import require_like
from jaxsamp.core.status import either
from jaxsamp.core.trees import PyTree, cast_like, has_moved
from jaxsamp.filtering.history import Path
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.filtering.smoothing import draw_lineage
from jaxsamp.mcmc.gibbs import Block, Position, Update
from jaxsamp.mcmc.kernel import Info, Kernel, State, info
from jaxsamp.weights.resampling import Resampler


def path_update(
    model: StateSpaceModel,
    observations: PyTree,
    *,
    num_particles: int,
    params: Callable[[Position], PyTree] | None = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "multinomial",
    ess_threshold: float = 1.0,
) -> Update:
    """Redraw a path, `(initial, states)`, by conditional SMC with ancestor sampling.

    It serves as a block of `gibbs`, or as an E step. It is exact with two particles or more
    (Lindsten, Jordan and Schön, 2014).

    Args:
        params: gives the model's parameters from the position. By default they are its entry
            "params" if it has one, and otherwise the position itself.
        resampler: only "multinomial", the one scheme whose other draws ignore the reference path.

    The other arguments are `particle_filter`'s.
    """
    _, observations, inputs = as_problem(model, None, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    if settings.num_particles < 2:
        raise ValueError("path_update needs at least 2 particles, since one follows the old path.")
    if resampler != "multinomial":
        raise ValueError(
            f'Particle Gibbs is exact only with "multinomial" resampling, not {resampler!r}.'
        )
    return _PathUpdate(settings, observations, inputs, as_optional_function(params, "params"))


class _PathUpdate(Update):
    settings: Filter
    observations: PyTree
    inputs: PyTree
    params: Callable[[Position], PyTree] | None

    def kernel(self, position: Position, block: Block) -> Kernel:
        params = self.params(position) if self.params else position.get("params", position)
        return _PathKernel(self, params, block if isinstance(block, tuple) else None)


class _PathKernel(Kernel):
    update: _PathUpdate
    params: PyTree
    names: tuple[str, ...] | None
    """The names of the initial state and of the later ones, if the block holds them apart."""

    def log_density(self, path: PyTree) -> jax.Array:
        """The log density of the paths that the kernel draws, up to a constant."""
        update = self.update
        model = update.settings.model
        return model.log_joint(self.params, path, update.observations, update.inputs)

    def _draw(self, key: Key, reference: Path | None) -> tuple[PyTree, jax.Array]:
        update = self.update
        history, path = draw_lineage(
            key, update.settings, self.params, update.observations, update.inputs, reference
        )
        return dict(zip(self.names, path, strict=True)) if self.names else path, history.status

    def start(self, position: PyTree, key: Key) -> State:
        like = jax.eval_shape(lambda: self._draw(key, None)[0])
        require_like(like, position, "A path, which is the pair (initial, states),")
        return State(cast_like(position, like), jnp.zeros((), jnp.int32))

    def move(self, noise: Key, state: State) -> tuple[State, Info]:
        old = state.position
        path, status = self._draw(
            noise, tuple(old[name] for name in self.names) if self.names else old
        )
        status = either(state.status, status)
        return State(path, status), info(has_moved(old, path))
