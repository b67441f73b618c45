"""Refusing work that cannot fit, before it starts."""

import functools
import math

import jax
import psutil

from jaxsamp.core.trees import PyTree


@functools.cache
def capacity() -> int:
    """The bytes of memory on the default device."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total


def size_of(tree: PyTree) -> int:
    """The bytes in a pytree of arrays, or of their descriptions."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_room(size: int) -> None:
    """Raise if a result of `size` bytes cannot be made, which may take one copy of it."""
    if 2 * size > capacity():
        raise ValueError(
            f"The result would take {size / 1e9:,.1f} GB, and the limit is half of the device's "
            f"memory, {capacity() / 2e9:,.1f} GB. Keep less: record a summary in place of every "
            "particle or draw, thin the chains, or return only the fields that you need."
        )
