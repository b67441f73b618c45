"""A state-space model as the engine runs it: the bootstrap filter, or one guided by a proposal."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import refuse_gradient, void_gradient
from jaxsamp._jax.random import Key
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import as_scalar, leading_size, require_like
from jaxsamp.core.status import Status
from jaxsamp.core.trees import PyTree, cast_like, first_row, is_float, is_invalid
from jaxsamp.distributions import Custom, tree
from jaxsamp.filtering.model import StateSpaceModel, as_state
from jaxsamp.filtering.observations import Row, observation_log_prob
from jaxsamp.filtering.scores import Drawn, by_least_noise, by_score_alone
from jaxsamp.smc.engine import Cloud, FeynmanKac, Noise, draw_noise
from jaxsamp.weights.logspace import equal_weights, flag_invalid, normalize

_LEAST_GUESS = -3.0
_MOVING_BOUNDS = (
    "Cannot differentiate the filter: the bounds of {} move with the state or the parameters, so "
    "its density jumps. Use a smooth density, or fit with iterated_filtering, which needs no "
    "gradient."
)


@dataclasses.dataclass(frozen=True)
class Filtering(FeynmanKac):
    """Particles move by the proposal, or else by the transition, and are weighed by each `Row`."""

    model: StateSpaceModel
    params: PyTree
    proposal: Callable[..., PyTree] | None
    num_particles: int
    jump_guard: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    """If a density can jump with the state: zero, whose derivative refuses what it must."""
    look_ahead: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True)
    unseen_error: Any = dataclasses.field(default=0.0, kw_only=True)
    """The log-likelihood's error from weight that the run itself will seldom see."""

    @property
    def is_bootstrap(self) -> Any:
        """Whether the particles are drawn from the transition."""
        return self.proposal is None

    def specimen(self, inputs: PyTree) -> PyTree:
        """Zeros in the shape and the types of a state. `inputs` is any one row."""

        def draw() -> PyTree:
            state = tree.sample(jax.random.key(0), self.initial())
            return as_state(self.model, self.params, state, inputs)

        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(draw))

    def states(self, particles: PyTree) -> PyTree:
        """The state that each particle stands for."""
        return particles

    def draws(self, particles: PyTree) -> PyTree:
        """A draw of the state for each particle, if `states` are only means."""
        return self.states(particles)

    def spreads(self, particles: PyTree) -> PyTree:
        """The variances about `states`, or None."""
        return None

    def is_exact(self, particles: PyTree) -> bool:
        """Whether nothing is sampled."""
        return False

    def kept(self, particles: PyTree) -> PyTree:
        """What a later call needs beside the `draws`."""
        return None

    def resumed(self, states: PyTree, kept: PyTree = None) -> PyTree:
        """The particles for these draws of the state."""
        return states

    def log_twist(self, row: Row, particles: PyTree) -> jax.Array | None:
        """The auxiliary filter's first weights (Pitt and Shephard, 1999)."""
        if (look_ahead := self.look_ahead) is None:
            return None

        def one(state: PyTree) -> jax.Array:
            guess = look_ahead(self.params, state, row.inputs, row.observation)
            return as_scalar(guess, "look_ahead")

        guesses = lax.stop_gradient(fast_vmap(one, self.num_particles, self.states(particles)))
        has_gaps = ~jnp.array([seen.all() for seen in jax.tree.leaves(row.seen)]).all()
        guesses = jnp.where(row.is_empty | (has_gaps & jnp.isnan(guesses)), 0, guesses)
        # A floor keeps the filter unbiased, and its weights bounded, however wrong the guess.
        level = normalize(jnp.where(guesses < jnp.inf, guesses, -jnp.inf)).log_mean
        return jnp.where(
            level > -jnp.inf, jnp.maximum(guesses - level, _LEAST_GUESS), jnp.maximum(guesses, 0)
        )

    def log_credits(self, particles: PyTree) -> jax.Array | None:
        """How much of each particle's log weight is a guess at the later rows."""
        return None

    def launch(self, key: Key, rows: Row) -> tuple[Cloud, Noise]:
        """The initial particles of a new run, and the randomness of all its steps."""
        initial_key, noise = draw_noise(key, 0, leading_size(rows, "observations"))
        return self.start(initial_key, first_row(rows.inputs)), noise

    def start(self, key: Key, inputs: PyTree) -> Cloud:
        """Draw the initial particles. `inputs` is any one row."""
        particles, scores = self.draw_first(key, inputs)
        return Cloud(particles, equal_weights(scores, is_invalid(particles)))

    def draw_first(self, key: Key, inputs: PyTree) -> Drawn:
        """Initial states, and the logs of the initial density over what they were drawn from."""
        drawn = self.propose_first(key, inputs)
        return (
            drawn
            if self.jump_guard is None
            else by_score_alone(key, self.initial, (None, None), drawn)
        )

    def propose_first(self, key: Key, inputs: PyTree) -> Drawn:
        def weigh(_: None, initial: PyTree, state: PyTree) -> Drawn:
            score = jnp.zeros(()) + tree.score_term(initial, state)
            return as_state(self.model, self.params, state, inputs), score

        return tree.sample_each(key, self.initial, None, self.num_particles, weigh)

    def move_weighted(self, key: Key, row: Row, parents: PyTree, log_weights: jax.Array) -> Drawn:
        states, log_ratios = self.draw_next(key, row, parents, log_weights)
        return states, self.weigh(row, states, log_ratios)

    def draw_next(self, key: Key, row: Row, parents: PyTree, log_weights: jax.Array) -> Drawn:
        """`propose`, with the derivative that suits the model."""
        drawn, make = self.propose(key, row, parents), functools.partial(self.transition, row)
        if self.jump_guard is not None:
            states, log_ratios = by_score_alone(key, make, (parents, log_weights), drawn)
            return states, log_ratios + self.jump_guard
        if self.proposal is not None:  # whose own parameters are tuned through its draws
            return drawn
        return by_least_noise(key, make, (parents, log_weights), drawn, self.is_bootstrap)

    def propose(self, key: Key, row: Row, parents: PyTree) -> tuple[PyTree, jax.Array]:
        """A state from each parent, and the log of the transition over what it was drawn from."""

        def draw(name: str, make: Callable[[Row, PyTree], PyTree]) -> tuple[PyTree, jax.Array]:
            def weigh(parent: PyTree, source: PyTree, state: PyTree) -> tuple[PyTree, jax.Array]:
                require_like(state, parent, f"A draw from the {name}")
                ratio = jnp.zeros(()) + tree.score_term(source, state)
                if name == "proposal":
                    ratio += _log_ratio(self.transition(row, parent), source, state)
                return cast_like(state, parent), ratio

            return tree.sample_each(key, lambda x: make(row, x), parents, self.num_particles, weigh)

        if self.proposal is None:
            return draw("transition", self.transition)
        return lax.cond(
            row.is_empty,
            lambda: draw("transition", self.transition),
            lambda: draw("proposal", self._proposal),
        )

    def log_ratio(self, row: Row, parent: PyTree, state: PyTree) -> jax.Array:
        """The ratio that `propose` would give for one state."""
        if self.proposal is None:
            return jnp.zeros(())
        ratio = _log_ratio(self.transition(row, parent), self._proposal(row, parent), state)
        return jnp.where(row.is_empty, 0, ratio)

    def weigh(self, row: Row, states: PyTree, log_ratios: jax.Array) -> jax.Array:
        """The log potential of each state."""

        def one(state: PyTree, log_ratio: jax.Array) -> jax.Array:
            distribution = self.model.observation(self.params, state, row.inputs)
            fit, lossy = observation_log_prob(distribution, row)
            if self.jump_guard is None:
                fit = _guard_bounds(fit, distribution, "an observation")
                if any(isinstance(part, Custom) for part in tree.split(distribution)[0]):
                    fit = _void_at_edges(fit, state, self.params)
            causes = {Status.PARTLY_MISSING: lossy, Status.INVALID_DRAW: is_invalid(state)}
            return jnp.where(log_ratio == -jnp.inf, -jnp.inf, flag_invalid(log_ratio + fit, causes))

        return fast_vmap(one, self.num_particles, states, log_ratios)

    def initial(self, _: None = None) -> PyTree:
        return self.model.initial(self.params)

    def transition(self, row: Row, parent: PyTree) -> PyTree:
        return self.model.transition(self.params, parent, row.inputs)

    def _proposal(self, row: Row, parent: PyTree) -> PyTree:
        return self.proposal(self.params, parent, row.inputs, row.observation)  # type: ignore[misc]


