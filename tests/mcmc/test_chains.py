import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import (
    Categorical,
    Exponential,
    Gamma,
    MultivariateNormal,
    Normal,
    Poisson,
)
from jaxsamp.mcmc.diagnostics import summarize
from tests.exact import assert_follows, assert_mean, assert_same, keys

standard = Normal().log_prob
each_maker = pytest.mark.parametrize("make", [js.metropolis, js.slice_sampler])


def two_modes(x):
    return jnp.logaddexp(Normal(-2, 0.5).log_prob(x), Normal(2, 0.5).log_prob(x))


def draws(kernel, initial, num_samples=1000, num_chains=100, **options):
    run = js.run_chains(
        jax.random.key(1),
        kernel,
        initial,
        num_samples=num_samples,
        num_chains=num_chains,
        **options,
    )
    return js.check(run).samples


@pytest.mark.slow
def test_two_modes():
    kernels = [js.slice_sampler(two_modes, width=width) for width in (0.01, 1, 100)]
    for kernel in (js.metropolis(two_modes, step_size=1.5), *kernels):
        x = draws(kernel, 0)
        assert_mean(np.stack([x, x**2], -1).mean(1), [0, 4.25], error=0.08)


def test_the_hastings_term():
    kernel = js.metropolis_hastings(
        Gamma(3, 1).log_prob, lambda x: numpyro.LogNormal(jnp.log(x), 1.0)
    )
    assert_mean(draws(kernel, 1).mean(1), 3, error=0.006)


def test_a_discrete_proposal():
    kernel = js.metropolis_hastings(Poisson(3.0).log_prob, lambda k: Poisson(k + 0.5))
    x = draws(kernel, 0.0, 1, 5000, num_warmup=200)
    assert x.dtype == jnp.int32
    assert_follows(x, stats.poisson(3))


def test_a_slice_with_no_stepping_out():
    kernel = js.slice_sampler(Exponential().log_prob, max_steps=0)
    assert_follows(draws(kernel, Exponential(), 1, 20_000, num_warmup=0, thin=50), stats.expon())


def test_slice_loops_end_and_count_their_caps(key):
    flat = js.slice_sampler(lambda x: 0.0)
    assert flat.step(key, flat.init(0.0))[1].num_capped == 2
    spike = js.slice_sampler(lambda x: jnp.where(x == 0, 0, -jnp.inf))
    state, info = spike.step(key, spike.init(0.0))
    assert (state.position, state.status, info.num_capped) == (0, 0, 1)


@pytest.mark.parametrize("rho", [0.8, 0.9])
def test_gibbs_on_a_correlated_normal(rho):
    def given(other):
        return lambda p: Normal(rho * p[other], np.sqrt(1 - rho**2))

    def joint(p):
        return standard(p["x"]) + given("x")(p).log_prob(p["y"])

    walk = js.mcmc_update(lambda density: js.metropolis(density, step_size=1), joint)
    kernel = js.gibbs({"x": given("y"), "y": given("x") if rho == 0.8 else walk})
    run = js.run_chains(
        jax.random.key(0), kernel, {"x": 0, "y": 0}, num_samples=1000, num_chains=100
    )
    x, y = run.samples["x"], run.samples["y"]
    assert_mean(np.stack([x * x, x * y, y * y], -1).mean(1), [1, rho, 1], error=0.03)
    assert np.all(run.acceptance_rate == 1) == (rho == 0.8)


def test_a_block_of_names_and_a_discrete_variable():
    cov = np.array([[1, 0.5], [0.5, 1]])
    kernel = js.gibbs(
        {
            "k": lambda p: Categorical([0.3, 0.7]),
            ("x", "y"): lambda p: MultivariateNormal(jnp.array([p["k"], 0]), cov),
        }
    )
    found = draws(kernel, {"k": 0.0, "x": 0, "y": 0}, num_warmup=0)
    assert found["k"].dtype == jnp.int32
    assert_mean(
        np.stack([found["x"], found["x"] * found["y"]], -1).mean(1), [0.7, 0.5], error=0.006
    )


@each_maker
def test_constraints_have_their_jacobians(make):
    def log_density(p):
        return -p["up"] + p["down"] * p["rate"]

    constraints = {
        "up": js.positive,
        "down": js.interval(-np.inf, 0),
        "box": js.interval(-1, 3),
        "rate": js.fixed,
    }
    found = draws(
        make(log_density, constraints=constraints),
        {"up": 1, "down": -1, "box": 0, "rate": 2},
        1,
        2000,
        num_warmup=200,
    )
    assert_follows(found["up"], stats.expon())
    assert_follows(-found["down"], stats.expon(0, 0.5))
    assert_follows(found["box"], stats.uniform(-1, 4))
    assert np.all(found["rate"] == 2)
    with pytest.raises(ValueError, match="sigma"):
        make(log_density, constraints={"sigma": js.positive}).init({"up": 1})


