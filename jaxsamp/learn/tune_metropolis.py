"""Learning a proposal for Metropolis-Hastings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, split_key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays, as_count, promote
from jaxsamp.core.status import first_failed
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree, flatten, select
from jaxsamp.distributions import tree
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.loop import run
from jaxsamp.learn.tuning import Tuned, Tuner, as_family
from jaxsamp.mcmc.batch import start_chains
from jaxsamp.mcmc.hastings import Hastings
from jaxsamp.mcmc.kernel import State
from jaxsamp.weights.logspace import normalize


def tune_metropolis_proposal(
    key: Key,
    log_density: LogDensity,
    family: Callable[[PyTree, PyTree], PyTree],
    family_params: PyTree,
    initial: PyTree,
    *,
    num_chains: int = 512,
    constraints: PyTree = None,
    num_steps: int = 1000,
    optimizer: Any = None,
    progress: bool = False,
) -> Tuned:
    """Fit a proposal for `metropolis_hastings` so that the chains jump far in every direction.

    It maximises the log determinant of the accepted jumps' second moments, so that doubling the
    slowest direction is worth as much as doubling the fastest. Neither the target nor the draws
    are differentiated. The trace's objective is the geometric mean of those squared jumps.

    Args:
        log_density: the target's. It need not be normalised.
        family: `(q, position) -> distribution`.
        family_params: the first `q`.
        initial: one position, or a distribution of starts.
        num_chains: the chains that each make one move for each step.
        constraints: on `q`.
        num_steps: the number of gradient steps.
        optimizer: any of optax's that needs only gradients. By default Adam, slowing down.
        progress: show a bar.
    """
    method = _MetropolisTuner(
        as_arrays(family_params),
        constraints,
        num_steps,
        as_optimizer(optimizer),
        as_family(family, family_params),
        as_function(log_density, "log_density"),
        tree.as_parts(initial),
        as_count(num_chains, "num_chains", 2),
    )
    return method.attach(run(key, method, progress))


class _MetropolisTuner(Tuner):
    log_density: LogDensity
    initial: PyTree
    num_chains: int = static()

    learning_rate = 0.05

    def _kernel(self, q: PyTree) -> Hastings:
        return Hastings(self.log_density, self.bind(q))

    def first_carry(self, key: Key, free: PyTree) -> State:
        keys = split_key(key, self.num_chains)
        return start_chains(self._kernel(self.space.position), self.initial, keys)

    def gradient(
        self, key: Key, number: jax.Array, at: Any, free: PyTree, states: State
    ) -> Gradient:
        kernel = self._kernel(at(free))
        noise = jax.vmap(kernel.noise)(split_key(key, self.num_chains), states)
        proposed = jax.vmap(kernel.propose)(noise, states)

        def log_chances(free: PyTree) -> jax.Array:
            return jnp.minimum(jax.vmap(self._kernel(at(free)).log_ratio)(states, proposed), 0)

        chances = normalize(log_chances(free))
        starts, ends = (jax.vmap(flatten)(promote(x.position)) for x in (states, proposed))
        shares, log_size = _leverages(ends - starts, chances.normalized)

        def surrogate(free: PyTree) -> jax.Array:
            def log_prob(start: PyTree, end: PyTree) -> jax.Array:
                return tree.log_prob(self.family(at(free), start), end)

            drawn = jax.vmap(log_prob)(states.position, proposed.position)
            accepted = select(shares > 0, log_chances(free), 0)
            return ((shares - shares.mean()) * drawn + shares * accepted).sum()

        moved = jax.vmap(kernel.move)(noise, states)[0]
        objective = jnp.exp(log_size + chances.log_mean)
        return Gradient(jax.grad(surrogate)(free), objective, first_failed(moved.status)[0], moved)


def _leverages(jumps: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each jump's share in the log determinant of their second moments, and that over its size."""
    count, size = jumps.shape
    rows = jnp.where(weights[:, None] > 0, jumps * jnp.sqrt(weights)[:, None], 0)
    lengths = jnp.linalg.norm(rows, axis=0)
    rows = jnp.where(lengths > 0, rows / lengths, 0)
    log_size = 2 * jnp.log(lengths).mean(where=lengths > 0)
    if 16 * size <= count:  # enough jumps to tell their correlations
        moments = jnp.matmul(rows.T, rows, precision="highest") + 1e-5 * jnp.eye(size)
        factor = jnp.linalg.cholesky(moments)
        rows = lax.linalg.triangular_solve(factor, rows.T, left_side=True, lower=True).T
        log_size += 2 * jnp.log(jnp.diagonal(factor)).mean()
    return jnp.square(rows).sum(1), jnp.nan_to_num(log_size, nan=-jnp.inf)
