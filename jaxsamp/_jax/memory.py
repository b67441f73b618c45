"""Refusing work that cannot fit, before it starts."""

import functools
import math
from typing import Any

import jax

from jaxsamp._jax import devices, limits
from jaxsamp.core.trees import PyTree


def capacity() -> int:
    """The bytes of memory on a device in use: the least, of those on this host."""
    return min(_capacity(x) for x in devices.usable() if x.process_index == jax.process_index())


@functools.cache
def _capacity(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or limits.host_memory()


def needed_by(executable: Any) -> int:
    """The bytes that compiled code works in and returns on a device, or 0 if XLA does not say."""
    figures = executable.memory_analysis()
    return figures.temp_size_in_bytes + figures.output_size_in_bytes if figures else 0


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
