"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

from typing import Any

import jax

from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.random import Key, as_key
from jaxsamp._jax.user_code import as_function
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.bayes.particles import Pace, Problem
from jaxsamp.bayes.prior import as_prior
from jaxsamp.bayes.sampler import FEWEST, NO_GRADIENT, Evidence, finish, sample
from jaxsamp.core.arrays import as_count, as_scalar
from jaxsamp.core.trees import LogDensity, PyTree
from jaxsamp.weights.logspace import mark_density


def tempered_smc(
    key: Key,
    prior: PyTree,
    log_likelihood: LogDensity,
    *,
    num_particles: int,
    constraints: PyTree = None,
    progress: bool = False,
) -> Evidence:
    """A posterior, with all its modes, and its evidence, by waste-free SMC (Dau and Chopin, 2022).

    Draws from the prior take in the likelihood a power at a time. The powers, the moves and how
    many of those to make are all learnt from the cloud. No gradient is needed.

    Args:
        key: a random key.
        prior: a distribution, or a pytree of distributions and fixed values.
        log_likelihood: a function of one draw, with its constants, which the evidence includes.
        num_particles: the size of the cloud. A few thousand suit most problems.
        constraints: a pytree prefix of constraints, such as `positive`. `Gamma`, `Exponential`,
            `LogNormal`, `Beta`, `Dirichlet` and `Uniform` bring their own. A prior that reaches
            past one is cut there and normalised again, so a positive `Normal` is a half-normal.
        progress: show a bar.
    """
    key, size = as_key(key), as_count(num_particles, "num_particles", FEWEST)
    problem = _Static(as_prior(prior, constraints), as_function(log_likelihood, "log_likelihood"))
    return without_gradient(
        lambda: finish(sample(key, problem, size, progress), size=size), NO_GRADIENT
    )


class _Static(Problem):
    """A likelihood of one row."""

    log_likelihood: LogDensity

    # Short stages cost no more for the same error, and a narrow mode, whose mass grows late and
    # fast, is not lost in them. The largest weight sees such a mode before the ESS does.
    pace = Pace(ess_share=0.9, most_weight=2, most_thin=100)

    def step(self, keys: Key, positions: PyTree, memory: None, row: Any) -> tuple[None, jax.Array]:
        def one(position: PyTree) -> jax.Array:
            return as_scalar(self.log_likelihood(position), "log_likelihood")

        return None, mark_density(fast_vmap(one, len(keys), positions))
