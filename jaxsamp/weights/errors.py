"""Standard errors of a weighted sample, whose independent units are families of samples.

To first order, an estimate's error is a sum of one term for each family, so the sum of their
squares estimates its variance (Chan and Lai, 2013).
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.indexing import take
from jaxsamp.weights.logspace import Weights
from jaxsamp.weights.tails import effective_count, has_heavy_tail

if TYPE_CHECKING:
    from jaxsamp.weights.sample import WeightedSample

# A sample needs this many effective draws and families, or else a tenth of its size.
_FEWEST_DRAWS, _FEWEST_FAMILIES = 10, 3
# The weights' tail is as long as in Pareto smoothing. Their product with a function takes longer to
# settle into its tail, and would look heavy at that length.
_WEIGHTS_REACH, _TERMS_REACH = 3, 1.5

MILD_WEIGHT = 4
"""Weights within this multiple of their mean have no tail that matters."""


class Inheritance(NamedTuple):
    """What the weights showed before resampling made them equal."""

    terms: jax.Array
    """The term of the normaliser's relative error that each family had, by its label."""
    heavy_tail: jax.Array
    degenerate: jax.Array

    @classmethod
    def nothing(cls, log_weights: jax.Array) -> "Inheritance":
        return cls(jnp.zeros(log_weights.shape, log_weights.dtype), *jnp.zeros(2, bool))


def effective_size(sample: "WeightedSample", weights: Weights) -> jax.Array:
    """One over the sum of the squared weights of the families."""
    squares = jnp.square(_by_family(sample, weights.relative)).sum()
    return weights.total**2 / jnp.where(weights.status == 0, squares, 1)


def is_degenerate(sample: "WeightedSample", weights: Weights, ess: jax.Array) -> jax.Array:
    """Whether the sample rests, or once rested, on a handful of draws out of many."""
    tenth = len(sample.families) / 10
    is_few = (weights.ess < min(_FEWEST_DRAWS, tenth)) | (ess < min(_FEWEST_FAMILIES, tenth))
    return is_few | sample._inherited.degenerate


def own_variance(sample: "WeightedSample", weights: Weights) -> jax.Array:
    """The part of the normaliser's relative variance that the families show."""
    return jnp.square(_normalizer_terms(sample, weights)).sum()


def normalizer_error(sample: "WeightedSample", weights: Weights) -> jax.Array:
    """The relative error of the mean weight, which is the error of its log."""
    variance = sample.offset_variance + own_variance(sample, weights)
    unknown = _has_heavy_weights(sample, weights) | is_degenerate(sample, weights, weights.ess)
    return jnp.where(unknown | (len(sample.families) == 1), jnp.inf, jnp.sqrt(variance))


def expectation_error(
    sample: "WeightedSample", weights: Weights, values: jax.Array, mean: Any, self_normalize: bool
) -> jax.Array:
    """The error of the weighted `mean` of a vector. A plain one is in units of the normaliser."""
    ess = effective_size(sample, weights)
    bad_weights = _has_heavy_weights(sample, weights) | is_degenerate(sample, weights, ess)
    is_event = ((values == 0) | (values == 1)).all()
    is_one_sided = is_event & (values == values[0]).all()
    if self_normalize:
        count, earlier = ess, jnp.zeros_like(mean)
        terms = _by_family(sample, weights.normalized * (values - mean))
    else:
        count = jnp.asarray(len(values))
        earlier = jnp.where(mean == 0, 0, jnp.abs(mean) * jnp.sqrt(sample.offset_variance))
        terms = _by_family(sample, weights.normalized * values - mean / count)
        terms += mean * sample._inherited.terms

    # In units of the largest term, no square underflows.
    unit = jnp.maximum(jnp.abs(terms).max(), jnp.finfo(terms.dtype).tiny)
    terms /= unit
    # The correction is Bessel's, so that one effective sample never looks exact.
    variance = jnp.square(terms).sum() * count / (count - 1)
    if self_normalize:
        variance *= jnp.square(_student(ess) / _student(weights.ess))
    # An event gets two more of its rarer outcome (Agresti and Coull, 1998). If that was never seen,
    # two errors reach the end of Wilson's interval.
    hits = effective_count(jnp.abs(terms)) / 4
    variance *= jnp.where(is_event & ~is_one_sided & (variance > 0), 1 + 2 / hits, 1)
    error = jnp.maximum(unit * jnp.sqrt(variance), jnp.where(is_one_sided, 2 / ess, 0))

    # An event's terms are no larger than the weights. A plain estimate may be good where those are
    # bad, as when the proposal aims at a rare event.
    heavy = has_heavy_tail(terms, _TERMS_REACH)
    unknown = jnp.where(is_event, bad_weights & (heavy | is_one_sided), heavy)
    if self_normalize:
        unknown |= bad_weights
    unknown |= sample._inherited.heavy_tail | sample._inherited.degenerate | (count <= 1)
    return jnp.where(unknown, jnp.inf, jnp.hypot(error, earlier))


def descent(sample: "WeightedSample", weights: Weights, indices: jax.Array) -> dict[str, Any]:
    """The fields that keep the errors right for copies of the samples at `indices`."""
    size = len(indices)
    labels, slots = take(sample.families, indices), jnp.arange(size, dtype=jnp.int32)
    # A family's new label is the place of its first member.
    firsts = jnp.full_like(sample.families, size).at[labels].min(slots)
    families, terms = take(firsts, labels), _normalizer_terms(sample, weights)
    extinct = jnp.where(firsts == size, jnp.square(terms), 0).sum() if len(terms) > 1 else jnp.inf
    inherited = Inheritance(
        jnp.where(families == slots, take(terms, labels), 0),
        _has_heavy_weights(sample, weights),
        is_degenerate(sample, weights, effective_size(sample, weights)),
    )
    offset_variance = sample.offset_variance + extinct
    return {"families": families, "offset_variance": offset_variance, "_inherited": inherited}


def _student(count: jax.Array) -> jax.Array:
    """How much wider than the normal's two errors Student's interval is, for so many units."""
    freedom = jnp.maximum(count - 1, 1)
    return 1 + 1.25 / freedom + 2.5 / freedom**2


def _by_family(sample: "WeightedSample", terms: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(terms, sample.families, len(terms))


def _normalizer_terms(sample: "WeightedSample", weights: Weights) -> jax.Array:
    size = len(sample.families)
    gains = _by_family(sample, weights.relative - weights.total / size) / weights.total
    return sample._inherited.terms + gains * math.sqrt(size / max(size - 1, 1))


def _has_heavy_weights(sample: "WeightedSample", weights: Weights) -> jax.Array:
    average = weights.total / len(sample.families)
    excess = jnp.where(weights.relative > 0, weights.relative - average, 0)
    is_heavy = (MILD_WEIGHT * average < 1) & has_heavy_tail(excess, _WEIGHTS_REACH)
    return is_heavy | sample._inherited.heavy_tail
