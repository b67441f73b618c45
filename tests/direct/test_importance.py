import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest

import jaxsamp as js
from jaxsamp.distributions import Categorical, Normal
from tests.exact import approx, assert_mean, keys

THREE = Categorical([0.1, 0.2, 0.7]).log_prob


def samples(log_density, proposal, size, count):
    return js.map_runs(
        lambda key: js.importance_sample(key, log_density, proposal, size), keys(count)
    )


def test_three_values():
    batch = samples(THREE, Categorical([0.4, 0.4, 0.2]), 2000, 100)
    assert np.exp(batch.log_weights) == approx(np.array([0.25, 0.5, 3.5])[batch.samples], rel=1e-5)
    assert_mean(np.exp(batch.log_normalizer), 1)
    assert_mean(batch.probability(lambda x: x == 2).value, 0.7, bias=1e-3)


def test_one_draw_is_biased_only_when_self_normalised():
    batch = samples(THREE, Categorical([0.4, 0.4, 0.2]), 1, 20_000)
    assert_mean(batch.probability(lambda x: x == 2).value, 0.2)
    assert_mean(batch.probability(lambda x: x == 2, self_normalize=False).value, 0.7)


def test_a_proposal_that_misses_part_of_the_target():
    batch = samples(THREE, Categorical([0.5, 0.5, 0]), 2000, 100)
    assert_mean(np.exp(batch.log_normalizer), 0.3)
    assert not batch.probability(lambda x: x == 2).value.any()


def test_a_double_well(key):
    def log_density(x):
        return x / 2 - 2 * (x**2 - 1) ** 2

    assert_mean(
        np.exp(samples(log_density, Normal(0, 1.5), 2000, 100).log_normalizer), 1.565, bias=1e-3
    )
    assert np.exp(js.find_log_bound(key, log_density, Normal(0, 1.5)) - 0.01) / 1.565 == approx(
        5.08, abs=0.01
    )


@pytest.mark.parametrize("self_normalize", [True, False])
def test_intervals_cover(self_normalize):
    batch = samples(Normal().log_prob, numpyro.Normal(0.0, 1.5), 1000, 3000)
    value, error = batch.expectation(lambda z: jnp.array([z**2, z**4]), self_normalize)
    assert_mean(value, [1, 3], bias=3e-3)
    assert_mean(np.abs(value - np.array([1, 3])) < 1.96 * error, 0.95)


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
