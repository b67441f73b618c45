"""Small operations on pytrees of arrays, and the values that stand for no value."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
LogDensity = Callable[[PyTree], Any]

# Integers have no NaN, so a count drawn with invalid parameters takes a value near the end of the
# range. That of 64 bits keeps its meaning when it is cut to 32.
_INVALID_COUNTS = {4: -2 * 10**9, 8: -2 * 10**9 * (2**32 + 1)}


def shapes(tree: PyTree) -> PyTree:
    """The shape of each leaf, for messages and comparisons."""
    return jax.tree.map(jnp.shape, tree)


def first_row(tree: PyTree) -> PyTree:
    """The first entry along each leaf's leading axis."""
    return jax.tree.map(lambda leaf: leaf[0], tree)


def prepend_row(row: PyTree, rows: PyTree) -> PyTree:
    """The rows of each leaf, with one more before them."""
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), row, rows)


def append_row(rows: PyTree, row: PyTree) -> PyTree:
    """The rows of each leaf, with one more after them."""
    return jax.tree.map(lambda xs, x: jnp.concatenate([xs, x[None]]), rows, row)


def describe_row(tree: PyTree) -> PyTree:
    """The shape and type of one row of each leaf."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


def is_float(leaf: Any) -> bool:
    """Whether an array, or the description of one, has a floating type."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def is_narrow(tree: PyTree) -> bool:
    """Whether a pytree holds floats of under 32 bits, which are too coarse for linear algebra."""
    return any(is_float(leaf) and leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(tree))


def is_key(leaf: Any) -> bool:
    """Whether an array holds typed random keys."""
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def is_count(leaf: Any) -> bool:
    """Whether an array, or the description of one, has an integer type with an invalid value."""
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.signedinteger) and dtype.itemsize in _INVALID_COUNTS


def where_invalid(leaf: Any) -> Any:
    """Where an array, JAX's or NumPy's, holds NaN or an invalid count."""
    if not is_count(leaf):
        return leaf != leaf
    # Both ends of the range are kept clear, so that a count cannot creep round unseen.
    limit = -invalid_value(leaf.dtype) // 200 * 199
    return (leaf <= -limit) | (leaf >= limit)


def with_nans(array: np.ndarray) -> np.ndarray:
    """The array with NaN for each invalid count. It keeps its type if it has none."""
    return np.where(gaps, np.nan, array) if (gaps := where_invalid(array)).any() else array


def is_invalid(draw: PyTree) -> jax.Array:
    """Whether a draw holds a NaN, or a count that stands for one."""
    flags = jnp.zeros((), bool)
    for leaf in jax.tree.leaves(draw):
        flags |= where_invalid(leaf).any()
    return flags


def is_finite(tree: PyTree) -> jax.Array:
    """Whether every number in a pytree is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def invalid_value(dtype: Any) -> Any:
    """What stands for "no value" in an array of this type."""
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return _INVALID_COUNTS.get(np.dtype(dtype).itemsize, jnp.iinfo(dtype).min)
    return jnp.nan if jnp.issubdtype(dtype, jnp.floating) else np.zeros((), dtype)


def only_where(valid: Any, tree: PyTree) -> PyTree:
    """The pytree where `valid`, which spans leading axes, and NaN elsewhere."""
    return select(valid, tree, jax.tree.map(lambda leaf: invalid_value(leaf.dtype), tree))


def select(flag: Any, on_true: PyTree, on_false: PyTree) -> PyTree:
    """`jnp.where` over pytrees, with a flag that spans leading axes."""

    def choose(a: Any, b: Any) -> Any:
        padding = (1,) * (jnp.ndim(a) - jnp.ndim(flag))
        return a if a is b else jnp.where(jnp.reshape(flag, jnp.shape(flag) + padding), a, b)

    return jax.tree.map(choose, on_true, on_false)


def cast_like(tree: PyTree, model: PyTree) -> PyTree:
    """The pytree in the types of `model`. A fraction that has to be a count becomes invalid."""

    def cast(leaf: Any, like: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        converted = leaf.astype(like.dtype)
        if is_count(leaf) and leaf.dtype != like.dtype:
            return only_where(leaf != invalid_value(leaf.dtype), converted)
        if is_float(leaf) and not is_float(like):
            return only_where(converted == leaf, converted)
        return converted

    return jax.tree.map(cast, tree, model)


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf with its dotted path, or with "x" if the pytree is one array."""
    leaves = jax.tree.leaves_with_path(tree)
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "x", x) for path, x in leaves
    ]


def scalar_names(tree: PyTree) -> list[str]:
    """A name for each number of a pytree, such as "slope[2]", in the order of `flatten`."""
    return [
        name + (str(list(index)) if index else "")
        for name, leaf in named_leaves(tree)
        for index in np.ndindex(np.shape(leaf))
    ]


def flatten(tree: PyTree) -> jax.Array:
    """All the leaves of a pytree as one vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def has_moved(before: PyTree, after: PyTree) -> jax.Array:
    """Whether two pytrees differ."""
    changes = jax.tree.map(lambda a, b: jnp.any(a != b), before, after)
    return jnp.array(jax.tree.leaves(changes)).any()


def strongly_typed(tree: PyTree) -> PyTree:
    """The pytree with no weak types, so that a loop's state keeps one signature."""
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.asarray(x).dtype), tree)
