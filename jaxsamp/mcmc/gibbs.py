"""Gibbs sampling, with exact conditionals or a kernel for each block."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxsamp._jax.random import Key, fork
from jaxsamp._jax.user_code import as_function, as_optional_function
from jaxsamp.core.arrays import require_like
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import LogDensity, PyTree, cast_like, is_invalid, select
from jaxsamp.distributions import tree
from jaxsamp.mcmc.foreign import as_kernel
from jaxsamp.mcmc.kernel import Info, Kernel, State, info

Block = str | tuple[str, ...]
Position = dict[str, PyTree]


class Update(Struct):
    """A way to redraw one block of a dict position."""

    def kernel(self, position: Position, block: Block) -> Kernel:
        """A kernel for the block's value, given the rest of the position."""
        raise NotImplementedError


def gibbs(updates: Mapping[Block, Any]) -> Kernel:
    """Gibbs sampling (Geman and Geman, 1984) of a dict position, by blocks in the order given.

    Args:
        updates: for each name, or tuple of names, either `position -> distribution`, which is the
            exact conditional, or an `mcmc_update` or a `path_update`. The conditional of a tuple
            draws a tuple, a dict, or a vector with an entry for each name.
    """
    if not isinstance(updates, Mapping) or not updates:
        raise TypeError("gibbs needs a dict from each name, or tuple of names, to its update.")
    return Gibbs(tuple(_as_update(u, repr(block)) for block, u in updates.items()), tuple(updates))


def mcmc_update(
    make_kernel: Callable[[LogDensity], Any], log_density: LogDensity | None = None
) -> Update:
    """Update a block of `gibbs`, or the latent variables of EM, with any kernel (Tierney, 1994).

    Args:
        make_kernel: `log_density -> kernel`, such as `slice_sampler`. Its position is the value of
            one name, or the dict of a tuple of names.
        log_density: a function of the whole position. EM supplies its own.
    """
    if isinstance(make_kernel, Kernel):
        raise TypeError(
            "mcmc_update makes the kernel: use mcmc_update(js.metropolis, log_density)."
        )
    density = as_optional_function(log_density, "log_density")
    return KernelUpdate(as_function(make_kernel, "make_kernel"), density)


def _as_update(update: Any, name: str) -> Update:
    """An `Update` as it is, or that of an exact conditional."""
    if isinstance(update, Kernel):
        raise TypeError(f"The update of {name} is a kernel: use mcmc_update(make_kernel, ...).")
    return (
        update
        if isinstance(update, Update)
        else ExactUpdate(as_function(update, f"The update of {name}"))
    )


class KernelUpdate(Update):
    """See `mcmc_update`."""

    make_kernel: Callable[[LogDensity], Any]
    log_density: LogDensity | None

    def kernel(self, position: Position, block: Block) -> Kernel:
        if (log_density := self.log_density) is None:
            raise TypeError(f"The mcmc_update of {block!r} needs a log density of the position.")
        try:
            kernel = self.make_kernel(Partial(_conditional, log_density, position, block))
        except TypeError as error:
            error.add_note("The order is mcmc_update(make_kernel, log_density).")
            raise
        return as_kernel(kernel)


def _conditional(log_density: LogDensity, position: Position, block: Block, value: PyTree) -> Any:
    return log_density(_put(position, block, value))


class ExactUpdate(Update):
    """A draw from a full conditional."""

    conditional: Callable[[Position], PyTree]

    def kernel(self, position: Position, block: Block) -> Kernel:
        return _Draw(self.conditional(position), block)


class _Draw(Kernel):
    distribution: PyTree
    block: Block = static()

    def start(self, position: PyTree, key: Key) -> State:
        draw = jax.eval_shape(lambda: self._arrange(tree.sample(key, self.distribution)))
        require_like(draw, position, f"A draw of {self.block!r}")
        return State(cast_like(position, draw), jnp.zeros((), jnp.int32))

    def noise(self, key: Key, state: State) -> PyTree:
        return tree.noise_source(self.distribution)(key)

    def move(self, noise: PyTree, state: State) -> tuple[State, Info]:
        draw = cast_like(self._arrange(tree.from_noise(self.distribution, noise)), state.position)
        status = first_failure({Status.INVALID_DRAW: is_invalid(draw)}, state.status)
        return State(draw, status), info(1)

    def _arrange(self, draw: PyTree) -> PyTree:
        if isinstance(self.block, str) or isinstance(draw, dict):
            return draw
        if getattr(draw, "shape", None) == () or len(draw) != len(self.block):
            raise ValueError(f"The conditional of {self.block} must draw a value for each name.")
        return dict(zip(self.block, draw, strict=True))


