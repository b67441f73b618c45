"""Every sampler through every interface, in both precisions: four runs, by a loop or as a batch."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxsamp as js
from benchmarks.filters import in_float64
from benchmarks.harness import Builder, Case, Run, jitted, keys
from benchmarks.models import TREND
from jaxsamp.distributions import Cauchy, Normal, Poisson, Uniform

Job = Callable[[jax.Array, Any], jax.Array]

RUNS, STEPS, MODEL = 4, 20, TREND.model
YS = np.sin(np.arange(20.0))
COUNTS = np.arange(20) % 4
DIFFERENTIABLE = (
    *("particle_filter", "log_likelihood", "marginalize"),
    *("simulate", "importance_sample", "inverse_transform"),
)
COUNTED = js.StateSpaceModel(
    MODEL.initial, MODEL.transition, lambda p, x, u: Poisson(jnp.exp(x["level"]))
)
SPLIT = js.marginalize(
    js.StateSpaceModel(
        lambda p: {"level": Normal(), "noise": Normal()},
        lambda p, x, u: {
            "level": Normal(x["level"], jnp.exp(x["noise"])),
            "noise": Normal(p["keep"] * x["noise"], 0.3),
        },
        MODEL.observation,
    ),
    ["level"],
)


def log_density(a: Any, x: jax.Array) -> jax.Array:
    return -jnp.sum(jnp.hypot(a, x))


def log_joint(p: Any, z: jax.Array) -> jax.Array:
    return (Normal(p, 1).log_prob(z) + Normal(z, 1).log_prob(YS[:5])).sum()


def logistic_quantile(a: Any, u: jax.Array) -> jax.Array:
    return a * jnp.log(u / (1 - u))


def jobs(n: int) -> dict[str, Job]:
    """Functions of a key and one parameter. `n` counts particles, or tens of draws."""
    density, start = jax.jit(lambda x: log_density(1.0, x)), np.zeros(3)
    kernels = {
        "metropolis": js.metropolis(density),
        "slice_sampler": js.slice_sampler(density),
    }
    marginal = js.pmmh(COUNTED, COUNTS, lambda p: -(p["keep"] ** 2), num_particles=n, step_size=0.1)
    paths = js.gibbs({"path": js.path_update(MODEL, YS, num_particles=n)})
    path = ({"level": 0, "slope": 0}, {"level": YS, "slope": 0 * YS})
    walk, unit = jax.jit(lambda q, x: Normal(x, jnp.exp(q))), jax.jit(lambda x: Normal(x / 2, 1))
    shifted = jax.jit(lambda q: Normal(q, 2.0))
    fit = {"num_particles": n, "num_steps": STEPS}

    def final(key: jax.Array, a: Any) -> Any:
        return js.particle_filter(key, MODEL, {"keep": a}, YS, num_particles=n).final

    return {
        "particle_filter": lambda k, a: (
            js.particle_filter(k, MODEL, {"keep": a}, YS, num_particles=n).log_likelihood
        ),
        "log_likelihood": lambda k, a: (
            js.log_likelihood(k, COUNTED, {"keep": a}, COUNTS, num_particles=n).value
        ),
        "marginalize": lambda k, a: (
            js.particle_filter(k, SPLIT, {"keep": a}, YS, num_particles=n).log_likelihood
        ),
        "smooth with a lag": lambda k, a: js.smooth(
            k, MODEL, {"keep": a}, YS, num_particles=n, lag=5
        ).mean["level"],
        "simulate": lambda k, a: js.simulate(k, MODEL, {"keep": a}, n).observations[0],
        "smooth": lambda k, a: js.smooth(
            k, MODEL, {"keep": a}, YS, num_particles=n, num_paths=n
        ).mean["level"],
        "one_step_ahead": lambda k, a: (
            js.one_step_ahead(k, MODEL, {"keep": a}, YS, num_particles=n).mean
        ),
        "forecast": lambda k, a: js.forecast(
            k, MODEL, {"keep": a}, final(k, a), STEPS, num_paths=n
        ).observations.mean(0),
        "inverse_transform": lambda k, a: js.inverse_transform(
            k, Partial(logistic_quantile, a), 10 * n
        ).mean(),
        "importance_sample": lambda k, a: (
            js.importance_sample(k, Partial(log_density, a), Cauchy(), 10 * n).log_normalizer
        ),
        "rejection_sample": lambda k, a: (
            js.rejection_sample(k, Partial(log_density, a), Cauchy(), 10 * n, log_bound=1).samples
        ),
        **{
            name: lambda k, a, kernel=kernel: (
                js.run_chains(k, kernel, start, num_samples=n, num_warmup=100).samples
            )
            for name, kernel in kernels.items()
        },
        "pmmh": lambda k, a: js.run_chains(
            k, marginal, {"keep": a}, num_samples=STEPS, num_warmup=0
        ).samples["keep"],
        "tempered_smc": lambda k, a: (
            js.tempered_smc(
                k, Normal(np.zeros(3), 9), Partial(log_density, a), num_particles=max(n, 200)
            ).log_evidence
        ),
        "smc_squared": lambda k, a: (
            js.smc_squared(
                k,
                MODEL,
                {"keep": Uniform(0, a)},
                YS,
                num_parameters=200,
                num_particles=max(n // 10, 30),
            ).log_evidence
        ),
        "maximize_likelihood": lambda k, a: js.maximize_likelihood(
            k, MODEL, {"keep": a}, YS, **fit
        ).params["keep"],
        "iterated_filtering": lambda k, a: js.iterated_filtering(
            k, MODEL, {"keep": a}, YS, **fit
        ).params["keep"],
        "tune_importance_proposal": lambda k, a: (
            js.tune_importance_proposal(
                k, density, shifted, a, num_samples=n, num_steps=STEPS
            ).params
        ),
        "tune_filter_proposal": lambda k, a: js.tune_filter_proposal(
            k, MODEL, {"keep": a}, YS, **fit
        ).trace.objective[-1],
        "tune_metropolis_proposal": lambda k, a: (
            js.tune_metropolis_proposal(
                k, density, walk, a, start, num_chains=n, num_steps=STEPS
            ).params
        ),
        "data_augmentation": lambda k, a: js.data_augmentation(
            k, unit, unit, a, num_samples=n, num_warmup=100
        ).samples["params"],
        "path_update": lambda k, a: js.run_chains(
            k, paths, {"keep": a, "path": path}, num_samples=STEPS, num_chains=1, num_warmup=0
        ).samples["path"][1]["level"],
        "monte_carlo_em": lambda k, a: (
            js.monte_carlo_em(
                k, Partial(log_joint), a, np.zeros(5), num_samples=n // 10, num_steps=STEPS
            ).params
        ),
    }


def interface_case(name: str, n: int, wide: bool) -> Case:
    many = keys(RUNS)
    singles = list(many)

    def in_turn(job: Job) -> Run:
        return lambda: [job(key, 0.8) for key in singles]

    ways: dict[str, Callable[[Job], Run]] = {
        "plain": in_turn,
        "jit": lambda job: in_turn(jax.jit(job)),
        "jit(vmap)": lambda job: jitted(jax.vmap(job, (0, None)), many, 0.8),
        "map_runs": lambda job: lambda: js.map_runs(lambda key: job(key, 0.8), many),
    }
    if name in DIFFERENTIABLE:
        ways["jit(grad)"] = lambda job: in_turn(
            jax.jit(lambda k, a: jax.value_and_grad(job, 1)(k, a))
        )

    def builder(way: Callable[[Job], Run]) -> Builder:
        def build() -> Run:
            return way(jobs(n)[name])

        return in_float64(build) if wide else build

    def answer(result: Any) -> float:
        return float(np.mean([run[0] if isinstance(run, tuple) else run for run in result]))

    contenders = {f"jaxsamp {label}": builder(way) for label, way in ways.items()}
    size = f"{n:,}, float{64 if wide else 32}"
    return Case(f"interfaces, {name}", size, RUNS * n, "units", contenders, answer, 10 / n**0.5)


def cases() -> Iterator[Case]:
    for name in jobs(10):
        for n, wide in [(30, False), (1000, False), (1000, True), (10_000, False)]:
            yield interface_case(name, n, wide)
