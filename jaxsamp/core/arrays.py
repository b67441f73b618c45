"""Turning what users hold into arrays, and saying what is wrong when that cannot be done."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.core.resolution import require_resolved
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, shapes

_ADD_AXIS = "Add a missing axis with x[None]."

Check = Callable[[np.ndarray, str], None]


def as_array(value: Any, name: str = "the value", check: Check | None = None) -> Any:
    """One array of JAX's precision. If that is 32 bits, `check` first sees the digits given."""
    array = as_exact_array(value, name)
    if isinstance(array, jax.Array):
        return array
    if check and jax.dtypes.canonicalize_dtype(float) == np.float32:
        check(array, name)
    converted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and converted is not array and np.any(converted != array):
        raise ValueError(
            f"{name} holds integers beyond 32 bits: centre them, or use floats or jax_enable_x64."
        )
    return converted


def as_exact_array(value: Any, name: str) -> Any:
    """One array, with all of its digits. None, pandas' NA and masked entries become NaN."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    try:
        if np.ma.isMaskedArray(value) and value.mask.any():
            value = np.ma.filled(value.astype(float), np.nan)
        elif hasattr(value, "isna") and np.asarray(value.isna()).any():
            value = value.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}. Keep only numeric columns.")
    return array


def as_arrays(tree: PyTree, name: str = "the value", check: Check | None = None) -> PyTree:
    """A pytree of arrays. A list of plain numbers is one array; names and functions are kept."""

    def is_numbers(node: Any) -> bool:
        if isinstance(node, list):
            return bool(node) and all(is_numbers(item) or item is None for item in node)
        return isinstance(node, numbers.Number | np.generic)

    def convert(leaf: Any) -> Any:
        is_array = is_numbers(leaf) or hasattr(leaf, "__array__")
        return as_array(leaf, name, check) if is_array else leaf

    return jax.tree.map(convert, tree, is_leaf=is_numbers)


def as_rows(
    tree: PyTree, name: str, fix: str = _ADD_AXIS, check: Check = require_resolved
) -> PyTree:
    """A pytree of data that share a leading axis. A list, or a tuple of numbers, holds rows."""

    def is_rows(node: Any) -> bool:
        if isinstance(node, tuple) and not hasattr(node, "_fields"):
            return all(isinstance(item, numbers.Number) for item in node)
        return isinstance(node, list | Struct)

    def convert(leaf: Any) -> PyTree:
        if isinstance(leaf, Struct):  # such as a batch of `final`, whose lists are not rows
            return jax.tree.map(lambda x: as_array(x, name, check), leaf)
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], dict):
            return {part: convert([row[part] for row in leaf]) for part in leaf[0]}
        if isinstance(leaf, list) and leaf and all(isinstance(row, jax.Array) for row in leaf):
            return jnp.stack(leaf)
        return as_array(leaf, name, check)

    rows = jax.tree.map(convert, tree, is_leaf=is_rows)
    leading_size(rows, name, fix)
    return rows


def as_floats(*values: Any) -> list[jax.Array]:
    """JAX arrays of one floating type."""
    if any(x is None for x in values):
        raise TypeError("None is not a number, and was given as a parameter.")
    arrays = [x if isinstance(x, int | float) else as_array(x, "a parameter") for x in values]
    dtype = jnp.result_type(float, *arrays)
    return [jnp.asarray(x, dtype) for x in arrays]


def promote(tree: PyTree) -> PyTree:
    """The pytree with its integers made floats."""
    return jax.tree.map(lambda leaf: as_floats(leaf)[0], tree)


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """A size, which has to be a whole number that is known before tracing."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets the size of arrays, so it must be static under jit and vmap.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, such as 10_000, and got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, and got {value}.")
    return int(value)


def leading_size(tree: PyTree, name: str, fix: str = _ADD_AXIS) -> int:
    """The length of the leading axis that all the leaves share."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(tree)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(
            f"{name} must be arrays with a leading axis of one length, and got shapes "
            f"{shapes(tree)}. {fix}"
        )
    return sizes.pop()[0]


def require_like(draw: PyTree, variable: PyTree, name: str) -> None:
    """Raise unless `draw` can replace `variable` with no broadcasting."""
    if shapes(draw) != shapes(variable):
        raise ValueError(
            f"{name} has shape {shapes(draw)}, but the variable that it replaces has shape "
            f"{shapes(variable)}. They must be the same: nothing is broadcast."
        )


def as_scalar(value: Any, name: str) -> jax.Array:
    """The value of a log density, which has to be a single number."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return a number, and returned {type(value).__name__}.")
    if jnp.shape(value) != ():
        raise ValueError(
            f"{name} must return a scalar, and returned shape {jnp.shape(value)}. "
            "Sum its terms, after checking that none of them was broadcast."
        )
    return as_floats(value)[0]


def as_lengths(lengths: PyTree, name: str) -> PyTree:
    """A positive number, or a pytree of them."""
    lengths = as_arrays(lengths, name)
    for leaf in jax.tree.leaves(lengths):
        if not isinstance(leaf, jax.core.Tracer) and not np.all((leaf > 0) & np.isfinite(leaf)):
            raise ValueError(f"{name} must be positive and finite, and got {lengths}.")
    return lengths


def as_shape(shape: Any) -> tuple[int, ...]:
    """A shape from a tuple, a list or one integer."""
    return tuple(map(int, shape)) if isinstance(shape, tuple | list) else (shape.__index__(),)
