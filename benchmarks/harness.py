"""The one way that anything here is timed."""

import argparse
import dataclasses
import functools
import gc
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import psutil

Run = Callable[[], Any]
Builder = Callable[[], Run]
Jitted = functools.partial[Any]

OURS = "jaxsamp"
# Every contender gets this many rounds, unless they take this long.
_FEWEST_ROUNDS, _LONG_SECONDS = 3, 5


class Unavailable(Exception):
    """A peer or a plug-in that is not installed."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One problem at one size, and the contenders that solve it.

    Contenders whose names begin with "jaxsamp" are ours; the rest are baselines.
    """

    group: str
    size: str
    work: float
    unit: str
    contenders: dict[str, Builder]
    answer: Callable[[Any], float] = lambda result: float(np.mean(np.asarray(result)))
    """A number that every contender should give."""
    tolerance: float = np.inf
    """How far the answers may differ, from their Monte Carlo error."""
    extra: Callable[[Any, float], str] | None = None
    """A further figure, from a result and its seconds."""
    weight: Callable[[Any], float] = lambda result: 1.0
    """How many runs with this result it would take to do the work."""
    quick: bool = False
    """Whether `--quick` includes it."""

    @property
    def label(self) -> str:
        return f"{self.group} {self.size}"


def measure(case: Case, rounds: int = 15, budget: float = 0.5) -> list[dict[str, Any]]:
    """Time each contender in turn, round after round, so that they share the machine's noise.

    A contender stops early once its runs have taken `budget` seconds.
    """
    runs, rows = {}, {}
    for name, build in case.contenders.items():
        try:
            runs[name] = build()
        except (ModuleNotFoundError, Unavailable) as error:
            print(f"  {name} is left out: {error}", file=sys.stderr)
            continue
        first, result = _clock(runs[name])
        rows[name] = {"first": first, "times": [], "result": result}
    for count in range(rounds):
        for name, row in rows.items():
            if sum(row["times"]) < (_LONG_SECONDS if count < _FEWEST_ROUNDS else budget):
                row["times"].append(_clock(runs[name])[0])

    records = []
    for name, row in rows.items():
        seconds = statistics.median(row["times"])
        records.append(
            {
                "group": case.group,
                "size": case.size,
                "work": case.work,
                "unit": case.unit,
                "contender": name,
                "seconds": seconds * case.weight(row["result"]),
                "compile_seconds": max(row["first"] - seconds, 0),
                "peak_bytes": _peak_memory(runs[name])
                if name.startswith(OURS) or seconds < 1
                else None,
                "answer": case.answer(row["result"]),
                "extra": case.extra(row["result"], seconds) if case.extra else "",
            }
        )
    for record in records:
        record["agrees"] = bool(abs(record["answer"] - records[0]["answer"]) <= case.tolerance)
    jax.clear_caches()
    gc.collect()
    return records


def _clock(run: Run) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def _peak_memory(run: Run) -> int:
    """The most memory in use during one more run, by the device or else by the whole process."""
    device = jax.numpy.zeros(()).device
    process, done = psutil.Process(), threading.Event()

    def in_use() -> int:
        return (device.memory_stats() or {}).get("bytes_in_use") or process.memory_info().rss

    readings = [in_use()]

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        jax.block_until_ready(run())
    finally:
        done.set()
        watcher.join()
    return max(readings) - readings[0]


def jitted(fn: Callable[..., Any], *args: Any) -> Jitted:
    """`fn(*args)` under `jax.jit`, as a run that can also be compiled for another device."""
    return functools.partial(jax.jit(fn), *args)


def keys(count: int) -> jax.Array:
    """Fixed keys."""
    return jax.random.split(jax.random.key(0), count)


def describe(device: jax.Device, machine: str = platform.machine()) -> dict[str, str]:
    """The fields that say where a record was measured. `machine` names a CPU."""
    name = f"{machine}, {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
    return {"platform": device.platform, "device": f"{name}, JAX {jax.__version__}"}


def add_without_option(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add `--without TRICK`, which may be repeated."""
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=sorted(names),
        metavar="TRICK",
        help="switch off one of %(choices)s; may be repeated",
    )
