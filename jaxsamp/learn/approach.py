"""Bringing a far start to the data, by compass search (Kolda, Lewis and Torczon, 2003).

A filter that has lost the data is so noisy that differences show no curvature. Newton's steps are
then at random, and can run a variance or a coefficient to its edge. Comparing values still works.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._jax.random import Key, split_key
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.learn.filter_fit import MOST_NOISE
from jaxsamp.learn.newton import repeat
from jaxsamp.learn.surface import Surface

# The steps that are tried, in units of the start, from the shortest up.
_STEPS = np.outer(4.0 ** np.arange(-6, 13), [1, -1]).ravel()
_REPEATS, _MOST_ROUNDS = 8, 30


def approach(key: Key, surface: Surface, point: jax.Array) -> jax.Array:
    """While the filter is lost, move the one parameter that gains most. Logarithms are held."""
    size = point.shape[1]
    units = jnp.where(surface.is_bent, 0, surface.by_series(FreeSpace.units))
    steps = jnp.asarray(np.r_[0, _STEPS], point.dtype)
    identity = jnp.eye(size, dtype=point.dtype)
    offsets = (steps[1:, None, None] * identity).reshape(-1, 1, size) * units
    offsets = jnp.concatenate([jnp.zeros_like(offsets[:_REPEATS]), offsets])

    def round_of(key: Key, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point = state[0]
        values = surface.values(split_key(key, len(offsets)), point + offsets)
        here, tried = values[:_REPEATS], values[_REPEATS:].reshape(len(_STEPS), size, -1)
        gains = jnp.concatenate([jnp.zeros_like(tried[:1]), tried - here.mean(0)]).mT
        gains = jax.vmap(surface.pool)(gains)
        variances = surface.pool(jnp.broadcast_to(here.var(0)[:, None], point.shape))
        # The shortest step that is as good as any stops at the near edge of a plateau.
        chosen = jnp.argmax(gains >= gains.max(0) - 5 * jnp.sqrt(variances), 0)
        gains = jnp.where(surface.is_bent, 0, jnp.take_along_axis(gains, chosen[None], 0)[0])
        totals = jnp.where(surface.is_shared, gains[0], gains.sum(0))
        goes_on = (here.var(0).max() > MOST_NOISE**2) & (totals.max() > 0)
        moved = point + identity[totals.argmax()] * steps[chosen] * units
        return jnp.where(goes_on, moved, point), goes_on

    return repeat(key, round_of, (point, jnp.array(True)), lambda state: state[1], _MOST_ROUNDS)[0]
