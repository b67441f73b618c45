"""Slice sampling with stepping out and shrinkage (Neal, 2003), one coordinate after another.

Nested loops under `vmap` would make every chain wait for the slowest at each stage. Here a chain is
a state machine that evaluates the density once a turn, whatever stage it has reached.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.core.arrays import PyTree, as_count, select
from jaxsamp.core.compiled import hold
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.indexing import take
from jaxsamp.core.loops import any_in_batch, firm
from jaxsamp.core.random import Key, uniform, uniform_at
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.struct import static
from jaxsamp.mcmc.continuous import Continuous, as_lengths, too_far
from jaxsamp.mcmc.kernel import Info, Kernel, LogDensity, Shared, State, Steps, info, pool

# The stage counts a chain's turns of shrinkage, from zero; these come before.
_FRESH, _LEFT, _RIGHT = -3, -2, -1
_MAX_SHRINKS = 100


def slice_sampler(
    log_density: LogDensity,
    *,
    width: PyTree = 1.0,
    max_steps: int = 100,
    constraints: PyTree = None,
) -> Kernel:
    """A kernel that needs no tuning and no gradient. A step updates each coordinate in turn.

    Args:
        log_density: a function of one position. It need not be normalised.
        width: the first bracket's, on the unconstrained scale, as a number or a pytree prefix.
            Warm-up replaces it with one that it learns for each coordinate.
        max_steps: the most steps out, on both sides together. Reaching it leaves the step valid,
            and is counted in `num_capped`.
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
    """
    log_density, max_steps = hold(log_density, "log_density"), as_count(max_steps, "max_steps", 0)
    return Slice(log_density, constraints, as_lengths(width, "width"), max_steps)


class Widths(Shared):
    """The first bracket's width for each coordinate."""

    widths: jax.Array


class _Machine(NamedTuple):
    free: jax.Array
    log_density: jax.Array
    update: jax.Array
    """How many coordinates have been updated, over all the steps."""
    stage: jax.Array
    low: jax.Array
    high: jax.Array
    spare: jax.Array
    """The steps out that are left on this side."""
    capped: jax.Array
    status: jax.Array


