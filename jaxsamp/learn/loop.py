"""The loop that every fit runs."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.compiled import compiled, stage
from jaxsamp._jax.loops import iterate
from jaxsamp._jax.random import Key, as_key, derive
from jaxsamp.core.arrays import as_count
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Result, Status, first_failure
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import (
    PyTree,
    append_row,
    cast_like,
    invalid_value,
    is_finite,
    only_where,
    select,
    strongly_typed,
)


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

    def _detail(self, run: tuple[int, ...]) -> str:
        return (step := super()._detail(run)) and f"{step} of the fit"


class FitState(NamedTuple):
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

    def finish(self, key: Key, end: FitState, trace: Trace, notes: PyTree) -> Any:
        """The result."""
        raise NotImplementedError

    def average(self, end: FitState, trace: Trace, share: float) -> PyTree:
        """The mean of the parameters over the last `share` of the steps, or NaN after a failure."""
        space = self.space
        mean = self.tail(end, trace, share).mean(0)
        return space.unravel(only_where(end.status == 0, mean), space.position)

    def as_errors(self, errors: jax.Array) -> PyTree:
        """The errors of the free parameters in the shape of all, with zero for those fixed."""
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), self.space.position)
        return self.space.unravel(errors, zeros)

    def tail(self, end: FitState, trace: Trace, share: float) -> jax.Array:
        """The free parameters after each of the last `share` of the steps, as rows."""
        rows = append_row(jax.vmap(self.space.ravel)(trace.params), self.space.ravel(end.params))
        return rows[-max(1, int(share * self.num_steps)) :]


def run(key: Key, method: Method, progress: bool) -> Any:
    """Take all of a method's steps, and stop changing anything at the first failure."""
    key, num_steps = as_key(key), as_count(method.num_steps, "num_steps")
    log, state = _begin(key, method)
    log, state = iterate(stage(_advance, key, method), log, state, num_steps, progress)
    return _finish(key, method, log, state)


@compiled
def _begin(key: Key, method: Method) -> tuple[PyTree, FitState]:
    params = strongly_typed(method.space.position)
    carry = strongly_typed(method.begin(derive(key, 0)))
    status = first_failure({Status.BAD_START: ~is_finite(method.space.unconstrain(params))})
    step = jax.eval_shape(lambda: method.advance(key, jnp.zeros((), int), params, carry))
    log = jax.tree.map(
        lambda x: jnp.full((method.num_steps, *x.shape), invalid_value(x.dtype), x.dtype),
        (Trace(params, step.objective), step.notes),
    )
    return log, strongly_typed(FitState(params, carry, status, jnp.where(status == 0, -1, 0)))


def _advance(
    key: Key, method: Method, log: PyTree, state: FitState, start: jax.Array, stop: jax.Array
) -> tuple[PyTree, FitState]:
    def one(number: jax.Array, both: tuple[PyTree, FitState]) -> tuple[PyTree, FitState]:
        log, state = both
        step = method.advance(derive(key, number, family=1), number, state.params, state.carry)
        status = first_failure({Status.DIVERGED: ~is_finite(step.params)}, step.status)
        new = FitState(step.params, step.carry, status, jnp.where(status == 0, -1, number))
        entry = only_where(state.status == 0, (Trace(state.params, step.objective), step.notes))
        log = jax.tree.map(lambda rows, row: rows.at[number].set(row), log, entry)
        return log, select(state.status == 0, cast_like(new, state), state)

    return lax.fori_loop(start, stop, one, (log, state))


@compiled
def _finish(key: Key, method: Method, log: PyTree, state: FitState) -> Any:
    return method.finish(derive(key, 1), state, *log)
