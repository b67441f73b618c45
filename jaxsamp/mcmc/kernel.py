"""What a kernel is: BlackJAX's `init` and `step`, and the further methods that ours have."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.core import devices
from jaxsamp.core.arrays import PyTree, as_arrays, cast_like, is_invalid, select
from jaxsamp.core.compiled import compiled, recall
from jaxsamp.core.loops import firm
from jaxsamp.core.random import Key, as_key, unused
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.struct import Struct
from jaxsamp.distributions import tree

CHAINS = "chains"
"""The name of the `vmap` axis over which warm-up pools what it learns."""

LogDensity = Callable[[PyTree], Any]


class Shared(Struct):
    """The base of tuning that a batch of chains holds once."""


class State(Struct):
    """What a kernel's next step needs."""

    position: PyTree
    status: jax.Array
    log_density: Any = None
    tuning: Shared | None = None
    inner: PyTree = None
    """Whatever else the kernel keeps."""
    log_prior: Any = None
    """The part of `log_density` that is exact, where the rest is an estimate."""


class Info(NamedTuple):
    """What happened in one step."""

    acceptance_rate: jax.Array
    num_capped: jax.Array
    """How many loops ended at their limit, which leaves the step valid."""
    block_rates: jax.Array
    """The acceptance rate of each block of a sweep."""


def info(accepted: Any, num_capped: Any = 0) -> Info:
    """The `Info` of a kernel that has one block."""
    rate = jnp.asarray(accepted, jnp.float32)
    return Info(rate, jnp.asarray(num_capped, jnp.int32), rate[..., None])


class Steps(NamedTuple):
    """What each of a block of steps left behind."""

    positions: PyTree
    statuses: jax.Array
    infos: Info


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
        """A step that may also tune the kernel, under a `vmap` whose axis is named `CHAINS`."""
        return self.move(self.noise(key, state), state)[0]

    def num_blocks(self) -> int:
        """The length of `Info.block_rates`."""
        return 1

    def sweep_length(self, state: State) -> int:
        """Roughly how many steps renew the whole position."""
        return 1

    def steps(self, keys: Key, count: Any, state: State) -> tuple[State, Steps]:
        """A step for each of the first `count` keys, or for all if `count` is None."""

        def one(state: State, given: tuple[jax.Array, PyTree]) -> tuple[State, Steps]:
            new, happened = self.move(unused(given[1]), state)
            new = new if count is None else select(given[0] < count, new, state)
            return new, Steps(new.position, new.status, happened)

        # Drawing a block's noise at once is far cheaper. An accelerator waits on each launch.
        noise = jax.vmap(self.noise, (0, None))(keys, state)
        unroll = 1 if devices.on_cpu() else 8
        return lax.scan(one, state, (jnp.arange(len(keys)), noise), unroll=unroll)


@compiled
def _init(kernel: Kernel, position: PyTree, key: Key) -> State:
    return firm(kernel.start(position, key))


@compiled
def _step(kernel: Kernel, key: Key, state: State) -> tuple[State, Info]:
    return kernel.move(kernel.noise(key, state), state)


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


def has_moved(before: PyTree, after: PyTree) -> jax.Array:
    """Whether two positions differ."""
    return jnp.array(
        jax.tree.leaves(jax.tree.map(lambda a, b: jnp.any(a != b), before, after))
    ).any()


def pool(value: jax.Array, counts: jax.Array, otherwise: Any) -> jax.Array:
    """The mean of `value` over the chains where it `counts`, or `otherwise` if there are none."""
    number = lax.psum(counts.astype(value.dtype), CHAINS)
    return jnp.where(number > 0, lax.psum(jnp.where(counts, value, 0), CHAINS) / number, otherwise)


def chain_axes(states: PyTree) -> PyTree:
    """The `vmap` axes of a batch of states."""
    return jax.tree.map(lambda x: None if _is_shared(x) else 0, states, is_leaf=_is_shared)


def start_chains(kernel: Kernel, initial: PyTree, keys: Key) -> State:
    """A batch of states, one for each key, from one position or a distribution of them."""

    def start(key: Key) -> State:
        draw_key, key = jax.random.split(key)
        return kernel.start(tree.sample(draw_key, initial), key)

    return _share(jax.vmap(start)(keys))


def resume_chains(kernel: Kernel, states: State, keys: Key) -> State:
    """A batch of states from an earlier run. Another kind of kernel takes only their positions."""
    fresh = _share(jax.vmap(kernel.start)(states.position, unused(keys)))
    if jax.tree.structure(fresh) != jax.tree.structure(states):  # type: ignore[operator]
        return fresh._replace(status=jnp.where(states.status != 0, states.status, fresh.status))
    return each_chain(lambda key, state: (kernel.resume(state, key), None), keys, states)[0]


def _share(states: State) -> State:
    def once(node: Any) -> Any:
        return jax.tree.map(lambda x: x[0], node) if _is_shared(node) else node

    return jax.tree.map(once, firm(states), is_leaf=_is_shared)


def each_chain(fn: Callable[[Key, State], Any], keys: Key, states: State) -> tuple[State, PyTree]:
    """Map `fn(key, state) -> (state, anything)` over a batch of chains."""
    axes = chain_axes(states)
    return jax.vmap(fn, (0, axes), (axes, 0), axis_name=CHAINS)(keys, states)


def _is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


class Foreign(Kernel):
    """A kernel from another library, run as it is given."""

    foreign_init: Callable[..., Any]
    foreign_step: Callable[..., Any]

    block_size = 8

    def start(self, position: PyTree, key: Key) -> State:
        return self._wrap(firm(self.foreign_init(jax.tree.map(jnp.asarray, position), key)), 0)

    def move(self, noise: Key, state: State) -> tuple[State, Info]:
        inner, happened = self.foreign_step(noise, state.inner)
        rate = getattr(happened, "acceptance_rate", has_moved(state.position, inner.position))
        return self._wrap(cast_like(inner, state.inner), state.status), info(rate)

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        # Its state may hold a density and a gradient, and only `init` is known to renew them.
        return self._wrap(self.foreign_init(position, key), state.status)

    def resume(self, state: State, key: Key) -> State:
        if not hasattr(state.inner, "logdensity"):
            return state
        fresh = cast_like(self.refresh(state, state.position, key), state)
        return select(jnp.isclose(fresh.inner.logdensity, state.inner.logdensity), state, fresh)

    def _wrap(self, inner: Any, before: Any) -> State:
        status = standing(jnp.asarray(getattr(inner, "logdensity", 0.0)), before)
        status = first_failure({Status.INVALID_DRAW: is_invalid(inner.position)}, status)
        return State(inner.position, status, inner=inner)


def as_kernel(kernel: Any) -> Kernel:
    """One of our kernels as it is, or any other with `init` and `step` in our form."""
    if isinstance(kernel, Kernel):
        return kernel
    if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
        raise TypeError(
            f"Expected a kernel, with `init` and `step`, and got {type(kernel).__name__}. "
            "Make one from a log density, as in js.metropolis(log_density)."
        )
    return Foreign(recall(kernel.init), recall(kernel.step))
