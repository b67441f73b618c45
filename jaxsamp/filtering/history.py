"""Filters that keep every particle, for drawing whole paths afterwards."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.trees import PyTree, cast_like, first_row
from jaxsamp.distributions import tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.settings import Filter
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import HISTORY
from jaxsamp.smc.engine import Cloud, FeynmanKac
from jaxsamp.smc.selection import Selection
from jaxsamp.weights.logspace import normalize
from jaxsamp.weights.resampling import ResamplingNoise, ancestors

Path = tuple[PyTree, PyTree]


def run_history(
    key: Key,
    settings: Filter,
    params: PyTree,
    rows: Row,
    reference: Path | None = None,
    **collectors: engine.Collector,
) -> engine.Run:
    """A run whose `rows["history"]` are its generations. Given a `reference`, conditional SMC."""
    initial_key, noise = engine.draw_noise(key, 0, leading_size(rows, "observations"))
    collectors["history"] = HISTORY
    filtering = settings.at(params)
    cloud = filtering.start(initial_key, first_row(rows.inputs))
    if reference is None:
        return engine.run(filtering, settings.resampling, cloud, rows, noise, collectors)
    cloud = cloud._replace(particles=_with_first(cloud.particles, reference[0]))
    given = rows, reference[1]
    return engine.run(_Conditional(filtering), settings.resampling, cloud, given, noise, collectors)


@dataclasses.dataclass(frozen=True)
class _Conditional(FeynmanKac):
    """Conditional SMC with ancestor sampling (Lindsten, Jordan and Schön, 2014).

    A row is a `Row`, and the state of the reference path, which the first particle moves to.
    """

    filtering: Filtering

    def condition(
        self, noise: ResamplingNoise, row: tuple[Row, PyTree], cloud: Cloud, selection: Selection
    ) -> Selection:
        reach = transition_log_prob(self.filtering.model, self.filtering.params, row[0].inputs)
        arrivals = jax.vmap(reach, (0, None))(cloud.particles, row[1])
        before = cloud.weights.log_normalized
        backward = normalize(jnp.where(before == -jnp.inf, before, before + arrivals))
        # This uses the offset in the noise, which multinomial resampling leaves alone.
        drawn = ancestors("systematic", noise, backward, 1)[0]
        chosen = jnp.where(selection.is_resampled, drawn, 0)
        # A reference that is impossible, as a first guess may be, drops out.
        penalty = jnp.where(arrivals[chosen] > -jnp.inf, 0, -jnp.inf)
        penalty = jnp.where(backward.is_invalid, jnp.nan, penalty)
        return selection._replace(
            ancestors=selection.ancestors.at[0].set(chosen),
            log_weights=selection.log_weights.at[0].add(penalty),
        )

    def move(self, key: Key, row: tuple[Row, PyTree], parents: PyTree) -> tuple[PyTree, jax.Array]:
        filtering, (given, reference) = self.filtering, row
        ratio = filtering.log_ratio(given, first_row(parents), reference)
        states, ratios = _with_first(filtering.propose(key, given, parents), (reference, ratio))
        return states, filtering.weigh(given, states, ratios)


def _with_first(rows: PyTree, first: PyTree) -> PyTree:
    return jax.tree.map(lambda xs, x: xs.at[0].set(x), rows, cast_like(first, rows))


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
