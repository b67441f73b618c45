"""A matrix times a vector, written with the vector first, so that `vmap` puts the batch first.

Otherwise the batch comes out last, and XLA fuses its transposition with the arithmetic that
follows, which leaves that scalar. In a regression, it is most of the work.
"""

from typing import Any

from jaxsamp._device.jaxprs import bind, interpret


def evaluate(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    """`eval_jaxpr`, for constants and then arguments."""
    return interpret(jaxpr, inputs, _apply, lambda constant: constant)


def _apply(equation: Any, arrays: list[Any]) -> list[Any]:
    if equation.primitive.name == "dot_general":
        summed, shared = equation.params["dimension_numbers"]
        # With no axis of its own on the right, the result is the same either way round.
        if arrays[1].ndim == len(summed[1]) + len(shared[1]):
            return bind(equation, arrays[::-1], dimension_numbers=(summed[::-1], shared[::-1]))
    return bind(equation, arrays)
