import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats

from jaxsamp.distributions import Custom, Normal, Poisson, tree
from tests.exact import assert_follows, assert_mean


def test_a_pytree_has_independent_parts_and_parts_with_no_noise(key):
    def make(_):
        return {"a": Normal(), "b": (numpyro.Normal(), Normal()), "c": [1.0, 2.0]}

    draws = tree.sample_each(key, make, None, 20_000, lambda _, __, x: x)
    a, (b, c) = draws["a"], draws["b"]
    assert_follows(b, stats.norm())
    assert_mean(np.stack([a * b, a * c, b * c], 1), 0, error=0.02)
    point = {"a": 0.0, "b": (0.0, 0.0), "c": jnp.array([1.0, 2.0])}
    assert tree.log_prob(make(None), point) == pytest.approx(3 * stats.norm.logpdf(0))
    assert tree.log_prob(make(None), point | {"c": jnp.array([1.0, 2.001])}) == -np.inf


def test_nothing_is_broadcast():
    y = jnp.array([1.0, 2.0, 3.0])
    assert tree.log_prob(Normal(y, 1), y) == pytest.approx(-2.7568, abs=1e-4)
    for dist in (Normal(y, 1), numpyro.Normal(y, 1), Custom(log_prob=Normal(y, 1).log_prob)):
        with pytest.raises(ValueError, match=r"\(3, 1\)"):
            tree.log_prob(dist, y[:, None])


def test_custom_says_what_it_lacks(key):
    assert Custom(jax.random.normal).sample(key, (2, 3)).shape == (2, 3)
    with pytest.raises(TypeError, match="no density"):
        Custom(jax.random.normal).log_prob(0.0)
    with pytest.raises(TypeError, match="cannot be drawn"):
        Custom(log_prob=jnp.sin).sample(key)
    with pytest.raises(TypeError, match="Custom"):
        tree.sample(key, stats.norm())


def test_an_invalid_draw_is_not_scored_as_an_impossible_one(key):
    assert np.isnan(tree.log_prob(Poisson(1), Poisson(-1).sample(key)))
    assert np.isnan(tree.log_prob(Custom(log_prob=lambda x: jnp.where(x > 0, -x, -np.inf)), np.nan))


def test_a_column_is_not_spread_against_a_vector_of_its_length():
    y = np.arange(3.0)
    for loc, x in [(y, y[:, None]), (y[:, None], y)]:
        with pytest.raises(ValueError, match=r"\(3, 1\).*loc\[None\]"):
            Normal(loc, 1).log_prob(x)
    assert Normal(y[None], y + 1).log_prob(y[:, None]).shape == (3, 3)
    assert Normal(y[:2], 1).log_prob(y[:, None]).shape == (3, 2)
    assert Normal(y[:1], 1).log_prob(y[:1, None]).shape == (1, 1)
