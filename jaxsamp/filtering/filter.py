"""The particle filter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._device import tricks
from jaxsamp._jax.compiled import stage
from jaxsamp._jax.programs import is_tracing
from jaxsamp._jax.random import Key, as_key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import as_array, leading_size
from jaxsamp.core.status import hard_failure
from jaxsamp.core.trees import PyTree, is_float
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.run import FilterResult, FilterState, run_filter
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.weights.resampling import Resampler
from jaxsamp.weights.sample import WeightedSample

# The particle-steps that a CPU takes in about a second.
_PIECE = 2**27
# An accelerator takes so many times more, but no less time for a row of fewer particles than this.
_SPEEDUP, _FILLING = 64, 2**17


def particle_filter(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    inputs: PyTree = None,
    proposal: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree] | None = None,
    look_ahead: Callable[[PyTree, PyTree, PyTree, PyTree], Any] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    record: Callable[[WeightedSample], PyTree] | None = None,
    start: FilterState | None = None,
    num_rows: int | jax.Array | None = None,
) -> FilterResult:
    """Filter a series. `jax.grad` of the log-likelihood is a consistent estimate of the score.

    Args:
        key: a random key. A run that goes on from `start` may use the same one.
        model: the model.
        params: any pytree, passed to the model's functions.
        observations: row i is y at t = i + 1. NaN is missing, for a row or a component.
        num_particles: any positive number.
        inputs: the covariates. Row i is u at t = i + 1.
        proposal: `(p, x, u, y) -> distribution` of the next state, in place of the transition.
            `y` keeps its NaNs; a wholly missing row uses the transition.
        look_ahead: `(p, x, u, y) -> ` a rough log density of the next row given the present
            state, which steers the resampling: the auxiliary filter (Pitt and Shephard, 1999).
        resampler: "systematic", "stratified", "multinomial", "residual", or a function
            `(key, weights, num_samples) -> indices`.
        ess_threshold: resample when the ESS falls below this share of the particles: at every
            step if 1, and never if 0.
        record: what to keep of each step's `WeightedSample`.
        start: an earlier result's `final`. The log-likelihood then covers the new rows.
        num_rows: use only this many rows. It may be traced, so that series of different lengths
            can share a batch.
    """
    key = as_key(key)
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold, look_ahead)
    record = as_optional_function(record, "record")
    if start is not None:
        _require_start(start, settings.num_particles)
    length = leading_size(observations, "observations")
    if num_rows is not None:
        num_rows = _as_num_rows(num_rows, length)
    given, size = (key, settings, params), _piece_rows(settings.num_particles)
    whole = functools.partial(
        run_filter, *given, observations, inputs, record, start, num_rows, None
    )
    if is_tracing() or length <= 4 * size:
        return whole()[0]

    jax.eval_shape(whole)  # raises if the result is too large
    # JAX cannot interrupt a computation, so a long one is a stream of short ones.
    pieces, windows = [], None
    for first in range(0, length, size):
        if first <= size or first + size > length:  # the first and the last have other shapes
            run = stage(_piece, *given, record)
        rows = jax.tree.map(lambda x, i=first: x[i : i + size], (observations, inputs))
        count = None if num_rows is None else jnp.clip(num_rows - first, 0, size)
        piece, windows = jax.block_until_ready(run(None, *rows, start, count, windows))
        start = piece.final
        pieces.append(piece._replace(final=None))
    return _join(pieces, size)._replace(final=start)


def _piece_rows(num_particles: int) -> int:
    if tricks.on_cpu():
        return -(-_PIECE // num_particles)
    return -(-_PIECE * _SPEEDUP // max(num_particles, _FILLING))


def _piece(
    key: Key,
    settings: Filter,
    params: PyTree,
    record: Any,
    _: None,
    observations: PyTree,
    inputs: PyTree,
    *progress: PyTree,
) -> PyTree:
    """`run_filter`, with the arguments that all pieces share first, and no buffer to update."""
    return run_filter(key, settings, params, observations, inputs, record, *progress)


def _join(pieces: list[FilterResult], size: int) -> FilterResult:
    """The result of one run, from those of its pieces of `size` rows."""
    joined = {
        name: jax.tree.map(lambda *xs: jnp.concatenate(xs), *(getattr(p, name) for p in pieces))
        for name in ("log_likelihood_steps", "mean", "mean_error", "variance", "ess", "recorded")
    }
    # The first hard failure counts, or else the first soft one.
    ranks = [(not hard_failure(piece.status), not piece.status) for piece in pieces]
    first = ranks.index(min(ranks))
    status, step = pieces[first].status, pieces[first].failed_step
    return pieces[-1]._replace(
        log_likelihood=jnp.stack([piece.log_likelihood for piece in pieces]).sum(),
        status=status,
        failed_step=jnp.where(step < 0, step, first * size + step),
        **joined,
    )


def _require_start(start: Any, num_particles: int) -> None:
    if not isinstance(start, FilterState):
        raise TypeError(f"start must be an earlier result's `final`, not {type(start).__name__}.")
    if (found := start.particles.log_weights.shape) != (num_particles,):
        raise ValueError(
            f"start has weights of shape {found}, but num_particles is {num_particles}. "
            "Keep the number the same, and pass a batch of starts through map_runs."
        )


def _as_num_rows(num_rows: Any, length: int) -> Any:
    num_rows = as_array(num_rows, "num_rows")
    if num_rows.shape != () or is_float(num_rows):
        raise TypeError(f"num_rows must be one integer, and got {num_rows!r}.")
    if not isinstance(num_rows, jax.core.Tracer) and not 0 <= num_rows <= length:
        raise ValueError(f"num_rows is {num_rows}, but there are {length} observations.")
    return num_rows
