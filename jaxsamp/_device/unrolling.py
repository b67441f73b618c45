"""Several steps for each turn of a loop, which spares an accelerator a copy of the whole carry."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import tricks
from jaxsamp.core.trees import PyTree


def steps_a_turn() -> int:
    """How far to unroll the particle engine's scan."""
    return 2 if tricks.uses("unroll") else 1


def apart(carry: PyTree) -> PyTree:
    """The same arrays. The next step reads them, and not the parts that they were made from."""
    return jax.tree.map(lax.optimization_barrier, carry) if tricks.uses("unroll") else carry


def own_zeros(log_weights: jax.Array) -> Any:
    """Zeros that the kernel which reads these weights can write. No weight is NaN.

    The two steps would share a plain array of zeros, and one of them would have to copy it.
    """
    return jnp.isnan(log_weights) if tricks.uses("unroll") else 0
