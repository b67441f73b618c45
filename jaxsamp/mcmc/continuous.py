"""What kernels on an unconstrained vector share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, has_moved, is_finite
from jaxsamp.mcmc.kernel import Kernel, Shared, State, is_broken, log_density_at, standing


class Point(NamedTuple):
    """A position, with the log density of the vector that stands for it."""

    position: PyTree
    log_density: jax.Array
    """-inf if the evaluation failed."""
    status: jax.Array


class Continuous(Kernel):
    """A kernel whose state's `inner` is the free vector, with the Jacobian in its `log_density`."""

    log_density: LogDensity
    constraints: PyTree

    def first_tuning(self, space: FreeSpace) -> Shared | None:
        """The tuning before any warm-up."""
        raise NotImplementedError

    def target(self, position: PyTree, key: Key | None) -> tuple[jax.Array, jax.Array]:
        """The user's log density, and the status of its evaluation."""
        value = log_density_at(self.log_density, position)
        return value, first_failure({Status.INVALID_DENSITY: is_broken(value)})

    def evaluate(self, like: PyTree, free: jax.Array, key: Key | None = None) -> Point:
        """The point that a vector stands for, among positions `like` this one."""
        position, log_jacobian = FreeSpace(self.constraints, like).constrain_with_jacobian(free)
        value, status = self.target(position, key)
        # Where a value has rounded onto its bound, the density is not at fault.
        inside = log_jacobian > -jnp.inf
        value = jnp.where(inside & (status == 0), value + log_jacobian, -jnp.inf)
        return Point(position, value, jnp.where(inside, status, 0))

    def start(self, position: PyTree, key: Key) -> State:
        space = FreeSpace(self.constraints, position)
        state = State(space.position, jnp.zeros((), jnp.int32), None, self.first_tuning(space))
        state = self._stand(state, space.unconstrain(space.position), key)
        flat = self.is_flat(state)
        return state._replace(status=first_failure({Status.IMPROPER_DENSITY: flat}, state.status))

    def refresh(self, state: State, position: PyTree, key: Key) -> State:
        free = FreeSpace(self.constraints, position).unconstrain(position)
        free = jnp.where(has_moved(state.position, position), free, state.inner)
        return self._stand(state._replace(position=position), free, None)

    def _stand(self, state: State, free: jax.Array, key: Key | None) -> State:
        point = self.evaluate(state.position, free, key)
        status = first_failure({Status.BAD_START: ~is_finite(free)}, state.status)
        status = standing(point.log_density, either(status, point.status))
        return state._replace(status=status, log_density=point.log_density, inner=free)

    def is_flat(self, state: State) -> Any:
        """Whether the density is the same very far away on either side."""
        far = jnp.array([[-1], [1]]) * jnp.full_like(state.inner, too_far(state.inner.dtype))
        heights = jax.vmap(lambda free: self.evaluate(state.position, free).log_density)(far)
        return (heights == state.log_density).all()


def too_far(dtype: Any) -> float:
    """A distance that only an improper density allows. Its square is still finite."""
    return math.sqrt(jnp.finfo(dtype).max) / 100
