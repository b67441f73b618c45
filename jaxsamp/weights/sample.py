"""A weighted sample, and the estimates that it gives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import tangent_only
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, as_key, fork, split_key
from jaxsamp._jax.user_code import as_function
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import as_count, as_floats, as_rows, as_scalar, leading_size, promote
from jaxsamp.core.status import Result
from jaxsamp.core.trees import PyTree, only_where, select, shapes
from jaxsamp.weights.logspace import failure_mark, normalize, weighted_mean, weighted_moments
from jaxsamp.weights.pareto import pareto_k
from jaxsamp.weights.resampling import Resampler, ancestors, as_resampler, resampling_noise


class Estimate(NamedTuple):
    """A Monte Carlo estimate, with its standard error."""

    value: PyTree
    standard_error: PyTree


class WeightedSample(Result):
    """Samples with unnormalised log weights. A batch of them, from `vmap`, works like one.

    Standard errors assume independent samples, which the particles of a filter are not.

    Args:
        samples: a pytree of arrays, whose leading axis counts the samples.
        log_weights: one for each sample; equal by default. -inf is a weight of zero.
    """

    samples: PyTree
    log_weights: jax.Array
    families: jax.Array
    """A label below the number of samples for each. Those with different labels are independent."""
    log_offset: jax.Array
    """A term of every log weight, kept apart so that `log_weights` keep their digits."""
    offset_variance: jax.Array
    """The part of the squared `log_normalizer_error` that these samples no longer show."""

    _shown = ("ess", "log_normalizer", "mean")

    def __init__(self, samples: PyTree, log_weights: Any = None) -> None:
        samples = jax.tree.map(jnp.asarray, as_rows(samples, "samples"))
        size = as_count(leading_size(samples, "samples"), "The number of samples")
        (log_weights,) = as_floats(np.zeros(size) if log_weights is None else log_weights)
        if log_weights.shape != (size,):
            raise ValueError(
                f"log_weights must have shape {(size,)} to match samples of shape "
                f"{shapes(samples)}, and has shape {log_weights.shape}."
            )
        self._set(**vars(self._of(samples, log_weights)))

    @classmethod
    def _of(
        cls,
        samples: PyTree,
        log_weights: jax.Array,
        families: jax.Array | None = None,
        log_offset: Any = 0.0,
        offset_variance: Any = 0.0,
    ) -> "WeightedSample":
        """From the library's own arrays, among which a list is a pytree and not a column."""
        self = object.__new__(cls)
        size, dtype = len(log_weights), log_weights.dtype
        self._set(
            samples=samples,
            log_weights=log_weights,
            families=jnp.arange(size, dtype=jnp.int32) if families is None else families,
            log_offset=jnp.asarray(log_offset, dtype),
            offset_variance=jnp.asarray(offset_variance, dtype),
        )
        return self

    @property
    def weights(self) -> jax.Array:
        """The weights, which add up to one."""
        return _each(_weights, self)

    @property
    def log_normalizer(self) -> jax.Array:
        """The log of the mean weight. Its exponential is unbiased for the normalising constant."""
        return _each(_overview, self)[0] + self.log_offset

    @property
    def ess(self) -> jax.Array:
        """The effective sample size, one over the sum of the squared weights."""
        return _each(_overview, self)[1]

    @property
    def status(self) -> jax.Array:
        """Whether the weights are usable."""
        return _each(_overview, self)[2]

    @property
    def mean(self) -> PyTree:
        """The weighted mean of each component."""
        return _each(_moments, self)[0]

    @property
    def variance(self) -> PyTree:
        """The weighted variance of each component."""
        return _each(_moments, self)[1]

    def expectation(self, f: Callable[[PyTree], PyTree], self_normalize: bool = True) -> Estimate:
        """The expectation of `f`, a function of one sample.

        The self-normalised estimate is consistent for any target. The plain one is unbiased,
        but only if the target's density was normalised.
        """
        return _each(_expectation, self, as_function(f, "f"), self_normalize=self_normalize)

    def probability(self, event: Callable[[PyTree], Any], self_normalize: bool = True) -> Estimate:
        """The probability of `event`, a function of one sample that returns a boolean."""
        return self.expectation(event, self_normalize)

    def quantile(self, q: Any) -> PyTree:
        """The least value of each component that has weight `q` at or below it.

        The axes of `q` come before those of a sample. Levels outside [0, 1] give NaN.
        """
        return _each(_quantile, self, as_floats(q)[0])

    def pmf(self, num_values: int) -> PyTree:
        """The weight on each of 0, ..., `num_values` - 1, along a new last axis."""
        return _each(_pmf, self, num_values=as_count(num_values, "num_values"))

    def reweight(self, log_likelihood_fn: Callable[[PyTree], Any]) -> "WeightedSample":
        """The same samples, with each weight multiplied by a likelihood."""
        return _each(_reweight, self, as_function(log_likelihood_fn, "log_likelihood_fn"))

    def resample(
        self, key: Key, num_samples: int | None = None, resampler: Resampler = "systematic"
    ) -> "WeightedSample":
        """An equally weighted sample with the same normaliser. Copies may lie side by side."""
        size = self.log_weights.shape[-1] if num_samples is None else num_samples
        keys = as_key(key)
        if self.log_weights.ndim > 1:
            keys = split_key(keys, self.log_weights.shape[:-1])
        size = as_count(size, "num_samples")
        return _each(_resample, (self, keys), as_resampler(resampler), num_samples=size)

    def pareto_k(self) -> Any:
        """The tail index of the weights, by ArviZ. Above 0.7, estimates cannot be trusted.

        It is NaN for failed weights, and inf where there are too few in the tail to tell.
        """
        k = np.apply_along_axis(pareto_k, -1, np.asarray(self.log_weights, float))
        return np.where(self.status == 0, k, np.nan)[()]


