"""The search for a rejection sampler's bound."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, as_key
from jaxsamp.core.arrays import as_count, as_floats
from jaxsamp.core.trees import LogDensity, PyTree, is_finite, is_float, only_where, select
from jaxsamp.direct.importance import as_target, log_ratio
from jaxsamp.distributions import tree
from jaxsamp.weights.logspace import failure_of, peak_of

_STARTS = 64
_ASCENT_STEPS = 300
_MARGIN = 0.01


def find_log_bound(
    key: Key, log_density: LogDensity, proposal: PyTree, *, num_samples: int = 16_384
) -> jax.Array:
    """A `log_bound` for `rejection_sample`: the largest log ratio found, and 1% more.

    The best of `num_samples` proposals are refined by gradient ascent. A search can miss a narrow
    peak; `rejection_sample` reports one that it meets. The result is NaN if a density is.
    """
    key = as_key(key)
    log_density = as_target(log_density, proposal)
    return _find_log_bound(key, log_density, proposal, size=as_count(num_samples, "num_samples"))


@compiled
def _find_log_bound(key: Key, log_density: LogDensity, proposal: PyTree, *, size: int) -> jax.Array:
    def height(x: PyTree) -> jax.Array:
        return log_ratio(log_density, proposal, x)[0]

    def search() -> jax.Array:
        group = -(-size // _STARTS)
        pilot, heights = tree.sample_each(
            key, lambda _: proposal, None, group * _STARTS, lambda _, __, x: (x, height(x))
        )
        # The best of each group, and not of all, so that more than one mode is climbed.
        best = heights.reshape(_STARTS, group).argmax(1) + group * jnp.arange(_STARTS)
        scales = jax.tree.map(lambda x: _spread(as_floats(x[:256])[0]), pilot)
        peak = peak_of(heights)
        top = jnp.maximum(peak, jax.vmap(lambda x: climb(x, scales))(take(pilot, best)).max())
        return only_where(failure_of(peak) == 0, top + _MARGIN)

    def climb(start: PyTree, scales: PyTree) -> jax.Array:
        def at(shift: PyTree) -> jax.Array:
            moved = jax.tree.map(
                lambda x, s, d: x + s * d if is_float(x) else x, start, scales, shift
            )
            return height(moved)

        optimizer = optax.adam(optax.exponential_decay(0.1, _ASCENT_STEPS, 1e-4), b1=0.5, b2=0.9)

        def step(state: Any, _: None) -> tuple[Any, jax.Array]:
            shift, safe, memory = state
            value, slope = jax.value_and_grad(at)(shift)
            # A step that leaves the support is taken back.
            ok = is_finite((value, slope)) & (failure_of(value) == 0)
            updates, memory = optimizer.update(
                select(ok, slope, jax.tree.map(jnp.zeros_like, slope)), memory
            )
            ahead = jax.tree.map(jnp.subtract, shift, updates)
            shift, safe = select(ok, (ahead, shift), (safe, safe))
            return (shift, safe, memory), jnp.where(ok, value, -jnp.inf)

        zero = jax.tree.map(lambda x: jnp.zeros_like(as_floats(x)[0]), start)
        return lax.scan(step, (zero, zero, optimizer.init(zero)), length=_ASCENT_STEPS)[1].max()

    return without_gradient(search, "Cannot differentiate the search for a bound.")


def _spread(x: jax.Array) -> jax.Array:
    return jnp.median(jnp.abs(x - jnp.median(x, 0)), 0)
