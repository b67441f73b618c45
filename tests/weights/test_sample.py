import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Categorical, Normal
from tests.exact import approx


def test_weights_that_would_underflow():
    sample = js.WeightedSample([0, 1, 2], [-1000, -1001, -1002])
    assert sample.weights == approx(np.array([0.6652, 0.2447, 0.0900]), abs=1e-4)
    assert (sample.ess, sample.log_normalizer) == approx((1.9587, -1000.6910), abs=2e-4)
    assert "ess: 1.9587" in str(sample)


def test_a_weight_of_zero_hides_whatever_its_sample_holds():
    sample = js.WeightedSample([1.0, np.nan, 3.0], [0, -np.inf, 0])
    assert sample.weights.tolist() == [0.5, 0, 0.5]
    assert (sample.ess, sample.mean, sample.variance, sample.status) == (2, 2, 1, 0)
    assert sample.expectation(jnp.square).value == 5
    assert sample.quantile([0, 0.5, 0.51, 1]).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize(
    ("log_weights", "status"),
    [
        ([-np.inf] * 3, "ZERO_WEIGHTS"),
        ([0, np.nan, 0], "INVALID_DENSITY"),
        ([0, np.inf, 0], "INVALID_DENSITY"),
    ],
)
def test_invalid_weights_fail_and_stay_failed(log_weights, status, key):
    sample = js.WeightedSample([1.0, 2.0, 3.0], log_weights)
    estimates = sample.weights, sample.ess, sample.mean, sample.quantile(0.5), sample.pmf(3)
    assert all(np.isnan(x).all() for x in (*estimates, *sample.expectation(abs), sample.pareto_k()))
    for later in (sample, sample.resample(key), sample.reweight(lambda x: -x)):
        with pytest.raises(js.SamplingError, match=status):
            js.check(later)


@pytest.mark.parametrize(
    ("counts", "plain", "normalized"), [((4, 4, 2), 0.7, 0.7), ((3, 4, 3), 1.05, 0.792)]
)
def test_plain_and_self_normalised_estimates(counts, plain, normalized):
    values = np.repeat([0, 1, 2], counts)
    sample = js.WeightedSample(values, np.log([0.25, 0.5, 3.5])[values])
    assert sample.expectation(lambda x: x == 2, self_normalize=False).value == approx(
        plain, abs=1e-3
    )
    assert sample.probability(lambda x: x == 2).value == approx(normalized, abs=1e-3)


def test_the_normaliser_and_the_mass_function():
    sample = js.WeightedSample([0, 2, 2], np.log([2, 5, 3]))
    assert np.exp(sample.log_normalizer) == approx(10 / 3)
    assert sample.pmf(3) == approx(np.array([0.2, 0, 0.8]))


def test_reweighting(key):
    prior = js.WeightedSample([1, 2, 2.2, 5, 8])
    near = prior.reweight(lambda x: Normal(x, 0.3).log_prob(2.1))
    assert (near.mean, np.exp(near.log_normalizer)) == approx((2.099, 0.503), abs=1e-3)
    assert near.samples.tolist() == prior.samples.tolist()
    assert near.resample(key).log_normalizer == approx(near.log_normalizer)
    far = prior.reweight(lambda x: Normal(x, 0.3).log_prob(100))
    assert np.isfinite(far.log_normalizer)
    assert far.weights.tolist() == [0, 0, 0, 0, 1]


def test_the_error_of_a_plain_mean():
    values = np.random.default_rng(0).normal(size=(400, 2))
    estimate = js.WeightedSample(values).expectation(lambda x: {"f": x})
    assert estimate.standard_error["f"] == approx(values.std(0, ddof=1) / 20, rel=1e-4)


def test_quantiles_match_numpy():
    values, weights = np.random.default_rng(0).random((2, 500, 3), np.float32)
    found = js.WeightedSample(values, np.log(weights[:, 0])).quantile([0.1, 0.5, 0.9])
    expected = np.quantile(values, [0.1, 0.5, 0.9], 0, weights=weights[:, 0], method="inverted_cdf")
    np.testing.assert_array_equal(found, expected)


def test_a_batch_works_like_one(key):
    batch = jax.vmap(js.WeightedSample)(
        jnp.array([[1.0, 3.0], [5.0, 7.0]]), jnp.log(jnp.array([[1, 3], [0, 0]]))
    )
    assert batch.mean[0] == approx(2.5)
    assert batch.resample(key, 4).samples[0].tolist() == [1, 3, 3, 3]
    with pytest.raises(js.SamplingError, match="run 1"):
        js.check(batch)


def test_zero_weights_leave_the_gradient_finite():
    def log_total(theta):
        logs = jnp.log(theta) + Categorical(probs=theta * jnp.array([1, 0])).log_prob(jnp.arange(2))
        return js.WeightedSample(jnp.arange(2), logs).log_normalizer

    assert jax.grad(log_total)(2.0) == approx(0.5)


def test_weights_must_be_a_vector():
    with pytest.raises(ValueError, match=r"\(3, 1\)"):
        js.WeightedSample(np.ones(3), np.zeros((3, 1)))


def test_pareto_k():
    def k(log_weights):
        return js.WeightedSample(np.zeros(len(log_weights)), log_weights).pareto_k()

    rng = np.random.default_rng(0)
    heavy = -0.8 * np.log(rng.random(100_000))
    assert k(heavy) == approx(0.8, abs=4 * 0.06)
    assert k(heavy - 2000) == approx(k(heavy), abs=0.01)
    assert k(np.zeros(1000)) < 0.5
    assert k(0.1 * rng.poisson(2, 1000)) < 0.5
    assert k(heavy[:5]) == np.inf
    assert k(np.r_[500, np.zeros(999)]) > 0.7
    assert k(np.r_[500, rng.normal(size=999)]) > 0.7
