"""What the tuners of proposals share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, select
from jaxsamp.learn.ascent import Ascent
from jaxsamp.learn.loop import Fit, FitState, Trace

_AVERAGED = 0.1
# Fewer effective draws than this, or than this share of a small sample, are a handful.
_HANDFUL, _LEAST_SHARE = 5, 0.25


class Tuned(Fit):
    """A tuned proposal. `params` are its family's, and are the start's if tuning made it worse."""

    proposal: Any = None
    """Ready to pass to the sampler that it was tuned for."""


class Trial(NamedTuple):
    """How the start and the tuned proposal fare on fresh draws."""

    is_worse: jax.Array
    ess: jax.Array
    """The effective draws of the start and of the tuned proposal, among `size`."""
    size: int


def as_family(family: Any, family_params: PyTree) -> Callable[..., PyTree]:
    """A checked family."""
    if not callable(family) or hasattr(family, "log_prob") or family_params is None:
        raise TypeError("Tuning needs `family`, a function of its parameters, and `family_params`.")
    return as_function(family, "family")


class Tuner(Ascent):
    """An ascent in the parameters of a family of proposals."""

    family: Callable[..., PyTree]

    learning_rate: ClassVar[float]
    """The first rate of the default optimiser."""

    def _optimizer(self) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        # Clipping and a short memory let the steps recover from a poor start's huge gradients.
        rate = optax.cosine_decay_schedule(self.learning_rate, self.num_steps, alpha=0.01)
        return optax.chain(optax.clip_by_global_norm(3.0), optax.adam(rate, b1=0.8, b2=0.95))

    def bind(self, q: PyTree) -> Callable[..., PyTree]:
        """The member of the family with parameters `q`, for use within the fit."""
        return functools.partial(self.family, q)

    def attach(self, tuned: Tuned) -> Tuned:
        """The result with its proposal, a pytree whose parameters stay traced."""
        return tuned._replace(proposal=Partial(_member, self.family, tuned.params))

    def baseline(self) -> PyTree:
        """The parameters to fall back on."""
        return self.space.position

    def trial(self, key: Key, both: PyTree, carry: PyTree) -> Trial:
        """Compare `both`, which holds the baseline and the tuned parameters along a first axis."""
        raise NotImplementedError

    def finish(self, key: Key, end: FitState, trace: Trace, notes: None) -> Tuned:
        # Some parameters may be idle, as in a neural network, but not all,
        # unless the ESS shows that the start was already the target.
        flat = {Status.ZERO_GRADIENT: ~end.carry.has_slope.any() & (trace.objective[-1] < 0.999)}
        end = end._replace(status=first_failure(flat, end.status))
        start, tuned = self.baseline(), self.average(end, trace, _AVERAGED)
        both = jax.tree.map(lambda *pair: jnp.stack(pair), start, tuned)
        is_worse, ess, size = self.trial(key, both, end.carry.inner)
        least: float = min(_HANDFUL, _LEAST_SHARE * size)
        is_thin = ~(jnp.where(is_worse, ess[0], ess[1]) >= least)
        status = first_failure({Status.DEGENERATE: is_thin}, end.status)
        params = select(is_worse & (end.status == 0), start, tuned)
        return Tuned(params, trace, status, end.failed_step)


def _member(family: Callable[..., PyTree], q: PyTree, *args: PyTree) -> PyTree:
    return family(q, *args)
