"""Moves of warm-up that keep a poor start from stranding a random walk far out.

A leap uphill may overshoot, so the chain tries to take half of it back, for as long as that helps.
Later, a chain far below the best one tries to go part of the way there. Copying the best chain, or
pulling sooner, would gather chains that are bound for different modes and hide those from R-hat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.mcmc.adaptation import Plan
from jaxsamp.mcmc.batch import CHAINS
from jaxsamp.mcmc.kernel import State

# A move that gains this much log density is a leap.
_LEAP = 10
# To hold any mass, a place this far below another needs e**10 times the volume for each variable.
_FAR_BELOW, _FOR_EACH_VARIABLE = 20, 10
# Pulls begin at this step, and go this part of the way.
_FIRST_PULL, _PULL = 200, 0.25


class Leader(NamedTuple):
    """Where the chain with the highest density stands."""

    free: jax.Array
    log_density: jax.Array


def find_leader(state: State) -> Leader:
    """The leader of the chains that have not failed."""
    height = jnp.where(state.status == 0, state.log_density, -jnp.inf)
    places, heights = lax.all_gather((state.inner, height), CHAINS)
    best = jnp.argmax(heights)
    return Leader(places[best], heights[best])


def detour(state: State, leader: Leader, plan: Plan) -> tuple[jax.Array, jax.Array]:
    """Whether to propose another step than the walk's, and that step."""
    has_leapt = (state.leap != 0).any()
    is_far = state.log_density < leader.log_density - _FAR_BELOW - _FOR_EACH_VARIABLE * plan.size
    # No straight line leads down a funnel, so a pull moves the chosen coordinate or all the others.
    # Each coordinate meets the four turns in order, one in a sweep.
    turn = (plan.number // plan.size + plan.number % plan.size) % 4
    is_due = (plan.step >= _FIRST_PULL) & (plan.settling == 0) & (turn % 2 == 1)
    pull = (plan.chosen ^ (turn == 3)) * _PULL * (leader.free - state.inner)
    return has_leapt | (is_far & is_due), jnp.where(has_leapt, -state.leap / 2, pull)


def leap_after(old: State, new: State, plan: Plan) -> jax.Array:
    """What is left of the latest leap, or zeros if the move from `old` to `new` gained little."""
    is_leap = plan.singly & (new.log_density > old.log_density + _LEAP)
    return jnp.where(is_leap, old.leap + (new.inner - old.inner), 0)
