"""A filter knows its own error, and says when it has lost the state or its digits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from arch.data import sp500
from jax.scipy.stats import norm
from scipy.signal import lfilter

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, Normal, Poisson
from tests.exact import approx, assert_same, kalman, keys
from tests.models import volatility, wrapped

# The parameters are the coefficient, and the sds of the steps, the observations and the start.
model = js.StateSpaceModel(
    lambda p: Normal(0.0, p[3]),
    lambda p, x, u: Normal(p[0] * x, p[1]),
    lambda p, x, u: Normal(x, p[2]),
)
AUTOREGRESSION, LEVEL = (0.8, 1.0, 0.7, 1.0), (1.0, 0.1, 1.0, 1.0)
ROWS = 120
LATE = np.arange(ROWS) >= 50


def series(p, length=ROWS, seed=0):
    steps, errors = np.random.default_rng(seed).normal(size=(2, length))
    return lfilter([1], [1, -p[0]], p[1] * steps) + p[2] * errors


def exact(p, ys):
    return kalman(ys, p[0], p[1] ** 2, 1.0, p[2] ** 2, 0.0, p[3] ** 2)


def filters(p, ys, count=200, size=1000, threshold=0.5, **options):
    """Parameters and data are traced, so that cases share their compiled code."""

    def one(key, p, ys, threshold):
        return js.particle_filter(
            key, model, p, ys, num_particles=size, ess_threshold=threshold, **options
        )

    given = (np.float32([x] * count) for x in (p, ys, threshold))
    return js.map_runs(one, keys(count), *given)


def assert_calibrated(errors, estimates):
    """The median error is within 25% of the spread, which 200 runs know to 5%."""
    assert np.median(np.median(errors, 0) / np.std(estimates, 0)) == approx(1, abs=0.25)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 1])
@pytest.mark.parametrize("p", [AUTOREGRESSION, LEVEL, (1.0, 0.0, 1.0, 3.0)])
def test_errors_match_the_spread_over_keys(p, threshold):
    runs = filters(p, series(p), threshold=threshold)
    ok = np.asarray(runs.status == 0)
    assert ok.mean() >= 0.98
    assert_calibrated(runs.log_likelihood_error[ok], runs.log_likelihood[ok])
    assert_calibrated(runs.mean_error[ok], runs.mean[ok])
    gaps = np.abs(runs.mean - exact(p, series(p)).filtered[0])
    assert np.mean(gaps < 2 * runs.mean_error) == approx(0.95, abs=0.04)


@pytest.mark.parametrize(
    ("length", "threshold", "options"),
    [
        (3, 0, {}),
        (30, 0.5, {"resampler": "multinomial", "size": 501}),
        (30, 1, {"resampler": "residual", "size": 200}),
        (2000, 0.5, {"size": 4000}),
    ],
)
@pytest.mark.slow
def test_errors_of_other_series_and_schemes(length, threshold, options):
    runs = filters(
        AUTOREGRESSION, series(AUTOREGRESSION, length), 200, threshold=threshold, **options
    )
    assert_calibrated(runs.log_likelihood_error, runs.log_likelihood)
    assert_calibrated(runs.mean_error, runs.mean)


def test_errors_and_normalisers_go_on_across_start():
    ys = series(LEVEL)

    def in_two(key):
        first = js.particle_filter(key, model, LEVEL, ys[:115], num_particles=1000)
        return first, js.particle_filter(
            key, model, LEVEL, ys[115:], num_particles=1000, start=first.final
        )

    first, second = js.check(js.map_runs(in_two, keys(200)))
    assert_calibrated(second.log_likelihood_error, second.log_likelihood)
    assert_calibrated(second.mean_error, second.mean)
    whole = second.final.particles
    assert_same(whole.log_normalizer, first.log_likelihood + second.log_likelihood, 1e-5)
    assert_calibrated(whole.log_normalizer_error, whole.log_normalizer)
    assert np.median(whole.log_normalizer_error) > 2 * np.median(second.log_likelihood_error)


@pytest.mark.parametrize("p", [AUTOREGRESSION, LEVEL])
@pytest.mark.slow
def test_a_filters_particles_remember_their_ancestors(p):
    ys = np.where(np.arange(ROWS) % 10 == 9, np.nan, series(p))
    mean, variance = exact(p, ys).filtered

    def record(sample):
        return sample.expectation(lambda x: x), sample.ess, sample.log_normalizer

    runs = filters(p, ys, threshold=1, record=record)
    (values, errors), ess, normalizers = runs.recorded
    assert np.mean(np.abs(values - mean) < 2 * errors) == approx(0.95, abs=0.025)
    assert np.mean(np.isfinite(errors)) > 0.97
    # At a missing row the weights are equal, but the particles are no more varied than before.
    assert np.median(ess[:, 9::10] / ess[:, 8::10]) < 1.05
    assert_same(normalizers, np.cumsum(runs.log_likelihood_steps, 1), 1e-4)
    value, error = runs.final.particles.probability(lambda x: x > mean[-1] + variance[-1] ** 0.5)
    assert np.mean(np.abs(value - 0.15866) < 2 * error) == approx(0.95, abs=0.05)


def test_an_estimate_that_has_saturated_is_infinite():
    runs = filters((1.0, 0.1, 1.0, 1e6), series(LEVEL))
    assert np.mean(runs.log_likelihood_error == np.inf) > 0.95
    assert np.mean(runs.mean_error[:, 0] == np.inf) > 0.95


def test_a_level_shift_is_reported_with_its_row_and_keeps_its_numbers(key):
    ys = series(LEVEL) + 8 * LATE
    runs = filters(LEVEL, ys)
    assert np.all(runs.status == js.Status.LOST_TRACK)
    assert np.all((runs.failed_step >= 50) & (runs.failed_step < 70))
    assert np.isfinite(runs.log_likelihood).all() and np.isfinite(runs.mean).all()
    with pytest.raises(js.SamplingError, match=r"LOST_TRACK .* at step 5\d.*more particles"):
        js.check(runs)
    assert not runs.final.status.any()
    paths = js.smooth(key, wrapped(model, "transition"), LEVEL, ys, num_particles=1000, num_paths=9)
    assert paths.status == js.Status.LOST_TRACK and np.isfinite(paths.states).all()

    def log_likelihood(q):
        return js.particle_filter(
            key, model, (1.0, q, 1.0, 1.0), ys, num_particles=99
        ).log_likelihood

    assert 0 < abs(jax.grad(log_likelihood)(0.1)) < np.inf


def test_a_stream_is_told_when_it_is_lost_and_recovers(key):
    start, statuses = None, []
    for y in series(LEVEL, 300) + 8 * (np.arange(300) >= 20):
        run = js.particle_filter(key, model, LEVEL, [y], num_particles=1000, start=start)
        start = run.final
        statuses.append(int(run.status))
    assert not any(statuses[:20] + statuses[200:])
    assert js.Status.LOST_TRACK in statuses[20:40]


def test_a_static_part_has_honest_errors_until_it_wears_out():
    offset = js.StateSpaceModel(
        lambda p: (Normal(), Normal()),
        lambda p, x, u: (x[0], Normal(0.5 * x[1])),
        lambda p, x, u: Normal(x[0] + x[1], 0.7),
    )
    ys = 0.4 + series((0.5, 1.0, 0.7), 1200)
    means = kalman(
        ys, np.diag([1, 0.5]), np.diag([0, 1]), [1, 1], 0.49, [0, 0], np.eye(2)
    ).filtered[0]
    runs = js.map_runs(
        lambda key: js.particle_filter(key, offset, None, ys, num_particles=500), keys(60)
    )
    assert np.all((runs.status == js.Status.LOST_TRACK) & (runs.failed_step > 10))
    covers = np.abs(runs.mean[0] - means[:, 0]) < 2.5 * runs.mean_error[0]
    assert covers[:, :100].mean() > 0.85 and covers[:, 100:].mean() > 0.9
    assert np.mean(np.isfinite(runs.mean_error[0][:, 30])) > 0.8


def test_a_hard_failure_overrides_a_soft_one():
    runs = filters(LEVEL, np.where(np.arange(ROWS) == 110, np.inf, series(LEVEL) + 8 * LATE))
    assert np.all((runs.status == js.Status.ZERO_WEIGHTS) & (runs.failed_step == 110))


def battery():
    """Level shifts, far starts, diffuse starts and sharp sensors, from harmless to hopeless."""
    for seed, step in itertools.product((11, 12), (0.03, 0.1, 0.3, 1)):
        p = 1.0, step, 1.0, 1.0
        ys = series(p, seed=seed)
        yield from ((p, ys + shift * LATE) for shift in (0, 1, 2, 3, 5, 10, 20))
        yield from ((p, ys + offset) for offset in (2, 4, 6, 10, 30))
        yield from (((*p[:3], spread), ys) for spread in (10, 1e3, 1e4, 1e6))
    for seed, error in itertools.product((11, 12), (1, 0.5, 0.2, 0.05, 0.01, 0.001)):
        yield (p := (0.9, 1.0, error, 1.0)), series(p, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "threshold"), [(500, 0.5), (1000, 1), (4000, 0.5)])
def test_lost_runs_are_caught_and_healthy_ones_are_not(size, threshold):
    caught, alarms = [], []
    for p, ys in battery():
        runs = filters(p, ys, 24, size, threshold)
        gaps = np.asarray(runs.log_likelihood) - exact(p, ys).log_likelihood
        is_lost = np.asarray(runs.status == js.Status.LOST_TRACK)
        caught += list(is_lost[gaps < -10])
        alarms += list(is_lost[gaps >= -10]) if gaps.std(ddof=1) < 2 else []
    print(f"caught {np.mean(caught):.3f} of {len(caught)}; {np.mean(alarms):.4f} of {len(alarms)}")
    assert len(caught) > 500 and np.mean(caught) >= 0.9
    assert len(alarms) > 500 and np.mean(alarms) <= 0.02


@pytest.mark.slow
def test_twenty_years_of_the_market_raise_no_alarm():
    returns = 100 * np.log(sp500.load()["Adj Close"]).diff().dropna()
    params = {"mu": -0.2, "phi": 0.984, "sigma": 0.18}

    def one(key):
        run = js.particle_filter(key, volatility, params, returns, num_particles=1024)
        return run.log_likelihood, run.log_likelihood_error, run.status

    values, errors, statuses = js.map_runs(one, keys(400))
    print(np.mean(statuses != 0), np.median(errors), np.std(values), np.mean(errors == np.inf))
    assert np.mean(statuses != 0) <= 0.02
    assert_calibrated(errors[statuses == 0], values[statuses == 0])


def grow(x):
    return x / 2 + 25 * x / (1 + x**2)


ORDINARY = {
    "a tracker": (
        lambda p: Normal(jnp.zeros(2), 1.0),
        lambda p, x, u: Normal(jnp.array([x[0] + x[1], x[1]]), jnp.array([0.0, 0.2])),
        lambda p, x, u: Normal(x[0], 1.0),
    ),
    "rare regimes": (
        lambda p: 0,
        lambda p, x, u: Categorical(logits=4.5 * (jnp.arange(2) == x)),
        lambda p, x, u: Normal(2.0 * x, 1.0),
    ),
    "a censored reading": (
        lambda p: Normal(0.0, 0.5),
        lambda p, x, u: Normal(0.8 * x, 0.3),
        lambda p, x, u: Custom(
            lambda key: jnp.maximum(Normal(x, 0.2).sample(key), 0.3),
            lambda y: jnp.where(y <= 0.3, norm.logcdf(0.3, x, 0.2), norm.logpdf(y, x, 0.2)),
        ),
    ),
    "two modes": (
        lambda p: Normal(),
        lambda p, x, u: Normal(grow(x), 3.0),
        lambda p, x, u: Normal(x**2 / 20, 1.0),
    ),
    "a clock, a decay and large counts": (
        lambda p: {"t": 5000.0, "fading": Normal(), "level": Normal(12.0, 0.01)},
        lambda p, x, u: {
            "t": x["t"] + 1,
            "fading": x["fading"] / 2 + 1,
            "level": Normal(x["level"], 0.002),
        },
        lambda p, x, u: {
            "count": Poisson(jnp.exp(x["level"])),
            "season": Normal(jnp.sin(x["t"]) + x["fading"] / 9, 0.1),
        },
    ),
}


@pytest.mark.parametrize("functions", ORDINARY.values(), ids=ORDINARY)
@pytest.mark.slow
def test_ordinary_models_raise_no_alarm(functions):
    ordinary = js.StateSpaceModel(*functions)

    def one(key):
        ys = js.simulate(key, ordinary, None, 100).observations
        return js.particle_filter(key, ordinary, None, ys, num_particles=2000).status

    assert np.mean(js.map_runs(one, keys(100)) != 0) <= 0.02


@jax.jit
def located(key, state_offset, data_offset, step, error, speed):
    """A walk whose state and data each lie at an offset. JAX's arrays pass the check on data."""
    walk = js.StateSpaceModel(
        lambda p: Normal(state_offset, error),
        lambda p, x, u: Custom(lambda key: x + speed + step * jax.random.normal(key)),
        lambda p, x, u: Normal(x - state_offset + data_offset, error),
    )
    steps, errors = jax.random.normal(key, (2, 200))
    ys = data_offset + jnp.cumsum(speed + step * steps) + error * errors
    return js.particle_filter(key, walk, None, ys, num_particles=1000)


