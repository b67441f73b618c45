"""Many runs at once, on every core, device and host."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm.auto import tqdm

from jaxsamp._device import tricks
from jaxsamp._device.compiler import outermost_jit
from jaxsamp._jax import devices, memory
from jaxsamp._jax.compiled import executable
from jaxsamp._jax.limits import cores
from jaxsamp._jax.programs import Program, configuration, is_tracing
from jaxsamp._jax.random import as_threefry
from jaxsamp._jax.retracing import trace_afresh
from jaxsamp._jax.settings import user_settings
from jaxsamp.core.arrays import as_count, as_rows, leading_size
from jaxsamp.core.resolution import require_resolved_floats
from jaxsamp.core.trees import PyTree, describe_row, first_row, is_key

# On a CPU, arrays of this many elements stay in cache and still hide the cost of each operation.
_CPU_ELEMENTS = 16_384
# The share of an accelerator's free memory that a chunk may take.
_FULLEST = 0.75
_FIX = "Give each run a row, as in jax.random.split(key, n), and close over what the runs share."


def map_runs(
    fn: Callable[..., PyTree],
    *batched_args: PyTree,
    chunk_size: int | None = None,
    progress: bool = False,
) -> PyTree:
    """What `jax.vmap(fn)(*batched_args)` gives, on all cores, devices and hosts, in chunks.

    Args:
        fn: any function of one run. It is traced on each call, and compiled when it has changed.
        *batched_args: pytrees of arrays whose leading axis counts the runs.
        chunk_size: how many runs a core or a device takes at once. By default, as many as fit in
            a CPU's cache or an accelerator's memory.
        progress: show a bar. Under `jit`, `vmap` or `grad` there is none, and one device is used.

    Raises:
        ValueError: if the result would not fit in memory.
    """
    if not callable(fn):
        raise TypeError(f"map_runs takes a function first, and got {type(fn).__name__}.")
    args = tuple(
        as_rows(arg, f"Argument {i + 1} of map_runs", _FIX, require_resolved_floats)
        for i, arg in enumerate(batched_args)
    )
    num_runs = leading_size(args, "The arguments of map_runs", _FIX)
    limit = None if chunk_size is None else as_count(chunk_size, "chunk_size")
    with devices.own_layout():
        return _map(fn, jax.tree.map(_batchable, devices.here(args)), num_runs, limit, progress)


def _map(
    fn: Callable[..., PyTree], args: PyTree, num_runs: int, limit: int | None, progress: bool
) -> PyTree:
    one_run = describe_row(args)
    with user_settings():
        program = trace_afresh(fn, *one_run)[0]
    captured = devices.here(program.take_captured())
    result_size = num_runs * memory.size_of(program.output)
    memory.require_room(result_size)
    on_cpu, room = tricks.on_cpu(), None
    if limit is None:
        capacity = devices.least(memory.capacity()) if devices.is_shared() else memory.capacity()
        # A program that holds tracers must not outlive them in a cache.
        limit = (fitting.__wrapped__ if is_tracing() else fitting)(program, on_cpu, capacity)
        if not on_cpu:
            room = _FULLEST * max(capacity - result_size - memory.size_of((captured, args)), 1)
    if is_tracing() or num_runs == 0:
        if num_runs <= limit:
            return jax.vmap(functools.partial(program, captured))(*args)
        return lax.map(lambda run: program(captured, run), args, batch_size=limit)

    num_devices = len(devices.usable())
    threads = cores() if num_devices == 1 and on_cpu else 1
    while True:
        rounds = math.ceil(num_runs / (limit * threads * num_devices))
        size = math.ceil(num_runs / (rounds * threads * num_devices))
        # Traced again as a batch, so that the rules of `vmap` are part of what is compared.
        chunk = Program(_batched(program, size * num_devices), captured, _rows_like(one_run, size))
        inputs = chunk.take_captured(), captured, args
        if is_whole := size == num_runs and num_devices == 1 and not progress:
            run: Any = executable(chunk)
            run = run if room is None else run.lower(*inputs).compile()
        else:
            inputs = devices.everywhere(jax.device_put(inputs))
            runner = _chunk_runner(chunk, size, devices.mesh(), configuration())
            run = runner.lower(0, *inputs).compile()
        # The first size was a guess, and only the compiler knows what a chunk needs.
        if room is None or size == 1 or (needed := devices.least(memory.needed_by(run))) <= room:
            break
        limit = max(1, int(size * room / needed))
    if is_whole:
        return run(*inputs)

    results, starts = None, range(0, num_runs, size * num_devices)
    with tqdm(total=num_runs, desc="runs", disable=not progress) as bar:
        for start, part in zip(starts, in_order(run, starts, inputs, threads), strict=True):
            results = _store(results, devices.here(part), start, num_runs)
            bar.update(min(starts.step, num_runs - start))
    return results


def _batched(program: Program, num_runs: int) -> Callable[..., PyTree]:
    def alone(captured: list[Any], args: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], program(captured, first_row(args)))

    # One run needs no `vmap`, which takes as long as the tracing did.
    return alone if num_runs == 1 else jax.vmap(program, (None, 0))


def _rows_like(row: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), row)


def _batchable(leaf: Any) -> Any:
    """An argument whose runs do not depend on their chunk, as `rbg` keys' draws would."""
    return as_threefry(leaf) if is_key(leaf) and "rbg" in str(jax.random.key_impl(leaf)) else leaf


