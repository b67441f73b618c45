"""Constraints on parameters, and the map between a pytree and a free vector."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.core.arrays import as_array, as_floats
from jaxsamp.core.matrices import diagonal, product
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, flatten

Shape = tuple[int, ...]

_OURS = (
    "js.positive, js.interval(low, high), js.simplex, js.ordered, js.positive_definite or js.fixed"
)
# How far a sum may be from one, or a matrix from symmetric, and still be taken as rounded.
_ROUNDING = 1e-4


class Constraint(Struct):
    """A set of values, as a smooth map onto it from free numbers. This one is all real numbers."""

    is_fixed: ClassVar[bool] = False

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the free numbers that stand for a value of this shape."""
        return shape

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value, and terms of the log Jacobian, which is -inf if it rounds to the boundary."""
        return free, jnp.zeros_like(free)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`, which is not finite outside the set."""
        return value

    def has_units(self, shape: Shape) -> Any:
        """Which free numbers have units, and are not logarithms."""
        return type(self) is Constraint


class _Fixed(Constraint):
    is_fixed = True


class _Interval(Constraint):
    """Open bounds, one of which may be None."""

    low: Any
    high: Any

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        low: Any
        high: Any
        low, high = (
            None if x is None else jnp.asarray(x, free.dtype) for x in (self.low, self.high)
        )
        if low is None:
            value, slope = high - jnp.exp(free), free
        elif high is None:
            value, slope = low + jnp.exp(free), free
        else:
            value = low + (high - low) * jax.nn.sigmoid(free)
            slope = jnp.log(high - low) - jax.nn.softplus(free) - jax.nn.softplus(-free)
        inside = (value > (-jnp.inf if low is None else low)) & (
            value < (jnp.inf if high is None else high)
        )
        return value, jnp.where(inside, slope, -jnp.inf)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        if self.low is None:
            return jnp.log(self.high - value)
        return jnp.log(value - self.low) - (0 if self.high is None else jnp.log(self.high - value))


class _Simplex(Constraint):
    """Isometric log ratios (Egozcue and others, 2003), which favour no component."""

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError(f"simplex needs a last axis of two or more, and got shape {shape}.")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Free number k compares the mean of the first k logs with the next (Helmert's basis).
        k = jnp.arange(1, free.shape[-1] + 1, dtype=free.dtype)
        parts, zero = free / jnp.sqrt(k * (k + 1)), jnp.zeros_like(free[..., :1])
        later = jnp.cumsum(parts[..., ::-1], -1)[..., ::-1]
        logs = jnp.concatenate([later, zero], -1) - jnp.concatenate([zero, k * parts], -1)
        logs = jax.nn.log_softmax(logs)
        value = jnp.exp(logs)
        slope = logs.sum(-1) + math.log(value.shape[-1]) / 2
        return value, jnp.where((value > 0).all(-1), slope, -jnp.inf)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        k, logs = jnp.arange(1, value.shape[-1], dtype=value.dtype), jnp.log(value)
        free = (jnp.cumsum(logs[..., :-1], -1) - k * logs[..., 1:]) / jnp.sqrt(k * (k + 1))
        return jnp.where(jnp.abs(value.sum(-1, keepdims=True) - 1) < _ROUNDING, free, jnp.nan)


class _Ordered(Constraint):
    """The first element, and the log of each gap."""

    def free_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("ordered is for the last axis of one array, and got a scalar.")
        return shape

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        value = jnp.cumsum(jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], -1), -1)
        gaps = jnp.diff(value)
        return value, jnp.where((gaps > 0) & (gaps < jnp.inf), free[..., 1:], -jnp.inf)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], -1)

    def has_units(self, shape: Shape) -> Any:
        return np.arange(shape[-1]) == 0


class _PositiveDefinite(Constraint):
    """Each variable's log sd given those before it, then its slopes on their innovations.

    These stay nearly independent, and finite, as a correlation nears one (Pourahmadi, 1999).
    """

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError(f"positive_definite needs square matrices, and got shape {shape}.")
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = math.isqrt(2 * free.shape[-1])
        logs, identity = free[..., :size], jnp.eye(size, dtype=free.dtype)
        places = np.zeros((size, size), int)
        places[np.tril_indices(size, -1)] = np.arange(size, free.shape[-1])
        factor = jnp.exp(logs)[..., None, :] * jnp.where(places > 0, free[..., places], identity)
        value = product(factor, factor.mT)
        value = jnp.where(places > 0, value, value.mT)
        # The matrix must survive its rounding, with room to spare for the user's own factoring.
        margin = 1 - 4 * size * jnp.finfo(free.dtype).eps * identity
        inside = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(value) * margin))
        slope = size * math.log(2) + 2 * (np.arange(size, 0, -1, dtype=free.dtype) * logs).sum(-1)
        return value, jnp.where(inside.all((-2, -1)), slope, -jnp.inf)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        factor, sds = jnp.linalg.cholesky(value), jnp.sqrt(diagonal(value))
        rows, columns = np.tril_indices(value.shape[-1], -1)
        ratios = (factor / diagonal(factor)[..., None, :])[..., rows, columns]
        free = jnp.concatenate([jnp.log(diagonal(factor)), ratios], -1)
        symmetric = jnp.abs(value - value.mT) <= _ROUNDING * sds[..., None] * sds[..., None, :]
        return jnp.where(symmetric.all((-2, -1))[..., None], free, jnp.nan)

    def has_units(self, shape: Shape) -> Any:
        return np.arange(self.free_shape(shape)[-1]) >= shape[-1]


