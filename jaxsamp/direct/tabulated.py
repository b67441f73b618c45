"""Quantiles from a log density, by quadrature on a mesh that refines itself."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._device.fusion import cache_blocked
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import tangent_only
from jaxsamp._jax.indexing import owners, take
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_floats, as_scalar
from jaxsamp.core.trees import only_where
from jaxsamp.direct.inverse import Scalar, as_bounds

_FIRST_CELLS = 2**14
_ROUNDS = 6
_NEW_CELLS = 2**11
_CELLS = _FIRST_CELLS + _ROUNDS * _NEW_CELLS
_TOLERANCE = 1e-3
# An infinite bound is reached in equal ratios, from the first of these distances to the second.
_NEAR, _FAR = 1e-6, 1e18


class _Table(NamedTuple):
    nodes: jax.Array
    levels: jax.Array
    """The distribution function at each node."""
    tilts: jax.Array
    """For each cell, the difference of the densities at its ends over their sum."""
    densities: jax.Array
    """The mean density of each cell."""
    ok: jax.Array


def quantile_from_log_density(log_density: Scalar, lower: Any, upper: Any) -> Scalar:
    """The quantile function of a density that need not be normalised.

    It is differentiable in the bounds, and in what a continuous `log_density` closes over. The
    first mesh has 32,769 points: a mode that shows as a local maximum on it is resolved however
    narrow it is, but one that falls between points, under a wider mode, cannot be seen.

    Args:
        log_density: a function of one number.
        lower: where the support starts, which may be -inf.
        upper: where it ends, which may be inf.

    Raises:
        ValueError: if the density is NaN, has no mass, or cannot be integrated to one part in a
            thousand. When traced, the quantiles are NaN.
    """
    table = _tabulate(as_function(log_density, "log_density"), *as_bounds(lower, upper))
    if not isinstance(table.ok, jax.core.Tracer) and not table.ok:
        raise ValueError(
            "log_density cannot be integrated between the bounds: it is NaN, has no mass, is "
            "improper, or has a peak too narrow for this precision. Try tighter bounds."
        )
    return Partial(_look_up, table)


@compiled
def _tabulate(log_density: Scalar, lower: jax.Array, upper: jax.Array) -> _Table:
    evaluate = jax.vmap(lambda x: as_scalar(log_density(x), "log_density").astype(x.dtype))

    def refine(_: int, nodes: jax.Array) -> jax.Array:
        return lax.stop_gradient(_refine(nodes, evaluate(_points(nodes))))

    nodes = lax.fori_loop(0, _ROUNDS, refine, lax.stop_gradient(_first_mesh(lower, upper)))
    # The mesh moves with a bound that does.
    share = (nodes - nodes[0]) / (nodes[-1] - nodes[0])
    low, high = (tangent_only(jnp.where(jnp.isfinite(x), x, 0)) for x in (lower, upper))
    bounded = jnp.isfinite(upper - lower)
    nodes += jnp.where(bounded, low * (1 - share) + high * share, low + high)

    points = _points(nodes)
    plain = lax.stop_gradient(evaluate(points))
    # Where the density is zero its derivative may be NaN, so another point stands in.
    usable = jnp.isfinite(plain)
    stand_in = points[jnp.argmax(jnp.where(usable, plain, -jnp.inf))]
    logs = plain + tangent_only(jnp.where(usable, evaluate(jnp.where(usable, points, stand_in)), 0))
    masses, errors, tilts = _integrate(nodes, logs)

    sums = jnp.cumsum(masses)
    steady = lax.cummax(lax.stop_gradient(jnp.where(masses > 0, sums, 0)))
    levels = jnp.pad((steady + tangent_only(sums)) / (steady[-1] + tangent_only(sums[-1])), (1, 0))
    outside = jnp.where(~bounded & (jnp.abs(nodes[1:]) > _FAR / 100), masses, 0).sum()
    broken = (jnp.isnan(plain) & (points > lower) & (points < upper)).any()
    ok = (errors.sum() + outside < _TOLERANCE * sums[-1]) & ~broken & (lower < upper)
    densities = masses / (jnp.diff(nodes) * sums[-1])
    return _Table(nodes, levels, *lax.stop_gradient((tilts, densities)), ok)


def _first_mesh(lower: jax.Array, upper: jax.Array) -> jax.Array:
    """Cells past the first mesh have no width, until refinement takes them."""
    share = jnp.minimum(jnp.arange(_CELLS + 1, dtype=lower.dtype) / _FIRST_CELLS, 1)
    centre = jnp.clip(0, lower, upper)
    ends = jnp.arcsinh(jnp.clip(jnp.stack([lower, upper]) - centre, -_FAR, _FAR) / _NEAR)
    spread = centre + _NEAR * jnp.sinh(ends[0] * (1 - share) + ends[1] * share)
    nodes = jnp.where(jnp.isfinite(upper - lower), lower * (1 - share) + upper * share, spread)
    return lax.cummax(jnp.clip(nodes, lower, upper))


def _points(nodes: jax.Array) -> jax.Array:
    """The nodes, and then the middle of each cell."""
    return jnp.concatenate([nodes, (nodes[:-1] + nodes[1:]) / 2])


def _by_cell(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return values[:_CELLS], values[_CELLS + 1 :], values[1 : _CELLS + 1]


def _integrate(nodes: jax.Array, logs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each cell's mass by Simpson's rule, that less the trapezium rule's, and its tilt."""
    # A pole counts for nothing itself; the error beside it draws the mesh in.
    logs = jnp.where(logs < jnp.inf, logs, -jnp.inf)
    left, middle, right = _by_cell(jnp.exp(logs - lax.stop_gradient(logs.max())))
    widths = jnp.diff(nodes)
    errors = widths * jnp.abs(left + right - 2 * middle) / 3
    tilts = jnp.where(left + right > 0, (right - left) / (left + right), 0)
    return widths * (left + 4 * middle + right) / 6, errors, tilts


