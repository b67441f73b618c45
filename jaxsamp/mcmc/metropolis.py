"""Random-walk Metropolis."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, derive, integers, normal
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_lengths
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.trees import LogDensity, PyTree, select
from jaxsamp.mcmc.adaptation import Lesson, Stage, column, combine
from jaxsamp.mcmc.batch import CHAINS
from jaxsamp.mcmc.continuous import Continuous
from jaxsamp.mcmc.kernel import Info, Kernel, State, info

_MAX_MOVES = 64
# The best steps are this many sds, over the root of the number of variables that move.
_STEP = 2.38
# Along one line, steps of exactly that length are accepted about this often.
_LINE_RATE = 0.25


def metropolis(
    log_density: LogDensity, *, step_size: PyTree = None, constraints: PyTree = None
) -> Kernel:
    """Random-walk Metropolis (Metropolis and others, 1953): a kernel that proposes normal steps.

    Args:
        log_density: a function of one position. It need not be normalised.
        step_size: the steps' sd on the unconstrained scale, as a number or a pytree prefix. By
            default, warm-up learns their scale and covariance from all the chains. A warm-up step
            is then up to 64 moves.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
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

    def first_lengths(self, space: FreeSpace) -> jax.Array | None:
        if self.step_size is not None:
            return None
        return space.per_coordinate(_STEP / math.sqrt(space.size))

    def sweep_length(self, state: State) -> int:
        return min(3 * len(state.inner), 100)

    def noise(self, key: Key, state: State) -> _Noise:
        noise = self._white_noise(key, state)
        if self.step_size is not None:
            sizes = FreeSpace(self.constraints, state.position).per_coordinate(self.step_size)
            return noise._replace(jump=sizes * noise.jump)
        return noise._replace(jump=combine(state.tuning.factor, noise.jump))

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
        invalid = point.status != 0
        state = select(accept, new, state)._replace(
            invalid_at=select(invalid, point.position, state.invalid_at)
        )
        chance = jnp.exp(jnp.minimum(log_ratio, 0)).astype(free.dtype)
        return state, info(accept, num_invalid=invalid, lp=state.log_density), chance

    def pace(self, size: int) -> float:
        return min(0.3 * _moves_together(size) / size, 1)

    def reach(self, size: int) -> float:
        return math.sqrt(size)

    def explore(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        """Alone, a chain moves along one column at a time, which finds lengths of any ratio."""
        size, own, shared = len(state.inner), state.search.factor, state.tuning.factor
        # One lucky estimate of the density would reject many moves, and so shrink their columns.
        lines = 2 * size if state.log_prior is None else -(-size // 6)
        alone = stage.is_alone
        moves = jnp.where(alone, min(lines, _MAX_MOVES), _moves_together(size))
        first = integers(key, (), size)

        def move(number: jax.Array, carry: tuple[State, Lesson]) -> tuple[State, Lesson]:
            state, (moved, growth) = carry
            noise = self._white_noise(derive(key, number), state)
            index = (first + number) % size
            chosen = jnp.arange(size) == index
            along = chosen * jnp.sign(noise.jump) * self.reach(size) * jnp.exp(growth)
            jump = jnp.where(alone, along.sum() * column(own, index), combine(shared, noise.jump))
            state, happened, chance = self.attempt(noise._replace(jump=jump), state)
            moved += happened.acceptance_rate * jnp.where(alone, along, noise.jump)
            error = (chance - 0.234 - 0.2 / size) / (3 * _moves_together(size))
            growth += jnp.where(alone, chosen * (chance - _LINE_RATE), error)
            return state, Lesson(moved, growth)

        zeros = jnp.zeros_like(state.inner)
        return lax.fori_loop(0, moves, move, (state, Lesson(zeros, zeros)))


def _moves_together(size: int) -> int:
    """The moves in a warm-up step. The moves that a covariance needs grow as `size` squared."""
    return min(max(size**2 // (2 * lax.axis_size(CHAINS)), 1), _MAX_MOVES)
