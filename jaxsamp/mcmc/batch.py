"""A batch of chains: a state for each, and tuning that they hold once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, clone_keys, fork
from jaxsamp.core.status import either
from jaxsamp.core.trees import PyTree, first_row, strongly_typed
from jaxsamp.distributions import tree
from jaxsamp.mcmc.kernel import Kernel, Shared, State

CHAINS = "chains"
"""The name of the `vmap` axis over which warm-up pools what it learns."""


def start_chains(kernel: Kernel, initial: PyTree, keys: Key, per_chain: bool = False) -> State:
    """A state for each key: from one position, a distribution of them, or one `per_chain`."""

    def start(initial: PyTree, key: Key) -> State:
        draw_key, key = fork(key, 2)
        return kernel.start(tree.sample(draw_key, initial), key)

    if per_chain:
        return _share(jax.vmap(start)(initial, keys))
    return _share(jax.vmap(lambda key: start(initial, key))(keys))


def resume_chains(kernel: Kernel, states: State, keys: Key) -> State:
    """A batch of states from an earlier run. Another kind of kernel takes only their positions."""
    fresh = _share(jax.vmap(kernel.start)(states.position, clone_keys(keys)))
    if jax.tree.structure(fresh) != jax.tree.structure(states):  # type: ignore[operator]
        return fresh._replace(status=either(states.status, fresh.status))
    return each_chain(lambda key, state: (kernel.resume(state, key), None), keys, states)[0]


def each_chain(fn: Callable[[Key, State], Any], keys: Key, states: State) -> tuple[State, PyTree]:
    """Map `fn(key, state) -> (state, anything)` over a batch of chains."""
    axes = chain_axes(states)
    return jax.vmap(fn, (0, axes), (axes, 0), axis_name=CHAINS)(keys, states)


def chain_axes(states: PyTree) -> PyTree:
    """The `vmap` axes of a batch of states."""
    return jax.tree.map(lambda x: None if _is_shared(x) else 0, states, is_leaf=_is_shared)


def has_tuning(states: PyTree) -> bool:
    """Whether warm-up has anything to learn."""
    return any(map(_is_shared, jax.tree.leaves(states, is_leaf=_is_shared)))


def total(value: jax.Array) -> jax.Array:
    """The sum of `value` over the chains. `lax.psum` fails under a mesh with explicit axes."""
    return lax.all_gather(value, CHAINS).sum(0)


def pool(value: jax.Array, counts: jax.Array, otherwise: Any) -> jax.Array:
    """The mean of `value` over the chains where it `counts`, or `otherwise` if there are none."""
    number = total(counts.astype(value.dtype))
    return jnp.where(number > 0, total(jnp.where(counts, value, 0)) / number, otherwise)


def _share(states: State) -> State:
    def once(node: Any) -> Any:
        return first_row(node) if _is_shared(node) else node

    return jax.tree.map(once, strongly_typed(states), is_leaf=_is_shared)


def _is_shared(node: Any) -> bool:
    return isinstance(node, Shared)
