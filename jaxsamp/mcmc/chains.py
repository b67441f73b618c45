"""Running a batch of chains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax import devices
from jaxsamp._jax.compiled import compiled, stage
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.indexing import take
from jaxsamp._jax.loops import iterate
from jaxsamp._jax.programs import is_tracing
from jaxsamp._jax.random import Key, as_key, derive, split_key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import as_count
from jaxsamp.core.status import Result, Status, first_failure, require_one
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, invalid_value, only_where, select
from jaxsamp.distributions import tree
from jaxsamp.mcmc import diagnostics
from jaxsamp.mcmc.batch import chain_axes, each_chain, has_tuning, resume_chains, start_chains
from jaxsamp.mcmc.foreign import as_kernel
from jaxsamp.mcmc.kernel import NO_GRADIENT, Kernel, State

# A chain with a block that accepts nothing in this many steps is stuck.
_STUCK_STEPS = 100


class ChainsState(Struct):
    """Where a batch of chains stopped. Pass it as `initial` to go on, with the tuning kept."""

    states: State
    step: jax.Array
    """How many steps each chain has taken in all."""

    @property
    def position(self) -> PyTree:
        """Each chain's position."""
        return self.states.position

    @property
    def status(self) -> jax.Array:
        """Each chain's status."""
        return self.states.status


class Chains(Result):
    """Draws from a batch of chains. A chain's draws are NaN from its failure on."""

    samples: PyTree
    """Positions, or what `record` returned, with axes (chain, draw, ...)."""
    acceptance_rate: jax.Array
    num_capped: jax.Array
    """How often a loop of each chain ended at its limit, which leaves the draws valid."""
    status: jax.Array
    failed_step: jax.Array
    """Each chain's first draw after its failure, or -1."""
    final: ChainsState

    _shown = ("samples", "acceptance_rate")

    def summary(self) -> diagnostics.Summary:
        """Estimates and diagnostics, which say in words if the chains have not mixed."""
        return diagnostics.summarize(self._draws(), self._outcome())

    def to_arviz(self) -> Any:
        """The draws as the posterior group of an ArviZ `DataTree`."""
        return diagnostics.to_arviz(self._draws())

    def _draws(self) -> PyTree:
        require_one(self, rank=1)
        return self.samples


def run_chains(
    key: Key,
    kernel: Any,
    initial: PyTree,
    *,
    num_samples: int,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    thin: int = 1,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool = False,
) -> Chains:
    """Warm up a batch of chains, freeze their tuning, and keep their draws.

    The chains are spread over every device and host. Memory follows the draws that are kept.

    Args:
        key: a random key. A run that goes on from `final` may use the same one.
        kernel: one of ours, or anything with BlackJAX's `init` and `step`.
        initial: one position, a distribution of starts, or an earlier result's `final`.
        num_samples: the draws to keep from each chain.
        num_chains: 4 by default, or as many as `final` has.
        num_warmup: the steps before the first draw: 1000 by default, or none from `final`.
        thin: the steps for each draw that is kept.
        record: what to keep of each position.
        progress: show a bar.
    """
    key, kernel, record = as_key(key), as_kernel(kernel), as_optional_function(record, "record")
    resumed = isinstance(initial, ChainsState)
    if resumed and initial.status.shape != (num_chains or initial.status.size,):
        raise ValueError(
            f"num_chains is {num_chains}, but `final` has {initial.status.shape} chains."
        )
    chains, warmup = (initial.status.size, 0) if resumed else (4, 1000)
    num_samples, thin = as_count(num_samples, "num_samples"), as_count(thin, "thin")
    plan = _Plan(
        num_chains=as_count(chains if num_chains is None else num_chains, "num_chains"),
        num_warmup=as_count(warmup if num_warmup is None else num_warmup, "num_warmup", 0),
        num_samples=num_samples,
        thin=thin,
        max_block=kernel.block_size,
        spread=not is_tracing() and len(devices.usable()) > 1,
    )
    if plan.num_warmup + plan.num_steps >= 2**31:
        raise ValueError("A chain can take at most 2**31 - 1 steps.")
    initial = initial if resumed else tree.as_parts(initial)

    def run() -> Chains:
        samples, tally = _begin(key, kernel, initial, record, plan=plan)
        advance = stage(_advance, key, kernel, record, plan=plan)
        if plan.spread:
            samples, tally = devices.everywhere((samples, tally))
        ticks = plan.num_warmup + plan.num_blocks * plan.block
        samples, tally = iterate(advance, samples, tally, ticks, progress, plan.block)
        if plan.spread:
            samples, tally = devices.here((samples, tally))
        return Chains(samples, *_finish(tally, plan=plan))

    return without_gradient(run, NO_GRADIENT)


