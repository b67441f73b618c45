"""Rejection loops over arrays, which go on with only the elements that are left.

An element's draw depends on its key and its index alone, however it is batched.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.fusion import cache_blocked, flattened
from jaxsamp._jax.indexing import take, true_indices
from jaxsamp._jax.random import Key, Shape, key_words, positions, uniform_pair

# Every sampler here accepts at least half the time, so this is never reached.
_MAX_ATTEMPTS = 200
_SHRINK = 8
_WORTH_COMPACTING = 512

Stream = tuple[jax.Array, jax.Array, jax.Array]
Attempt = Callable[..., tuple[jax.Array, jax.Array]]


def elementwise(sampler: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Make `(key, shape, *params) -> draws` of `sampler(stream, *params)`, which takes vectors."""

    @flattened
    def flat(*vectors: jax.Array) -> jax.Array:
        return cache_blocked(lambda a, b, index, *params: sampler((a, b, index), *params), *vectors)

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

    The first of `params` gives the type of the uniforms.
    """
    size = len(values)
    few = size // _SHRINK if size >= _WORTH_COMPACTING and tricks.uses("compact_retries") else 0

    def retry(stream: Stream, params: Any, state: Any, leave: int) -> Any:
        def again(state: Any) -> Any:
            count, pending, values = state
            drawn, accepted = attempt(*uniforms(stream, count, params[0].dtype), *params)
            # One output lets XLA make one kernel of the attempt, where two would repeat it.
            values = jnp.where(pending, jnp.where(accepted, drawn, -1), values)
            return count + 1, pending & (values == -1), values

        return lax.while_loop(
            lambda state: (state[1].sum() > leave) & (state[0] < _MAX_ATTEMPTS), again, state
        )

    count, pending, values = retry(stream, params, (0, pending, values), few)
    if not few:
        return values

    def finish() -> jax.Array:
        left = true_indices(pending, few)
        pick = functools.partial(take, indices=jnp.minimum(left, size - 1))
        rest = retry(pick(stream), pick(params), (count, left < size, pick(values)), 0)[2]
        return values.at[left].set(rest, mode="drop")

    return lax.cond(pending.any(), finish, lambda: values)
