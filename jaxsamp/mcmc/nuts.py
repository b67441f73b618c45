"""BlackJAX's No-U-Turn sampler, on our constraints and warm-up."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_count, as_scalar
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.extras import require
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree
from jaxsamp.mcmc.adaptation import Lesson, Stage, combine
from jaxsamp.mcmc.continuous import Continuous
from jaxsamp.mcmc.foreign import as_info
from jaxsamp.mcmc.kernel import NO_GRADIENT, Info, Kernel, State
from jaxsamp.mcmc.slice import Slice

# Warm-up opens with up to this many slice updates, in at most a tenth of its steps.
_OPENING = 2000


def nuts(
    log_density: LogDensity,
    *,
    constraints: PyTree = None,
    target_acceptance: float = 0.8,
    max_doublings: int = 10,
) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman, 2014), from BlackJAX. It needs the `nuts` extra.

    Warm-up learns the step size and a dense metric; above 100 variables, a diagonal one. A path
    that meets a density of NaN or -inf ends there, and counts as divergent.

    Args:
        log_density: a differentiable function of one position. It need not be normalised.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
        target_acceptance: what warm-up aims for. A higher one gives fewer divergences.
        max_doublings: of a path's length. Reaching it is counted in `num_capped`.
    """
    require("blackjax", "nuts")
    if not 0 < target_acceptance < 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, and got {target_acceptance}.")
    return _Nuts(
        as_function(log_density, "log_density"),
        constraints,
        float(target_acceptance),
        as_count(max_doublings, "max_doublings"),
    )


class _Nuts(Continuous):
    """See `nuts`. It takes unit steps under a unit metric, in multiples of the factor's columns."""

    target_acceptance: float
    max_doublings: int = static()

    block_size = 8

    def height(self, position: PyTree) -> jax.Array:
        return as_scalar(self.log_density(position), "log_density")

    def first_lengths(self, space: FreeSpace) -> jax.Array:
        return space.per_coordinate(space.size**-0.25)

    def reach(self, size: int) -> float:
        return 3 * size**0.25

    def move(self, noise: Key, state: State) -> tuple[State, Info]:
        return self._glide(noise, state, state.tuning.factor)[:2]

    def explore(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        # Far from the posterior, rounding alone changes the energy by too much for any path.
        num_steps = jnp.minimum(_OPENING // len(state.inner), stage.num_warmup // 10)
        return lax.cond(stage.step < num_steps, self._open, self._tune, key, state, stage)

    def _open(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        search = state.search._replace(factor=self.reach(len(state.inner)) * state.search.factor)
        kernel = Slice(self.log_density, self.constraints, 1.0, 100)
        new, lesson = kernel.explore(key, state._replace(search=search), stage)
        return new._replace(search=state.search), lesson

    def _tune(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        state, happened, moved, turned = self._glide(key, state, state.search.factor)
        # The change of slope over a move tells each column's length from the others', at any ratio.
        lengths = jnp.log(jnp.abs(moved / turned)) / 2
        lengths -= jnp.nan_to_num(lengths.mean(where=jnp.isfinite(lengths)))
        balance = jnp.where(stage.is_alone, jnp.clip(jnp.nan_to_num(lengths) / 4, -1, 1), 0)
        error = (happened.acceptance_rate - self.target_acceptance).astype(moved.dtype)
        return state, Lesson(moved, balance + error)

    def _glide(self, key: Key, state: State, factor: jax.Array) -> tuple[State, Info, Any, Any]:
        """A step, with how far it went along each column, and how the slope there changed."""
        sampler = require("blackjax.mcmc.nuts", "nuts")

        def log_density(multiples: jax.Array) -> jax.Array:
            free = state.inner + combine(factor, multiples)
            return self.evaluate(state.position, free).log_density

        def step() -> Any:
            start = sampler.init(jnp.zeros_like(state.inner), log_density)
            # A start on a kink, as zero is for a norm, would never be left.
            start = start._replace(logdensity_grad=jnp.nan_to_num(start.logdensity_grad))
            metric = jnp.ones_like(state.inner)
            kernel = sampler.build_kernel()
            return start, *kernel(key, start, log_density, 1.0, metric, self.max_doublings)

        start, end, found = without_gradient(step, NO_GRADIENT)
        free = state.inner + combine(factor, end.position)
        position = FreeSpace(self.constraints, state.position).constrain(free)
        capped = ~(found.is_turning | found.is_divergent)
        happened = as_info(found, end, False)._replace(num_capped=capped.astype(jnp.int32))
        new = state._replace(position=position, log_density=end.logdensity, inner=free)
        return new, happened, end.position, end.logdensity_grad - start.logdensity_grad
