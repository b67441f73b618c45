"""Particles over parameters, and the likelihood that weighs them, row by row."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key
from jaxsamp.bayes.prior import Prior
from jaxsamp.core.status import Status, either
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree
from jaxsamp.weights.logspace import Weights, failure_of


class Fit(NamedTuple):
    """The log-likelihood of the rows so far. It is -inf from a failure on."""

    earlier: jax.Array
    latest: jax.Array
    """That of the last row, which may count only in part."""
    memory: PyTree
    """What the next row needs."""


class Particles(NamedTuple):
    """A batch of parameters."""

    position: PyTree
    free: jax.Array
    log_prior: jax.Array
    """The log density of `free`."""
    fit: Fit

    def log_target(self, fraction: jax.Array) -> jax.Array:
        """The log posterior, with a `fraction` of the last row, which is above zero."""
        return self.log_prior + self.fit.earlier + fraction * self.fit.latest


class Pace(NamedTuple):
    """How far a stage goes."""

    ess_share: float
    """The share of the particles that the ESS may fall to."""
    most_weight: float
    """The multiple of the mean that a weight may reach."""
    most_thin: int
    """The most moves for each state that is kept."""

    def allows(self, weights: Weights, size: Any) -> jax.Array:
        """Whether these weights of `size` particles are even enough."""
        is_even = (weights.ess >= self.ess_share * size) & (
            weights.total * self.most_weight >= size
        )
        return is_even & (weights.status == 0)


class Problem(Struct):
    """A prior, and a likelihood that is a product over rows. The methods take batches."""

    prior: Prior

    pace: ClassVar[Pace]
    is_noisy: ClassVar[bool] = False
    """Whether the likelihood is an unbiased estimate."""

    @property
    def num_rows(self) -> int:
        return 1

    def start(self, keys: Key, positions: PyTree) -> PyTree:
        """The memory before the first row."""
        return None

    def step(self, keys: Key, positions: PyTree, memory: PyTree, row: Any) -> tuple[PyTree, Any]:
        """The next memory, and this row's log-likelihood, which `flag_invalid` may mark."""
        raise NotImplementedError

    def evaluate(self, keys: Key, free: jax.Array, num_rows: Any) -> tuple[Particles, jax.Array]:
        """The particles at these vectors, given the first rows, and the status of each."""
        positions, log_prior = jax.vmap(self.prior.locate)(free)

        def add(row: Any, carry: tuple[Fit, jax.Array]) -> tuple[Fit, jax.Array]:
            fit, status = carry
            memory, gain = self.step(keys, positions, fit.memory, row)
            status = either(status, failure_of(gain))
            gain = jnp.where(status == 0, gain.astype(free.dtype), -jnp.inf)
            return Fit(fit.earlier + fit.latest, gain, memory), status

        # Outside the prior's support, nothing that the likelihood does is a fault.
        status = jnp.where(log_prior < jnp.inf, 0, Status.INVALID_DENSITY.value)
        status = jnp.where(log_prior == -jnp.inf, Status.ZERO_WEIGHTS.value, status)
        zeros = jnp.zeros_like(log_prior)
        first = Fit(zeros, zeros, self.start(keys, positions)), status.astype(jnp.int32)
        fit, status = (
            add(0, first) if self.num_rows == 1 else lax.fori_loop(0, num_rows, add, first)
        )
        return Particles(positions, free, jnp.where(status == 0, log_prior, -jnp.inf), fit), status


def is_fault(status: jax.Array) -> jax.Array:
    """Whether an evaluation failed for another reason than that the density is zero."""
    return (status != 0) & (status != Status.ZERO_WEIGHTS.value)
