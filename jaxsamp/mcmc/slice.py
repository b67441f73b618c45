"""Slice sampling with stepping out and shrinkage (Neal, 2003), one direction after another.

Nested loops under `vmap` would make every chain wait for the slowest at each stage. Here a chain is
a state machine that evaluates the density once a turn, whatever stage it has reached.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.fusion import materialize
from jaxsamp._jax.indexing import put, take
from jaxsamp._jax.loops import while_any
from jaxsamp._jax.random import Key, uniform, uniform_at
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_count, as_lengths
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Status
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree, select, strongly_typed
from jaxsamp.mcmc.adaptation import Lesson, Stage, Tuning, column
from jaxsamp.mcmc.continuous import Continuous
from jaxsamp.mcmc.kernel import Info, Kernel, State, Steps, info, totals

# The stage counts a chain's turns of shrinkage, from zero; these come before.
_FRESH, _LEFT, _RIGHT = -3, -2, -1
_MAX_SHRINKS, _MAX_STEPS_IN_WARM_UP = 100, 8
# On a normal target, a bracket of this many typical jumps takes the fewest evaluations.
_JUMPS = 5.5


def slice_sampler(
    log_density: LogDensity,
    *,
    width: PyTree = 1.0,
    max_steps: int = 100,
    constraints: PyTree = None,
) -> Kernel:
    """Slice sampling (Neal, 2003): a kernel that needs no gradient and no setting.

    A step moves along each of as many directions as there are variables. They begin as the axes.
    Warm-up learns directions in which the target is uncorrelated, and a width for each; above 100
    variables, only the widths.

    Args:
        log_density: a function of one position. It need not be normalised.
        width: the first bracket's, on the unconstrained scale, as a number or a pytree prefix.
            Warm-up replaces it.
        max_steps: the most steps out, on both sides together. Reaching it leaves the step valid,
            and is counted in `num_capped`.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
    """
    log_density, max_steps = (
        as_function(log_density, "log_density"),
        as_count(max_steps, "max_steps", 0),
    )
    return Slice(log_density, constraints, as_lengths(width, "width"), max_steps)


class _Directions(Tuning):
    """An axis sometimes stands in for a column of `factor`, the more often the better it serves.

    Along the tail of one heavy-tailed variable, a direction that is slightly off gets nowhere.
    """

    widths: jax.Array
    """The first bracket's along each axis."""
    chances: jax.Array


class _Machine(NamedTuple):
    """Places along a line are measured from `free`, in widths."""

    free: jax.Array
    log_density: jax.Array
    log: jax.Array
    """Each step's last vector, and then the latest invalid one, each with its log density."""
    moved: jax.Array
    """How far the latest update in each direction went."""
    low: jax.Array
    high: jax.Array
    spare: jax.Array
    """The steps out that are left on this side."""
    update: jax.Array
    """How many directions have been updated, over all the steps."""
    stage: jax.Array
    num_capped: jax.Array
    num_proposals: jax.Array
    num_invalid: jax.Array


