"""Maximum likelihood for a state-space model, by the filter's gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.loops import if_any
from jaxsamp._jax.random import Key, fork
from jaxsamp.core.trees import PyTree, only_where, select
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import prepare
from jaxsamp.filtering.panel import as_panel
from jaxsamp.filtering.settings import as_filter
from jaxsamp.learn import newton
from jaxsamp.learn.ascent import Ascent, Gradient, as_optimizer
from jaxsamp.learn.filter_fit import MOST_NOISE, FilterFit, FilterMethod
from jaxsamp.learn.information import from_gradients, standard_errors
from jaxsamp.learn.loop import FitState, Step, Trace, run
from jaxsamp.learn.stencil import sharpen
from jaxsamp.weights.resampling import Resampler

# A fit stops at a gain in log-likelihood below the first, if its noise costs less than the second.
_LEAST_GAIN, _AIM = 0.001, 0.05
_AVERAGED = 0.3
_NEWTON_STEPS, _OPTIMIZER_STEPS = 120, 300


class LikelihoodFit(FilterFit):
    """A maximum of the likelihood. The trace's objective is the estimated log-likelihood."""

    standard_errors: PyTree
    """From the observed information, on the parameters' own scale; 0 if fixed, and inf for a
    parameter that moves along a direction in which the log-likelihood does not curve down."""

    _shown = ("params", "standard_errors", "log_likelihood", "log_likelihood_error")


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
    num_steps: int | None = None,
    optimizer: Any = None,
    progress: bool = False,
) -> LikelihoodFit:
    """Climb the likelihood from `params` by Newton's method, on the gradients of filters.

    The filters look ahead where they can. Steps follow the observed information, so units do not
    matter, and the last are averaged (Robbins and Monro, 1951). The fit stops once fresh filters
    show nothing left to gain, and is `NOT_SETTLED` if they never do. Where the filters cannot look
    ahead, differences of the log-likelihood then sharpen the top and the standard errors. For many
    starts, use `map_runs`.

    Args:
        observations: those of one series, or a `Panel`.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
        num_steps: the most steps to take, 120 by default. Each takes four gradients, and two more
            for each free parameter. An `optimizer` takes all of its steps, 300 by default.
        optimizer: one of optax's that needs only gradients, in place of Newton's method. The
            estimate is then the mean of the last 30% of the steps.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    params, panel = as_panel(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold).looking_ahead()
    if num_steps is None:
        num_steps = _NEWTON_STEPS if optimizer is None else _OPTIMIZER_STEPS
    given = params, constraints, num_steps, settings, panel
    method = _Newton(*given) if optimizer is None else _Optimized(*given, as_optimizer(optimizer))
    return run(key, method, progress)


class _Newton(FilterMethod):
    """The carry is the search, its first end, and the number of steps that it has taken."""

    tolerance = 0.4

    def begin(self, key: Key) -> PyTree:
        surface = self.surface
        search = newton.begin(surface, surface.point(self.space.position))
        return search, search, 0

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: PyTree) -> Step:
        surface, (search, first, count) = self.surface, carry
        goes_on = ~search.is_done(_AIM) & (search.reading.status == 0)

        def improved() -> newton.Search:
            # Standard errors need the very top. A fit that cannot get there asks less as it goes.
            gain = _LEAST_GAIN * (self.tolerance / _LEAST_GAIN) ** ((number + 1) / self.num_steps)
            new = newton.improve(key, surface, from_gradients, search, gain)
            return select(goes_on, new, search)

        new = if_any(goes_on, improved, search)
        value, _, status = new.reading
        start = surface.point(self.space.position)
        new, first = newton.second_look(surface, start, new, first, new.is_done(_AIM))
        carry = new, first, count + goes_on
        return Step(surface.params(new.target), carry, value, status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> LikelihoodFit:
        search, first, count = end.carry
        search = self.sharpened(key, end, newton.better(search, first, self.tolerance))
        fit = self.conclude(end, trace, search, count, trace.objective[0])
        return self.with_errors(fit, search)

    def sharpened(self, key: Key, end: FitState, search: newton.Search) -> newton.Search:
        """The search after the stencil, if the gradients are noisy and the filter is not lost."""
        params, rows = self.panel.own(self.space.position, 0), prepare(*self.panel.series(0)[:2])
        if self.settings.sees_ahead(params, rows):
            return search
        is_sound = (end.status == 0) & (search.survey.variance.max() <= MOST_NOISE**2)
        is_sound &= search.reading.status == 0
        return sharpen(key, self.surface, search, self.tolerance, is_sound)

    def with_errors(self, fit: FilterFit, search: newton.Search) -> LikelihoodFit:
        """The result, with the standard errors that a search has found."""
        errors = standard_errors(self.surface, search.point, search.frame, search.survey)
        found = fit.log_likelihood > -jnp.inf
        return LikelihoodFit(**vars(fit), standard_errors=only_where(found, errors))


class _Optimized(Ascent, _Newton):
    def gradient(self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: None) -> Gradient:
        def objective(free: PyTree) -> tuple[jax.Array, jax.Array]:
            return self.panel.estimate(key, self.settings, at(free))

        (value, status), direction = jax.value_and_grad(objective, has_aux=True)(free)
        return Gradient(direction, value, status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> LikelihoodFit:
        params, (key, stencil_key) = self.average(end, trace, _AVERAGED), fork(key, 2)
        search = newton.judge(
            key, self.surface, from_gradients, params, self.tolerance, self.num_steps
        )
        fit = self.conclude(end, trace, search, self.num_steps, trace.objective[0])
        return self.with_errors(fit, self.sharpened(stencil_key, end, search))
