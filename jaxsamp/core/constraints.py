"""Constraints on parameters, and the map between a pytree and a free vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.core.arrays import as_array, as_floats
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree


class Constraint(Struct):
    """Open bounds on a variable, either of which may be absent, or that it does not move."""

    low: Any = None
    high: Any = None
    is_fixed: bool = static(default=False)

    def constrain(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value, and the log of its derivative, which is -inf if it rounds to a bound."""
        low, high = (
            None if x is None else jnp.asarray(x, free.dtype) for x in (self.low, self.high)
        )
        if low is not None and high is not None:
            value = low + (high - low) * jax.nn.sigmoid(free)
            slope = jnp.log(high - low) - jax.nn.softplus(free) - jax.nn.softplus(-free)
        elif low is not None:
            value, slope = low + jnp.exp(free), free
        elif high is not None:
            value, slope = high - jnp.exp(free), free
        else:
            return free, jnp.zeros_like(free)
        inside = (value > (-jnp.inf if low is None else low)) & (
            value < (jnp.inf if high is None else high)
        )
        return value, jnp.where(inside, slope, -jnp.inf)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        """The inverse of `constrain`, which is not finite outside the bounds."""
        if self.low is None:
            return value if self.high is None else jnp.log(self.high - value)
        return jnp.log(value - self.low) - (0 if self.high is None else jnp.log(self.high - value))


positive = Constraint(low=0.0)
"""The constraint that a variable is above zero."""

fixed = Constraint(is_fixed=True)
"""The constraint that a variable keeps its starting value."""


def interval(low: Any, high: Any) -> Constraint:
    """The constraint that a variable lies strictly between two bounds. One may be infinite."""
    bounds = [as_array(low, "low"), as_array(high, "high")]
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        return Constraint(*bounds)
    if not np.all(np.less(*bounds)):
        raise ValueError(f"interval needs low < high, and got {low} and {high}.")
    if any(np.isinf(bound).any() != np.isinf(bound).all() for bound in bounds):
        raise ValueError("A bound of interval must be finite for every element, or for none.")
    low, high = (None if np.isinf(bound).all() else bound for bound in bounds)
    return Constraint(low, high)


class FreeSpace:
    """The free variables of pytrees like `position`, as one unconstrained vector."""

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

    def ravel(self, tree: PyTree) -> jax.Array:
        """The free leaves of a pytree as one vector, with no change of scale."""
        leaves = jax.tree.leaves(jax.tree.broadcast(tree, self.position))
        parts = [jnp.broadcast_to(leaves[i], self.leaves[i].shape).ravel() for i in self.moving]
        return jnp.concatenate(parts).astype(
            jnp.result_type(*(self.leaves[i] for i in self.moving))
        )

    def unravel(self, vector: jax.Array, others: PyTree) -> PyTree:
        """The inverse of `ravel`, with the fixed leaves taken from `others`."""
        leaves, start = jax.tree.leaves(others), 0
        for i in self.moving:
            like = self.leaves[i]
            stop = start + math.prod(like.shape)
            leaves[i], start = vector[start:stop].reshape(like.shape).astype(like.dtype), stop
        return jax.tree.unflatten(self.structure, leaves)

    def as_tree(self, vector: jax.Array) -> PyTree:
        """A vector in the shape of a position, with None for each fixed leaf."""
        leaves = jax.tree.leaves(self.unravel(vector, self.position))
        return self.structure.unflatten(
            x if i in self.moving else None for i, x in enumerate(leaves)
        )

    def to_steps(self, position: PyTree) -> jax.Array:
        """`unconstrain`, in a fit's units of step."""
        return self.unconstrain(position) / self.units()

    def from_steps(self, vector: jax.Array) -> PyTree:
        """The inverse of `to_steps`."""
        return self.constrain(vector * self.units())

    def units(self) -> jax.Array:
        """A fit's unit of step: 1, or the size of a start that is unconstrained and larger."""
        pairs = zip(self.rules, self.leaves, strict=True)
        sizes = [jnp.abs(x) if rule.low is None and rule.high is None else 1 for rule, x in pairs]
        return jnp.maximum(self.ravel(self.structure.unflatten(sizes)), 1)

    def unconstrain(self, position: PyTree) -> jax.Array:
        """The vector that stands for a position."""
        pairs = zip(self.rules, jax.tree.leaves(position), strict=True)
        return self.ravel(jax.tree.unflatten(self.structure, [r.unconstrain(x) for r, x in pairs]))

    def constrain(self, vector: jax.Array) -> PyTree:
        """The position that a vector stands for."""
        return self.constrain_with_jacobian(vector)[0]

    def constrain_with_jacobian(self, vector: jax.Array) -> tuple[PyTree, jax.Array]:
        """The position, and the log determinant of the map to it."""
        leaves = jax.tree.leaves(self.unravel(vector, self.position))
        log_jacobian = jnp.zeros((), vector.dtype)
        for i in self.moving:
            leaves[i], slope = self.rules[i].constrain(leaves[i])
            log_jacobian += slope.sum()
        return jax.tree.unflatten(self.structure, leaves), log_jacobian


def _rules(constraints: PyTree, position: PyTree, path: str) -> list[Constraint]:
    """One constraint for each leaf of `position`. A name that is left out is free."""
    if constraints is None or isinstance(constraints, Constraint):
        return [constraints or Constraint()] * len(jax.tree.leaves(position))
    named = jax.tree_util.tree_flatten_with_path(position, lambda node: node is not position)[0]
    parts = {jax.tree_util.keystr(key, simple=True): part for key, part in named if key}
    given = jax.tree_util.tree_flatten_with_path(constraints, lambda node: node is not constraints)
    if any(not key for key, _ in given[0]):
        raise TypeError(
            f"constraints{path} must be js.positive, js.interval(low, high) or js.fixed, "
            f"and got {constraints!r}."
        )
    rules = {jax.tree_util.keystr(key, simple=True): rule for key, rule in given[0]}
    if not parts:
        raise ValueError(
            f"constraints{path} is for one array, so it must be a bare js.positive, js.fixed or "
            "js.interval(low, high). To keep the names of a Series, pass dict(series)."
        )
    if unknown := sorted(rules.keys() - parts.keys()):
        raise ValueError(f"constraints{path} names {unknown}, but the variables are {list(parts)}.")
    return [r for name, x in parts.items() for r in _rules(rules.get(name), x, f"{path}[{name!r}]")]
