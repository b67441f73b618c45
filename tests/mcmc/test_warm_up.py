"""Default settings, from plain starts, on posteriors that nobody has scaled or centred."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Cauchy, MultivariateNormal, Normal
from tests.exact import assert_follows, assert_mean, keys

each_maker = pytest.mark.parametrize("make", [js.metropolis, js.slice_sampler])


def raw_regression(seed, rows=60):
    """Covariates from 1e-3 to 1e7, and the exact mean and sd of the coefficients."""
    rng = np.random.default_rng(seed)
    spreads = 10 ** rng.uniform(-2, 0, 3)
    sizes = np.array([1e-3, 10 ** rng.uniform(-3, 7), 1e7])
    x = np.float32(np.c_[np.ones(rows), sizes * (1 + spreads * rng.normal(size=(rows, 3)))])
    signal = x @ np.r_[10, rng.normal(size=3) / sizes / spreads]
    y = np.float32(10 ** rng.uniform(-3, 6) * (signal + rng.normal(size=rows)))
    units = np.r_[1, sizes]
    solver = np.linalg.pinv(x / units) / units[:, None]
    mean = solver @ y
    # Under flat priors the coefficients follow Student's t, with rows - 5 degrees of freedom.
    return x, y, mean, np.sqrt(np.square(y - x @ mean).sum() / (rows - 7) * (solver**2).sum(1))


@pytest.mark.parametrize(
    ("make", "thin"),
    [(js.metropolis, 16), (js.slice_sampler, 1), pytest.param(js.nuts, 1, marks=pytest.mark.slow)],
)
def test_raw_regressions(make, thin):
    def run(key, x, y):
        def log_density(p):
            return Normal(x @ p["slopes"], p["sd"]).log_prob(y).sum()

        kernel = make(log_density, constraints={"sd": js.positive})
        return js.run_chains(
            key, kernel, {"slopes": np.zeros(4), "sd": 1}, num_samples=400, thin=thin
        )

    x, y, mean, sd = map(np.array, zip(*map(raw_regression, range(16)), strict=True))
    runs = js.check(js.map_runs(run, keys(16), x, y))
    draws = (np.float64(runs.samples["slopes"]) - mean[:, None, None]) / sd[:, None, None]
    assert np.abs(draws.mean((1, 2))).max() < 0.15
    assert_mean(np.square(draws).mean((1, 2)), 1, error=0.02)


@pytest.mark.slow
def test_a_start_too_large_for_the_first_steps_to_change(key):
    target = Normal(np.array([3e12, 2.5]), np.array([1e11, 0.1]))
    for make in (js.metropolis, js.slice_sampler):
        kernel = make(lambda x: target.log_prob(x).sum())
        run = js.run_chains(key, kernel, [2.5e12, 2.0], num_samples=1, num_chains=200)
        assert_follows((run.samples[:, 0] - target.loc) / target.scale, stats.norm())


@pytest.mark.slow
def test_learnt_directions_still_reach_heavy_tails(key):
    kernel = js.slice_sampler(lambda x: Cauchy(0, 1).log_prob(x).sum())
    run = js.run_chains(key, kernel, np.zeros(5), num_samples=2000)
    assert js.check(run).summary().ess.min() > 800


@pytest.mark.parametrize(("make", "size"), [(js.slice_sampler, 30), (js.nuts, 120)])
@pytest.mark.slow
def test_slice_and_nuts_draw_almost_independently(make, size, key):
    root = tangled(size)
    run = js.run_chains(
        key,
        make(MultivariateNormal(np.ones(size), root @ root.T).log_prob),
        np.zeros(size),
        num_samples=500,
    )
    white = np.linalg.solve(root, np.float64(js.check(run).samples)[..., None] - 1)[..., 0]
    assert np.abs(white.mean((0, 1))).max() < 4.5 / np.sqrt(1000)
    assert_mean(np.square(white).mean((0, 1)), 1, error=0.01)


def tangled(size):
    """A square root of a covariance, which is diagonal if it is large."""
    rng = np.random.default_rng(size)
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0] if size < 100 else np.eye(size)
    return np.geomspace(0.1, 10, size)[:, None] * basis * np.geomspace(0.05, 1, size)


@pytest.mark.parametrize(("size", "chains"), [(2, 1), (30, 4), (120, 64)])
@pytest.mark.slow
def test_metropolis_learns_a_walk_near_the_best(size, chains, key):
    root = tangled(size)
    kernel = js.metropolis(MultivariateNormal(np.ones(size), root @ root.T).log_prob)
    factor = js.run_chains(
        key, kernel, np.zeros(size), num_samples=1, num_chains=chains
    ).final.states.tuning.factor
    whitened = np.linalg.solve(root, factor if factor.ndim == 2 else np.diag(factor))
    ratios = np.linalg.svd(whitened)[1] * np.sqrt(size) / 2.38
    assert 0.6 < ratios.min() <= ratios.max() < 1.5


def test_warm_up_leaves_none_of_many_chains_behind(key):
    target = Normal(np.array([1e5, -3e3, 0]), np.array([10, 1, 1e3]))
    kernel = js.metropolis(lambda x: target.log_prob(x).sum())
    run = js.run_chains(key, kernel, np.zeros(3), num_samples=1, num_chains=256)
    assert np.abs((run.samples - target.loc) / target.scale).max() < 5


@each_maker
@pytest.mark.slow
def test_warm_up_gathers_chains_no_more_than_chance_does(make):
    def end(key, place, sds, spread):
        def log_density(x):
            left, right = Normal(-place, sds[0]), Normal(place, sds[1])
            return jnp.logaddexp(left.log_prob(x).sum(), right.log_prob(x).sum())

        start = Normal(np.zeros(2), spread)
        return js.run_chains(key, make(log_density), start, num_samples=1).samples[:, 0]

    run = jax.jit(jax.vmap(end, (0, None, None, None)))
    for place, sds, spread in [
        (3.0, [1e-3] * 2, 1e-9),
        (1e4, [1, 1], 1e4),
        (300.0, [1, 0.3], 300.0),
    ]:
        ends = np.asarray(run(keys(400), place, np.float32(sds), spread))
        assert np.abs(np.abs(ends) - place).max() < 6 * max(sds)
        is_right = ends[..., 0] > 0
        share = is_right.mean()
        assert 0.1 < share < 0.9
        assert_mean(is_right.all(1) | ~is_right.any(1), share**4 + (1 - share) ** 4, error=0.03)