class Slice(Continuous):
    """See `slice_sampler`."""

    width: PyTree
    max_steps: int = static()

    def first_lengths(self, space: FreeSpace) -> jax.Array:
        return space.per_coordinate(self.width)

    def tuning(self, factor: jax.Array) -> Tuning:
        if factor.ndim == 1:
            return Tuning(factor)
        sds = jnp.linalg.norm(factor, axis=1)
        # Each variable's sd given the others, as a share of its whole sd.
        shares = jnp.nan_to_num(1 / jnp.linalg.norm(jnp.linalg.inv(factor / sds[:, None]), axis=0))
        return _Directions(factor, shares * sds, shares**2 / 2)

    def noise(self, key: Key, state: State) -> jax.Array:
        # For each direction: the slice's depth, the bracket's place, the split of the steps out,
        # and whether to take the axis.
        return uniform(key, (4, len(state.inner)), state.inner.dtype)

    def move(self, noise: jax.Array, state: State) -> tuple[State, Info]:
        state, _, happened, _ = self._run(noise[None], 1, state, state.tuning)
        return state, happened._replace(stats={"lp": state.log_density})

    def steps(self, keys: Key, count: Any, state: State) -> tuple[State, Steps]:
        noise = jax.vmap(self.noise, (0, None))(keys, state)
        count = len(keys) if count is None else count
        state, positions, sums, _ = self._run(noise, count, state, state.tuning)
        return state, Steps(positions, sums.stats, totals(sums, count * (state.status == 0)))

    def explore(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        # The batch waits for its slowest chain, and a bracket that is too short soon grows.
        kernel = self._replace(max_steps=min(self.max_steps, _MAX_STEPS_IN_WARM_UP))
        noise = self.noise(key, state)[None]
        state, *_, moved = kernel._run(noise, 1, state, Tuning(state.search.factor))
        return state, Lesson(moved, 0.3 * jnp.log(_JUMPS * jnp.maximum(jnp.abs(moved), 1e-4)))

    def _run(
        self, noise: jax.Array, count: Any, state: State, tuning: Tuning
    ) -> tuple[State, PyTree, Info, jax.Array]:
        """`count` steps: their positions, their summed `Info`, and how far the last one went."""
        num_steps, size = len(noise), len(state.inner)
        depth, place, split, choice = jnp.moveaxis(noise, 1, 0)
        factor, lines = tuning.factor, jnp.broadcast_to(jnp.arange(size), depth.shape)
        if isinstance(tuning, _Directions):
            factor = jnp.hstack([factor, jnp.diag(tuning.widths)])
            lines += size * (choice < tuning.chances)
        plans = jnp.stack([lines, jnp.log(depth), place, split], -1).reshape(-1, 4)
        # A constant density is still sampled, so that its caps can be seen.
        is_live = (state.status == 0) | (state.status == Status.IMPROPER_DENSITY.value)
        num_updates = jnp.where(is_live, count * size, 0)

        def turn(machine: _Machine) -> _Machine:
            plan = take(plans, jnp.minimum(machine.update, num_steps * size - 1))
            return self._turn(state.position, factor, machine, machine.update < num_updates, *plan)

        zero, none = jnp.zeros((), depth.dtype), jnp.int32(0)
        machine = _Machine(
            free=state.inner,
            log_density=state.log_density,
            log=jnp.tile(jnp.append(state.inner, state.log_density), (num_steps + 1, 1)),
            moved=jnp.zeros_like(state.inner),
            low=zero,
            high=zero,
            spare=zero,
            update=none,
            stage=none + _FRESH,
            num_capped=none,
            num_proposals=none,
            num_invalid=none,
        )
        machine = while_any(lambda m: m.update < num_updates, turn, strongly_typed(machine))

        vectors, last_invalid = jnp.split(
            machine.log[:, :-1].astype(state.inner.dtype), [num_steps]
        )
        constrain = FreeSpace(self.constraints, state.position).constrain
        rates = (vectors != jnp.concatenate([state.inner[None], vectors[:-1]])).mean(1)
        sums = info(
            rates.sum(where=jnp.arange(num_steps) < count),
            machine.num_capped,
            num_proposals=machine.num_proposals,
            num_invalid=machine.num_invalid,
            lp=machine.log[:-1, -1],
        )
        invalid_at = constrain(last_invalid[0])
        new = state._replace(
            position=constrain(machine.free),
            log_density=machine.log_density,
            inner=machine.free,
            invalid_at=select(machine.num_invalid > 0, invalid_at, state.invalid_at),
        )
        return new, jax.vmap(constrain)(vectors), sums, machine.moved

    def _turn(
        self,
        like: PyTree,
        factor: jax.Array,
        machine: _Machine,
        going: jax.Array,
        line: jax.Array,
        log_depth: jax.Array,
        place: jax.Array,
        split: jax.Array,
    ) -> _Machine:
        """One evaluation. A chain that is not `going` changes nothing that is read again."""
        size = len(machine.free)
        step, direction = (f(machine.update, jnp.int32(size)) for f in (lax.div, lax.rem))
        leftward = jnp.minimum(jnp.floor(split * (self.max_steps + 1)), self.max_steps)
        fresh = machine.stage == _FRESH
        stage = jnp.where(fresh, _LEFT, machine.stage)
        low = jnp.where(fresh, -place, machine.low)
        high = jnp.where(fresh, 1 - place, machine.high)
        spare = jnp.where(fresh, leftward, machine.spare)

        left, right, shrinking = stage == _LEFT, stage == _RIGHT, stage >= 0
        give_up = stage >= _MAX_SHRINKS
        within = jnp.where(give_up, 0, low + (high - low) * uniform_at(split, place, stage))
        trial = jnp.where(left, low, jnp.where(right, high, within))
        trial = materialize(trial, low)[0]  # or each of its many readers would hash again
        tried = machine.free + trial * column(factor, line.astype(jnp.int32))
        point = self.evaluate(like, tried)
        inside = point.log_density - machine.log_density > log_depth

        widen = ~shrinking & inside & (spare > 0)
        done, invalid = going & ((shrinking & inside) | give_up), going & (point.status != 0)
        row = jnp.where(invalid, len(machine.log) - 1, jnp.where(done, step, len(machine.log)))
        return _Machine(
            free=jnp.where(done, tried, machine.free),
            log_density=jnp.where(done, point.log_density, machine.log_density),
            log=put(machine.log, row, jnp.append(tried, point.log_density)),
            moved=jnp.where(done & (jnp.arange(size) == direction), trial, machine.moved),
            low=jnp.where(shrinking & (trial < 0), trial, low - (widen & left)),
            high=jnp.where(shrinking & (trial >= 0), trial, high + (widen & right)),
            spare=jnp.where(widen, spare - 1, self.max_steps - leftward),
            update=machine.update + done,
            stage=jnp.where(done | ~going, _FRESH, stage + ~widen),
            num_capped=machine.num_capped + (going & (give_up | (~shrinking & inside & ~widen))),
            num_proposals=machine.num_proposals + going,
            num_invalid=machine.num_invalid + invalid,
        )
