"""The top and its observed information from many filters' values, where gradients are too noisy.

A value costs a fraction of a gradient and is steadier. Its second differences need wide probes, so
each direction is probed at two radii, which cancels the cubic and quartic terms (Richardson). The
rounds also close in on the top, since the information can change by half within a standard error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._jax.random import Key, derive, split_key
from jaxsamp.core.matrices import apply, diagonal, product
from jaxsamp.core.trees import cast_like, select
from jaxsamp.learn.information import Reading, in_frame, whitening
from jaxsamp.learn.newton import Search, repeat
from jaxsamp.learn.surface import Surface

# At the top, a probe is the log of the mean of this many likelihoods, which divides its bias.
_GROUP = 4
# Probes on each side at the inner radius, for one at the outer, and at the centre for each axis.
_INNER, _CENTRE = 4, 10
# The rounds at the top are this many over the number of axes plus one, to keep the cost linear.
_EFFORT, _FEWEST_ROUNDS, _SPARE_ROUNDS = 56, 2, 12
# The gain that counts as none, and the Monte Carlo error to aim for in a curvature of 1.
_LEAST_GAIN, _AIM = 0.1, 0.045
# The inner radius, in standard errors, is as wide as that aim needs, within these limits.
_NARROWEST, _WIDEST = 0.8, 1.5
# It shrinks where the two radii's curvatures differ by more than the first. The second voids them.
_GAP, _MOST_GAP = 0.3, 1.0
# The factor by which the information may differ from the gradients', along any direction.
_MOST_RATIO = 2.5
# The least curvature, in the search's frame, at which a slope tells the gain.
_LEAST_CURVATURE = 0.2


class _Round(NamedTuple):
    """What the probes show, in the coordinates of their frame."""

    reading: Reading
    slope: jax.Array
    information: jax.Array
    gap: jax.Array
    """Along each axis, how far the two radii's curvatures differ, or inf if a probe failed."""
    noise: jax.Array
    """The Monte Carlo error of a curvature along each axis, at an inner radius of 1."""


class _State(NamedTuple):
    point: jax.Array
    reading: Reading
    radii: jax.Array
    guide: jax.Array
    """A moving average of the information, which shapes the probes and the steps."""
    information: jax.Array
    """The mean of the quiet rounds, by precision. The first only brings the point near the top."""
    blur: jax.Array
    num_quiet: jax.Array


