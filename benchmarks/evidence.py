"""Samplers of the evidence. Their settings differ, so compare the squared error times the time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks import peers
from benchmarks.harness import Case, Run, keys
from benchmarks.models import VOLATILITY
from jaxsamp.distributions import Normal, Uniform

Estimator = Callable[[jax.Array], Any]
RANGES = {"mu": (-3.0, 1.0), "phi": (0.5, 1.0), "sigma": (0.0, 1.0)}


class Target(NamedTuple):
    """A likelihood, under independent normal priors, and its exact log evidence."""

    size: int
    prior_sd: float
    log_likelihood: Callable[[jax.Array], jax.Array]
    log_evidence: float


def _normal(x: np.ndarray, covariance: np.ndarray) -> float:
    return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + x @ np.linalg.solve(covariance, x)) / 2


def regression(size: int, rows: int = 100) -> Target:
    """A conjugate regression on correlated covariates."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, size)) + 0.7 * rng.normal(size=(rows, 1))
    ys = design @ rng.normal(size=size) + rng.normal(size=rows)
    exact = _normal(ys, 9 * design @ design.T + np.eye(rows))
    design, ys = np.float32(design), np.float32(ys)
    return Target(size, 3.0, lambda b: Normal(design @ b, 1.0).log_prob(ys).sum(), exact)


def two_modes(size: int, narrow: float) -> Target:
    """A narrow mode at -3, with 30% of the posterior, and one of unit width at 4."""
    modes = [(0.3, -3.0, narrow), (0.7, 4.0, 1.0)]
    heights = [
        np.log(mass) - _normal(np.full(size, centre), (25 + sd**2) * np.eye(size))
        for mass, centre, sd in modes
    ]

    def log_likelihood(x: jax.Array) -> jax.Array:
        terms = (Normal(centre, sd).log_prob(x).sum() for _, centre, sd in modes)
        return jnp.logaddexp(*map(jnp.add, terms, heights))

    return Target(size, 5.0, log_likelihood, 0.0)


def blackjax_evidence(
    target: Target, size: int, moves: int, ess: float, waste_free: bool = False
) -> Estimator:
    """Adaptive tempering, by a random walk with the cloud's covariance, as one program."""
    import blackjax
    from blackjax.smc import resampling
    from blackjax.smc.waste_free import waste_free_smc

    prior = Normal(np.zeros(target.size), target.prior_sd)
    walk = blackjax.additive_step_random_walk.build_kernel()
    options: dict[str, Any] = {"num_mcmc_steps": moves}
    if waste_free:
        options = {"num_mcmc_steps": None, "update_strategy": waste_free_smc(size, moves)}

    def move(key: jax.Array, state: Any, log_density: Any, factor: jax.Array) -> Any:
        return walk(key, state, log_density, blackjax.mcmc.random_walk.normal(factor))

    def stage(carry: Any) -> Any:
        key, state, total = carry
        key, stage_key = jax.random.split(key)
        covariance = jnp.cov(state.particles.T, aweights=state.weights)
        factor = 2.38 / target.size**0.5 * jnp.linalg.cholesky(covariance)
        sampler = blackjax.adaptive_tempered_smc(
            lambda x: prior.log_prob(x).sum(),
            target.log_likelihood,
            move,
            blackjax.additive_step_random_walk.init,
            {"factor": factor[None]},
            resampling.systematic,
            ess,
            **options,
        )
        state, info = sampler.step(stage_key, state)
        return key, state, total + info.log_likelihood_increment

    def run(key: jax.Array) -> jax.Array:
        key, first_key = jax.random.split(key)
        state = blackjax.smc.tempered.init(prior.sample(first_key, (size,)))
        return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, stage, (key, state, 0.0))[2]

    return jax.jit(run)


def our_evidence(target: Target, size: int) -> Estimator:
    prior = Normal(np.zeros(target.size), target.prior_sd)

    def run(key: jax.Array) -> jax.Array:
        return js.tempered_smc(key, prior, target.log_likelihood, num_particles=size).log_evidence

    return run


