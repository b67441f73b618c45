import jax
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Bernoulli, Custom, Normal
from tests.exact import assert_mean, kalman, keys
from tests.models import (
    GAPPED,
    NILE_PARAMS,
    U,
    Y,
    level,
    linear,
    linear_exact,
    linear_guide,
    nile,
    nile_exact,
    wrapped,
)


def simulated(model):
    """The model with a transition that has no density."""
    return js.StateSpaceModel(
        model.initial, lambda *args: Custom(model.transition(*args).sample), model.observation
    )


def smoothers(model, params, ys, num_particles=3000, **options):
    def one(key):
        return js.smooth(
            key, model, params, ys, num_particles=num_particles, num_paths=1001, **options
        )

    return js.check(js.map_runs(one, keys(40)))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (wrapped(linear, "transition"), {}),
        (wrapped(linear, "observation"), {"ess_threshold": 1}),
        (simulated(linear), {}),
        (linear, {"proposal": linear_guide, "ess_threshold": 1}),
    ],
)
def test_matches_the_kalman_smoother(model, options):
    runs, exact = smoothers(model, 0.8, GAPPED, inputs=U, **options), linear_exact(0.8, GAPPED, U)
    assert runs.states.shape == (40, 1001, 3)
    assert_mean(runs.mean, exact.smoothed[0], bias=2e-3, error=0.008)
    assert_mean(runs.variance, exact.smoothed[1], bias=2e-3, error=0.008)
    assert_mean(runs.initial.mean(1), exact.initial[0], bias=2e-3, error=0.008)
    assert_mean(runs.initial.var(1), exact.initial[1], bias=2e-3, error=0.007)


@pytest.mark.parametrize(("gaps", "mean", "sd"), [(False, 919.489, 48.24), (True, 903.411, 98.56)])
def test_nile(gaps, mean, sd):
    runs, (means, variances) = (
        smoothers(wrapped(level, "transition"), NILE_PARAMS, nile(gaps)),
        nile_exact(nile(gaps)).smoothed,
    )
    assert (means[29], variances[29] ** 0.5) == pytest.approx((mean, sd), abs=0.01)
    assert_mean(runs.mean, means, bias=0.03 * sd)
    assert_mean(np.sqrt(runs.variance), np.sqrt(variances), bias=0.05 * sd, error=0.02)
    # Lineages alone would have merged long before the first row.
    assert len(np.unique(runs.states[0, :, 0])) == pytest.approx(runs.num_distinct[0, 0], abs=9)
    assert runs.num_distinct[0, 0] > 300


@pytest.mark.slow
def test_a_lag_with_no_noise():
    model = js.StateSpaceModel(
        lambda p: (Normal(), Normal()),
        lambda p, x, u: (Normal(0.2 * x[0] + 0.7 * x[1], 0.5), x[0]),
        lambda p, x, u: Normal(x[0], 1),
    )
    ys = [0.5, -1.0, 1.5, -2.0, 1.0]
    exact = kalman(ys, [[0.2, 0.7], [1, 0]], np.diag([0.25, 0]), [1, 0], 1, [0, 0], np.eye(2))
    runs = smoothers(wrapped(model, "observation"), None, ys)
    assert_mean(np.stack(runs.mean, -1), exact.smoothed[0], bias=5e-3, error=0.007)
    np.testing.assert_array_equal(runs.states[0][..., :-1], runs.states[1][..., 1:])


@pytest.mark.parametrize(
    ("model", "lag", "options"),
    [
        (simulated(linear), 0, {}),
        (simulated(linear), 1, {}),
        (linear, 9, {"proposal": linear_guide}),
    ],
)
def test_a_lag_gives_each_row_that_many_later_ones(model, lag, options):
    runs = smoothers(model, 0.8, Y, inputs=U, lag=lag, **options)
    exact = [linear_exact(0.8, Y[: t + lag + 1], U[: t + lag + 1]).smoothed for t in range(3)]
    assert runs.states is None
    assert_mean(runs.mean, [np.ravel(x[0])[t] for t, x in enumerate(exact)], bias=2e-3, error=0.008)
    assert_mean(
        runs.variance, [np.ravel(x[1])[t] for t, x in enumerate(exact)], bias=2e-3, error=0.008
    )


def test_a_lag_keeps_no_particles_of_older_rows(key):
    def memory(length):
        run = jax.jit(lambda ys: js.smooth(key, linear, 0.8, ys, num_particles=10_000, lag=5).mean)
        return run.lower(np.zeros(length)).compile().memory_analysis().temp_size_in_bytes

    assert memory(2000) - memory(1000) < 1000 * 10_000 / 20


