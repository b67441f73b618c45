"""The particle filter. Everyone resamples at every step, unless the group says otherwise."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks import models, peers
from benchmarks.harness import Builder, Case, Run, jitted, keys
from benchmarks.models import Problem

LENGTH = 200


def log_likelihood(
    problem: Problem, ys: jax.Array, size: int, **options: Any
) -> Callable[..., Any]:
    """`(key, params) -> log-likelihood` by jaxsamp."""
    options = {"ess_threshold": 1, "proposal": problem.proposal} | options
    return lambda key, p: (
        js.particle_filter(key, problem.model, p, ys, num_particles=size, **options).log_likelihood
    )


def in_float64(build: Builder) -> Builder:
    """A contender built and run under `jax_enable_x64`."""
    return lambda: jax.enable_x64(True)(jax.enable_x64(True)(build)())


def filter_case(
    group: str,
    make: Callable[[], Problem],
    runs: int,
    size: int,
    *,
    length: int = LENGTH,
    others: tuple[str, ...] = (),
    resampler: str = "systematic",
    ess_threshold: float = 1,
    wide: bool = False,
    quick: bool = False,
) -> Case:
    """One model, through each of our interfaces and beside the baselines."""

    def ours(batch: Callable[[Callable[..., Any]], Run]) -> Builder:
        def build() -> Run:
            problem = make()
            one = log_likelihood(
                problem, data(problem), size, resampler=resampler, ess_threshold=ess_threshold
            )
            return batch(lambda key: one(key, problem.params))

        return build

    def data(problem: Problem) -> jax.Array:
        return problem.data(length)

    def scan() -> Run:
        problem = make()
        one = peers.scan_filter(problem, data(problem), size, resampler)
        return jitted(
            jax.vmap(one, (0, None)), keys(runs), jax.tree.map(jnp.asarray, problem.params)
        )

    def cuthbert() -> Run:
        one = peers.cuthbert_filter(make(), data(make()), size)
        return jitted(jax.vmap(lambda key: one(key).log_normalizing_constant[-1]), keys(runs))

    many = keys(runs)
    contenders = {
        "jaxsamp map_runs": ours(lambda one: lambda: js.map_runs(one, many)),
        "jaxsamp jit(vmap)": ours(lambda one: jitted(jax.vmap(one), many)),
        "scan on BlackJAX": scan,
    }
    if runs == 1:
        contenders["jaxsamp plain"] = ours(lambda one, key=many[0]: lambda: one(key))
    rivals = {
        "pypomp": lambda: jitted(peers.pomp_filter(make(), data(make()), size), many),
        "cuthbert": cuthbert,
    }
    contenders |= {name: rivals[name] for name in others}
    if wide:
        contenders = {name: in_float64(build) for name, build in contenders.items()}
    # A log-likelihood's variance is at most about 4 rows / particles in these models.
    tolerance = 6 * np.sqrt(8 * length / size / runs)
    work = runs * size * length
    return Case(
        group,
        f"{runs:,} x {size:,}",
        work,
        "particle-steps",
        contenders,
        tolerance=tolerance,
        quick=quick,
    )


def prediction_case(name: str, problem: Problem, size: int) -> Case:
    """Plain calls, with default settings."""

    def calling(sampler: Callable[..., Any]) -> Builder:
        def build() -> Run:
            given = keys(1)[0], problem.model, problem.params, problem.data(LENGTH)
            return lambda: sampler(*given, num_particles=size).status

        return build

    contenders = {
        "jaxsamp one_step_ahead": calling(js.one_step_ahead),
        "our particle_filter": calling(js.particle_filter),
    }
    group = f"one step ahead, {name}"
    return Case(group, f"{size:,}", size * LENGTH, "particle-steps", contenders, tolerance=0)


def cases(large: bool) -> Iterator[Case]:
    both, pomp = ("pypomp", "cuthbert"), ("pypomp",)
    shapes = [(1, 1024), (16, 1024), (128, 1024), (1, 131_072), (1280, 1024)]
    for runs, size in shapes + [(4096, 1024), (1, 2**20)] * large:
        others = both if runs * size <= 16 * 1024 else pomp
        yield filter_case(
            "filter, volatility",
            lambda: models.VOLATILITY,
            runs,
            size,
            others=others,
            quick=runs * size == 1024,
        )
    for runs, size in [(128, 1024), (1, 131_072)] + [(4096, 1024)] * large:
        yield filter_case(
            "filter, default threshold",
            lambda: models.VOLATILITY,
            runs,
            size,
            others=pomp,
            ess_threshold=0.5,
        )
    for name, make in {
        "growth": lambda: models.GROWTH,
        "4 dimensions": lambda: models.linear(4),
    }.items():
        for runs, size in [(1, 1024), (128, 1024), (1, 131_072)]:
            yield filter_case(f"filter, {name}", make, runs, size, others=pomp)
    for size in 1000, 10_000, 100_000:
        yield prediction_case("volatility", models.VOLATILITY, size)
        yield prediction_case("six counts", models.COUNTS, size)
    untuned = {
        "20 dimensions": lambda: models.linear(20),
        "full covariance": lambda: models.linear(8, full=True),
        "dict state": lambda: models.TREND,
        "discrete state": lambda: models.REGIMES,
        "six counts": lambda: models.COUNTS,
        "simulator": lambda: models.SIMULATOR,
        "NumPyro": models.on_numpyro,
        "guided": lambda: models.GUIDED,
    }
    shapes = [(1, 300), (30, 1000), (30, 10_000)]
    for name, make in untuned.items():
        for runs, size in shapes:
            yield filter_case(f"filter, {name}", make, runs, size, length=50)
    for runs, size in shapes:
        for resampler in ("stratified", "multinomial", "residual"):
            yield filter_case(
                f"filter, {resampler}",
                lambda: models.GROWTH,
                runs,
                size,
                length=50,
                resampler=resampler,
            )
        yield filter_case(
            "filter, float64", lambda: models.GROWTH, runs, size, length=50, wide=True
        )
