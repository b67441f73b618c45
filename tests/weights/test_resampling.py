import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsamp as js
from jaxsamp._device.prefix_sum import prefix_sum
from jaxsamp._jax.indexing import owners
from jaxsamp.weights.logspace import normalize
from jaxsamp.weights.resampling import ancestors
from tests.exact import assert_mean, keys

each_scheme = pytest.mark.parametrize(
    "scheme", ["systematic", "stratified", "multinomial", "residual"]
)


def resample(key, weights, scheme, size=None):
    sample = js.WeightedSample(np.arange(len(weights)), jnp.log(jnp.asarray(weights)))
    return sample.resample(key, size, scheme).samples


@each_scheme
@pytest.mark.parametrize("size", [1, 4, 37])
def test_offspring_are_unbiased(scheme, size):
    weights = np.array([0.5, 0.3, 0.15, 0.05])
    indices = jax.vmap(lambda key: resample(key, weights, scheme, size))(keys(40_000))
    assert_mean((indices[..., None] == np.arange(4)).sum(1), size * weights, error=0.006)


def test_each_scheme_has_its_own_variance():
    # The second sample owns (0.6, 1.8) of three slots.
    variances = {"systematic": 0.16, "stratified": 0.4, "multinomial": 0.72, "residual": 0.16}
    for scheme, variance in variances.items():
        indices = jax.vmap(lambda key, s=scheme: resample(key, [0.2, 0.4, 0.4], s))(keys(40_000))
        assert_mean(((indices == 1).sum(1) - 1.2) ** 2, variance, error=0.007)


@pytest.mark.parametrize("offset", [0.0, 0.99999994])
def test_an_extreme_offset_stays_on_live_samples(offset, key):
    weights = normalize(jnp.log(jnp.array([1 / 12] * 12 + [0])))
    indices = ancestors("systematic", (key, jnp.full(2, offset)), weights, 13)
    assert set(indices.tolist()) == set(range(12))


@each_scheme
@pytest.mark.slow
def test_millions_of_weights_never_give_a_dead_sample(scheme, key):
    weights = np.random.default_rng(0).random(2**22, np.float32)
    weights[1::2] = 0
    indices = np.asarray(resample(key, weights, scheme))
    assert weights[indices].min() > 0
    assert_mean(weights[indices], 2 / 3, bias=1e-3)


def test_weights_too_small_to_round_keep_their_share():
    weights = np.r_[1.0, np.full(100_000, 1e-6)]
    shares = jax.vmap(lambda key: (resample(key, weights, "systematic") > 0).mean())(keys(30))
    assert_mean(shares, 1 / 11, bias=1e-5)


@given(
    st.lists(st.sampled_from([0, 1e-30, 0.01, 0.5, 1, 7]), min_size=45, max_size=45),
    st.integers(0, 99),
)
def test_systematic_offspring_are_within_one_of_their_mean(weights, seed):
    weights = np.array([*weights, 1e-3])
    counts = np.bincount(resample(jax.random.key(seed), weights, "systematic"), minlength=46)
    assert np.all(np.abs(counts - 46 * weights / weights.sum()) < 1.01)
    assert not counts[weights == 0].any()


@pytest.mark.parametrize("size", [32, 33, 1100])
@given(st.lists(st.integers(0, 3), min_size=70, max_size=70))
def test_running_sums_and_owners(size, counts):
    counts = np.resize(counts, size)
    ends = jax.jit(prefix_sum)(np.array(counts, np.float32))[0]
    np.testing.assert_array_equal(ends, np.cumsum(counts))
    found = jax.jit(owners, static_argnums=1)(ends, 100)
    np.testing.assert_array_equal(found, np.searchsorted(ends, np.arange(100), "right"))


def test_a_function_can_be_the_resampler(key):
    assert resample(key, [1, 2, 1], lambda k, w, n: jnp.full(n, w.argmax())).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="integer indices"):
        resample(key, [1, 2, 1], lambda k, w, n: w)
