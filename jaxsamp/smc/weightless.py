"""Particles with no weight left, which may run away but must not harm a run or its gradient."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import with_derivative
from jaxsamp._jax.indexing import take
from jaxsamp._jax.loops import if_any
from jaxsamp._jax.programs import Program
from jaxsamp.core.trees import PyTree, select
from jaxsamp.weights.logspace import is_mark

Moved = tuple[PyTree, jax.Array]


def _is_weightless(log_weights: jax.Array) -> jax.Array:
    """Where a normalised weight is too small to show in any sum. It may yet come back."""
    return log_weights < math.log(jnp.finfo(log_weights.dtype).eps / len(log_weights))


def reweigh(before: jax.Array, log_potentials: jax.Array) -> jax.Array:
    """The new log weights. A weightless particle drops out, where another would fail the run."""
    after = before + log_potentials.astype(before.dtype)
    return jnp.where(_is_weightless(before) & is_mark(after), -jnp.inf, after)


def move_unevenly(move: Callable[[PyTree], Moved], parents: PyTree, before: jax.Array) -> Moved:
    """`move(parents)`, for parents with these log weights.

    One that drops out would put 0 * inf into a derivative, so there another stands in for it.
    """
    program = Program(move, parents)

    def guarded(args: Any) -> Moved:
        captured, parents, before = args
        is_dead, is_weightless = before == -jnp.inf, _is_weightless(before)

        def look() -> jax.Array:
            log_potentials = program(*lax.stop_gradient((captured, parents)))[1]
            return is_weightless & (reweigh(before, log_potentials) == -jnp.inf)

        drops = if_any((is_weightless & ~is_dead).any(), look, is_dead)
        # Any particle with weight will do, and `argmax` is ten times slower on a CPU.
        sound = jnp.where(is_weightless, 0, jnp.arange(len(before), dtype=jnp.int32)).max()
        safe = select(~drops, parents, take(parents, sound))
        particles, log_potentials = program(captured, safe)
        return particles, jnp.where(drops, -jnp.inf, log_potentials)

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        return jax.jvp(restrict(guarded), (primals,), (tangents,))

    args = program.captured, parents, lax.stop_gradient(before)
    return with_derivative(lambda args: program(*args[:2]), derivative, args)
