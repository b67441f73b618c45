"""Keys, and uniform and normal noise from the Threefry generator.

`jax.random` keeps one word of each two-word Threefry block, and makes normals by an inverse error
function. Keeping both words and pairing them by Box and Muller's method takes under half the time.

The first word of a counter says what it is for, and keeps clear of those that `jax.random` uses. So
a key may give one block of noise, be the parent of other keys, and be split by the user as well.
Each derivation that is saved is a large kernel less to compile.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.fusion import flattened, materialize
from jaxsamp._device.sine import sin_and_cos
from jaxsamp._device.threefry import Words, threefry
from jaxsamp.core.trees import is_key

Key: TypeAlias = chex.PRNGKey
Shape = tuple[int, ...]

# Fewer draws than this fill no vector, unless they are pooled with those of their batch.
_SHORT = 64
# First words: families of keys count up from here, and blocks of noise down from the top.
_FAMILIES = np.uint32(2**30)
_INTEGERS = _FAMILIES - np.uint32(1)


def as_key(key: Any) -> Key:
    """One typed Threefry key, from a typed key of any kind or a `PRNGKey` array."""
    dtype: Any = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(key)
    elif not (isinstance(key, jax.Array) and is_key(key)):
        raise TypeError(
            "The first argument must be a random key, such as jax.random.key(0), "
            f"and got {type(key).__name__}. For a batch of runs, use jax.random.split."
        )
    if key.shape != ():
        raise ValueError(f"Expected one key, and got {key.shape}. Use map_runs or vmap for many.")
    return key if jax.random.key_impl(key) == "threefry2x32" else as_threefry(key)


@jax.jit
def as_threefry(keys: Key) -> Key:
    """Keys of any kind, hashed one by one. Under `vmap`, `rbg` itself reads only the first key."""
    data = jnp.unstack(jax.random.key_data(keys), axis=-1)
    words = data[0], data[-1]
    for word in data:
        words = threefry(words, (_INTEGERS, word))
    return _as_keys(words)


def _as_keys(words: Words) -> Key:
    # Unlike a stack, a selection needs no kernel of its own.
    data = jnp.where(jnp.arange(2) == 0, words[0][..., None], words[1][..., None])
    return jax.random.wrap_key_data(data, impl="threefry2x32")


@jax.jit
def derive(key: Key, index: Any, family: Any = 0) -> Key:
    """A key for each `index` and `family`, which broadcast."""
    counter = _FAMILIES + jnp.asarray(family, jnp.uint32), jnp.asarray(index, jnp.uint32)
    return _as_keys(threefry(key_words(key), counter))


def split_key(key: Key, shape: int | Shape) -> Key:
    """An array of keys, none of which `jax.random.split` gives."""
    return derive(key, positions((shape,) if isinstance(shape, int) else shape))


def positions(shape: Shape) -> jax.Array:
    """The counter of each element of an array."""
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def fork(key: Key, count: int) -> list[Key]:
    """A few keys. Under `vmap`, `split_key` leaves a short last axis that is five times slower."""
    return [derive(key, i) for i in range(count)]


def step_keys(key: Key, first: Any, num_steps: int, count: int) -> list[Key]:
    """`count` keys for each step from `first` on, so that a resumed run may reuse its key."""
    table = derive(key, first + jnp.arange(num_steps), jnp.arange(count)[:, None])
    return [table[i] for i in range(count)]


def as_uniforms(key: Key) -> jax.Array:
    """The bits of derived keys as two float32 uniforms each, which uses the keys up."""
    return _unit(_whole(jax.random.key_data(key), jnp.float32) + 0.5, jnp.float32)


def clone_keys(noise: Any) -> Any:
    """A row of a scan, unchanged. JAX's checker takes its keys for used when `vmap` moves them."""

    def clone(leaf: jax.Array) -> jax.Array:
        return jax.random.clone(leaf) if is_key(leaf) else leaf

    return jax.tree.map(clone, noise)


