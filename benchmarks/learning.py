"""Gradients, fits, tuning, smoothing and particle MCMC."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks import models, peers
from benchmarks.chains import cheap
from benchmarks.filters import LENGTH, log_likelihood
from benchmarks.harness import Case, Run, jitted, keys
from benchmarks.models import VOLATILITY
from jaxsamp.distributions import Beta, Binomial, Normal

MODEL, PARAMS = VOLATILITY.model, VOLATILITY.params
CONSTRAINTS = {"phi": js.interval(-1, 1), "sigma": js.positive}


def gradient_case(ys: jax.Array, runs: int, size: int) -> Case:
    many, gradient = keys(runs), jax.value_and_grad(log_likelihood(VOLATILITY, ys, size), 1)

    def mop() -> Run:
        from pypomp.functional import mop

        struct, vector = peers.pomp(VOLATILITY, ys)

        def total(vectors: jax.Array) -> jax.Array:
            return -mop(struct, vectors, size, 1.0, many).mean()

        return jitted(jax.value_and_grad(total), jnp.tile(vector, (runs, 1)))

    contenders = {
        "jaxsamp map_runs": lambda: lambda: js.map_runs(lambda key: gradient(key, PARAMS), many),
        "jaxsamp jit(vmap)": lambda: jitted(jax.vmap(gradient, (0, None)), many, PARAMS),
        "pypomp's mop": mop,
    }
    work = runs * size * LENGTH
    return Case(
        "value and gradient",
        f"{runs:,} x {size:,}",
        work,
        "particle-steps",
        contenders,
        lambda r: float(np.mean(r[0])),
        2,
    )


def smoothing_case(ys: jax.Array, size: int, python: str | None) -> Case:
    def ours(key: jax.Array) -> jax.Array:
        return js.smooth(
            key, MODEL, PARAMS, ys, num_particles=size, num_paths=size, ess_threshold=1
        ).states

    def cuthbert() -> Run:
        import cuthbert
        from cuthbert.smc.backward_sampler import build_smoother
        from cuthbertlib.resampling import systematic
        from cuthbertlib.smc.smoothing import mcmc

        def log_joint(before: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
            mean = PARAMS["mu"] + PARAMS["phi"] * (before - PARAMS["mu"])
            return jax.scipy.stats.norm.logpdf(x, mean, PARAMS["sigma"]) + VOLATILITY.log_fit(
                PARAMS, x, y
            )

        method = build_smoother(
            log_joint, functools.partial(mcmc.simulate, n_steps=2), systematic.resampling, size
        )
        forward = peers.cuthbert_filter(VOLATILITY, ys, size)
        return jitted(
            lambda keys: cuthbert.smoother(method, forward(keys[0]), key=keys[1]).particles, keys(2)
        )

    key = keys(1)[0]
    contenders = {
        "jaxsamp plain": lambda: lambda: ours(key),
        "jaxsamp jit": lambda: jitted(ours, key),
        "cuthbert": cuthbert,
        "particles": lambda: peers.on_particles(
            python, "smooth", ys=ys.tolist(), params=PARAMS, size=size
        ),
    }
    return Case(
        "smoothing",
        f"{size:,} particles and paths",
        size * LENGTH,
        "particle-steps",
        contenders,
        tolerance=0.1,
    )


def pmmh_case(ys: jax.Array, chains: int, size: int, python: str | None) -> Case:
    steps, step_size, key = 30, 0.004, keys(1)[0]

    def log_prior(p: Any) -> jax.Array:
        return jnp.where((jnp.abs(p["phi"]) < 1) & (p["sigma"] > 0), 0.0, -jnp.inf)

    kernel = js.pmmh(MODEL, ys, log_prior, num_particles=size, step_size=step_size, ess_threshold=1)

    def pomp() -> Run:
        import pypomp

        struct, vector = peers.pomp(VOLATILITY, ys)
        walk = pypomp.MVNDiagRW(dict.fromkeys(PARAMS, step_size))
        starts, column = jnp.tile(vector, (chains, 1)), list(struct.param_names).index("mu")
        return jitted(
            lambda keys: pypomp.functional.pmcmc(struct, starts, walk, size, steps, keys)[2][
                ..., column
            ],
            keys(chains),
        )

    def ours() -> jax.Array:
        return js.run_chains(
            key, kernel, PARAMS, num_samples=steps, num_chains=chains, num_warmup=0
        ).samples["mu"]

    contenders = {"jaxsamp plain": lambda: ours, "pypomp": pomp}
    if chains == 1:
        options = {
            "ys": ys.tolist(),
            "params": PARAMS,
            "size": size,
            "steps": steps,
            "step_size": step_size,
        }
        contenders["particles"] = lambda: peers.on_particles(python, "pmmh", **options)
    return Case(
        "PMMH",
        f"{chains} x {size:,}",
        chains * size * LENGTH * steps,
        "particle-steps",
        contenders,
        tolerance=0.1,
    )


def iterated_case(ys: jax.Array, size: int) -> Case:
    passes, step_size, key = 100, 0.0002, keys(1)[0]

    def ours() -> jax.Array:
        options = {"num_steps": passes, "step_size": step_size, "ess_threshold": 1}
        return js.iterated_filtering(
            key, MODEL, PARAMS, ys, num_particles=size, **options
        ).trace.objective

    def pomp() -> Run:
        import pypomp

        struct, vector = peers.pomp(VOLATILITY, ys)
        walk = pypomp.RWSigma(dict.fromkeys(PARAMS, step_size)).geometric_cooling(0.5)
        return jitted(
            lambda keys: pypomp.functional.mif(struct, vector[None], size, passes, walk, keys)[0],
            keys(1),
        )

    contenders = {"jaxsamp plain": lambda: ours, "pypomp": pomp}
    return Case(
        "iterated filtering",
        f"{size:,}",
        size * LENGTH * passes,
        "particle-steps",
        contenders,
        lambda r: abs(float(np.mean(r))),
        2,
    )


def tuning_case() -> Case:
    """What counts is the log-likelihood's variance times the run time."""
    model = js.StateSpaceModel(
        lambda p: Normal(),
        lambda p, x, u: Normal(x / 2 + 5 * x / (1 + x**2), 1.0),
        lambda p, x, u: Normal(x + x**3 / 20, 0.1),
    )
    many = keys(100)
    ys = js.simulate(many[0], model, None, 50).observations

    def filters(size: int, proposal: Any = None) -> Run:
        def one(key: jax.Array) -> jax.Array:
            return js.particle_filter(
                key, model, None, ys, num_particles=size, proposal=proposal
            ).log_likelihood

        return lambda: js.map_runs(one, many)

    def cost(values: jax.Array, seconds: float) -> str:
        return f"(variance {np.var(values):.2g}; times the seconds, {np.var(values) * seconds:.2g})"

    contenders = {
        "jaxsamp tuned, 1,000 particles": lambda: filters(
            1000, js.tune_filter_proposal(many[1], model, None, ys).proposal
        ),
        "jaxsamp bootstrap, 5,000 particles": lambda: filters(5000),
    }
    return Case("a tuned nonlinear filter", "100 x 50 rows", 100, "filters", contenders, extra=cost)


