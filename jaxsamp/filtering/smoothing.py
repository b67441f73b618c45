"""Forward filtering, backward sampling (FFBS), at a cost linear in particles plus paths.

Each path steps back to its recorded ancestor, and then tries others by Metropolis moves.
H.-D. Dau and N. Chopin, On backward smoothing algorithms (2023).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.indexing import take
from jaxsamp._jax.memory import require_room, size_of
from jaxsamp._jax.random import Key, as_key, clone_keys, fork, integers, step_keys, uniform
from jaxsamp.core.arrays import as_count, promote
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.status import Status, first_failed, first_failure
from jaxsamp.core.trees import PyTree, first_row, only_where, select
from jaxsamp.distributions import tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.fixed_lag import Bands, count_particles, smooth_with_lag
from jaxsamp.filtering.history import Path, run_history, transition_log_prob
from jaxsamp.filtering.kalman_smoother import smooth_exactly
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.filtering.run import diagnose
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.smc.engine import Run
from jaxsamp.weights.resampling import Resampler, ancestors, resampling_noise

_NO_GRADIENT = "Cannot differentiate smoothed paths. Differentiate model.log_joint at them instead."
_TOO_FEW = (
    "the smoother rests on a handful of particles there, so its band may be too narrow and off "
    "centre. Use more particles. For a simulator, or a state with little noise, give a lag, or a "
    "shorter one"
)
# The moments and the status rest on at least this many paths, however few are returned.
_LEAST_PATHS = 256


class SmoothResult(SeriesResult):
    """The state given the later observations too. It is NaN after a hard failure."""

    initial: PyTree
    """x_0, with axes (path, ...), or None with a `lag`."""
    states: PyTree
    """x_1 to x_T, with axes (path, row, ...), or None with a `lag`."""
    mean: PyTree
    variance: PyTree
    num_distinct: jax.Array
    """How many different particles `mean` and `variance` rest on at each row."""
    status: jax.Array
    failed_step: jax.Array
    """The first row at which the run failed, lost track or rests on too few particles, or -1."""

    _shown = ("mean", "variance", "num_distinct")

    def _explain(self, status: Status, run: tuple[int, ...]) -> str:
        return _TOO_FEW if status == Status.DEGENERATE else super()._explain(status, run)


def smooth(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    num_paths: int = 1000,
    lag: int | None = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    num_moves: int = 2,
) -> SmoothResult:
    """Draw paths of the state given the whole series, by FFBS (Dau and Chopin, 2023).

    With no `proposal`, it looks ahead as `log_likelihood` does, and is the Kalman smoother for a
    linear-Gaussian model. A simulator's paths are the particles' lines of descent. Memory grows as
    the rows times the particles plus the paths. The status is `DEGENERATE` if some row rests on so
    few particles that its band may be too narrow. Options not below are `particle_filter`'s.

    Args:
        num_paths: how many paths to return.
        lag: draw no paths, and give the moments of each row given only this many later rows
            (Kitagawa, 1996). Memory then grows as the lag times the particles.
        num_moves: how many other ancestors a path tries at each row.
    """
    key = as_key(key)
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    sizes: dict[str, Any] = {
        "num_paths": as_count(num_paths, "num_paths"),
        "num_moves": as_count(num_moves, "num_moves"),
        "lag": None if lag is None else as_count(lag, "lag", 0),
    }
    return _smooth(key, settings, params, observations, inputs, **sizes)


@compiled
def _smooth(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    *,
    num_paths: int,
    num_moves: int,
    lag: int | None,
) -> SmoothResult:
    def run() -> SmoothResult:
        rows, paths = prepare(observations, inputs), None
        whole = settings.sampling_all(params, rows)
        model = whole.at(params)
        if lag is not None:
            history, bands = smooth_with_lag(key, whole, params, rows, lag)
        elif exact := settings.looking_ahead().exact(params, rows):
            model = exact
            history, paths, mean, variance = smooth_exactly(key, exact, rows, num_paths)
            distinct = jnp.full(len(history.log_gains), num_paths, jnp.int32)
            bands = Bands(mean, variance, distinct, jnp.zeros(len(distinct), bool))
        else:
            history, paths, bands = _sample_backward(
                key, whole.looking_ahead(), params, rows, num_paths, num_moves
            )
        initial = states = None
        if paths is not None:
            initial, states = paths[0], jax.tree.map(lambda x: x.swapaxes(0, 1), paths[1])
        found = only_where(history.status == 0, (initial, states, bands.mean, bands.variance))
        doubt = diagnose(model, rows, history, jnp.ones(len(bands.is_thin), bool))
        narrow = first_failed(jnp.where(bands.is_thin, Status.DEGENERATE.value, 0))
        doubt = select(doubt[0] == 0, narrow, doubt)
        outcome = select(history.status == 0, doubt, (history.status, history.failed_step))
        return SmoothResult(*found, bands.num_distinct, *outcome)  # type: ignore[call-arg]

    return without_gradient(run, _NO_GRADIENT)


def _sample_backward(
    key: Key, settings: Filter, params: PyTree, rows: Row, num_paths: int, num_moves: int
) -> tuple[Run, Path, Bands]:
    """The filter's monitored run, paths with axes (row, path, ...), and their bands."""
    forward_key, backward_key = fork(key, 2)
    history = run_history(forward_key, settings, params, rows, monitored=True)
    require_room(size_of(history))
    if _is_simulator(settings.at(params), first_row(rows)):
        num_moves = 0
    num_drawn = max(num_paths, _LEAST_PATHS)
    (initial, states), counts, broken = _draw_paths(
        backward_key, history, settings.model, params, rows.inputs, num_drawn, num_moves
    )
    moments = (jax.tree.map(lambda x, f=f: f(x, 1), promote(states)) for f in (jnp.mean, jnp.var))
    paths = (
        jax.tree.map(lambda x: x[:num_paths], initial),
        jax.tree.map(lambda x: x[:, :num_paths], states),
    )
    status = first_failure({Status.INVALID_DENSITY: broken}, history.status)
    return history._replace(status=status), paths, Bands(*moments, *counts)


