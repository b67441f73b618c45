"""Whether the terms of a sum have a finite variance, cheaply and under `jit`."""

import math

import jax
import jax.numpy as jnp
from jax import lax

# Fewer terms than this say nothing about their tail.
_FEWEST = 100
_SHORTEST_TAIL, _LONGEST_TAIL = 10, 1000


def has_heavy_tail(terms: jax.Array, reach: float) -> jax.Array:
    """Whether the tail index of the terms that are not zero is clearly above 1/2.

    The tail holds `reach` times the root of their number. A mixture of two scales, such as a few
    hits among many misses, looks heavy there, so those that carry the sum must not look light.
    """
    if len(terms) < _FEWEST:
        return jnp.zeros((), bool)
    sizes = jnp.abs(terms)
    count = jnp.count_nonzero(sizes)
    longest = min(math.ceil(reach * math.sqrt(len(terms))), len(terms) // 5, _LONGEST_TAIL)
    length = jnp.clip(jnp.minimum(reach * jnp.sqrt(count), count / 5), _SHORTEST_TAIL, longest)
    top = _largest(sizes, longest + 1)
    carrying = jnp.clip(effective_count(sizes / top[0]) / 5, _SHORTEST_TAIL, length)
    is_heavy = _tail_index(top, length) > 0.5 + 1.5 / jnp.sqrt(length)
    is_light = _tail_index(top, carrying) < 0.5 - 1 / jnp.sqrt(carrying)
    return (count >= _FEWEST) & is_heavy & ~is_light


def effective_count(sizes: jax.Array) -> jax.Array:
    """How many equal numbers have the same sum, and the same sum of squares."""
    return sizes.sum() ** 2 / jnp.square(sizes).sum()


def _largest(sizes: jax.Array, count: int) -> jax.Array:
    """Nearly the `count` largest, in order: few of them share one of eight times as many blocks."""
    blocks = min(8 * count, len(sizes))
    maxima = jnp.pad(sizes, (0, -len(sizes) % blocks)).reshape(-1, blocks).max(0)
    return lax.top_k(maxima, count)[0]


def _tail_index(top: jax.Array, length: jax.Array) -> jax.Array:
    """The lesser of Hill's estimate, which ties do not inflate, and the moment estimate.

    That one (Dekkers, Einmahl and de Haan, 1989) is also right for light and bounded tails.
    """
    length = length.astype(jnp.int32)
    logs = jnp.log(jnp.maximum(top, jnp.finfo(top.dtype).tiny))
    excess = jnp.maximum(logs - logs[length], 0)
    hill, second = excess.sum() / length, jnp.square(excess).sum() / length
    return hill + jnp.minimum(1 - 0.5 / jnp.maximum(1 - hill**2 / second, 0), 0)
