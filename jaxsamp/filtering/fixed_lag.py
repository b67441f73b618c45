"""Fixed-lag smoothing: each particle carries its latest states.

G. Kitagawa, Monte Carlo filter and smoother for non-Gaussian nonlinear state space models (1996).
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._device.gather import gather
from jaxsamp._jax.memory import require_room, size_of
from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import as_floats, leading_size
from jaxsamp.core.trees import PyTree, select
from jaxsamp.filtering.monitor import Monitor
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.settings import Filter
from jaxsamp.smc import engine
from jaxsamp.smc.engine import Cloud, Collector, Step
from jaxsamp.smc.genealogy import error_of_mean
from jaxsamp.weights.logspace import Weights, weighted_moments

# The sd of this many independent draws is 5% low, and varies by 18%.
_LEAST_ESS = 15
# This limit is lower, since `_worth` is a noisy estimate.
_LEAST_WORTH = 10


class Bands(NamedTuple):
    """A smoother's moments, and how many particles they rest on."""

    mean: PyTree
    variance: PyTree
    num_distinct: jax.Array
    is_thin: jax.Array
    """Whether they are worth so few that the band may be too narrow."""


def count_particles(indices: jax.Array, shares: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """The `num_distinct` and `is_thin` of paths that pass through these of `size` particles."""
    totals = jax.ops.segment_sum(shares, indices, size)
    return (totals > 0).sum(dtype=jnp.int32), jnp.square(totals).sum() > 1 / _LEAST_ESS


def _bands(weights: Weights, states: PyTree, indices: jax.Array) -> Bands:
    distinct, is_thin = count_particles(indices, weights.normalized, len(indices))
    for part in jax.tree.leaves(states):
        is_thin |= _worth(weights, as_floats(part)[0]) < _LEAST_WORTH
    return Bands(*weighted_moments(weights, states), distinct, is_thin)


def _worth(weights: Weights, values: jax.Array) -> jax.Array:
    """How many independent draws would tell the mean as well, for the worst of the components.

    With little noise, particles that differ are still near copies of a few ancestors.
    """
    # This makes a component that is the same in every particle exactly zero.
    values = select(weights.relative > 0, values - values[weights.relative.argmax()], 0)
    mean, variance = weighted_moments(weights, values)
    error = error_of_mean(weights, values - mean)
    return jnp.where(error > 0, variance / error**2, jnp.inf).min(initial=jnp.inf)


@dataclasses.dataclass(frozen=True)
class _Trail(Collector):
    """Carries each particle's last `lag` states and their indices, with axes (particle, row)."""

    lag: int

    def start(self, cloud: Cloud) -> PyTree:
        trail = jax.tree.map(lambda x: jnp.repeat(x, self.lag, 1), self._newest(cloud))
        require_room(size_of(trail))
        return trail

    def _newest(self, cloud: Cloud) -> PyTree:
        indices = jnp.arange(len(cloud.weights.log_weights), dtype=jnp.int32)
        return jax.tree.map(lambda x: x[:, None], (cloud.particles, indices))

    def update(self, trail: PyTree, step: Step) -> tuple[PyTree, Bands]:
        def extend(old: jax.Array, new: jax.Array) -> jax.Array:
            inherited = gather(old, step.selection.ancestors) if self.lag else old
            return jnp.concatenate([inherited, new], 1)

        trail = jax.tree.map(extend, trail, self._newest(step.new))
        oldest = jax.tree.map(lambda x: x[:, 0], trail)
        return jax.tree.map(lambda x: x[:, 1:], trail), _bands(step.new.weights, *oldest)


def smooth_with_lag(
    key: Key, settings: Filter, params: PyTree, rows: Row, lag: int
) -> tuple[engine.Run, Bands]:
    """The filter's monitored run, and the bands of each row given the `lag` rows after it too."""
    length = leading_size(rows, "observations")
    lag, model = min(lag, length - 1), settings.at(params)
    cloud, noise = model.launch(key, rows)
    collectors = {"monitor": Monitor(model), "trail": _Trail(lag)}
    run = engine.run(model, settings.in_order().resampling, cloud, rows, noise, collectors)
    last = jax.vmap(functools.partial(_bands, run.last.weights), 1)(*run.carries["trail"])
    return run, jax.tree.map(lambda xs, x: jnp.concatenate([xs[lag:], x]), run.rows["trail"], last)
