"""Whether chains agree, by a statistic that is cheap enough for every run, under `jit` too."""

import statistics

import jax
import jax.numpy as jnp

from jaxsamp.core.arrays import as_floats
from jaxsamp.core.trees import PyTree, select

# Fewer draws than this from each chain cannot be judged.
_FEWEST_DRAWS = 50
# Of each half of a chain, at least this many evenly spaced draws are looked at, if it has them.
_ENOUGH = 50
# The limit of Brooks and Gelman (1998).
_LOWEST_LIMIT = 1.2
# Halves of chains that are worth this many independent draws raise a false alarm this often.
_WORTH, _FALSE_ALARMS = 8, 0.005


def disagreement(samples: PyTree, sound: jax.Array) -> PyTree:
    """Each number's R-hat over the `sound` chains if luck cannot explain it, and otherwise 0."""
    count = sum(x[0, 0].size for x in jax.tree.leaves(samples))

    def judge(draws: jax.Array) -> jax.Array:
        if draws.shape[1] < _FEWEST_DRAWS or not draws.size:
            return jnp.zeros(draws.shape[2:])
        r_hat = _r_hat(draws, sound)
        return jnp.where(r_hat > _limit(2 * sound.sum() - 1, 2 * count), r_hat, 0)

    return jax.tree.map(judge, samples)


def _r_hat(draws: jax.Array, sound: jax.Array) -> jax.Array:
    """Split R-hat, of the draws or of their distance from the mean, whichever is higher."""
    stride = max(draws.shape[1] // (2 * _ENOUGH), 1)
    half = draws.shape[1] // (2 * stride)
    kept = draws[:, : 2 * half * stride : stride]
    x = as_floats(kept.reshape(2 * len(draws), half, -1))[0]
    sound, number = jnp.repeat(sound, 2), 2 * sound.sum()

    def average(values: jax.Array) -> jax.Array:
        return select(sound, values, 0).sum(0) / number

    def ratio(x: jax.Array) -> jax.Array:
        means = x.mean(1)
        between = average(jnp.square(means - average(means))) * number / (number - 1)
        return between / average(jnp.square(x - means[:, None]).mean(1))

    # From one of the draws, a constant is exactly zero. In units of the range, nothing overflows.
    x = select(sound, x - x[jnp.argmax(sound), 0], 0)
    x /= jnp.abs(x).max((0, 1))
    folded = jnp.abs(x - average(x.mean(1)))
    # A variable with two values, each taken half of the time, folds to a constant.
    spread = ratio(folded) * (average(folded.var(1)) > 1e-6)
    return jnp.sqrt(1 + jnp.fmax(ratio(x), spread)).reshape(draws.shape[2:])


def _limit(freedom: jax.Array, num_tests: int) -> jax.Array:
    """The R-hat that the highest of so many seldom passes: a quantile of chi-squared."""
    z, variance = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / num_tests), 2 / (9 * freedom)
    quantile = (1 - variance + z * jnp.sqrt(variance)) ** 3
    return jnp.maximum(jnp.sqrt(1 + quantile / _WORTH), _LOWEST_LIMIT)
