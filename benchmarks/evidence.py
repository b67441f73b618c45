"""Samplers of the evidence. Their settings differ, so compare the squared error times the time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.bayes.tempered import tempered_smc
from jaxsamp.distributions import Normal

# A timed call is this many runs, one after another, so that their error can be measured.
RUNS = 16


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
) -> Callable[[jax.Array], jax.Array]:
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


def our_evidence(target: Target, size: int) -> Callable[[jax.Array], jax.Array]:
    prior = Normal(np.zeros(target.size), target.prior_sd)
    return lambda key: (
        tempered_smc(key, prior, target.log_likelihood, num_particles=size).log_evidence
    )