@pytest.mark.parametrize(
    ("given", "is_resolved"),
    [
        ((4.3e6, 4.3e6, 0.2, 0.4, 0), False),
        ((4.3e6, 4.3e6, 0.5, 0.4, 25), False),
        ((2_460_000.5, 0, 0.01, 0.03, 0), False),
        ((4.3e6, 0, 0.05, 8, 0), False),
        ((0, 4.3e6, 0.2, 0.4, 0), False),
        ((0, 0, 0.01, 0.03, 0), True),
        ((4.3e6, 4.3e6, 30, 50, 25), True),
        ((1e12, 1e12, 1e9, 1e9, 0), True),
    ],
)
def test_what_float32_cannot_resolve_is_reported(given, is_resolved, key):
    run = located(key, *map(float, given))
    assert run.status == (js.Status.OK if is_resolved else js.Status.LOST_PRECISION)
    assert is_resolved or ("Centre them" in str(run) and "jax_enable_x64" in str(run))


def test_float64_resolves_map_coordinates(key, x64):
    far, near = (js.check(located(key, x, x, 0.2, 0.4, 0.0)) for x in (4.3e6, 0.0))
    assert far.log_likelihood == approx(near.log_likelihood, abs=1e-3)


@pytest.mark.slow
def test_a_particle_with_no_weight_cannot_fail_a_run():
    returns = 100 * np.diff(np.log(sp500.load()["Adj Close"].to_numpy()))[-700:]

    def leverage(rho, x, last):
        return Normal(-0.6 + 0.94 * (x + 0.6) + 0.4 * rho * last * jnp.exp(-x / 2), 0.28)

    skewed = js.StateSpaceModel(
        lambda rho: Normal(-0.6, 1.2),
        leverage,
        lambda rho, x, last: numpyro.StudentT(8.0, 0.0, jnp.exp(x / 2)),
    )

    def log_likelihood(rho, key):
        lagged = np.r_[0, returns[:-1]]
        return js.particle_filter(
            key, skewed, rho, returns, inputs=lagged, num_particles=2000
        ).log_likelihood

    values, slopes = js.map_runs(
        lambda key: jax.value_and_grad(log_likelihood)(-0.7, key), keys(12)
    )
    assert values.std() < 2
    assert np.isfinite(slopes).all()


def test_a_particle_with_a_little_weight_still_can(key):
    def run(penalty):
        forked = js.StateSpaceModel(
            lambda p: Categorical(np.ones(2)),
            lambda p, x, u: x,
            lambda p, x, u: Custom(log_prob=lambda y: jnp.where(x == 1, y, 0)),
        )
        ys = [-penalty, np.inf]
        return js.particle_filter(key, forked, None, ys, num_particles=100, ess_threshold=0).status

    assert (run(10.0), run(30.0)) == (js.Status.INVALID_DENSITY, js.Status.OK)


def test_a_weightless_particle_comes_back_under_a_gradient_too(key):
    forked = js.StateSpaceModel(
        lambda p: Categorical(np.array([0.8, 0.2])),
        lambda p, x, u: x,
        lambda p, x, u: Custom(log_prob=lambda y: jnp.where(x == 1, p * y, 0)),
    )

    def log_likelihood(p):
        return js.particle_filter(key, forked, p, [-40.0, 70.0], num_particles=999).log_likelihood

    value, slope = jax.value_and_grad(log_likelihood)(1.0)
    assert (value, slope) == approx((30 + np.log(0.2), 30), abs=0.3)
    assert value == approx(log_likelihood(1.0))
