"""The verdict on a run: mixing, invalid proposals and divergences."""

import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

import jaxsamp as js
from jaxsamp.distributions import Binomial, Normal
from jaxsamp.mcmc.diagnostics import summarize
from jaxsamp.mcmc.mixing import disagreement
from tests.exact import assert_mean, assert_same

standard = Normal().log_prob


@jax.jit
def alarms(runs):
    """For each run of draws, whether its chains are said to disagree."""
    return jax.vmap(lambda x: disagreement(x, jnp.ones(len(x), bool)).any())(runs)


def test_healthy_chains_seldom_disagree():
    rng = np.random.default_rng(0)
    # Each chain is worth 25 draws, which is little.
    slow = signal.lfilter([1], [1, -0.6], rng.normal(size=(2000, 4, 120, 3)), axis=2)[:, :, 20:]
    for draws in (slow, np.exp(slow), slow > 3, 1e30 * slow, 1e4 + slow / 10, 0.1 + 0 * slow):
        assert alarms(np.float32(draws)).mean() < 0.01
    many = rng.standard_cauchy(size=(20, 4, 50, 1000))
    assert not alarms(many).any()
    assert not alarms(many > 0).any()


def test_chains_that_differ_in_one_place_or_one_spread_disagree():
    draws = np.random.default_rng(0).normal(size=(20, 4, 100, 100))
    shifted, narrow, drifting = draws.copy(), draws.copy(), draws.copy()
    shifted[:, 0, :, 7] += 3
    narrow[:, :2, :, 7] *= 0.01
    drifting[..., 7] += np.linspace(0, 5, 100)
    assert not alarms(draws).any()
    for wrong in (shifted, narrow, drifting, 1e-30 * shifted):
        assert alarms(wrong).all()


def test_chains_in_two_modes_have_not_mixed(key):
    def log_density(p):
        return jnp.logaddexp(Normal(-9).log_prob(p["x"]), Normal(9).log_prob(p["x"]))

    kernel = js.metropolis(log_density, step_size=2)

    def run(initial, **options):
        return js.run_chains(key, kernel, initial, num_samples=500, **options)

    starts = np.array([[9, 9, 9, 9], [9, 9, -9, 9], [9, np.nan, -9, 9]])
    runs = jax.jit(jax.vmap(lambda x: run({"x": x}, per_chain=True)))(starts)
    names = [[js.Status(int(code)).name for code in row] for row in runs.status]
    assert names[:2] == [["OK"] * 4, ["NOT_MIXED"] * 4]
    assert names[2] == ["NOT_MIXED", "BAD_START", "NOT_MIXED", "NOT_MIXED"]
    with pytest.raises(js.SamplingError, match=r"run \(1, 0\).*R-hat is .* for x.*tempered_smc"):
        js.check(runs)

    apart = run([{"x": x} for x in starts[1]], per_chain=True)
    assert_same(apart.samples["x"], runs.samples["x"][1], 1e-4)
    assert_same(apart.samples["x"].mean(1), starts[1], 0.1)
    assert "tempered_smc" in str(apart.summary())
    assert not apart.final.status.any()
    with pytest.raises(ValueError, match="has 4 chains"):
        run({"x": starts[1]}, per_chain=True, num_chains=3)
    with pytest.raises(ValueError, match="a row for each chain"):
        run({"x": 9.0}, per_chain=True)


def walk(log_density, constraints):
    def proposal(p):
        return {name: Normal(x, 2) for name, x in p.items()}

    return js.metropolis_hastings(log_density, proposal, constraints=constraints)


@pytest.mark.parametrize("make", [functools.partial(js.metropolis, step_size=2), walk])
def test_a_float_that_never_moves_has_not_mixed_unless_it_is_fixed(make, key):
    def log_density(p):
        return Normal(3e9, 1e8).log_prob(p["big"]) + standard(p["small"])

    def run(constraints):
        kernel = make(log_density, constraints=constraints)
        return js.run_chains(key, kernel, {"big": 2.5e9, "small": 0}, num_samples=2000)

    with pytest.raises(js.SamplingError, match=r"NOT_MIXED.*big never moved"):
        js.check(run(None))
    assert not js.check(run({"big": js.fixed})).summary().warnings


