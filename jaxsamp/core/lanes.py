"""`vmap` with the batch along the last axis of every array.

On a CPU, XLA vectorises only an array's last axis, and `vmap` puts the batch first. A function of
a few groups or a short vector then runs up to ten times slower than it need.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxsamp.core import devices
from jaxsamp.core.gradients import refuse_gradient
from jaxsamp.core.programs import Program
from jaxsamp.core.trees import PyTree, describe_row, is_float

# A last axis of this length vectorises well.
_LONG = 32
# XLA fuses a sum of fewer terms than this with their making, and leaves both scalar.
_FUSED = 4096
_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "clamp"}
_ELEMENTWISE = _ARITHMETIC | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "select_n"}

Value = tuple[Any, bool]
"""An array, and whether it has the batch as a further axis."""


def across(fn: Callable[..., PyTree], size: int, *rows: PyTree) -> PyTree:
    """`jax.vmap(fn, axis_size=size)(*rows)`, in whichever layout is faster."""
    program = Program(fn, *describe_row(rows))
    if not _gains(program):
        return jax.vmap(program, (None, 0), axis_size=size)(program.captured, rows)
    inputs = [(x, False) for x in program.captured] + [(x, True) for x in jax.tree.leaves(rows)]
    return _map(program, inputs, size, {"jit"})


def when_batched(fn: Callable[[PyTree], PyTree], x: PyTree, no_gradient: str) -> PyTree:
    """`fn(x)`, which under `vmap` takes whichever layout is faster. A derivative raises."""
    program = Program(fn, x)
    args = program.captured, jax.tree.leaves(x)

    @jax.custom_batching.custom_vmap
    def call(captured: list[Any], leaves: list[Any]) -> PyTree:
        return program(captured, leaves)

    @call.def_vmap
    def rule(size: int, batched: PyTree, *args: list[Any]) -> tuple[PyTree, PyTree]:
        inputs = list(zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True))
        results = _map(program, inputs, size, {"jit", "custom_jvp_call"})
        return results, jax.tree.map(lambda _: True, results)

    result = (call if _gains(program) else program)(*lax.stop_gradient(args))
    return refuse_gradient(result, args, no_gradient)


def _map(program: Program, inputs: list[Value], size: int, inline: set[str]) -> PyTree:
    """The program's results for a batch, which is their first axis and that of `inputs`."""
    inputs = [(jnp.moveaxis(x, 0, -1) if batched else x, batched) for x, batched in inputs]
    outputs = [
        jnp.moveaxis(x, -1, 0) if batched else lax.broadcast(x, (size,))
        for x, batched in _evaluate(program.closed.jaxpr, inputs, size, inline)
    ]
    return jax.tree.unflatten(jax.tree.structure(program.output), outputs)


def _gains(program: Program) -> bool:
    """Whether most of the arithmetic on arrays is outside loops, and has a short last axis."""
    balance = 0
    for equation, depth in program.equations():
        # A named axis or a Ref is an effect. A bitcast may merge the last axis.
        merges = (
            equation.primitive.name == "bitcast_convert_type"
            and equation.invars[0].aval.ndim > equation.outvars[0].aval.ndim
        )
        if equation.effects or merges:
            return False
        if equation.primitive.name in _ELEMENTWISE and (out := equation.outvars[0].aval).size > 1:
            last = next(length for length in reversed(out.shape) if length > 1)
            balance += out.size if last < _LONG and depth == 0 else -out.size
    return balance > 0 and devices.on_cpu()


def _evaluate(jaxpr: Any, inputs: list[Value], size: int, inline: set[str]) -> list[Value]:
    """Evaluate with the batch last, and inside the calls named `inline`, which lose their rules."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Value:
        return (atom.val, False) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        if equation.primitive.name in inline:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            given = [(x, False) for x in inner.consts] + given
            results = _evaluate(inner.jaxpr, given, size, inline)
        else:
            results = _apply(equation, given, size)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    primitive, arrays = equation.primitive, [x for x, _ in inputs]

    def bind(*arrays: Any) -> list[Any]:
        with equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return list(result) if primitive.multiple_results else [result]

    if not any(batched for _, batched in inputs):
        return [(x, False) for x in bind(*arrays)]
    if primitive.name in _ELEMENTWISE:  # the rule of `vmap` would move the batch to the front
        shape = (*equation.outvars[0].aval.shape, size)
        arrays = [x if batched else jnp.expand_dims(x, -1) for x, batched in inputs]
        return [(x, True) for x in bind(*(jnp.broadcast_to(x, shape) for x in arrays))]
    if primitive.name == "reduce_sum" and is_float(arrays[0]) and arrays[0].size < _FUSED:
        return [(_sum(arrays[0], equation.params["axes"]), True)]
    axes = [-1 if batched else None for _, batched in inputs]
    return [(x, True) for x in jax.vmap(bind, axes, -1)(*arrays)]


def _sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum as a matrix product, which XLA does not fuse."""
    ones = jnp.ones([terms.shape[axis] for axis in axes], terms.dtype)
    return jnp.tensordot(ones, terms, (list(range(len(axes))), axes), precision="highest")
