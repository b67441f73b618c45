"""What the tests of the Bayesian methods share."""

import jax
import numpy as np
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Custom
from tests.exact import assert_mean
from tests.models import linear

# `linear`, with nothing by which a filter could look ahead or be exact.
simulator = js.StateSpaceModel(
    linear.initial,
    lambda a, x, u: Custom(lambda key: a * x + u + jax.random.normal(key)),
    linear.observation,
)


def assert_stated(values, errors, expected, error):
    """Independent estimates average to `expected`, and scatter as much as their `errors` say."""
    gaps, errors = np.asarray(values, float) - expected, np.asarray(errors, float)
    assert_mean(gaps, 0.0, error=error)
    low, high = np.sqrt(stats.chi2(len(gaps)).ppf([1e-3, 1 - 1e-3]) / len(gaps))
    assert 0.8 * low < np.sqrt(np.mean((gaps / errors) ** 2)) < 1.05 * high
