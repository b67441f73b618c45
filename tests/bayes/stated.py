"""A check of estimates against the errors that they state."""

import numpy as np
from scipy import stats

from tests.exact import assert_mean


def assert_stated(values, errors, expected, error):
    """Independent estimates average to `expected`, and scatter as much as their `errors` say."""
    gaps, errors = np.asarray(values, float) - expected, np.asarray(errors, float)
    assert_mean(gaps, 0.0, error=error)
    low, high = np.sqrt(stats.chi2(len(gaps)).ppf([1e-3, 1 - 1e-3]) / len(gaps))
    assert 0.8 * low < np.sqrt(np.mean((gaps / errors) ** 2)) < 1.05 * high
