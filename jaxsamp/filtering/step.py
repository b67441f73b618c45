"""One step of the particle filter, which the smoother, the tuner and particle Gibbs share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import refuse_gradient, tangent_only, void_gradient
from jaxsamp._jax.indexing import take
from jaxsamp._jax.loops import any_in_batch
from jaxsamp._jax.random import Key, clone_keys, step_keys
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import as_count, require_like
from jaxsamp.core.hints import require_arguments
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, cast_like, is_float, is_invalid, select, strongly_typed
from jaxsamp.distributions import Custom, tree
from jaxsamp.filtering.model import StateSpaceModel, as_state
from jaxsamp.filtering.observations import Row, observation_log_prob
from jaxsamp.weights.logspace import Weights, flag_invalid, normalize
from jaxsamp.weights.resampling import Resampler, ancestors, as_resampler, resampling_noise

_MOVING_BOUNDS = (
    "Cannot differentiate the filter: the bounds of {} move with the state or the parameters, so "
    "its density jumps. Use a smooth density, or fit with iterated_filtering, which needs no "
    "gradient."
)


class Cloud(NamedTuple):
    """Weighted particles. The log weights are normalised."""

    particles: PyTree
    log_weights: jax.Array
    weights: Weights

    def failing(self, holds: jax.Array, cause: Status) -> "Cloud":
        """The particles with this status, if the cause holds."""
        status = jnp.where(holds, cause.value, self.weights.status)
        return self._replace(weights=self.weights._replace(status=status))


class Noise(NamedTuple):
    """The randomness of one step."""

    resampling: tuple[Key, jax.Array]
    moving: Key


def draw_noise(key: Key, first: Any, num_steps: int) -> tuple[Key, Noise]:
    """The initial particles' key, and every step's randomness, which is cheaper in one block."""
    initial, moving, *resampling = step_keys(key, first, num_steps, 4)
    return initial[0], Noise(resampling_noise(*resampling), moving)


def as_cloud(particles: PyTree, log_weights: jax.Array) -> Cloud:
    """Particles with their weights normalised."""
    weights = normalize(log_weights)
    normalized = jnp.where(weights.status == 0, log_weights - weights.log_total, -jnp.inf)
    return Cloud(particles, normalized, weights)


class Filter(Struct):
    """A model and the settings of its filter."""

    model: StateSpaceModel
    proposal: Callable[..., PyTree] | None
    resampler: Resampler
    ess_threshold: Any
    always: bool | None = static()
    """Whether every step resamples, or none does; None if that depends on the ESS."""
    num_particles: int = static()
    least_log_fit: float | None = static(default=None)
    """If set, the log density of an impossible observation."""

    def start(self, key: Key, params: PyTree, inputs: PyTree) -> Cloud:
        """Draw the initial particles. `inputs` is any one row."""

        def weigh(_: None, initial: PyTree, state: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
            score = jnp.zeros(()) + tree.score_term(initial, state)
            state = as_state(self.model, params, state, inputs)
            return state, score, is_invalid(state)

        size = self.num_particles
        particles, scores, invalid = tree.sample_each(
            key, lambda _: self.model.initial(params), None, size, weigh
        )
        # The weights are equal. Their scores go on into the first step's likelihood.
        status = first_failure({Status.INVALID_DRAW: invalid.any()})
        total = jnp.asarray(size, scores.dtype)
        weights = Weights(jnp.ones_like(scores), total, jnp.zeros_like(total), total, status)
        return strongly_typed(Cloud(particles, scores - math.log(size), weights))

    def step(self, params: PyTree, cloud: Cloud, row: Row, noise: Noise) -> tuple[Cloud, jax.Array]:
        """Resample, move and weigh. Returns the new particles, and each one's ancestor."""
        indices, parents, log_weights = self.resample(cloud, noise)
        return self.move(params, parents, log_weights, row, noise.moving), indices

    def is_due(self, cloud: Cloud) -> jax.Array:
        """Whether these particles are to be resampled."""
        threshold = self.ess_threshold
        return (lax.stop_gradient(cloud.weights.ess) < threshold * self.num_particles) | (
            threshold >= 1
        )

    def resample(self, cloud: Cloud, noise: Noise) -> tuple[jax.Array, PyTree, jax.Array]:
        """The ancestors' indices, the ancestors, and the normalised log weights to go on with."""
        size = self.num_particles
        same = jnp.arange(size, dtype=jnp.int32)
        if self.always is False:
            return same, cloud.particles, cloud.log_weights
        weights = lax.stop_gradient(cloud.weights)

        def choose() -> jax.Array:
            return ancestors(self.resampler, clone_keys(noise.resampling), weights, size)

        if self.always:
            due, indices = jnp.array(True), choose()
        else:
            due = self.is_due(cloud)
            indices = lax.cond(
                any_in_batch(due), lambda: jnp.where(due, choose(), same), lambda: same
            )
        # A child keeps the derivative of its ancestor's weight (Ścibior and Wood, 2021).
        reset = tangent_only(take(cloud.log_weights, indices)) - math.log(size)
        return indices, take(cloud.particles, indices), jnp.where(due, reset, cloud.log_weights)

    def move(
        self,
        params: PyTree,
        parents: PyTree,
        log_weights: jax.Array,
        row: Row,
        key: Key,
        pinned: PyTree = None,
    ) -> Cloud:
        """Move and weigh. If a state is `pinned`, the first particle moves to it."""
        size = self.num_particles

        def transition(parent: PyTree) -> PyTree:
            return self.model.transition(params, parent, row.inputs)

        def proposal(parent: PyTree) -> PyTree:
            return self.proposal(params, parent, row.inputs, row.observation)  # type: ignore[misc]

        def draw(make: Callable[[PyTree], PyTree]) -> tuple[PyTree, jax.Array]:
            def weigh(given: Any, source: PyTree, state: PyTree) -> tuple[PyTree, jax.Array]:
                parent, index = given
                require_like(state, parent, f"A draw from the {make.__name__}")
                if pinned is not None:
                    state = select(index == 0, pinned, state)
                gain = tree.score_term(source, state)
                if make is proposal:
                    gain += _correction(transition(parent), source, state)
                return cast_like(state, parent), jnp.asarray(gain, log_weights.dtype)

            given = parents, jnp.arange(size)
            return tree.sample_each(
                clone_keys(key), lambda given: make(given[0]), given, size, weigh
            )

        if self.proposal is None:
            states, gains = draw(transition)
        else:
            states, gains = lax.cond(row.is_empty, lambda: draw(transition), lambda: draw(proposal))

        def weigh(state: PyTree, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
            distribution = self.model.observation(params, state, row.inputs)
            fit, lossy = observation_log_prob(distribution, row)
            fit = _guard_jumps(fit, distribution, "an observation")
            if any(isinstance(part, Custom) for part in tree.split(distribution)[0]):
                fit = _void_at_edges(fit, state, params)
            if self.least_log_fit is not None:
                fit = jnp.maximum(fit, self.least_log_fit)
            flagged = flag_invalid(prior + fit, {Status.INVALID_DRAW: is_invalid(state)})
            return jnp.where(prior == -jnp.inf, prior, flagged).astype(prior.dtype), lossy

        priors = jnp.where(log_weights == -jnp.inf, log_weights, log_weights + gains)
        log_weights, lossy = fast_vmap(weigh, size, states, priors)
        return as_cloud(states, log_weights).failing(lossy[0], Status.PARTLY_MISSING)


def as_filter(
    model: StateSpaceModel, num_particles: Any, proposal: Any, resampler: Any, ess_threshold: Any
) -> Filter:
    """The checked settings of a filter."""
    if proposal is not None and (not callable(proposal) or hasattr(proposal, "log_prob")):
        raise TypeError("proposal must be a function (params, x, u, y) -> distribution.")
    require_arguments(proposal, "proposal", "params, x, u, y")
    always = None
    if not isinstance(ess_threshold, jax.core.Tracer):
        if not 0 <= ess_threshold <= 1:
            raise ValueError(
                f"ess_threshold is a share of the particles, from 0 to 1, and got {ess_threshold}."
            )
        ess_threshold = float(ess_threshold)
        always = {0.0: False, 1.0: True}.get(ess_threshold)
    size = as_count(num_particles, "num_particles")
    return Filter(
        model,
        as_optional_function(proposal, "proposal"),
        as_resampler(resampler),
        ess_threshold,
        always,
        size,
    )


def _correction(transition: PyTree, proposal: PyTree, state: PyTree) -> jax.Array:
    """The log weight of a state that was drawn from the proposal in place of the transition."""
    for name, distribution in (("transition", transition), ("proposal", proposal)):
        if not tree.has_density(distribution):
            raise TypeError(f"A guided filter needs the density of the {name}, which has none.")
    prior = tree.log_prob(transition, state, "A draw from the proposal")
    noisy = [part for part in tree.split(transition)[0] if tree.is_distribution(part)]
    prior = _guard_jumps(prior, noisy, "a transition that has a proposal") if noisy else prior
    prior = _void_at_edges(prior, state, None)
    prior = jnp.where(tree.ranks_differ(proposal, transition), jnp.nan, prior)
    return jnp.where(prior == -jnp.inf, prior, prior - tree.log_prob(proposal, state))


def _guard_jumps(log_prob: jax.Array, distribution: PyTree, name: str) -> jax.Array:
    """Refuse a derivative that would miss the movement of a density's declared bounds."""
    bounds = list(map(tree.bounds, tree.split(distribution)[0]))
    return refuse_gradient(log_prob, bounds, _MOVING_BOUNDS.format(name))


def _void_at_edges(log_prob: jax.Array, state: PyTree, params: PyTree) -> jax.Array:
    """Make the derivative NaN if a continuous state is ruled out, and so has crossed a bound."""
    if not any(map(is_float, jax.tree.leaves(state))):
        return log_prob
    moving = [x for x in jax.tree.leaves((state, params)) if isinstance(x, jax.core.Tracer)]
    return void_gradient(log_prob, log_prob == -jnp.inf, moving)
