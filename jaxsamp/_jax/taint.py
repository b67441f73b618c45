"""Following invalid counts through a program, as floats follow a NaN.

Beside each array goes a flag for each element, or None if none can be set. Flags start at a draw
that is `marked`, and at signed arithmetic that overflows. They pass to whatever is computed from a
flagged element, but not through the side of a `where` or a `cond` that is not taken.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jaxsamp._device.jaxprs import bind, call, carried, interpret
from jaxsamp._jax.programs import MOVES, Program
from jaxsamp.core.trees import PyTree, invalid_value, is_count, is_float, is_key, only_where, select

_MARK = "jaxsamp_count"
# A step this small cannot wrap a valid count, so counters and indices need no flags.
_SMALL_STEP = 2**20
_SAMPLERS = re.compile(r"\b(jax\W_src\Wrandom|numpyro\Wdistributions)\b")

_CAN_OVERFLOW = {
    *("add", "sub", "mul", "square", "integer_pow", "dot_general", "scatter-add"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod"),
}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "pow", "max", "min", "clamp", "neg", "abs", "sign"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite"),
    *("exp", "expm1", "log", "log1p", "sqrt", "square", "integer_pow", "logistic", "tanh"),
    *("floor", "ceil", "round", "convert_element_type", "stop_gradient", "copy", "name"),
}
_CALLS_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "remat2")


class _Value(NamedTuple):
    array: Any
    flags: Any = None

    def filled(self) -> "_Value":
        """The value with an array of flags, as a loop or a branch needs. A key has none."""
        if is_key(self.array):
            return _Value(self.array)
        return _Value(self.array, _flags(self))


def marked(valid: Any, counts: jax.Array) -> jax.Array:
    """The counts where `valid`, and elsewhere invalid ones that `checked` will follow."""
    return checkpoint_name(jnp.where(valid, counts, invalid_value(counts.dtype)), _MARK)


def checked(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, made invalid if any of it rests on a count that is invalid or has overflowed."""
    program = Program(fn)
    results = _run(program.jaxpr, list(map(_Value, program.captured)))
    arrays = [result.array for result in results]
    if (invalid := _any(results)) is not None:
        arrays = [only_where(~invalid, x) if is_float(x) or is_count(x) else x for x in arrays]
    return program.arrange(arrays)


def can_fail(jaxpr: Any) -> bool:
    """Whether a flag can start anywhere in a jaxpr."""
    return any(map(_can_fail, jaxpr.eqns))


def _can_fail(equation: Any) -> bool:
    if _is_mark(equation) or _can_overflow(equation):
        return True
    return not _is_sealed(equation) and any(map(can_fail, core.jaxprs_in_params(equation.params)))


def _is_mark(equation: Any) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == _MARK