def _log_ratio(transition: PyTree, proposal: PyTree, state: PyTree) -> jax.Array:
    """The log weight of a state that was drawn from the proposal in place of the transition."""
    for name, distribution in (("transition", transition), ("proposal", proposal)):
        if not tree.has_density(distribution):
            raise TypeError(f"A guided filter needs the density of the {name}, which has none.")
    prior = tree.log_prob(transition, state, "A draw from the proposal")
    noisy = [part for part in tree.split(transition)[0] if tree.is_distribution(part)]
    prior = _guard_bounds(prior, noisy, "a transition that has a proposal") if noisy else prior
    prior = _void_at_edges(prior, state, None)
    prior = jnp.where(tree.ranks_differ(proposal, transition), jnp.nan, prior)
    return jnp.where(prior == -jnp.inf, prior, prior - tree.log_prob(proposal, state))


def _guard_bounds(log_prob: jax.Array, distribution: PyTree, name: str) -> jax.Array:
    """Refuse a derivative that would miss the movement of a density's declared bounds."""
    bounds = list(map(tree.bounds, tree.split(distribution)[0]))
    return refuse_gradient(log_prob, bounds, _MOVING_BOUNDS.format(name))


def _void_at_edges(log_prob: jax.Array, state: PyTree, params: PyTree) -> jax.Array:
    """Make the derivative NaN if a continuous state is ruled out, and so has crossed a bound."""
    if not any(map(is_float, jax.tree.leaves(state))):
        return log_prob
    moving = [x for x in jax.tree.leaves((state, params)) if isinstance(x, jax.core.Tracer)]
    return void_gradient(log_prob, log_prob == -jnp.inf, moving)
