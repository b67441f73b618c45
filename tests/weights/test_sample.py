import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsamp as js
from jaxsamp.distributions import Categorical, Normal
from tests.exact import approx


def test_weights_that_would_underflow():
    sample = js.WeightedSample([0, 1, 2], [-1000, -1001, -1002])
    assert sample.weights == approx(np.array([0.6652, 0.2447, 0.0900]), abs=1e-4)
    assert (sample.ess, sample.log_normalizer) == approx((1.9587, -1000.6910), abs=2e-4)
    assert "ess: 1.9587" in str(sample)
    assert "log_normalizer_error: 0.515" in str(sample)
    assert sample.status == js.Status.OK


def test_log_weights_keep_their_digits(key):
    sample = js.WeightedSample([0, 1, 2], -3e8 + np.log([2, 5, 3]))
    assert sample.weights == approx(np.array([0.2, 0.5, 0.3]))
    assert sample.log_normalizer == sample.resample(key).log_normalizer == approx(-3e8)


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
    estimates += (sample.log_normalizer_error,)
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
    assert near.status == far.status == js.Status.OK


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


def test_pareto_k_on_ties(key):
    def sample(log_weights):
        return js.WeightedSample(np.zeros(1000), log_weights)

    rest = np.random.default_rng(1).normal(size=1000)
    assert sample(np.r_[[40] * 8, rest[8:]]).pareto_k() > 0.7
    assert sample(np.r_[[40] * 8, rest[8:]]).resample(key).pareto_k() > 0.7
    assert sample(np.r_[[40] * 100, rest[100:]]).pareto_k() < 0.5
    assert sample(np.r_[[0.5] * 8, np.zeros(992)]).pareto_k() < 0.5
    assert sample(0.5 * rest).resample(key).pareto_k() < 0.5


def test_copies_add_nothing(key):
    values = np.random.default_rng(2).normal(size=100)
    sample = js.WeightedSample(values)
    copies = sample.resample(key, 1000)
    assert copies.ess == approx(100, rel=1e-5)
    assert copies.expectation(abs) == approx(sample.expectation(abs), rel=0.02)


def test_families_and_offsets_pass_through_a_scan(key):
    def step(sample, key):
        return sample.reweight(lambda x: 0.0).resample(key), None

    families = jnp.tile(jnp.array([70, 3, 41, 99], jnp.int32), 25)
    start = js.WeightedSample._of(families * 1.0, jnp.zeros(100), families, -50.0, 0.09)
    end = jax.lax.scan(step, start, jax.random.split(key, 3))[0]
    assert (end.ess, end.log_normalizer, end.log_normalizer_error) == approx(
        (4, -50, 0.3), rel=1e-5
    )
    assert end.status == js.Status.OK
    # Two errors are Student's interval for four draws.
    error = np.std([70, 3, 41, 99], ddof=1) / 2
    assert 2 * end.expectation(abs).standard_error == approx(3.31 * error, rel=0.03)
    assert end._replace(offset_variance=jnp.float32(np.inf)).log_normalizer_error == np.inf


def test_a_handful_of_draws_is_a_soft_failure(key):
    def sample(scale):
        values = jnp.linspace(-5, 5, 1000)
        return js.WeightedSample(values, Normal(1.0, scale).log_prob(values))

    assert sample(0.05).status == js.Status.OK
    few = sample(0.01)
    for later in few, few.resample(key, 20).reweight(jnp.sin):
        with pytest.raises(js.SamplingError, match="DEGENERATE"):
            js.check(later)
        assert later.mean == approx(1, abs=0.01)
        assert later.expectation(abs).standard_error == later.log_normalizer_error == np.inf
    assert jax.grad(lambda scale: sample(scale).variance)(0.01) == approx(0.02, rel=0.01)
    assert js.plot.weighted_sample(few, ax=Figure().subplots()).patches
