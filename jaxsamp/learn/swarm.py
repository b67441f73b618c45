"""One pass of iterated filtering: the filter, on a model whose parameters take a random walk.

E. L. Ionides, D. Nguyen, Y. Atchadé, S. Stoev and A. A. King, Inference for dynamic and latent
variable models via iterated, perturbed Bayes maps (2015). Over a panel, the shared parameters pass
from each series to the next (Bretó, Ionides and King, 2020), and the specific ones are resampled
only by their own series (Wheeler, Abkemeier and Ionides, 2025), so that the cost is linear.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive, fork
from jaxsamp.core.status import first_failed
from jaxsamp.core.trees import PyTree, first_row, flatten
from jaxsamp.distributions import Normal, tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.kalman import Kalman
from jaxsamp.filtering.marginal import Marginalized
from jaxsamp.filtering.model import as_state
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.learn.surface import Surface
from jaxsamp.smc import engine
from jaxsamp.weights.logspace import normalize, weighted_mean
from jaxsamp.weights.resampling import ancestors, resampling_noise

_IMPOSSIBLE = -1e9


class Swarm(NamedTuple):
    """Each particle's parameters, as multiples of some axes from an origin."""

    origin: jax.Array
    axes: jax.Array
    """A frame, or just its diagonal."""
    offsets: jax.Array
    """As (series, particle, axis). The last series holds the shared ones."""
    mean: jax.Array
    """The point at its centre."""


def gathered(origin: jax.Array, axes: jax.Array, size: int) -> Swarm:
    """A swarm whose particles are all at one point."""
    return Swarm(
        origin, axes, jnp.zeros((len(origin), size, origin.shape[1]), origin.dtype), origin
    )


def sweep(
    key: Key, surface: Surface, swarm: Swarm, sds: jax.Array
) -> tuple[Swarm, jax.Array, jax.Array]:
    """The swarm after a pass in steps of `sds`, the perturbed log-likelihood, and a status."""

    def visit(last: jax.Array, index: jax.Array) -> tuple[jax.Array, PyTree]:
        own = jax.tree.map(lambda x: x[index], swarm)
        own = own._replace(offsets=jnp.where(surface.is_shared, last, own.offsets))
        found = _filter(derive(key, index), surface, index, own, sds[index])
        return found[0], found

    offsets, means, values, statuses = lax.scan(visit, swarm.offsets[-1], surface.indices)[1]
    mean = jax.vmap(_place)(
        swarm.origin, swarm.axes, jnp.where(surface.is_shared, means[-1], means)
    )
    return swarm._replace(offsets=offsets, mean=mean), values.sum(), first_failed(statuses)[0]


def _place(origin: jax.Array, axes: jax.Array, offset: jax.Array) -> jax.Array:
    return origin + (axes * offset if axes.ndim == 1 else (axes * offset).sum(1))


class _Forgiving(Filtering):
    """From a poor start an observation may be impossible for every particle. The swarm goes on."""

    def weigh(self, row: Row, states: PyTree, log_ratios: jax.Array) -> jax.Array:
        log_potentials = jnp.maximum(super().weigh(row, states, log_ratios), _IMPOSSIBLE)
        return jnp.where(log_ratios == -jnp.inf, log_ratios, log_potentials)


def _filter(key: Key, surface: Surface, index: jax.Array, swarm: Swarm, sds: jax.Array) -> PyTree:
    """One series' offsets after its filter, their mean, the log-likelihood and the status."""
    space, settings = surface.space_of(index), surface.settings
    model, proposal, size = settings.model, settings.proposal, settings.num_particles
    observations, inputs, num_rows = surface.panel.series(index)
    length = surface.panel.shape[1]

    def at(offset: PyTree) -> PyTree:
        return space.constrain(_place(swarm.origin, swarm.axes, flatten(offset)))

    def walk(offset: PyTree) -> PyTree:
        return jax.tree.map(Normal, offset, space.as_tree(sds))

    def perturbed(move: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda _, x, *given: (walk(x[0]), move(at(x[0]), x[1], *given))

    def first_state(offset: PyTree, _: PyTree, state: PyTree) -> PyTree:
        return as_state(model, at(offset), state, first_row(inputs))

    walk_key, filter_key, *swarm_keys = fork(key, 4)
    initial_key, noise = engine.draw_noise(filter_key, 0, length)
    offsets = jax.vmap(space.as_tree)(swarm.offsets)
    offsets = tree.sample_each(walk_key, walk, offsets, size, lambda _, __, offset: offset)
    states = tree.sample_each(
        initial_key, lambda x: model.initial(at(x)), offsets, size, first_state
    )
    augmented = (model.within(1) if isinstance(model, Marginalized) else model)._replace(
        initial=lambda _: (first_row(offsets), model.initial(at(first_row(offsets)))),
        transition=perturbed(model.transition),
        observation=lambda _, x, u: model.observation(at(x[0]), x[1], u),
    )
    kind: Any = Kalman if isinstance(model, Marginalized) else _Forgiving
    filtering = kind(augmented, None, proposal and perturbed(proposal), size)
    cloud = engine.Cloud(filtering.resumed((offsets, states)), normalize(jnp.zeros(size)))
    active = None if num_rows is None else jnp.arange(length) < num_rows
    rows = prepare(observations, inputs)
    result = engine.run(filtering, settings.resampling, cloud, rows, noise, {}, active)
    particles, weights = result.last
    ends = jax.vmap(flatten)(filtering.states(particles)[0])
    value = result.log_gains.sum(where=active)
    value = jnp.where((result.status == 0) & (value > _IMPOSSIBLE / 2), value, -jnp.inf)
    kept = ancestors("systematic", resampling_noise(*swarm_keys), weights, size)
    return take(ends, kept), weighted_mean(weights, ends), value, result.status
