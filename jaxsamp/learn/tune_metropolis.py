"""Learning a proposal for Metropolis-Hastings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive, split_key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays, as_count, promote
from jaxsamp.core.matrices import product
from jaxsamp.core.status import Status, first_failed, first_failure
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree, flatten, select
from jaxsamp.distributions import tree
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.loop import run
from jaxsamp.learn.tuning import Trial, Tuned, Tuner, as_family
from jaxsamp.mcmc.batch import start_chains
from jaxsamp.mcmc.hastings import Hastings
from jaxsamp.mcmc.kernel import MOST_INVALID, State, is_broken
from jaxsamp.weights.logspace import normalize

_TRIAL_STEPS = 16
# A proposal is worse if the log of its squared jumps is lower by this.
_WORSE = 0.2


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
    slowest direction is worth as much as doubling the fastest. That extends the expected squared
    jump of Pasarica and Gelman (2010). Neither the target nor the draws are differentiated.

    If the result jumps less far than the start, the start is returned. The status is `DEGENERATE`
    if only a handful of chains move in a step. The trace's objective is the geometric mean of the
    squared jumps.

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
        shares, log_size = _leverages(_jumps(states, proposed), chances.normalized)

        def surrogate(free: PyTree) -> jax.Array:
            def log_prob(start: PyTree, end: PyTree) -> jax.Array:
                return tree.log_prob(self.family(at(free), start), end)

            drawn = jax.vmap(log_prob)(states.position, proposed.position)
            accepted = select(shares > 0, log_chances(free), 0)
            return ((shares - shares.mean()) * drawn + shares * accepted).sum()

        moved = jax.vmap(kernel.move)(noise, states)[0]
        objective = jnp.exp(log_size + chances.log_mean)
        invalid = {Status.INVALID_DENSITY: is_broken(proposed.log_density).mean() > MOST_INVALID}
        status = first_failure(invalid, first_failed(moved.status)[0])
        return Gradient(jax.grad(surrogate)(free), objective, status, moved)

    def trial(self, key: Key, both: PyTree, states: State) -> Trial:
        """Propose with both from where the chains have ended."""

        def one(index: jax.Array) -> PyTree:
            kernel = self._kernel(take(both, index % 2))
            noise = jax.vmap(kernel.noise)(split_key(derive(key, index), self.num_chains), states)
            proposed = jax.vmap(kernel.propose)(noise, states)
            log_chances = jnp.minimum(jax.vmap(kernel.log_ratio)(states, proposed), 0)
            return _jumps(states, proposed), log_chances

        def reach(jumps: jax.Array, log_chances: jax.Array) -> tuple[jax.Array, jax.Array]:
            chances = normalize(log_chances.ravel())
            log_size = _leverages(jumps.reshape(-1, jumps.shape[-1]), chances.normalized)[1]
            return log_size + chances.log_mean, jnp.exp(chances.log_mean) * self.num_chains

        found = lax.map(one, jnp.arange(2 * _TRIAL_STEPS))
        jumps, log_chances = (x.reshape(-1, 2, *x.shape[1:]) for x in found)
        log_sizes, movers = jax.vmap(reach, 1)(jumps, log_chances)
        return Trial(log_sizes[1] < log_sizes[0] - _WORSE, movers, self.num_chains)


def _jumps(states: State, proposed: State) -> jax.Array:
    starts, ends = (jax.vmap(flatten)(promote(x.position)) for x in (states, proposed))
    return ends - starts


def _leverages(jumps: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each jump's share in the log determinant of their second moments, and that over its size."""
    count, size = jumps.shape
    rows = jnp.where(weights[:, None] > 0, jumps * jnp.sqrt(weights)[:, None], 0)
    lengths = jnp.linalg.norm(rows, axis=0)
    rows = jnp.where(lengths > 0, rows / lengths, 0)
    log_size = 2 * jnp.log(lengths).mean(where=lengths > 0)
    if 16 * size <= count:  # enough jumps to tell their correlations
        moments = product(rows.T, rows) + 1e-5 * jnp.eye(size)
        factor = jnp.linalg.cholesky(moments)
        rows = lax.linalg.triangular_solve(factor, rows.T, left_side=True, lower=True).T
        log_size += 2 * jnp.log(jnp.diagonal(factor)).mean()
    return jnp.square(rows).sum(1), jnp.nan_to_num(log_size, nan=-jnp.inf)
