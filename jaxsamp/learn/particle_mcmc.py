"""Particle MCMC (Andrieu, Doucet and Holenstein, 2010): PMMH and particle Gibbs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp.core.arrays import PyTree, as_scalar, cast_like, require_like, select
from jaxsamp.core.compiled import hold
from jaxsamp.core.random import Key
from jaxsamp.core.status import Status, first_failure
from jaxsamp.filtering.history import Path, run_history
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.observations import prepare
from jaxsamp.filtering.run import run_filter
from jaxsamp.filtering.smoothing import draw_paths
from jaxsamp.filtering.step import Filter, as_filter
from jaxsamp.mcmc.continuous import as_lengths
from jaxsamp.mcmc.gibbs import Block, Position, Update
from jaxsamp.mcmc.kernel import (
    Info,
    Kernel,
    LogDensity,
    State,
    has_moved,
    info,
    is_broken,
    standing,
)
from jaxsamp.mcmc.metropolis import Metropolis
from jaxsamp.weights.resampling import Resampler

_BEYOND_LUCK = 8.0


def pmmh(
    model: StateSpaceModel,
    observations: PyTree,
    log_prior: LogDensity,
    *,
    num_particles: int,
    constraints: PyTree = None,
    step_size: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
) -> Kernel:
    """A kernel over a model's parameters: `metropolis`, on the filter's likelihood estimate.

    It is exact for any number of particles, and mixes best when the log-likelihood has an sd
    near 1. A proposal whose filter finds no support is rejected; any other failure is the chain's.

    Args:
        log_prior: a function of the parameters.
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
        step_size: as for `metropolis`; by default warm-up learns the steps.

    The other arguments are `particle_filter`'s.
    """
    _, observations, inputs = as_problem(model, None, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    step_size = as_lengths(step_size, "step_size")
    return _Marginal(
        hold(log_prior, "log_prior"), constraints, step_size, _held(settings), observations, inputs
    )


def _held(settings: Filter) -> Filter:
    """The settings with functions that own compiled code, as a kernel's do."""
    proposal, resampler = settings.proposal, settings.resampler
    return settings._replace(
        proposal=proposal and hold(proposal, "proposal"),
        resampler=hold(resampler, "resampler") if callable(resampler) else resampler,
    )


class _Marginal(Metropolis):
    settings: Filter
    observations: PyTree
    inputs: PyTree

    block_size = 1

    def target(self, position: PyTree, key: Any) -> tuple[jax.Array, jax.Array]:
        prior = as_scalar(self.log_density(position), "log_prior")
        result = run_filter(key, self.settings, position, self.observations, self.inputs)
        blameless = (prior == -jnp.inf) | (result.status == Status.ZERO_WEIGHTS.value)
        status = first_failure(
            {Status.INVALID_DENSITY: is_broken(prior)}, jnp.where(blameless, 0, result.status)
        )
        return prior + result.log_likelihood, status

    def is_flat(self, state: State) -> bool:
        return False

    def start(self, position: PyTree, key: Key) -> State:
        return self._note_prior(super().start(position, key))

    def attempt(self, noise: Any, state: State) -> tuple[State, Info, jax.Array]:
        state, happened, chance = super().attempt(noise, state)
        return self._note_prior(state), happened, chance

    def _note_prior(self, state: State) -> State:
        return state._replace(log_prior=as_scalar(self.log_density(state.position), "log_prior"))

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        # A new estimate at the same place would make the chain inexact: only the prior is renewed.
        # If another block has moved the parameters, there is no estimate to keep.
        new = self._note_prior(state)
        change = jnp.where(
            has_moved(state.position, position), jnp.nan, new.log_prior - state.log_prior
        )
        value = state.log_density + change
        return new._replace(log_density=value, status=standing(value, state.status))

    def resume(self, state: State, key: Key) -> State:
        # Luck cannot explain a far higher estimate: it is of other data, and blocks every move.
        state = super().resume(state, key)
        fresh = self.evaluate(state.position, state.inner, key).log_density
        is_stale = (fresh > -jnp.inf) & (state.log_density > fresh + _BEYOND_LUCK)
        return state._replace(log_density=jnp.where(is_stale, fresh, state.log_density))

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        if self.step_size is not None:
            return super().warm_up(key, state, step, num_warmup)
        # A lucky estimate blocks even the smallest steps, and tuning would shrink them to nothing.
        # So it is drawn afresh while tuning; the last tenth of warm-up is exact, and untuned.
        tuning = 10 * step < 9 * num_warmup
        fresh_key, key = jax.random.split(key)
        fresh = self.evaluate(state.position, state.inner, fresh_key).log_density
        state = state._replace(
            log_density=jnp.where(tuning & (fresh > -jnp.inf), fresh, state.log_density)
        )
        new = super().warm_up(key, state, step, num_warmup)
        return new._replace(tuning=select(tuning, new.tuning, state.tuning))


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
    """Redraw a path, `(initial, states)`, by particle Gibbs with ancestor sampling.

    It serves as a block of `gibbs`, or as an E step. It is exact with two particles or more.

    Args:
        params: gives the model's parameters from the position. By default they are its entry
            "params" if it has one, and otherwise the position itself.
        resampler: only "multinomial", the one scheme whose other draws ignore a pinned particle.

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
    return _PathUpdate(_held(settings), observations, inputs, params and hold(params, "params"))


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

    def _draw(self, key: Key, reference: Path | None) -> tuple[PyTree, jax.Array]:
        settings, inputs = self.update.settings, self.update.inputs
        forward_key, backward_key = jax.random.split(key)
        rows = prepare(self.update.observations, inputs)
        history = run_history(forward_key, settings, self.params, rows, reference)
        initial, states = draw_paths(
            backward_key, history, settings.model, self.params, inputs, 1, 0
        )[0]
        path = jax.tree.map(lambda x: x[0], initial), jax.tree.map(lambda x: x[:, 0], states)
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
        status = jnp.where(state.status != 0, state.status, status)
        return State(path, status), info(has_moved(old, path))
