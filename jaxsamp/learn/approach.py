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
_MOST_ROUNDS = 30


def approach(key: Key, surface: Surface, point: jax.Array) -> jax.Array:
    """While the filter is lost, move the one parameter that gains most. Logarithms are held."""
    if surface.is_bent.all():
        return point
    columns, size = np.flatnonzero(~surface.is_bent), point.shape[1]
    # The first axis is none at all, so its filters show the noise at the point itself.
    axes = np.vstack([np.zeros(size), np.eye(size)[columns]])
    axes = jnp.asarray(axes[:, None], point.dtype) * surface.by_series(FreeSpace.units)
    steps, is_shared = jnp.asarray(np.r_[0, _STEPS], point.dtype), surface.is_shared[columns]

    def is_lost(values: jax.Array) -> jax.Array:
        return values[0].var(0).max() > MOST_NOISE**2

    def survey(key: Key, point: jax.Array) -> jax.Array:
        """The values as (axis, step, series). All but the first axis wait on its verdict."""

        def along(key: Key, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            number, values = state
            points = point + steps[1:, None, None] * axes[number]
            found = surface.values(split_key(key, len(points)), points)
            return number + 1, values.at[number].set(found.astype(values.dtype))

        blank = jnp.zeros((), int), jnp.zeros((len(axes), len(_STEPS), len(point)), point.dtype)
        return repeat(key, along, blank, lambda state: is_lost(state[1]), len(axes))[1]

    def round_of(key: Key, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point = state[0]
        values = survey(key, point)
        here, tried = values[0], jnp.moveaxis(values[1:], 0, -1)
        gains = jnp.concatenate([jnp.zeros_like(tried[:1]), tried - here.mean(0)[:, None]])
        gains = jnp.where(is_shared, gains.sum(1, keepdims=True), gains)
        variances = jnp.where(is_shared, here.var(0).sum(), here.var(0)[:, None])
        # The shortest step that is as good as any stops at the near edge of a plateau.
        chosen = jnp.argmax(gains >= gains.max(0) - 5 * jnp.sqrt(variances), 0)
        gains = jnp.take_along_axis(gains, chosen[None], 0)[0]
        totals = jnp.where(is_shared, gains[0], gains.sum(0))
        best, goes_on = totals.argmax(), is_lost(values) & (totals.max() > 0)
        moved = point + steps[chosen[:, best], None] * axes[best + 1]
        return jnp.where(goes_on, moved, point), goes_on

    return repeat(key, round_of, (point, jnp.array(True)), lambda state: state[1], _MOST_ROUNDS)[0]