@functools.lru_cache(maxsize=32)
def fitting(program: Program, on_cpu: bool, capacity: int) -> int:
    """How many runs to take at once, from the arrays that one run works on."""
    made = [
        (depth > 0, equation.primitive.name, var.aval)
        for equation, depth in program.equations()
        for var in equation.outvars
        if hasattr(var.aval, "shape")
    ]
    # A run holds several arrays as large as its largest at any one time.
    footprint = 16 * max((memory.size_of(aval) for *_, aval in made), default=1)
    if not on_cpu:
        return max(1, capacity // (2 * footprint + 1))
    sums = [(looped, aval.size) for looped, name, aval in made if name in ("add", "sub", "mul")]
    typical = max(sums, default=(False, 1))[1]
    return max(1, min(_CPU_ELEMENTS // max(typical, 1), 2**30 // (footprint + 1)))


@functools.lru_cache(maxsize=32)
def _chunk_runner(chunk: Program, size: int, mesh: jax.sharding.Mesh, settings: Hashable) -> Any:
    def run(start: jax.Array, constants: list[Any], captured: list[Any], args: PyTree) -> PyTree:
        if mesh.size > 1:
            start += size * lax.axis_index(devices.RUNS)
        # Past the end, the last run is repeated and then dropped.
        rows = jax.tree.map(lambda x: x.at[start + jnp.arange(size)].get(mode="clip"), args)
        return chunk(constants, captured, rows)

    if mesh.size == 1:
        return outermost_jit(run)
    return outermost_jit(devices.on_each(run), out_shardings=devices.sharding())


def in_order(run: Any, starts: range, inputs: tuple[Any, ...], threads: int) -> Iterator[PyTree]:
    """Each chunk's result. Few are in flight, which bounds memory and the wait after Ctrl-C."""
    pool = ThreadPoolExecutor(threads)
    pending: collections.deque[Future[PyTree]] = collections.deque()
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def work(start: int) -> PyTree:
        with jax.enable_x64(x64):  # as a context, the setting belongs to one thread
            return jax.block_until_ready(run(start, *inputs))

    try:
        for start in starts:
            pending.append(pool.submit(work, start))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _store(results: PyTree, part: PyTree, start: int, num_runs: int) -> PyTree:
    if results is None:
        results = jax.tree.map(lambda x: jnp.broadcast_to(x[0], (num_runs, *x.shape[1:])), part)
    return jax.tree.map(
        lambda whole, x: whole.at[start + jnp.arange(len(x))].set(x, mode="drop"), results, part
    )
