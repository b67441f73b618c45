"""The twisted filter, whose particles are drawn and weighed with the later rows in view.

Its likelihood is unbiased whatever the twist (Guarniero, Johansen and Lee, 2017).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, derive, normal
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.matrices import apply, diagonal
from jaxsamp.core.trees import PyTree, is_finite, is_invalid, select
from jaxsamp.distributions.gaussian import Coordinates
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.twist import Twist
from jaxsamp.smc.engine import Cloud
from jaxsamp.weights.logspace import equal_weights, is_mark, normalize


class Hopeful(NamedTuple):
    """A particle of the twisted filter."""

    state: PyTree
    credit: jax.Array
    """What its log weight has been lent for the later rows."""


@dataclasses.dataclass(frozen=True)
class Twisted(Filtering):
    """Each `Row` holds its twist."""

    coordinates: Coordinates
    first: Twist
    strength: Any
    """1, or 0 for the bootstrap filter."""

    @property
    def is_bootstrap(self) -> Any:
        return self.strength == 0

    def states(self, particles: Hopeful) -> PyTree:
        return particles.state

    def log_credits(self, particles: Hopeful) -> jax.Array:
        return particles.credit

    def start(self, key: Key, inputs: PyTree) -> Cloud:
        states, log_ratios = self.draw_first(key, inputs)
        credits = self._credits(self.first, states)
        # The first row's weights are to hold the mean of these, and the derivative of each.
        weights = normalize(lax.stop_gradient(log_ratios + credits))
        is_broken = (weights.status != 0) | is_invalid(states)
        weights = weights._replace(log_weights=log_ratios + credits)
        weights = select(is_broken, equal_weights(jnp.zeros_like(credits), is_broken), weights)
        return Cloud(Hopeful(states, credits - lax.stop_gradient(weights.log_mean)), weights)

    def propose_first(self, key: Key, inputs: PyTree) -> tuple[PyTree, jax.Array]:
        states, scores = super().propose_first(derive(key, 0, 1), inputs)
        states, log_ratios = self._redraw(key, self.first, self.initial, None, states)
        return states, scores + log_ratios

    def propose(self, key: Key, row: Row, parents: PyTree) -> tuple[PyTree, jax.Array]:
        states, scores = super().propose(derive(key, 0, 1), row, parents)
        states, log_ratios = self._redraw(
            key, row.twist, lambda x: self.transition(row, x), parents, states
        )
        return states, scores + log_ratios

    def move_weighted(
        self, key: Key, row: Row, parents: Hopeful, log_weights: jax.Array
    ) -> tuple[Hopeful, jax.Array]:
        states, fits = super().move_weighted(key, row, parents.state, log_weights - parents.credit)
        credits = self._credits(row.twist, states)
        log_potentials = jnp.where(is_mark(fits), fits, fits + (credits - parents.credit))
        return Hopeful(states, credits), log_potentials

    def _redraw(
        self, key: Key, twist: Twist, make: Any, parents: PyTree, states: PyTree
    ) -> tuple[PyTree, jax.Array]:
        """The states with twisted draws of their normal parts, and the log ratios of those."""
        here = twist.here.times(self.strength)

        def one(parent: PyTree, state: PyTree, noise: jax.Array) -> tuple[PyTree, jax.Array]:
            mean, factor = self.coordinates.moments(make(parent), state)
            tilt = here.tilt(factor)
            # Any tilt is valid, and rounding may spoil that of a huge factor.
            shift, gain, root = select(is_finite(tilt), tilt, (0, 0, jnp.eye(len(mean))))
            tilted = shift - apply(gain, mean - here.centre) + apply(root.T, noise)
            log_ratio = ((noise - tilted) * (noise + tilted)).sum() / 2
            state = self.coordinates.put(mean + apply(factor, tilted), state)
            return state, log_ratio + jnp.log(diagonal(root)).sum()

        noise = normal(key, (self.coordinates.size, self.num_particles), here.centre.dtype)
        return fast_vmap(one, self.num_particles, parents, states, noise.T)

    def _credits(self, twist: Twist, states: PyTree) -> jax.Array:
        # What is lent is paid back by the same line of descent, so it needs no derivative.
        return lax.stop_gradient(self.foresee(twist.ahead.times(self.strength), twist, states))

    def foresee(self, ahead: Any, twist: Twist, states: PyTree) -> jax.Array:
        """The guess `ahead` at the later rows' log-likelihood, for each state."""

        def one(state: PyTree) -> jax.Array:
            moved = self.model.transition(self.params, state, twist.next_inputs)
            value = ahead(self.coordinates.moments(moved, state)[0])
            return jnp.where(jnp.abs(value) < 1e30, value, 0).astype(float)

        return fast_vmap(one, self.num_particles, states)