def test_a_rare_indicator_raises_no_alarm(key):
    kernel = js.gibbs({"z": lambda p: Binomial(jnp.ones(30, int), 3e-4), "x": lambda p: Normal()})
    run = js.run_chains(key, kernel, {"z": np.zeros(30, int), "x": 0.0}, num_samples=2000)
    chains_with_one = run.samples["z"].any(1).sum(0)
    assert {0, 1, 2} <= set(chains_with_one.tolist())
    assert not js.check(run).summary().warnings
    apart = np.random.default_rng(0).random((4, 2000)) < [[0], [0.5], [0.5], [0.5]]
    assert "tempered_smc" in str(summarize(apart, "OK"))


def in_gibbs(log_density):
    update = js.mcmc_update(lambda f: js.metropolis(f, step_size=1), log_density)
    return js.gibbs({"y": lambda p: Normal(), "x": update})


@pytest.mark.parametrize(
    "make",
    [
        lambda f: js.metropolis(f, step_size=1),
        lambda f: js.slice_sampler(f, width=1),
        lambda f: js.metropolis_hastings(f, lambda p: {"x": Normal(p["x"]), "y": Normal(p["y"])}),
        in_gibbs,
    ],
    ids=["metropolis", "slice", "hastings", "gibbs"],
)
def test_a_nan_at_a_proposal_is_a_rejection_that_is_counted(make, key):
    def run(edge, beyond):
        kernel = make(lambda p: jnp.where(p["x"] < edge, standard(p["x"]), beyond) - p["y"] ** 2)
        start = {"x": 0.0, "y": 0.0}
        return js.run_chains(key, kernel, start, num_samples=4000, num_warmup=0)

    edges = np.array([3.6, 3.6, 3.6, 1])
    runs = jax.vmap(run)(edges, np.array([-np.inf, np.nan, np.inf, np.nan]))
    bounded, rare, infinite, common = (jax.tree.map(lambda x, i=i: x[i], runs) for i in range(4))
    assert "num_invalid" not in str(js.check(bounded))
    for found in (rare, infinite):
        assert_same(js.check(found).samples, bounded.samples)
        assert "num_invalid" in str(found)
        assert f"{found.num_invalid.sum()} proposals were rejected" in str(found.summary())
    if make is in_gibbs:  # whose proposals are normal, with a variance of two
        assert_mean(rare.num_invalid / 40, 100 * stats.norm.sf(3.6 / 2**0.5), error=0.15)
    assert np.isnan(common.samples["x"]).all()
    place = common.final.states.invalid_at["x"][0]
    assert place >= 1
    with pytest.raises(js.SamplingError, match=rf"INVALID_DENSITY.*such as {{x: {place:.6g}, y"):
        js.check(common)


@pytest.mark.slow
def test_divergences_are_counted_and_many_are_a_soft_failure(key):
    def run(edge):
        def log_density(x):
            return jnp.where(x < edge, standard(x), -jnp.inf)

        kernel = blackjax.nuts(log_density, 0.7, jnp.ones(1))
        return js.run_chains(key, kernel, 0.0, num_samples=2000, num_warmup=0)

    runs = jax.vmap(run)(np.array([99, 3.5, 1.5]))
    none, few, many = (jax.tree.map(lambda x, i=i: x[i], runs) for i in range(3))
    assert "num_divergent" not in str(js.check(none))
    assert "num_divergent" in str(js.check(few))
    assert f"{few.num_divergent.sum()} steps diverged" in str(few.summary())
    with pytest.raises(js.SamplingError, match=r"NOT_MIXED.*of the steps diverged"):
        js.check(many)
    found = many.to_arviz().sample_stats
    assert_same(found["diverging"].values.sum(1), many.num_divergent)
    assert_same(found["lp"].values, standard(many.samples), 1e-5)
    assert {"energy", "n_steps", "tree_depth", "acceptance_rate"} <= set(found)
