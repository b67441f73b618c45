"""The collector that watches a filter: its moments, their errors, and whether it is lost.

A filter is lost in any of four ways. One particle takes all the weight. Or the log-likelihood
gathers so much variance that it leans far too low. Or resampling wears away a part of the state
that nothing renews. Or the data keep pulling the cloud one way, further than its outermost particle
reaches, while its lines of descent die out. The ESS does not show the last two, since a cloud that
has grown narrow is weighed evenly.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.fusion import materialize
from jaxsamp._jax.loops import if_any
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.trees import PyTree, cast_like, first_row, is_float, select
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.smc.engine import Cloud, Collector, Step
from jaxsamp.smc.genealogy import Lineage, Windows, error_of_mean
from jaxsamp.weights.errors import Inheritance, own_variance
from jaxsamp.weights.logspace import Weights, weighted_mean, weighted_moments
from jaxsamp.weights.sample import WeightedSample

# These limits were set on the battery in `tests/filtering/test_errors.py`.
_LEAST_ESS, _MOST_VARIANCE, _MOST_STRAIN = 1.05, 8.0, 1.5
# With fewer particles than this, one often has all the weight by chance.
_FEW = 8
# Recent variance fades at this rate for each unit of information.
_FADING = 0.1
# A static part that has drifted by the first variance has outgrown the blocks of `error_of_mean`.
# By the second, it has lost half of its diversity.
_WORN, _WORN_OUT = 0.2, 0.7


class Trend(NamedTuple):
    """What the rows so far have done to each component of one part of the state."""

    pull: jax.Array
    """How many sds the data have lately moved it."""
    wear: jax.Array
    """The drift of the lines of descent while it has been static: inf if that left one value."""


class Memory(NamedTuple):
    """What a filter's errors and its status need of the rows so far."""

    whole: Windows
    since_start: Windows | None
    """Windows that opened at `start`, in a run that goes on from one."""
    lineage: Lineage
    trends: list[Trend]
    recent_variance: jax.Array
    log_likelihood: jax.Array

    @classmethod
    def open(cls, cloud: Cloud) -> "Memory":
        """That of a filter that begins at this cloud."""
        weights, zero = lax.stop_gradient(cloud.weights), jnp.zeros_like(cloud.weights.peak)
        parts = jax.tree.leaves(cloud.particles)
        trends = [Trend(*jnp.zeros((2, *x.shape[1:]), zero.dtype)) for x in parts]
        return cls(Windows.open(weights), None, Lineage.open(weights), trends, zero, zero)

    @property
    def of_call(self) -> Windows:
        """The windows that cover this call's rows."""
        return self.whole if self.since_start is None else self.since_start

    def as_sample(self, cloud: Cloud) -> WeightedSample:
        """The particles, whose normaliser is the likelihood of all the rows so far."""
        weights, families = cloud.weights, self.lineage.families
        offset = self.log_likelihood + math.log(len(families))
        sample = WeightedSample._of(cloud.particles, weights.log_normalized, families, offset)
        # They have not been through `resample`, so one zero stands for what each would inherit.
        sample = sample._replace(_inherited=Inheritance.nothing(weights.peak))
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

    model: Filtering
    record: Callable[[WeightedSample], PyTree] | None = None
    memory: Memory | None = None

    def start(self, cloud: Cloud) -> Memory:
        return Memory.open(self._of_states(cloud)) if self.memory is None else self.memory

    def _of_states(self, cloud: Cloud) -> Cloud:
        return Cloud(self.model.states(cloud.particles), cloud.weights)

    def update(self, memory: Memory, step: Step) -> tuple[Memory, Report]:
        particles, is_exact = step.new.particles, self.model.is_exact(step.new.particles)
        step = step._replace(parents=self.model.states(step.parents), new=self._of_states(step.new))
        cloud, (mean, variance) = step.new, weighted_moments(step.new.weights, step.new.particles)
        earlier = memory.whole.running
        memory = if_any(step.selection.is_resampled, lambda: _descend(memory, step), memory)
        step, *moments = lax.stop_gradient((step, mean, variance))
        weights, drift = step.new.weights, memory.whole.running - earlier
        parts = list(
            zip(*map(jax.tree.leaves, (step.new.particles, *moments, step.parents)), strict=True)
        )
        trends = [_follow(t, step, drift, *x) for t, x in zip(memory.trends, parts, strict=True)]
        errors = [_error(t, weights, *x[:3]) for t, x in zip(trends, parts, strict=True)]
        total = memory.log_likelihood + cloud.weights.log_total
        memory = memory._replace(trends=trends, log_likelihood=total)
        if (spreads := self.model.spreads(particles)) is not None:
            variance = jax.tree.map(jnp.add, variance, weighted_mean(cloud.weights, spreads))
        draws = Cloud(self.model.draws(particles), cloud.weights)
        return memory, Report(
            mean,
            variance,
            jax.tree.unflatten(
                jax.tree.structure(mean), map(jnp.zeros_like, errors) if is_exact else errors
            ),
            cloud.weights.ess,
            None if self.record is None else self.record(memory.as_sample(draws)),
            _is_lost(memory, weights) & (not is_exact),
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


def _follow(
    trend: Trend,
    step: Step,
    drift: jax.Array,
    states: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    parents: jax.Array,
) -> Trend:
    """Add this row's shift of the mean to the earlier ones, which fade as the state forgets."""
    before = jnp.exp(step.selection.log_weights)
    gaps = (select(before > 0, v - mean, 0) for v in as_floats(states, parents))
    x, z = materialize(*(jnp.moveaxis(gap, 0, -1) for gap in gaps))
    dx, dz, xx, zz, xz = ((before * term).sum(-1) for term in (x, z, x * x, z * z, x * z))
    spread, old_spread, covariance = xx - dx**2, zz - dz**2, xz - dx * dz
    correlation = covariance * lax.rsqrt(spread) * lax.rsqrt(old_spread)
    kept = jnp.nan_to_num(jnp.clip(jnp.minimum(correlation, jnp.sqrt(variance / spread)), 0, 1))
    # A jump to a rare value is many sds, but costs no more than the weights show.
    limit = jnp.sqrt(2 * _information(step.new.weights))
    pull = jnp.sqrt(kept) * trend.pull + jnp.nan_to_num(
        jnp.clip(-dx * lax.rsqrt(spread), -limit, limit)
    )

    is_static = (correlation > 1 - 1e-5) & (spread > 0.999 * old_spread) & is_float(states)
    collapsed = jnp.where(trend.wear > _WORN, jnp.inf, 0)
    wear = jnp.where(spread > 1e-4 * xx, jnp.where(is_static, trend.wear + drift, 0), collapsed)
    return cast_like(Trend(pull, wear), trend)


def _error(
    trend: Trend, weights: Weights, states: jax.Array, mean: jax.Array, variance: jax.Array
) -> jax.Array:
    error = error_of_mean(weights, select(weights.relative > 0, states - mean, 0))
    worn = jnp.where(trend.wear > _WORN_OUT, jnp.inf, jnp.sqrt(variance * jnp.expm1(trend.wear)))
    return jnp.where(trend.wear > _WORN, jnp.maximum(error, worn), error)


def _is_lost(memory: Memory, weights: Weights) -> jax.Array:
    size = len(weights.log_weights)
    most_pull = _MOST_STRAIN * math.sqrt(2 * math.log(size))
    is_lost = ((weights.ess < _LEAST_ESS) & (size >= _FEW)) | (
        memory.of_call.running > _MOST_VARIANCE
    )
    # So far out, rounding ties the log weights.
    is_lost |= jnp.abs(weights.peak) * jnp.finfo(weights.peak.dtype).eps > 0.1
    for pull, wear in memory.trends:
        strain = jnp.abs(pull) * jnp.maximum(memory.recent_variance, 0) ** 0.3
        is_lost |= ((strain > most_pull) | (wear > _WORN_OUT)).any()
    return is_lost
