"""State-space models: defining, simulating and scoring them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.random import Key, as_key, step_keys
from jaxsamp._jax.taint import checked
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays, as_count, as_rows, leading_size, require_like
from jaxsamp.core.hints import require_arguments
from jaxsamp.core.resolution import require_resolved_series
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.core.tables import has_missing_flags, require_one_timeline
from jaxsamp.core.trees import PyTree, cast_like, first_row, is_invalid
from jaxsamp.distributions import tree
from jaxsamp.filtering.observations import Row, observation_log_prob, prepare

_FIX_ROWS = "Add a missing axis with x[None]. The order is (key, model, params, observations)."


class StateSpaceModel(Struct):
    """A hidden Markov process and how it is seen, written for one particle.

    x_0 ~ `initial(p)`; then for t = 1..T, x_t ~ `transition(p, x_{t-1}, u_t)` and
    y_t ~ `observation(p, x_t, u_t)`. Each function returns a distribution, or a pytree of
    distributions and plain arrays. `u` is None if there are no inputs.
    """

    initial: Callable[[PyTree], PyTree]
    transition: Callable[[PyTree, PyTree, PyTree], PyTree]
    observation: Callable[[PyTree, PyTree, PyTree], PyTree]

    def __post_init__(self) -> None:
        for name in ("initial", "transition", "observation"):
            fn = getattr(self, name)
            require_arguments(fn, name, "params" if name == "initial" else "params, x, u")
            self._set(**{name: as_function(fn, name)})

    def log_joint(
        self,
        params: PyTree,
        path: tuple[PyTree, PyTree],
        observations: PyTree,
        inputs: PyTree = None,
    ) -> jax.Array:
        """The log density of a path, `(initial, states)`, and of the observations given it.

        It is NaN if a row is partly missing and its density cannot drop a component.
        """
        params, observations, inputs = as_problem(self, params, observations, inputs)
        if not (isinstance(path, tuple | list) and len(path) == 2):
            raise TypeError("A path is the pair (initial, states).")
        initial, states = as_arrays(path[0], "initial"), as_rows(path[1], "states")
        leading_size((states, observations), "The states and the observations")
        return _log_joint(self, params, (initial, states), observations, inputs)


class Simulation(SeriesResult):
    """One draw from a model."""

    initial: PyTree
    """x_0."""
    states: PyTree
    """x_1 to x_T, along the leading axis."""
    observations: PyTree
    """y_1 to y_T, along the leading axis."""
    status: jax.Array

    _shown = _tabled = ("states", "observations")


def simulate(
    key: Key, model: StateSpaceModel, params: PyTree, num_steps: int, *, inputs: PyTree = None
) -> Simulation:
    """Draw a path of `num_steps` transitions, and an observation after each."""
    key, num_steps = as_key(key), as_count(num_steps, "num_steps")
    params, _, inputs = as_problem(model, params, range(num_steps), inputs)
    return _simulate(key, model, params, inputs, num_steps=num_steps)


def require_model(model: Any) -> None:
    """Raise unless this is a state-space model."""
    if not isinstance(model, StateSpaceModel):
        raise TypeError(f"model must be a StateSpaceModel, and got {type(model).__name__}.")


def as_problem(
    model: Any, params: PyTree, observations: PyTree, inputs: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """The parameters, observations and inputs as arrays, checked against each other."""
    require_model(model)
    observations, inputs = as_series(observations, inputs)
    return as_arrays(params, "params"), observations, inputs


def as_series(observations: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """The observations and inputs of one series as arrays, checked against each other."""
    if isinstance(observations, Struct) and hasattr(observations, "specific"):
        raise TypeError("This takes one series, and not a Panel. Call it for each series.")
    if callable(observations):
        raise TypeError("observations is a function. Are two of the arguments swapped?")
    require_one_timeline(observations=observations, inputs=inputs)
    observations = as_rows(observations, "observations", _FIX_ROWS, require_resolved_series)
    length = as_count(leading_size(observations, "observations"), "The number of observations")
    if inputs is not None:
        if any(map(has_missing_flags, jax.tree.leaves(inputs))):
            raise ValueError(
                "A boolean column of inputs has NA, which would count as True: fill it."
            )
        inputs = as_rows(inputs, "inputs", check=require_resolved_series)
        if (given := leading_size(inputs, "inputs")) != length:
            raise ValueError(f"inputs has {given} rows, and needs one for each of {length} steps.")
    return observations, inputs


def as_state(model: StateSpaceModel, params: PyTree, state: PyTree, inputs: PyTree) -> PyTree:
    """A state in the types of the draws that will update it. `inputs` is any one row."""

    def move(state: PyTree) -> PyTree:
        return tree.sample(jax.random.key(0), model.transition(params, state, inputs))

    for _ in range(len(jax.tree.leaves(state)) + 1):  # one part's type may change another's
        moved = jax.eval_shape(lambda state: move(state), state)
        require_like(moved, state, "A draw from the transition")
        pairs = zip(jax.tree.leaves(moved), jax.tree.leaves(state), strict=True)
        settled = all(a.dtype == b.dtype for a, b in pairs)
        state = cast_like(state, moved)
        if settled:
            break
    return state


@compiled
def _simulate(
    key: Key, model: StateSpaceModel, params: PyTree, inputs: PyTree, *, num_steps: int
) -> Simulation:
    def step(state: PyTree, row: tuple[Key, Key, PyTree]) -> tuple[PyTree, PyTree]:
        move_key, observe_key, given = row
        moved = checked(
            lambda: tree.sample_unweighted(move_key, model.transition(params, state, given))
        )
        state = cast_like(moved, state)
        seen = tree.sample_unweighted(observe_key, model.observation(params, state, given))
        return state, (state, seen)

    # A filter takes the first four. Given the same key, one of its particles would be the truth.
    initial_keys, *keys = step_keys(key, 0, num_steps, 7)[4:]
    initial = tree.sample_unweighted(initial_keys[0], model.initial(params))
    initial = as_state(model, params, initial, first_row(inputs))
    states, observations = lax.scan(step, initial, (*keys, inputs))[1]
    status = first_failure({Status.INVALID_DRAW: is_invalid((initial, states, observations))})
    return Simulation(initial, states, observations, status)


@compiled
def _log_joint(
    model: StateSpaceModel, params: PyTree, path: PyTree, observations: PyTree, inputs: PyTree
) -> jax.Array:
    def score(before: PyTree, state: PyTree, row: Row) -> jax.Array:
        move = tree.log_prob(model.transition(params, before, row.inputs), state, "A state")
        seen, lossy = observation_log_prob(model.observation(params, state, row.inputs), row)
        return jnp.where(lossy, jnp.nan, jnp.where(move == -jnp.inf, move, move + seen))

    initial, states = path
    require_like(first_row(states), initial, "A row of the states")
    earlier = jax.tree.map(lambda first, x: jnp.concatenate([first[None], x[:-1]]), initial, states)
    steps = jax.vmap(score)(earlier, states, prepare(observations, inputs))
    return tree.log_prob(model.initial(params), initial, "The initial state") + steps.sum()
