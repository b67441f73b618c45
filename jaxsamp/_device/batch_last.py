"""`vmap` with the batch along the last axis of every array.

On a CPU, XLA vectorises only an array's last axis, and `vmap` puts the batch first. A function of
a few groups or a short vector then runs up to ten times slower than it need.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._device.jaxprs import bind, interpret
from jaxsamp.core.trees import is_float

# A last axis of this length vectorises well.
_LONG = 32
# XLA fuses a sum of fewer terms than this with their making, and leaves both scalar.
_FUSED = 4096
_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "clamp"}
_ELEMENTWISE = _ARITHMETIC | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "select_n"}

Value = tuple[Any, bool]
"""An array, and whether it has the batch as a further axis."""


def is_faster(equations: Iterable[tuple[Any, int]]) -> bool:
    """Whether most of the arithmetic on arrays is outside loops, and has a short last axis.

    Each equation comes with the number of loops around it.
    """
    if not tricks.uses("batch_last"):
        return False
    balance = 0
    for equation, depth in equations:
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
    return balance > 0


def evaluate(jaxpr: Any, inputs: list[Value], size: int, inline: set[str]) -> list[jax.Array]:
    """A jaxpr's results for a batch, which is their first axis and that of `inputs`."""
    inputs = [(jnp.moveaxis(x, 0, -1) if batched else x, batched) for x, batched in inputs]
    return [
        jnp.moveaxis(x, -1, 0) if batched else lax.broadcast(x, (size,))
        for x, batched in _evaluate(jaxpr, inputs, size, inline)
    ]


def _evaluate(jaxpr: Any, inputs: list[Value], size: int, inline: set[str]) -> list[Value]:
    """Evaluate with the batch last, and inside the calls named `inline`, which lose their rules."""

    def apply(equation: Any, given: list[Value]) -> list[Value]:
        if equation.primitive.name not in inline:
            return _apply(equation, given, size)
        inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        return _evaluate(inner.jaxpr, [(x, False) for x in inner.consts] + given, size, inline)

    return interpret(jaxpr, inputs, apply, lambda constant: (constant, False))


def _apply(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    primitive, arrays = equation.primitive, [x for x, _ in inputs]
    if not any(batched for _, batched in inputs):
        return [(x, False) for x in bind(equation, arrays)]
    if primitive.name in _ELEMENTWISE:  # the rule of `vmap` would move the batch to the front
        shape = (*equation.outvars[0].aval.shape, size)
        arrays = [x if batched else jnp.expand_dims(x, -1) for x, batched in inputs]
        return [(x, True) for x in bind(equation, [jnp.broadcast_to(x, shape) for x in arrays])]
    if primitive.name == "reduce_sum" and is_float(arrays[0]) and arrays[0].size < _FUSED:
        return [(_sum(arrays[0], equation.params["axes"]), True)]
    axes = [-1 if batched else None for _, batched in inputs]
    return [(x, True) for x in jax.vmap(functools.partial(bind, equation), (axes,), -1)(arrays)]


def _sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum as a matrix product, which XLA does not fuse."""
    ones = jnp.ones([terms.shape[axis] for axis in axes], terms.dtype)
    return jnp.tensordot(ones, terms, (list(range(len(axes))), axes), precision="highest")
