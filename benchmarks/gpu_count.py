"""Count what one step would launch on an H100, with no GPU. These are counts, not timings."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import jaxsamp as js
from benchmarks import chains, cost, h100, hlo, learning, models, peers, variates
from benchmarks.filters import LENGTH
from benchmarks.harness import Jitted, Unavailable, add_without_option, jitted, keys
from benchmarks.models import VOLATILITY, Problem
from benchmarks.report import markdown_row
from jaxsamp._device import tricks

Program = Callable[[], Jitted]

_LISTED = 15


class Pair(NamedTuple):
    """One job of `steps` steps, by us and by a peer."""

    name: str
    steps: int
    ours: Program
    theirs: Program
    peer: str = "pypomp"


def filter_pair(
    name: str,
    problem: Problem,
    runs: int,
    size: int,
    length: int = LENGTH,
    *,
    fields: tuple[str, ...] = ("log_likelihood",),
    ess_threshold: float = 1,
) -> Pair:
    """The peer resamples at every step and gives only a log-likelihood, whatever we do."""

    def ours() -> Jitted:
        ys, options = problem.data(length), {"num_particles": size, "ess_threshold": ess_threshold}

        def one(key: jax.Array) -> list[Any]:
            run = js.particle_filter(key, problem.model, problem.params, ys, **options)
            return [getattr(run, field) for field in fields]

        return jitted(jax.vmap(one), keys(runs))

    def theirs() -> Jitted:
        return jitted(peers.pomp_filter(problem, problem.data(length), size), keys(runs))

    rows = "" if length == LENGTH else f", {length} rows"
    return Pair(f"{name}, {runs} x {size}{rows}", length, ours, theirs)


def pairs() -> Iterator[Pair]:
    for runs, size in [(4096, 1024), (1, 2**20)]:
        yield filter_pair("volatility", VOLATILITY, runs, size)
        yield filter_pair("default threshold", VOLATILITY, runs, size, ess_threshold=0.5)
    moments = "log_likelihood", "mean", "variance", "ess"
    yield filter_pair(
        "means and variances", VOLATILITY, 4096, 1024, fields=moments, ess_threshold=0.5
    )
    others = {
        "growth": models.GROWTH,
        "dict state": models.TREND,
        "4 dimensions": models.linear(4),
        "discrete state": models.REGIMES,
    }
    for name, problem in others.items():
        yield filter_pair(name, problem, 4096, 1024)
    for runs, size in [
        (4096, 1000),
        (4096, 777),
        (1024, 5000),
        (1, 1_000_003),
        (64, 1024),
        (1, 1024),
    ]:
        yield filter_pair("volatility", VOLATILITY, runs, size)
    for length in (199, 25, 7):
        yield filter_pair("volatility", VOLATILITY, 4096, 1024, length)

    gradient = learning.gradient_case(VOLATILITY.data(LENGTH), 1024, 1024).contenders
    yield Pair(
        "value and gradient, 1024 x 1024",
        LENGTH,
        gradient["jaxsamp jit(vmap)"],
        gradient["pypomp's mop"],
    )
    measles = filter_pair("measles", variates.MEASLES, 512, 2048, variates.WEEKS)
    yield measles._replace(theirs=functools.partial(variates.pomp_measles, 512, 2048))
    walk = chains.versus_blackjax("Metropolis", "cheap", chains.cheap, 1.0, 16_384, LENGTH)
    ours, theirs = walk.contenders["jaxsamp jit"], walk.contenders["BlackJAX"]
    yield Pair("Metropolis, 16384 chains", LENGTH, ours, theirs, "BlackJAX")


def count_step(program: Program, steps: int, without: list[str]) -> cost.Count:
    """The whole program's count, set-up included, shared among its steps."""
    run = program()
    with tricks.only(tricks.ACCELERATOR.difference(without)):
        text = h100.compile_to_text(run.func, *run.args)
    jax.clear_caches()
    return cost.count(hlo.parse(text)) * (1 / steps)


def _figures(count: cost.Count) -> list[str]:
    return [
        f"{count.kernels:,.1f}",
        f"{count.nbytes / 1e6:,.0f}",
        f"{count.waits:,.3g}",
        f"{count.microseconds:,.1f}",
    ]


def _kernel_table(title: str, count: cost.Count) -> str:
    lines = [
        f"\n### {title}\n",
        markdown_row("kernel", "result", "launches a step", "MB a launch", "modelled µs a step"),
        "|---|---|--:|--:|--:|",
    ]
    for kernel, microseconds in count.dearest()[:_LISTED]:
        figures = count.launches[kernel], kernel.nbytes / 1e6, microseconds
        lines.append(markdown_row(kernel.name, kernel.result, *(f"{x:,.2f}" for x in figures)))
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_count", description=__doc__)
    parser.add_argument(
        "--only", metavar="REGEX", help="cases whose name matches, with their dearest kernels"
    )
    add_without_option(parser, tricks.ACCELERATOR)
    args = parser.parse_args()
    chosen = [pair for pair in pairs() if re.search(args.only or "", pair.name)]
    if not chosen:
        parser.error(f"no case matches; see {[pair.name for pair in pairs()]}")
    try:
        h100.device()
    except Unavailable as error:
        parser.error(str(error))

    without = "".join(f", without {name}" for name in args.without)
    print(
        f"Counts for one step on an H100, by JAX {jax.__version__}{without}. Nothing was timed.\n"
    )
    columns = "kernels", "MB", "waits", "modelled µs"
    print(markdown_row("case", *columns, "peer", *columns, "ratio"))
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|--:|--:|")
    listings = []
    for pair in chosen:
        ours = count_step(pair.ours, pair.steps, args.without)
        theirs = count_step(pair.theirs, pair.steps, args.without)
        ratio = f"**{theirs.microseconds / ours.microseconds:.2f}x**"
        print(markdown_row(pair.name, *_figures(ours), pair.peer, *_figures(theirs), ratio))
        sys.stdout.flush()
        listings.append(_kernel_table(f"{pair.name}: jaxsamp", ours))
        listings.append(_kernel_table(f"{pair.name}: {pair.peer}", theirs))
    if args.only is not None:
        print("\n".join(listings))
    return 0


if __name__ == "__main__":
    sys.exit(main())
