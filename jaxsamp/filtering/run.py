"""The filter's scan over the rows, and its result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import tangent_only, zero_gradient_on_failure
from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.status import Result, Status, either, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, first_row, only_where, select
from jaxsamp.filtering.observations import prepare
from jaxsamp.filtering.settings import Filter
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import ESS, MOMENTS, EachStep
from jaxsamp.weights.logspace import failure_mark, normalize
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
    initial_key, noise = engine.draw_noise(key, first, length)
    model, before = settings.at(params), jnp.zeros((), jnp.int32)
    if start is None:
        cloud = model.start(initial_key, first_row(inputs))
    else:
        cloud = engine.Cloud(start.particles.samples, normalize(start.particles.log_weights))
        before = start.status
    if num_rows is not None:
        before = first_failure({Status.INVALID_NUM_ROWS: active.sum() != num_rows}, before)

    def kept(step: engine.Step) -> PyTree:
        sample = WeightedSample._of(step.new.particles, step.new.weights.log_normalized)
        return None if record is None else record(sample)

    collectors = {"moments": MOMENTS, "ess": ESS, "recorded": EachStep(kept)}
    resampling = settings.resampling._replace(in_order=True)
    run = engine.run(
        model, resampling, cloud, rows, noise, collectors, None if num_rows is None else active
    )

    status, failed_step = either(before, run.status), jnp.where(before == 0, run.failed_step, 0)
    ok = status == 0
    usable = active & (ok | (numbers < failed_step))
    # A row that is missing has a likelihood of exactly 1, whatever the rounding.
    is_empty = jax.vmap(lambda row: row.is_empty)(rows)
    gains = jnp.where(is_empty, tangent_only(run.log_gains), run.log_gains)
    gains, (mean, variance), ess, recorded = only_where(
        usable, (gains, *(run.rows[name] for name in collectors))
    )
    log_weights = run.last.weights.log_normalized
    particles = WeightedSample._of(
        only_where(ok, run.last.particles),
        jnp.where(ok, log_weights, failure_mark(status)).astype(log_weights.dtype),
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
