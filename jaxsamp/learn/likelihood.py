"""Maximum likelihood for a state-space model, by the filter's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.loops import if_any
from jaxsamp._jax.random import Key, fork
from jaxsamp.core.trees import PyTree, cast_like, only_where, select
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.panel import as_panel
from jaxsamp.filtering.settings import as_filter
from jaxsamp.learn import newton
from jaxsamp.learn.ascent import Ascent, Gradient, as_optimizer
from jaxsamp.learn.filter_fit import MOST_NOISE, FilterFit, FilterMethod
from jaxsamp.learn.information import Reading, Survey, from_gradients, from_values, standard_errors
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
    show nothing left to gain, and is `NOT_SETTLED` if they never do. Where the gradients prove too
    noisy, differences of the log-likelihood finish the fit and give the standard errors. For many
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


class _Progress(NamedTuple):
    search: newton.Search
    first: newton.Search
    """The search's first end, if it has been sent back from one."""
    num_steps: Any
    by_values: jax.Array
    """Whether the gradients have proved too noisy, so that values have taken over."""


class _Newton(FilterMethod):
    tolerance = 0.4

    def begin(self, key: Key) -> PyTree:
        surface = self.surface
        search = newton.begin(surface, surface.point(self.space.position))
        return _Progress(search, search, 0, jnp.array(False))

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: PyTree) -> Step:
        old: _Progress = carry
        surface, search = self.surface, old.search
        # Values need only come near the top, from where the stencil goes on.
        aim = jnp.where(old.by_values, self.tolerance, _AIM)
        goes_on = ~search.is_done(aim) & (search.reading.status == 0)

        def surveyor(*given: Any) -> tuple[Reading, Survey]:
            blank = search.reading, search.survey
            found = _when(~old.by_values, lambda: from_gradients(*given), blank)
            return _when(old.by_values, lambda: from_values(*given), found)

        def improved() -> newton.Search:
            # Standard errors need the very top. A fit that cannot get there asks less as it goes.
            gain = _LEAST_GAIN * (self.tolerance / _LEAST_GAIN) ** ((number + 1) / self.num_steps)
            gain = jnp.where(old.by_values, aim, gain)
            return newton.improve(key, surface, surveyor, search, gain)

        new = _when(goes_on, improved, search)
        value, _, status = new.reading
        start = surface.point(self.space.position)
        new, first = newton.second_look(surface, start, new, old.first, new.is_done(aim))
        by_values = old.by_values | new.is_swamped
        new = new._replace(num_quiet=jnp.where(new.is_swamped, 0, new.num_quiet))
        carry = _Progress(new, first, old.num_steps + goes_on, by_values)
        return Step(surface.params(new.target), carry, value, status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> LikelihoodFit:
        search, first, count, by_values = end.carry
        search = newton.better(search, first, self.tolerance)
        search = self.sharpened(key, end, search, by_values)
        fit = self.conclude(end, trace, search, count, trace.objective[0])
        return self.with_errors(fit, search)

    def sharpened(
        self, key: Key, end: FitState, search: newton.Search, is_due: jax.Array
    ) -> newton.Search:
        """The search after the stencil, if that is due and the filter can be trusted."""
        is_sound = (end.status == 0) & (search.survey.variance.max() <= MOST_NOISE**2)
        return sharpen(key, self.surface, search, is_due & is_sound & (search.reading.status == 0))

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
        sharp = self.sharpened(stencil_key, end, search, (fit.status == 0) & ~search.is_sharp)
        return self.with_errors(fit, select(sharp.has_settled(self.tolerance), sharp, search))


def _when(flag: jax.Array, work: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`work()` if `flag` holds. It is skipped if that holds nowhere in a batch."""
    return if_any(flag, lambda: select(flag, cast_like(work(), otherwise), otherwise), otherwise)
