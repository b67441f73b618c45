"""The loop that every fit runs, and the optax step inside those that follow a gradient."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsamp.core.arrays import (
    PyTree,
    as_count,
    cast_like,
    invalid_value,
    is_finite,
    only_where,
    select,
)
from jaxsamp.core.compiled import compiled, recall, stage
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.loops import firm, iterate
from jaxsamp.core.random import Key, as_key
from jaxsamp.core.status import Result, Status, first_failure
from jaxsamp.core.struct import Struct, static


class Trace(NamedTuple):
    """A fit's steps, along the leading axis. They are NaN after a failure."""

    params: PyTree
    """The parameters that each step began with."""
    objective: jax.Array
    """What each step measured at them."""


class Fit(Result):
    """What a fit found. `params` is NaN if it failed, but not if it had only `NOT_SETTLED`."""

    params: PyTree
    trace: Trace
    status: jax.Array
    failed_step: jax.Array

    _shown: ClassVar[tuple[str, ...]] = ("params",)


class Progress(NamedTuple):
    """Where a fit stands between steps."""

    params: PyTree
    carry: PyTree
    """Whatever else the method keeps."""
    status: jax.Array
    failed_step: jax.Array


class Step(NamedTuple):
    """The outcome of one step."""

    params: PyTree
    carry: PyTree
    objective: jax.Array
    status: jax.Array
    notes: PyTree = None
    """What else to keep of each step, for `finish`."""


class Method(Struct):
    """A fit, as its first state, its step and its result."""

    params: PyTree
    constraints: PyTree
    num_steps: int = static()

    @property
    def space(self) -> FreeSpace:
        """The free parameters."""
        return FreeSpace(self.constraints, self.params)

    def begin(self, key: Key) -> PyTree:
        """The first carry."""
        raise NotImplementedError

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: PyTree) -> Step:
        """One step."""
        raise NotImplementedError

    def finish(self, key: Key, end: Progress, trace: Trace, notes: PyTree) -> Any:
        """The result."""
        raise NotImplementedError

    def average(self, end: Progress, trace: Trace, share: float) -> PyTree:
        """The mean of the parameters over the last `share` of the steps, or NaN after a failure."""
        space = self.space
        mean = self.tail(end, trace, share).mean(0)
        return space.unravel(only_where(end.status == 0, mean), space.position)

    def tail(self, end: Progress, trace: Trace, share: float) -> jax.Array:
        """The free parameters after each of the last `share` of the steps, as rows."""
        rows = jnp.concatenate(
            [jax.vmap(self.space.ravel)(trace.params), self.space.ravel(end.params)[None]]
        )
        return rows[-max(1, int(share * self.num_steps)) :]


def run(key: Key, method: Method, progress: bool) -> Any:
    """Take all of a method's steps, and stop changing anything at the first failure."""
    key, num_steps = as_key(key), as_count(method.num_steps, "num_steps")
    log, state = _begin(key, method)
    log, state = iterate(stage(_advance, key, method), log, state, num_steps, progress)
    return _finish(key, method, log, state)


@compiled
def _begin(key: Key, method: Method) -> tuple[PyTree, Progress]:
    params = firm(method.space.position)
    carry = firm(method.begin(jax.random.fold_in(key, 0)))
    status = first_failure({Status.BAD_START: ~is_finite(method.space.release(params))})
    step = jax.eval_shape(lambda: method.advance(key, jnp.zeros((), int), params, carry))
    log = jax.tree.map(
        lambda x: jnp.full((method.num_steps, *x.shape), invalid_value(x.dtype), x.dtype),
        (Trace(params, step.objective), step.notes),
    )
    return log, firm(Progress(params, carry, status, jnp.where(status == 0, -1, 0)))


def _advance(
    key: Key, method: Method, log: PyTree, state: Progress, start: jax.Array, stop: jax.Array
) -> tuple[PyTree, Progress]:
    def one(number: jax.Array, both: tuple[PyTree, Progress]) -> tuple[PyTree, Progress]:
        log, state = both
        step_key = jax.random.fold_in(jax.random.fold_in(key, 1), number)
        step = method.advance(step_key, number, state.params, state.carry)
        status = first_failure({Status.DIVERGED: ~is_finite(step.params)}, step.status)
        new = Progress(step.params, step.carry, status, jnp.where(status == 0, -1, number))
        entry = only_where(state.status == 0, (Trace(state.params, step.objective), step.notes))
        log = jax.tree.map(lambda rows, row: rows.at[number].set(row), log, entry)
        return log, select(state.status == 0, cast_like(new, state), state)

    return lax.fori_loop(start, stop, one, (log, state))


@compiled
def _finish(key: Key, method: Method, log: PyTree, state: Progress) -> Any:
    return method.finish(jax.random.fold_in(key, 2), state, *log)


def as_optimizer(optimizer: Any) -> Any:
    """An optax optimiser, or None, in a form that owns its compiled code."""
    if optimizer is None:
        return None
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be one of optax's, such as optax.adam(0.05), not {optimizer!r}."
        )
    return optax.GradientTransformation(recall(optimizer.init), recall(optimizer.update))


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

    learning_rate: ClassVar[float]
    """The first rate of the default optimiser."""

    def max_norm(self) -> float:
        """Where the default optimiser clips a gradient."""
        raise NotImplementedError

    def gradient(
        self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: PyTree
    ) -> Gradient:
        """The gradient in `free`, where `at(free)` gives the parameters."""
        raise NotImplementedError

    def first_carry(self, key: Key) -> PyTree:
        """What `gradient` keeps between steps."""
        return None

    def _optimizer(self) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        # Clipping and a short memory let the steps recover from a poor start's huge gradients.
        rate = optax.cosine_decay_schedule(self.learning_rate, self.num_steps, alpha=0.01)
        return optax.chain(
            optax.clip_by_global_norm(self.max_norm()), optax.adam(rate, b1=0.8, b2=0.95)
        )

    def begin(self, key: Key) -> _Climb:
        space = self.space
        vector = space.release(space.position)
        free = space.as_tree(vector / space.units())
        return _Climb(
            free, self._optimizer().init(free), jnp.zeros(vector.shape, bool), self.first_carry(key)
        )

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: _Climb) -> Step:
        def at(free: PyTree) -> PyTree:
            return self.space.constrain(flatten(free) * self.space.units())

        gradient = self.gradient(key, number, at, carry.free, carry.inner)
        descent = jax.tree.map(jnp.negative, gradient.direction)
        updates, memory = self._optimizer().update(descent, carry.memory, carry.free)
        free = optax.apply_updates(carry.free, updates)
        status = first_failure({Status.DIVERGED: ~is_finite((descent, free))}, gradient.status)
        carry = _Climb(free, memory, carry.has_slope | (flatten(descent) != 0), gradient.carry)
        return Step(at(free), carry, gradient.objective, status)


def flatten(tree: PyTree) -> jax.Array:
    """All the leaves of a pytree as one vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])