@compiled
def _each_run(batched: PyTree, args: PyTree, *, fn: Any, rank: int, options: Any) -> PyTree:
    def one(run: PyTree) -> PyTree:
        return fn(run, *args, **dict(options))

    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), one)(batched)


def _each(fn: Callable[..., PyTree], batched: PyTree, *args: Any, **options: Any) -> PyTree:
    """Apply a function of one weighted sample to every one in a batch, compiled."""
    sample = batched[0] if isinstance(batched, tuple) else batched
    rank = sample.log_weights.ndim - 1
    return _each_run(batched, args, fn=fn, rank=rank, options=tuple(options.items()))


def _weights(sample: WeightedSample) -> jax.Array:
    weights = normalize(sample.log_weights)
    return only_where(weights.status == 0, weights.normalized)


def _overview(sample: WeightedSample) -> tuple[jax.Array, jax.Array, jax.Array]:
    weights = normalize(sample.log_weights)
    return weights.log_mean, only_where(weights.status == 0, weights.ess), weights.status


def _moments(sample: WeightedSample) -> tuple[PyTree, PyTree]:
    weights = normalize(sample.log_weights)
    return only_where(weights.status == 0, weighted_moments(weights, sample.samples))


def _expectation(
    sample: WeightedSample, f: Callable[..., PyTree], self_normalize: bool
) -> Estimate:
    weights = normalize(sample.log_weights)
    size = len(sample.log_weights)
    live = weights.relative > 0
    # A sample with no weight may lie where `f` is undefined, so a live one stands in for it.
    stand_in = take(sample.samples, jnp.argmax(weights.relative))
    values = promote(jax.vmap(f)(select(live, sample.samples, stand_in)))
    mean = weighted_mean(weights, values)
    scale = 1 if self_normalize else jnp.exp(weights.log_mean + sample.log_offset)

    def error(value: jax.Array, centre: jax.Array) -> jax.Array:
        value, centre = jnp.moveaxis(value, 0, -1), centre[..., None]
        if self_normalize:
            terms, count = weights.normalized * (value - centre), weights.ess
        else:
            terms, count = weights.normalized * value - centre / size, jnp.asarray(size)
        # The correction is Bessel's, so that one effective sample never looks exact.
        spread = jnp.square(terms).sum(-1) * count / (count - 1)
        return lax.stop_gradient(scale * jnp.where(count > 1, jnp.sqrt(spread), jnp.inf))

    estimate = Estimate(jax.tree.map(lambda x: x * scale, mean), jax.tree.map(error, values, mean))
    return only_where(weights.status == 0, estimate)


def _quantile(sample: WeightedSample, q: jax.Array) -> PyTree:
    weights = normalize(sample.log_weights)

    def of_column(column: jax.Array) -> jax.Array:
        values, mass = lax.sort_key_val(column, weights.relative)
        below = lax.cummax(jnp.where(mass > 0, jnp.cumsum(mass), -1))
        # A level that is met but for rounding counts as met.
        level = q * below[-1] * (1 - 2 * jnp.finfo(mass.dtype).eps)
        index = jnp.where(
            q == 1,
            jnp.where(mass > 0, jnp.arange(len(mass)), 0).max(),
            jnp.searchsorted(below, level),
        )
        return only_where((q >= 0) & (q <= 1), values[index])

    def of_leaf(leaf: jax.Array) -> jax.Array:
        columns = jax.vmap(of_column, 1, -1)(leaf.reshape(len(leaf), -1))
        return columns.reshape(q.shape + leaf.shape[1:])

    return only_where(weights.status == 0, jax.tree.map(of_leaf, sample.samples))


def _pmf(sample: WeightedSample, num_values: int) -> PyTree:
    weights = normalize(sample.log_weights)

    def of_leaf(leaf: jax.Array) -> jax.Array:
        # One reduction for each value is accurate, where a scatter adds up its rounding errors.
        mass = lax.map(lambda value: weighted_mean(weights, leaf == value), jnp.arange(num_values))
        return jnp.moveaxis(mass, 0, -1)

    return only_where(weights.status == 0, jax.tree.map(of_leaf, sample.samples))


def _reweight(sample: WeightedSample, log_likelihood: Callable[..., Any]) -> WeightedSample:
    size = len(sample.log_weights)
    gain = fast_vmap(
        lambda x: as_scalar(log_likelihood(x), "log_likelihood_fn"), size, sample.samples
    )
    dead = sample.log_weights == -jnp.inf
    return sample._replace(log_weights=jnp.where(dead, -jnp.inf, sample.log_weights + gain))


def _resample(
    run: tuple[WeightedSample, Key], resampler: Resampler, num_samples: int
) -> WeightedSample:
    sample, key = run
    weights = normalize(sample.log_weights)
    indices = ancestors(resampler, resampling_noise(*fork(key, 2)), weights, num_samples)
    inherited = tangent_only(take(sample.log_weights, indices) - weights.log_total)
    ok = weights.status == 0
    log_weights = jnp.where(ok, weights.log_mean + inherited, failure_mark(weights.status))
    labels, slots = take(sample.families, indices), jnp.arange(num_samples, dtype=jnp.int32)
    families = jnp.full_like(sample.families, num_samples).at[labels].min(slots)[labels]
    samples = only_where(ok, take(sample.samples, indices))
    return sample._replace(samples=samples, log_weights=log_weights, families=families)
