"""Whether a function is affine, read from its operations. Probes would pass `abs` and `clip`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxsamp._device.jaxprs import call, carried, interpret
from jaxsamp._jax.programs import MOVES, Program
from jaxsamp.core.trees import PyTree, is_float


@dataclasses.dataclass(frozen=True, order=True)
class Degree:
    """How an array depends on the argument: not at all, affinely, or in some other way."""

    level: int
    culprit: str = ""
    """The operation that is not affine."""


CONSTANT, AFFINE = Degree(0), Degree(1)

_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
# Operations that are affine if these of their operands are constant.
_AFFINE = MOVES | {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy"), slice(0)),
    **dict.fromkeys(("convert_element_type", "name", "device_put"), slice(0)),
    **dict.fromkeys(("div", "scatter-add", "scatter-sub"), slice(1, 2)),
    "triangular_solve": slice(1),
    "custom_linear_solve": slice(-1),
}
_CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call"), "call_jaxpr"),
}


def degrees(fn: Callable[[PyTree], PyTree], x: PyTree) -> PyTree:
    """The degree in `x` of each array of `fn(x)`."""
    program = Program(fn, x)
    inputs = [CONSTANT] * len(program.captured) + [AFFINE] * len(jax.tree.leaves(x))
    return program.arrange(interpret(program.jaxpr, inputs, _apply, lambda _: CONSTANT))


def _call(inner: Any, inputs: Sequence[Degree]) -> list[Degree]:
    return call(inner, inputs, _apply, lambda _: CONSTANT)


def _apply(equation: Any, inputs: list[Degree]) -> list[Degree]:
    name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
    worst = max(inputs, default=CONSTANT)
    if worst == CONSTANT:
        return [worst] * count
    if name in _CALLS:
        results = _call(params[_CALLS[name]], inputs)
        blamed = Degree(2, params.get("name", name).lstrip("_"))
        is_named = name == "jit" and worst == AFFINE
        return [blamed if is_named and x > AFFINE else x for x in results]
    if name == "cond" and inputs[0] == CONSTANT:
        return list(
            map(max, [CONSTANT] * count, *(_call(b, inputs[1:]) for b in params["branches"]))
        )
    if name == "scan":
        return _scan(equation, inputs)
    if name in _PRODUCTS:
        is_affine = CONSTANT in inputs
    elif name == "integer_pow":
        is_affine = params["y"] == 1
    else:
        is_affine = name in _AFFINE and set(inputs[_AFFINE[name]]) <= {CONSTANT}
    is_affine &= all(is_float(x.aval) for x in equation.outvars)
    return [worst if is_affine or worst > AFFINE else Degree(2, name)] * count


def _scan(equation: Any, inputs: list[Degree]) -> list[Degree]:
    carry = carried(equation)
    while True:
        results = _call(equation.params["jaxpr"], inputs)
        joined = list(map(max, inputs[carry], results))
        if joined == inputs[carry]:
            return joined + results[len(joined) :]
        inputs[carry] = joined
