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
from jaxsamp._jax.indexing import put, take
from jaxsamp._jax.memory import require_room, size_of
from jaxsamp._jax.random import Key, as_key, clone_keys, fork, integers, step_keys, uniform
from jaxsamp.core.arrays import as_count, promote
from jaxsamp.core.status import Result, Status, first_failure
from jaxsamp.core.trees import PyTree, first_row, only_where, select
from jaxsamp.filtering.history import Path, run_history, transition_log_prob
from jaxsamp.filtering.kalman_smoother import smooth_exactly
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.observations import prepare
from jaxsamp.filtering.run import diagnose
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.smc.engine import Run
from jaxsamp.weights.resampling import Resampler, ancestors, resampling_noise

_NO_GRADIENT = "Cannot differentiate smoothed paths. Differentiate model.log_joint at them instead."


class SmoothResult(Result):
    """Paths drawn given all the observations. They are NaN after a hard failure."""

    initial: PyTree
    """x_0, with axes (path, ...)."""
    states: PyTree
    """x_1 to x_T, with axes (path, row, ...)."""
    mean: PyTree
    """The mean of the paths at each row, or the exact one."""
    variance: PyTree
    num_distinct: jax.Array
    """How many different particles the paths pass through at each row. A few are too few."""
    status: jax.Array
    failed_step: jax.Array

    _shown = ("states", "mean", "num_distinct")


def smooth(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    num_paths: int,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    num_moves: int = 2,
) -> SmoothResult:
    """Draw paths of the state given the whole series, by FFBS. The transition needs a density.

    With no `proposal`, it looks ahead as `log_likelihood` does, and is the Kalman smoother for a
    linear-Gaussian model. Memory grows as the rows times the particles plus the paths. `num_moves`
    is the number of other ancestors that a path tries at each row; the other options are
    `particle_filter`'s.
    """
    key = as_key(key)
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold).looking_ahead()
    sizes = {
        "num_paths": as_count(num_paths, "num_paths"),
        "num_moves": as_count(num_moves, "num_moves"),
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
) -> SmoothResult:
    def run() -> SmoothResult:
        forward_key, backward_key = fork(key, 2)
        rows = prepare(observations, inputs)
        model: Any = settings.exact(params, rows)
        if model is not None:
            history, paths, mean, variance = smooth_exactly(key, model, rows, num_paths)
            distinct, status = (
                jnp.full(len(history.log_gains), num_paths, jnp.int32),
                history.status,
            )
        else:
            whole = settings.sampling_all(params, rows)
            model = whole.at(params)
            history = run_history(forward_key, whole, params, rows, monitored=True)
            require_room(size_of(history))
            paths, distinct, broken = draw_paths(
                backward_key, history, settings.model, params, inputs, num_paths, num_moves
            )
            status = first_failure({Status.INVALID_DENSITY: broken}, history.status)
            values = promote(paths[1])
            mean, variance = (
                jax.tree.map(lambda x, f=f: f(x, 1), values) for f in (jnp.mean, jnp.var)
            )
        states = jax.tree.map(lambda x: x.swapaxes(0, 1), paths[1])
        initial, states, mean, variance = only_where(
            status == 0, (paths[0], states, mean, variance)
        )
        doubt = diagnose(model, rows, history, jnp.ones(len(distinct), bool))
        outcome = select(status == 0, doubt, (status, history.failed_step))
        return SmoothResult(initial, states, mean, variance, distinct, *outcome)

    return without_gradient(run, _NO_GRADIENT)


def draw_paths(
    key: Key,
    history: Run,
    model: StateSpaceModel,
    params: PyTree,
    inputs: PyTree,
    num_paths: int,
    num_moves: int,
) -> tuple[Path, jax.Array, jax.Array]:
    """Paths with axes (row, path, ...), their distinct particles, and whether a density was NaN.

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

        distinct = put(jnp.zeros(len(parents), jnp.int32), indices, jnp.int32(1)).sum()
        indices = take(parents, indices)
        current: Any = log_prob(indices) if moves else None
        for pool_noise, shift, test_key in clone_keys(moves):
            pool = ancestors("systematic", pool_noise, weights, num_paths)
            other = take(pool, jnp.where(deal < shift, deal + num_paths, deal) - shift)
            value = log_prob(other)
            broken |= (jnp.isnan(value) | jnp.isnan(current)).any()
            accept = jnp.log(uniform(test_key, (num_paths,), value.dtype)) < value - current
            indices, current = select(accept, (other, value), (indices, current))
        return (indices, take(particles, indices), broken), (states, distinct)

    moves = [jax.vmap(noise)(*keys[3 + i :: num_moves]) for i in range(num_moves)]
    given = history.rows["history"], inputs, moves
    start = indices, take(history.last.particles, indices), jnp.zeros((), bool)
    (_, initial, broken), (states, distinct) = lax.scan(step, start, given, reverse=True)
    return (initial, states), distinct, broken
