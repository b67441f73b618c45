import signal
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxsamp as js
from benchmarks.evidence import regression, two_modes
from jaxsamp.distributions import Categorical, Custom, Exponential, Gamma, Normal, Poisson
from tests.bayes.shared import assert_stated
from tests.exact import approx, assert_mean, compilations, keys, output_of, python


def repeat(count, prior, log_likelihood, f, **options):
    """The log evidence and the expectation of `f`, each as (value or error, run)."""
    runs = [js.tempered_smc(key, prior, log_likelihood, **options) for key in keys(count)]
    evidence = [(js.check(run).log_evidence, run.log_evidence_error) for run in runs]
    return np.array(evidence).T, np.array([run.posterior.expectation(f) for run in runs]).T


def test_modes_of_unequal_width_get_their_weights():
    target = two_modes(2, 0.2)
    prior = Normal(np.zeros(2), target.prior_sd)
    evidence, share = repeat(
        60, prior, target.log_likelihood, lambda x: x[0] < 0, num_particles=2000
    )
    assert_stated(*evidence, target.log_evidence, error=0.008)
    assert_stated(*share, 0.3, error=0.003)


@pytest.mark.slow
def test_a_regression_in_thirty_dimensions():
    target = regression(30)
    prior = Normal(np.zeros(30), target.prior_sd)
    evidence, _ = repeat(20, prior, target.log_likelihood, lambda x: x[0], num_particles=1000)
    assert_stated(*evidence, target.log_evidence, error=0.05)


@pytest.mark.slow
def test_pumps_with_a_joint_prior(reference):
    _, hours, failures = np.loadtxt(reference("pumps.csv"), delimiter=",", skiprows=1).T
    shape, rate = Exponential(1.0), Gamma(0.1, 1.0)

    def sample(key):
        first, second, third = jax.random.split(key, 3)
        a, b = shape.sample(first), rate.sample(second)
        return a, b, Gamma(a, b).sample(third, (10,))

    def log_prob(p):
        return shape.log_prob(p[0]) + rate.log_prob(p[1]) + Gamma(*p[:2]).log_prob(p[2]).sum()

    evidence, mean = repeat(
        20,
        Custom(sample, log_prob),
        lambda p: Poisson(p[2] * hours).log_prob(failures).sum(),
        lambda p: p[0],
        num_particles=1000,
        constraints=js.positive,
    )
    assert_stated(*evidence, -36.57769, error=0.04)
    assert_stated(*mean, 0.69717, error=0.004)


@pytest.mark.slow
def test_whole_numbers_fixed_values_cut_priors_and_draws_that_underflow():
    ys, odds = np.array([1.5, -0.4, 2.2, 0.7]), np.array([0.5, 0.3, 0.2])
    prior = {"k": Categorical(odds), "half": Normal(), "precision": Gamma(0.01, 0.01), "sd": 0.7}

    def log_likelihood(p):
        first = Normal(p["k"], p["sd"]).log_prob(1.8) + Normal(p["half"], 1.0).log_prob(0.5)
        return first + Normal(0.0, p["precision"] ** -0.5).log_prob(ys).sum()

    masses = odds * stats.norm(np.arange(3), 0.7).pdf(1.8)
    half = 2 * stats.norm(0, 2**0.5).pdf(0.5) * stats.norm(0.25, 0.5**0.5).sf(0)
    exact = np.log(masses.sum() * half * stats.multivariate_t(np.zeros(4), df=0.02).pdf(ys))
    options = {"num_particles": 2001, "constraints": {"half": js.positive}}
    evidence, last = repeat(30, prior, log_likelihood, lambda p: p["k"] == 2, **options)
    assert_stated(*evidence, exact, error=0.025)
    assert_stated(*last, masses[2] / masses.sum(), error=0.004)

    run = js.tempered_smc(jax.random.key(0), prior, log_likelihood, **options)
    draws = run.posterior.samples
    assert draws["k"].shape == (2001,) and jnp.issubdtype(draws["k"].dtype, jnp.integer)
    assert np.all(draws["sd"] == np.float32(0.7)) and draws["half"].min() > 0
    assert run.posterior.log_normalizer == approx(run.log_evidence, abs=1e-5)
    assert run.posterior.log_normalizer_error == approx(run.log_evidence_error, rel=1e-3)


def fenced(fence, beyond, x):
    return jnp.where(x < fence, Normal(x, 0.5).log_prob(1.0), beyond)


