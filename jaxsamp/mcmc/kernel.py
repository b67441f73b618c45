"""What a kernel is: BlackJAX's `init` and `step`, and the further methods that ours have."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device import unrolling
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.loops import copies_of
from jaxsamp._jax.random import Key, as_key, clone_keys
from jaxsamp._jax.vmap import with_fast_vmap
from jaxsamp.core.arrays import as_arrays, as_scalar
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import LogDensity, PyTree, describe_row, select, strongly_typed

NO_GRADIENT = (
    "Cannot differentiate a Markov chain, since acceptance jumps. Use importance_sample, or "
    "tune_metropolis_proposal to learn a proposal, or stop the gradient of what the kernel uses."
)
MOST_INVALID = 0.01
"""The share of proposals that may have a density of NaN or +inf before a run fails."""


class Shared(Struct):
    """The base of tuning that a batch of chains holds once."""


class State(Struct):
    """What a kernel's next step needs."""

    position: PyTree
    status: jax.Array
    log_density: Any = None
    tuning: Any = None
    """`Shared` by a batch of chains, or None."""
    inner: PyTree = None
    """Whatever else the kernel keeps."""
    log_prior: Any = None
    """The part of `log_density` that is exact, where the rest is an estimate."""
    search: Any = None
    """What one chain keeps in warm-up."""
    invalid_at: PyTree = None
    """The latest proposal whose density was NaN or +inf, if there has been one."""


class Info(NamedTuple):
    """What happened in one step."""

    acceptance_rate: jax.Array
    num_capped: jax.Array
    """How many loops ended at their limit, which leaves the step valid."""
    num_divergent: jax.Array
    block_rates: jax.Array
    """The acceptance rate of each block of a sweep."""
    num_proposals: jax.Array
    """For each block, at how many points it asked for the density."""
    num_invalid: jax.Array
    """For each block, how many of those it rejected for a density of NaN or +inf."""
    stats: dict[str, jax.Array]
    """Numbers to keep with each draw, under ArviZ's names."""


def info(
    accepted: Any,
    num_capped: Any = 0,
    *,
    num_divergent: Any = 0,
    num_proposals: Any = 1,
    num_invalid: Any = 0,
    **stats: jax.Array,
) -> Info:
    """The `Info` of a kernel that has one block."""
    rate = jnp.asarray(accepted, jnp.float32)
    capped, divergent, proposals, invalid = (
        jnp.asarray(count, jnp.int32)
        for count in (num_capped, num_divergent, num_proposals, num_invalid)
    )
    return Info(
        rate, capped, divergent, rate[..., None], proposals[..., None], invalid[..., None], stats
    )


class Totals(NamedTuple):
    """Sums of `Info` over the steps that came before any failure."""

    num_steps: jax.Array
    num_capped: jax.Array
    num_divergent: jax.Array
    block_rates: jax.Array
    num_proposals: jax.Array
    num_invalid: jax.Array


def totals(happened: Info, num_steps: Any) -> Totals:
    """The `Totals` of so many steps, whose sums `happened` holds, or zeros if there are none."""
    sums = Totals(
        jnp.asarray(num_steps, jnp.int32),
        happened.num_capped,
        happened.num_divergent,
        happened.block_rates,
        happened.num_proposals,
        happened.num_invalid,
    )
    return jax.tree.map(lambda x: jnp.where(num_steps > 0, x, 0), sums)


class Steps(NamedTuple):
    """What a block of steps left behind."""

    positions: PyTree
    stats: dict[str, jax.Array]
    totals: Totals


class Kernel(Struct):
    """A Markov kernel for one chain. A subclass defines `start` and `move`, and may do more."""

    block_size: ClassVar[int] = 32
    """How many steps are worth taking between chances to interrupt."""

    def init(self, position: PyTree, rng_key: Key | None = None) -> State:
        """The state of a chain at `position`."""
        key = jax.random.key(0) if rng_key is None else as_key(rng_key)
        return _init(self, as_arrays(position, "position"), key)

    def step(self, key: Key, state: State) -> tuple[State, Info]:
        """One step."""
        return _step(self, as_key(key), state)

    def start(self, position: PyTree, key: Key) -> State:
        """`init`, for arguments that have been checked."""
        raise NotImplementedError

    def noise(self, key: Key, state: State) -> PyTree:
        """The randomness of a step. It may use the state's shapes and tuning, and nothing else."""
        return key

    def move(self, noise: PyTree, state: State) -> tuple[State, Info]:
        """The step that this noise stands for."""
        raise NotImplementedError

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        """The state at `position`, after the target may have changed. It keeps the tuning."""
        return state._replace(position=position)

    def resume(self, state: State, key: Key) -> State:
        """A state from an earlier run, whose kernel may have had another target."""
        return self.refresh(state, state.position, key)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: Any) -> State:
        """A step that may also change `state.tuning`, under `each_chain`."""
        return self.move(self.noise(key, state), state)[0]

    def num_blocks(self) -> int:
        """The length of `Info.block_rates`."""
        return 1

    def continuous_part(self, state: State) -> PyTree:
        """The floats that have to move if the chain is sound, under the names of the position."""
        return None

    def sweep_length(self, state: State) -> int:
        """Roughly how many steps renew the whole position."""
        return 1

    def steps(self, keys: Key, count: Any, state: State) -> tuple[State, Steps]:
        """A step for each of the first `count` keys, or for all if `count` is None."""

        def one(carry: tuple[State, Totals], given: tuple[jax.Array, PyTree]) -> Any:
            state, sums = carry
            new, happened = self.move(clone_keys(given[1]), state)
            is_taken = True if count is None else given[0] < count
            new = new if count is None else select(is_taken, new, state)
            sums = jax.tree.map(jnp.add, sums, totals(happened, is_taken & (new.status == 0)))
            return (new, sums), (new.position, happened.stats)

        # Drawing a block's noise at once is far cheaper. An accelerator waits on each launch.
        noise = jax.vmap(self.noise, (0, None))(keys, state)
        unroll = min(copies_of(self.move, describe_row(noise), state), len(keys))
        noise = unrolling.apart(noise)
        none, each = jnp.zeros((), jnp.int32), jnp.zeros(self.num_blocks(), jnp.int32)
        sums = Totals(none, none, none, each.astype(jnp.float32), each, each)
        rows = jnp.arange(len(keys)), noise
        (state, sums), (positions, stats) = lax.scan(one, (state, sums), rows, unroll=unroll)
        return state, Steps(positions, stats, sums)


@compiled
def _init(kernel: Kernel, position: PyTree, key: Key) -> State:
    return strongly_typed(kernel.start(position, key))


@compiled
def _step(kernel: Kernel, key: Key, state: State) -> tuple[State, Info]:
    return kernel.move(kernel.noise(key, state), state)


def log_density_at(log_density: LogDensity, position: PyTree) -> jax.Array:
    """The user's log density, which is most of the work of a batch of chains."""
    return with_fast_vmap(lambda x: as_scalar(log_density(x), "log_density"), position, NO_GRADIENT)


def is_broken(log_density: jax.Array) -> jax.Array:
    """Whether a log density is NaN or +inf."""
    return ~(log_density < jnp.inf)


def standing(log_density: jax.Array, before: Any = 0) -> jax.Array:
    """The status of a chain that stands where the log density has this value."""
    causes = {
        Status.INVALID_DENSITY: is_broken(log_density),
        Status.BAD_START: log_density == -jnp.inf,
    }
    return first_failure(causes, before)