def uniform_pair(
    words: Words, index: jax.Array, attempt: Any, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Two uniforms strictly inside (0, 1) for each `index`, from the two words of a key."""

    def block(half: int) -> list[jax.Array]:
        counter = ~(2 * jnp.asarray(attempt, jnp.uint32) + half)
        return [_whole(word, wide) for word in threefry(words, (counter, index))]

    wide = jnp.promote_types(dtype, jnp.float32)
    fine: Any = [(x + 0.5) * 2.0**-31 for x in block(1)] if wide == jnp.float64 else [0.5, 0.5]
    u, v = (_unit(x + low, dtype) for x, low in zip(block(0), fine, strict=True))
    return u, v


def _whole(word: jax.Array, dtype: Any) -> jax.Array:
    return (word >> 1).astype(jnp.int32).astype(dtype)


def _unit(x: jax.Array, dtype: Any) -> jax.Array:
    """A number from 0 to 2**31, scaled to lie strictly inside (0, 1)."""
    limits = jnp.finfo(dtype)
    return jnp.clip((x * 2.0**-31).astype(dtype), limits.tiny, 1 - limits.epsneg)


def key_words(key: Key) -> Words:
    """The two words of a key, for `uniform_pair`."""
    data = jax.random.key_data(as_key(key))
    return data[0], data[1]


def uniform(key: Key, shape: Shape = (), dtype: Any = float) -> jax.Array:
    """Uniform draws strictly inside (0, 1)."""
    return _fill(key, shape, dtype, lambda u, v: (u, v))


def normal(key: Key, shape: Shape = (), dtype: Any = float) -> jax.Array:
    """Standard normal draws."""
    if math.prod(shape) == 1:  # with one of a pair unused, XLA would leave `materialize` scalar
        return _fill(key, shape, dtype, _normal_pair)
    return _fill(key, shape, dtype, lambda u, v: materialize(*_normal_pair(u, v)))


def integers(key: Key, shape: Shape, limit: Any) -> jax.Array:
    """Draws from 0 to `limit` - 1. Any range of them has its chance to within 2**-32."""
    bits = jnp.bitwise_xor(*threefry(key_words(key), (_INTEGERS, positions(shape))))
    return _high_word(bits, jnp.full(shape, limit, jnp.uint32)).astype(jnp.int32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """`lax.mulhi`, which JAX 0.10.2 cannot compile for several devices."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


@jax.jit
def _normal_pair(u: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    """Two independent standard normals from two uniforms, by way of half the angle."""
    radius = jnp.sqrt(-2 * jnp.log(u))
    sin, cos = sin_and_cos(math.pi * (v - 0.5))
    return radius * (cos - sin) * (cos + sin), radius * 2 * sin * cos


def _fill(key: Key, shape: Shape, dtype: Any, transform: Callable[..., Any]) -> jax.Array:
    size, dtype = math.prod(shape), jax.dtypes.canonicalize_dtype(dtype)

    def pairs(first: jax.Array, second: jax.Array, index: jax.Array) -> Any:
        return transform(*uniform_pair((first, second), index, 0, dtype))

    half = (size + 1) // 2
    if tricks.uses("fused_noise"):
        # A pair is made twice, by the kernels that use it, and not stored.
        index = positions(shape)
        first, second = pairs(*key_words(key), index % max(half, 1))
        return jnp.where(index < half, first, second)
    given = *key_words(key), lax.iota(jnp.uint32, half)
    if 2 < size < _SHORT and tricks.uses("flat_short_noise"):
        halves = flattened(pairs)(*given)
    else:
        halves = pairs(*given)
    # Joined as rows, the halves are not fused into a gather that follows, which would be scalar.
    draws = halves[0] if size == 1 else jnp.hstack([x[None] for x in halves])[0, :size]
    return draws.reshape(shape)


def uniform_at(seed: jax.Array, offset: jax.Array, count: jax.Array) -> jax.Array:
    """Uniform number `count` of the stream that two independent uniforms name.

    Four-word Threefry fuses with the arithmetic around it, so this suits a tight loop.
    """
    words = [lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in (seed, offset)]
    words += [count.astype(jnp.uint32), jnp.uint32(0)]
    bits = jax.random.bits(
        jax.random.wrap_key_data(jnp.stack(words), impl="threefry4x32"), (), jnp.uint32
    )
    return ((bits >> 9).astype(jnp.int32).astype(seed.dtype) + 0.5) * 2.0**-23
