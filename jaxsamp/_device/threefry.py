"""The Threefry hash of JAX's random numbers (Salmon, Moraes, Dror and Shaw, 2011).

On a CPU, JAX runs its rounds as a loop of nine kernels. The same bits from one kernel take under
half the time, both to compile and to run.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxsamp._device import tricks
from jaxsamp._device.fusion import materialize

Words = tuple[jax.Array, jax.Array]

_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = np.array([[13, 15, 26, 6], [17, 29, 16, 24]], np.uint32)


@jax.jit
def threefry(key: Words, counter: Words) -> Words:
    """Two random words for each pair of counter words. All four are uint32, and broadcast."""
    if not tricks.uses("inline_threefry"):
        return tuple(threefry2x32_p.bind(*jnp.broadcast_arrays(*key, *counter)))
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    x, y = jnp.broadcast_arrays(counter[0] + key[0], counter[1] + key[1])
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            x = lax.add(x, y)
            y = lax.bitwise_xor(
                x, lax.bitwise_or(lax.shift_left(y, bits), lax.shift_right_logical(y, 32 - bits))
            )
        x, y = x + schedule[(group + 1) % 3], y + schedule[(group + 2) % 3] + (group + 1)
    x, y = materialize(x, y)
    return x, y
