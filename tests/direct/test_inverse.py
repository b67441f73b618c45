import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Gamma
from tests.exact import approx, assert_follows, assert_mean, slope

inf = np.inf
LEVELS = np.r_[1e-6, np.linspace(0.001, 0.999, 201), 1 - 1e-6].astype(np.float32)


def test_closed_forms(key):
    draws = js.inverse_transform(key, lambda u: -jnp.log1p(-u) / 1.5, (100, 500))
    assert draws.shape == (100, 500)
    assert_follows(draws, stats.expon(0, 1 / 1.5))
    cauchy = js.inverse_transform(key, lambda u: 2 * jnp.tan(jnp.pi * (u - 0.5)) + 3, 50_000)
    assert_follows(cauchy, stats.cauchy(3, 2))


def test_uniforms_are_strictly_inside(key):
    u = js.inverse_transform(key, lambda u: u, (2**25,))
    assert u.min() > 0
    assert u.max() < 1


@pytest.mark.parametrize(
    ("cdf", "bounds", "exact"),
    [
        (ndtr, (), stats.norm()),
        (lambda x: ndtr(x / 1e-20), (), stats.norm(0, 1e-20)),
        (lambda x: ndtr((x + 1e12) / 1e11), (), stats.norm(-1e12, 1e11)),
        (lambda x: 0.5 + jnp.arctan(x) / jnp.pi, (), stats.cauchy()),
        (lambda x: jnp.exp(x) / (1 + jnp.exp(x)), (), stats.logistic()),
        (lambda x: 0.5 + x / (2 * jnp.sqrt(2 + x**2)), (), stats.t(2)),
        (lambda x: ndtr(jnp.log(x)), (0, inf), stats.lognorm(1)),
        (lambda x: x**2, (0, 1), stats.beta(2, 1)),
        (lambda x: (x + 5) / 2, (-5, -3), stats.uniform(-5, 2)),
    ],
)
def test_quantile_from_cdf(cdf, bounds, exact):
    found = np.asarray(js.quantile_from_cdf(cdf, *bounds)(LEVELS), float)
    np.testing.assert_allclose(exact.cdf(found), LEVELS, atol=1e-6)


def test_a_cdf_with_atoms():
    quantile = js.quantile_from_cdf(lambda x: 1 - 0.5 ** (jnp.floor(x) + 1), 0)
    assert quantile([0.1, 0.5, 0.6, 0.8]).tolist() == approx([0, 0, 1, 2], abs=1e-30)


@pytest.mark.parametrize(
    "cdf", [lambda x: ndtr(-x), lambda x: ndtr(x) / 2, lambda x: 2 * ndtr(x), lambda x: x * jnp.nan]
)
def test_what_is_no_cdf_fails(cdf):
    with pytest.raises(ValueError, match="rise from 0 to 1"):
        js.quantile_from_cdf(cdf)
    assert np.isnan(jax.jit(lambda u: js.quantile_from_cdf(cdf)(u))(0.3))


def mixture(*parts):
    def log_density(x):
        return jax.nn.logsumexp(jnp.array([jax.scipy.stats.norm.logpdf(x, *p) for p in parts]))

    return log_density, lambda x: np.mean([stats.norm.cdf(x, *p) for p in parts], 0)


@pytest.mark.parametrize(
    ("log_density", "cdf", "bounds", "error"),
    [
        (*mixture((0, 1)), (-10, 10), 2e-6),
        (*mixture((0, 1)), (-inf, inf), 1e-5),
        (*mixture((0.3, 1e-3)), (-1e4, 1e4), 1e-4),
        (*mixture((-3, 1e-3), (0.1, 1e-4), (40, 0.01)), (-1000, 1000), 2e-4),
        (*mixture((-2, 0.5), (2, 0.01)), (-20, 20), 2e-5),
        (lambda x: -jnp.log1p(x**2) - 500, stats.cauchy.cdf, (-inf, inf), 1e-4),
        (Gamma(0.5, 2).log_prob, stats.gamma(0.5, 0, 0.5).cdf, (0, inf), 1e-4),
        (Beta(0.5, 0.5).log_prob, stats.beta(0.5, 0.5).cdf, (0, 1), 5e-4),
        (lambda x: jnp.where(x > 1 / 3, -x, -inf), stats.expon(1 / 3).cdf, (-5, 50), 1e-5),
    ],
)
def test_quantile_from_log_density(log_density, cdf, bounds, error):
    found = np.asarray(js.quantile_from_log_density(log_density, *bounds)(LEVELS), float)
    np.testing.assert_allclose(cdf(found), LEVELS, atol=error)


@pytest.mark.parametrize(
    ("log_density", "bounds"),
    [
        (jnp.log, (-1, 1)),
        (lambda x: -inf * x, (1, 2)),
        (lambda x: 0.0, (0, inf)),
        (mixture((1000.01, 1e-6))[0], (0, 2000)),
    ],
)
def test_what_cannot_be_integrated_fails(log_density, bounds):
    with pytest.raises(ValueError, match="cannot be integrated"):
        js.quantile_from_log_density(log_density, *bounds)


@pytest.mark.parametrize(
    "build",
    [
        lambda a: js.quantile_from_cdf(lambda x: -jnp.expm1(-(x**a)), 0),
        lambda a: js.quantile_from_log_density(lambda x: (a - 1) * jnp.log(x) - x**a, 0, 10),
    ],
)
def test_implicit_gradients(build, key):
    levels = np.linspace(0.02, 0.98, 9)
    exact = slope(lambda a: stats.weibull_min.ppf(levels, a), 2.5)
    np.testing.assert_allclose(jax.jacrev(lambda a: build(a)(levels))(2.5), exact, atol=1e-3)
    tangents = jax.jacfwd(lambda a: js.inverse_transform(key, build(a), 20_000))(2.5)
    assert_mean(tangents, slope(stats.weibull_min.mean, 2.5), bias=1e-4)


def test_the_gradient_in_a_bound():
    found = jax.grad(lambda b: js.quantile_from_log_density(lambda x: -x, 0, b)(0.7))(2.0)
    assert found == approx(slope(lambda b: stats.truncexpon.ppf(0.7, b), 2.0), rel=2e-3)


def test_float64(x64):
    assert js.quantile_from_cdf(ndtr)(1e-100) == approx(stats.norm.ppf(1e-100), rel=1e-12)
    quantile = js.quantile_from_log_density(lambda x: -(x**2) / 2, -10, 10)
    assert quantile(0.9) == approx(stats.norm.ppf(0.9), abs=1e-8)
