"""`vmap` in whichever layout is faster on the device."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxsamp._device import batch_last, short_axes, tricks, vector_first
from jaxsamp._jax.gradients import refuse_gradient
from jaxsamp._jax.programs import Program
from jaxsamp.core.trees import PyTree, describe_row


def fast_vmap(fn: Callable[..., PyTree], size: int, *rows: PyTree) -> PyTree:
    """`jax.vmap(fn, axis_size=size)(*rows)`."""
    program = Program(fn, *describe_row(rows))

    def one(row: PyTree) -> PyTree:
        if not tricks.uses("unroll_short_axes"):
            return program(program.captured, row)
        inputs = [*program.captured, *jax.tree.leaves(row)]
        return program.arrange(short_axes.evaluate(program.jaxpr, inputs))

    if not batch_last.is_faster(program.equations()):
        return jax.vmap(one, axis_size=size)(rows)
    inputs = [(x, False) for x in program.captured] + [(x, True) for x in jax.tree.leaves(rows)]
    return program.arrange(batch_last.evaluate(program.jaxpr, inputs, size, {"jit"}))


def with_fast_vmap(fn: Callable[[PyTree], PyTree], x: PyTree, no_gradient: str) -> PyTree:
    """`fn(x)`, which an enclosing `vmap` treats as `fast_vmap` would. A derivative raises."""
    program = Program(fn, x)
    args = program.captured, jax.tree.leaves(x)

    @jax.custom_batching.custom_vmap
    def call(captured: list[Any], leaves: list[Any]) -> PyTree:
        return program(captured, leaves)

    @call.def_vmap
    def rule(size: int, batched: PyTree, *args: list[Any]) -> tuple[PyTree, PyTree]:
        inputs = list(zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True))
        outputs = batch_last.evaluate(program.jaxpr, inputs, size, {"jit", "custom_jvp_call"})
        return program.arrange(outputs), program.arrange([True] * len(outputs))

    def turned(captured: list[Any], leaves: list[Any]) -> PyTree:
        return program.arrange(vector_first.evaluate(program.jaxpr, [*captured, *leaves]))

    batch_first: Any = turned if tricks.uses("vector_first") else program
    chosen = call if batch_last.is_faster(program.equations()) else batch_first
    return refuse_gradient(chosen(*lax.stop_gradient(args)), args, no_gradient)