def _refine(nodes: jax.Array, logs: jax.Array) -> jax.Array:
    """Split cells by their error, and at every sharp local maximum, however low it looks."""
    left, middle, right = _by_cell(jnp.where(jnp.isnan(logs), -jnp.inf, logs))
    widths = jnp.diff(nodes)
    divisible = widths > 2 * jnp.finfo(nodes.dtype).eps * jnp.abs(nodes[1:])
    beside = jnp.pad(jnp.where(widths > 0, middle, -jnp.inf), 1, constant_values=-jnp.inf)

    def spike(centre: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return (centre >= jnp.maximum(a, b)) & (centre > jnp.minimum(a, b) + 0.5)

    spiky = spike(middle, left, right) | spike(left, beside[:-2], middle)
    spiky = (spiky | spike(right, middle, beside[2:])) & divisible
    need = jnp.where(divisible, jnp.nan_to_num(jnp.sqrt(_integrate(nodes, logs)[1])), 0)
    shares = need / (need.sum() + 1e-30) + spiky / jnp.maximum(spiky.sum(), 1)
    extra = lax.cummax(jnp.where(shares > 0, jnp.cumsum(shares), 0))
    extra = jnp.floor(extra / (extra[-1] + 1e-30) * _NEW_CELLS).astype(jnp.int32)

    ends = jnp.arange(1, _CELLS + 1, dtype=jnp.int32) + extra
    cell = jnp.minimum(owners(ends, _CELLS + 1), _CELLS - 1)
    start, stop, first, last = take((nodes[:-1], nodes[1:], jnp.pad(ends[:-1], (1, 0)), ends), cell)
    share = (jnp.arange(_CELLS + 1) - first) / (last - first)
    return jnp.minimum(start + (stop - start) * share.astype(nodes.dtype), stop)


def _search(levels: jax.Array, targets: jax.Array) -> jax.Array:
    """The last index whose level is below each target. `searchsorted` carries twice as much."""
    bits = len(levels).bit_length()
    padded = jnp.pad(lax.stop_gradient(levels), (0, 2**bits - len(levels)), constant_values=jnp.inf)

    def halve(turn: jax.Array, index: jax.Array) -> jax.Array:
        step = (2 ** (bits - 1) >> turn).astype(jnp.int32)
        return index + step * (take(padded, index + step) < targets)

    return lax.fori_loop(0, bits, halve, jnp.zeros(targets.shape, jnp.int32))


def _look_up(table: _Table, u: Any) -> jax.Array:
    return _interpolate(table, as_floats(u)[0])


@compiled
def _interpolate(table: _Table, u: jax.Array) -> jax.Array:
    level = jnp.clip(lax.stop_gradient(u), jnp.finfo(u.dtype).tiny, table.levels[-1])
    cell = cache_blocked(functools.partial(_search, table.levels), level.ravel()).reshape(u.shape)
    columns = table.nodes[:-1], table.nodes[1:], table.levels[:-1], table.levels[1:], *table[2:4]
    start, stop, below, above, tilt, density = take(columns, jnp.clip(cell, 0, _CELLS - 1))
    # Within a cell the density is taken as a line, whose integral is inverted in closed form.
    mass = lax.stop_gradient((level - below) / (above - below))
    share = jnp.minimum(2 * mass / (1 - tilt + jnp.sqrt((1 - tilt) ** 2 + 4 * tilt * mass)), 1)
    height = jnp.maximum(density * (1 + tilt * (2 * share - 1)), density * 1e-3)
    x = start + share * (stop - start) + tangent_only(u - below - mass * (above - below)) / height
    return only_where(table.ok & (u >= 0) & (u <= 1), x)
