"""Slice sampling with stepping out and shrinkage (Neal, 2003), one coordinate after another.

Nested loops under `vmap` would make every chain wait for the slowest at each stage. Here a chain is
a state machine that evaluates the density once a turn, whatever stage it has reached.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import put, take
from jaxsamp._jax.loops import any_in_batch
from jaxsamp._jax.random import Key, uniform, uniform_at
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_count, as_lengths
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree, first_row, strongly_typed
from jaxsamp.mcmc.batch import pool
from jaxsamp.mcmc.continuous import Continuous, too_far
from jaxsamp.mcmc.kernel import Info, Kernel, Shared, State, Steps, info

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
    log_density, max_steps = (
        as_function(log_density, "log_density"),
        as_count(max_steps, "max_steps", 0),
    )
    return _Slice(log_density, constraints, as_lengths(width, "width"), max_steps)


class _Widths(Shared):
    """The first bracket's width for each coordinate."""

    widths: jax.Array


class _Machine(NamedTuple):
    free: jax.Array
    """The vector, with the last value tried in the coordinate that is being updated."""
    log: jax.Array
    """The value that each update ended with."""
    current: jax.Array
    log_density: jax.Array
    low: jax.Array
    high: jax.Array
    spare: jax.Array
    """The steps out that are left on this side."""
    update: jax.Array
    """How many coordinates have been updated, over all the steps."""
    stage: jax.Array
    capped: jax.Array
    status: jax.Array


class _Slice(Continuous):
    """See `slice_sampler`."""

    width: PyTree
    max_steps: int = static()

    def first_tuning(self, space: FreeSpace) -> _Widths:
        return _Widths(space.ravel(self.width))

    def noise(self, key: Key, state: State) -> jax.Array:
        # For each coordinate: the slice's depth, the bracket's place, and the split of the steps.
        return uniform(key, (3, len(state.inner)), state.inner.dtype)

    def move(self, noise: jax.Array, state: State) -> tuple[State, Info]:
        state, steps = self._run(noise[None], 1, state)
        return state, first_row(steps.infos)

    def steps(self, keys: Key, count: Any, state: State) -> tuple[State, Steps]:
        noise = jax.vmap(self.noise, (0, None))(keys, state)
        return self._run(noise, len(keys) if count is None else count, state)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        new = super().warm_up(key, state, step, num_warmup)
        widths = state.tuning.widths
        # Three times the mean jump is about the width of a slice.
        seen = pool(3 * jnp.abs(new.inner - state.inner), new.status == 0, widths)
        weight = 1 / (4 + jnp.maximum(step - num_warmup // 2, 0).astype(widths.dtype))
        widths = jnp.where(seen > 0, widths + weight * (seen - widths), widths)
        improper = (widths > too_far(widths.dtype)).any()
        status = first_failure({Status.IMPROPER_DENSITY: improper}, new.status)
        return new._replace(tuning=_Widths(widths), status=status)

    def _run(self, noise: jax.Array, count: Any, state: State) -> tuple[State, Steps]:
        num_steps, size = len(noise), len(state.inner)
        depth, place, split = jnp.moveaxis(noise, 1, 0).reshape(3, -1)
        plans = jnp.log(depth), place, split

        def going(machine: _Machine) -> jax.Array:
            return (machine.update < count * size) & (machine.status == 0)

        def turn(machine: _Machine) -> _Machine:
            plan = take(plans, jnp.minimum(machine.update, num_steps * size - 1))
            return self._turn(state, machine, going(machine), *plan)

        zero, none = jnp.zeros((), depth.dtype), jnp.int32(0)
        # A constant density is still sampled, so that its caps can be seen.
        status = jnp.where(state.status == Status.IMPROPER_DENSITY.value, 0, state.status)
        machine = _Machine(
            free=state.inner,
            log=jnp.zeros_like(depth),
            current=zero,
            log_density=state.log_density,
            low=zero,
            high=zero,
            spare=zero,
            update=none,
            stage=none + _FRESH,
            capped=none,
            status=status,
        )
        machine = lax.while_loop(lambda m: any_in_batch(going(m)), turn, strongly_typed(machine))

        vectors = jnp.concatenate([state.inner[None], machine.log.reshape(num_steps, size)])
        finished, numbers = machine.update // size, jnp.arange(num_steps)
        status = either(state.status, machine.status)
        constrain = FreeSpace(self.constraints, state.position).constrain
        free = vectors[finished]
        # The caps of a whole block are put down to its first step.
        infos = info((vectors[1:] != vectors[:-1]).mean(1), machine.capped * (numbers == 0))
        statuses = jnp.where(numbers < finished, state.status, status)
        new = State(constrain(free), status, machine.log_density, state.tuning, free)
        return new, Steps(jax.vmap(constrain)(vectors[1:]), statuses, infos)

    def _turn(
        self,
        state: State,
        machine: _Machine,
        going: jax.Array,
        log_depth: jax.Array,
        place: jax.Array,
        split: jax.Array,
    ) -> _Machine:
        """One evaluation. A chain that is not `going` changes nothing that is read again."""
        coordinate = lax.rem(machine.update, jnp.int32(len(machine.free)))
        width = take(state.tuning.widths, coordinate)
        leftward = jnp.minimum(jnp.floor(split * (self.max_steps + 1)), self.max_steps)
        fresh = machine.stage == _FRESH
        current = jnp.where(fresh, take(machine.free, coordinate), machine.current)
        stage = jnp.where(fresh, _LEFT, machine.stage)
        low = jnp.where(fresh, current - width * place, machine.low)
        high = jnp.where(fresh, current + width * (1 - place), machine.high)
        spare = jnp.where(fresh, leftward, machine.spare)

        left, right, shrinking = stage == _LEFT, stage == _RIGHT, stage >= 0
        give_up = stage >= _MAX_SHRINKS
        within = jnp.where(give_up, current, low + (high - low) * uniform_at(split, place, stage))
        trial = jnp.where(left, low, jnp.where(right, high, within))
        free = put(machine.free, coordinate, trial)
        point = self.evaluate(state.position, free)
        inside = point.log_density - machine.log_density > log_depth

        widen = ~shrinking & inside & (spare > 0)
        done = going & ((shrinking & inside) | give_up) & (point.status == 0)
        return _Machine(
            free=free,
            log=put(machine.log, machine.update, trial),
            current=current,
            log_density=jnp.where(done, point.log_density, machine.log_density),
            low=jnp.where(shrinking & (trial < current), trial, low - width * (widen & left)),
            high=jnp.where(shrinking & (trial >= current), trial, high + width * (widen & right)),
            spare=jnp.where(widen, spare - 1, self.max_steps - leftward),
            update=machine.update + done,
            stage=jnp.where(done | ~going, _FRESH, stage + ~widen),
            capped=machine.capped + (going & (give_up | (~shrinking & inside & ~widen))),
            status=jnp.where(going, point.status, machine.status),
        )
