"""Learning a filter's proposal by inclusive KL (Gu, Ghahramani and Turner, 2015)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive
from jaxsamp.core.arrays import as_arrays, leading_size
from jaxsamp.core.trees import PyTree, select, shapes
from jaxsamp.distributions import tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.marginal import Marginalized
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.guide import first_guide, guide
from jaxsamp.learn.loop import run
from jaxsamp.learn.tuning import Trial, Tuned, Tuner, as_family
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import ESS, Sum
from jaxsamp.weights.logspace import Weights
from jaxsamp.weights.resampling import Resampler

_TRIAL_PAIRS = 12
# A proposal is worse if its log-likelihoods are this much lower, or this many times as variable.
_LOWER, _NOISIER = 0.25, 3.0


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
    proposal (Gu, Ghahramani and Turner, 2015). If the result filters worse than the start, the
    start is returned. The status is `DEGENERATE` if the filter keeps only a handful of effective
    particles. The trace's objective is the mean ESS, as a share of the particles.

    Args:
        family: `(q, p, x, u, y) -> distribution` of the next state. By default, a Kalman update
            of the normal parts of the transition, which falls back on the bootstrap proposal.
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
    if isinstance(model, Marginalized):
        raise ValueError("A marginalised model takes no proposal. Tune for the model as it was.")
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    if not (_is_batch(model, params, observations, inputs) if batched is None else batched):
        observations, inputs = jax.tree.map(lambda x: x[None], (observations, inputs))
    if num_steps is None:
        num_steps = 150 if family is None else 500
    fallback = None
    if family is None:
        family = Partial(guide, model)
        if family_params is None:
            fallback = _first_guide(model, params, jax.tree.map(lambda u: u[0, 0], inputs))
            # From no trust, a narrower scale would stand in for it where a sensor is sharp.
            family_params = fallback | {"trust": np.ones((), fallback["trust"].dtype)}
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
        fallback,
    )
    return method.attach(run(key, method, progress))


def _some_state(model: StateSpaceModel, params: PyTree, inputs: PyTree) -> PyTree:
    return Filtering(model, params, None, 1).specimen(inputs)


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
    fallback: PyTree

    learning_rate = 0.04

    def _series(self, number: jax.Array) -> tuple[PyTree, PyTree]:
        count = leading_size(self.observations, "observations")
        return take((self.observations, self.inputs), number % count)

    def _filter(self, key: Key, proposal: Any, rows: Row, **collectors: Any) -> Any:
        model = self.settings._replace(proposal=proposal).at(self.model_params)
        cloud, noise = model.launch(key, rows)
        collectors["ess"] = ESS
        return engine.run(model, self.settings.resampling, cloud, rows, noise, collectors)

    def gradient(self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: None) -> Gradient:
        params, rows = self.model_params, prepare(*self._series(number))
        zeros = jax.tree.map(jnp.zeros_like, free)

        def slope(step: engine.Step) -> PyTree:
            def log_prob(free: PyTree, pair: tuple[PyTree, PyTree]) -> jax.Array:
                given = pair[0], step.row.inputs, step.row.observation
                return tree.log_prob(self.family(at(free), params, *given), pair[1])

            def of_seen_row() -> PyTree:
                is_own = self.settings.proposal is None
                baseline = jnp.exp(step.selection.log_weights) if is_own else 0
                pairs = step.parents, step.new.particles
                return _inclusive_kl(log_prob, free, pairs, step.new.weights, baseline)

            return lax.cond(step.row.is_empty, lambda: zeros, of_seen_row)

        proposal = self.settings.proposal or self.bind(at(free))
        result = self._filter(key, proposal, rows, slope=Sum(slope, zeros))
        ess = result.rows["ess"]
        direction = jax.tree.map(lambda x: x / len(ess), result.carries["slope"])
        return Gradient(direction, ess.mean() / self.settings.num_particles, result.status)

    def baseline(self) -> PyTree:
        return super().baseline() if self.fallback is None else self.fallback

    def trial(self, key: Key, both: PyTree, carry: None) -> Trial:
        def one(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            proposal, rows = self.bind(take(both, index % 2)), prepare(*self._series(index // 4))
            result = self._filter(derive(key, index // 2), proposal, rows)
            value = jnp.where(result.status == 0, result.log_gains.sum(), -jnp.inf)
            return value, jnp.where(result.status == 0, result.rows["ess"].mean(), 0)

        # Each series is filtered twice with each proposal.
        values, ess = (x.reshape(-1, 2, 2) for x in lax.map(one, jnp.arange(4 * _TRIAL_PAIRS)))
        # The likelihood is unbiased, so the noisier its estimate, the lower is the mean of its log.
        loss = (values[..., 0] - values[..., 1]).ravel()
        is_lower = loss.mean() > 2 * loss.std() / len(loss) ** 0.5 + _LOWER
        before, after = jnp.square(values[:, 0] - values[:, 1]).mean(0)
        # A filter that always loses the state can be steady, so its variance alone says little.
        is_noisier = (after > _NOISIER * before) & (loss.mean() > -_LOWER)
        fails = (values == -jnp.inf).sum((0, 1))
        is_worse = is_lower | is_noisier | (fails[1] > fails[0])
        return Trial(is_worse, ess.mean((0, 1)), self.settings.num_particles)


def _inclusive_kl(
    log_prob: Callable[[PyTree, PyTree], jax.Array],
    free: PyTree,
    draws: PyTree,
    weights: Weights,
    baseline: Any,
) -> PyTree:
    """The gradient of the weighted mean of `log_prob(free, draw)`.

    The score has mean zero under `baseline`, the weights that the draws had before they met the
    target. Taking it away removes all the noise once the proposal is the target.
    """
    coefficients = lax.stop_gradient(weights.normalized - baseline)
    # A draw that counts for nothing may hold anything, so the best one stands in for it.
    draws = select(coefficients != 0, draws, take(draws, jnp.argmax(weights.relative)))
    log_probs = jax.vmap(log_prob, (None, 0))
    return jax.grad(lambda free: (coefficients * log_probs(free, draws)).sum())(free)
