"""A Kalman filter in each particle, on factors of covariances, which rounding cannot spoil."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import tangent_only
from jaxsamp._jax.random import Key, derive, normal
from jaxsamp.core.matrices import apply, diagonal, product, whiten
from jaxsamp.core.status import Status
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, first_row, is_invalid, is_narrow, select
from jaxsamp.distributions import Normal, tree
from jaxsamp.distributions.factors import triangular
from jaxsamp.distributions.gaussian import Coordinates
from jaxsamp.distributions.multivariate import log_density
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.marginal import Marginalized, NotLinearGaussian, Ties, find_ties, marginalize
from jaxsamp.filtering.observations import Row
from jaxsamp.smc.engine import Cloud
from jaxsamp.weights.logspace import flag_invalid, is_mark

Moments = tuple[jax.Array, jax.Array]
"""A mean, and a matrix whose product with its transpose is the covariance."""


class Belief(Struct):
    """A particle whose linear parts are a normal distribution."""

    state: PyTree
    """It holds their mean."""
    factor: jax.Array
    draw: PyTree
    """It holds a draw of them."""
    chosen: tuple[int, ...] = static()
    is_shared: bool = static(default=False)
    """Whether every particle has the same distribution, as when nothing has been sampled."""

    def from_noise(self, noise: jax.Array) -> PyTree:
        """The draw of each particle's state that a row of white noise stands for."""
        linear = Coordinates(first_row(self.state), self.chosen)
        vectors = jax.vmap(linear.ravel)(self.state) + apply(self.factor, noise)
        return jax.vmap(linear.put)(vectors, self.state)


class _Joint(NamedTuple):
    """The lower triangular factor of an outcome and then a state, in blocks."""

    outcome: jax.Array
    shared: jax.Array
    """What the outcome's white noise adds to the state."""
    left: jax.Array
    """The state's factor, given the outcome."""


