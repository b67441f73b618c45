"""Check every sampler against an exact answer on the accelerator, then time the headline cases."""

import argparse
import functools
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator

import jax

from benchmarks import chains, filters, learning, report, variates
from benchmarks.checks import CHECKS
from benchmarks.harness import Case, describe, measure
from benchmarks.models import VOLATILITY
from jaxsamp._device import tricks


def attempt(name: str, task: Callable[[], None]) -> bool:
    """Run a task, print one line about it, and say whether it passed."""
    start, problem = time.perf_counter(), ""
    try:
        task()
    except Exception as error:
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    verdict, seconds = "FAILED" if problem else "ok", time.perf_counter() - start
    print(f"{verdict:6} {name:46} {seconds:5.1f} s  {problem}".rstrip(), flush=True)
    return not problem


def run_checks(only: str = "", seed: int = 0) -> list[bool]:
    """Whether each check passed. Its key depends on the seed and its own name alone."""
    passed = []
    for name, check in CHECKS.items():
        if re.search(only, name):
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            passed.append(attempt(name, functools.partial(check, key)))
    return passed


def headline_cases(large: bool) -> Iterator[Case]:
    """In order of importance, since time may run out."""
    for runs, size in [(4096, 1024), (1, 2**20)] if large else [(4, 1024)]:
        yield filters.filter_case(
            "filter, volatility", lambda: VOLATILITY, runs, size, others=("pypomp",)
        )
    count = 16_384 if large else 4
    yield chains.versus_blackjax("Metropolis", "cheap", chains.cheap, 1.0, count, 1000)
    yield learning.gradient_case(VOLATILITY.data(filters.LENGTH), 1024 if large else 1, 1024)
    yield variates.measles_case(512 if large else 1, 2048)


def run_timings(device: jax.Device, deadline: float) -> list[bool]:
    """Whether the contenders agreed, in each case that could start before the deadline."""
    records, where = [], describe(device)

    def time_case(case: Case) -> None:
        found = [record | where for record in measure(case)]
        records.extend(found)
        assert all(record["agrees"] for record in found), "the contenders' answers differ"

    passed = []
    for case in headline_cases(large=device.platform != "cpu"):
        name = f"timing: {case.label}"
        if time.monotonic() < deadline:
            passed.append(attempt(name, functools.partial(time_case, case)))
        else:
            print(f"{'':6} {name} is left out: the budget is spent")
    print("\n" + report.timings(records))
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="run the accelerator's code on the CPU, and time less"
    )
    parser.add_argument("--only", metavar="REGEX", help="checks whose name matches; time nothing")
    parser.add_argument("--seed", type=int, default=0, help="for the checks' keys")
    parser.add_argument(
        "--budget",
        type=float,
        default=400,
        metavar="SECONDS",
        help="start no timing once the command has run this long (%(default)s)",
    )
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.budget
    if not __debug__:
        parser.error("the checks are assertions, which -O and PYTHONOPTIMIZE remove")
    device = jax.devices("cpu" if args.cpu else None)[0]
    if device.platform == "cpu" and not args.cpu:
        parser.error("JAX found no accelerator. Pass --cpu to run the same checks on the CPU.")

    print(f"Checking on {describe(device)['device']}.")
    with jax.default_device(device), tricks.only(tricks.ACCELERATOR):
        passed = run_checks(args.only or "", args.seed)
        if not passed:
            parser.error(f"no check matches; see {list(CHECKS)}")
        if args.only is None:
            passed += run_timings(device, deadline)
    print(f"{passed.count(True)} passed, {passed.count(False)} failed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