class Gibbs(Kernel):
    """See `gibbs`. Its state's `inner` holds each block's state."""

    updates: tuple[Update, ...]
    blocks: tuple[Block, ...] = static()

    block_size = 16

    def start(self, position: Position, key: Key) -> State:
        names = [name for block in self.blocks for name in _names(block)]
        if not isinstance(position, dict) or not position.keys() >= set(names):
            found = list(position) if isinstance(position, dict) else "not a dict"
            raise ValueError(f"gibbs updates the names {names}, but the position is {found}.")
        position = jax.tree.map(jnp.asarray, position)
        blocks = list(zip(self.updates, self.blocks, self._keys(key), strict=True))

        def start(update: Update, block: Block, key: Key) -> State:
            nonlocal position
            state = update.kernel(position, block).start(_get(position, block), key)
            position = _put(position, block, state.position)
            return state

        # A first pass gives each variable its type. A block may need a later one's to work at all.
        for given in blocks:
            with contextlib.suppress(TypeError):
                start(*given)
        states = [start(*given) for given in blocks]
        proposes = any(state.invalid_at is not None for state in states)
        return _gather(position, 0, states, position if proposes else None)

    def noise(self, key: Key, state: State) -> PyTree:
        blocks = zip(self.updates, self.blocks, self._keys(key), state.inner, strict=True)
        noise = [u.kernel(state.position, block).noise(k, inner) for u, block, k, inner in blocks]
        return key, noise

    def move(self, noise: PyTree, state: State) -> tuple[State, Info]:
        infos, invalid_at = [], state.invalid_at

        def move(kernel: Kernel, noise: PyTree, inner: State, whole: Callable[..., Any]) -> State:
            nonlocal invalid_at
            inner, happened = kernel.move(noise, inner)
            infos.append(happened)
            if inner.invalid_at is not None:
                invalid_at = select(happened.num_invalid.any(), whole(inner.invalid_at), invalid_at)
            return inner

        state = self._sweep(move, noise[0], noise[1], state)
        return state._replace(invalid_at=invalid_at), _joined(infos)

    def continuous_part(self, state: State) -> PyTree:
        parts: Position = {}
        for update, block, inner in zip(self.updates, self.blocks, state.inner, strict=True):
            if (part := update.kernel(state.position, block).continuous_part(inner)) is not None:
                parts = _put(parts, block, part)
        return parts

    def num_blocks(self) -> int:
        return len(self.blocks)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: int) -> State:
        def warm_up(kernel: Kernel, key: Key, inner: State, whole: Any) -> State:
            return kernel.warm_up(key, inner, step, num_warmup)

        return self._sweep(warm_up, key, self._keys(key), state)

    def _sweep(self, advance: Callable[..., State], key: Key, noise: Any, state: State) -> State:
        position, states = state.position, []
        blocks = zip(self.updates, self.blocks, self._keys(key, 1), noise, state.inner, strict=True)
        for update, block, refresh_key, given, inner in blocks:
            kernel = update.kernel(position, block)
            # The other blocks have moved, so a density that the kernel kept is stale.
            inner = kernel.refresh(inner, _get(position, block), refresh_key)
            states.append(advance(kernel, given, inner, functools.partial(_put, position, block)))
            position = _put(position, block, states[-1].position)
        return _gather(position, state.status, states, state.invalid_at)

    def _keys(self, key: Key, purpose: int = 0) -> list[Key]:
        return fork(key, 2 * len(self.blocks))[purpose::2]


def _gather(position: Position, status: Any, states: list[State], invalid_at: PyTree) -> State:
    for state in states:
        status = either(status, state.status)
    return State(position, status, inner=tuple(states), invalid_at=invalid_at)


def _joined(infos: list[Info]) -> Info:
    """The `Info` of a sweep, from those of its blocks."""
    rates, capped, divergent, _, proposals, invalid = (
        jnp.stack([x.sum(dtype=x.dtype) for x in field])
        for field in zip(*(x[:-1] for x in infos), strict=True)
    )
    capped, divergent = (x.sum(dtype=x.dtype) for x in (capped, divergent))
    stats = {"diverging": divergent > 0} if any("diverging" in x.stats for x in infos) else {}
    return Info(rates.mean(), capped, divergent, rates, proposals, invalid, stats)


def _names(block: Block) -> tuple[str, ...]:
    return block if isinstance(block, tuple) else (block,)


def _get(position: Position, block: Block) -> PyTree:
    return {name: position[name] for name in block} if isinstance(block, tuple) else position[block]


def _put(position: Position, block: Block, value: PyTree) -> Position:
    return position | (value if isinstance(block, tuple) else {block: value})
