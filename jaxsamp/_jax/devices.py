"""Laying a batch over every device of every host."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsamp._jax.programs import Program, describe_aval, is_tracing
from jaxsamp.core.trees import PyTree, is_key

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


def is_shared() -> bool:
    """Whether a batch is to be shared out, as it is in a plain call with several devices."""
    return not is_tracing() and len(usable()) > 1


def own_layout() -> contextlib.AbstractContextManager[None]:
    """A context in which a plain call sets aside the mesh of `jax.set_mesh`."""
    if is_tracing() or jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(None)


def least(number: int) -> int:
    """The least of the hosts' numbers. Every host that has a usable device must ask."""
    if all(device.process_index == jax.process_index() for device in usable()):
        return number
    with own_layout():  # as two words, since JAX may hold only 32 bits
        words = multihost_utils.process_allgather(np.array(divmod(number, 2**31), np.int32))
    return min(high * 2**31 + low for high, low in words.tolist())


def is_spread(tree: PyTree) -> bool:
    """Whether any of these arrays lies on all of several devices."""
    count = len(usable())
    return count > 1 and any(
        _is_placed(leaf) and leaf.sharding.num_devices == count for leaf in jax.tree.leaves(tree)
    )


def _is_placed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed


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
    """The arrays, whole and tied to no device, so that any computation may take them."""
    if not is_shared():
        return tree

    def untie(leaf: Any) -> Any:
        if not _is_placed(leaf):
            return leaf
        if is_key(leaf):
            data = untie(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return jax.device_put(np.asarray(leaf))  # only what comes from the host is tied to none

    with own_layout():
        return jax.tree.map(untie, tree)


def portable(fn: Callable[..., PyTree], *like: PyTree) -> Callable[..., PyTree]:
    """Under `jit`, `fn` for arguments on our mesh, though what it captures may be on another."""
    return _bound(Program(fn, *jax.tree.map(lambda x: describe_aval(jax.typeof(x)), like)))


def _bound(program: Program) -> Callable[..., PyTree]:
    with jax.core.eval_context():
        return functools.partial(program, here(program.captured))


def on_each(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn` on each device, with the whole of its arguments. Their results' rows are joined."""
    whole, rows = PartitionSpec(), PartitionSpec(RUNS)
    return jax.shard_map(fn, mesh=mesh(), in_specs=whole, out_specs=rows, check_vma=False)


def split(flags: PyTree, tree: PyTree) -> PyTree:
    """Under `jit`, share out the rows of each leaf whose flag is set, and copy the others."""
    layout = jax.tree.map(lambda flag: sharding(RUNS) if flag else sharding(), flags)
    return jax.lax.with_sharding_constraint(tree, layout)


def settle(flags: PyTree, tree: PyTree) -> PyTree:
    """`split` for the results of a `jit`, whose rows have to be copied unless they share evenly."""
    count = len(usable())
    return split(jax.tree.map(lambda flag, x: flag and len(x) % count == 0, flags, tree), tree)


def apart(fn: Callable[[PyTree], PyTree], flags: PyTree, tree: PyTree) -> PyTree:
    """Under `jit`, update the flagged leaves by `fn`, each device its own rows, with no traffic."""
    count = len(usable())

    def fill(flag: bool, x: jax.Array) -> jax.Array:
        spare = -len(x) % count if flag else 0
        return jnp.concatenate([x, *[x[-1:]] * spare]) if spare else x

    def share(flag: bool, x: jax.Array) -> jax.ShapeDtypeStruct:
        like = describe_aval(jax.typeof(x))
        return like.update(shape=(len(x) // count, *x.shape[1:])) if flag else like

    filled = jax.tree.map(fill, flags, tree)
    program = Program(fn, jax.tree.map(share, flags, filled))
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in program.captured):
        return portable(fn, tree)(tree)  # types that name the user's mesh cannot enter `shard_map`
    specs = jax.tree.map(lambda flag: PartitionSpec(RUNS) if flag else PartitionSpec(), flags)
    new = jax.shard_map(
        _bound(program), mesh=mesh(), in_specs=(specs,), out_specs=specs, check_vma=False
    )(filled)
    return jax.tree.map(lambda flag, x, old: x[: len(old)] if flag else x, flags, new, tree)


def gather(tree: PyTree) -> PyTree:
    """Under `jit`, put the whole of each leaf on every device."""
    return jax.lax.with_sharding_constraint(tree, sharding())
