"""What the two fits of a state-space model share: their data, their verdict and their result."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.trees import only_where
from jaxsamp.filtering.panel import Panel
from jaxsamp.filtering.settings import Filter
from jaxsamp.learn.loop import Fit, FitState, Method, Trace
from jaxsamp.learn.newton import Search
from jaxsamp.learn.surface import Surface

# Where a filter's log-likelihood has a larger sd, its bias moves the maximum.
MOST_NOISE = 4.0


class FilterFit(Fit):
    """A fit of a state-space model. The trace repeats its last row once the fit has stopped."""

    log_likelihood: jax.Array
    """The log of the mean of several unperturbed filters' likelihoods at `params`, or -inf."""
    log_likelihood_error: jax.Array
    """Its Monte Carlo standard error."""
    num_steps: jax.Array
    """How many steps were taken."""

    _shown: ClassVar[tuple[str, ...]] = ("params", "log_likelihood", "log_likelihood_error")


class FilterMethod(Method):
    """A fit to the likelihood that a filter estimates."""

    settings: Filter
    panel: Panel

    tolerance: ClassVar[float]
    """The most gain in log-likelihood that the fit may see, and still be OK."""

    @property
    def surface(self) -> Surface:
        return Surface(self.space, self.settings, self.panel)

    def conclude(
        self, end: FitState, trace: Trace, search: Search, count: Any, at_start: jax.Array
    ) -> FilterFit:
        """The result, given the steps taken and an estimate of the log-likelihood at the start."""
        space, (value, error, failure) = self.space, search.reading
        is_unsettled = (
            ~search.has_settled(self.tolerance)
            | (value < at_start - self.tolerance - 4 * search.noise)
            | (search.survey.variance.max() > MOST_NOISE**2)
        )
        failure = either(end.status, failure)
        status, found = first_failure({Status.NOT_SETTLED: is_unsettled}, failure), failure == 0
        params = self.surface.params(search.point)
        params = space.unravel(only_where(found, space.ravel(params)), params)
        value, error = jnp.where(found, value, -jnp.inf), only_where(found, error)
        return FilterFit(params, trace, status, end.failed_step, value, error, jnp.asarray(count))
