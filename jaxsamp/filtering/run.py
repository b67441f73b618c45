"""The filter's scan over the rows, and its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import long_scan, tangent_only, zero_gradient_on_failure
from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.status import Result, Status, either, first_failed, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, first_row, only_where, select, strongly_typed
from jaxsamp.filtering.observations import is_uninformative, prepare
from jaxsamp.filtering.step import Cloud, Filter, as_cloud, draw_noise
from jaxsamp.weights.logspace import failure_mark, weighted_moments
from jaxsamp.weights.sample import WeightedSample


class FilterState(Struct):
    """Where a filter stopped. Pass it as `start` to go on."""

    particles: WeightedSample
    step: jax.Array
    """How many rows have been filtered in all."""
    status: jax.Array


class FilterResult(Result):
    """A filter's estimates. Per-step fields are NaN from a failure on, and past `num_rows`."""

    log_likelihood: jax.Array
    """Its exponential is unbiased for the likelihood. -inf if the run failed."""
    log_likelihood_steps: jax.Array
    """log p(y_t | y_1..y_{t-1}) for each row."""
    mean: PyTree
    """The mean of x_t given y_1..y_t."""
    variance: PyTree
    """The variance of each component of x_t given y_1..y_t."""
    ess: jax.Array
    """The effective sample size at each row, before resampling."""
    recorded: PyTree
    """What `record` returned at each row, or None."""
    final: FilterState
    status: jax.Array
    failed_step: jax.Array
    """The row at which the run failed, or -1."""

    _shown = ("log_likelihood", "mean", "ess")


@compiled
def run_filter(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    record: Callable[[WeightedSample], PyTree] | None = None,
    start: FilterState | None = None,
    num_rows: jax.Array | None = None,
) -> FilterResult:
    """`particle_filter`, for arguments that have been checked."""

    def attempt() -> tuple[FilterResult, jax.Array]:
        result = _filter(key, settings, params, observations, inputs, record, start, num_rows)
        return result, result.status == 0

    return zero_gradient_on_failure(attempt)


def _filter(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    record: Callable[[WeightedSample], PyTree] | None,
    start: FilterState | None,
    num_rows: jax.Array | None,
) -> FilterResult:
    length = leading_size(observations, "observations")
    numbers = jnp.arange(length)
    active = numbers < (length if num_rows is None else num_rows)
    if num_rows is not None:
        # Padding may hold anything, so the first row stands in for it.
        given = observations, inputs
        observations, inputs = select(active, given, jax.tree.map(lambda x: x[:1], given))
    rows = prepare(observations, inputs)

    first = jnp.zeros((), jnp.int32) if start is None else start.step
    initial_key, noise = draw_noise(key, first, length)
    if start is None:
        cloud = settings.start(initial_key, params, first_row(inputs))
        status = cloud.weights.status
    else:
        cloud = strongly_typed(as_cloud(start.particles.samples, start.particles.log_weights))
        status = either(start.status, cloud.weights.status)
    if num_rows is not None:
        status = first_failure({Status.INVALID_NUM_ROWS: active.sum() != num_rows}, status)

    def step(cloud: Cloud, given: Any) -> tuple[Cloud, Any]:
        row, noise, is_active = given
        new = settings.step(params, cloud, row, noise)[0]
        weights = new.weights
        # A row that is missing has a likelihood of exactly 1, whatever the rounding.
        observe = settings.model.observation
        blank = is_uninformative(lambda: observe(params, first_row(new.particles), row.inputs), row)
        gain = jnp.where(blank, tangent_only(weights.log_total), weights.log_total)
        sample = WeightedSample._of(new.particles, new.log_weights)
        kept = None if record is None else record(sample)
        estimates = gain, *weighted_moments(weights, new.particles), weights.ess, kept
        cloud = new if num_rows is None else select(is_active, new, cloud)
        return cloud, (weights.status, estimates)

    cloud, (codes, estimates) = long_scan(step, cloud, (rows, noise, active))

    status, failed_step = first_failed(jnp.where(active, codes, 0), status)
    ok = status == 0
    usable = active & (ok | (numbers < failed_step))
    gains, mean, variance, ess, recorded = only_where(usable, estimates)
    particles = WeightedSample._of(
        only_where(ok, cloud.particles),
        jnp.where(ok, cloud.log_weights, failure_mark(status)).astype(cloud.log_weights.dtype),
    )
    return FilterResult(
        log_likelihood=jnp.where(ok, jnp.where(usable, gains, 0).sum(), -jnp.inf),
        log_likelihood_steps=gains,
        mean=mean,
        variance=variance,
        ess=ess,
        recorded=recorded,
        final=FilterState(particles, first + active.sum(dtype=jnp.int32), status),
        status=status,
        failed_step=failed_step,
    )
