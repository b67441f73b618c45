import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Gamma, Normal
from tests.bayes.shared import assert_stated, simulator
from tests.exact import approx, keys
from tests.models import linear_exact, pound_dollar, volatility

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=40)
YS = np.convolve(INPUTS + RNG.normal(size=40), 0.7 ** np.arange(40))[:40] + RNG.normal(0, 0.5, 40)
YS[[3, 20, 21]] = np.nan


def exact(num_rows=40):
    """The log evidence and the posterior mean, by quadrature of the Kalman filter's likelihood."""
    grid = np.linspace(-2, 3, 251)
    logs = [linear_exact(a, YS[:num_rows], INPUTS[:num_rows]).log_likelihood for a in grid]
    logs += stats.norm.logpdf(grid)
    return special.logsumexp(logs) + np.log(grid[1] - grid[0]), special.softmax(logs) @ grid


def run(key, ys=YS, num_particles=128, **options):
    sizes = {"num_parameters": 400, "num_particles": num_particles}
    return js.smc_squared(key, simulator, Normal(), ys, inputs=INPUTS, **sizes, **options)


def test_a_simulator_with_gaps_and_inputs_has_the_kalman_evidence():
    runs, (evidence, mean) = [js.check(run(key)) for key in keys(30)], exact()
    values, errors, steps = (
        np.array([getattr(one, name) for one in runs])
        for name in ("log_evidence", "log_evidence_error", "log_evidence_steps")
    )
    assert_stated(values, errors, evidence, error=0.04)
    assert_stated(*np.array([x.posterior.expectation(lambda a: a) for x in runs]).T, mean, 0.002)
    assert steps.sum(1) == approx(values, abs=1e-3)
    assert steps[:, :10].sum(1).mean() == approx(exact(10)[0], abs=0.1)
    assert np.abs(steps[:, np.isnan(YS)]).max() < 1e-5
    assert {int(one.num_particles) for one in runs} == {128}
    assert "num_particles: 128" in str(runs[0])


def test_a_failure_gives_its_row(key, capsys):
    failed = run(key, np.where(np.arange(40) == 25, np.inf, YS), progress=True)
    assert (failed.status, failed.failed_step) == (js.Status.ZERO_WEIGHTS, 25)
    assert np.isnan(failed.log_evidence_steps).tolist() == [False] * 25 + [True] * 15
    assert re.search(r"rows 2[56]/40", capsys.readouterr().err)


@pytest.mark.slow
def test_too_few_particles_are_doubled_unless_traced(key):
    grown = js.check(run(key, num_particles=4))
    assert grown.num_particles in (32, 64, 128)
    assert abs(grown.log_evidence - exact()[0]) < 4 * grown.log_evidence_error < 1.5
    traced = jax.jit(lambda key: run(key, num_particles=4))(key)
    assert (traced.status, traced.num_particles) == (js.Status.DEGENERATE, 4)
    assert traced.failed_step >= 0 and traced.log_evidence_error == np.inf


@pytest.mark.slow
def test_pound_dollar(reference, key):
    def usual(p):
        return {"mu": p["mu"], "phi": 2 * p["beta"] - 1, "sigma": p["precision"] ** -0.5}

    model = js.StateSpaceModel(
        lambda p: volatility.initial(usual(p)),
        lambda p, x, u: volatility.transition(usual(p), x, u),
        lambda p, x, u: Normal(0.0, jnp.exp(x / 2)),
    )
    prior = {"mu": Normal(0, 10**0.5), "beta": Beta(20, 1.5), "precision": Gamma(2.5, 0.025)}
    found = js.smc_squared(
        key, model, prior, pound_dollar(reference), num_parameters=400, num_particles=256
    )
    means, errors = js.check(found).posterior.expectation(usual)
    for name, mean, sd in (
        ("mu", -0.87, 0.333),
        ("phi", 0.97801, 0.0108),
        ("sigma", 0.15745, 0.0315),
    ):
        assert abs(means[name] - mean) < 4 * errors[name] < 0.6 * sd
