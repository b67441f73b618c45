"""What kernels on an unconstrained vector share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, derive
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, has_moved, is_finite
from jaxsamp.mcmc import adaptation
from jaxsamp.mcmc.adaptation import Lesson, Stage, Tuning
from jaxsamp.mcmc.kernel import Kernel, State, is_broken, log_density_at, standing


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

    def first_lengths(self, space: FreeSpace) -> jax.Array | None:
        """The length of a step along each axis before warm-up, or None if nothing is tuned."""
        raise NotImplementedError

    def explore(self, key: Key, state: State, stage: Stage) -> tuple[State, Lesson]:
        """A step of warm-up, with the chain's own factor while it searches alone."""
        raise NotImplementedError

    def tuning(self, factor: jax.Array) -> Tuning:
        """What the chains share, given the factor that they have learnt."""
        return Tuning(factor)

    def pace(self, size: int) -> float:
        """How many independent draws `explore` is worth once the chains are together, up to 1."""
        return 1.0

    def reach(self, size: int) -> float:
        """By how much to multiply a tuned column for it to span about three sds."""
        return 1.0

    def height(self, position: PyTree) -> jax.Array:
        """The user's log density."""
        return log_density_at(self.log_density, position)

    def evaluate(self, like: PyTree, free: jax.Array, key: Key | None = None) -> Point:
        """The point that a vector stands for, among positions `like` this one.

        The key is for a subclass whose density is an estimate.
        """
        position, log_jacobian = FreeSpace(self.constraints, like).constrain_with_jacobian(free)
        value = self.height(position)
        status = first_failure({Status.INVALID_DENSITY: is_broken(value)})
        # Where a value has rounded onto its bound, the density is not at fault.
        inside = log_jacobian > -jnp.inf
        value = jnp.where(inside & (status == 0), value + log_jacobian, -jnp.inf)
        return Point(position, value, jnp.where(inside, status, 0))

    def start(self, position: PyTree, key: Key) -> State:
        space = FreeSpace(self.constraints, position)
        state = State(space.position, jnp.zeros((), jnp.int32), invalid_at=space.position)
        if (lengths := self.first_lengths(space)) is not None:
            search = adaptation.first_search(lengths)
            state = state._replace(tuning=self.tuning(search.factor), search=search)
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

    def continuous_part(self, state: State) -> PyTree:
        return FreeSpace(self.constraints, state.position).as_tree(state.inner)

    def warm_up(self, key: Key, state: State, step: jax.Array, num_warmup: Any) -> State:
        if state.tuning is None:
            return super().warm_up(key, state, step, num_warmup)
        stage, size = Stage(step, num_warmup), len(state.inner)
        state, lesson = self.explore(key, state, stage)
        given = state.search, lesson, state.status == 0

        # The curvature of an estimated density shows through its noise only over a long way.
        reach = self.reach(size) * (1 if state.log_prior is None else 3)

        def height(offset: jax.Array) -> jax.Array:
            free = state.inner + offset
            return self.evaluate(state.position, free, derive(key, 0, 1)).log_density

        factor, search = lax.cond(
            stage.is_alone,
            lambda: adaptation.learn_alone(*given, step, height, reach),
            lambda: adaptation.learn_together(
                state.tuning.factor, *given, stage.steps_together, self.pace(size)
            ),
        )
        improper = ~(jnp.abs(search.factor) < too_far(search.factor.dtype)).all()
        status = first_failure({Status.IMPROPER_DENSITY: improper}, state.status)
        return state._replace(tuning=self.tuning(factor), search=search, status=status)

    def is_flat(self, state: State) -> Any:
        """Whether the density is the same very far away on either side."""
        far = jnp.array([[-1], [1]]) * jnp.full_like(state.inner, too_far(state.inner.dtype))
        heights = jax.vmap(lambda free: self.evaluate(state.position, free).log_density)(far)
        return (heights == state.log_density).all()


def too_far(dtype: Any) -> float:
    """A distance that only an improper density allows. Its square is still finite."""
    return math.sqrt(jnp.finfo(dtype).max) / 100
