import numpy as np
import pytest

from jaxsamp.learn.information import from_scores
from tests.exact import approx

STEADY = np.random.default_rng(0).normal(size=400)


def error_of(scores, noise):
    """The standard error, from 128 filters that each see the rows' scores with some noise."""
    noisy = scores + noise * np.random.default_rng(1).normal(size=(128, len(scores)))
    return from_scores(noisy[..., None].astype(np.float32), 128)[0][0]


@pytest.mark.parametrize("first", [0, 30])
def test_many_rows_give_an_error_free_of_noise_even_if_one_is_large(first):
    scores = np.r_[first, STEADY]
    # Left in, the noise would lower the first of these by 15%.
    assert error_of(scores, noise=7) == approx((scores @ scores) ** -0.5, rel=0.1)


@pytest.mark.parametrize(
    ("scores", "noise"),
    [(0.7 ** np.arange(400), 0.1), (STEADY, 100), (STEADY[:15], 0.1)],
    ids=["fading", "mostly noise", "short"],
)
def test_few_rows_or_little_signal_give_none(scores, noise):
    assert np.isnan(error_of(scores, noise))