positive: Constraint = _Interval(0.0, None)
"""The constraint that a variable is above zero."""

simplex: Constraint = _Simplex()
"""The constraint that the last axis holds positive numbers that sum to one.

A density is that of all but the last of them, as a Dirichlet's is.
"""

ordered: Constraint = _Ordered()
"""The constraint that the last axis strictly increases."""

positive_definite: Constraint = _PositiveDefinite()
"""The constraint that the last two axes hold a symmetric, positive definite matrix.

A density is that of the lower triangle, as a Wishart's is.
"""

fixed: Constraint = _Fixed()
"""The constraint that a variable keeps its starting value."""


def interval(low: Any, high: Any) -> Constraint:
    """The constraint that a variable lies strictly between two bounds. One may be infinite."""
    bounds = [as_array(low, "low"), as_array(high, "high")]
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        return _Interval(*bounds)
    if not np.all(np.less(*bounds)):
        raise ValueError(f"interval needs low < high, and got {low} and {high}.")
    if any(np.isinf(bound).any() != np.isinf(bound).all() for bound in bounds):
        raise ValueError("A bound of interval must be finite for every element, or for none.")
    low, high = (None if np.isinf(bound).all() else bound for bound in bounds)
    return Constraint() if low is None and high is None else _Interval(low, high)


