"""A filter's run on the engine, and its result."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import tangent_only, zero_gradient_on_failure
from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, first_row, only_where, select
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.monitor import Memory, Monitor
from jaxsamp.filtering.observations import Row, is_uninformative, prepare
from jaxsamp.filtering.precision import is_unresolved, rounding_variance
from jaxsamp.filtering.settings import Filter
from jaxsamp.smc import engine
from jaxsamp.smc.genealogy import Windows
from jaxsamp.smc.selection import Resampling
from jaxsamp.weights.logspace import failure_mark, normalize
from jaxsamp.weights.sample import WeightedSample

_NO_HESSIAN = (
    "A particle filter has only a first derivative. For standard errors, use maximize_likelihood; "
    "for a Hessian, take differences of jax.grad of log_likelihood, averaged over several keys."
)


class FilterState(Struct):
    """Where a filter stopped. Pass it as `start` to go on."""

    particles: WeightedSample
    """Their `log_normalizer` is the log-likelihood of all the rows, over every call."""
    step: jax.Array
    """How many rows have been filtered in all."""
    status: jax.Array
    """A hard failure, which a run that goes on inherits."""
    _memory: Memory | None = None
    _kept: PyTree = None


class FilterResult(SeriesResult):
    """A filter's estimates. Per-step fields are NaN from a hard failure on, and past `num_rows`."""

    log_likelihood: jax.Array
    """Its exponential is unbiased for the likelihood. -inf after a hard failure."""
    log_likelihood_error: jax.Array
    """Its Monte Carlo standard error, from this run alone: inf if that is too large to tell."""
    log_likelihood_steps: jax.Array
    """log p(y_t | y_1..y_{t-1}) for each row."""
    mean: PyTree
    """The mean of x_t given y_1..y_t."""
    mean_error: PyTree
    """The Monte Carlo standard error of each component of `mean`, or inf."""
    variance: PyTree
    """The variance of each component of x_t given y_1..y_t."""
    ess: jax.Array
    """One over the sum of the squared weights at each row, which decides when to resample."""
    recorded: PyTree
    """What `record` returned at each row, or None."""
    final: FilterState
    status: jax.Array
    failed_step: jax.Array
    """The row at which the run failed or lost track, or -1."""

    _shown = ("log_likelihood", "log_likelihood_error", "mean", "mean_error", "ess")
    _tabled = ("mean", "mean_error", "variance", "ess", "log_likelihood_steps", "recorded")


class Likelihood(NamedTuple):
    """What an outer algorithm needs of a filter. It stays valid through a soft failure."""

    value: jax.Array
    steps: jax.Array
    status: jax.Array
    """A hard failure, or OK."""
    failed_step: jax.Array


@compiled
def estimate_likelihood(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    num_rows: jax.Array | None = None,
) -> Likelihood:
    """A filter that collects nothing, for arguments that have been checked."""

    def attempt() -> tuple[Likelihood, jax.Array]:
        model, rows = _prepared(key, settings, params, observations, inputs, num_rows)
        likelihood = _scan(key, model, settings.resampling, rows, {}, None, num_rows)[0]
        return likelihood, likelihood.status == 0

    is_exact = settings.is_exact(params, prepare(observations, inputs))
    return zero_gradient_on_failure(attempt, None if is_exact else _NO_HESSIAN)


@compiled
def run_filter(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    record: Callable[[WeightedSample], PyTree] | None,
    start: FilterState | None,
    num_rows: jax.Array | None,
    since_start: Windows | None,
) -> tuple[FilterResult, Windows]:
    """`particle_filter`, for arguments that have been checked.

    For a call in pieces, each piece hands on the windows that cover the call, `since_start`.
    """

    def attempt() -> tuple[tuple[FilterResult, Windows], jax.Array]:
        model, rows = _prepared(key, settings, params, observations, inputs, num_rows)
        monitor = Monitor(model, record, None if start is None else _resumed(start, since_start))
        likelihood, run = _scan(
            key, model, settings.in_order().resampling, rows, {"monitor": monitor}, start, num_rows
        )
        result = _as_result(model, rows, likelihood, run, start, num_rows)
        return (result, run.carries["monitor"].of_call), likelihood.status == 0

    is_exact = settings.is_exact(params, prepare(observations, inputs))
    return zero_gradient_on_failure(attempt, None if is_exact else _NO_HESSIAN)


def _active(rows: PyTree, num_rows: jax.Array | None) -> jax.Array:
    length = leading_size(rows, "observations")
    return jnp.arange(length) < (length if num_rows is None else num_rows)


def _prepared(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    num_rows: jax.Array | None,
) -> tuple[Filtering, Row]:
    given = observations, inputs
    if num_rows is not None:  # padding may hold anything, so the first row stands in for it
        given = select(_active(given, num_rows), given, jax.tree.map(lambda x: x[:1], given))
    rows = prepare(*given)
    if exact := settings.exact(params, rows):
        return exact, rows
    return settings.for_rows(key, params, rows, _active(rows, num_rows))