def _is_sealed(equation: Any) -> bool:
    """Whether this is a sampler's inside, where overflow is harmless, or a choice by platform."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        source = getattr(params["jaxpr"], "jaxpr", params["jaxpr"]).debug_info.func_src_info
        return bool(_SAMPLERS.search(source))
    return name == "custom_vmap_call" or bool(params.get("branches_platforms"))


def _can_overflow(equation: Any) -> bool:
    name = equation.primitive.name
    if name not in _CAN_OVERFLOW or not is_count(equation.outvars[0].aval):
        return False
    steps = (
        np.abs(x.val, dtype=float).max() for x in equation.invars if isinstance(x, core.Literal)
    )
    return name not in ("add", "sub") or min(steps, default=_SMALL_STEP) >= _SMALL_STEP


def _run(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
    return interpret(jaxpr, inputs, _apply, _Value)


def _call(inner: Any, inputs: Sequence[_Value]) -> list[_Value]:
    return call(inner, inputs, _apply, _Value)


def _apply(equation: Any, inputs: list[_Value]) -> list[_Value]:
    name, arrays = equation.primitive.name, [x.array for x in inputs]
    if all(x.flags is None for x in inputs) and not _can_fail(equation):
        return list(map(_Value, bind(equation, arrays)))
    if name in _CONTROL and not _is_sealed(equation):
        return _CONTROL[name](equation, inputs)
    results, flags = bind(equation, arrays), _passed(equation, inputs)
    if _is_mark(equation):
        flags = [_either(flags[0], results[0] == invalid_value(results[0].dtype))]
    elif _can_overflow(equation):
        flags = [_either(flags[0], _overflows(equation, arrays))]
    return [
        _Value(x, None if flag is None else jnp.broadcast_to(flag, jnp.shape(x)))
        for x, flag in zip(results, flags, strict=True)
    ]


def _passed(equation: Any, inputs: list[_Value]) -> list[Any]:
    """The flags that each result takes from the operands: any of them, failing a finer rule."""
    name, params = equation.primitive.name, equation.params
    if name in _CALLS_WITH_RULES:
        frozen = [_Value(lax.stop_gradient(x.array), x.flags) for x in inputs]
        return [x.flags for x in _call(params.get("call_jaxpr") or params["jaxpr"], frozen)]
    if all(x.flags is None for x in inputs):
        return [None] * len(equation.outvars)
    if name in _ELEMENTWISE:
        return [_either(*(x.flags for x in inputs))]
    if name.startswith("reduce_") and "axes" in params:
        return [inputs[0].flags.any(params["axes"])]
    if name not in MOVES or params.get("update_jaxpr") is not None:
        return [_any(inputs)] * len(equation.outvars)
    where = MOVES[name]
    operands = list(map(_flags, inputs))
    operands[where] = [x.array for x in inputs[where]]
    misled = inputs[0].flags if name == "select_n" else _any(inputs[where])
    changes = {"fill_value": False} if name == "gather" else {}
    return [_either(moved, misled) for moved in bind(equation, operands, **changes)]


def _overflows(equation: Any, arrays: list[Any]) -> jax.Array:
    """Where integer arithmetic is out of range when it is done in floats."""
    name, params = equation.primitive.name, equation.params
    floats = [jnp.asarray(x).astype(jnp.float32) for x in arrays]
    if name == "scatter-add":
        layout = params["dimension_numbers"]
        rough = lax.scatter_add(floats[0], arrays[1], floats[2], layout, mode=params["mode"])
    else:
        untyped = dict.fromkeys(params.keys() & {"preferred_element_type", "out_dtype"})
        (rough,) = bind(equation, floats, **untyped)
    return jnp.abs(rough) >= float(jnp.iinfo(equation.outvars[0].aval.dtype).max)


def _scan(equation: Any, inputs: list[_Value]) -> list[_Value]:
    params, body = equation.params, equation.params["jaxpr"]
    carry = carried(equation)
    consts, first, rows = inputs[: carry.start], inputs[carry], inputs[carry.stop :]
    kept = len(first)

    def step(carry: list[_Value], row: list[_Value]) -> tuple[list[_Value], list[_Value]]:
        results = _call(body, consts + carry + row)
        return _filled(results[:kept]), results[kept:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(step, _filled(first), rows, **options)
    return last + stacked


def _while(equation: Any, inputs: list[_Value]) -> list[_Value]:
    params = equation.params
    start, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    is_batched = params["cond_jaxpr"].out_avals[0].ndim > 0

    def test(carry: list[_Value]) -> _Value:
        return _call(params["cond_jaxpr"], inputs[:start] + carry)[0].filled()

    def going(carry: list[_Value]) -> jax.Array:
        holds, misled = test(carry)
        return holds & ~misled

    def step(carry: list[_Value]) -> list[_Value]:
        after = _filled(_call(params["body_jaxpr"], inputs[start:stop] + carry))
        # Under `vmap` the test has a batch, of which each member stops in its own time.
        return select(going(carry), after, carry) if is_batched else after

    last = lax.while_loop(lambda carry: going(carry).any(), step, _filled(inputs[stop:]))
    return _steered(last, test(last))


def _cond(equation: Any, inputs: list[_Value]) -> list[_Value]:
    index, *operands = inputs
    branches = [lambda b=b: _filled(_call(b, operands)) for b in equation.params["branches"]]
    return _steered(lax.switch(index.array, branches), index)


_CONTROL: dict[str, Callable[[Any, list[_Value]], list[_Value]]] = {
    "jit": lambda equation, inputs: _call(equation.params["jaxpr"], inputs),
    "closed_call": lambda equation, inputs: _call(equation.params["call_jaxpr"], inputs),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}


def _steered(results: list[_Value], choice: _Value) -> list[_Value]:
    """The results of a loop or a branch, flagged if what decided its course is."""
    misled = _flags(choice)
    return [
        _Value(x, None if flags is None else select(misled, jnp.ones_like(flags), flags))
        for x, flags in results
    ]


def _filled(values: list[_Value]) -> list[_Value]:
    return [x.filled() for x in values]


def _flags(value: _Value) -> jax.Array:
    return jnp.zeros(jnp.shape(value.array), bool) if value.flags is None else value.flags


def _either(*flags: Any) -> Any:
    given = [x for x in flags if x is not None]
    return functools.reduce(jnp.logical_or, given) if given else None


def _any(values: Sequence[_Value]) -> Any:
    return _either(*(x.flags.any() for x in values if x.flags is not None))
