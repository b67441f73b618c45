"""The E step of EM: a batch of chains over the latent variables, which go on between steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.random import Key, derive, fork, split_key
from jaxsamp.core.arrays import as_scalar
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree
from jaxsamp.distributions import tree
from jaxsamp.mcmc.batch import each_chain, start_chains
from jaxsamp.mcmc.gibbs import ExactUpdate, KernelUpdate, Update
from jaxsamp.mcmc.hastings import Hastings
from jaxsamp.mcmc.kernel import Kernel, State

LogJoint = Callable[[PyTree, PyTree], Any]

_BURN_IN = 30


def _at_position(log_joint: LogJoint, position: dict[str, PyTree]) -> Any:
    return log_joint(position["params"], position["latent"])


class EStep(Struct):
    """A model's latent variables, and how to draw them."""

    joint: LogJoint
    latent: PyTree
    update: Any
    """An `Update`, or `params -> distribution`."""
    num_samples: int = static()

    @property
    def is_exact(self) -> bool:
        """Whether each draw is straight from a distribution."""
        return not isinstance(self.update, Update)

    @property
    def targets_joint(self) -> bool:
        """Whether the chains' target is `log_joint` itself."""
        return isinstance(self.update, KernelUpdate) and self.update.log_density is None

    def _kernel(self, params: PyTree) -> Any:
        update = self.update
        if self.is_exact:
            update = ExactUpdate(lambda position: self.update(position["params"]))
        elif self.targets_joint:
            update = update._replace(log_density=Partial(_at_position, self.joint))
        return update.kernel({"params": params, "latent": self.latent}, "latent")

    def log_joint(self, params: PyTree, latent: PyTree) -> jax.Array:
        """The user's, checked."""
        return as_scalar(self.joint(params, latent), "log_joint")

    def log_density(self, params: PyTree, latent: PyTree) -> jax.Array:
        """What the draws follow, normalised if `is_exact`. `log_joint` may omit terms of it."""
        if self.is_exact:
            return tree.log_prob(self.update(params), latent)
        return as_scalar(self._kernel(params).log_density(latent), "log_density")

    def has_density(self, params: PyTree) -> bool:
        """Whether `log_density` is known and, unless `is_exact`, is one of all real numbers."""
        if self.is_exact:
            return tree.has_density(self.update(params))
        kernel = self._kernel(params)
        return (
            hasattr(kernel, "log_density")
            and getattr(kernel, "constraints", None) is None
            and not isinstance(kernel, Hastings)  # which may hold labels as floats
        )

    def start(self, key: Key, params: PyTree) -> State:
        """The chains, all at the starting value."""
        return start_chains(self._kernel(params), self.latent, split_key(key, self.num_samples))

    def draw(
        self,
        key: Key,
        number: jax.Array,
        tuning_steps: int,
        params: PyTree,
        states: State,
        draws: PyTree,
    ) -> tuple[State, jax.Array]:
        """Move the chains on from `draws`. They burn in first, and tune for `tuning_steps`.

        Also returns the share of the proposals whose density was NaN or +inf.
        """
        kernel: Kernel = self._kernel(params)

        def move(key: Key, state: State, position: PyTree) -> tuple[State, jax.Array]:
            refresh_key, tune_key, key = fork(key, 3)
            state = kernel.refresh(state, position, refresh_key)

            def tune(step: jax.Array, state: State) -> State:
                return kernel.warm_up(derive(tune_key, step), state, step, _BURN_IN + tuning_steps)

            def sweep(state: State) -> tuple[State, jax.Array]:
                keys = split_key(key, kernel.sweep_length(state))
                state, (_, _, totals) = kernel.steps(keys, None, state)
                counts = totals.num_invalid.sum(), totals.num_proposals.sum()
                return state, jnp.array(counts, float)

            if self.is_exact:
                return sweep(state)
            first = jnp.where(number == 0, 0, _BURN_IN + number)
            state = lax.fori_loop(
                first, _BURN_IN + jnp.minimum(number + 1, tuning_steps), tune, state
            )
            is_renewed = (number < tuning_steps) & (kernel.sweep_length(state) == 1)
            return lax.cond(is_renewed, lambda state: (state, jnp.zeros(2)), sweep, state)

        given: Any = split_key(key, self.num_samples), draws
        states, counts = each_chain(lambda x, state: move(x[0], state, x[1]), given, states)
        return states, counts[:, 0].mean() / jnp.maximum(counts[:, 1].mean(), 1)
