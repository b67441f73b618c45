"""The cores and memory that this process may use, which a container or a scheduler may limit."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """How many cores this process may use."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([seen or 1, *_core_quotas()])


def host_memory() -> int:
    """How many bytes of the machine's memory this process may use."""
    caps = _limits("", "memory.max"), _limits("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(cap for found in caps for (cap,) in found)])


@functools.cache
def _core_quotas() -> list[int]:
    shares = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [math.ceil(quota / period) for quota, period in shares]


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of Linux's control groups around us that sets them.

    The second version of control groups has one tree, whose controller has no name.
    """
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = _GROUPS / controller / group
                words = " ".join(_text(folder / name) for name in files).split()
                if words and all(map(str.isdigit, words)):  # no limit is "max", or -1
                    yield list(map(int, words))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
