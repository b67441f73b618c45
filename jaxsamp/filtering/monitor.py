"""The collector that watches a filter: its moments, their errors, and whether it is lost.

A filter is lost in any of three ways. One particle takes all the weight. Or the log-likelihood
gathers so much variance that it leans far too low. Or the data keep pulling the cloud one way,
further than its outermost particle reaches, while its lines of descent die out. The ESS does not
show the last, since a cloud that lags behind the state grows narrow and is weighed evenly.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.core.arrays import as_floats
from jaxsamp.core.trees import PyTree, first_row, select
from jaxsamp.smc.engine import Cloud, Collector, Step
from jaxsamp.smc.genealogy import Lineage, Windows, error_of_mean
from jaxsamp.smc.selection import if_resampling
from jaxsamp.weights.errors import own_variance
from jaxsamp.weights.logspace import Weights, weighted_moments
from jaxsamp.weights.sample import WeightedSample

# These limits were set on the battery in `tests/filtering/test_errors.py`.
_LEAST_ESS, _MOST_VARIANCE, _MOST_STRAIN = 1.05, 8.0, 1.5
# With fewer particles than this, one often has all the weight by chance.
_FEW = 8
# Recent variance fades at this rate for each unit of information.
_FADING = 0.1


class Memory(NamedTuple):
    """What a filter's errors and its status need of the rows so far."""

    whole: Windows
    since_start: Windows | None
    """Windows that opened at `start`, in a run that goes on from one."""
    lineage: Lineage
    pull: PyTree
    """How many sds the data have lately moved each component of the state."""
    recent_variance: jax.Array
    log_likelihood: jax.Array

    @classmethod
    def open(cls, cloud: Cloud) -> "Memory":
        """That of a filter that begins at this cloud."""
        weights, zero = lax.stop_gradient(cloud.weights), jnp.zeros_like(cloud.weights.peak)
        pull = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], zero.dtype), cloud.particles)
        return cls(Windows.open(weights), None, Lineage.open(weights), pull, zero, zero)

    @property
    def of_call(self) -> Windows:
        """The windows that cover this call's rows."""
        return self.whole if self.since_start is None else self.since_start

    def as_sample(self, cloud: Cloud) -> WeightedSample:
        """The particles, whose normaliser is the likelihood of all the rows so far."""
        weights, families = cloud.weights, self.lineage.families
        offset = self.log_likelihood + math.log(len(families))
        sample = WeightedSample._of(cloud.particles, weights.log_normalized, families, offset)
        fixed = lax.stop_gradient(weights)
        earlier = self.whole.variance(fixed) - own_variance(sample, fixed)
        return sample._replace(offset_variance=jnp.maximum(earlier, 0))


class Report(NamedTuple):
    """What the monitor keeps of a row."""

    mean: PyTree
    variance: PyTree
    mean_error: PyTree
    ess: jax.Array
    recorded: PyTree
    is_lost: jax.Array
    specimen: PyTree
    """One of the particles."""


@dataclasses.dataclass(frozen=True)
class Monitor(Collector):
    """Carries a `Memory`, and keeps a `Report` of each row. Ancestors have to be in order."""

    record: Callable[[WeightedSample], PyTree] | None = None
    memory: Memory | None = None

    def start(self, cloud: Cloud) -> Memory:
        return Memory.open(cloud) if self.memory is None else self.memory

    def update(self, memory: Memory, step: Step) -> tuple[Memory, Report]:
        cloud, (mean, variance) = step.new, weighted_moments(step.new.weights, step.new.particles)
        memory = if_resampling(step.selection.is_resampled, lambda: _descend(memory, step), memory)
        step, *moments = lax.stop_gradient((step, mean, variance))
        weights, parts = step.new.weights, (memory.pull, step.parents, step.new.particles, *moments)
        memory = memory._replace(
            pull=jax.tree.map(lambda *part: _pull(step, *part), *parts),
            log_likelihood=memory.log_likelihood + cloud.weights.log_total,
        )

        def error(particles: jax.Array, mean: jax.Array) -> jax.Array:
            return error_of_mean(weights, select(weights.relative > 0, particles - mean, 0))

        return memory, Report(
            mean,
            variance,
            jax.tree.map(error, step.new.particles, moments[0]),
            cloud.weights.ess,
            None if self.record is None else self.record(memory.as_sample(cloud)),
            _is_lost(memory, weights),
            first_row(step.new.particles),
        )


def _descend(memory: Memory, step: Step) -> Memory:
    """The memory after a step's selection."""
    selection, old = step.selection, lax.stop_gradient(step.old.weights)
    information = jnp.where(selection.is_resampled, _information(old), 0)
    whole = memory.whole.advance(selection)
    recent = memory.recent_variance * jnp.exp(-_FADING * jnp.minimum(information, 1))
    return memory._replace(
        whole=whole,
        since_start=memory.since_start and memory.since_start.advance(selection),
        lineage=memory.lineage.advance(selection, information),
        recent_variance=recent + (whole.running - memory.whole.running),
    )


def _information(weights: Weights) -> jax.Array:
    """How far the weights are from equal: the square of a shift, in sds, that would do as much."""
    return jnp.log(jnp.maximum(len(weights.log_weights) / weights.ess, 1))


def _pull(
    step: Step, pull: jax.Array, parents: Any, states: Any, mean: jax.Array, variance: jax.Array
) -> jax.Array:
    """Add this row's shift of the mean to the earlier ones, which fade as the state forgets."""
    before = jnp.exp(step.selection.log_weights)
    x, z = (
        jnp.moveaxis(select(before > 0, v - mean, 0), 0, -1) for v in as_floats(states, parents)
    )
    dx, dz, xx, zz, xz = ((before * term).sum(-1) for term in (x, z, x * x, z * z, x * z))
    spread = xx - dx**2
    correlation = (xz - dx * dz) * lax.rsqrt(spread) * lax.rsqrt(zz - dz**2)
    kept = jnp.minimum(correlation, jnp.sqrt(variance / spread))
    # A jump to a rare value is many sds, but costs no more than the weights show.
    limit = jnp.sqrt(2 * _information(step.new.weights))
    shift = jnp.nan_to_num(jnp.clip(-dx * lax.rsqrt(spread), -limit, limit))
    return (jnp.sqrt(jnp.nan_to_num(jnp.clip(kept, 0, 1))) * pull + shift).astype(pull.dtype)


def _is_lost(memory: Memory, weights: Weights) -> jax.Array:
    size = len(weights.log_weights)
    pull = jnp.array([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(memory.pull)]).max()
    strain = pull * jnp.maximum(memory.recent_variance, 0) ** 0.3
    reach = math.sqrt(2 * math.log(size))
    is_collapsed = (weights.ess < _LEAST_ESS) & (size >= _FEW)
    return (
        is_collapsed | (memory.of_call.running > _MOST_VARIANCE) | (strain > _MOST_STRAIN * reach)
    )
