"""Rejection loops over arrays, which go on with only the elements that are left.

An element's draw depends on its key and its index alone, however it is batched.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.fusion import cache_blocked, flattened
from jaxsamp._jax.indexing import put, take, true_indices
from jaxsamp._jax.random import Key, Shape, key_words, positions, uniform_pair

# Every sampler here accepts at least half the time, so this is never reached.
_MAX_ATTEMPTS = 200
_SHRINK = 8
_WORTH_COMPACTING = 512
# At worst, the first attempts leave one element in 12, and all of them one in 30 million.
_FIRST_AT_ONCE, _AT_ONCE = 2, 14
_FILLS_A_GPU = 2**16
_PENDING = -1

Stream = tuple[jax.Array, jax.Array, jax.Array]
Attempt = Callable[..., tuple[jax.Array, jax.Array]]


def elementwise(sampler: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Make `(key, shape, *params) -> draws` of `sampler(stream, *params)`, which takes vectors."""

    def piece(a: jax.Array, b: jax.Array, index: jax.Array, *params: jax.Array) -> jax.Array:
        return sampler((a, b, index), *params)

    flat = flattened(functools.partial(cache_blocked, piece), batch_last=True)

    def sample(key: Key, shape: Shape, *params: jax.Array) -> jax.Array:
        return flat(*key_words(key), positions(shape), *params)

    return sample


def uniforms(stream: Stream, attempt: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Two uniforms for each element."""
    return uniform_pair(stream[:2], stream[2], attempt, dtype)


def until_accepted(
    attempt: Attempt, stream: Stream, pending: jax.Array, values: jax.Array, *params: jax.Array
) -> jax.Array:
    """Replace the pending values by the first that `attempt(u, v, *params)` accepts.

    No draw is negative. The first of `params` gives the type of the uniforms.
    """
    size, whole = len(values), (stream, params)
    few = size // _SHRINK if size >= _WORTH_COMPACTING and tricks.uses("compact_retries") else 0

    def offer(count: Any, given: Any) -> jax.Array:
        # One output lets XLA make one kernel of the attempt, where two would repeat it.
        drawn, accepted = attempt(*uniforms(given[0], count, params[0].dtype), *given[1])
        return jnp.where(accepted, drawn, _PENDING)

    def in_turn(count: Any, leave: int, given: Any, values: jax.Array) -> tuple[Any, jax.Array]:
        return lax.while_loop(
            lambda s: ((s[1] == _PENDING).sum() > leave) & (s[0] < _MAX_ATTEMPTS),
            lambda s: (s[0] + 1, _fill(s[1], offer(s[0], given))),
            (count, values),
        )

    def at_once(counts: range, given: Any, values: jax.Array) -> jax.Array:
        offers = lax.optimization_barrier(offer(np.asarray(counts)[:, None], given))
        return functools.reduce(_fill, offers, values)

    def on_the_rest(go_on: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
        left = true_indices(values == _PENDING, few)
        return put(values, left, go_on(*take((whole, values), jnp.minimum(left, size - 1))))

    values = jnp.where(pending, _PENDING, values)
    if tricks.uses("masked_turns"):
        # The host waits for each test of a loop, so this one is left next to nothing to do.
        first = _FIRST_AT_ONCE if few and size >= _FILLS_A_GPU else _AT_ONCE
        values = at_once(range(first), whole, values)
        if first < _AT_ONCE:
            values = on_the_rest(functools.partial(at_once, range(first, _AT_ONCE)), values)
        return in_turn(first, 0, whole, values)[1]

    if not few:
        return in_turn(0, 0, whole, values)[1]
    # XLA would set the attempts up ahead of the loop, even if it took no turn.
    is_crowded = (values == _PENDING).sum() > few
    count, values = lax.cond(
        is_crowded, functools.partial(in_turn, 0, few, whole), lambda x: (0, x), values
    )
    finish = functools.partial(on_the_rest, lambda *rest: in_turn(count, 0, *rest)[1])
    return lax.cond((values == _PENDING).any(), finish, lambda x: x, values)


def _fill(values: jax.Array, offers: jax.Array) -> jax.Array:
    return jnp.where(values == _PENDING, offers, values)
