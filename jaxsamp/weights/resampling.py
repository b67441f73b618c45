"""Resampling by counting offspring, in time linear in the number of samples.

Weights are rounded at random to whole numbers, so that their running sum is exact: in floating
point it is neither monotone nor flat across zeros, and would draw samples that have no weight.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.prefix_sum import MAX_TERM, prefix_sum
from jaxsamp._jax.indexing import cumulative_counts, owners, take
from jaxsamp._jax.random import Key, as_uniforms, integers, uniform
from jaxsamp._jax.user_code import as_function
from jaxsamp.weights.logspace import Weights

Resampler = str | Callable[[Key, jax.Array, int], jax.Array]
ResamplingNoise = tuple[Key, jax.Array]


def as_resampler(resampler: Any) -> Resampler:
    """A resampler's name, or a function `(key, weights, num_samples) -> indices`."""
    if not callable(resampler) and not (isinstance(resampler, str) and resampler in _NAMES):
        raise ValueError(
            f"Unknown resampler {resampler!r}: choose from {_NAMES}, "
            "or pass a function (key, weights, num_samples) -> indices."
        )
    return as_function(resampler, "resampler") if callable(resampler) else resampler


def resampling_noise(key: Key, spare: Key) -> ResamplingNoise:
    """The randomness of one resampling, from two derived keys, or that of many."""
    return key, as_uniforms(spare)


def ancestors(
    resampler: Resampler, noise: ResamplingNoise, weights: Weights, num_samples: int
) -> jax.Array:
    """Indices in which each sample appears, on average, in proportion to its weight."""
    if isinstance(resampler, str):
        if resampler in _IN_ORDER:
            return owners(offspring_ends(resampler, noise, weights, num_samples), num_samples)
        return _apply(_IN_ANY_ORDER[resampler], noise, weights, num_samples)
    key, weights = noise[0], lax.stop_gradient(weights)
    indices = jnp.asarray(resampler(key, weights.normalized, num_samples))
    if indices.shape != (num_samples,) or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(
            f"The resampler must return {num_samples} integer indices, "
            f"and returned {indices.dtype} of shape {indices.shape}."
        )
    return jnp.clip(indices, 0, len(weights.log_weights) - 1).astype(jnp.int32)


def offspring_ends(
    resampler: Resampler, noise: ResamplingNoise, weights: Weights, num_samples: int
) -> jax.Array:
    """The cumulative number of times that each sample is among the `ancestors`."""
    if isinstance(resampler, str) and resampler in _IN_ORDER:
        return _apply(_IN_ORDER[resampler], noise, weights, num_samples)
    indices = ancestors(resampler, noise, weights, num_samples)
    return cumulative_counts(indices, len(weights.log_weights))


def _apply(
    scheme: Callable[..., jax.Array], noise: ResamplingNoise, weights: Weights, num_samples: int
) -> jax.Array:
    (key, (offset, dither)), weights = noise, lax.stop_gradient(weights)
    whole = _whole(weights.relative.astype(jnp.float32), weights.total, dither)
    return scheme(key, offset, whole, num_samples)


def _whole(relative: jax.Array, total: jax.Array, dither: jax.Array) -> jax.Array:
    """Weights of at most 1 as whole numbers, right on average, whose sum fits in an int32."""
    # A power of two keeps the result free of the order in which `total` was added up.
    exponent = jnp.frexp(total.astype(jnp.float32) * 0.99)[1]
    scale = jnp.minimum(2**30 >> jnp.maximum(exponent, 0), MAX_TERM)
    scaled = jnp.minimum(relative, 1) * scale.astype(jnp.float32)
    # Steps of the golden ratio spread one uniform evenly over the samples.
    turns = lax.iota(jnp.uint32, len(relative)) * jnp.uint32(0x9E3779B9)
    spread = (turns + (dither * 2.0**32).astype(jnp.uint32)) >> 8
    floor = jnp.floor(scaled)
    return floor + ((scaled - floor) * 2.0**24 > spread.astype(jnp.int32).astype(jnp.float32))


def _one_per_slot(whole: jax.Array, num_samples: int, passed: Callable[..., Any]) -> jax.Array:
    """Cut the total weight into equal slots, and count their points that each sample passes."""
    sums, total = prefix_sum(whole)
    reach = sums.astype(jnp.float32) * (num_samples / jnp.maximum(total, 1).astype(jnp.float32))
    counts = jnp.minimum(passed(reach).astype(jnp.int32), num_samples)
    return jnp.where(sums == total, num_samples, counts)


def _systematic(key: Key, offset: jax.Array, whole: jax.Array, num_samples: int) -> jax.Array:
    return _one_per_slot(whole, num_samples, lambda reach: jnp.ceil(reach - offset))


def _stratified(key: Key, offset: jax.Array, whole: jax.Array, num_samples: int) -> jax.Array:
    offsets = uniform(key, (num_samples,), jnp.float32)

    def passed(reach: jax.Array) -> jax.Array:
        floor = jnp.floor(reach)
        slots = jnp.minimum(floor.astype(jnp.int32), num_samples - 1)
        return floor + (reach - floor > take(offsets, slots))

    return _one_per_slot(whole, num_samples, passed)


def _multinomial(key: Key, offset: jax.Array, whole: jax.Array, num_samples: int) -> jax.Array:
    sums, total = prefix_sum(whole)
    points = integers(key, (num_samples,), total)
    indices = jnp.searchsorted(sums, points, side="right")
    return jnp.minimum(indices, len(sums) - 1).astype(jnp.int32)


def _residual(key: Key, offset: jax.Array, whole: jax.Array, num_samples: int) -> jax.Array:
    expected = whole * (num_samples / jnp.maximum(prefix_sum(whole)[1], 1).astype(jnp.float32))
    certain = jnp.floor(expected)
    ends = jnp.minimum(jnp.cumsum(certain.astype(jnp.int32)), num_samples)
    rest = _whole(expected - certain, jnp.float32(num_samples) - ends[-1], offset)
    drawn = _multinomial(key, offset, rest, num_samples)
    return jnp.where(jnp.arange(num_samples) < ends[-1], owners(ends, num_samples), drawn)


# The first give `offspring_ends`, and the others `ancestors`.
_IN_ORDER = {"systematic": _systematic, "stratified": _stratified}
_IN_ANY_ORDER = {"multinomial": _multinomial, "residual": _residual}
_NAMES = [*_IN_ORDER, *_IN_ANY_ORDER]
