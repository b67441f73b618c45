"""Learning a filter's proposal by inclusive KL (Gu, Ghahramani and Turner, 2015)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive
from jaxsamp.core.arrays import as_arrays, leading_size
from jaxsamp.core.trees import PyTree, first_row, select, shapes
from jaxsamp.distributions import tree
from jaxsamp.filtering.model import StateSpaceModel, as_problem, as_state
from jaxsamp.filtering.observations import prepare
from jaxsamp.filtering.run import estimate_likelihood
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.guide import first_guide, guide
from jaxsamp.learn.loop import FitState, Trace, run
from jaxsamp.learn.tuning import Tuned, Tuner, as_family, inclusive_kl
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import ESS, Sum
from jaxsamp.weights.resampling import Resampler

_TRIAL_FILTERS = 16


def tune_filter_proposal(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    family: Callable[..., PyTree] | None = None,
    family_params: PyTree = None,
    num_particles: int = 256,
    constraints: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    batched: bool | None = None,
    num_steps: int | None = None,
    optimizer: Any = None,
    progress: bool = False,
) -> Tuned:
    """Learn a proposal for `particle_filter`, which also serves new data from the same model.

    Each step runs a filter, and raises the weighted log density of its particles under the
    proposal. If the result filters worse than the start, the start is returned. The trace's
    objective is the mean ESS, as a share of the particles.

    Args:
        family: `(q, p, x, u, y) -> distribution` of the next state. By default, a Kalman update
            of the normal parts of the transition, which starts as the bootstrap proposal.
        family_params: the first `q`.
        constraints: on `q`.
        proposal: if given, the filters that the family learns from use it, and not the family.
        batched: whether `observations` and `inputs` have a leading axis of series, which the
            steps take in turn. By default the shape of the model's observation decides, so say
            it if that is only a density.
        num_steps: 150 for the default family, and 500 for any other.
        optimizer: any of optax's that needs only gradients. By default Adam, slowing down.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    if not (_is_batch(model, params, observations, inputs) if batched is None else batched):
        observations, inputs = jax.tree.map(lambda x: x[None], (observations, inputs))
    if num_steps is None:
        num_steps = 150 if family is None else 500
    if family is None:
        family = Partial(guide, model)
        if family_params is None:
            family_params = _first_guide(model, params, jax.tree.map(lambda u: u[0, 0], inputs))
    method = _FilterTuner(
        as_arrays(family_params),
        constraints,
        num_steps,
        as_optimizer(optimizer),
        as_family(family, family_params),
        settings,
        params,
        observations,
        inputs,
    )
    return method.attach(run(key, method, progress))


def _some_state(model: StateSpaceModel, params: PyTree, inputs: PyTree) -> PyTree:
    return as_state(model, params, tree.sample(jax.random.key(0), model.initial(params)), inputs)


@compiled
def _first_guide(model: StateSpaceModel, params: PyTree, inputs: PyTree) -> PyTree:
    return first_guide(model.transition(params, _some_state(model, params, inputs), inputs))


@compiled
def _some_observation(model: StateSpaceModel, params: PyTree, inputs: PyTree) -> PyTree:
    parts, structure = tree.split(
        model.observation(params, _some_state(model, params, inputs), inputs)
    )
    return jax.tree.map(jnp.zeros_like, structure.unflatten(map(tree.describe, parts)))


def _is_batch(model: StateSpaceModel, params: PyTree, observations: PyTree, inputs: PyTree) -> bool:
    """Whether the data fit the model as series of more than one row each."""
    leaves = jax.tree.leaves((observations, inputs))
    if len({x.shape[1:2] for x in leaves}) > 1 or leaves[0].shape[1:2] in ((), (1,)):
        return False
    rows, row_inputs = jax.tree.map(lambda x: x[0, 0], (observations, inputs))
    try:
        return shapes(_some_observation(model, params, row_inputs)) == shapes(rows)
    except (TypeError, ValueError, IndexError):  # read that way, the inputs do not fit the model
        return False


class _FilterTuner(Tuner):
    settings: Filter
    model_params: PyTree
    observations: PyTree
    inputs: PyTree

    learning_rate = 0.04

    def _series(self, number: jax.Array) -> tuple[PyTree, PyTree]:
        count = leading_size(self.observations, "observations")
        return take((self.observations, self.inputs), number % count)

    def gradient(self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: None) -> Gradient:
        params, rows = self.model_params, prepare(*self._series(number))
        settings = self.settings._replace(proposal=self.settings.proposal or self.bind(at(free)))
        zeros = jax.tree.map(jnp.zeros_like, free)

        def slope(step: engine.Step) -> PyTree:
            def log_prob(free: PyTree, pair: tuple[PyTree, PyTree]) -> jax.Array:
                given = pair[0], step.row.inputs, step.row.observation
                return tree.log_prob(self.family(at(free), params, *given), pair[1])

            def of_seen_row() -> PyTree:
                is_own = self.settings.proposal is None
                baseline = jnp.exp(step.selection.log_weights) if is_own else 0
                pairs = step.parents, step.new.particles
                return inclusive_kl(log_prob, free, pairs, step.new.weights, baseline)

            return lax.cond(step.row.is_empty, lambda: zeros, of_seen_row)

        length, model = leading_size(rows, "observations"), settings.at(params)
        initial_key, noise = engine.draw_noise(key, 0, length)
        cloud = model.start(initial_key, first_row(rows.inputs))
        collectors = {"slope": Sum(slope, zeros), "ess": ESS}
        result = engine.run(model, settings.resampling, cloud, rows, noise, collectors)
        direction = jax.tree.map(lambda x: x / length, result.carries["slope"])
        return Gradient(direction, result.rows["ess"].mean() / model.num_particles, result.status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> Tuned:
        tuned = super().finish(key, end, trace, notes)

        # The likelihood is unbiased, so the noisier its estimate, the lower is the mean of its log.
        def trial(index: jax.Array) -> jax.Array:
            q, number = select(index % 2 == 0, tuned.params, self.space.position), index // 2
            settings = self.settings._replace(proposal=self.bind(q))
            trial_key = derive(key, number)
            result = estimate_likelihood(
                trial_key, settings, self.model_params, *self._series(number)
            )
            return result.value

        after, before = lax.map(trial, jnp.arange(2 * _TRIAL_FILTERS)).reshape(-1, 2).T
        loss = before - after
        worse = (loss.mean() > 2 * loss.std() / _TRIAL_FILTERS**0.5) | (loss.mean() == jnp.inf)
        return tuned._replace(
            params=select(worse & (end.status == 0), self.space.position, tuned.params)
        )
