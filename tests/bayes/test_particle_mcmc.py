import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Gamma, Normal, Uniform
from tests.bayes.shared import simulator
from tests.exact import assert_mean, assert_posterior, kalman
from tests.models import (
    GAPPED,
    VOLATILITY_CONSTRAINTS,
    U,
    linear,
    linear_exact,
    linear_guide,
    pound_dollar,
    volatility,
)

YS, INPUTS = np.r_[GAPPED, 1.0, -0.5], np.r_[U, -1.0, 0.0]
log_prior = Normal(0, 1).log_prob


GRID = np.linspace(-4, 4, 401)


@pytest.fixture(scope="module")
def quadrature():
    """The Kalman filter at each value of the coefficient, and the posterior weights of those."""
    filters = [linear_exact(a, YS, INPUTS) for a in GRID]
    return filters, special.softmax([f.log_likelihood for f in filters] + stats.norm.logpdf(GRID))


@pytest.fixture(scope="module")
def moments(quadrature):
    """The first two posterior moments of the coefficient."""
    return quadrature[1] @ np.stack([GRID, GRID**2], 1)


def assert_moments(draws, moments):
    assert_mean(np.stack([draws, draws**2], -1).mean(1), moments, error=0.009)


@pytest.mark.slow
def test_pmmh_is_exact_with_few_particles(moments, key):
    kernel = js.pmmh(linear, YS, log_prior, inputs=INPUTS, num_particles=3, proposal=linear_guide)
    run = js.check(js.run_chains(key, kernel, 0, num_samples=4000, num_chains=64))
    assert_moments(run.samples, moments)
    assert run.final.states.tuning.factor[0, 0] > 0.2


@pytest.mark.parametrize(("model", "size"), [(simulator, 20), (linear, 4)])
@pytest.mark.slow
def test_pmmh_keeps_paths_that_go_with_their_parameters(model, size, quadrature, moments, key):
    kernel = js.pmmh(model, YS, log_prior, inputs=INPUTS, num_particles=size, keep_path=True)
    run = js.check(js.run_chains(key, kernel, 0, num_samples=4000, num_chains=64))
    a, (initial, states) = run.samples["params"], run.samples["path"]
    assert initial.shape == (64, 4000) and np.all(run.final.position["path"][0] == initial[:, -1])
    assert_moments(a, moments)
    filters, weights = quadrature
    means, variances = np.moveaxis([f.smoothed for f in filters], 1, 0)
    assert_mean(states.mean(1), weights @ means, error=0.01)
    assert_mean((states**2).mean(1), weights @ (means**2 + variances), error=0.02)
    assert_mean((a[..., None] * states).mean(1), (weights * GRID) @ means, error=0.01)
    if model is simulator:
        again = js.run_chains(key, kernel, run.final, num_samples=1)
        has_stayed = again.samples["params"][:, 0] == a[:, -1]
        assert np.all(has_stayed == (again.samples["path"][0][:, 0] == initial[:, -1]))


@pytest.mark.slow
def test_pmmh_on_a_panel(key):
    panel = js.Panel([YS, YS[:3]], [INPUTS, -INPUTS[:3]])
    logs = [
        linear_exact(a, YS, INPUTS).log_likelihood
        + linear_exact(a, YS[:3], -INPUTS[:3]).log_likelihood
        for a in GRID
    ]
    weights = special.softmax(logs + stats.norm.logpdf(GRID))
    kernel = js.pmmh(simulator, panel, log_prior, num_particles=200, step_size=0.7)
    run = js.check(js.run_chains(key, kernel, 0, num_samples=2000, num_chains=32, num_warmup=100))
    assert_mean(run.samples.mean(1), weights @ GRID, error=0.015)
    with pytest.raises(ValueError, match="one series"):
        js.pmmh(simulator, panel, log_prior, num_particles=200, keep_path=True)


@pytest.mark.parametrize("options", [{}, {"proposal": linear_guide}, {"ess_threshold": 0.6}])
def test_paths_are_exact_across_gaps_with_three_particles(options, key):
    ys = np.array([np.nan, np.nan, 3.0, np.nan, np.nan, -1.0, 0.0])
    kernel = js.gibbs({"path": js.path_update(linear, ys, num_particles=3, **options)})
    start = {"params": 0.9, "path": (0, np.zeros(7))}
    run = js.check(js.run_chains(key, kernel, start, num_samples=2000, num_chains=64))
    states, (mean, variance) = run.samples["path"][1], linear_exact(0.9, ys).smoothed
    assert_mean(states.mean(1), mean, error=0.03)
    assert_mean(((states - mean) ** 2).mean(1), variance, error=0.04)


@pytest.mark.slow
def test_particle_gibbs_is_exact_with_three_particles(moments, key):
    def log_density(p):
        return log_prior(p["params"]) + linear.log_joint(p["params"], p["path"], YS, INPUTS)

    kernel = js.gibbs(
        {
            "path": js.path_update(linear, YS, inputs=INPUTS, num_particles=3),
            "params": js.mcmc_update(js.slice_sampler, log_density),
        }
    )
    run = js.run_chains(
        key, kernel, {"params": 0, "path": (0, np.zeros(5))}, num_samples=2000, num_chains=64
    )
    assert_moments(js.check(run).samples["params"], moments)