@each_maker
@pytest.mark.slow
def test_thinning_recording_and_resuming_change_no_draw(make, key):
    kernel = make(standard)
    whole = js.run_chains(key, kernel, 0.0, num_samples=202, num_warmup=50)
    for thin in (2, 101):
        thinned = js.run_chains(
            key, kernel, 0.0, num_samples=202 // thin, num_warmup=50, thin=thin, record=jnp.abs
        )
        assert_same(thinned.samples, np.abs(whole.samples[:, thin - 1 :: thin]), 1e-4)
    first = js.run_chains(key, kernel, 0.0, num_samples=101, num_warmup=50)
    second = js.run_chains(key, kernel, first.final, num_samples=101)
    assert_same(np.concatenate([first.samples, second.samples], 1), whole.samples, 1e-4)


def test_resuming_under_a_new_target_forgets_the_old_density(key):
    first = js.run_chains(key, js.metropolis(lambda x: standard(x) + 100), 0.0, num_samples=1)
    assert (
        js.run_chains(
            key, js.metropolis(standard), first.final, num_samples=200
        ).acceptance_rate.min()
        > 0.2
    )


def test_nuts_under_run_chains():
    kernel = blackjax.nuts(lambda p: standard(p["x"]).sum(), 0.8, jnp.ones(3))
    assert_follows(
        draws(kernel, {"x": Normal(jnp.zeros(3), 3)}, 1, 2000, num_warmup=30)["x"], stats.norm()
    )


MAKERS = [
    js.metropolis,
    js.slice_sampler,
    lambda f: js.metropolis_hastings(f, lambda x: Normal(x, 1)),
]


@pytest.mark.parametrize("make", MAKERS)
def test_failures_name_their_cause(make, key):
    def log_density(case, x):
        return jnp.array(
            [standard(x), Exponential().log_prob(x - 5), jnp.nan, jnp.log(x) - x, 0.0]
        )[case]

    runs = jax.vmap(
        lambda case: js.run_chains(key, make(lambda x: log_density(case, x)), 1.0, num_samples=50)
    )(jnp.arange(5))
    causes = ["OK", "BAD_START", "INVALID_DENSITY", "INVALID_DENSITY", "IMPROPER_DENSITY"]
    assert [js.Status(int(status)).name for status in runs.status[:, 0]] == causes
    assert np.isfinite(runs.samples[0]).all()
    assert np.isnan(runs.samples[1:]).all()
    with pytest.raises(ValueError, match=r"scalar.*\(3,\)"):
        js.run_chains(key, make(standard), np.zeros(3), num_samples=1)


@each_maker
def test_a_variable_with_no_prior_is_improper(make, key):
    run = js.run_chains(key, make(lambda x: standard(x[0])), np.zeros(2), num_samples=10)
    assert np.all(run.status == js.Status.IMPROPER_DENSITY)


@each_maker
def test_one_failed_chain_leaves_the_rest(make, key):
    run = js.run_chains(
        key, make(Exponential().log_prob), Normal(), num_samples=300, num_chains=200
    )
    sound = np.asarray(run.status == 0)
    assert 60 < sound.sum() < 140
    assert_mean(run.samples[sound].mean(1), 1, error=0.03)
    assert "BAD_START" in str(run.summary())


def test_a_chain_keeps_what_came_before_its_failure(key):
    kernel = js.gibbs({"x": lambda p: Normal(0, jnp.where(p["x"] < 2.5, 1.0, -1.0))})
    run = js.run_chains(key, kernel, {"x": 0.0}, num_samples=2000, num_warmup=0)
    np.testing.assert_array_equal(
        np.isnan(run.samples["x"]), np.arange(2000) >= run.failed_step[:, None]
    )
    assert run.failed_step.max() > 0


def test_stuck_chains_never_look_healthy(key):
    run = js.run_chains(key, js.metropolis(standard, step_size=1e9), 0.1, num_samples=1000)
    assert np.all(run.status == js.Status.STUCK)
    healthy = np.random.default_rng(0).normal(size=(4, 1000))
    for samples in (
        run.samples,
        np.arange(4.0)[:, None] + 0 * healthy,
        healthy * [[1], [1], [1], [0]],
    ):
        summary = summarize(samples, "OK")
        assert np.isnan([summary.ess, summary.r_hat]).all()
        assert "have not mixed" in str(summary)
    assert "R-hat is above" in str(summarize(healthy + np.arange(4)[:, None], "OK"))
    tiny = summarize(healthy * 1e-20, "OK")
    assert not tiny.warnings
    assert tiny.ess == pytest.approx(summarize(healthy, "OK").ess)
    assert tiny.mcse == pytest.approx(1e-20 / 4000**0.5, rel=0.1, abs=0)


