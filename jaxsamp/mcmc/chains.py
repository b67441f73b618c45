"""Running a batch of chains."""

import functools
import math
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
from jaxsamp._jax.random import Key, as_key, derive, split_key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import as_count, as_rows, leading_size
from jaxsamp.core.resolution import require_resolved_floats
from jaxsamp.core.trees import PyTree, only_where
from jaxsamp.distributions import tree
from jaxsamp.mcmc.batch import chain_axes, each_chain, has_tuning, resume_chains, start_chains
from jaxsamp.mcmc.foreign import as_kernel
from jaxsamp.mcmc.kernel import NO_GRADIENT, Kernel, State, Totals
from jaxsamp.mcmc.result import Chains, ChainsState, conclude

_LANES = 8
_ONE_EACH = "With per_chain=True, give every variable a row for each chain."


def run_chains(
    key: Key,
    kernel: Any,
    initial: PyTree,
    *,
    num_samples: int,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    per_chain: bool = False,
    thin: int = 1,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool = False,
) -> Chains:
    """Warm up a batch of chains, freeze their tuning, and keep their draws.

    The chains are spread over every device and host. Memory follows the draws that are kept. The
    status is `NOT_MIXED` if split R-hat (Gelman and Rubin, 1992) says that the chains disagree.

    Args:
        key: a random key. A run that goes on from `final` may use the same one.
        kernel: one of ours, or anything with BlackJAX's `init` and `step`.
        initial: one position, a distribution of starts, or an earlier result's `final`.
        num_samples: the draws to keep from each chain.
        num_chains: 4 by default, or as many as `initial` has.
        num_warmup: the steps before the first draw: 1000 by default, or none from `final`.
        per_chain: `initial` is a start for each chain, along a leading axis or in a list.
        thin: the steps for each draw that is kept.
        record: what to keep of each position.
        progress: show a bar.
    """
    key, kernel, record = as_key(key), as_kernel(kernel), as_optional_function(record, "record")
    resumed = isinstance(initial, ChainsState)
    if resumed:
        chains, warmup = len(initial.status), 0
        if initial.status.ndim > 1:
            raise ValueError("`final` is of a batch of runs. Use map_runs or vmap to go on.")
    elif per_chain:
        initial = as_rows(initial, "initial", _ONE_EACH, require_resolved_floats)
        chains, warmup = leading_size(initial, "initial"), 1000
    else:
        initial, chains, warmup = tree.as_parts(initial), 4, 1000
    if (resumed or per_chain) and num_chains not in (None, chains):
        raise ValueError(f"num_chains is {num_chains}, but `initial` has {chains} chains.")
    num_samples, thin = as_count(num_samples, "num_samples"), as_count(thin, "thin")
    plan = _Plan(
        num_chains=as_count(chains if num_chains is None else num_chains, "num_chains"),
        num_warmup=as_count(warmup if num_warmup is None else num_warmup, "num_warmup", 0),
        num_samples=num_samples,
        thin=thin,
        max_block=kernel.block_size,
        spread=devices.is_shared(),
    )
    if plan.num_warmup + plan.num_steps >= 2**31:
        raise ValueError("A chain can take at most 2**31 - 1 steps.")
    key, kernel, initial, record = devices.here((key, kernel, initial, record))

    def run() -> Chains:
        samples, tally = _begin(key, kernel, initial, record, plan=plan, per_chain=per_chain)
        advance = stage(_advance, key, kernel, record, plan=plan)
        if plan.spread:
            samples, tally = _share_out(*devices.everywhere((samples, tally)))
        ticks = plan.num_warmup + plan.num_blocks * plan.block
        samples, tally = iterate(advance, samples, tally, ticks, progress, plan.block)
        return stage(_finish, plan=plan)(*devices.here((samples, tally)))

    with devices.own_layout():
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
        return -(-self.num_steps // self.block)

    @property
    def block(self) -> int:
        """The steps in a block. One that divides the run needs no mask, and is stored faster."""
        even = math.ceil(self.num_steps / math.ceil(self.num_steps / self.max_block))
        # Noise is vectorised along a block, which should fill its vectors.
        sizes = (n for n in range(even, (even - 1) // 2, -1) if n % _LANES <= 1)
        return next((n for n in sizes if self.num_steps % n == 0), even)


class _Tally(NamedTuple):
    states: State
    first_step: Any
    totals: Any
    moved: PyTree
    """Whether each continuous variable of each chain has moved since warm-up."""


class _Batch(NamedTuple):
    families: Any
    samples: PyTree
    tally: _Tally


@compiled
def _begin(
    key: Key, kernel: Kernel, initial: PyTree, record: Any, *, plan: _Plan, per_chain: bool
) -> tuple[PyTree, _Tally]:
    """Room for the draws and their statistics, and the chains at their starts."""
    keys = split_key(key, plan.num_chains)
    if isinstance(initial, ChainsState):
        states, first = resume_chains(kernel, initial.states, keys), initial.step
    else:
        states, first = start_chains(kernel, initial, keys, per_chain), jnp.zeros((), jnp.int32)

    def one(key: Key, state: State) -> tuple[State, Any]:
        return state, _block(kernel, record, key[None], None, state, True, None)[1]

    draws, totals, moved = jax.eval_shape(lambda: each_chain(one, keys, states)[1])
    shape = plan.num_chains, plan.num_samples
    samples = jax.tree.map(lambda x: jnp.zeros(shape + x.shape[2:], x.dtype), draws)
    return samples, _Tally(states, first, *jax.tree.map(jnp.zeros_like, (totals, moved)))


def _block(
    kernel: Kernel, record: Any, keys: Key, count: Any, state: State, is_live: Any, kept: Any
) -> tuple[State, tuple[PyTree, Totals, PyTree]]:
    """One chain's next steps, which count if they come after warm-up and so are live.

    It gives the draws of those that are `kept`, or of all, and what to add to the tally.
    """
    new, (positions, stats, totals) = kernel.steps(keys, count, state)
    rows = positions, stats, jnp.arange(len(keys)) < totals.num_steps
    positions, stats, valid = rows if kept is None else take(rows, jnp.minimum(kept, len(keys) - 1))
    draws = only_where(valid, (jax.vmap(lambda x: _kept(record, x))(positions), stats))
    # Over a whole run, their number can pass the largest int32.
    totals = totals._replace(num_proposals=totals.num_proposals.astype(float))
    moved = jax.tree.map(jnp.not_equal, *map(kernel.continuous_part, (state, new)))
    totals, moved = jax.tree.map(
        lambda x: jnp.where(is_live, x, jnp.zeros_like(x)), (totals, moved)
    )
    return new, (draws, totals, moved)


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
    tune = functools.partial(_tune, key, kernel, start, stop, plan)
    blocks = functools.partial(_take_blocks, key, kernel, record, start, stop, plan)
    batch = _Batch(families, samples, tally)
    if plan.spread:
        flags = _by_chain(batch)
        batch = devices.split(flags, batch)
        batch = devices.apart(blocks, flags, devices.portable(tune, batch)(batch))
        batch = devices.settle(flags, batch)
    else:
        batch = blocks(tune(batch))
    return batch.samples, batch.tally


def _by_chain(batch: _Batch) -> _Batch:
    """Whether each array has a row for each chain."""
    states = jax.tree.map(
        lambda x: x == 0, chain_axes(batch.tally.states), is_leaf=lambda x: x is None
    )
    return jax.tree.broadcast(_Batch(True, True, _Tally(states, False, True, True)), batch)


@compiled
def _share_out(samples: PyTree, tally: _Tally) -> tuple[PyTree, _Tally]:
    batch = _Batch(None, samples, tally)
    return devices.settle(_by_chain(batch), batch)[1:]


def _tune(
    key: Key, kernel: Kernel, start: jax.Array, stop: jax.Array, plan: _Plan, batch: _Batch
) -> _Batch:
    families, _, tally = batch
    if not plan.num_warmup or not has_tuning(tally.states):
        return batch

    def warm_up(step: jax.Array, states: State) -> State:
        def one(key: Key, state: State) -> tuple[State, None]:
            return kernel.warm_up(key, state, step, plan.num_warmup), None

        return each_chain(one, derive(key, tally.first_step + step, families), states)[0]

    warmed = lax.fori_loop(start, jnp.minimum(stop, plan.num_warmup), warm_up, tally.states)
    return batch._replace(tally=tally._replace(states=warmed))


def _take_blocks(
    key: Key,
    kernel: Kernel,
    record: Any,
    start: jax.Array,
    stop: jax.Array,
    plan: _Plan,
    batch: _Batch,
) -> _Batch:
    families, samples, tally = batch
    # With nothing to tune, warm-up is blocks that keep nothing, numbered up to -1. That is faster,
    # and half as much to compile.
    num_idle = 0 if has_tuning(tally.states) else plan.num_warmup
    is_even = plan.num_steps % plan.block == num_idle % plan.block == 0

    def take_block(number: jax.Array, carry: tuple[PyTree, _Tally]) -> tuple[PyTree, _Tally]:
        samples, tally = carry
        done = jnp.maximum(number * plan.block, -num_idle)
        count = jnp.minimum((number + 1) * plan.block, plan.num_steps) - done
        num_live = jnp.where(number >= 0, count, 0)
        kept = plan.thin - 1 - done % plan.thin + jnp.arange(0, plan.block, plan.thin)

        numbers = tally.first_step + plan.num_warmup + done + jnp.arange(plan.block)

        def one(keys: Key, state: State) -> tuple[State, Any]:
            limit, chosen = None if is_even else count, kept if plan.thin > 1 else None
            return _block(kernel, record, keys, limit, state, number >= 0, chosen)

        states, (draws, *news) = each_chain(
            one, derive(key, numbers, families[:, None]), tally.states
        )

        def store(whole: jax.Array, part: jax.Array) -> jax.Array:
            # A slice cannot take draws whose type names the user's mesh.
            is_alike = jax.typeof(whole).sharding == jax.typeof(part).sharding
            if is_even and plan.thin == 1 and is_alike:  # the first block overwrites warm-up's
                return lax.dynamic_update_slice_in_dim(whole, part, jnp.maximum(done, 0), 1)
            rows = jnp.where(kept < num_live, (done + kept) // plan.thin, plan.num_samples)
            return whole.at[:, rows].set(part, mode="drop")

        samples = jax.tree.map(store, samples, draws)
        return samples, _Tally(states, tally.first_step, *jax.tree.map(jnp.add, [*tally[2:]], news))

    def first_block(tick: jax.Array) -> jax.Array:
        """The number of the first block that begins at this tick or later."""
        ahead = jnp.maximum(tick - plan.num_warmup, -num_idle)
        return jnp.where(ahead == -num_idle, ahead // plan.block, -(-ahead // plan.block))

    ends = first_block(start), first_block(stop)
    return _Batch(families, *lax.fori_loop(*ends, take_block, (samples, tally)))


def _finish(draws: PyTree, tally: _Tally, *, plan: _Plan) -> Chains:
    final = ChainsState(tally.states, tally.first_step + plan.num_warmup + plan.num_steps)
    return conclude(draws[0], draws[1], tally.totals, tally.moved, final, plan.num_steps, plan.thin)
