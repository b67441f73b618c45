"""Maximum likelihood for a state-space model, by the filter's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsamp._jax.random import Key, split_key
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.status import Status, either, first_failed, first_failure
from jaxsamp.core.trees import PyTree, flatten, only_where, select
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.run import Likelihood, estimate_likelihood
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.learn.ascent import Ascent, Gradient, as_optimizer
from jaxsamp.learn.information import from_scores
from jaxsamp.learn.loop import Fit, FitState, Trace, run
from jaxsamp.weights.logspace import normalize
from jaxsamp.weights.resampling import Resampler

_AVERAGED = 0.3
_LOST = 10
# Forward mode costs a filter for each parameter, so many parameters get fewer filters.
_SCORE_PASSES, _FEWEST_FILTERS, _MOST_FILTERS = 400, 32, 128


class LikelihoodFit(Fit):
    """A maximum of the likelihood. The trace's objective is the estimated log-likelihood."""

    standard_errors: PyTree
    """From the outer products of each row's score, on the parameters' own scale; 0 if fixed."""
    log_likelihood: jax.Array
    """The log of the mean of several filters' likelihoods at `params`."""

    _shown = ("params", "standard_errors", "log_likelihood")


def maximize_likelihood(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    constraints: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    num_steps: int = 300,
    optimizer: Any = None,
    progress: bool = False,
) -> LikelihoodFit:
    """Climb the likelihood from `params`, with one filter's gradient for each step.

    The estimate is the mean of the last 30% of the steps. The status is `NOT_SETTLED` if the score
    there is clearly not zero, or an earlier step was clearly better. For many starts, use
    `map_runs`.

    Args:
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
        num_steps: the number of gradient steps.
        optimizer: any of optax's that needs only gradients. By default Adam, slowing down.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    method = _Likelihood(
        params, constraints, num_steps, as_optimizer(optimizer), settings, observations, inputs
    )
    return run(key, method, progress)


class _Best(NamedTuple):
    """The step with the highest log-likelihood so far."""

    free: PyTree
    value: jax.Array
    slope: jax.Array
    """The largest component of its gradient."""


class _Likelihood(Ascent):
    settings: Filter
    observations: PyTree
    inputs: PyTree

    def _filter(self, key: Key, params: PyTree) -> Likelihood:
        return estimate_likelihood(key, self.settings, params, self.observations, self.inputs)

    learning_rate = 0.1

    def max_norm(self) -> float:
        return 10 * leading_size(self.observations, "observations") ** 0.5

    def first_carry(self, key: Key, free: PyTree) -> _Best:
        return _Best(free, jnp.asarray(-jnp.inf), jnp.asarray(jnp.inf))

    def gradient(self, key: Key, number: jax.Array, at: Any, free: PyTree, best: _Best) -> Gradient:
        def objective(free: PyTree) -> tuple[jax.Array, jax.Array]:
            result = self._filter(key, at(free))
            return result.value, result.status

        (value, status), direction = jax.value_and_grad(objective, has_aux=True)(free)
        here = _Best(free, value, jnp.abs(flatten(direction)).max())
        # Where the model is explosive, the gradient is all noise: far steeper than at the best
        # step, and than the fall from there can explain. The fit then turns back.
        back, fall = jax.tree.map(jnp.subtract, best.free, free), best.value - value
        is_lost = (fall > 0) & (here.slope > _LOST * jnp.maximum(best.slope, self.max_norm()))
        is_lost &= jnp.abs((flatten(direction) * flatten(back)).sum()) > _LOST * (fall + 1)
        back = optax.tree.scale(self.max_norm() / optax.tree.norm(back), back)
        direction = select(is_lost, back, direction)
        return Gradient(direction, value, status, select(value > best.value, here, best))

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> LikelihoodFit:
        space = self.space
        flat = {Status.ZERO_GRADIENT: ~end.carry.has_slope.all()}
        end = end._replace(status=first_failure(flat, end.status))
        params = self.average(end, trace, _AVERAGED)

        def scores_of(key: Key) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            def steps(vector: jax.Array) -> tuple[jax.Array, Any]:
                result = self._filter(key, space.unravel(vector, space.position))
                return result.steps, (result.value, result.status)

            return jax.jacfwd(steps, has_aux=True)(space.ravel(params))

        count = min(max(_SCORE_PASSES // len(end.carry.has_slope), _FEWEST_FILTERS), _MOST_FILTERS)
        scores, (values, codes) = lax.map(scores_of, split_key(key, count))
        ok = codes == 0
        errors, gain = from_scores(jnp.where(ok[:, None, None], scores, 0), ok.sum())
        lost = jnp.where(2 * ok.sum() < count, first_failed(codes)[0], 0)
        # Scores that are all noise show no gain, so an earlier step's likelihood is evidence too.
        is_behind = end.carry.inner.value > values.max() + 2 + values.std(where=ok)
        unsettled = {Status.NOT_SETTLED: ~(gain <= 2 + len(errors) / 2) | is_behind}
        status = first_failure(unsettled, either(end.status, lost))
        found = (end.status == 0) & (lost == 0)
        errors = self.as_errors(only_where(found, errors))
        params = space.unravel(only_where(found, space.ravel(params)), params)
        value = jnp.where(found, normalize(values).log_mean, -jnp.inf)
        return LikelihoodFit(params, trace, status, end.failed_step, errors, value)