def _as_cloud(start: FilterState) -> engine.Cloud:
    return engine.Cloud(start.particles.samples, normalize(start.particles.log_weights))


def _resumed(start: FilterState, since_start: Windows | None) -> Memory:
    cloud, memory = _as_cloud(start), start._memory
    if memory is None:
        memory = Memory.open(cloud)
    else:
        memory = memory._replace(lineage=memory.lineage.unpacked(start.particles.families))
    return memory._replace(
        since_start=since_start or Windows.open(lax.stop_gradient(cloud.weights)),
        log_likelihood=start.particles.log_normalizer,
    )


def _scan(
    key: Key,
    model: Filtering,
    resampling: Resampling,
    rows: Row,
    collectors: Mapping[str, engine.Collector],
    start: FilterState | None,
    num_rows: jax.Array | None,
) -> tuple[Likelihood, engine.Run]:
    active = _active(rows, num_rows)
    initial_key, noise = engine.draw_noise(key, 0 if start is None else start.step, len(active))
    if start is None:
        cloud = model.start(initial_key, first_row(rows.inputs))
    else:
        states, weights = _as_cloud(start)
        cloud = engine.Cloud(model.resumed(states, start._kept), weights)
    mask = None if num_rows is None else active
    run = engine.run(model, resampling, cloud, rows, noise, collectors, mask)

    miscounted = num_rows is not None and active.sum() != num_rows
    before = first_failure({Status.INVALID_NUM_ROWS: miscounted}, start.status if start else 0)
    status, failed_step = either(before, run.status), jnp.where(before == 0, run.failed_step, 0)
    usable = active & ((status == 0) | (jnp.arange(len(active)) < failed_step))

    def is_blank(row: Row) -> jax.Array:
        state = first_row(model.states(cloud.particles))
        observation = functools.partial(model.model.observation, model.params, state, row.inputs)
        return is_uninformative(observation, row) & (row.twist is None)

    # A row that is missing has a likelihood of exactly 1, whatever the rounding.
    steps = jnp.where(jax.vmap(is_blank)(rows), tangent_only(run.log_gains), run.log_gains)
    value = jnp.where(status == 0, jnp.where(usable, steps, 0).sum(), -jnp.inf)
    return Likelihood(value, only_where(usable, steps), status, failed_step), run


def diagnose(
    model: Filtering, rows: Row, run: engine.Run, usable: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The soft failure that a run's monitor shows, and its row, or OK and -1."""
    reports = run.rows["monitor"]
    is_lost = reports.is_lost & usable
    causes = {
        Status.LOST_PRECISION: is_unresolved(model, rows, reports, usable),
        Status.LOST_TRACK: is_lost.any(),
    }
    status = first_failure(causes)
    return status, jnp.where(status == Status.LOST_TRACK.value, jnp.argmax(is_lost), -1)


def _as_result(
    model: Filtering,
    rows: Row,
    likelihood: Likelihood,
    run: engine.Run,
    start: FilterState | None,
    num_rows: jax.Array | None,
) -> FilterResult:
    ok, usable = likelihood.status == 0, ~jnp.isnan(likelihood.steps)
    reports, memory = only_where(usable, run.rows["monitor"]), run.carries["monitor"]
    # One sum of all the rows keeps more digits than the running total.
    earlier = 0 if start is None else start.particles.log_normalizer
    memory = memory._replace(log_likelihood=jnp.where(ok, earlier + likelihood.value, 0))
    particles = memory.as_sample(run.last._replace(particles=model.draws(run.last.particles)))
    mark = failure_mark(likelihood.status).astype(particles.log_weights.dtype)
    particles = particles._replace(
        samples=only_where(ok, particles.samples),
        log_weights=jnp.where(ok, particles.log_weights, mark),
    )
    step = (0 if start is None else start.step) + _active(rows, num_rows).sum(dtype=jnp.int32)
    variance = memory.of_call.variance(lax.stop_gradient(run.last.weights))
    variance = jnp.where(model.is_exact(run.last.particles), 0, variance)
    variance += rounding_variance(model, run.rows["monitor"], usable)
    status, failed_step = select(ok, diagnose(model, rows, run, usable), likelihood[2:])
    kept = memory._replace(since_start=None, lineage=memory.lineage.packed())
    return FilterResult(
        log_likelihood=likelihood.value,
        log_likelihood_error=only_where(ok, jnp.sqrt(variance + model.bias**2)),
        log_likelihood_steps=likelihood.steps,
        mean=reports.mean,
        mean_error=reports.mean_error,
        variance=reports.variance,
        ess=reports.ess,
        recorded=reports.recorded,
        final=FilterState(particles, step, likelihood.status, kept, model.kept(run.last.particles)),
        status=status,
        failed_step=failed_step,
    )
