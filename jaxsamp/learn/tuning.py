"""What the tuners of proposals share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, select
from jaxsamp.learn.ascent import Ascent
from jaxsamp.learn.loop import Fit, FitState, Trace
from jaxsamp.weights.logspace import Weights

_AVERAGED = 0.1


class Tuned(Fit):
    """A tuned proposal. `params` are its family's."""

    proposal: Any = None
    """Ready to pass to the sampler that it was tuned for."""


def as_family(family: Any, family_params: PyTree) -> Callable[..., PyTree]:
    """A checked family."""
    if not callable(family) or hasattr(family, "log_prob") or family_params is None:
        raise TypeError("Tuning needs `family`, a function of its parameters, and `family_params`.")
    return as_function(family, "family")


class Tuner(Ascent):
    """An ascent in the parameters of a family of proposals."""

    family: Callable[..., PyTree]

    def max_norm(self) -> float:
        return 3.0

    def bind(self, q: PyTree) -> Callable[..., PyTree]:
        """The member of the family with parameters `q`, for use within the fit."""
        return functools.partial(self.family, q)

    def attach(self, tuned: Tuned) -> Tuned:
        """The result with its proposal, a pytree whose parameters stay traced."""
        return tuned._replace(proposal=Partial(_member, self.family, tuned.params))

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> Tuned:
        # Some parameters may be idle, as in a neural network, but not all,
        # unless the ESS shows that the start was already the target.
        flat = {Status.ZERO_GRADIENT: ~end.carry.has_slope.any() & (trace.objective[-1] < 0.999)}
        end = end._replace(status=first_failure(flat, end.status))
        return Tuned(self.average(end, trace, _AVERAGED), trace, end.status, end.failed_step)


def _member(family: Callable[..., PyTree], q: PyTree, *args: PyTree) -> PyTree:
    return family(q, *args)


def inclusive_kl(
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
