"""A filter that keeps every particle, for drawing whole paths afterwards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.status import Status, first_failed
from jaxsamp.core.trees import PyTree, cast_like, first_row
from jaxsamp.distributions import tree
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.step import Cloud, Filter, Noise, draw_noise
from jaxsamp.weights.logspace import Weights, normalize
from jaxsamp.weights.resampling import ancestors

Path = tuple[PyTree, PyTree]


class History(NamedTuple):
    """For each row, the particles before it and the ancestors of those after it."""

    particles: PyTree
    weights: Weights
    ancestors: jax.Array
    last: Cloud
    status: jax.Array
    failed_step: jax.Array


def run_history(
    key: Key, settings: Filter, params: PyTree, rows: Row, reference: Path | None = None
) -> History:
    """Filter all the rows. Given a `reference`, the first particle follows that path."""
    initial_key, noise = draw_noise(key, 0, leading_size(rows, "observations"))
    cloud = settings.start(initial_key, params, first_row(rows.inputs))
    first_status = cloud.weights.status
    if reference is not None:
        initial = cast_like(reference[0], cloud.particles)
        particles = jax.tree.map(lambda xs, x: xs.at[0].set(x), cloud.particles, initial)
        cloud = cloud._replace(particles=particles)

    def step(cloud: Cloud, given: Any) -> tuple[Cloud, Any]:
        row, noise, pinned = given
        if pinned is None:
            new, indices = settings.step(params, cloud, row, noise)
        else:
            new, indices = _pinned_step(settings, params, cloud, row, noise, pinned)
        return new, (cloud.particles, cloud.weights, indices, new.weights.status)

    last, (particles, weights, parents, codes) = lax.scan(
        step, cloud, (rows, noise, reference and reference[1])
    )
    return History(particles, weights, parents, last, *first_failed(codes, first_status))


def _pinned_step(
    settings: Filter, params: PyTree, cloud: Cloud, row: Row, noise: Noise, pinned: PyTree
) -> tuple[Cloud, jax.Array]:
    """A step of the conditional filter, with ancestor sampling (Lindsten and others, 2014)."""
    indices, _, log_weights = settings.resample(cloud, noise)
    reach = transition_log_prob(settings.model, params, row.inputs)
    arrivals = jax.vmap(reach, (0, None))(cloud.particles, pinned)
    backward = normalize(
        jnp.where(cloud.log_weights == -jnp.inf, -jnp.inf, cloud.log_weights + arrivals)
    )
    # This uses the offset in the noise, which multinomial resampling leaves alone.
    chosen = ancestors("systematic", noise.resampling, backward, 1)[0]
    indices = indices.at[0].set(jnp.where(settings.is_due(cloud), chosen, 0))
    # A reference that is impossible, as a first guess may be, drops out.
    log_weights = log_weights.at[0].add(jnp.where(arrivals[indices[0]] > -jnp.inf, 0, -jnp.inf))
    parents = take(cloud.particles, indices)
    broken = backward.status == Status.INVALID_DENSITY.value
    cloud = settings.move(params, parents, log_weights, row, noise.moving, pinned)
    return cloud.failing(broken, Status.INVALID_DENSITY), indices


def transition_log_prob(model: StateSpaceModel, params: PyTree, inputs: PyTree) -> Any:
    """`(parent, state) -> log density` of one step's transition."""

    def log_prob(parent: PyTree, state: PyTree) -> jax.Array:
        transition = model.transition(params, parent, inputs)
        if not tree.has_density(transition):
            raise TypeError(
                "Smoothing needs the transition's density, and this one can only be simulated. "
                "Give its Custom a log_prob."
            )
        return tree.log_prob(transition, state, "A state")

    return log_prob
