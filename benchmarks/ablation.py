"""What each trick of the default device buys: timings with it and without it, in turn."""

import argparse
import dataclasses
import re
import sys

import jax

from benchmarks import suite
from benchmarks.harness import OURS, Builder, Case, Run, describe, measure
from benchmarks.report import Record, markdown_row
from jaxsamp._device import tricks

HEADLINE = "filter, volatility 128 x 1,024", "filter, volatility 1 x 131,072"
CASES = {
    "batch_last": ("filter, 4 dimensions 128 x 1,024", "filter, six counts 30 x 10,000"),
    "cache_blocking": ("binomial 1,000,000", "numerical inversion 1,000,000"),
    "compact_retries": ("binomial 1,000,000", "gamma 1,000,000", "filter, measles 16 x 2,000"),
    "flat_short_noise": (
        "Metropolis-Hastings 1,024 chains x 1,000",
        "filter, 4 dimensions 128 x 1,024",
    ),
    "inline_threefry": (HEADLINE[0], "Metropolis, cheap 1,024 chains x 1,000"),
    "lean_residuals": ("value and gradient 64 x 1,024",),
    "masked_turns": ("filter, measles 16 x 2,000", "slice, cheap 1,024 chains x 100"),
    "polynomial_sine": (HEADLINE[0], "Metropolis, cheap 1,024 chains x 1,000"),
    "quick_compile": (HEADLINE[0], "value and gradient 64 x 1,024", "filter, measles 1 x 2,000"),
    "skip_idle_work": (
        "filter, default threshold 1 x 131,072",
        "whole jobs maximise a likelihood",
    ),
    "unroll": ("Metropolis, cheap 1,024 chains x 1,000", "Gibbs 1,024 chains x 1,000"),
    "vector_first": (
        "slice, regression 4 chains x 200",
        "Metropolis, regression 1,024 chains x 200",
    ),
    "wide_vectors": (*HEADLINE, "binomial 1,000,000"),
}
"""The cases in which a trick should matter most. Any other trick gets `HEADLINE`."""

_ROUNDS, _BUDGET = 100, 1.5


def cases_for(trick: str, cases: dict[str, Case], large: bool) -> list[Case]:
    """With `large`, each case gives way to the largest of its group."""
    chosen = [cases[label] for label in CASES.get(trick, HEADLINE)]
    if large:
        groups = dict.fromkeys(case.group for case in chosen)
        members = [[case for case in cases.values() if case.group == group] for group in groups]
        return [max(group, key=lambda case: case.work) for group in members]
    return chosen


def compare(trick: str, case: Case) -> list[Record]:
    """The records of our first contender with the trick, and without it."""
    build = next(build for name, build in case.contenders.items() if name.startswith(OURS))

    def using(names: frozenset[str]) -> Builder:
        def build_with_tricks() -> Run:
            run = build()

            def call() -> object:
                with tricks.only(names):
                    return run()

            return call

        return build_with_tricks

    # Otherwise the side that goes first would pay for late imports as if they were compiling.
    jax.block_until_ready(build()())
    jax.clear_caches()
    sides = {"with": using(tricks.in_use()), "without": using(tricks.in_use() - {trick})}
    return measure(dataclasses.replace(case, contenders=sides, extra=None), _ROUNDS, _BUDGET)


def _figures(on: float, off: float) -> list[str]:
    return [f"{on:.2f}", f"{off:.2f}", f"**{off / on - 1:+.0%}**" if on else ""]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="tricks whose name matches")
    args = parser.parse_args(argv)
    chosen = sorted(trick for trick in tricks.in_use() if re.search(args.only, trick))
    if not chosen:
        parser.error(f"no trick matches; this device has {sorted(tricks.in_use())}")

    large = not tricks.on_cpu()
    cases = {case.label: case for case in suite.cases(large)}
    print(f"What each trick buys on {describe(jax.devices()[0])['device']}.\n")
    columns = "without", "buys"
    print(markdown_row("trick", "case", "run, ms", *columns, "compile, s", *columns))
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    agree = True
    for trick in chosen:
        for case in cases_for(trick, cases, large):
            on, off = compare(trick, case)
            agree &= off["agrees"]
            cells = [trick, case.label + ("" if off["agrees"] else " DISAGREES")]
            cells += _figures(1e3 * on["seconds"], 1e3 * off["seconds"])
            cells += _figures(on["compile_seconds"], off["compile_seconds"])
            print(markdown_row(*cells), flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
