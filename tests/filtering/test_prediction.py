"""Forecasts and one-step predictions, against the Kalman filter and exact counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, Normal, Poisson
from tests.exact import assert_follows, assert_mean, forward, kalman, keys
from tests.key_reuse import no_noise_used_twice
from tests.models import U, Y, linear, linear_exact, linear_guide

LEVELS = np.array([0.01, 0.5, 0.99])
YS = np.array([1.5, np.nan, 2.0, 0.3, -1.0])
US = np.array([1.0, -2.0, 2.0, 0.0, -1.0])

# A place, its speed and two sensors, as a dict that holds a vector.
tracker = js.StateSpaceModel(
    lambda p: {"place": Normal(0.0, 1.0), "speed": Normal(0.0, 1.0)},
    lambda p, x, u: {
        "place": Normal(x["place"] + x["speed"], 0.5),
        "speed": Normal(x["speed"], 0.5),
    },
    lambda p, x, u: {"seen": Normal(jnp.stack([x["place"], x["speed"]]), 1.0)},
)
TRACK = np.array([[1.0, 0.5], [np.nan, 1.0], [np.nan, np.nan], [4.0, 0.0], [3.0, np.nan]])
TRACKERS = {"speed": js.marginalize(tracker, "speed"), "all": js.marginalize(tracker)}

MOVES, RATES = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.2, 2.0])
counts = js.StateSpaceModel(
    lambda p: 0,
    lambda p, x, u: Categorical(jnp.asarray(MOVES)[x]),
    lambda p, x, u: Poisson(p * jnp.asarray(RATES)[x]),
)


def exact_track(ys):
    return kalman(ys, [[1, 1], [0, 1]], np.eye(2) / 4, np.eye(2), np.eye(2), [0, 0], np.eye(2))


def predicted(exact, ys, noise):
    """The mean and sd of each row, from a Kalman filter for which that row is missing."""
    rows = [exact(np.concatenate([ys[:t], ys[t:] * np.nan])).filtered for t in range(len(ys))]
    mean, variance = (np.array([row[i][t] for t, row in enumerate(rows)]) for i in (0, 1))
    return mean, np.sqrt(variance + noise)


def assert_normal(found, mean, sd):
    """A batch of means, variances and quantiles at `LEVELS` are those of these normals."""
    means, variances, quantiles = found
    assert_mean((means - mean) / sd, 0, error=0.008)
    assert_mean(variances / sd**2, 1, error=0.012)
    scores = (np.moveaxis(quantiles, 2, -1) - mean[..., None]) / sd[..., None]
    assert_mean(scores - stats.norm.ppf(LEVELS), 0, bias=0.005, error=0.03)


@pytest.mark.parametrize(
    "proposal",
    [None, pytest.param(linear_guide, marks=pytest.mark.slow)],
    ids=["bootstrap", "guided"],
)
def test_predictions_are_the_kalman_filters(proposal):
    options = {"num_particles": 8000, "inputs": US, "probabilities": LEVELS, "proposal": proposal}
    runs = js.map_runs(lambda k: js.one_step_ahead(k, linear, 0.8, YS, **options), keys(32))
    mean, sd = predicted(lambda ys: linear_exact(0.8, ys, US), YS, 0.25)
    assert_normal((js.check(runs).mean, runs.variance, runs.quantiles), mean, sd)
    seen = ~np.isnan(YS)
    assert_mean(runs.pit[:, seen], stats.norm.cdf(YS, mean, sd)[seen])
    assert np.isnan(runs.pit[:, ~seen]).all()


@pytest.mark.parametrize("parts", ["speed", pytest.param("all", marks=pytest.mark.slow)])
def test_a_marginalised_model_is_predicted_through_gaps(parts):
    options = {"num_particles": 4000, "probabilities": LEVELS}
    runs = js.map_runs(
        lambda k: js.one_step_ahead(k, TRACKERS[parts], None, {"seen": TRACK}, **options), keys(32)
    )
    mean, sd = predicted(exact_track, TRACK, 1.0)
    assert_normal(
        [x["seen"] for x in (js.check(runs).mean, runs.variance, runs.quantiles)], mean, sd
    )
    pit, seen = np.asarray(runs.pit["seen"]), ~np.isnan(TRACK)
    assert_mean(pit[:, seen], stats.norm.cdf(TRACK, mean, sd)[seen], error=0.004)
    assert np.isnan(pit[:, ~seen]).all()


@pytest.mark.parametrize(
    ("model", "size"), [(tracker, 8000), (TRACKERS["all"], 1)], ids=["plain", "kalman"]
)
def test_a_forecast_is_the_kalman_filters(model, size):
    def run(key):
        final = js.particle_filter(key, model, None, {"seen": TRACK}, num_particles=size).final
        return js.forecast(key, model, None, final, 3, num_paths=8000)

    runs = js.check(js.map_runs(run, keys(32)))
    ys, places = np.asarray(runs.observations["seen"]), np.asarray(runs.states["place"])
    mean, variance = (
        x[5:] for x in exact_track(np.vstack([TRACK, np.full((3, 2), np.nan)])).filtered
    )
    quantiles = np.moveaxis(np.quantile(ys, LEVELS, 1), 0, 2)
    assert_normal((ys.mean(1), ys.var(1), quantiles), mean, np.sqrt(variance + 1))
    # The rows of one path belong together.
    assert_mean((places[..., 2] - places[..., 1]).var(1), variance[1, 1] + 0.25, error=0.008)


@pytest.mark.slow
def test_forecasts_over_posterior_draws_are_pooled():
    def run(key, a):
        final = js.particle_filter(key, linear, a, Y, num_particles=500, inputs=U).final
        return js.forecast(key, linear, a, final, 2, num_paths=200, inputs=[10.0, 0.0])

    draws = np.tile([0.2, 0.9], 100)
    runs = js.map_runs(run, keys(200), draws)
    exact = [linear_exact(a, [*Y, np.nan, np.nan], [*U, 10, 0]).filtered[0][3:] for a in draws[:2]]
    assert_mean(runs.observations.mean(1).reshape(100, 2, 2), exact, error=0.004)
    pooled = js.check(runs.pooled())
    np.testing.assert_array_equal(pooled.observations, runs.observations.reshape(-1, 2))
    expected = np.quantile(pooled.observations, LEVELS, 0, method="inverted_cdf").T
    np.testing.assert_allclose(pooled.quantiles(LEVELS), expected, atol=0.01)
    assert list(pooled.to_pandas()) == ["mean", "variance", "5%", "50%", "95%"]
    with pytest.raises(ValueError, match="pooled"):
        runs.quantiles(0.5)
    spoilt = js.map_runs(run, keys(200), np.where(np.arange(200) == 7, np.nan, draws)).pooled()
    assert spoilt.status == js.Status.INVALID_DRAW and np.isnan(spoilt.observations).all()


def test_the_pit_of_small_counts_is_uniform_and_independent_under_the_true_model(key):
    ys = np.asarray(js.simulate(key, counts, 1.0, 4000).observations)
    assert (ys == 0).mean() > 0.5
    right, wrong = (js.one_step_ahead(key, counts, p, ys, num_particles=1000) for p in (1.0, 1.5))
    assert_follows(js.check(right).pit, stats.uniform())
    assert abs(np.corrcoef(right.pit[1:], right.pit[:-1])[0, 1]) < 4 / np.sqrt(len(ys))
    assert stats.kstest(wrong.pit, "uniform").pvalue < 1e-6

    filtered = forward([1, 0], MOVES, stats.poisson.pmf(ys[:, None], RATES))[1]
    ahead = np.vstack([[1, 0], filtered[:-1]]) @ MOVES
    assert_mean(right.mean - ahead @ RATES, 0)
    upper = np.asarray(right.quantiles[:, 1:])
    up_to, below = ((ahead * stats.poisson.cdf(upper - i, RATES)).sum(1) for i in (0, 1))
    assert (upper == upper.round()).all() and up_to.min() > 0.9 and below.max() < 0.985


@pytest.mark.slow
def test_failures_are_statuses(key):
    def ahead(ys, inputs):
        return js.one_step_ahead(key, linear, 0.8, ys, num_particles=50, inputs=inputs)

    broken, lost = ahead(Y, np.array([0, np.nan, 0])), ahead(np.array([0.0, 0, 40]), 0 * U)
    assert (broken.status, broken.failed_step) == (js.Status.INVALID_DRAW, 1)
    assert np.isnan(broken.quantiles).all(1).tolist() == [False, True, True]
    assert (lost.status, lost.failed_step) == (js.Status.LOST_TRACK, 2) and 0.95 < lost.pit[2] < 1

    final = js.particle_filter(key, counts, 1.0, [0, 1], num_particles=50).final
    negative = js.forecast(key, counts, -1.0, final, 2)
    assert (negative.status, negative.failed_step) == (js.Status.INVALID_DRAW, 0)
    assert negative.to_pandas().isna().all(axis=None)
    impossible = js.particle_filter(key, counts, 1.0, [0, -1], num_particles=50).final
    assert js.forecast(key, counts, 1.0, impossible, 2).status == js.Status.ZERO_WEIGHTS


def test_mistakes_raise(key):
    run = js.particle_filter(key, linear, 0.8, Y, num_particles=50)
    with pytest.raises(TypeError, match="`final`"):
        js.forecast(key, linear, 0.8, run, 2)
    with pytest.raises(ValueError, match="inputs has 3 rows"):
        js.forecast(key, linear, 0.8, run.final, 2, inputs=U)
    with pytest.raises(ValueError, match="A state in start"):
        js.forecast(key, tracker, None, run.final, 2)
    with pytest.raises(ValueError, match="inside"):
        js.one_step_ahead(key, linear, 0.8, Y, num_particles=50, probabilities=(5, 95))
    scored = js.StateSpaceModel(linear.initial, linear.transition, lambda *_: Custom(log_prob=abs))
    with pytest.raises(TypeError, match="cannot be drawn from"):
        js.one_step_ahead(key, scored, 0.8, Y, num_particles=50)
    with pytest.raises(Exception, match="Cannot differentiate a prediction"):
        jax.grad(lambda a: js.forecast(key, linear, a, run.final, 2).observations.mean())(0.8)


@pytest.mark.slow
def test_one_key_serves_a_simulation_a_check_and_a_forecast(key):
    final = js.particle_filter(key, linear, 0.8, Y, num_particles=8).final
    with no_noise_used_twice():
        js.simulate(key, linear, 0.8, 3)
        js.one_step_ahead(key, linear, 0.8, Y, num_particles=8)
        js.forecast(key, linear, 0.8, final, 3, num_paths=8)


def test_results_with_rows_become_tables(key):
    days = pd.date_range("2025-01-01", periods=5)
    ahead = js.one_step_ahead(key, tracker, None, {"seen": TRACK}, num_particles=50)
    frame = ahead.to_pandas(days)
    assert frame.index.equals(days) and frame.shape == (5, 10)
    np.testing.assert_array_equal(frame["95%.seen[0]"], ahead.quantiles["seen"][:, 1, 0])
    np.testing.assert_array_equal(frame["pit.seen[1]"], ahead.pit["seen"][:, 1])
    with pytest.raises(ValueError, match="4 labels"):
        ahead.to_pandas(days[1:])
    run = js.particle_filter(key, linear, 0.8, Y, num_particles=50)
    assert list(run.to_pandas()) == [
        "mean",
        "mean_error",
        "variance",
        "ess",
        "log_likelihood_steps",
    ]
    assert js.simulate(key, counts, -1.0, 2).to_pandas()["observations"].isna().all()
    smoothed = js.smooth(key, linear, 0.8, Y, num_particles=50)
    np.testing.assert_array_equal(smoothed.to_pandas()["mean"], smoothed.mean)
