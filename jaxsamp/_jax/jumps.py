"""The values at which a function jumps, read from its operations."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxsamp._device.jaxprs import bind, call, carried, interpret
from jaxsamp._jax.programs import JAX_FOLDER, OUR_FOLDER, Program
from jaxsamp.core.trees import PyTree, is_float, is_key

_STEPS = (
    *("lt", "le", "gt", "ge", "sign", "bitcast_convert_type"),
    *("floor", "ceil", "round", "rem", "argmax", "argmin"),
)
# These compare values to join the pieces of continuous functions, or to mark a support.
_CONTINUOUS = re.compile(r"_src\W(nn|scipy|random|numpy\Wlinalg)\b|numpyro\Wdistributions")
_CONTINUOUS_NAMES = ("_interp", "sinc", "hypot")
_FULL_TURNS = (2 * math.pi, 360)


class _Value(NamedTuple):
    array: Any
    is_random: bool = False


def thresholds(fn: Callable[[PyTree], PyTree], x: PyTree) -> list[jax.Array]:
    """What `fn` compares, rounds or returns, where that rests on a float or a key of `x`.

    Kinks, as in `abs` and `maximum`, are not among them, and nor is the wrapping of an angle.
    """
    found: list[jax.Array] = []

    def apply(equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, arrays = equation.primitive.name, [x.array for x in inputs]
        random = [x.array for x in inputs if x.is_random]
        if random and not _is_continuous(equation):
            if name == "jit" and not _is_step(equation):
                return call(equation.params["jaxpr"], inputs, apply, _Value)
            if _is_step(equation):
                found.extend(arrays)
            _look_inside(equation, inputs, lambda inner, given: call(inner, given, apply, _Value))
        # What a float decides is discrete, but the bits of a key may yet become a float.
        has_bits = not all(map(is_float, random))
        results = bind(equation, arrays)
        return [_Value(x, bool(random) and (has_bits or is_float(x))) for x in results]

    program = Program(fn, x)
    given = [_Value(leaf, is_float(leaf) or is_key(leaf)) for leaf in jax.tree.leaves(x)]
    results = interpret(program.jaxpr, [*map(_Value, program.captured), *given], apply, _Value)
    return found + [x.array for x in results if x.is_random]


def _is_step(equation: Any) -> bool:
    name = equation.primitive.name
    rounds = name == "convert_element_type" and not is_float(equation.outvars[0].aval)
    ranks = name in ("sort", "top_k") and len(equation.outvars) > 1
    ranks |= name == "jit" and equation.params["name"].endswith("searchsorted")
    return (name in _STEPS or rounds or ranks) and is_float(equation.invars[0].aval)


def _is_continuous(equation: Any) -> bool:
    """Whether an operation is part of a library's function that is known not to jump."""
    name = equation.params.get("name")
    if name == "remainder" and isinstance(period := equation.invars[-1], core.Literal):
        return any(math.isclose(period.val, turn, rel_tol=1e-6) for turn in _FULL_TURNS)
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if _CONTINUOUS.search(frame.file_name):
            return True
        if not frame.file_name.startswith(JAX_FOLDER):
            is_ours = frame.file_name.startswith(OUR_FOLDER) and _is_step(equation)
            return is_ours or name in _CONTINUOUS_NAMES
    return False


def _look_inside(equation: Any, inputs: list[_Value], run: Callable[..., list[_Value]]) -> None:
    """Run every branch, and a loop's body often enough for each carry to reach all the others."""
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        for branch in params["branches"]:
            run(branch, inputs[1:])
    elif name in ("remat2", "closed_call"):
        run(params.get("jaxpr") or params["call_jaxpr"], inputs)
    elif name == "scan" and params["length"]:
        carry = carried(equation)
        inputs = inputs[: carry.stop] + [_Value(x[0], flag) for x, flag in inputs[carry.stop :]]
        for _ in range(min(len(inputs[carry]) + 1, params["length"])):
            inputs[carry] = run(params["jaxpr"], inputs)[: len(inputs[carry])]
    elif name == "while":
        start, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = inputs[stop:]
        for _ in range(len(state) + 1):
            run(params["cond_jaxpr"], inputs[:start] + state)
            state = run(params["body_jaxpr"], inputs[start:stop] + state)