def _linearized(
    moments: Callable[[jax.Array], Moments], mean: jax.Array, root: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An affine outcome's mean, what the state's noise adds to it, and its own factor."""
    jacobian, (outcome, factor) = jax.jacfwd(lambda x: ((m := moments(x))[0], m), has_aux=True)(
        mean
    )
    return outcome, product(jacobian, root), factor


def _blocks(root: jax.Array, size: int) -> _Joint:
    factor = triangular(root)
    return _Joint(factor[:size, :size], factor[size:, :size], factor[size:, size:])


@dataclasses.dataclass(frozen=True)
class Kalman(Filtering):
    """The particles are `Belief`s."""

    model: Marginalized

    def states(self, particles: Belief) -> PyTree:
        return particles.state

    def draws(self, particles: Belief) -> PyTree:
        return particles.draw

    def spreads(self, particles: Belief) -> PyTree:
        linear = self.model.linear(first_row(particles.state))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, particles.factor.dtype), particles.state)
        return jax.vmap(linear.put)(jnp.square(particles.factor).sum(-1), zeros)

    def is_exact(self, particles: Belief) -> bool:
        return particles.is_shared

    def kept(self, particles: Belief) -> Belief:
        return particles._replace(draw=None)

    def resumed(self, states: PyTree, kept: Belief | None = None) -> Belief:
        linear = self.model.linear(first_row(states))
        if kept is not None and kept.chosen == tuple(linear.chosen):
            return kept._replace(draw=states)
        vectors = jax.vmap(linear.ravel)(states)
        factors = jnp.zeros((*vectors.shape, linear.size), vectors.dtype)
        return Belief(states, factors, states, tuple(linear.chosen))

    def start(self, key: Key, inputs: PyTree) -> Cloud:
        like = self.specimen(inputs)
        linear = self.model.linear(like)

        def initial(params: PyTree) -> PyTree:
            return _without(self.model.initial(params), like, linear.chosen, lambda x: x)

        draws, weights = self._rest(initial=initial).start(key, inputs)
        mean, factor = linear.moments(self.initial(), like)
        states = jax.vmap(linear.put, (None, 0))(mean, draws)
        particles = self.resumed(states)
        factors = jnp.broadcast_to(factor, particles.factor.shape).astype(particles.factor.dtype)
        is_shared = len(linear.chosen) == len(jax.tree.leaves(like))
        return Cloud(particles._replace(factor=factors, is_shared=is_shared), weights)

    def move_weighted(
        self, key: Key, row: Row, parents: Belief, log_weights: jax.Array
    ) -> tuple[Belief, jax.Array]:
        model, size = self.model, self.num_particles
        ties = find_ties(model, self.params, first_row(parents.state), row.values, row.inputs)
        linear, handled = ties.linear, ties.linear.chosen + ties.driven.chosen

        def transition(params: PyTree, x: PyTree, u: PyTree) -> PyTree:
            return _without(model.transition(params, x, u), x, handled, lambda x: x)

        def observation(params: PyTree, x: PyTree, u: PyTree) -> PyTree:
            return _without(model.observation(params, x, u), row.values, ties.seen.chosen, Normal)

        def update(*given: Any) -> Any:
            state, mean, factor, fit = self.update(ties, row, *given)
            return linear.put(mean, state), factor.astype(parents.factor.dtype), fit

        rest = self._rest(transition=transition, observation=observation)
        states, log_ratios = rest.draw_next(derive(key, 0, 1), row, parents.state, log_weights)
        noise = normal(key, (size, ties.driven.size + linear.size), parents.factor.dtype)
        given = parents.state, parents.factor, states, noise[:, : ties.driven.size]
        if self.is_exact(parents):
            updated = jax.tree.map(lambda x: lax.broadcast(x, (size,)), update(*first_row(given)))
        else:
            updated = jax.vmap(update)(*given)
        states, factors, fits = updated
        unseen = ties.seen.put(jnp.zeros(ties.seen.size, bool), row.seen)
        others = rest.weigh(row._replace(seen=unseen), states, log_ratios)
        fits = flag_invalid(
            fits, {Status.INVALID_DRAW: jax.vmap(is_invalid)(factors) & ~jnp.isnan(fits)}
        )
        particles = parents._replace(state=states, factor=factors)
        particles = particles._replace(draw=particles.from_noise(noise[:, ties.driven.size :]))
        return particles, jnp.where(is_mark(others) | (others == -jnp.inf), others, others + fits)

    def _rest(self, **functions: Any) -> Filtering:
        """The filter of what is sampled, whose model has these functions."""
        model = self.model._replace(**functions)
        return Filtering(model, self.params, None, self.num_particles, jump_guard=self.jump_guard)

    def update(
        self,
        ties: Ties,
        row: Row,
        parent: PyTree,
        factor: jax.Array,
        state: PyTree,
        noise: Any = None,
        looks_back: bool = False,
    ) -> tuple[PyTree, jax.Array, jax.Array, jax.Array]:
        """One particle's sampled parts, the mean and factor of the rest, and its log potential.

        If it `looks_back`, the mean and the factor go on to the white noise of the parent's factor.
        """
        linear, driven, seen = ties
        moved = Coordinates(state, driven.chosen + linear.chosen)
        log_potential = jnp.zeros((), factor.dtype)

        def transition(vector: jax.Array) -> Moments:
            return moved.moments(self.transition(row, linear.put(vector, parent)), state)

        mean, *roots = _linearized(transition, linear.ravel(parent), factor)
        root = jnp.hstack(roots)
        if driven.size:
            joint, centre = _blocks(root, driven.size), mean[: driven.size]
            if self.jump_guard is not None:
                drawn = lax.stop_gradient(centre + apply(joint.outcome, noise))
                held = whiten(joint.outcome, drawn - centre)
                noise += tangent_only(held)
                log_potential += tangent_only(_log_white(held, joint.outcome))
            mean += apply(jnp.vstack(joint[:2]), noise)
            root = joint.left
        state = moved.put(mean, state)
        if looks_back:
            root = jnp.vstack([root, jnp.eye(linear.size, root.shape[1], dtype=root.dtype)])
        mean = jnp.pad(mean[driven.size :], (0, len(root) - linear.size))
        if not seen.size:
            return state, mean, triangular(root), log_potential

        def observation(vector: jax.Array) -> Moments:
            x = linear.put(vector, state)
            return seen.moments(self.model.observation(self.params, x, row.inputs), row.values)

        # A component that is missing becomes independent white noise, and is seen to be zero.
        is_seen, y = seen.ravel(row.seen), seen.ravel(row.values).astype(mean.dtype)
        outcome = _linearized(observation, mean[: linear.size], root[: linear.size])
        y, expected, passed, own = select(is_seen, (y, *outcome), (0,) * 4)
        noises = jnp.hstack([own, jnp.diag(~is_seen).astype(own.dtype)])
        both = jnp.block([[passed, noises], [root, jnp.zeros((len(root), 2 * seen.size))]])
        joint = _blocks(both.astype(mean.dtype), seen.size)
        log_potential += log_density(y, expected, joint.outcome, is_seen.sum())
        surprise = apply(joint.shared, whiten(joint.outcome, y - expected))
        mean = jnp.where(jnp.isfinite(log_potential), mean + surprise, mean)
        return state, mean, joint.left, log_potential


def _log_white(noise: jax.Array, factor: jax.Array) -> jax.Array:
    pivots = diagonal(factor)
    return -(jnp.square(noise) / 2 + jnp.log(jnp.where(pivots == 0, 1, pivots))).sum()


def _without(distribution: PyTree, value: PyTree, leaves: list[int], stand_in: Any) -> PyTree:
    """The distribution, with `stand_in(x)` for each of these leaves of `value`."""
    parts, count = [], 0
    for part, x in tree.pair(distribution, value, "A draw"):
        parts.append(stand_in(x) if count in leaves else part)
        count += len(jax.tree.leaves(x))
    return tree.split(distribution)[1].unflatten(parts)


def exact_filter(model: Filtering, row: Row) -> Kalman | None:
    """The Kalman filter of a model that is linear and Gaussian throughout. `row` is any one."""
    whole, state = marginalize(model.model), model.specimen(row.inputs)
    try:
        find_ties(whole, model.params, state, row.values, row.inputs)
    except NotLinearGaussian:
        return None
    return None if is_narrow(state) else Kalman(whole, model.params, None, 1)
