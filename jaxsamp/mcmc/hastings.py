"""Metropolis-Hastings with any proposal distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, derive, uniform
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import require_like
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import (
    LogDensity,
    PyTree,
    cast_like,
    is_finite,
    is_float,
    is_invalid,
    select,
)
from jaxsamp.distributions import tree
from jaxsamp.distributions.base import Builtin
from jaxsamp.mcmc.continuous import too_far
from jaxsamp.mcmc.kernel import Info, Kernel, State, info, is_broken, log_density_at, standing


def metropolis_hastings(
    log_density: LogDensity, proposal: Callable[[PyTree], PyTree], *, constraints: PyTree = None
) -> Kernel:
    """Hastings (1970): a kernel that draws from `proposal(position)`, and corrects for asymmetry.

    Args:
        log_density: a function of one position, which may be discrete.
        proposal: gives a distribution, with a density, on the user's own scale.
        constraints: proposals that break one are rejected, and fixed variables stay as they are.
    """
    return Hastings(
        as_function(log_density, "log_density"), as_function(proposal, "proposal"), constraints
    )


class Hastings(Kernel):
    """See `metropolis_hastings`."""

    log_density: LogDensity
    proposal: Callable[[PyTree], PyTree]
    constraints: PyTree = None

    def distribution(self, position: PyTree) -> PyTree:
        """The proposal, in which a fixed variable is a part with no noise."""
        distribution = self.proposal(position)
        if self.constraints is None:
            return distribution
        space = FreeSpace(self.constraints, position)
        if not any(rule.is_fixed for rule in space.rules):
            return distribution
        parts = zip(
            space.rules, space.leaves, space.structure.flatten_up_to(distribution), strict=True
        )
        return space.structure.unflatten([x if rule.is_fixed else part for rule, x, part in parts])

    def target(self, position: PyTree) -> jax.Array:
        """The log density, which is -inf where a constraint is broken."""
        value = log_density_at(self.log_density, position)
        if self.constraints is None:
            return value
        inside = is_finite(FreeSpace(self.constraints, position).unconstrain(position))
        return jnp.where(inside, value, -jnp.inf)

    def start(self, position: PyTree, key: Key) -> State:
        draw = jax.eval_shape(lambda: tree.sample(key, self.distribution(position)))
        require_like(draw, position, "A draw from the proposal")
        position = cast_like(position, draw)
        value = self.target(position)

        def is_level_at(sign: int) -> jax.Array:
            far = jax.tree.map(
                lambda x: x + sign * too_far(x.dtype) / 1e3 if is_float(x) else x, position
            )
            reachable = tree.log_prob(self.distribution(position), far) > -jnp.inf
            return reachable & (self.target(far) == value)

        flat = any(map(is_float, jax.tree.leaves(position))) & is_level_at(-1) & is_level_at(1)
        status = first_failure({Status.BAD_START: is_invalid(position)})
        status = first_failure({Status.IMPROPER_DENSITY: flat}, standing(value, status))
        return State(position, status, value, invalid_at=position)

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        value = self.target(position)
        status = standing(value, state.status)
        return state._replace(position=position, status=status, log_density=value)

    def continuous_part(self, state: State) -> PyTree:
        parts, structure = tree.split(self.distribution(state.position))
        pairs = zip(parts, structure.flatten_up_to(state.position), strict=True)
        # A proposal of the user's own making may mean to leave a float alone.
        return structure.unflatten(
            x if isinstance(part, Builtin) and is_float(x) else None for part, x in pairs
        )

    def sweep_length(self, state: State) -> int:
        return 10

    def noise(self, key: Key, state: State) -> tuple[Any, jax.Array]:
        source = tree.noise_source(self.distribution(state.position))
        return source(derive(key, 0)), jnp.log(uniform(key))

    def propose(self, noise: Any, state: State) -> State:
        """The state that is proposed."""
        draw = tree.from_noise(self.distribution(state.position), noise[0])
        position = cast_like(draw, state.position)
        value = self.target(position)
        status = first_failure({Status.INVALID_DRAW: is_invalid(position)}, state.status)
        return state._replace(position=position, status=status, log_density=value)

    def log_ratio(self, state: State, proposed: State) -> jax.Array:
        """The log of the Hastings ratio, which is -inf where the target is NaN or +inf."""
        forth = tree.log_prob(self.distribution(state.position), proposed.position)
        # Outside the support the reverse proposal may be undefined, and is not needed.
        possible = jnp.isfinite(proposed.log_density)
        origin = select(possible, proposed.position, state.position)
        back = tree.log_prob(self.distribution(origin), state.position)
        return jnp.where(
            possible, proposed.log_density - state.log_density + back - forth, -jnp.inf
        )

    def move(self, noise: Any, state: State) -> tuple[State, Info]:
        proposed = self.propose(noise, state)
        log_ratio = self.log_ratio(state, proposed)
        invalid = is_broken(proposed.log_density) | jnp.isnan(log_ratio)
        accept = (noise[1] < log_ratio) & (proposed.status == 0)
        state = select(accept, proposed, state)._replace(
            status=proposed.status, invalid_at=select(invalid, proposed.position, state.invalid_at)
        )
        return state, info(accept, num_invalid=invalid, lp=state.log_density)