def _is_simulator(model: Filtering, row: Row) -> bool:
    """Whether some part of the transition has no density. `row` is any one."""
    scored: list[bool] = []
    state = model.specimen(row.inputs)
    jax.eval_shape(lambda: scored.append(tree.has_density(model.transition(row, state))))
    return not scored[0]


def draw_lineage(
    key: Key,
    settings: Filter,
    params: PyTree,
    observations: PyTree,
    inputs: PyTree,
    reference: Path | None = None,
) -> tuple[Run, Path]:
    """A filter's run, and one particle's line of descent. Given a `reference`, conditional SMC."""
    forward_key, backward_key = fork(key, 2)
    history = run_history(forward_key, settings, params, prepare(observations, inputs), reference)
    initial, states = _draw_paths(backward_key, history, settings.model, params, inputs, 1, 0)[0]
    return history, (first_row(initial), jax.tree.map(lambda x: x[:, 0], states))


def _draw_paths(
    key: Key,
    history: Run,
    model: StateSpaceModel,
    params: PyTree,
    inputs: PyTree,
    num_paths: int,
    num_moves: int,
) -> tuple[Path, tuple[jax.Array, ...], jax.Array]:
    """Paths with axes (row, path, ...), their `count_particles`, and whether a density was NaN.

    With no moves, the paths are lineages.
    """
    keys = step_keys(key, 0, len(history.log_gains), 3 + 4 * num_moves)
    order_key, *last_keys = first_row(keys[:3])
    indices = ancestors("systematic", resampling_noise(*last_keys), history.last.weights, num_paths)
    indices = jax.random.permutation(order_key, indices)
    # Systematic draws, dealt out from a random place in long strides, give every path a proposal
    # with the right distribution, in linear time.
    stride = next(
        s for s in range(int(0.618 * num_paths), num_paths + 1) if math.gcd(s, num_paths) == 1
    )
    deal = jnp.asarray(np.arange(num_paths) * stride % num_paths, jnp.int32)

    def noise(shift_key: Key, test_key: Key, *pool_keys: Key) -> Any:
        return resampling_noise(*pool_keys), integers(shift_key, (), num_paths), test_key

    def step(later: Any, given: Any) -> tuple[Any, PyTree]:
        indices, states, broken = later
        ((particles, weights), parents, credits), row_inputs, moves = given

        def log_prob(indices: jax.Array) -> jax.Array:
            reach = jax.vmap(transition_log_prob(model, params, row_inputs))
            value = reach(take(particles, indices), states)
            return value if credits is None else value - take(credits, indices)

        counts = count_particles(indices, jnp.full(num_paths, 1 / num_paths), len(parents))
        indices = take(parents, indices)
        current: Any = log_prob(indices) if moves else None
        for pool_noise, shift, test_key in clone_keys(moves):
            pool = ancestors("systematic", pool_noise, weights, num_paths)
            other = take(pool, jnp.where(deal < shift, deal + num_paths, deal) - shift)
            value = log_prob(other)
            broken |= (jnp.isnan(value) | jnp.isnan(current)).any()
            accept = jnp.log(uniform(test_key, (num_paths,), value.dtype)) < value - current
            indices, current = select(accept, (other, value), (indices, current))
        return (indices, take(particles, indices), broken), (states, counts)

    moves = [jax.vmap(noise)(*keys[3 + i :: num_moves]) for i in range(num_moves)]
    given = history.rows["history"], inputs, moves
    start = indices, take(history.last.particles, indices), jnp.zeros((), bool)
    (_, initial, broken), (states, counts) = lax.scan(step, start, given, reverse=True)
    return (initial, states), counts, broken
