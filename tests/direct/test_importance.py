import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Categorical, Normal, Poisson
from tests.exact import approx, assert_mean, keys

THREE = Categorical([0.1, 0.2, 0.7]).log_prob


def samples(log_density, proposal, size, count):
    return js.map_runs(
        lambda key: js.importance_sample(key, log_density, proposal, size), keys(count)
    )


def test_three_values():
    batch = samples(THREE, Categorical([0.4, 0.4, 0.2]), 2000, 100)
    assert np.exp(batch.log_weights) == approx(np.array([0.25, 0.5, 3.5])[batch.samples], rel=1e-5)
    assert_mean(np.exp(batch.log_normalizer), 1, error=0.004)
    assert_mean(batch.probability(lambda x: x == 2).value, 0.7, bias=1e-3)


def test_one_draw_is_biased_only_when_self_normalised():
    batch = samples(THREE, Categorical([0.4, 0.4, 0.2]), 1, 20_000)
    assert_mean(batch.probability(lambda x: x == 2).value, 0.2, error=0.005)
    assert_mean(batch.probability(lambda x: x == 2, self_normalize=False).value, 0.7, error=0.02)


def test_a_proposal_that_misses_part_of_the_target():
    batch = samples(THREE, Categorical([0.5, 0.5, 0]), 2000, 100)
    assert_mean(np.exp(batch.log_normalizer), 0.3)
    assert not batch.probability(lambda x: x == 2).value.any()


def test_a_double_well(key):
    def log_density(x):
        return x / 2 - 2 * (x**2 - 1) ** 2

    assert_mean(
        np.exp(samples(log_density, Normal(0, 1.5), 2000, 100).log_normalizer),
        1.565,
        bias=1e-3,
        error=0.005,
    )
    assert np.exp(js.find_log_bound(key, log_density, Normal(0, 1.5)) - 0.01) / 1.565 == approx(
        5.08, abs=0.01
    )


@pytest.mark.parametrize("self_normalize", [True, False])
def test_intervals_cover(self_normalize):
    batch = samples(Normal().log_prob, numpyro.Normal(0.0, 1.5), 1000, 3000)
    value, error = batch.expectation(lambda z: jnp.array([z**2, z**4]), self_normalize)
    assert_mean(value, [1, 3], bias=3e-3)
    assert_mean(np.abs(value - np.array([1, 3])) < 1.96 * error, 0.95, error=0.007)


def covers(estimate, exact):
    value, error = estimate
    return np.abs(value - exact) < 2 * error


@pytest.mark.parametrize(
    ("schemes", "size"), [(("systematic", "residual"), 3000), (("multinomial", "stratified"), 500)]
)
@pytest.mark.slow
def test_intervals_cover_after_resampling(schemes, size):
    def run(key):
        draw, first, second = jax.random.split(key, 3)
        prior = js.importance_sample(draw, Normal(2, 0.5).log_prob, Normal(0, 4), 2000)
        copies = prior.resample(first, size, schemes[0])
        later = copies.reweight(Normal(3, 0.5).log_prob).resample(second, size, schemes[1])
        estimates = [
            copies.expectation(lambda x: x),
            later.expectation(lambda x: x),
            later.expectation(lambda x: x, self_normalize=False),
            (later.log_normalizer, later.log_normalizer_error),
        ]
        ratios = copies.ess / prior.ess, copies.log_normalizer_error / prior.log_normalizer_error
        return jnp.array(estimates).T, ratios, later.status

    estimates, (ess, error), status = js.map_runs(run, keys(600))
    values, errors = np.moveaxis(estimates, 1, 0)
    evidence = stats.norm(2, 0.5**0.5).pdf(3)
    exact = np.array([2, 2.5, 2.5 * evidence, np.log(evidence)])
    assert_mean(covers((values, errors), exact), 0.954, error=0.02)
    assert np.median(errors, 0) == approx(values.std(0), rel=4.5 / np.sqrt(2 * 600))
    assert ess.max() < 1.05
    assert error == approx(1, rel=1e-4)
    assert not status.any()


def test_the_error_is_infinite_only_where_the_tail_is_heavy():
    def errors(key, scale):
        sample = js.importance_sample(key, Normal(0, scale).log_prob, Normal(), 10_000)
        copies = sample.resample(key, 200)
        found = [s.expectation(jnp.square).standard_error for s in (sample, copies)]
        return jnp.array([*found, sample.log_normalizer_error]), sample.status

    # The weights' tail index is 1 - 1 / scale**2.
    scales = np.repeat([0.2, 1, 1.1, 3], 100)
    found, status = js.map_runs(errors, keys(400), scales)
    assert np.isinf(found[scales < 2]).mean() < 0.01
    assert np.isinf(found[scales > 2]).mean(0).min() > 0.95
    assert not status[scales < 2].any()


def test_the_terms_count_as_well_as_the_weights():
    def f(x):
        return jnp.array([1 / jnp.abs(x), x**4, jnp.maximum(x - 2.3, 0), jnp.floor(jnp.abs(x)), 7])

    error = samples(Normal().log_prob, Normal(), 10_000, 100).expectation(f).standard_error
    assert np.isinf(error).mean(0) == approx(np.array([1, 0, 0, 0, 0]), abs=0.07)


def test_counts_far_from_their_proposal_have_no_error():
    batch = samples(Poisson(15).log_prob, Poisson(3), 5000, 40)
    assert covers(batch.expectation(lambda x: x), 15).mean() > 0.9
    assert batch.pareto_k().min() > 0.7


@pytest.mark.parametrize("self_normalize", [True, False])
def test_events_with_few_hits_or_none(self_normalize):
    chances = np.array([1e-5, 1e-3, 3e-3, 6e-3, 0.03, 1 - 1e-3])
    levels = stats.norm.isf(chances)
    batch = samples(Normal().log_prob, Normal(), 1000, 1000)
    estimate = batch.probability(lambda x: x > levels, self_normalize)
    assert covers(estimate, chances).mean(0).min() > 0.954 - 4.5 * np.sqrt(0.044 / 1000)
    assert np.all((estimate.standard_error > 0) & (estimate.standard_error < 0.01))


def test_a_proposal_aimed_at_a_rare_event_has_a_small_plain_error():
    batch = samples(Normal().log_prob, Normal(10), 1000, 1000)
    estimate, exact = batch.probability(lambda x: x > 10, self_normalize=False), stats.norm.sf(10)
    assert_mean(covers(estimate, exact), 0.954, error=0.02)
    assert estimate.standard_error.max() < 0.2 * exact


def test_gradients_through_continuous_and_discrete_proposals():
    def normal(key, a):
        return js.importance_sample(key, Normal(a).log_prob, Normal(a / 2, 2), 2000).mean

    def discrete(key, a):
        return js.importance_sample(key, THREE, Categorical(logits=a * jnp.arange(3)), 2000).mean

    for fn, exact in ((normal, 1), (discrete, 0)):
        assert_mean(jax.vmap(jax.grad(fn, 1), (0, None))(keys(200), 0.5), exact, bias=1e-3)


def test_mistakes(key):
    with pytest.raises(TypeError, match="The order is"):
        js.importance_sample(key, Normal(), Normal().log_prob, 10)
    with pytest.raises(ValueError, match="scalar"):
        js.importance_sample(key, Normal().log_prob, Normal(jnp.zeros(2)), 10)
    assert js.importance_sample(key, jnp.log, Normal(), 100).status == js.Status.INVALID_DENSITY
    assert js.importance_sample(key, jnp.sin, Normal(0, -1), 100).status == js.Status.INVALID_DRAW
