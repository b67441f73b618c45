"""Default settings on public posteriors."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Categorical, Cauchy, Exponential, Gamma, Normal, Poisson
from tests.exact import assert_posterior
from tests.models import column

pytestmark = pytest.mark.slow


def test_coal(reference, key):
    ys = column(reference("coal.csv"))
    sums, years = jnp.cumsum(ys), np.arange(1, 113)

    def change(p):
        logits = sums * jnp.log(p["early"] / p["late"]) + years * (p["late"] - p["early"])
        return Categorical(logits=logits[:-1])

    kernel = js.gibbs(
        {
            "early": lambda p: Gamma(1 + sums[p["k"]], 2 + p["k"]),
            "late": lambda p: Gamma(1 + sums[-1] - sums[p["k"]], 112 - p["k"]),
            "k": change,
        }
    )
    run = js.run_chains(key, kernel, {"early": 1, "late": 1, "k": 10}, num_samples=5000)
    assert_posterior(run, {"k": 39.07101, "early": 3.06424, "late": 0.92237})


@pytest.mark.parametrize("make", [js.metropolis, js.slice_sampler])
def test_pumps(make, reference, key):
    _, times, failures = np.loadtxt(reference("pumps.csv"), delimiter=",", skiprows=1).T

    def log_density(p):
        prior = Exponential().log_prob(p["alpha"]) + Gamma(0.1, 1).log_prob(p["beta"])
        rates = Gamma(p["alpha"], p["beta"]).log_prob(p["theta"])
        return prior + (rates + Poisson(p["theta"] * times).log_prob(failures)).sum()

    start = {"alpha": 1, "beta": 1, "theta": np.ones(10)}
    theta = [
        0.05982,
        0.10183,
        0.08924,
        0.11579,
        0.60134,
        0.60939,
        0.89254,
        0.89254,
        1.58631,
        1.98983,
    ]
    make = functools.partial(make, constraints=js.positive)
    blocks = js.gibbs(
        {
            "theta": lambda p: Gamma(p["alpha"] + failures, p["beta"] + times),
            ("alpha", "beta"): js.mcmc_update(make, log_density),
        }
    )
    for kernel in (make(log_density), blocks):
        run = js.run_chains(key, kernel, start, num_samples=5000)
        assert_posterior(run, {"alpha": 0.69717, "beta": 0.92681, "theta": np.array(theta)})


def eight_schools_noncentered(data):
    def log_density(p):
        prior = Normal(0, 5).log_prob(p["mu"]) + Cauchy(0, 5).log_prob(p["tau"])
        fit = Normal(p["mu"] + p["tau"] * p["z"], data["sigma"]).log_prob(data["y"])
        return prior + (Normal().log_prob(p["z"]) + fit).sum()

    return log_density, {"mu": 0, "tau": 1, "z": np.zeros(8)}, {"tau": js.positive}


def arK(data):
    y = np.array(data["y"])
    lags = np.stack([y[5 - k : -k] for k in range(1, 6)], 1)

    def log_density(p):
        prior = Normal(0, 10).log_prob(jnp.append(p["beta"], p["alpha"])).sum()
        fit = Normal(p["alpha"] + lags @ p["beta"], p["sigma"]).log_prob(y[5:]).sum()
        return prior + Cauchy(0, 2.5).log_prob(p["sigma"]) + fit

    return log_density, {"alpha": 0, "beta": np.zeros(5), "sigma": 1}, {"sigma": js.positive}


def garch11(data):
    y = jnp.array(data["y"])

    def log_density(p):
        def step(variance, gap):
            return p["alpha0"] + p["alpha1"] * gap**2 + p["beta1"] * variance, variance

        variances = jax.lax.scan(step, float(data["sigma1"]) ** 2, y - p["mu"])[1]
        fit = Normal(p["mu"], jnp.sqrt(variances)).log_prob(y).sum()
        return jnp.where(p["alpha1"] + p["beta1"] < 1, fit, -jnp.inf)

    constraints = {"alpha0": js.positive, "alpha1": js.interval(0, 1), "beta1": js.interval(0, 1)}
    return log_density, {"mu": 0, "alpha0": 1, "alpha1": 0.3, "beta1": 0.3}, constraints


def kidscore_momiq(data):
    def log_density(p):
        fit = Normal(p["beta"][0] + p["beta"][1] * np.array(data["mom_iq"]), p["sigma"])
        return fit.log_prob(data["kid_score"]).sum() + Cauchy(0, 2.5).log_prob(p["sigma"])

    return log_density, {"beta": np.zeros(2), "sigma": 1}, {"sigma": js.positive}


def kidscore_interaction(data):
    school, iq = np.array(data["mom_hs"]), np.array(data["mom_iq"])
    design = np.c_[np.ones(len(iq)), school, iq, school * iq]

    def log_density(p):
        fit = Normal(design @ p["beta"], p["sigma"])
        return fit.log_prob(data["kid_score"]).sum() + Cauchy(0, 2.5).log_prob(p["sigma"])

    return log_density, {"beta": np.zeros(4), "sigma": 1}, {"sigma": js.positive}


@pytest.mark.parametrize("make", [js.metropolis, js.slice_sampler])
@pytest.mark.parametrize(
    "posterior", [eight_schools_noncentered, arK, garch11, kidscore_momiq, kidscore_interaction]
)
def test_posteriordb(posterior, make, reference, key):
    stored = json.loads(reference(f"posteriordb/{posterior.__name__}.json").read_text())
    log_density, start, constraints = posterior(stored["data"])
    run = js.run_chains(key, make(log_density, constraints=constraints), start, num_samples=5000)

    def published(field):
        """Where no error is given, it is that of 10,000 independent draws."""
        found = {}
        for name, values in stored["reference"].items():
            value = values.get(field, values["sd"] / 100)
            found.setdefault(name.partition("[")[0], []).append(value)
        return {name: np.squeeze(values) for name, values in found.items() if name in start}

    assert_posterior(run, published("mean"), published("mcse_mean"))