@pytest.mark.slow
def test_particle_gibbs_with_a_lag_recovers_from_an_impossible_start(key):
    model = js.StateSpaceModel(
        lambda p: (Normal(), Normal()),
        lambda p, x, u: (Normal(0.2 * x[0] + 0.7 * x[1], 0.5), x[0]),
        lambda p, x, u: Normal(x[0], 1),
    )
    exact = kalman(YS, [[0.2, 0.7], [1, 0]], np.diag([0.25, 0]), [1, 0], 1, [0, 0], np.eye(2))
    kernel = js.gibbs({("first", "rest"): js.path_update(model, YS, num_particles=10)})
    start = {"first": (0, 0), "rest": (np.ones(5), np.zeros(5))}
    run = js.check(
        js.run_chains(key, kernel, start, num_samples=500, num_chains=64, num_warmup=100)
    )
    assert_mean(np.stack(run.samples["rest"], -1).mean(1), exact.smoothed[0], error=0.02)


@pytest.mark.slow
def test_pmmh_rejects_no_support_and_reports_nan(key):
    def run(observation):
        model = js.StateSpaceModel(lambda p: 0.0, lambda p, x, u: x, lambda p, x, u: observation(p))
        kernel = js.pmmh(model, [0.0], log_prior, num_particles=2)
        return js.run_chains(key, kernel, 0.5, num_samples=1000, num_chains=32)

    boxed = js.check(run(lambda p: Uniform(p - 1, p + 1)))
    assert_moments(boxed.samples, [0, stats.truncnorm(-1, 1).var()])
    assert np.all(run(lambda p: Normal(0, p)).status == js.Status.INVALID_DENSITY)


def test_mistakes():
    kernel = js.gibbs({"path": js.path_update(simulator, YS, inputs=INPUTS, num_particles=5)})
    with pytest.raises(TypeError, match="transition's density"):
        js.run_chains(
            jax.random.key(0), kernel, {"params": 0.5, "path": (0, np.zeros(5))}, num_samples=1
        )
    with pytest.raises(ValueError, match="2 particles"):
        js.path_update(linear, YS, num_particles=1)


def volatility_prior(p):
    precision = Gamma(2.5, 0.025).log_prob(p["sigma"] ** -2) - 3 * jnp.log(p["sigma"])
    return (
        Beta(20, 1.5).log_prob((p["phi"] + 1) / 2)
        + precision
        + Normal(0, 10**0.5).log_prob(p["mu"])
    )


START, MEANS = {"mu": 0, "phi": 0.9, "sigma": 0.3}, {"mu": -0.87, "phi": 0.97801, "sigma": 0.15745}


@pytest.mark.slow
def test_pound_dollar_by_pmmh(reference, key):
    kernel = js.pmmh(
        volatility,
        pound_dollar(reference),
        volatility_prior,
        num_particles=16,
        constraints=VOLATILITY_CONSTRAINTS,
    )
    run = js.run_chains(key, kernel, START, num_samples=1500)
    assert_posterior(run, MEANS)
    # A random walk, even on the exact likelihood, gives under 600.
    assert min(run.summary().ess.values()) > 900


@pytest.mark.slow
def test_pound_dollar_by_particle_gibbs(reference, key):
    ys = pound_dollar(reference)

    def log_density(p):
        return volatility_prior(p["params"]) + volatility.log_joint(p["params"], p["path"], ys)

    kernel = js.gibbs(
        {
            "path": js.path_update(volatility, ys, num_particles=8),
            "params": js.mcmc_update(
                lambda f: js.slice_sampler(f, constraints=VOLATILITY_CONSTRAINTS), log_density
            ),
        }
    )
    start = {"params": START, "path": (0, np.zeros(len(ys)))}
    assert_posterior(
        js.run_chains(
            key, kernel, start, num_samples=4000, num_warmup=500, record=lambda p: p["params"]
        ),
        MEANS,
    )


@pytest.mark.slow
def test_pmmh_in_gibbs_follows_its_prior(moments, key):
    def joint(p):
        return Normal(0, 0.8).log_prob(p["centre"]) + Normal(p["centre"], 0.6).log_prob(p["a"])

    kernel = js.gibbs(
        {
            "centre": lambda p: Normal(0.64 * p["a"], 0.48),
            "a": js.mcmc_update(
                lambda prior: js.pmmh(
                    simulator, YS, prior, inputs=INPUTS, num_particles=20, step_size=0.5
                ),
                joint,
            ),
        }
    )
    run = js.run_chains(key, kernel, {"centre": 0, "a": 0}, num_samples=4000, num_chains=64)
    assert_moments(js.check(run).samples["a"], moments)


@pytest.mark.slow
def test_pmmh_resumes_on_longer_data(key):
    short, long = (
        js.pmmh(
            simulator, ys, log_prior, inputs=np.zeros(len(ys)), num_particles=200, step_size=0.2
        )
        for ys in (YS, np.tile(YS, 8))
    )
    first = js.run_chains(key, short, 0, num_samples=1, num_warmup=50)
    assert js.run_chains(key, long, first.final, num_samples=100).acceptance_rate.min() > 0.1
