"""Kernels from other libraries, in the form of ours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, cast_like, has_moved, is_invalid, select, strongly_typed
from jaxsamp.mcmc.kernel import Info, Kernel, State, info, standing

# ArviZ's name for each of BlackJAX's, and of NumPyro's.
_STATS = {
    "acceptance_rate": "acceptance_rate",
    "is_divergent": "diverging",
    "diverging": "diverging",
    "energy": "energy",
    "num_integration_steps": "n_steps",
    "num_trajectory_expansions": "tree_depth",
}


class _Foreign(Kernel):
    """A kernel from another library, run as it is given."""

    foreign_init: Callable[..., Any]
    foreign_step: Callable[..., Any]

    block_size = 8

    def start(self, position: PyTree, key: Key) -> State:
        return self._wrap(
            strongly_typed(self.foreign_init(jax.tree.map(jnp.asarray, position), key)), 0
        )

    def move(self, noise: Key, state: State) -> tuple[State, Info]:
        inner, happened = self.foreign_step(noise, state.inner)
        happened = as_info(happened, inner, has_moved(state.position, inner.position))
        return self._wrap(cast_like(inner, state.inner), state.status), happened

    def continuous_part(self, state: State) -> PyTree:
        # Only a kernel that follows a gradient is known to move every variable.
        return state.position if hasattr(state.inner, "logdensity_grad") else None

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


def as_info(found: Any, state: Any, has_moved: Any) -> Info:
    """What another library's step reported, and the state that it left, in our form."""
    stats = {ours: getattr(found, name) for name, ours in _STATS.items() if hasattr(found, name)}
    if hasattr(found, "nonans"):
        stats["diverging"] = jnp.logical_not(found.nonans)
    if hasattr(state, "logdensity"):
        stats["lp"] = state.logdensity
    return info(
        getattr(found, "acceptance_rate", has_moved),
        num_divergent=jnp.any(stats.get("diverging", False)),
        **strongly_typed(stats),
    )


def as_kernel(kernel: Any) -> Kernel:
    """One of our kernels as it is, or any other with `init` and `step` in our form."""
    if isinstance(kernel, Kernel):
        return kernel
    if not (hasattr(kernel, "init") and hasattr(kernel, "step")):
        raise TypeError(
            f"Expected a kernel, with `init` and `step`, and got {type(kernel).__name__}. "
            "Make one from a log density, as in js.metropolis(log_density)."
        )
    return _Foreign(as_function(kernel.init, "init"), as_function(kernel.step, "step"))