def sharpen(
    key: Key, surface: Surface, search: Search, tolerance: float, is_due: jax.Array
) -> Search:
    """If it `is_due`, take a search that is near the top on to it, and measure the information."""
    reach = search.survey.reach
    frame, scale = search.frame / reach, reach * reach[:, None]
    has_settled = search.has_settled(tolerance)
    is_due &= (search.survey.blur > _AIM) | ~has_settled
    wanted = max(_EFFORT // (len(reach) + 1), _FEWEST_ROUNDS)

    def radii_for(noise: jax.Array) -> jax.Array:
        return jnp.clip(jnp.sqrt(noise / (_AIM * wanted**0.5)), _NARROWEST, _WIDEST)

    def round_of(key: Key, old: _State) -> _State:
        change = whitening(surface, old.guide, lambda x: jnp.maximum(x, 0.5) ** -0.5)[0]
        axes, group = product(frame, change), jnp.where(old.num_quiet > 0, _GROUP, 1)
        found = _survey(key, surface, old.point, axes, old.radii, group)
        information = in_frame(found.information, jnp.linalg.inv(change))
        slope, blurs = surface.pool(found.slope), found.noise / old.radii**2
        # This is about six times the gain that noise alone would show.
        allowance = surface.total(jnp.broadcast_to(blurs * found.noise, slope.shape)) / len(reach)
        is_quiet = surface.total(slope**2) / 2 < _LEAST_GAIN + allowance
        blur = blurs.mean()
        weight = jnp.where(is_quiet & (old.num_quiet > 1), 1 / (1 + (blur / old.blur) ** 2), 1)
        new = _State(
            old.point + weight * apply(axes, slope / jnp.maximum(jnp.abs(slope).max(), 1)),
            found.reading,
            old.radii,
            old.guide + (information - old.guide) / 3,
            old.information + weight * (information - old.information),
            jnp.hypot((1 - weight) * old.blur, weight * blur),
            jnp.where(is_quiet, old.num_quiet + 1, 0),
        )
        gap = jnp.fmax(found.gap - jnp.nan_to_num(blurs), 0)
        radii = old.radii * jnp.clip(jnp.sqrt(_GAP / gap), 0.5, 1.4)
        radii = jnp.fmin(radii, radii_for(found.noise * jnp.sqrt(group / _GROUP)))
        return cast_like(select(gap.max() < _MOST_GAP, new, old)._replace(radii=radii), old)

    def goes_on(state: _State) -> jax.Array:
        return (state.num_quiet <= wanted) & ((state.num_quiet < 3) | (state.blur > _AIM))

    guide, blur = search.survey.information / scale, search.survey.blur
    radii = radii_for(_noise(surface, search.survey.variance / _GROUP))
    start = _State(search.point, search.reading, radii, guide, guide, blur, jnp.zeros((), int))
    end = repeat(key, round_of, start, goes_on, jnp.where(is_due, wanted + _SPARE_ROUNDS, 0))
    sharp = search._replace(
        point=end.point,
        reading=end.reading,
        survey=search.survey._replace(information=end.information * scale, blur=end.blur),
        num_quiet=end.num_quiet,
        fits=True,
        shortfall=jnp.zeros(()),
    )
    # Settled gradients are the more local, so they stand where the wide probes show another shape.
    # Otherwise the frame must not be far too narrow, which would hide what is left to gain.
    ratios = whitening(surface, end.information, jnp.ones_like)[1]
    is_alike = (ratios > 1 / _MOST_RATIO) & (ratios < _MOST_RATIO) & (end.blur < blur)
    holds = jnp.where(has_settled, is_alike, ratios > _LEAST_CURVATURE).all(1)
    is_better = (end.num_quiet >= 2) & holds[0] & (holds.mean() > 0.5)
    return select(is_due & is_better, cast_like(sharp, search), search)


def _survey(
    key: Key,
    surface: Surface,
    point: jax.Array,
    frame: jax.Array,
    radii: jax.Array,
    group: jax.Array,
) -> _Round:
    """Probe both ways along each axis, and along both diagonals of each pair of axes."""
    size = len(radii)
    directions = jnp.asarray(_directions(size), point.dtype)
    offsets = jnp.moveaxis(product(frame * radii, directions.T), -1, 0)
    lengths = np.outer([1, -1], [1] * _INNER + [2]).ravel().tolist()
    centres = jnp.zeros((_CENTRE * size, *point.shape), point.dtype)
    points = point + jnp.concatenate([centres, *(x * offsets for x in lengths)])
    values = _log_means(key, surface, points, group)
    centre, sides = values[: len(centres)], values[len(centres) :]
    sides = (sides - centre.mean(0)).reshape(2, _INNER + 1, size**2, -1)

    def fitted(ahead: jax.Array, behind: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
        """The quadratic of least squares, which has a closed form for these directions."""
        slope = product((ahead - behind).T / (2 * length), directions) / size
        sums = product(directions.T * -(ahead + behind).T[:, None] / length**2, directions)
        own = (2 * diagonal(sums) - diagonal(sums).mean(-1, keepdims=True)) / size
        information = jnp.where(jnp.eye(size, dtype=bool), own[..., None], sums)
        return slope / radii, information / radii / radii[:, None]

    inner, outer = sides[:, :-1].mean(1), sides[:, -1]
    near, far = fitted(inner[0], inner[1], 1), fitted(outer[0], outer[1], 2)
    slope, information = ((4 * a - b) / 3 for a, b in zip(near, far, strict=True))
    gap = jnp.abs(surface.pool(diagonal(far[1] - near[1]))).mean(0)
    variances, count = centre.var(0, ddof=1), len(centre)
    value = (jax.nn.logsumexp(centre, 0) - jnp.log(count)).sum()
    reading = Reading(value, jnp.sqrt(variances.sum() / count), jnp.zeros((), jnp.int32))
    gap = jnp.where(jnp.isnan(gap), jnp.inf, gap)
    return _Round(reading, slope, information, gap, _noise(surface, variances))


def _log_means(key: Key, surface: Surface, points: jax.Array, count: jax.Array) -> jax.Array:
    """The log of the mean of `count` filters' likelihoods, as (point, series)."""

    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        values = surface.values(split_key(derive(key, number), len(points)), points)
        return jnp.logaddexp(total, values - jnp.log(count)).astype(total.dtype)

    return lax.fori_loop(0, count, add, jnp.full_like(points[..., 0], -jnp.inf))


def _directions(size: int) -> np.ndarray:
    """Unit vectors along the axes and the diagonals, as rows."""
    axes, (i, j) = np.eye(size), np.triu_indices(size, 1)
    return np.vstack([axes, (axes[i] + axes[j]) / 2**0.5, (axes[i] - axes[j]) / 2**0.5])


def _noise(surface: Surface, variances: jax.Array) -> jax.Array:
    """A round's `noise`, given the variance of one probe in each series."""
    size = len(surface.is_shared)
    # The squared weights of the five-point rule. Least squares saves about a third at the sides.
    sides, centre = 2 * ((4 / 3) ** 2 / _INNER + 12**-2), 2.5**2 / (_CENTRE * size)
    pooled = jnp.where(surface.is_shared, variances.sum(), variances.mean())
    return jnp.sqrt(pooled * (2 / 3 * sides + centre))