@pytest.mark.slow
def test_a_lag_takes_counts_and_parts_that_never_differ(key):
    model = js.StateSpaceModel(
        lambda p: {"on": Bernoulli(0.5), "time": 0.0},
        lambda p, x, u: {"on": x["on"], "time": x["time"] + 0.1},
        lambda p, x, u: Normal(x["on"], 2.0),
    )
    runs = smoothers(model, None, Y, lag=2)
    assert_mean(runs.mean["on"], 1 / (1 + np.exp(-(Y - 0.5).sum() / 4)))


@pytest.mark.parametrize("lag", [None, 10])
@pytest.mark.slow
def test_bands_have_their_width_or_the_status_says_not(lag):
    model = js.StateSpaceModel(
        lambda q: Normal(0, np.array([1, 0.05])),
        lambda q, x, u: Normal(x.at[0].add(x[1]), q * np.array([1, 0.1])),
        lambda q, x, u: Normal(x[0], 1),
    )
    hidden = wrapped(model, "transition") if lag is None else simulated(model)
    run = jax.jit(
        jax.vmap(
            lambda *given: js.smooth(*given, num_particles=2000, lag=lag), (0, None, None, None)
        )
    )
    for q, is_ordinary in [(0.03, True), (1e-4, False)]:
        ys = np.asarray(js.simulate(jax.random.key(1), model, q, 150).observations)
        given = [[1, 1], [0, 1]], np.diag([q, q / 10]) ** 2, [1, 0], 1, [0, 0], np.diag([1, 0.0025])
        rows = np.arange(0, 150, 10)
        ends = rows + 1 + (lag or 150)
        exact = [
            kalman(ys[:end], *given).smoothed[1][t, 0] for t, end in zip(rows, ends, strict=True)
        ]
        runs = run(keys(16), hidden, q, ys)
        widths, ok = np.sqrt(runs.variance[:, rows, 0] / np.array(exact)), runs.status == 0
        assert np.all(np.abs(widths[ok].mean(1) - 1) < 0.15)
        assert ok.all() if is_ordinary else ok.mean() < 0.5, (q, ok, widths.mean(1))
    with pytest.raises(js.SamplingError, match=r"DEGENERATE.*too narrow"):
        js.check(runs)


def test_failures(key):
    with pytest.raises(ValueError, match="lag"):
        js.smooth(key, linear, 0.8, GAPPED, num_particles=9, lag=-1)
    run = js.smooth(key, linear, 0.8, GAPPED, inputs=GAPPED, num_particles=9, lag=1)
    assert (run.status, run.failed_step) == (js.Status.INVALID_DRAW, 1)
    assert np.isnan(run.mean).all()
    run = js.smooth(key, linear, 0.8, GAPPED, inputs=GAPPED, num_particles=9, num_paths=1)
    assert (run.status, run.failed_step) == (js.Status.INVALID_DRAW, 1)
    assert np.isnan(run.states).all()


@pytest.mark.slow
def test_a_single_path_is_unbiased():
    model = wrapped(linear, "transition")

    def one(key):
        return js.smooth(key, model, 0.8, GAPPED, inputs=U, num_particles=500, num_paths=1)

    states, (mean, variance) = (
        js.map_runs(one, keys(40_000)).states[:, 0],
        linear_exact(0.8, GAPPED, U).smoothed,
    )
    assert_mean(states, mean, bias=2e-3, error=0.007)
    assert_mean((states - mean) ** 2, variance, bias=2e-3, error=0.008)


@pytest.mark.slow
def test_a_nan_density_between_other_particles_is_reported(key):
    def rise(p, x, u):
        return Custom(
            lambda key: x + jax.random.gamma(key, 2.0), lambda z: jax.numpy.log(z - x) - z + x
        )

    model = js.StateSpaceModel(linear.initial, rise, linear.observation)
    ys = [2.0, np.nan, 6.0]
    assert (
        js.smooth(key, model, None, ys, num_particles=99, num_paths=99).status
        == js.Status.INVALID_DENSITY
    )
    kernel = js.gibbs({"path": js.path_update(model, ys, num_particles=99)})
    run = js.run_chains(key, kernel, {"path": (0, [2, 4, 6])}, num_samples=9, num_warmup=0)
    assert np.all(run.status == js.Status.INVALID_DENSITY)
