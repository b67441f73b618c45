"""The sums that normalise log weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks

Sums = tuple[jax.Array, jax.Array, jax.Array]


def peak_and_sums(logs: jax.Array) -> Sums:
    """The largest of `logs`, and the sums of exp(logs - largest) and of its square.

    No log may be NaN or +inf. The largest has no derivative; if it is -inf, the sums mean nothing.
    """
    return _in_one_pass(logs) if tricks.uses("online_logsumexp") else _in_two_passes(logs)


def _in_two_passes(logs: jax.Array) -> Sums:
    peak = lax.stop_gradient(logs).max()
    relative = jnp.exp(logs - jnp.where(peak == -jnp.inf, 0, peak))
    return peak, relative.sum(), jnp.square(relative).sum()


@jax.custom_jvp
def _in_one_pass(logs: jax.Array) -> Sums:
    """Each partial sum keeps its own peak, so the kernel that makes `logs` can add them up."""
    ones = jnp.ones_like(logs)
    empty = tuple(np.array(x, logs.dtype) for x in (-np.inf, 0, 0))
    return lax.reduce((logs, ones, ones), empty, _merge, [0])


def _merge(these: Sums, those: Sums) -> Sums:
    gap = these[0] - those[0]
    shrink = jnp.where(these[0] == those[0], 1, jnp.exp(-jnp.abs(gap)))
    a, b = jnp.where(gap > 0, 1, shrink), jnp.where(gap > 0, shrink, 1)
    peak = jnp.maximum(these[0], those[0])
    return peak, a * these[1] + b * those[1], a * a * these[2] + b * b * those[2]


@_in_one_pass.defjvp
def _slopes(primals: Any, tangents: Any) -> tuple[Sums, Sums]:
    return jax.jvp(_in_two_passes, primals, tangents)
