"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, clone_keys, derive, fork, uniform
from jaxsamp._jax.user_code import as_function
from jaxsamp.bayes.leaps import Leaps, first_root
from jaxsamp.core.arrays import as_lengths, as_scalar
from jaxsamp.core.constraints import FreeSpace, fixed
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, has_moved, select
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.panel import Panel, as_panel
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.filtering.smoothing import draw_lineage
from jaxsamp.mcmc.adaptation import Tuning
from jaxsamp.mcmc.batch import pool
from jaxsamp.mcmc.continuous import Point
from jaxsamp.mcmc.kernel import Info, Kernel, State, is_broken, standing
from jaxsamp.mcmc.metropolis import Metropolis
from jaxsamp.weights.resampling import Resampler

_BEYOND_LUCK = 8.0
# The shares of warm-up after which the leaps are fitted, and after which nothing is tuned.
_SETTLED, _TUNED = 0.4, 0.9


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
    keep_path: bool = False,
) -> Kernel:
    """Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010), as a kernel.

    It moves a model's parameters by `log_likelihood`'s estimate, and is exact for any number of
    particles. Take the fewest that give that estimate an error below about 1: a few dozen, where
    the filter can look ahead. A proposal whose filter finds no support is rejected.

    Args:
        observations: one series, or a `Panel`.
        log_prior: a function of the parameters.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
        step_size: of a plain random walk, as for `metropolis`. By default warm-up learns one, and
            fits a Student's t, from which most proposals come if they are accepted often enough.
        keep_path: make each draw `{"params": ..., "path": (initial, states)}`, with the states of
            one lineage of the accepted filter. The start is still the parameters alone.

    The other arguments are `particle_filter`'s.
    """
    panel = as_panel(model, None, observations, inputs)[1]
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold).looking_ahead()
    log_prior, step_size = as_function(log_prior, "log_prior"), as_lengths(step_size, "step_size")
    if not keep_path:
        return _Marginal(log_prior, constraints, step_size, settings, panel)
    if panel.shape[0] > 1:
        raise ValueError(
            "keep_path is for one series. For a Panel, smooth each series at draws of the "
            "parameters."
        )
    step_size = None if step_size is None else {"params": step_size, "path": 1.0}
    return _Joint(log_prior, {"params": constraints, "path": fixed}, step_size, settings, panel)


class _Tuning(Tuning):
    leaps: Leaps | None = None
    """None if there are too many variables to fit their covariance."""