def whole_jobs(ys: jax.Array) -> Iterator[Case]:
    """Jobs that no peer does, at their default settings."""
    key, five = keys(1)[0], models.linear(5, full=True, error=0.1)
    rng = np.random.default_rng(0)
    doses = np.arange(1, 16, dtype=np.float32) / 15
    outcomes = np.float32(rng.logistic(5 * doses + rng.normal(size=(10, 1))) > 0)

    @jax.jit
    def mixed_model(p: Any, u: jax.Array) -> jax.Array:
        logits = p["beta"] * doses + u[:, None]
        return (
            Normal(0, jnp.sqrt(p["v"])).log_prob(u).sum()
            + (outcomes * logits - jax.nn.softplus(logits)).sum()
        )

    def em(fit: Any) -> Any:
        return fit(
            key, mixed_model, {"beta": 2, "v": 1}, np.zeros(10), constraints={"v": js.positive}
        ).trace.objective

    spread, walk = (
        jax.jit(lambda q: Normal(q[0], jnp.exp(q[1]))),
        jax.jit(lambda q, x: Normal(x, jnp.exp(q))),
    )
    impute, posterior = (
        jax.jit(lambda t: Binomial(125, t / (2 + t))),
        jax.jit(lambda z: Beta(z + 35, 39)),
    )
    target, precise = jax.jit(cheap), five.data(100)
    sweep = js.gibbs({"path": js.path_update(MODEL, ys, num_particles=20)})
    path = {"params": PARAMS, "path": (0.0, np.zeros(LENGTH))}
    jobs = {
        "tune a 5-dimensional filter": lambda: (
            js.tune_filter_proposal(key, five.model, five.params, precise).trace.objective
        ),
        "tune importance sampling": lambda: (
            js.tune_importance_proposal(key, target, spread, np.ones((2, 5))).trace.objective
        ),
        "tune Metropolis": lambda: (
            js.tune_metropolis_proposal(key, target, walk, np.ones(5), np.zeros(5)).trace.objective
        ),
        "maximise a likelihood": lambda: (
            js.maximize_likelihood(
                key, MODEL, PARAMS, ys, num_particles=1000, constraints=CONSTRAINTS
            ).log_likelihood
        ),
        "Monte Carlo EM, 10 x 15 mixed model": lambda: em(js.monte_carlo_em),
        "stochastic EM, the same": lambda: em(js.stochastic_em)[0],
        "data augmentation, 1,000 draws": lambda: js.data_augmentation(
            key, impute, posterior, 0.5, num_samples=1000
        ).samples["params"],
        "particle Gibbs, 100 paths": lambda: js.run_chains(
            key, sweep, path, num_samples=100, num_warmup=0
        ).samples["path"][1],
    }
    for name, job in jobs.items():
        yield Case("whole jobs", name, 1, "jobs", {"jaxsamp plain": lambda job=job: job})
    tiny = js.metropolis(cheap)
    calls = {
        "particle_filter": lambda: (
            js.particle_filter(key, MODEL, PARAMS, [0.1, 0.2], num_particles=8).log_likelihood
        ),
        "simulate": lambda: js.simulate(key, MODEL, PARAMS, 2).states,
        "run_chains": lambda: js.run_chains(key, tiny, 0.0, num_samples=8, num_warmup=8).samples,
        "importance_sample": lambda: js.importance_sample(key, target, Normal(), 8).log_weights,
        "find_log_bound": lambda: js.find_log_bound(key, target, Normal(0, 2), num_samples=64),
    }
    for name, call in calls.items():
        yield Case("a tiny problem", name, 1, "calls", {"jaxsamp plain": lambda call=call: call})


def cases(large: bool, python: str | None) -> Iterator[Case]:
    ys = VOLATILITY.data(LENGTH)
    for runs, size in [(1, 1024), (64, 1024), (1, 65_536)] + [(1024, 1024)] * large:
        yield gradient_case(ys, runs, size)
    for size in (1000, 10_000):
        yield smoothing_case(ys, size, python)
        yield iterated_case(ys, size)
    for chains, size in [(1, 200), (1, 1000), (4, 1000)]:
        yield pmmh_case(ys, chains, size, python)
    yield tuning_case()
    yield from whole_jobs(ys)
