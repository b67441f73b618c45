"""Sums and products along short axes, written out term by term.

On a GPU, XLA gives each reduction and matrix product a kernel, which writes its result out. For a
particle's few components, the same arithmetic done elementwise fuses with what is around it.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device.jaxprs import bind, interpret

_MOST_TERMS = 8
_COMBINE: dict[str, Any] = {
    "reduce_sum": lax.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def evaluate(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    """`eval_jaxpr`, for constants and then arguments."""
    return interpret(jaxpr, inputs, _apply, lambda constant: constant)


def _apply(equation: Any, arrays: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return evaluate(params["jaxpr"].jaxpr, [*params["jaxpr"].consts, *arrays])
    if name in _COMBINE and _is_short(arrays[0], params["axes"]):
        return [functools.reduce(_COMBINE[name], _terms(arrays[0], params["axes"]))]
    if name == "dot_general" and _is_short(arrays[0], params["dimension_numbers"][0][0]):
        return [_dot(arrays[0], arrays[1], params["dimension_numbers"], equation.outvars[0].aval)]
    return bind(equation, arrays)


def _is_short(array: Any, axes: tuple[int, ...]) -> bool:
    return 0 < math.prod(np.shape(array)[axis] for axis in axes) <= _MOST_TERMS


def _terms(array: Any, axes: tuple[int, ...]) -> list[jax.Array]:
    moved = jnp.moveaxis(array, axes, range(len(axes)))
    return [moved[index] for index in np.ndindex(moved.shape[: len(axes)])]


def _dot(left: Any, right: Any, dimensions: Any, result: Any) -> jax.Array:
    def factors(array: Any, summed: Any, shared: Any) -> list[jax.Array]:
        ordered = jnp.moveaxis(array, (*summed, *shared), range(len(summed) + len(shared)))
        return _terms(ordered.astype(result.dtype), tuple(range(len(summed))))

    (summed, shared), rank = dimensions, len(result.shape)
    lefts, rights = map(factors, (left, right), summed, shared)
    # The result's axes are those that both share, then the left's own, then the right's.
    own = tuple(range(len(shared[0]), lefts[0].ndim))
    products = (
        jnp.expand_dims(a, range(a.ndim, rank)) * jnp.expand_dims(b, own)
        for a, b in zip(lefts, rights, strict=True)
    )
    return functools.reduce(jnp.add, products)
