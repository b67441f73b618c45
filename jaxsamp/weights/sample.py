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
from jaxsamp.core.arrays import (
    as_count,
    as_exact_array,
    as_floats,
    as_rows,
    as_scalar,
    leading_size,
    promote,
)
from jaxsamp.core.status import Result, Status, first_failure, hard_failure
from jaxsamp.core.trees import PyTree, only_where, select, shapes
from jaxsamp.weights import errors
from jaxsamp.weights.logspace import failure_mark, normalize, weighted_mean, weighted_moments
from jaxsamp.weights.pareto import pareto_k
from jaxsamp.weights.resampling import Resampler, ancestors, as_resampler, resampling_noise


class Estimate(NamedTuple):
    """A Monte Carlo estimate, and its standard error: inf if no finite one can be trusted."""

    value: PyTree
    standard_error: PyTree


class WeightedSample(Result):
    """Samples with unnormalised log weights. A batch of them, from `vmap`, works like one.

    The samples that you give are taken as independent. Those that `resample` or a filter gives
    remember their common ancestors, and `ess` and the standard errors allow for them.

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
    _inherited: errors.Inheritance

    _shown = ("ess", "log_normalizer", "log_normalizer_error", "mean")

    def __init__(self, samples: PyTree, log_weights: Any = None) -> None:
        samples = jax.tree.map(jnp.asarray, as_rows(samples, "samples"))
        size = as_count(leading_size(samples, "samples"), "The number of samples")
        log_weights, offset = _split(np.zeros(size) if log_weights is None else log_weights)
        if log_weights.shape != (size,):
            raise ValueError(
                f"log_weights must have shape {(size,)} to match samples of shape "
                f"{shapes(samples)}, and has shape {log_weights.shape}."
            )
        self._set(**vars(self._of(samples, log_weights, log_offset=offset)))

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
            _inherited=errors.Inheritance.nothing(log_weights),
        )
        return self

    @property
    def weights(self) -> jax.Array:
        """The weights, which add up to one."""
        return _each(_weights, self)

    @property
    def log_normalizer(self) -> jax.Array:
        """The log of the mean weight. Its exponential is unbiased for the normalising constant."""
        return _each(_log_normalizer, self)

    @property
    def log_normalizer_error(self) -> jax.Array:
        """The standard error of `log_normalizer`: inf if the weights' tail is too heavy for one."""
        return _each(_log_normalizer_error, self)

    @property
    def ess(self) -> jax.Array:
        """The effective sample size, one over the sum of the families' squared weights."""
        return _each(_overview, self)[0]

    @property
    def status(self) -> jax.Array:
        """Whether the weights are usable, and whether they rest on more than a handful of draws."""
        return _each(_overview, self)[1]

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

        A family counts as one weight. It is NaN for failed weights, and inf where there are too
        few in the tail to tell.
        """
        log_weights, families = np.asarray(self.log_weights, float), np.asarray(self.families)
        usable = np.asarray(hard_failure(self.status) == 0)
        k = np.full(usable.shape, np.nan)
        for run in map(tuple, np.argwhere(usable)):
            k[run] = pareto_k(log_weights[run], families[run])
        # Resampling hides a bad tail, and does not mend it.
        hidden = np.asarray(self._inherited.heavy_tail | self._inherited.degenerate)
        return np.where(usable & hidden, np.inf, k)[()]


def _split(log_weights: Any) -> tuple[jax.Array, float]:
    """Log weights of JAX's precision, less an offset if rounding them would change the weights."""
    given, offset = as_exact_array(log_weights, "log_weights"), 0.0
    (rounded,) = as_floats(given)
    if isinstance(given, np.ndarray) and not np.can_cast(given.dtype, rounded.dtype):
        peak = float(given.astype(float).max(initial=-np.inf))
        offset = peak if 1e-3 < abs(peak) * jnp.finfo(rounded.dtype).eps < np.inf else 0.0
    return as_floats(given - offset)[0] if offset else rounded, offset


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


def _log_normalizer(sample: WeightedSample) -> jax.Array:
    return normalize(sample.log_weights).log_mean + sample.log_offset


def _log_normalizer_error(sample: WeightedSample) -> jax.Array:
    sample = lax.stop_gradient(sample)
    weights = normalize(sample.log_weights)
    return only_where(weights.status == 0, errors.normalizer_error(sample, weights))


def _overview(sample: WeightedSample) -> tuple[jax.Array, jax.Array]:
    weights = normalize(sample.log_weights)
    ess = errors.effective_size(sample, weights)
    causes = {Status.DEGENERATE: errors.is_degenerate(sample, weights, ess)}
    status = first_failure(causes, weights.status)
    return only_where(weights.status == 0, ess), status


def _moments(sample: WeightedSample) -> tuple[PyTree, PyTree]:
    weights = normalize(sample.log_weights)
    return only_where(weights.status == 0, weighted_moments(weights, sample.samples))


def _expectation(
    sample: WeightedSample, f: Callable[..., PyTree], self_normalize: bool
) -> Estimate:
    weights = normalize(sample.log_weights)
    live = weights.relative > 0
    # A sample with no weight may lie where `f` is undefined, so a live one stands in for it.
    stand_in = take(sample.samples, jnp.argmax(weights.relative))
    values = promote(jax.vmap(f)(select(live, sample.samples, stand_in)))
    mean = weighted_mean(weights, values)
    scale = 1 if self_normalize else jnp.exp(weights.log_mean + sample.log_offset)

    def error(value: jax.Array, centre: jax.Array) -> jax.Array:
        of_column = functools.partial(errors.expectation_error, self_normalize=self_normalize)
        given = sample, weights, value.reshape(len(value), -1), centre.ravel()
        found = jax.vmap(of_column, (None, None, 1, 0))(*lax.stop_gradient(given))
        scaled = jnp.where(found == jnp.inf, found, lax.stop_gradient(scale) * found)
        return scaled.reshape(centre.shape)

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
    samples = only_where(ok, take(sample.samples, indices))
    descent = errors.descent(lax.stop_gradient(sample), lax.stop_gradient(weights), indices)
    return sample._replace(samples=samples, log_weights=log_weights, **descent)
