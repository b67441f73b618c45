"""Inverse transform sampling, and quantiles from a distribution function."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import tangent_only
from jaxsamp._jax.random import Key, Shape, as_key, uniform
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_floats, as_scalar, as_shape
from jaxsamp.core.trees import only_where

Scalar = Callable[[jax.Array], Any]

# How far from 0 and 1 the ends of a distribution function may be.
_SLACK = 1e-4


def inverse_transform(key: Key, quantile: Scalar, shape: Shape | int = ()) -> jax.Array:
    """Draws of `quantile(u)`, for uniforms strictly inside (0, 1): inversion (Devroye, 1986).

    Args:
        key: a random key.
        quantile: a function of one number. Draws are differentiable in what it closes over.
        shape: the shape of the result.
    """
    return _inverse_transform(as_key(key), as_function(quantile, "quantile"), shape=as_shape(shape))


@compiled
def _inverse_transform(key: Key, quantile: Scalar, *, shape: Shape) -> jax.Array:
    def one(u: jax.Array) -> jax.Array:
        if jnp.shape(x := quantile(u)) != ():
            raise ValueError(
                f"quantile must return one number for one level, and returned shape "
                f"{jnp.shape(x)}. Use vmap or map_runs for many values of a parameter."
            )
        return x

    return jax.vmap(one)(uniform(key, (math.prod(shape),))).reshape(shape)


def quantile_from_cdf(cdf: Scalar, lower: Any = -math.inf, upper: Any = math.inf) -> Scalar:
    """The quantile function of `cdf`: the least x with cdf(x) >= u, to the last bit.

    It bisects, and is differentiable in what `cdf` closes over (Figurnov, Mohamed and Mnih, 2018).

    Args:
        cdf: a function of one number that rises to 1. What it has at `lower` is an atom there.
        lower: where the support starts. `cdf` is never called outside the bounds.
        upper: where it ends.

    Raises:
        ValueError: if `cdf` does not rise from 0 to 1. When traced, the quantiles are NaN.
    """
    cdf = as_function(cdf, "cdf")
    low, high, ok = _bracket(cdf, *as_bounds(lower, upper))
    if not isinstance(ok, jax.core.Tracer) and not ok:
        raise ValueError("cdf must rise from 0 to 1 between the bounds, and does not.")
    return Partial(_solve, cdf, low, high, ok)


def as_bounds(lower: Any, upper: Any) -> list[jax.Array]:
    """The two ends of an interval."""
    bounds = as_floats(lower, upper)
    if any(bound.shape for bound in bounds):
        raise ValueError("lower and upper must be single numbers. Use vmap for many intervals.")
    if not isinstance(ordered := bounds[0] < bounds[1], jax.core.Tracer) and not ordered:
        raise ValueError(f"lower must be below upper, and got {lower} and {upper}.")
    return bounds


@compiled
def _bracket(cdf: Scalar, lower: jax.Array, upper: jax.Array) -> tuple[jax.Array, ...]:
    """The nearest powers of two at which `cdf` has reached its ends; it may overflow beyond."""
    limits = jnp.finfo(lower.dtype)
    powers = jnp.ldexp(jnp.ones((), lower.dtype), jnp.arange(limits.minexp, limits.maxexp))
    points = lax.stop_gradient(jnp.clip(jnp.concatenate([-powers[::-1], powers]), lower, upper))
    levels = lax.stop_gradient(jax.vmap(lambda x: as_scalar(cdf(x), "cdf"))(points))
    top = jnp.argmax(levels >= jnp.minimum(jnp.nanmax(levels), 1))
    before = jnp.where(jnp.arange(len(points)) <= top, levels, jnp.nan)[::-1]
    bottom = len(points) - 1 - jnp.argmax(before <= jnp.maximum(jnp.nanmin(before), 0))
    starts = levels[bottom] < _SLACK
    has_atom = ~starts & jnp.isfinite(lower) & (levels[-1] >= levels[0])
    out_of_range = (jnp.isfinite(levels) & (jnp.abs(levels - 0.5) > 0.5 + _SLACK)).any()
    ok = (starts | has_atom) & (levels[top] > 1 - _SLACK) & ~out_of_range
    return points[jnp.where(has_atom, 0, bottom)], points[top], ok


def _solve(cdf: Scalar, low: jax.Array, high: jax.Array, ok: jax.Array, u: Any) -> jax.Array:
    return _bisect(cdf, low, high, ok, as_floats(u)[0])


@compiled
def _bisect(cdf: Scalar, low: jax.Array, high: jax.Array, ok: jax.Array, u: jax.Array) -> jax.Array:
    bits = jnp.finfo(low.dtype).bits
    integer = jnp.dtype(f"int{bits}")

    # Floats are halved by rank, which takes one turn for each bit, at any scale.
    def mirror(rank: jax.Array) -> jax.Array:
        return jnp.where(rank < 0, rank ^ jnp.iinfo(integer).max, rank)

    def value(rank: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(mirror(rank), low.dtype)

    first, last = (mirror(lax.bitcast_convert_type(x, integer)) for x in (low, high))

    def one(u: jax.Array) -> jax.Array:
        def halve(turn: jax.Array, rank: jax.Array) -> jax.Array:
            # The first turn wraps round to zero, and is the sign bit's.
            middle = rank + (jnp.ones((), integer) << (bits - 1 - turn).astype(integer))
            level = cdf(value(jnp.clip(middle, first, last)))
            return jnp.where((middle < first) | ((middle < last) & (level < u)), middle, rank)

        below = lax.fori_loop(
            0, bits, halve, jnp.asarray(jnp.iinfo(integer).min, integer), unroll=4
        )
        x = value(below + 1)
        level, density = jax.jvp(lambda x: as_floats(cdf(x))[0], (x,), (jnp.ones_like(x),))
        x += tangent_only((u - level) / lax.stop_gradient(density)).astype(x.dtype)
        sound = ~jnp.isnan(level + cdf(value(jnp.maximum(below, first))))
        return only_where(ok & sound & (u >= 0) & (u <= 1), x)

    return jnp.vectorize(one)(u)
