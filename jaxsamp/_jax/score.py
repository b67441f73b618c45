"""The score term of a draw, which is right only if no edge of its support moves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import tangent_only, voided, with_derivative
from jaxsamp._jax.loops import any_in_batch
from jaxsamp._jax.programs import Program
from jaxsamp.core.trees import select

_NUDGE, _HALVINGS = 0.01, 20
# At an edge, the log density goes from within the first of these of the draw's to past the second.
_NEAR, _FAR = 5.0, 50.0


def score(log_density: Callable[[], jax.Array], is_continuous: Any) -> jax.Array:
    """Zero, with the derivative of a draw's `log_density()` in whatever that closes over.

    The derivative is NaN if a nudge takes an edge past a draw that `is_continuous`.
    """
    if is_continuous is False:
        return tangent_only(log_density())
    program = Program(lambda: (log_density(), is_continuous))

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        density = restrict(program)
        value, slope, is_watched = jax.jvp(density, (primals,), (tangents,), has_aux=True)
        given, height = lax.stop_gradient((primals, value))
        # Each value gets its own nudge, so that two do not cancel in a difference.
        steps = [_NUDGE / (1 + i / 4) * jnp.maximum(jnp.abs(x), 1) for i, x in enumerate(given)]

        def fall(share: jax.Array) -> jax.Array:
            moved = [x + share.astype(x.dtype) * d for x, d in zip(given, steps, strict=True)]
            return height - density(moved)[0]

        void = is_watched & lax.map(lambda end: _jumps(fall, end), jnp.array([-1.0, 1.0])).any()
        return value, voided(value, slope, void, tangents)

    return tangent_only(with_derivative(lambda x: program(x)[0], derivative, program.captured))


def _jumps(fall: Callable[[jax.Array], jax.Array], end: jax.Array) -> jax.Array:
    """Whether a log density drops at once between 0 and `end`, and not by sloping or underflow."""
    is_far = fall(end) > _FAR

    def halve(search: Any) -> Any:
        turn, inside, least = search
        middle = inside + end * 0.5 ** (turn + 1)
        found = fall(middle)
        return turn + 1, *select(found <= _FAR, (middle, found), (inside, least))

    start = 0, jnp.zeros_like(end), jnp.zeros_like(jax.eval_shape(fall, end))
    last = lax.while_loop(lambda s: any_in_batch(is_far) & (s[0] < _HALVINGS), halve, start)[2]
    return is_far & (last < _NEAR)
