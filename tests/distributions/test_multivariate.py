"""Covariances that are singular, or nearly so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsamp.distributions import MultivariateNormal, tree
from tests.exact import slope


def test_covariances_of_any_rank_and_in_any_units(key):
    rng = np.random.default_rng(0)
    ranks = rng.integers(0, 7, 3000)
    roots = rng.normal(size=(3000, 6, 6)) * (np.arange(6) < ranks[:, None, None])
    roots[::3, 1], roots[::5, 3] = 0.3 * roots[::3, 0], 0
    roots = np.float32(roots * 10 ** rng.uniform(-6, 6, (3000, 6, 1)))
    covariance, sds = roots @ roots.mT, np.linalg.norm(roots, axis=-1)
    dist = MultivariateNormal(30 * sds, covariance)
    assert np.all(
        np.abs(dist.covariance_matrix - covariance) <= 3e-4 * sds[..., None] * sds[:, None]
    )
    assert np.all(6 - dist.determined.sum(-1) <= ranks)
    own = jax.vmap(tree.log_prob)(dist, dist.sample(key))
    assert np.mean(np.isfinite(own)) > 0.995 and not np.any(np.isinf(own))


@pytest.mark.parametrize(
    "covariance", [[[1, 1.001], [1.001, 1]], [[0, 1e-3], [1e-3, 1]], [[-1e-12, 0], [0, 1]]]
)
def test_an_indefinite_covariance_is_invalid(covariance, key):
    dist = MultivariateNormal(np.zeros(2), covariance)
    assert np.isnan(dist.sample(key)).all() and np.isnan(dist.log_prob(np.zeros(2)))


def test_a_singular_normal_has_a_density_on_its_subspace_alone():
    def line(size):
        return MultivariateNormal(np.ones(2), size**2 * np.array([[1, 3], [3, 9]]))

    assert line(2.0).log_prob([[2, 4], [2, 4.01]]).tolist() == [np.inf, -np.inf]
    value, gradient = jax.value_and_grad(lambda s: tree.log_prob(line(s), np.array([2, 4])))(2.0)
    assert value == pytest.approx(stats.norm(1, 2).logpdf(2))
    assert gradient == pytest.approx(slope(lambda s: stats.norm(1, s).logpdf(2), 2.0), rel=1e-4)


@pytest.mark.parametrize("given", ["covariance_matrix", "scale_tril"])
def test_its_own_draws_are_scored_rightly_or_not_at_all(given, key):
    rng, powers = np.random.default_rng(1), np.arange(0, 25)
    turns = np.linalg.qr(rng.normal(size=(len(powers), 5, 5)))[0]
    roots = turns * 10 ** (-powers[:, None, None] * np.linspace(0, 0.5, 5))
    factors = np.linalg.qr(roots.mT)[1].mT
    factors *= np.sign(np.diagonal(factors, 0, 1, 2))[:, None]
    matrix = factors if given == "scale_tril" else factors @ factors.mT
    dist = MultivariateNormal(np.ones(5), **{given: matrix})
    scores = np.asarray(dist.log_prob(dist.sample(key, (2000,))), float).mean(0)
    entropy = np.log(np.diagonal(factors, 0, 1, 2)).sum(1) + 2.5 * np.log(2 * np.pi * np.e)
    # The Monte Carlo error is 0.035, and the rest is rounding.
    right = np.abs(scores + entropy) < 0.3
    assert np.all(right | ~np.isfinite(scores)) and np.all(right[:6])


def test_missing_components_keep_the_digits_and_the_gradient_of_a_sharp_factor():
    def log_prob(sd):
        dist = MultivariateNormal(0, scale_tril=jnp.array([[1, 0, 0], [1, sd, 0], [1, 1, 1]]))
        return dist.marginal_log_prob(jnp.array([0, 2e-4, 9]), jnp.array([True, True, False]))

    def exact(sd):
        return stats.norm.logpdf(0) + stats.norm(0, sd).logpdf(2e-4)

    value, gradient = jax.value_and_grad(log_prob)(1e-4)
    assert (value, gradient) == pytest.approx((exact(1e-4), slope(exact, 1e-4, 1e-9)), rel=1e-3)
