"""Rules for derivatives that cost nothing when nobody differentiates."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsamp._device import residuals
from jaxsamp._jax.loops import is_light
from jaxsamp._jax.programs import Program, is_tracing
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.trees import PyTree, describe_row, is_float


@jax.custom_jvp
def tangent_only(value: jax.Array) -> jax.Array:
    """Zero, with the derivative of `value`."""
    return jnp.where(True, 0, value)  # batched as `value` is, and still a constant to XLA


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))


def refuse_gradient(value: PyTree, sources: PyTree, message: str) -> PyTree:
    """`value`, unless a derivative reaches one of `sources`, which raises `message`."""
    moving = [x for x in jax.tree.leaves(sources) if isinstance(x, jax.core.Tracer) and is_float(x)]
    if not moving:
        return value
    guard = jax.custom_jvp(lambda value, sources: value)

    @functools.partial(guard.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
        if any(map(_moves, tangents[1])):
            raise ValueError(message)
        return primals[0], tangents[0]

    # A batch may still be a NumPy array, which a custom rule takes only after some operation.
    return guard(value, [-x for x in moving])


def without_gradient(fn: Callable[[], PyTree], message: str) -> PyTree:
    """`fn()`, unless a derivative reaches something that it closes over, which raises `message`."""
    if not is_tracing():
        return fn()
    program = Program(fn)
    return refuse_gradient(program(lax.stop_gradient(program.captured)), program.captured, message)


def void_gradient(value: jax.Array, void: jax.Array, source: PyTree) -> jax.Array:
    """`value`, whose derivative through `source` is NaN if `void` holds."""
    guard = jax.custom_jvp(lambda value, void, source: value)

    @functools.partial(guard.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
        return primals[0], voided(primals[0], tangents[0], primals[1], tangents[2])

    return guard(value, void, source)


def voided(value: jax.Array, tangent: Any, void: jax.Array, sources: PyTree) -> Any:
    """The tangent of `value`, made NaN in each of the tangents in `sources` if `void` holds."""
    for moved in filter(_moves, jax.tree.leaves(sources)):
        poison = (jnp.where(void, jnp.nan, 0) * moved.sum()).astype(value.dtype)
        tangent = tangent + poison if _moves(tangent) else poison
    return tangent


def differentiated_as(value: PyTree, surrogate: Callable[[], PyTree]) -> PyTree:
    """`value`, with the first derivative of `surrogate()`, which runs only if that is taken."""
    program = Program(surrogate)
    value = lax.stop_gradient(value)

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        slope = jax.jvp(restrict(lambda args: program(args[1])), (primals,), (tangents,))[1]
        return restrict(lambda args: args[0])(primals), slope

    return with_derivative(lambda args: args[0], derivative, (value, program.captured))


def zero_gradient_on_failure(
    fn: Callable[[], tuple[PyTree, jax.Array]], no_hessian: str | None = None
) -> PyTree:
    """Call `fn`, which returns a result and whether it succeeded, and give the result.

    A failure has zero derivative, so its NaNs cannot reach parameters that a batch shares.
    A second derivative raises `no_hessian`, if that is given.
    """
    program = Program(fn)

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        if no_hessian:
            primals = refuse_gradient(primals, primals, no_hessian)
        (result, ok), linear = jax.linearize(restrict(program), primals)
        return (result, ok), linear([jnp.where(ok, tangent, 0) for tangent in tangents])

    return with_derivative(program, derivative, program.captured)[0]


def long_scan(
    step: Callable[..., Any], carry: PyTree, rows: PyTree, unroll: int = 1
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, whose reverse-mode memory grows as the square root of its length."""
    row = describe_row(rows)
    program = Program(step, carry, row)

    def by(scan: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda args: scan(functools.partial(program, args[0]), *args[1:])

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        scan = functools.partial(_scan_in_blocks, unroll=unroll, is_cheap=is_light(program))
        return jax.jvp(restrict(by(scan)), (primals,), (tangents,))

    return with_derivative(
        by(functools.partial(lax.scan, unroll=unroll)), derivative, (program.captured, carry, rows)
    )


def _scan_in_blocks(
    step: Callable[..., Any], carry: PyTree, rows: PyTree, unroll: int, is_cheap: bool
) -> tuple[PyTree, PyTree]:
    length = leading_size(rows, "rows")
    root = math.isqrt(length)
    size = min(range(root // 2 + 1, root + 1), key=lambda size: (length % size > 0, -size))
    slots = jnp.arange(length + -length % size).reshape(-1, size)

    def slot_step(carry: PyTree, slot: jax.Array) -> tuple[PyTree, PyTree]:
        row = jax.tree.map(lambda x: x[jnp.minimum(slot, length - 1)], rows)
        if slots.size == length:
            return step(carry, row)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, carry, row)[1])
        return lax.cond(slot < length, step, lambda carry, _: (carry, blank), carry, row)

    body, unroll = (residuals.lean(slot_step), unroll) if is_cheap else (slot_step, 1)
    block = jax.checkpoint(functools.partial(lax.scan, body, unroll=unroll), prevent_cse=False)
    carry, outputs = lax.scan(block, carry, slots)
    return carry, jax.tree.map(lambda x: x.reshape(slots.size, *x.shape[2:])[:length], outputs)


def with_derivative(fn: Callable[[Any], Any], derivative: Callable[..., Any], args: PyTree) -> Any:
    """`fn(args)`, differentiated by `derivative` in those leaves of `args` that move."""
    leaves, structure = jax.tree.flatten(args)
    custom = jax.custom_jvp(lambda *leaves: fn(jax.tree.unflatten(structure, leaves)))

    @functools.partial(custom.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if _moves(tangent)]

        def restrict(whole: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def part(values: list[Any]) -> Any:
                merged = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
                return whole(jax.tree.unflatten(structure, list(merged.values())))

            return part

        return derivative(restrict, [primals[i] for i in moving], [tangents[i] for i in moving])

    return custom(*leaves)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
