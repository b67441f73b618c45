"""Long loops, run in pieces so that they can show progress and be interrupted."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm.auto import tqdm

from jaxsamp._device import tricks
from jaxsamp._jax import devices
from jaxsamp._jax.programs import Program, is_tracing
from jaxsamp.core.trees import PyTree

_PIECE_SECONDS = 0.5
_TRACED_PIECES = 20
# A step with more operations than the first is not worth compiling several times over. All its
# copies together may have the second.
_LIGHT, _UNROLLED = 1000, 8000
_MASKED_TURNS = 4

Advance = Callable[[PyTree, PyTree, Any, Any], tuple[PyTree, PyTree]]


def iterate(
    advance: Advance, trace: PyTree, state: PyTree, num_steps: int, progress: bool, least: int = 1
) -> tuple[PyTree, PyTree]:
    """Take `num_steps` by calls of `advance(trace, state, start, stop) -> (trace, state)`.

    Where the pieces end must make no difference to the result. `least` steps are the fewest that
    show how long a step takes.
    """
    if is_tracing():
        if not progress:
            return advance(trace, state, 0, num_steps)
        return _iterate_traced(advance, trace, state, num_steps)
    done, size = 0, least
    bar = tqdm(total=num_steps, unit="step") if progress else None
    while done < num_steps:
        began, size = time.perf_counter(), min(size, num_steps - done)
        trace, state = jax.block_until_ready(advance(trace, state, done, done + size))
        done += size
        if bar is not None:
            bar.update(size)
        size = least + int(size * _PIECE_SECONDS / (time.perf_counter() - began))
        if devices.is_spread(state):  # each piece is collective, so the slowest host sets its size
            size = devices.least(size)
    if bar is not None:
        bar.close()
    return trace, state


def _iterate_traced(
    advance: Advance, trace: PyTree, state: PyTree, num_steps: int
) -> tuple[PyTree, PyTree]:
    size = -(-num_steps // _TRACED_PIECES)
    bars: list[tqdm] = []

    def show(done: Any) -> None:
        if not bars:
            bars.append(tqdm(total=num_steps, unit="step"))
        bars[0].update(max(0, int(done) - bars[0].n))
        if done == num_steps:
            bars.pop().close()

    def piece(index: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        stop = jnp.minimum((index + 1) * size, num_steps)
        jax.debug.callback(show, stop)
        return advance(*carry, index * size, stop)

    return lax.fori_loop(0, -(-num_steps // size), piece, (trace, state))


def is_light(step: Program) -> bool:
    """Whether a step is short and has no loop of its own, so that more copies of it may pay."""
    depths = [depth for _, depth in step.equations()]
    return len(depths) <= _LIGHT and not any(depths)


def copies_of(step: Callable[..., PyTree], *args: PyTree) -> int:
    """How far to unroll a loop over this step."""
    if not tricks.uses("unroll") or not is_light(program := Program(step, *args)):
        return 1
    return _UNROLLED // (1 + sum(1 for _ in program.equations()))


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any run of the enclosing `vmap`s.

    A branch or a loop on this stays a real one under `vmap`, and not a selection between results.
    """
    return flag


any_in_batch.def_vmap(lambda size, batched, flags: (any_in_batch(flags.any()), False))


def while_any(
    going: Callable[[PyTree], jax.Array], turn: Callable[[PyTree], PyTree], state: PyTree
) -> PyTree:
    """Take turns while any run of the batch is `going`. A turn has to leave the others alone."""

    def several(state: PyTree) -> PyTree:  # the host waits for a GPU at each test, but not at these
        return lax.fori_loop(0, _MASKED_TURNS, lambda _, state: turn(state), state)

    body = several if tricks.uses("masked_turns") else turn
    return lax.while_loop(lambda state: any_in_batch(going(state)), body, state)


def if_any(flag: Any, work: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`work()`, which gives `otherwise` unless `flag` holds, and so may then be skipped."""
    if isinstance(flag, bool):
        return work() if flag else otherwise
    # A GPU would make the host wait for the branch, which in a large batch is always taken.
    if not tricks.uses("skip_idle_work"):
        return work()
    return lax.cond(any_in_batch(flag), work, lambda: otherwise)


def update_if_any(flag: jax.Array, update: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`update(value)`, which changes nothing unless `flag` holds, and so may then be skipped."""
    if not tricks.uses("skip_idle_work"):
        return update(value)
    # A loop of one turn or none works in place, where a branch would copy.
    return lax.fori_loop(0, any_in_batch(flag).astype(int), lambda _, x: update(x), value)