def repeated(estimate: Estimator, count: int) -> Run:
    """Independent runs, one after another, so that their error can be measured."""
    given = list(keys(count))
    return lambda: np.array([estimate(key) for key in given], float)


def cost(exact: float | None) -> Callable[[np.ndarray, float], str]:
    """The error of the runs, and its square times the milliseconds of one: lower is better."""

    def describe(values: np.ndarray, seconds: float) -> str:
        if len(values) == 1:
            return ""
        squared = np.var(values, ddof=1) if exact is None else np.mean((values - exact) ** 2)
        return f"(error {squared**0.5:.2g}, cost {squared * seconds * 1e3 / len(values):.2g})"

    return describe


def tempering_case(name: str, target: Target, runs: int, size: int, *peer: Any) -> Case:
    """`peer` is the best found of BlackJAX's settings: particles, moves and the ESS to aim for."""
    return Case(
        f"tempered SMC, {name}",
        f"{runs} runs x {size:,}",
        runs,
        "runs",
        {
            "jaxsamp plain": lambda: repeated(our_evidence(target, size), runs),
            "jaxsamp jit": lambda: repeated(jax.jit(our_evidence(target, size)), runs),
            "BlackJAX": lambda: repeated(blackjax_evidence(target, *peer), runs),
        },
        tolerance=0.4,
        extra=cost(target.log_evidence),
    )


def our_squared(ys: jax.Array, count: int, size: int) -> Estimator:
    prior = {name: Uniform(*bounds) for name, bounds in RANGES.items()}
    sizes = {"num_parameters": count, "num_particles": size}
    return lambda key: js.smc_squared(key, VOLATILITY.model, prior, ys, **sizes).log_evidence


def smcx_squared(ys: jax.Array, count: int, size: int, moves: int) -> Estimator:
    """smcx's loop is in Python, and compiles its steps again in every call."""
    import smcx

    prior = Uniform(*np.array(list(RANGES.values())).T)

    def named(vector: jax.Array) -> dict[str, jax.Array]:
        # smcx filters a proposal even where it has no prior density, and must not meet a NaN.
        return dict(zip(RANGES, jnp.clip(vector, prior.low + 1e-6, prior.high - 1e-6), strict=True))

    def run(key: jax.Array) -> jax.Array:
        return smcx.smc2(
            key,
            lambda key, count: prior.sample(key, (count,)),
            lambda vector: prior.log_prob(vector).sum(),
            lambda key, size, vector: VOLATILITY.first(named(vector), key, size)[:, None],
            lambda key, x, vector: VOLATILITY.move(named(vector), key, x, None),
            lambda y, x, vector: VOLATILITY.log_fit(named(vector), x[0], y[0]),
            ys,
            count,
            size,
            num_pmmh_steps=moves,
            store_history=False,
        ).marginal_loglik

    return run


def squared_case(rows: int, count: int, size: int, runs: int, python: str | None) -> Case:
    ys = VOLATILITY.data(rows)
    contenders = {
        "jaxsamp plain": lambda: repeated(our_squared(ys, count, size), runs),
        "smcx": lambda: repeated(smcx_squared(ys, count, size, moves=1), runs),
    }
    if runs == 1:
        options = {"ys": ys.tolist(), "ranges": RANGES, "count": count, "size": size}

        def particles() -> Run:
            run = peers.on_particles(python, "squared", **options)
            return lambda: np.array([run()])

        contenders["particles"] = particles
    label = f"{runs} runs x {count:,} x {size}, {rows} rows"
    return Case("SMC², volatility", label, runs, "runs", contenders, tolerance=1, extra=cost(None))


def cases(particles: str | None) -> Iterator[Case]:
    yield tempering_case("regression on 30", regression(30), 4, 1000, 2000, 100, 0.5)
    yield tempering_case("regression on 3", regression(3), 32, 10_000, 40_000, 5, 0.5)
    yield tempering_case("two modes", two_modes(2, 0.2), 32, 20_000, 100_000, 5, 0.5)
    yield squared_case(100, 200, 64, 1, particles)
    yield squared_case(200, 1000, 128, 6, particles)