class FreeSpace:
    """The free variables of pytrees like `position`, as one unconstrained vector.

    That vector has `size` numbers, which is fewer than the variables hold if one is a simplex or
    a symmetric matrix. Only `ravel` and `unravel` deal in the variables' own numbers.
    """

    def __init__(self, constraints: PyTree, position: PyTree) -> None:
        self.structure: Any
        leaves, self.structure = jax.tree.flatten(position)
        self.rules = _rules(constraints, position, "")
        self.leaves = [
            jnp.asarray(leaf) if rule.is_fixed else as_floats(leaf)[0]
            for leaf, rule in zip(leaves, self.rules, strict=True)
        ]
        self.moving = [i for i, rule in enumerate(self.rules) if not rule.is_fixed]
        if not self.moving:
            raise ValueError("There is no free variable: every one is fixed, or there are none.")
        self.position = jax.tree.unflatten(self.structure, self.leaves)
        self.shapes = {i: self.rules[i].free_shape(self.leaves[i].shape) for i in self.moving}
        self.size = sum(map(math.prod, self.shapes.values()))

    def _join(self, leaves: list[Any], shapes: dict[int, Shape]) -> jax.Array:
        vector = flatten([jnp.broadcast_to(leaves[i], shape) for i, shape in shapes.items()])
        return vector.astype(jnp.result_type(*(self.leaves[i] for i in self.moving)))

    def _split(self, vector: jax.Array, shapes: dict[int, Shape], others: list[Any]) -> list[Any]:
        leaves, start = list(others), 0
        for i, shape in shapes.items():
            stop = start + math.prod(shape)
            leaves[i], start = vector[start:stop].reshape(shape).astype(self.leaves[i].dtype), stop
        return leaves

    def _own_shapes(self) -> dict[int, Shape]:
        return {i: self.leaves[i].shape for i in self.moving}

    def ravel(self, tree: PyTree) -> jax.Array:
        """The leaves that are not fixed, as one vector, with no change of scale."""
        leaves = jax.tree.leaves(jax.tree.broadcast(tree, self.position))
        return self._join(leaves, self._own_shapes())

    def unravel(self, vector: jax.Array, others: PyTree) -> PyTree:
        """The inverse of `ravel`, with the fixed leaves taken from `others`."""
        leaves = self._split(vector, self._own_shapes(), jax.tree.leaves(others))
        return self.structure.unflatten(leaves)

    def per_coordinate(self, sizes: PyTree) -> jax.Array:
        """A number, or a pytree prefix of sizes of step, as one for each free number."""
        leaves = jax.tree.leaves(jax.tree.broadcast(sizes, self.position))
        for i, shape in self.shapes.items():
            if shape != self.leaves[i].shape and jnp.shape(leaves[i]) == self.leaves[i].shape:
                raise ValueError("Give one size of step for a whole simplex or symmetric matrix.")
        return self._join(leaves, self.shapes)

    def as_tree(self, vector: jax.Array) -> PyTree:
        """A free vector, split among the variables, with None for each that is fixed."""
        return self.structure.unflatten(self._split(vector, self.shapes, [None] * len(self.leaves)))

    def to_steps(self, position: PyTree) -> jax.Array:
        """`unconstrain`, in a fit's units of step."""
        return self.unconstrain(position) / self.units()

    def from_steps(self, vector: jax.Array) -> PyTree:
        """The inverse of `to_steps`."""
        return self.constrain(vector * self.units())

    def units(self) -> jax.Array:
        """A fit's unit of step: 1, or the size of a start that is unconstrained and larger."""
        flags = [rule.has_units(x.shape) for rule, x in zip(self.rules, self.leaves, strict=True)]
        sizes = jnp.abs(self.unconstrain(self.position))
        return jnp.where(self._join(flags, self.shapes) > 0, jnp.maximum(sizes, 1), 1)

    def unconstrain(self, position: PyTree) -> jax.Array:
        """The vector that stands for a position."""
        leaves = jax.tree.leaves(position)
        for i in self.moving:
            leaves[i] = self.rules[i].unconstrain(as_floats(leaves[i])[0])
        return self._join(leaves, self.shapes)

    def constrain(self, vector: jax.Array) -> PyTree:
        """The position that a vector stands for."""
        return self.constrain_with_jacobian(vector)[0]

    def constrain_with_jacobian(self, vector: jax.Array) -> tuple[PyTree, jax.Array]:
        """The position, and the log determinant of the map to it."""
        leaves = self._split(vector, self.shapes, self.leaves)
        log_jacobian = jnp.zeros((), vector.dtype)
        for i in self.moving:
            leaves[i], slope = self.rules[i].constrain(leaves[i])
            log_jacobian += slope.sum()
        return jax.tree.unflatten(self.structure, leaves), log_jacobian

    def errors(self, vector: jax.Array, covariance: jax.Array) -> PyTree:
        """Each variable's sd, by the delta method, from the free vector's covariance; 0 if fixed.

        A free number whose variance is not finite passes that on to the variables that it moves.
        """
        slopes = jax.jacfwd(lambda free: self.ravel(self.constrain(free)))(vector)
        lengths = jnp.abs(slopes).max(1)  # taken out, since a tiny variable's square may underflow
        slopes /= jnp.where(lengths > 0, lengths, 1)[:, None]
        variances = diagonal(covariance)
        known = jnp.isfinite(variances)
        squares = (product(slopes, jnp.where(known & known[:, None], covariance, 0)) * slopes).sum(
            1
        )
        squares += jnp.where((slopes != 0) & ~known, variances, 0).sum(1)
        zeros = [jnp.zeros(x.shape) for x in self.leaves]
        return self.unravel(lengths * jnp.sqrt(squares), zeros)


def _rules(constraints: PyTree, position: PyTree, path: str) -> list[Constraint]:
    """One constraint for each leaf of `position`. A name that is left out is free."""
    if constraints is None or isinstance(constraints, Constraint):
        return [constraints or Constraint()] * len(jax.tree.leaves(position))
    named = jax.tree_util.tree_flatten_with_path(position, lambda node: node is not position)[0]
    parts = {jax.tree_util.keystr(key, simple=True): part for key, part in named if key}
    given = jax.tree_util.tree_flatten_with_path(constraints, lambda node: node is not constraints)
    # Other libraries' constraints may be pytrees too, and those with no leaves would pass for none.
    is_container = isinstance(constraints, Mapping | list | tuple | type(position))
    if not is_container or any(not key for key, _ in given[0]):
        kind = type(constraints)
        raise TypeError(
            f"constraints{path} must be {_OURS}, and got {kind.__module__}.{kind.__qualname__}."
        )
    rules = {jax.tree_util.keystr(key, simple=True): rule for key, rule in given[0]}
    if not parts:
        raise ValueError(
            f"constraints{path} is for one array, so it must be a bare {_OURS}. "
            "To keep the names of a Series, pass dict(series)."
        )
    if unknown := sorted(rules.keys() - parts.keys()):
        raise ValueError(f"constraints{path} names {unknown}, but the variables are {list(parts)}.")
    return [r for name, x in parts.items() for r in _rules(rules.get(name), x, f"{path}[{name!r}]")]
