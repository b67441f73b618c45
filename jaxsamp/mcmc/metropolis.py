"""Random-walk Metropolis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, clone_keys, derive, normal, split_key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_lengths
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.matrices import apply
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, select
from jaxsamp.mcmc import adaptation, recovery
from jaxsamp.mcmc.adaptation import Walk
from jaxsamp.mcmc.continuous import Continuous, too_far
from jaxsamp.mcmc.kernel import Info, Kernel, State, info


def metropolis(
    log_density: LogDensity, *, step_size: PyTree = None, constraints: PyTree = None
) -> Kernel:
    """A kernel that proposes normal steps.

    Args:
        log_density: a function of one position. It need not be normalised.
        step_size: the steps' sd on the unconstrained scale, as a number or a pytree prefix. By
            default, warm-up learns their scale and covariance from all the chains. A warm-up step
            is then up to 64 moves, when there are many variables and few chains.
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
    """
    return Metropolis(
        as_function(log_density, "log_density"), constraints, as_lengths(step_size, "step_size")
    )


class _Noise(NamedTuple):
    jump: jax.Array
    log_uniform: jax.Array
    key: Key


class Metropolis(Continuous):
    """See `metropolis`."""

    step_size: PyTree

    def first_tuning(self, space: FreeSpace) -> Walk | None:
        return (
            adaptation.first_walk(space.unconstrain(space.position))
            if self.step_size is None
            else None
        )

    def start(self, position: PyTree, key: Key) -> State:
        state = super().start(position, key)
        return state if state.tuning is None else state._replace(leap=jnp.zeros_like(state.inner))

    def sweep_length(self, state: State) -> int:
        return min(3 * len(state.inner), 100)

    def noise(self, key: Key, state: State) -> _Noise:
        noise = self._white_noise(key, state)
        if self.step_size is not None:
            sizes = FreeSpace(self.constraints, state.position).ravel(self.step_size)
            return noise._replace(jump=sizes * noise.jump)
        factor = state.tuning.factor
        return noise._replace(
            jump=factor * noise.jump if factor.ndim == 1 else apply(factor, noise.jump)
        )

    def _white_noise(self, key: Key, state: State) -> _Noise:
        # Half the sum of two squared normals is exponential, which saves deriving a second key.
        z = normal(key, (len(state.inner) + 2,), state.inner.dtype)
        return _Noise(z[2:], -(z[0] ** 2 + z[1] ** 2) / 2, derive(key, 0))

    def move(self, noise: _Noise, state: State) -> tuple[State, Info]:
        return self.attempt(noise, state)[:2]

    def attempt(self, noise: _Noise, state: State) -> tuple[State, Info, jax.Array]:
        """A step, with the probability that it had of being accepted."""
        free = state.inner + noise.jump
        point = self.evaluate(state.position, free, noise.key)
        log_ratio = point.log_density - state.log_density
        accept = noise.log_uniform < log_ratio
        new = state._replace(position=point.position, log_density=point.log_density, inner=free)
        status = either(state.status, point.status)
        chance = jnp.exp(jnp.minimum(log_ratio, 0)).astype(free.dtype)
        return select(accept, new, state)._replace(status=status), info(accept), chance

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        if self.step_size is not None:
            return super().warm_up(key, state, step, num_warmup)
        num_moves = adaptation.num_moves(len(state.inner))
        leader = recovery.find_leader(state)

        def move(state: State, given: tuple[jax.Array, _Noise]) -> tuple[State, None]:
            number, noise = clone_keys(given)
            plan = adaptation.Plan(state.tuning, step, num_warmup, number)
            is_detour, detour = recovery.detour(state, leader, plan)
            jump = jnp.where(is_detour, detour, plan.jump(noise.jump))
            new, _, chance = self.attempt(noise._replace(jump=jump), state)
            walk = plan.rescaled(chance, (new.status == 0) & ~is_detour)
            return new._replace(tuning=walk, leap=recovery.leap_after(state, new, plan)), None

        noise = jax.vmap(self._white_noise, (0, None))(split_key(key, num_moves), state)
        state = lax.scan(move, state, (jnp.arange(num_moves), noise))[0]
        plan = adaptation.Plan(state.tuning, step, num_warmup, 0)
        walk = plan.reshaped(state.inner, state.status == 0)
        improper = ~(jnp.abs(walk.factor) < too_far(walk.factor.dtype)).all()
        status = first_failure({Status.IMPROPER_DENSITY: improper}, state.status)
        return state._replace(tuning=walk, status=status)
