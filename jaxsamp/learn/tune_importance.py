"""Learning a proposal for importance sampling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive, fork, uniform
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays, as_count
from jaxsamp.core.matrices import apply, product
from jaxsamp.core.status import Status
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree, select
from jaxsamp.direct.importance import importance_sample
from jaxsamp.distributions import tree
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.loop import run
from jaxsamp.learn.tuning import Trial, Tuned, Tuner, as_family
from jaxsamp.weights.logspace import normalize, weighted_mean
from jaxsamp.weights.resampling import ancestors, resampling_noise

# The family's Fisher information needs this many draws for each parameter, and few parameters.
_DRAWS_EACH, _MOST_PARAMETERS = 8, 128
_RIDGE = 4e-6
# With this many effective draws a step is half as long. It is never less than this share.
_FEW, _SHORTEST = 300, 0.06
_TRIAL_BATCHES = 16
# A proposal is worse if its KL divergence is higher by this, or it has lost this much of the mass.
_FURTHER, _LOST = 0.1, 1e-3


def tune_importance_proposal(
    key: Key,
    log_density: LogDensity,
    family: Callable[[PyTree], PyTree],
    family_params: PyTree,
    *,
    num_samples: int = 1024,
    constraints: PyTree = None,
    num_steps: int = 1000,
    optimizer: Any = None,
    progress: bool = False,
) -> Tuned:
    """Fit a proposal to a target by inclusive KL, which makes it cover the target's mass.

    This is Markovian score climbing (Naesseth, Lindsten and Blei, 2020), whose chains remember
    mass that the proposal has begun to miss.
    Only the family's density is differentiated, so mixtures and discrete families work.

    If the result misses mass that the start finds, the start is returned. The status is
    `DEGENERATE` if `num_samples` draws would be worth only a handful. The trace's objective is the
    ESS, as a share of the samples.

    Args:
        log_density: the target's. It need not be normalised.
        family: `q -> distribution`.
        family_params: the first `q`.
        num_samples: the draws for each step.
        constraints: on `q`.
        num_steps: the number of gradient steps.
        optimizer: any of optax's that needs only gradients. By default natural gradient steps,
            or Adam for over 128 parameters or fewer than eight samples for each.
        progress: show a bar.
    """
    method = _ImportanceTuner(
        as_arrays(family_params),
        constraints,
        num_steps,
        as_optimizer(optimizer),
        as_family(family, family_params),
        as_function(log_density, "log_density"),
        as_count(num_samples, "num_samples", 2),
    )
    tuned = run(key, method, progress)
    return tuned._replace(proposal=family(tuned.params))


class _Draws(NamedTuple):
    positions: PyTree
    log_density: jax.Array
    """The target's."""


class _Memory(NamedTuple):
    chains: _Draws
    """Each moves by conditional importance sampling, among the draws that they all share."""
    ess: jax.Array
    """The mean over recent steps."""