class Slice(Continuous):
    """See `slice_sampler`."""

    width: PyTree
    max_steps: int = static()

    def first_tuning(self, space: FreeSpace) -> Widths:
        return Widths(space.ravel(self.width))

    def noise(self, key: Key, state: State) -> jax.Array:
        # For each coordinate: the slice's depth, the bracket's place, and the split of the steps.
        return uniform(key, (4, len(state.inner)), state.inner.dtype)

    def move(self, noise: jax.Array, state: State) -> tuple[State, Info]:
        state, steps = self._run(noise[None], 1, state)
        return state, jax.tree.map(lambda x: x[0], steps.infos)

    def steps(self, keys: Key, count: Any, state: State) -> tuple[State, Steps]:
        noise = jax.vmap(self.noise, (0, None))(keys, state)
        return self._run(noise, len(keys) if count is None else count, state)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        new = super().warm_up(key, state, step, num_warmup)
        widths = state.tuning.widths  # type: ignore[union-attr]
        # Three times the mean jump is about the width of a slice.
        seen = pool(3 * jnp.abs(new.inner - state.inner), new.status == 0, widths)
        weight = 1 / (4 + jnp.maximum(step - num_warmup // 2, 0).astype(widths.dtype))
        widths = jnp.where(seen > 0, widths + weight * (seen - widths), widths)
        improper = (widths > too_far(widths.dtype)).any()
        status = first_failure({Status.IMPROPER_DENSITY: improper}, new.status)
        return new._replace(tuning=Widths(widths), status=status)

    def _run(self, noise: jax.Array, count: Any, state: State) -> tuple[State, Steps]:
        num_steps, size = len(noise), len(state.inner)
        total = num_steps * size
        depth, place, split, seed = jnp.moveaxis(noise, 1, 0).reshape(4, total)
        leftward = jnp.minimum(jnp.floor(split * (self.max_steps + 1)), self.max_steps)
        widths = jnp.tile(state.tuning.widths, num_steps)  # type: ignore[union-attr]
        plans = jnp.stack([jnp.log(depth), place, leftward, seed, widths], -1)

        def going(machine: _Machine) -> jax.Array:
            # A constant density is still sampled, so that its caps can be seen.
            sound = (machine.status == 0) | (machine.status == Status.IMPROPER_DENSITY.value)
            return (machine.update < count * size) & sound

        def turn(carry: tuple[_Machine, jax.Array]) -> tuple[_Machine, jax.Array]:
            machine, log = carry
            plan = take(plans, jnp.minimum(machine.update, total - 1))
            new, value = self._turn(state.position, machine, *plan)
            slot = jnp.where(going(machine), machine.update, total)
            entry = jnp.stack([value, new.capped.astype(value.dtype)])
            log = log.at[slot].set(entry, mode="promise_in_bounds", wrap_negative_indices=False)
            return select(going(machine), new, machine), log

        zero, count_zero = jnp.zeros((), state.inner.dtype), jnp.int32(0)
        machine = _Machine(
            state.inner,
            state.log_density,
            count_zero,
            jnp.int32(_FRESH),
            zero,
            zero,
            zero,
            count_zero,
            state.status,
        )
        carry = firm(machine), jnp.zeros((total + 1, 2), zero.dtype)
        machine, log = lax.while_loop(lambda c: any_in_batch(going(c[0])), turn, carry)

        vectors, capped = jnp.moveaxis(log[:total].reshape(num_steps, size, 2), -1, 0)
        moved = vectors != jnp.concatenate([state.inner[None], vectors[:-1]])
        constrain = FreeSpace(self.constraints, state.position).constrain
        statuses = jnp.where(
            jnp.arange(num_steps) < machine.update // size, state.status, machine.status
        )
        new = State(
            constrain(machine.free), machine.status, machine.log_density, state.tuning, machine.free
        )
        return new, Steps(
            jax.vmap(constrain)(vectors), statuses, info(moved.mean(1), capped.sum(1))
        )

    def _turn(
        self,
        like: PyTree,
        machine: _Machine,
        log_depth: jax.Array,
        place: jax.Array,
        leftward: jax.Array,
        seed: jax.Array,
        width: jax.Array,
    ) -> tuple[_Machine, jax.Array]:
        """One evaluation, and the coordinate's value after it."""
        chosen = jnp.arange(len(machine.free)) == machine.update % len(machine.free)
        current = jnp.where(chosen, machine.free, 0).sum()
        fresh = machine.stage == _FRESH
        stage = jnp.where(fresh, _LEFT, machine.stage)
        low = jnp.where(fresh, current - width * place, machine.low)
        high = jnp.where(fresh, current + width * (1 - place), machine.high)
        spare = jnp.where(fresh, leftward, machine.spare)

        left, right, shrinking = stage == _LEFT, stage == _RIGHT, stage >= 0
        within = low + (high - low) * uniform_at(seed, place, stage)
        trial = jnp.where(left, low, jnp.where(right, high, within))
        free = jnp.where(chosen, trial, machine.free)
        point = self.evaluate(like, free)
        inside = point.log_density - machine.log_density > log_depth

        widen, accept = ~shrinking & inside & (spare > 0), shrinking & inside
        give_up = ~inside & (stage == _MAX_SHRINKS - 1)
        done = (accept | give_up) & (point.status == 0)
        return _Machine(
            free=jnp.where(accept, free, machine.free),
            log_density=jnp.where(accept, point.log_density, machine.log_density),
            update=machine.update + done,
            stage=jnp.where(done, _FRESH, stage + ~widen),
            low=jnp.where(shrinking & (trial < current), trial, low - width * (widen & left)),
            high=jnp.where(shrinking & (trial >= current), trial, high + width * (widen & right)),
            spare=jnp.where(widen, spare - 1, self.max_steps - leftward),
            capped=machine.capped * ~fresh + (give_up | (~shrinking & inside & ~widen)),
            status=jnp.where(machine.status != 0, machine.status, point.status),
        ), jnp.where(accept, trial, current)
