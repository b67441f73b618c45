"""Importance sampling."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import void_gradient
from jaxsamp._jax.random import Key, as_key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_count, as_scalar
from jaxsamp.core.status import Status
from jaxsamp.core.trees import LogDensity, PyTree, is_invalid
from jaxsamp.distributions import tree
from jaxsamp.weights.logspace import flag_invalid
from jaxsamp.weights.sample import WeightedSample


def importance_sample(
    key: Key, log_density: LogDensity, proposal: PyTree, num_samples: int
) -> WeightedSample:
    """Importance sampling (Geweke, 1989): draws of `proposal`, weighted toward the target.

    Args:
        key: a random key.
        log_density: the target's, for one sample. It need not be normalised.
        proposal: a distribution that is positive wherever the target is, with tails as heavy.
        num_samples: how many to draw.
    """
    key = as_key(key)
    log_density = as_target(log_density, proposal)
    size = as_count(num_samples, "num_samples")
    return _importance_sample(key, log_density, proposal, num_samples=size)


def as_target(log_density: Any, proposal: Any) -> LogDensity:
    """The log density, if these are a function and a distribution, in that order."""
    if not callable(log_density) or tree.is_distribution(log_density):
        raise TypeError(
            "log_density must be a function, such as a distribution's `log_prob`, and got "
            f"{type(log_density).__name__}. The order is (key, log_density, proposal)."
        )
    if not tree.has_density(proposal):
        raise TypeError("The proposal needs a density: give its Custom a log_prob.")
    return as_function(log_density, "log_density")


def log_ratio(log_density: LogDensity, proposal: PyTree, x: PyTree) -> tuple[jax.Array, jax.Array]:
    """The log of the target over the proposal, and the size of the terms that it is left from."""
    target, proposed = as_scalar(log_density(x), "log_density"), tree.log_prob(proposal, x)
    ratio = jnp.where(target == -jnp.inf, target, target - proposed)
    ratio = jnp.where(tree.ranks_differ(proposal), jnp.nan, ratio)
    ratio = flag_invalid(ratio, {Status.INVALID_DRAW: is_invalid(x)})
    return ratio, jnp.abs(target) + jnp.abs(proposed)


@compiled
def _importance_sample(
    key: Key, log_density: LogDensity, proposal: PyTree, *, num_samples: int
) -> WeightedSample:
    def weigh(_: None, proposal: PyTree, x: PyTree) -> tuple[PyTree, jax.Array]:
        ratio = log_ratio(log_density, proposal, x)[0] + tree.score_term(proposal, x)
        # Draws that move across an edge of the target would give a derivative that misses it.
        return x, void_gradient(ratio, ratio == -jnp.inf, x)

    return WeightedSample._of(*tree.sample_each(key, lambda _: proposal, None, num_samples, weigh))
