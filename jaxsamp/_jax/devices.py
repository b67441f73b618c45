"""Laying a batch over every device of every host."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsamp.core.trees import PyTree

RUNS = "runs"


def mesh() -> Mesh:
    """All the devices of the default back end, along one axis."""
    return Mesh(np.array(usable()), (RUNS,))


def usable() -> list[jax.Device]:
    """Every device, or only the one chosen by `jax.default_device`."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.devices(chosen)
    return [chosen]


def sharding(*axes: str | None) -> NamedSharding:
    """A layout that splits the axis named `RUNS` and copies the rest."""
    return NamedSharding(mesh(), PartitionSpec(*axes))


def everywhere(tree: PyTree) -> PyTree:
    """A copy on every device of arrays that every host holds."""
    if len(usable()) == 1:
        return tree

    def copy(leaf: jax.Array) -> jax.Array:
        local = [jax.device_put(leaf, device) for device in mesh().local_devices]
        return jax.make_array_from_single_device_arrays(local[0].shape, sharding(), local)

    return jax.tree.map(copy, tree)


def here(tree: PyTree) -> PyTree:
    """This host's first copy of arrays that are on every device."""
    if len(usable()) == 1:
        return tree
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def split(tree: PyTree) -> PyTree:
    """Under `jit`, share out the leading axis of each leaf among the devices."""
    return jax.lax.with_sharding_constraint(tree, sharding(RUNS))


def gather(tree: PyTree) -> PyTree:
    """Under `jit`, put the whole of each leaf on every device."""
    return jax.lax.with_sharding_constraint(tree, sharding())
