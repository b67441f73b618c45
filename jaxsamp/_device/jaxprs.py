"""Evaluating a jaxpr with rules of one's own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend import core

T = TypeVar("T")


def interpret(
    jaxpr: Any,
    inputs: Sequence[T],
    apply: Callable[[Any, list[T]], Sequence[T]],
    constant: Callable[[Any], T],
) -> list[T]:
    """The outputs, given constants and then arguments, where `apply` evaluates an equation."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> T:
        return constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def bind(equation: Any, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    """The results of an equation for these operands, with any changes to its parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return list(result) if primitive.multiple_results else [result]


def carried(scan: Any) -> slice:
    """Which operands of a scan are its carry. Constants come before them, and rows after."""
    body = scan.params["jaxpr"]
    # What is scanned over, or stacked, has one more axis outside the body than inside.
    whole = sum(x.aval.ndim == y.ndim for x, y in zip(scan.invars, body.in_avals, strict=True))
    kept = sum(x.aval.ndim == y.ndim for x, y in zip(scan.outvars, body.out_avals, strict=True))
    return slice(whole - kept, whole)


def call(
    inner: Any,
    inputs: Sequence[T],
    apply: Callable[[Any, list[T]], Sequence[T]],
    constant: Callable[[Any], T],
) -> list[T]:
    """`interpret` for a jaxpr inside an equation, which may hold its constants."""
    consts = map(constant, getattr(inner, "consts", ()))
    return interpret(getattr(inner, "jaxpr", inner), [*consts, *inputs], apply, constant)