class _Plan(NamedTuple):
    num_chains: int
    num_warmup: int
    num_samples: int
    thin: int
    max_block: int
    spread: bool

    @property
    def num_steps(self) -> int:
        return self.num_samples * self.thin

    @property
    def num_blocks(self) -> int:
        return -(-self.num_steps // self.max_block)

    @property
    def block(self) -> int:
        return -(-self.num_steps // self.num_blocks)


class _Tally(NamedTuple):
    states: State
    first_step: jax.Array
    accepted: jax.Array
    num_capped: jax.Array
    num_sound: jax.Array
    """How many steps after warm-up came before any failure."""


@compiled
def _begin(
    key: Key, kernel: Kernel, initial: PyTree, record: Any, *, plan: _Plan
) -> tuple[PyTree, _Tally]:
    keys = split_key(key, plan.num_chains)
    if isinstance(initial, ChainsState):
        states = resume_chains(kernel, initial.states, keys)
        first = initial.step
    else:
        states, first = start_chains(kernel, initial, keys), jnp.zeros((), jnp.int32)
    draws = jax.eval_shape(jax.vmap(lambda x: _kept(record, x)), states.position)
    shape = plan.num_chains, plan.num_samples
    samples = jax.tree.map(
        lambda x: jnp.full(shape + x.shape[1:], invalid_value(x.dtype), x.dtype), draws
    )
    counts = jnp.zeros(plan.num_chains, jnp.int32)
    return samples, _Tally(
        states, first, jnp.zeros((plan.num_chains, kernel.num_blocks())), counts, counts
    )


def _kept(record: Any, position: PyTree) -> PyTree:
    return position if record is None else jax.tree.map(jnp.asarray, record(position))


def _advance(
    key: Key,
    kernel: Kernel,
    record: Any,
    samples: PyTree,
    tally: _Tally,
    start: jax.Array,
    stop: jax.Array,
    *,
    plan: _Plan,
) -> tuple[PyTree, _Tally]:
    """Take the warm-up steps, and the blocks of later steps, that begin from `start` to `stop`."""
    families = 1 + jnp.arange(plan.num_chains)  # of each chain's keys; the starts took family 0
    if plan.spread:
        axes = chain_axes(tally.states)
        samples, families = devices.split((samples, families))
        states = jax.tree.map(
            lambda axis, x: x if axis is None else devices.split(x),
            axes,
            tally.states,
            is_leaf=lambda x: x is None,
        )
        tally = tally._replace(states=states)

    def warm_up(step: jax.Array, states: State) -> State:
        def one(key: Key, state: State) -> tuple[State, None]:
            return kernel.warm_up(key, state, step, plan.num_warmup), None

        return each_chain(one, derive(key, tally.first_step + step, families), states)[0]

    # With nothing to tune, warm-up is blocks that keep nothing, numbered up to -1. That is faster,
    # and half as much to compile.
    num_idle = 0 if has_tuning(tally.states) else plan.num_warmup
    is_even = plan.num_steps % plan.block == num_idle % plan.block == 0

    def take_block(number: jax.Array, carry: tuple[PyTree, _Tally]) -> tuple[PyTree, _Tally]:
        samples, tally = carry
        done = jnp.maximum(number * plan.block, -num_idle)
        count = jnp.minimum((number + 1) * plan.block, plan.num_steps) - done
        num_live = jnp.where(number >= 0, count, 0)
        live = jnp.arange(plan.block) < num_live
        kept = plan.thin - 1 - done % plan.thin + jnp.arange(0, plan.block, plan.thin)

        numbers = tally.first_step + plan.num_warmup + done + jnp.arange(plan.block)

        def one(keys: Key, state: State) -> tuple[State, Any]:
            state, steps = kernel.steps(keys, None if is_even else count, state)
            sound = live & (steps.statuses == 0)
            positions, valid = steps.positions, sound
            if plan.thin > 1:
                positions, valid = take((positions, valid), jnp.minimum(kept, plan.block - 1))
            draws = only_where(valid, jax.vmap(lambda x: _kept(record, x))(positions))
            counted = (
                steps.infos.block_rates,
                steps.infos.num_capped,
                jnp.ones(plan.block, jnp.int32),
            )
            return state, (draws, *(select(sound, x, 0).sum(0, x.dtype) for x in counted))

        states, (draws, *sums) = each_chain(
            one, derive(key, numbers, families[:, None]), tally.states
        )
        rows = jnp.where(kept < num_live, (done + kept) // plan.thin, plan.num_samples)
        samples = jax.tree.map(lambda a, b: a.at[:, rows].set(b, mode="drop"), samples, draws)
        return samples, _Tally(states, tally.first_step, *map(jnp.add, tally[2:], sums))

    def first_block(tick: jax.Array) -> jax.Array:
        """The number of the first block that begins at this tick or later."""
        ahead = jnp.maximum(tick - plan.num_warmup, -num_idle)
        return jnp.where(ahead == -num_idle, ahead // plan.block, -(-ahead // plan.block))

    if plan.num_warmup > num_idle:
        warmed = lax.fori_loop(start, jnp.minimum(stop, plan.num_warmup), warm_up, tally.states)
        tally = tally._replace(states=warmed)
    result = lax.fori_loop(first_block(start), first_block(stop), take_block, (samples, tally))
    return devices.gather(result) if plan.spread else result


@compiled
def _finish(tally: _Tally, *, plan: _Plan) -> tuple[Any, ...]:
    status = tally.states.status
    rate = only_where(status == 0, tally.accepted.mean(1) / plan.num_steps)
    stuck = (tally.accepted == 0).any(1) & (plan.num_steps >= _STUCK_STEPS)
    failed_step = jnp.where(status == 0, -1, tally.num_sound // plan.thin)
    final = ChainsState(tally.states, tally.first_step + plan.num_warmup + plan.num_steps)
    return rate, tally.num_capped, first_failure({Status.STUCK: stuck}, status), failed_step, final
