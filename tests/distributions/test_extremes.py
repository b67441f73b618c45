"""Log densities from the smallest float to the largest, in both precisions."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxsamp import distributions as d

SIZE = 4000


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64), np.errstate(all="ignore"):
        yield request.param


class Numbers:
    """Valid parameters: a third at landmarks, a third of any magnitude, and a third ordinary."""

    def __init__(self, dtype):
        self.dtype, self.limits, self.rng = dtype, np.finfo(dtype), np.random.default_rng(14)

    def positive(self):
        tiny, top = float(self.limits.tiny), float(self.limits.max)
        marks = [tiny, 3 * tiny, tiny**0.5, 0.5, 1, 2, top**0.5, top / 5, top / 3, top / 1.5, top]
        kinds = (
            self.rng.choice(marks, SIZE),
            2 ** self.rng.uniform(self.limits.minexp, self.limits.maxexp - 1e-3, SIZE),
            10 ** self.rng.uniform(-3, 3, SIZE),
        )
        return np.choose(self.rng.integers(3, size=SIZE), kinds).astype(self.dtype)

    def real(self):
        return self.positive() * self.rng.choice([-1, 0, 1], SIZE, p=[0.4, 0.1, 0.5]).astype("i1")

    def fraction(self):
        small = np.minimum(self.positive(), 0.5)
        return np.where(
            self.rng.random(SIZE) < 0.7, small, np.minimum(1 - small, 1 - self.limits.eps)
        )

    def bounds(self):
        low, high = np.sort([self.real(), self.real()], 0)
        apart = high - low >= self.limits.tiny
        return np.where(apart, low, -1), np.where(apart, high, 1)

    def count(self):
        return np.floor(self.positive())


def truncated(n):
    low, high = n.bounds()
    x = np.clip(n.real(), low, high)
    low, high = (
        np.where(n.rng.random(SIZE) < 0.2, s * np.inf, b) for s, b in [(-1, low), (1, high)]
    )
    return (n.real(), n.positive(), low.astype(n.dtype), high.astype(n.dtype)), x


def binomial(n):
    x, total = np.sort(np.minimum([n.count(), n.count()], 1.9e9).astype(np.int32), 0)
    return (total, n.fraction()), x


def log_choose(a, b):
    return [special.gammaln(a + b + 1), -special.gammaln(a + 1), -special.gammaln(b + 1)]


log, gammaln = np.log, special.gammaln
# For each class: its parameters and a value, and the terms of its log density in float64.
CASES = {
    d.Normal: (lambda n: ((n.real(), n.positive()), n.real()), None),
    d.TruncatedNormal: (truncated, None),
    d.Uniform: (
        lambda n: (n.bounds(), n.real()),
        lambda a, b, x: [-log(b - a), log((a <= x) & (x <= b), dtype=float)],
    ),
    d.Exponential: (lambda n: ((n.positive(),), n.positive()), lambda r, x: [log(r), -r * x]),
    d.Cauchy: (
        lambda n: ((n.real(), n.positive()), n.real()),
        lambda m, s, x: [log(s / np.pi), -2 * log(np.hypot(s, x - m))],
    ),
    d.StudentT: (
        lambda n: ((n.positive(), n.real(), n.positive()), n.real()),
        lambda v, m, s, x: [
            *[gammaln((v + 1) / 2), -gammaln(v / 2), -log(v * np.pi) / 2, -log(s)],
            -(v + 1) / 2 * np.logaddexp(0, 2 * (log(abs(x - m)) - log(s)) - log(v)),
        ],
    ),
    d.LogNormal: (lambda n: ((n.real(), n.positive()), n.positive()), None),
    d.Gamma: (
        lambda n: ((n.positive(), n.positive()), n.positive()),
        lambda a, r, x: [a * log(r), a * log(x), -log(x), -r * x, -gammaln(a)],
    ),
    d.Beta: (
        lambda n: ((n.positive(), n.positive()), n.fraction()),
        lambda a, b, x: [
            *[(a - 1) * log(x), (b - 1) * np.log1p(-x)],
            *[gammaln(a + b), -gammaln(a), -gammaln(b)],
        ],
    ),
    d.Poisson: (
        lambda n: ((n.positive(),), n.count()),
        lambda r, k: [k * log(r), -r, -gammaln(k + 1)],
    ),
    d.Binomial: (
        binomial,
        lambda n, p, k: [k * log(p), (n - k) * np.log1p(-p), *log_choose(k, n - k)],
    ),
    d.NegativeBinomial: (
        lambda n: ((n.positive(), n.positive()), n.count()),
        lambda m, r, k: [
            *[-k * np.log1p(r / m), -r * np.log1p(m / r)],
            *[gammaln(k + r), -gammaln(r), -gammaln(k + 1)],
        ],
    ),
}


@pytest.mark.parametrize("cls", CASES, ids=lambda cls: cls.__name__)
def test_a_log_density_is_never_nan_or_plus_infinity(cls, dtype):
    make, exact = CASES[cls]
    params, x = make(Numbers(dtype))
    found = np.asarray(cls(*params).log_prob(x))
    assert found.dtype == dtype
    assert np.all(found < np.inf), np.transpose([*params, x, found])[~(found < np.inf)][:5]

    # Every set of parameters against some of the values, and against the infinities.
    ends = [-np.inf, np.inf] * (x.dtype == dtype)
    values = np.concatenate([x[:60], np.array(ends, x.dtype)])
    table = np.asarray(cls(*(p[:, None] for p in params)).log_prob(values[None]))
    assert np.all(table < np.inf), [p[~(table < np.inf).all(1)][:5] for p in params]

    if exact:
        terms = np.array(exact(*(np.asarray(v, float) for v in (*params, x))))
        expected, error = terms.sum(0), 1e-14 * np.abs(terms).sum(0)
        known = (np.abs(terms).sum(0) < 1e300) & (np.abs(expected) < np.finfo(dtype).max / 100)
        close = np.abs(found - expected) <= error + 1e-3 * (1 + np.abs(expected))
        assert np.all(close[known]), np.transpose([*params, x, found, expected])[known & ~close][:5]


def test_a_constant_scale_whose_reciprocal_underflows():
    assert jax.jit(lambda x: d.Normal(0, 3e38).log_prob(x))(np.full(4, np.inf)).max() == -np.inf


def test_vectors_and_categories_at_the_extremes(dtype):
    n = Numbers(dtype)
    loc, x, weights = (np.stack([make(), make()], -1) for make in (n.real, n.real, n.positive))
    for given in ({"probs": weights}, {"logits": loc}):
        masses = np.exp(d.Categorical(**given).log_prob([[0], [1]]))
        np.testing.assert_allclose(masses.sum(0), 1, 1e-5)
    for given in ("covariance_matrix", "scale_tril"):
        normal = d.MultivariateNormal(loc, **{given: weights[:, None] * np.eye(2, dtype=dtype)})
        assert np.all(normal.log_prob(x) < np.inf)
    correlated = d.MultivariateNormal(np.zeros(2, dtype), [[1, 0.9], [0.9, 1]])
    assert np.all(correlated.log_prob(x) < np.inf)


def test_far_out_a_truncated_normal_is_exponential_and_close_in_it_is_uniform():
    found = d.TruncatedNormal(-1e25, 1, low=0).log_prob(2e-25)
    assert found == pytest.approx(stats.expon(0, 1e-25).logpdf(2e-25), rel=1e-5)
    assert d.TruncatedNormal(0, 1e30, 0, 1e-20).log_prob(0) == pytest.approx(np.log(1e20))