class _ImportanceTuner(Tuner):
    log_density: LogDensity
    num_samples: int = static()

    learning_rate = 0.1

    @property
    def _is_natural(self) -> bool:
        most = min(self.num_samples // _DRAWS_EACH, _MOST_PARAMETERS)
        return self.optimizer is None and self.space.size <= most

    def _optimizer(self) -> Any:
        if self._is_natural:
            return optax.sgd(optax.cosine_decay_schedule(0.5, self.num_steps, alpha=0.02))
        return super()._optimizer()

    def _log_probs(self, q: PyTree, draws: PyTree) -> jax.Array:
        return jax.vmap(lambda x: tree.log_prob(self.family(q), x))(draws)

    def _draw(self, key: Key, q: PyTree) -> tuple[_Draws, jax.Array]:
        """Fresh draws, and their log weights."""
        drawn = importance_sample(key, self.log_density, self.family(q), self.num_samples)
        log_density = drawn.log_weights + self._log_probs(q, drawn.samples)
        return _Draws(drawn.samples, log_density), drawn.log_weights

    def first_carry(self, key: Key, free: PyTree) -> _Memory:
        return _Memory(self._draw(key, self.space.position)[0], jnp.ones(()))

    def gradient(
        self, key: Key, number: jax.Array, at: Any, free: PyTree, memory: _Memory
    ) -> Gradient:
        (old, ess), size, keys = memory, self.num_samples, fork(key, 4)
        (new, log_weights), (point, unravel) = self._draw(keys[0], at(free)), ravel_pytree(free)
        weights = normalize(log_weights)

        def log_probs(point: jax.Array, draws: PyTree) -> jax.Array:
            return self._log_probs(at(unravel(point)), draws)

        held = old.log_density - log_probs(point, old.positions)
        stays = jnp.where(jnp.isfinite(held), jax.nn.sigmoid(held - weights.log_total), 0)
        kept = select(stays > 0, old.positions, new.positions)

        # The chains' expected score after their move, less that of the new draws, which has mean
        # zero. Little noise is left once the proposal is the target.
        def gain(point: jax.Array) -> jax.Array:
            fresh = log_probs(point, new.positions)
            moved = (1 - stays.mean()) * weights.normalized - (1 - stays) / size
            return (moved * fresh + stays * (log_probs(point, kept) - fresh) / size).sum()

        direction = jax.grad(gain)(point)
        if self._is_natural:
            direction *= jnp.maximum(ess / (ess + _FEW), _SHORTEST)
            direction = _natural(log_probs, point, new.positions, direction)
        chosen = take(new, ancestors("systematic", resampling_noise(*keys[1:3]), weights, size))
        chains = select(uniform(keys[3], (size,)) < stays, old, chosen)
        is_held = (weights.status == Status.ZERO_WEIGHTS.value) & jnp.isfinite(held).any()
        now, status = (jnp.where(is_held, 0, x) for x in (weights.ess, weights.status))
        return Gradient(
            unravel(direction), now / size, status, _Memory(chains, ess + (now - ess) / 10)
        )

    def trial(self, key: Key, both: PyTree, carry: _Memory) -> Trial:
        """Draw from both, so that each is weighed on the mass that only the other finds."""

        def batch(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            drawn = self._draw(derive(key, index), take(both, index % 2))[0]
            return drawn.log_density, jax.vmap(self._log_probs, (0, None), 1)(both, drawn.positions)

        target, own = lax.map(batch, jnp.arange(2 * _TRIAL_BATCHES))
        target, own = target.ravel(), own.reshape(-1, 2)
        mixed = normalize(target - jax.nn.logsumexp(own, 1) + math.log(2))
        log_weights = (target - mixed.log_mean)[:, None] - own
        # A weight that outweighs the whole trial marks mass which that proposal would not find.
        most, change = math.log(len(target)), own[:, 0] - own[:, 1]
        is_lost = (log_weights[:, 1] > most) & (change > math.log(100))
        further, lost, weights = weighted_mean(
            mixed, (change, is_lost, jnp.exp(jnp.minimum(log_weights, most)))
        )
        is_worse = (further > _FURTHER) | (lost > _LOST)
        return Trial(is_worse, self.num_samples / weights, self.num_samples)


def _natural(
    log_probs: Callable[[jax.Array, PyTree], jax.Array],
    point: jax.Array,
    draws: PyTree,
    slope: jax.Array,
) -> jax.Array:
    """The natural gradient (Amari, 1998), cut to where the log densities are nearly linear."""

    def one(point: jax.Array, draw: PyTree) -> jax.Array:
        return log_probs(point, jax.tree.map(lambda x: x[None], draw))[0]

    values, scores = jax.vmap(jax.value_and_grad(one), (None, 0))(point, draws)
    sizes = jnp.sqrt(jnp.square(scores).mean(0))
    sizes = jnp.where(sizes > 0, sizes, 1)
    fisher = product((scores / sizes).T, scores / sizes) / len(scores)
    step = (
        jnp.linalg.solve(fisher + _RIDGE * jnp.eye(len(point), dtype=point.dtype), slope / sizes)
        / sizes
    )
    step /= jnp.maximum(jnp.sqrt(jnp.square(apply(scores, step)).mean()), 1)

    def is_too_long(halvings: jax.Array) -> jax.Array:
        short = step * 0.5**halvings
        misfit = log_probs(point + short, draws) - values - apply(scores, short)
        return ~(jnp.square(misfit).mean() < 0.25) & (halvings < 30)

    return step * 0.5 ** lax.while_loop(is_too_long, lambda n: n + 1, jnp.zeros((), point.dtype))