class _Marginal(Metropolis):
    settings: Filter
    panel: Panel

    block_size = 1

    def prior(self, position: PyTree) -> jax.Array:
        return as_scalar(self.log_density(position), "log_prior")

    def estimate(self, position: PyTree, key: Key) -> Point:
        """The position with whatever the filter adds to it, and the log-likelihood."""
        return Point(position, *self.panel.estimate(key, self.settings, position))

    def evaluate(self, like: PyTree, free: jax.Array, key: Any = None) -> Point:
        position, log_jacobian = FreeSpace(self.constraints, like).constrain_with_jacobian(free)
        prior, (position, value, status) = self.prior(position), self.estimate(position, key)
        status = jnp.where(status == Status.ZERO_WEIGHTS.value, 0, status)
        status = first_failure({Status.INVALID_DENSITY: is_broken(prior)}, status)
        inside = (prior != -jnp.inf) & (log_jacobian > -jnp.inf)
        value = jnp.where(inside & (status == 0), prior + value + log_jacobian, -jnp.inf)
        return Point(position, value, jnp.where(inside, status, 0))

    def is_flat(self, state: State) -> bool:
        return False

    def tuning(self, factor: jax.Array) -> _Tuning:
        centre = jnp.zeros(len(factor), factor.dtype)
        return _Tuning(factor, Leaps.around(centre, factor) if factor.ndim == 2 else None)

    def start(self, position: PyTree, key: Key) -> State:
        return self._note_prior(super().start(position, key))

    def move(self, noise: Any, state: State) -> tuple[State, Info]:
        if state.tuning is None or (leaps := state.tuning.leaps) is None:
            return super().move(noise, state)
        choice_key, leap_key, key = fork(noise.key, 3)
        draw, log_ratio = leaps.propose(leap_key, state.inner)
        walk = noise.jump, noise.log_uniform
        leap = draw - state.inner, noise.log_uniform + log_ratio
        jump, log_uniform = select(uniform(choice_key) < leaps.share, leap, walk)
        return super().move(noise._replace(jump=jump, log_uniform=log_uniform, key=key), state)

    def attempt(self, noise: Any, state: State) -> tuple[State, Info, jax.Array]:
        state, happened, chance = super().attempt(noise, state)
        return self._note_prior(state), happened, chance

    def _note_prior(self, state: State) -> State:
        return state._replace(log_prior=self.prior(state.position))

    def _moved(self, state: State, point: Point, free: jax.Array, holds: jax.Array) -> State:
        """The state at `point`, if that is possible and the condition `holds`."""
        new = state._replace(position=point.position, log_density=point.log_density, inner=free)
        return select(holds & (point.log_density > -jnp.inf), self._note_prior(new), state)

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
        fresh = self.evaluate(state.position, state.inner, key)
        is_stale = state.log_density > fresh.log_density + _BEYOND_LUCK
        return self._moved(state, fresh, state.inner, is_stale)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: Any) -> State:
        if state.tuning is None:
            return super().warm_up(key, state, step, num_warmup)
        # A lucky estimate blocks even the smallest steps, and tuning would shrink them to nothing.
        # So it is drawn afresh while tuning, in turn with leaps; the end of warm-up is exact.
        old, healthy, (first_key, leap_key, key) = state.tuning, state.status == 0, fork(key, 3)
        elapsed, is_tuning = step - _SETTLED * num_warmup, step < _TUNED * num_warmup
        free, log_ratio, is_leap = state.inner, 0.0, jnp.array(False)
        if (leaps := old.leaps) is not None:
            is_leap = (elapsed > 1) & ((step % 2 == 1) | ~is_tuning)
            free, log_ratio = select(is_leap, leaps.propose(leap_key, free), (free, 0.0))
        point = self.evaluate(state.position, free, first_key)
        chance = jnp.exp(jnp.minimum(point.log_density - state.log_density - log_ratio, 0))
        accept = jnp.where(is_leap, uniform(derive(leap_key, 0)) < chance, is_tuning)
        state = self._moved(state, point, free, accept)

        state = super().warm_up(key, state, step, num_warmup)
        tuning = select(is_tuning, state.tuning, old)
        if leaps is not None:
            first = Leaps.around(pool(state.inner, healthy, 0), first_root(tuning.factor))
            leaps = select(is_tuning, leaps.learn(state.inner, healthy, elapsed), leaps)
            leaps = leaps.scored(chance.astype(free.dtype), healthy & is_leap)
            tuning = tuning._replace(leaps=select(elapsed < 1, first, leaps))
        return state._replace(tuning=tuning)


class _Joint(_Marginal):
    """The position holds the parameters and a path, which only the filter changes."""

    def prior(self, position: PyTree) -> jax.Array:
        return super().prior(position["params"])

    def estimate(self, position: PyTree, key: Key) -> Point:
        params, (observations, inputs, _) = position["params"], self.panel.series(0)
        own = self.panel.own(params, 0)
        run, path = draw_lineage(key, self.settings, own, observations, inputs)
        value = jnp.where(run.status == 0, run.log_gains.sum(), -jnp.inf)
        return Point({"params": params, "path": path}, value, run.status)

    def start(self, position: PyTree, key: Key) -> State:
        if isinstance(position, dict) and position.keys() == {"params", "path"}:
            position = position["params"]
        params = FreeSpace(self.constraints["params"], position).position
        like = jax.eval_shape(lambda: self.estimate({"params": params}, key).position["path"])
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        state = super().start({"params": params, "path": blank}, key)
        point = self.evaluate(state.position, state.inner, clone_keys(key))
        return self._moved(state, point, state.inner, state.status == 0)
