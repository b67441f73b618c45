"""Every built-in distribution, held to SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsamp import distributions as d
from tests.exact import assert_follows, assert_mean, keys, slope

inf, nan = np.inf, np.nan

# For each class: SciPy's twin, usual parameters followed by extreme ones, and invalid ones.
CONTRACT = {
    d.Normal: (stats.norm, [(1, 2), (0, 1e-20), (-1e6, 1e4)], [(0, -1), (nan, 1), (0, nan)]),
    d.Uniform: (lambda a, b: stats.uniform(a, b - a), [(-1, 3), (0, 1e-20)], [(1, 0), (0, inf)]),
    d.Exponential: (lambda r: stats.expon(0, 1 / r), [(1.5,), (1e20,)], [(0,), (-1,), (nan,)]),
    d.Cauchy: (stats.cauchy, [(1, 2), (0, 1e-10)], [(0, -1), (0, 0)]),
    d.StudentT: (
        stats.t,
        [(4, 1, 2), (0.5, 0, 1), (1, 0, 1e-10), (30, -1e4, 1e3), (1e8, 0, 1)],
        [(0, 0, 1), (-1, 0, 1), (3, 0, 0), (nan, 0, 1), (3, nan, 1)],
    ),
    d.LogNormal: (
        lambda m, s: stats.lognorm(s, 0, np.exp(m)),
        [(0.5, 0.8), (-30, 5), (3, 0.02)],
        [(0, -1), (0, 0), (nan, 1)],
    ),
    d.TruncatedNormal: (
        lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
        [
            *[(1, 2, -1, 2), (0, 1, 9, inf), (0, 1, -41, -40), (0, 1, -inf, inf), (0, 1, -inf, 1)],
            *[
                (-1000, 1, 0, inf),
                (0, 1, 1.9, 2.5),
                (0, 1, 2.1, 2.2),
                (-5, 1, 0, 1e-3),
                (0, 1, 0, 1e-3),
            ],
        ],
        [(0, 1, 1, 0), (0, -1, 0, 1), (nan, 1, 0, 1)],
    ),
    d.Gamma: (
        lambda a, r: stats.gamma(a, 0, 1 / r),
        [(2.5, 3), (0.2, 1), (1, 1e-8), (1e6, 2)],
        [(0, 1), (1, -1), (nan, 1)],
    ),
    d.Beta: (stats.beta, [(2, 5), (0.5, 0.7), (1e5, 3e5), (1, 1e4)], [(0, 1), (1, -1)]),
    d.Bernoulli: (stats.bernoulli, [(0.3,), (1e-3,), (0.999,)], [(-0.1,), (1.1,), (nan,)]),
    d.Poisson: (
        stats.poisson,
        [(3.5,), (0.01,), (9.9,), (10,), (47.3,), (1e4,), (1e8,), (1e9,)],
        [(-1,), (nan,)],
    ),
    d.Binomial: (
        lambda n, p: stats.binom(int(n), p),
        [
            (12, 0.3),
            (1, 0.5),
            (20, 0.5),
            (100, 0.11),
            (500, 0.97),
            (1e8, 2e-8),
            (1e9, 0.25),
            (1e7, 0.999),
        ],
        [(-1, 0.5), (5, 1.5), (5, -0.1), (2.5, 0.5), (5, nan)],
    ),
    d.NegativeBinomial: (
        lambda m, k: stats.nbinom(k, k / (k + m)),
        [(4, 2.5), (0.1, 0.3), (1e6, 10), (20, 1e6)],
        [(-1, 1), (1, 0), (nan, 1)],
    ),
}
COUNTS = d.Bernoulli, d.Poisson, d.Binomial, d.NegativeBinomial
each_class = pytest.mark.parametrize("cls", CONTRACT, ids=lambda cls: cls.__name__)


def cases(cls, dtype=np.float32):
    """A batch of the class with a column for each case, and the twin of each."""
    twin, table, _ = CONTRACT[cls]
    table = np.array(table, dtype)
    return cls(*table.T), [twin(*row) for row in table.astype(float)]


@each_class
def test_draws_fit(cls, key):
    batch, twins = cases(cls)
    draws = batch.sample(key, (200_000,))
    assert draws.dtype == (jnp.int32 if cls in COUNTS else jnp.float32)
    assert np.isfinite(batch.log_prob(draws)).all()
    for column, twin in zip(np.asarray(draws).T, twins, strict=True):
        assert_follows(column, twin)


@each_class
@pytest.mark.slow
def test_draws_with_a_key_each_fit_and_do_not_depend_on_the_batch(cls):
    twin, (usual, *_), _ = CONTRACT[cls]
    many = keys(20_000)
    draws = jax.jit(jax.vmap(cls(*usual).sample))(many)
    assert_follows(draws, twin(*usual))
    np.testing.assert_allclose([cls(*usual).sample(k) for k in many[:20]], draws[:20], 1e-4, 1e-5)


def check_log_prob(cls, dtype, tolerance):
    batch, twins = cases(cls, dtype)
    levels = [1e-6, 0.01, 0.3, 0.5, 0.9, 0.9999]
    points = np.array([twin.ppf(levels) for twin in twins]).T.astype(
        int if cls in COUNTS else dtype
    )
    for found, x, twin in zip(np.asarray(batch.log_prob(points)).T, points.T, twins, strict=True):
        expected = twin.logpmf(x) if cls in COUNTS else twin.logpdf(x.astype(float))
        inner = np.isfinite(expected)
        np.testing.assert_allclose(found[inner], expected[inner], tolerance, tolerance)


@each_class
def test_log_prob(cls):
    check_log_prob(cls, np.float32, 1e-4)


@each_class
@pytest.mark.slow
def test_float64(cls, key, x64):
    check_log_prob(cls, np.float64, 1e-6)
    batch, twins = cases(cls, np.float64)
    draws = batch.sample(key, (30_000,))
    assert draws.dtype == (jnp.int64 if cls in COUNTS else jnp.float64)
    for column, twin in zip(np.asarray(draws).T, twins, strict=True):
        assert_follows(column, twin)


@each_class
def test_invalid_parameters_are_visible(cls, key):
    batch = cls(*np.array(CONTRACT[cls][2], np.float32).T)
    draws = batch.sample(key)
    assert np.all(draws == -2 * 10**9) if cls in COUNTS else np.isnan(draws).all()
    assert np.isnan(batch.log_prob(np.array([[[0]], [[1]]]))).all()


@each_class
def test_edges_of_the_support_have_the_right_density_and_a_finite_gradient(cls):
    twin, (usual, *_), _ = CONTRACT[cls]
    points = np.array([-3, 0, 0.5, 1, 12, 13, nan], np.float32)
    expected = twin(*usual).logpmf(points) if cls in COUNTS else twin(*usual).logpdf(points)
    np.testing.assert_allclose(cls(*usual).log_prob(points), expected, 1e-5, 1e-5)
    gradient = jax.grad(lambda last: cls(*usual[:-1], last).log_prob(points[:-1]).sum())
    assert np.isfinite(gradient(float(usual[-1])))


@each_class
@pytest.mark.slow
def test_gradients(cls, key):
    twin, (usual, *_), _ = CONTRACT[cls]
    x = twin(*usual).ppf(0.4)
    fixed = usual[: cls is d.Binomial]
    free = np.array(usual[len(fixed) :], float)

    def slopes(of):
        steps = np.eye(len(free))
        return [slope(lambda t, s=s: of(twin(*fixed, *(free + t * s))), 0.0) for s in steps]

    found = jax.jit(jax.grad(lambda v: cls(*fixed, *v).log_prob(x)))(free)
    exact = slopes(lambda twin: twin.logpmf(x) if cls in COUNTS else twin.logpdf(x))
    assert np.array(found) == pytest.approx(exact, rel=1e-3, abs=1e-4)
    if cls not in COUNTS:
        tangents = jax.jit(jax.jacfwd(lambda v: jnp.arctan(cls(*v).sample(key, (50_000,)))))
        levels = (np.arange(4000) + 0.5) / 4000
        expected = slopes(lambda twin: np.arctan(twin.ppf(levels)).mean())
        assert_mean(tangents(free), expected, bias=1e-3)


@pytest.mark.parametrize("a", [0.3, 900.0, 1100.0, 1e7])
def test_gamma_draws_rise_with_the_concentration(a, key):
    tangents = jax.jacfwd(lambda a: d.Gamma(a, 1.0).sample(key, (20_000,)))(a)
    assert_mean(tangents, 1.0, bias=2e-3, error=0.02)


def test_the_far_tail_has_a_gradient(key):
    tangents = jax.jacfwd(lambda low: d.TruncatedNormal(0, 1, low=low).sample(key, (20_000,)))(9.0)
    assert_mean(tangents, slope(lambda a: stats.truncnorm(a, inf).mean(), 9.0), bias=1e-4)


@each_class
def test_shapes(cls, key):
    first, *rest = CONTRACT[cls][1][0]
    batch = cls([[first] * 3] * 2, *rest)
    assert batch.sample(key, (5, 4)).shape == (5, 4, 2, 3)
    assert batch.sample(key, (0,)).shape == (0, 2, 3)
    assert batch.log_prob(1).shape == (2, 3)
    if rest:
        with pytest.raises(ValueError, match="do not broadcast"):
            cls([first] * 3, [rest[0]] * 2, *rest[1:])


@each_class
def test_a_nan_is_not_lost_behind_an_exponential(cls):
    usual = CONTRACT[cls][1][0]
    for i in range(len(usual)):
        log_prob = jax.jit(lambda v, i=i: cls(*usual[:i], jnp.exp(v), *usual[i + 1 :]).log_prob(1))
        assert np.isnan(log_prob(nan))


def test_large_counts(key):
    assert d.Poisson(1e7).log_prob(10**7) == pytest.approx(-8.9780, abs=1e-4)
    assert d.Binomial(10**8, 2e-8).log_prob(3) == pytest.approx(-1.7123, abs=1e-4)
    assert d.Binomial(2**24 + 1, 1.0).sample(key) == 2**24 + 1
    assert_mean(d.Poisson(1e8).sample(key, (10_000,)) % 2, 0.5, error=0.008)
    assert d.Poisson(1e10).sample(key) == -2 * 10**9


def test_degenerate_parameters(key):
    for certain, value in [
        (d.Bernoulli(0), 0),
        (d.Bernoulli(1), 1),
        (d.Bernoulli(logits=-inf), 0),
        (d.Bernoulli(logits=inf), 1),
        (d.Poisson(0), 0),
        (d.Binomial(0, 0.3), 0),
        (d.Binomial(7, 0), 0),
        (d.Binomial(7, 1), 7),
        (d.NegativeBinomial(0, 2), 0),
    ]:
        assert certain.sample(key) == value
        assert certain.log_prob([value, value + 1]).tolist() == [0, -inf]
    assert d.Normal(2, 0).sample(key) == 2
    assert d.Normal(2, 0).log_prob([2, 3]).tolist() == [inf, -inf]


def test_bernoulli_from_logits(key):
    dist = d.Bernoulli(logits=np.array([-1.0, 0, 2]))
    assert_mean(dist.sample(key, (100_000,)), stats.logistic.cdf([-1, 0, 2]))
    np.testing.assert_allclose(d.Bernoulli(dist.probs).logits, dist.logits, atol=1e-5)
    assert d.Bernoulli(logits=200).log_prob([False, True]).tolist() == [-200, 0]
    assert jax.grad(lambda t: d.Bernoulli(logits=t).log_prob(1))(0.0) == 0.5
    assert d.Bernoulli(logits=nan).sample(key) == -2 * 10**9
    with pytest.raises(TypeError, match="one of probs and logits"):
        d.Bernoulli(0.5, 0.0)


@pytest.mark.parametrize("size", [4, 50])
def test_categorical(size, key):
    probs = np.arange(size) % 2 * np.arange(size, dtype=float)[::-1] + (np.arange(size) == 1)
    probs /= probs.sum()
    with np.errstate(divide="ignore"):
        logs = np.log(probs)
    for dist in (d.Categorical(probs=3 * probs), d.Categorical(logits=logs - 100)):
        draws = np.asarray(dist.sample(key, (100_000,)))
        assert_mean(draws[:, None] == np.arange(size), probs)
        np.testing.assert_allclose(dist.log_prob(np.arange(size)), logs, atol=1e-4)
        assert dist.log_prob([-1, 1.5, size]).tolist() == [-inf] * 3
    assert d.Categorical(probs=np.ones((2, 3, size))).sample(key, (5,)).shape == (5, 2, 3)
    for invalid in (d.Categorical(probs=probs - 0.01), d.Categorical(probs=0 * probs)):
        assert invalid.sample(key) == -2 * 10**9
        assert np.isnan(invalid.log_prob(1))


def test_multivariate_normal(key):
    loc, cov = np.array([1.0, -2.0, 0.0]), np.array([[2, 0.9, 0], [0.9, 1, -0.3], [0, -0.3, 0.5]])
    dist = d.MultivariateNormal(loc, cov)
    gaps = np.asarray(dist.sample(key, (100_000,))) - loc
    assert_mean(gaps[:, :, None] * gaps[:, None], cov, error=0.008)
    assert_follows(np.sum(gaps @ np.linalg.inv(cov) * gaps, 1), stats.chi2(3))
    np.testing.assert_allclose(
        dist.log_prob(gaps[:9]), stats.multivariate_normal(loc, cov).logpdf(gaps[:9]), 1e-5
    )
    assert d.MultivariateNormal(loc, np.stack([cov] * 2)).sample(key, (5,)).shape == (5, 2, 3)
    for invalid in (-cov, np.tril(cov)):
        assert np.isnan(d.MultivariateNormal(loc, invalid).sample(key)).all()
    with pytest.raises(ValueError, match="square matrix"):
        d.MultivariateNormal(loc, np.ones(3))


def test_the_two_halves_of_a_block_of_noise_are_independent(key):
    first, second = np.asarray(d.Normal().sample(key, (2, 200_000)))
    assert_mean(
        np.stack([first * second, first**2 * second**2, first**4], 1), [0, 1, 3], error=0.02
    )


def test_the_fit_test_can_fail(key):
    with pytest.raises(AssertionError):
        assert_follows(d.Poisson(47.0).sample(key, (200_000,)), stats.poisson(47.3))
    with pytest.raises(AssertionError):
        assert_follows(d.Gamma(2.45, 3).sample(key, (200_000,)), stats.gamma(2.5, 0, 1 / 3))
