"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, fork
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_lengths, as_scalar
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, has_moved, select
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.run import estimate_likelihood
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.mcmc.kernel import Info, Kernel, State, is_broken, standing
from jaxsamp.mcmc.metropolis import Metropolis
from jaxsamp.weights.resampling import Resampler

_BEYOND_LUCK = 8.0


def pmmh(
    model: StateSpaceModel,
    observations: PyTree,
    log_prior: LogDensity,
    *,
    num_particles: int,
    constraints: PyTree = None,
    step_size: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
) -> Kernel:
    """A kernel over a model's parameters: `metropolis`, on the filter's likelihood estimate.

    It is exact for any number of particles, and mixes best when the log-likelihood has an sd
    near 1. A proposal whose filter finds no support is rejected; any other failure is the chain's.

    Args:
        log_prior: a function of the parameters.
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
        step_size: as for `metropolis`; by default warm-up learns the steps.

    The other arguments are `particle_filter`'s.
    """
    _, observations, inputs = as_problem(model, None, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold).looking_ahead()
    step_size = as_lengths(step_size, "step_size")
    return _Marginal(
        as_function(log_prior, "log_prior"), constraints, step_size, settings, observations, inputs
    )


class _Marginal(Metropolis):
    settings: Filter
    observations: PyTree
    inputs: PyTree

    block_size = 1

    def target(self, position: PyTree, key: Any) -> tuple[jax.Array, jax.Array]:
        prior = as_scalar(self.log_density(position), "log_prior")
        result = estimate_likelihood(key, self.settings, position, self.observations, self.inputs)
        blameless = (prior == -jnp.inf) | (result.status == Status.ZERO_WEIGHTS.value)
        status = first_failure(
            {Status.INVALID_DENSITY: is_broken(prior)}, jnp.where(blameless, 0, result.status)
        )
        return prior + result.value, status

    def is_flat(self, state: State) -> bool:
        return False

    def start(self, position: PyTree, key: Key) -> State:
        return self._note_prior(super().start(position, key))

    def attempt(self, noise: Any, state: State) -> tuple[State, Info, jax.Array]:
        state, happened, chance = super().attempt(noise, state)
        return self._note_prior(state), happened, chance

    def _note_prior(self, state: State) -> State:
        return state._replace(log_prior=as_scalar(self.log_density(state.position), "log_prior"))

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        # A new estimate at the same place would make the chain inexact: only the prior is renewed.
        # If another block has moved the parameters, there is no estimate to keep.
        new = self._note_prior(state)
        change = jnp.where(
            has_moved(state.position, position), jnp.nan, new.log_prior - state.log_prior
        )
        value = state.log_density + change
        return new._replace(log_density=value, status=standing(value, state.status))

    def resume(self, state: State, key: Key) -> State:
        # Luck cannot explain a far higher estimate: it is of other data, and blocks every move.
        state = super().resume(state, key)
        fresh = self.evaluate(state.position, state.inner, key).log_density
        is_stale = (fresh > -jnp.inf) & (state.log_density > fresh + _BEYOND_LUCK)
        return state._replace(log_density=jnp.where(is_stale, fresh, state.log_density))

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        if self.step_size is not None:
            return super().warm_up(key, state, step, num_warmup)
        # A lucky estimate blocks even the smallest steps, and tuning would shrink them to nothing.
        # So it is drawn afresh while tuning; the last tenth of warm-up is exact, and untuned.
        tuning = 10 * step < 9 * num_warmup
        fresh_key, key = fork(key, 2)
        fresh = self.evaluate(state.position, state.inner, fresh_key).log_density
        state = state._replace(
            log_density=jnp.where(tuning & (fresh > -jnp.inf), fresh, state.log_density)
        )
        new = super().warm_up(key, state, step, num_warmup)
        return new._replace(tuning=select(tuning, new.tuning, state.tuning))