def test_to_arviz(key):
    run = js.run_chains(
        key,
        js.metropolis(lambda p: standard(p["a"]["b"]).sum()),
        {"a": {"b": [0, 0]}},
        num_samples=9,
    )
    data = run.to_arviz()
    assert data.posterior["a.b"].shape == (4, 9, 2)
    assert_same(data.sample_stats["lp"].values, standard(run.samples["a"]["b"]).sum(2), 1e-5)


@pytest.mark.slow
def test_progress_changes_nothing(capsys):
    kernel = js.metropolis(standard)

    def run(key, progress):
        return js.run_chains(
            key, kernel, 0.0, num_samples=100, num_warmup=10, progress=progress
        ).samples

    quiet = jax.vmap(lambda key: run(key, False))(keys(4))
    assert not capsys.readouterr().err
    assert_same(jax.vmap(lambda key: run(key, True))(keys(4)), quiet, 1e-4)
    jax.effects_barrier()
    assert "100%" in capsys.readouterr().err
    assert_same(run(keys(4)[0], True), quiet[0], 1e-4)
    assert "100%" in capsys.readouterr().err


def test_memory_follows_the_draws_kept(key):
    def run(key):
        return js.run_chains(
            key, js.slice_sampler(standard), 0.0, num_samples=10, thin=10**7
        ).samples

    assert jax.jit(run).lower(key).compile().memory_analysis().temp_size_in_bytes < 100_000
    with pytest.raises(ValueError, match="GB"):
        js.run_chains(key, js.metropolis(standard), 0.0, num_samples=10**8, num_chains=10**5)


def test_mistakes(key):
    with pytest.raises(TypeError, match=r"js\.metropolis"):
        js.run_chains(key, standard, 0.0, num_samples=1)
    with pytest.raises(ValueError, match="step_size"):
        js.metropolis(standard, step_size=-1)
    with pytest.raises(ValueError, match="nothing is broadcast"):
        js.gibbs({"x": lambda p: Normal()}).init({"x": np.zeros(3)})
    with pytest.raises(ValueError, match="names"):
        js.gibbs({"x": lambda p: Normal()}).init({"y": 0.0})
    with pytest.raises(ValueError, match="Cannot differentiate"):
        jax.grad(
            lambda m: js.run_chains(
                key, js.metropolis(Normal(m).log_prob), 0.0, num_samples=1
            ).samples.mean()
        )(0.0)


def test_a_frozen_block_is_stuck_but_a_fixed_variable_is_not(key):
    frozen = js.mcmc_update(lambda f: js.metropolis(f, step_size=1e9), lambda p: standard(p["y"]))
    for updates, status in (({"y": frozen}, js.Status.STUCK), ({}, js.Status.OK)):
        run = js.run_chains(
            key, js.gibbs({"x": lambda p: Normal(), **updates}), {"x": 0, "y": 0.1}, num_samples=500
        )
        assert np.all(run.status == status)
        assert bool(run.summary().warnings) == bool(status)
        assert "fixed or stuck: y" in str(run.summary())


def test_resuming_with_other_steps_or_another_kernel(key):
    stuck = js.run_chains(key, js.metropolis(standard, step_size=1e9), 0.0, num_samples=100)
    for kernel in (
        js.metropolis(standard, step_size=1),
        js.metropolis(standard),
        js.slice_sampler(standard),
    ):
        assert (
            js.run_chains(
                key, kernel, stuck.final, num_samples=200, num_warmup=100
            ).acceptance_rate.min()
            > 0.2
        )
    with pytest.raises(ValueError, match="batch"):
        jax.vmap(lambda _: stuck)(keys(2)).summary()


def test_an_integer_start_is_promoted_before_another_block_uses_it(key):
    kernel = js.gibbs({"mu": lambda p: Normal(0, p["tau"] ** -2), "tau": lambda p: Gamma(20, 20)})
    assert kernel.init({"mu": 0, "tau": 1}).position["tau"].dtype == jnp.float32


UNTUNED = js.metropolis(lambda x: -(x**2) / 2, step_size=1)


@pytest.mark.parametrize("piece_seconds", [0, 0.5])
def test_warm_up_with_nothing_to_tune_is_steps_that_are_not_kept(piece_seconds, key, monkeypatch):
    monkeypatch.setattr("jaxsamp._jax.loops._PIECE_SECONDS", piece_seconds)
    whole = js.run_chains(key, UNTUNED, 9.0, num_samples=135, num_warmup=0).samples
    later = js.run_chains(key, UNTUNED, 9.0, num_samples=30, num_warmup=45, thin=3)
    assert_same(later.samples, whole[:, 47::3], 1e-5)
    assert_same(later.acceptance_rate, (np.diff(whole[:, 44:]) != 0).mean(1), 1e-6)
