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
