"""A batch that is worked on again and again, on every core, device and host."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._jax import devices, memory
from jaxsamp._jax.batching import fitting, in_order
from jaxsamp._jax.compiled import compiled, stage
from jaxsamp._jax.limits import cores
from jaxsamp._jax.programs import Program, is_tracing
from jaxsamp.core.trees import PyTree

# A chunk is handed out many times, so on a CPU it is larger than one of `map_runs`.
_CPU_FACTOR = 4
# Shorter work than this gains nothing from threads.
_BRIEF_SECONDS = 0.002


def chunk_limit(fn: Callable[..., PyTree], *args: PyTree) -> int:
    """How many rows to take at once, if the work of one is like `fn(*args)`."""
    on_cpu = tricks.on_cpu()
    limit = fitting.__wrapped__(Program(fn, *args), on_cpu, memory.capacity())
    return limit * (_CPU_FACTOR if on_cpu else 1)


def in_chunks(
    fn: Callable[..., PyTree], given: PyTree, num_rows: int, limit: int
) -> Callable[[PyTree, PyTree], PyTree]:
    """`(shared, rows) -> fn(given, shared, rows)`, for an `fn` that treats each row by itself.

    Unlike `map_runs`, it looks at the user's code in `given` only once, however often it is called.
    """
    # Arrays whose types name the user's mesh cannot enter a loop on ours.
    stays = is_tracing() or bool(jax.sharding.get_abstract_mesh().explicit_axes)
    num_devices = 1 if stays else len(devices.usable())
    threads = cores() if num_devices == 1 and tricks.on_cpu() and not stays else 1
    workers = threads * num_devices
    if num_devices > 1:
        given, limit = devices.here(given), devices.least(limit)
    size = math.ceil(num_rows / (workers * math.ceil(num_rows / (limit * workers))))
    starts = range(0, num_rows, size * num_devices)
    chunk = stage(_chunk, given, fn=fn, size=size, spread=num_devices > 1)
    device, x64 = jax.config.jax_default_device, jax.config.jax_enable_x64  # type: ignore[attr-defined]
    seconds = 0.0

    def work(start: Any, shared: PyTree, rows: PyTree) -> PyTree:
        # Contexts belong to one thread, and threads share compiled code only if theirs agree.
        with jax.default_device(device), jax.enable_x64(x64):
            return chunk(None, start, shared, rows)

    def run(*args: PyTree) -> PyTree:
        if is_tracing():
            if len(starts) == 1:
                return work(0, *args)
            stacked = lax.map(lambda start: work(start, *args), jnp.array(starts))
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:num_rows], stacked)
        if stays:
            return _join([work(start, *args) for start in starts], num_rows=num_rows)
        with devices.own_layout():
            return share_out(*args)

    def share_out(*args: PyTree) -> PyTree:
        nonlocal seconds
        args, began = devices.everywhere(args), time.perf_counter()
        parts: list[PyTree] = []
        # Threads join once the work proves long. Only this one has the context in which to trace.
        while len(parts) < len(starts) and seconds < _BRIEF_SECONDS:
            parts.append(jax.block_until_ready(work(starts[len(parts)], *args)))
            seconds = time.perf_counter() - began
        if rest := starts[len(parts) :]:
            parts += in_order(work, rest, args, threads)
            seconds = time.perf_counter() - began
        parts = devices.here(parts)
        return parts[0] if starts.step == num_rows else _join(parts, num_rows=num_rows)

    return run


def _chunk(
    given: PyTree,
    _: None,
    start: Any,
    shared: PyTree,
    rows: PyTree,
    *,
    fn: Any,
    size: int,
    spread: bool,
) -> PyTree:
    def run(given: PyTree) -> PyTree:
        first = start + size * lax.axis_index(devices.RUNS) if spread else start
        # Past the end, the last row is repeated and then dropped.
        indices = first + jnp.arange(size)
        return fn(given, shared, jax.tree.map(lambda x: x.at[indices].get(mode="clip"), rows))

    if not spread:
        return run(given)
    return devices.gather(devices.on_each(lambda: run(given))())


@compiled
def _join(parts: list[PyTree], *, num_rows: int) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs)[:num_rows], *parts)
