"""The contract of the distributions that draw vectors of shares, held to SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsamp as js
from jaxsamp.distributions import Custom, Dirichlet, Multinomial, Poisson
from tests.exact import assert_follows, assert_mean, keys

inf, nan = np.inf, np.nan
# Each is exact in float32.
PROBS = np.array([[0.25, 0.125, 0.5, 0.125], [1 - 2**-23, 2**-24, 2**-25, 2**-25]])
CONCENTRATIONS = np.array([[2, 5, 1], [0.5, 0.7, 3], [1e5, 3e5, 2e5]])


def test_multinomial_outcomes_have_their_exact_chances():
    twin, many = stats.multinomial(4, PROBS[0]), keys(50_000)
    draws = np.asarray(jax.jit(jax.vmap(Multinomial(4, PROBS[0]).sample))(many))
    outcomes = np.array([x for x in itertools.product(range(5), repeat=4) if sum(x) == 4])
    counts = (draws[:, None] == outcomes).all(-1).sum(0)
    assert stats.chisquare(counts, len(draws) * twin.pmf(outcomes)).pvalue > 1e-4
    np.testing.assert_array_equal(Multinomial(4, PROBS[0]).sample(many[7]), draws[7])


def test_multinomial_at_large_counts(key):
    totals = np.array([[300], [10**8 + 1]])
    dist = Multinomial(totals, PROBS)
    draws = np.asarray(dist.sample(key, (30_000,)))
    assert (draws.dtype, draws.shape) == (np.int32, (30_000, 2, 2, 4))
    assert np.all(draws.sum(-1) == totals)
    found = dist.log_prob(draws[:20])
    for i, j in np.ndindex(2, 2):
        exact = stats.multinomial(totals[i, 0], PROBS[j]).logpmf(draws[:20, i, j])
        np.testing.assert_allclose(found[:, i, j], exact, 1e-4, 1e-4)
    for j, k in itertools.product(range(2), range(1, 4)):
        assert_follows(draws[:, 1, j, k], stats.binom(totals[1, 0], PROBS[j, k]))


def test_multinomial_edges(key):
    certain = Multinomial([7, 7, 0], [[0, 1, 0], [0, 0, 1], [0.5, 0.5, 0]])
    assert certain.sample(key).tolist() == [[0, 7, 0], [0, 0, 7], [0, 0, 0]]
    assert certain.log_prob(certain.sample(key)).tolist() == [0, 0, 0]
    assert Multinomial(5, [1.0]).sample(key).tolist() == [5]
    outside = [[1, 1, 0], [4, -1, 0], [1.5, 2.5, 0], [1, 1, 1]]
    assert Multinomial(3, [0.5, 0.5, 0]).log_prob(outside).tolist() == [-inf] * 4
    slope = jax.grad(lambda p: Multinomial(3, jnp.stack([p, 1 - p, 0])).log_prob([2, 1, 0]))
    assert slope(0.25) == pytest.approx(2 / 0.25 - 1 / 0.75, rel=1e-5)


def test_dirichlet_draws_and_densities(key):
    dist = Dirichlet(CONCENTRATIONS)
    draws = np.asarray(dist.sample(key, (50_000,)))
    np.testing.assert_allclose(draws.sum(-1), 1, 1e-6)
    found = dist.log_prob(draws[:20])
    for i, a in enumerate(CONCENTRATIONS):
        x = draws[:, i].astype(float)
        x /= x.sum(-1, keepdims=True)
        assert_follows(x[:, 0], stats.beta(a[0], a[1] + a[2]))
        assert_follows(x[:, 1] / (x[:, 1] + x[:, 2]), stats.beta(a[1], a[2]))
        np.testing.assert_allclose(found[:, i], stats.dirichlet(a).logpdf(x[:20].T), 1e-4, 1e-4)
    sparse = Dirichlet(np.full(3, 1e-4))
    assert np.isfinite(sparse.log_prob(sparse.sample(key, (1000,)))).all()
    points = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0.4, 0.2], [-0.1, 0.6, 0.5]]
    expected = [stats.dirichlet([2, 5, 1]).logpdf(points[0]), -inf, -inf, -inf]
    np.testing.assert_allclose(Dirichlet([2, 5, 1]).log_prob(points), expected, 1e-5)


def test_dirichlet_gradients(key):
    a, x = np.array([0.5, 2, 3]), np.array([0.2, 0.3, 0.5])
    found = jax.grad(lambda a: Dirichlet(a).log_prob(x))(a)
    exact = special.digamma(a.sum()) - special.digamma(a) + np.log(x)
    np.testing.assert_allclose(found, exact, 1e-3, 1e-4)
    tangents = jax.jacfwd(lambda a: Dirichlet(a).sample(key, (20_000,)))(a)
    assert_mean(tangents, (np.eye(3) - a[:, None] / a.sum()) / a.sum())


def test_invalid_parameters_are_visible(key):
    even = [0.5, 0.5]
    counts = Multinomial([-1, 2.5, 2, 2, 2], [even, even, [0.1, 0.2], [-0.1, 1.1], [nan, 1]])
    assert np.all(counts.sample(key) == -2 * 10**9)
    assert np.isnan(counts.log_prob([1, 1])).all()
    shares = Dirichlet([[0, 1], [-1, 1], [nan, 1], [inf, 1]])
    assert np.isnan(shares.sample(key)).all()
    assert np.isnan(shares.log_prob(even)).all()


def test_shapes_that_do_not_fit_raise():
    with pytest.raises(ValueError, match="axis of categories"):
        Dirichlet(1.0)
    with pytest.raises(ValueError, match="do not broadcast"):
        Multinomial([1, 2, 3], PROBS)
    for dist in (Dirichlet([1, 1]), Multinomial(2, [0.5, 0.5])):
        with pytest.raises(ValueError, match="each of 2 categories"):
            dist.log_prob(1)


@pytest.mark.slow
def test_float64(key, x64):
    draws = Multinomial(10**12, PROBS[0]).sample(key, (20_000,))
    assert_follows(draws[:, 1], stats.binom(10**12, 0.125))
    x = [0.2, 0.3, 0.5]
    assert Dirichlet([2, 5, 1]).log_prob(x) == pytest.approx(stats.dirichlet([2, 5, 1]).logpdf(x))


def test_competing_risks_in_a_simulator():
    def week(leave, x, u):
        return Custom(Multinomial(x[0], jnp.stack([1 - 3 * leave, leave, 2 * leave])).sample)

    model = js.StateSpaceModel(
        lambda p: jnp.array([20, 0, 0]), week, lambda p, x, u: Poisson(x[2] + 0.5)
    )
    runs = js.map_runs(
        lambda key, p: js.particle_filter(key, model, p, [nan, 4], num_particles=2000),
        keys(21),
        np.r_[np.full(20, 0.1), 0.4],
    )
    gone = np.arange(21)
    exact = stats.binom(20, 0.7 * 0.2).pmf(gone) @ stats.poisson(gone + 0.5).pmf(4)
    assert_mean(np.exp(runs.log_likelihood[:20]), exact)
    assert runs.status[20] == js.Status.INVALID_DRAW


@pytest.mark.slow
def test_a_dirichlet_prior_brings_its_own_constraint(key):
    prior, counts = np.array([1.0, 2, 3]), np.array([12, 3, 5])
    fit = js.tempered_smc(
        key, Dirichlet(prior), lambda p: Multinomial(20, p).log_prob(counts), num_particles=1000
    )
    exact = stats.dirichlet_multinomial(prior, 20).logpmf(counts)
    assert abs(js.check(fit).log_evidence - exact) < 4.5 * fit.log_evidence_error < 0.5