def run_fenced(key, fence=np.inf, beyond=0.0, sd=1.0, **options):
    log_likelihood = Partial(fenced, fence, beyond)
    return js.tempered_smc(key, Normal(0.0, sd), log_likelihood, num_particles=1000, **options)


UNFENCED = stats.norm(0, 1.25**0.5).logpdf(1.0)


def test_statuses(key, capsys):
    whole = js.check(run_fenced(key))
    assert "log_evidence_error" in str(whole)
    with compilations() as seen:
        assert float(run_fenced(key, progress=True).log_evidence) == float(whole.log_evidence)
    assert not seen and "temperature 1/1" in capsys.readouterr().err

    cut = js.check(run_fenced(key, 0.8, -np.inf))
    assert abs(cut.log_evidence - UNFENCED - np.log(0.5)) < 4 * cut.log_evidence_error < 0.2
    js.check(run_fenced(key, 3.0, np.nan))
    for options, status in [
        ({"fence": 1.0, "beyond": np.nan}, js.Status.INVALID_DENSITY),
        ({"fence": -9.0, "beyond": -np.inf}, js.Status.ZERO_WEIGHTS),
        ({"sd": -1.0}, js.Status.INVALID_DRAW),
    ]:
        run = run_fenced(key, **options)
        assert run.status == run.posterior.status == status
        assert run.log_evidence == -np.inf and np.isnan(run.posterior.samples).all()
    few = run_fenced(key, -2.7, -np.inf)
    assert few.status == few.posterior.status == js.Status.DEGENERATE
    assert np.isfinite(few.log_evidence) and few.log_evidence_error == np.inf


def test_a_plain_call_sees_what_the_likelihood_captures_now(key):
    def run():
        return js.tempered_smc(
            key, Normal(), lambda x: fenced(np.inf, 0, x - y[0]), num_particles=1000
        )

    y = np.zeros(1, np.float32)
    assert run().mean == approx(0.8, abs=0.08)
    y[0] = -2
    assert run().mean == approx(-0.8, abs=0.08)


@pytest.mark.slow
def test_a_batch_under_jit_in_float64_spares_its_sound_runs(x64):
    fences = np.r_[1.0, np.full(199, np.inf)]
    runs = jax.jit(jax.vmap(lambda key, x: run_fenced(key, x, np.nan)))(keys(200), fences)
    assert runs.status.tolist() == [js.Status.INVALID_DENSITY] + [0] * 199
    assert runs.log_evidence.dtype == runs.posterior.samples.dtype == np.float64
    assert_stated(runs.log_evidence[1:], runs.log_evidence_error[1:], UNFENCED, error=0.003)
    assert_mean(runs.posterior.variance[1:], 0.2, error=0.002)


@pytest.mark.slow
def test_three_devices_share_the_work_until_ctrl_c():
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        import jax
        jax.config.update("jax_num_cpu_devices", 3)
        from tests.bayes.test_tempered import run_fenced
        run = run_fenced(jax.random.key(0))
        print(run.log_evidence, run.log_evidence_error, flush=True)
        try:
            while True:
                run_fenced(jax.random.key(0), sd=1e15)
        except KeyboardInterrupt:
            print("stopped")
    """
    process = python(code, stderr=subprocess.DEVNULL)
    value, error = map(float, process.stdout.readline().split())
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert output_of(process, 20) == "stopped\n"
    assert abs(value - UNFENCED) < 4 * error < 0.2


@pytest.mark.parametrize(
    ("prior", "options", "error", "words"),
    [
        (Normal().log_prob, {}, TypeError, "Got a function"),
        ({"a": 1.0}, {}, TypeError, "prior must be a distribution"),
        (Custom(log_prob=jnp.negative), {}, TypeError, "drawn from and scored"),
        (Normal(), {"num_particles": 10}, ValueError, "at least 64"),
        (Normal(np.zeros(2)), {}, ValueError, "log_likelihood must return a scalar"),
        ([Normal(), Normal()], {"constraints": [js.fixed]}, ValueError, "cannot be js.fixed"),
        (Poisson(1.0), {"constraints": js.positive}, ValueError, "whole numbers"),
    ],
)
def test_mistakes(prior, options, error, words, key):
    with pytest.raises(error, match=words):
        js.tempered_smc(key, prior, jnp.negative, **{"num_particles": 100} | options)
