"""Fits that follow a noisy gradient with an optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, flatten, is_finite
from jaxsamp.learn.loop import Method, Step


def as_optimizer(optimizer: Any) -> Any:
    """An optax optimiser, or None, as a pytree."""
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be one of optax's, such as optax.adam(0.05), not {optimizer!r}."
        )
    methods = (as_function(getattr(optimizer, name), name) for name in ("init", "update"))
    return optax.GradientTransformation(*(Partial(_explained, method) for method in methods))


class _NeedsLineSearch(TypeError):
    """The optimiser wants to evaluate the objective."""


def _explained(method: Callable[..., Any], *args: Any, **extras: Any) -> Any:
    """Call an optimiser's method, and say in a sentence why it cannot work."""
    try:
        return method(*args, **extras)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        advice = "Use one that needs only gradients, such as optax.adam(0.05)."
        if "value_fn" in str(error) and not extras:
            raise _NeedsLineSearch(
                f"This optimizer has a line search, which a noisy objective would mislead. {advice}"
            ) from None
        raise TypeError(
            f"This optimizer cannot step from gradients and parameters alone ({error}). {advice}"
        ) from error


def has_line_search(optimizer: Any, point: jax.Array) -> bool:
    """Whether an optimiser from `as_optimizer` has to be given the objective."""
    try:
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), point)
    except _NeedsLineSearch:
        return True
    return False


class Gradient(NamedTuple):
    """A noisy direction of ascent, shaped like the parameters."""

    direction: PyTree
    objective: jax.Array
    status: jax.Array
    carry: PyTree = None


class _Climb(NamedTuple):
    free: PyTree
    memory: PyTree
    has_slope: jax.Array
    inner: PyTree


class Ascent(Method):
    """Stochastic gradient ascent on the unconstrained scale.

    The optimiser sees a pytree like the parameters, with None for those that are fixed.
    """

    optimizer: Any

    def gradient(
        self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: PyTree
    ) -> Gradient:
        """The gradient in `free`, where `at(free)` gives the parameters."""
        raise NotImplementedError

    def first_carry(self, key: Key, free: PyTree) -> PyTree:
        """What `gradient` keeps between steps."""
        return None

    def _optimizer(self) -> Any:
        return self.optimizer

    def begin(self, key: Key) -> _Climb:
        space = self.space
        vector = space.to_steps(space.position)
        free = space.as_tree(vector)
        memory, has_slope = self._optimizer().init(free), jnp.zeros(vector.shape, bool)
        return _Climb(free, memory, has_slope, self.first_carry(key, free))

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: _Climb) -> Step:
        def at(free: PyTree) -> PyTree:
            return self.space.from_steps(flatten(free))

        gradient = self.gradient(key, number, at, carry.free, carry.inner)
        descent = jax.tree.map(jnp.negative, gradient.direction)
        updates, memory = self._optimizer().update(descent, carry.memory, carry.free)
        free = optax.apply_updates(carry.free, updates)
        status = first_failure({Status.DIVERGED: ~is_finite((descent, free))}, gradient.status)
        carry = _Climb(free, memory, carry.has_slope | (flatten(descent) != 0), gradient.carry)
        return Step(at(free), carry, gradient.objective, status)
