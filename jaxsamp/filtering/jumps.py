"""Models whose densities jump as the state moves, which no derivative through a draw can see."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import refuse_gradient, voided, with_derivative
from jaxsamp._jax.jumps import thresholds
from jaxsamp._jax.programs import Program
from jaxsamp.core.trees import PyTree, cast_like, is_float
from jaxsamp.distributions import tree
from jaxsamp.distributions.base import Builtin
from jaxsamp.distributions.gaussian import as_normal, noise_scales
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.observations import Row, observation_log_prob

_MOVING = (
    "Cannot differentiate the filter: a density jumps at a threshold or at its bounds, and that "
    "place moves with what is differentiated, directly or through a part of the state that has no "
    "noise or no density. Smooth the jump, fix that parameter, or fit with iterated_filtering, "
    "which needs no gradient. If the model is continuous there, write the kink with jnp.maximum "
    "or abs, or compare values under jax.lax.stop_gradient."
)


def guard_jumps(model: Filtering, row: Row) -> Filtering:
    """The model, with a `jump_guard` if it can jump. `row` is any one."""
    key = jax.random.key(0)

    def edges() -> list[jax.Array]:
        state, is_scored = model.specimen(row.inputs), model.proposal is not None
        return thresholds(functools.partial(_step, model, row, is_scored), (state, state, key))

    if not jax.eval_shape(edges):
        return model

    def moving_edges(nudge: jax.Array) -> list[jax.Array]:
        """The edges at a late step, where a derivative has reached all that it can."""
        like = model.specimen(row.inputs)
        states = [cast_like(_held(model.model.initial(model.params), nudge), like)]
        parts = tree.split(model.transition(row, like))[0]
        for _ in range(2 + sum(not _is_scored(part) for part in parts)):
            states.append(cast_like(_held(model.transition(row, states[-1]), nudge), like))
        step, given = functools.partial(_step, model, row, True), (*states[-2:], key)
        return list(filter(is_float, thresholds(step, given) + jax.tree.leaves(step(given))))

    program = Program(moving_edges, 0.0)

    def derivative(restrict: Any, primals: list[Any], tangents: list[Any]) -> Any:
        # Whether a normal component has noise is known only now, so this cannot raise.
        still = lax.stop_gradient(restrict(lambda captured: captured)(primals))
        slopes = jax.jvp(functools.partial(program, still), (0.0,), (1.0,))[1]
        moves = jnp.array([(jnp.abs(slope) > 0).any() for slope in slopes]).any()
        zero = jnp.zeros(())
        return zero, voided(zero, zero, moves, tangents)

    guard = with_derivative(lambda _: jnp.zeros(()), derivative, program.captured)
    guard = refuse_gradient(guard, program(program.captured, 0.0), _MOVING)
    return dataclasses.replace(model, jump_guard=guard)


def _step(model: Filtering, row: Row, is_scored: bool, given: Any) -> PyTree:
    """Run the user's code that a derivative of one step would meet, and give the bounds met."""
    (parent, state, key), scored = given, []
    for part, x in tree.pair(model.transition(row, parent), state, "A draw from the transition"):
        if _is_scored(part) and (is_scored or not tree.is_pathwise(part)):
            scored.append(part)
            tree.terms(part, x)
        elif not isinstance(part, Builtin) and tree.is_pathwise(part):
            tree.sample(key, part)
    observation = model.model.observation(model.params, state, row.inputs)
    observation_log_prob(observation, row)
    return list(map(tree.bounds, scored + tree.split(observation)[0]))


def _is_scored(part: Any) -> bool:
    return tree.is_distribution(part) and tree.has_density(part)


def _held(distribution: PyTree, nudge: jax.Array) -> PyTree:
    """A draw with the derivative that score terms leave it. What has no noise moves by `nudge`."""

    def hold(part: Any, x: PyTree) -> PyTree:
        if (normal := as_normal(part)) is None:
            return lax.stop_gradient(x) if _is_scored(part) else x
        sizes = jnp.sqrt(2 + jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)  # none cancel
        return lax.stop_gradient(x) + jnp.where(
            noise_scales(lax.stop_gradient(normal)) == 0, nudge * sizes, 0
        )

    pairs = tree.pair(distribution, tree.sample(jax.random.key(0), distribution), "A draw")
    return tree.split(distribution)[1].unflatten(hold(*pair) for pair in pairs)
