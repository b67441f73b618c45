"""Filters that keep every particle, for drawing whole paths afterwards."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.trees import PyTree, cast_like, first_row
from jaxsamp.distributions import tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.monitor import Monitor
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.settings import Filter
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import EachStep
from jaxsamp.smc.engine import Cloud, FeynmanKac
from jaxsamp.smc.selection import Selection
from jaxsamp.weights.logspace import normalize
from jaxsamp.weights.resampling import ResamplingNoise, ancestors

Path = tuple[PyTree, PyTree]


class Generation(NamedTuple):
    """The states before a step, and the ancestors among them of the particles after."""

    cloud: Cloud
    ancestors: jax.Array
    log_credits: jax.Array | None
    """How much of each log weight is a guess at the later rows."""


def run_history(
    key: Key,
    settings: Filter,
    params: PyTree,
    rows: Row,
    reference: Path | None = None,
    *,
    monitored: bool = False,
) -> engine.Run:
    """A run whose `rows["history"]` are its generations. Given a `reference`, conditional SMC."""
    length = leading_size(rows, "observations")
    model, rows = settings.sampling_all(params, rows).for_rows(
        key, params, rows, jnp.ones(length, bool)
    )

    def generation(step: engine.Step) -> Generation:
        particles, weights = step.old
        cloud = Cloud(model.states(particles), weights)
        return Generation(cloud, step.selection.ancestors, model.log_credits(particles))

    collectors: dict[str, engine.Collector] = {"history": EachStep(generation)}
    if monitored:
        collectors["monitor"], settings = Monitor(model), settings.in_order()
    cloud, noise = model.launch(key, rows)
    if reference is None:
        run = engine.run(model, settings.resampling, cloud, rows, noise, collectors)
        return run._replace(last=Cloud(model.states(run.last.particles), run.last.weights))
    cloud = cloud._replace(particles=_with_first(cloud.particles, reference[0]))
    given = rows, reference[1]
    return engine.run(_Conditional(model), settings.resampling, cloud, given, noise, collectors)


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
                "Ancestor sampling needs the transition's density, and this one can only be "
                "simulated. Give its Custom a log_prob."
            )
        return tree.log_prob(transition, state, "A state")

    return log_prob
