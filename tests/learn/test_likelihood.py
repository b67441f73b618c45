import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, Normal, Uniform
from tests.exact import approx, forward, keys
from tests.learn.regression import (
    CONSTRAINTS,
    PLAIN,
    TRUTH,
    best_fit,
    exact,
    maximum,
    model,
    simulate,
)
from tests.models import (
    VOLATILITY_CONSTRAINTS,
    Y,
    column,
    linear,
    measles,
    pound_dollar,
    volatility,
    wrapped,
)

Z = np.random.default_rng(1).normal(size=150)
RAW = {
    "ordinary": (Z, {}),
    "a mean far from zero": (Z, {"mean": 700.0}),
    "a regressor near 100": (100 + 10 * Z, {"slope": 0.05}),
    "a regressor near 0.001": (0.001 * Z, {"slope": 600.0}),
    "years": (1870.0 + np.arange(150), {"slope": 0.02, "mean": -30.0}),
    "a coefficient near 1": (Z, {"a": 0.97}),
}


@functools.cache
def problem(name):
    us, changes = RAW[name]
    ys = simulate(us, **changes)
    ys[50:60] = np.nan
    return ys, us, best_fit(ys, us, **changes)


def fit_by(method, key, ys, us, start=PLAIN, **options):
    size = 16 if method is js.maximize_likelihood else 500
    options = {"num_particles": size, "constraints": CONSTRAINTS} | options
    return method(key, model, start, ys, inputs=us, **options)


def errors_of(fit):
    return np.array(list(fit.standard_errors.values()))


@pytest.mark.parametrize("name", RAW)
def test_the_gradient_fit_arrives_on_raw_data_with_the_right_errors(name, key):
    ys, us, best = problem(name)
    fit = js.check(fit_by(js.maximize_likelihood, key, ys, us))
    assert exact(fit.params, ys, us) > best.value - 0.05
    assert fit.log_likelihood == approx(best.value, abs=0.1)
    assert errors_of(fit) == approx(best.errors, rel=0.1)
    assert fit.trace.params["q"][0] == 1
    assert fit.num_steps < 40


@pytest.mark.slow
def test_iterated_filtering_from_afar_is_not_stranded_at_an_edge():
    ys, us, best = problem("a mean far from zero")
    for key in map(jax.random.key, (1, 2, 4)):
        fit = js.check(fit_by(js.iterated_filtering, key, ys, us))
        assert exact(fit.params, ys, us) > best.value - 2


@pytest.mark.parametrize("name", RAW)
def test_iterated_filtering_arrives_on_raw_data(name, key):
    ys, us, best = problem(name)
    fit = js.check(fit_by(js.iterated_filtering, key, ys, us))
    assert exact(fit.params, ys, us) > best.value - 2
    assert fit.log_likelihood_error < 1
    assert fit.log_likelihood == approx(exact(fit.params, ys, us), abs=4 * fit.log_likelihood_error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["years", "a coefficient near 1"])
def test_the_gradient_fit_of_a_model_that_cannot_look_ahead(name, key):
    ys, us, best = problem(name)
    fit = js.maximize_likelihood(
        key,
        wrapped(model, "transition"),
        PLAIN,
        ys,
        inputs=us,
        num_particles=500,
        constraints=CONSTRAINTS,
    )
    assert exact(js.check(fit).params, ys, us) > best.value - 0.05
    assert fit.log_likelihood == approx(best.value, abs=4 * fit.log_likelihood_error + 0.05)
    assert errors_of(fit) == approx(best.errors, rel=0.1)


@pytest.mark.slow
def test_iterated_filtering_of_a_marginalised_model_needs_few_particles(key):
    ys, us, best = problem("ordinary")
    fit = js.iterated_filtering(
        key, js.marginalize(model), PLAIN, ys, inputs=us, num_particles=20, constraints=CONSTRAINTS
    )
    assert exact(js.check(fit).params, ys, us) > best.value - 0.5
    assert fit.trace.objective[fit.num_steps - 2] > best.value - 10


def test_iterated_filtering_does_not_leave_the_maximum(key):
    ys, us, best = problem("a regressor near 100")
    start = dict(zip(PLAIN, best.at.tolist(), strict=True))
    fit = js.check(fit_by(js.iterated_filtering, key, ys, us, start))
    assert exact(fit.params, ys, us) > best.value - 2


def test_a_short_series_has_standard_errors(key):
    ys = simulate(Z, seed=2)
    ys[15:] = np.nan
    fit = js.check(fit_by(js.maximize_likelihood, key, ys, Z))
    assert errors_of(fit) == approx(best_fit(ys, Z).errors, rel=0.1)


def test_parameters_that_cannot_be_told_apart_have_infinite_errors(key):
    us = np.full(150, 3.0)
    ys = simulate(us)
    fit, best = js.check(fit_by(js.maximize_likelihood, key, ys, us)), best_fit(ys, us)
    assert exact(fit.params, ys, us) > best.value - 0.05
    known = np.array([name not in ("mean", "slope") for name in PLAIN])
    assert errors_of(fit) == approx(np.where(known, best.errors, np.inf), rel=0.1)


def test_a_maximum_at_the_edge_is_no_failure(key):
    ys = np.convolve(simulate(Z, r=0, slope=0), [0.8, 0.2], "same") + Z
    best = best_fit(ys, Z)
    assert abs(best.at[4]) < 0.01
    fit = js.check(fit_by(js.maximize_likelihood, key, ys, Z))
    assert exact(fit.params, ys, Z) > best.value - 0.1


@pytest.mark.parametrize("method", [js.maximize_likelihood, js.iterated_filtering])
def test_a_start_that_breaks_a_constraint_or_the_model_fails(method, key):
    ys, us, _ = problem("ordinary")
    fit = fit_by(method, key, ys, us, PLAIN | {"a": 2.0})
    assert (fit.status, fit.log_likelihood) == (js.Status.BAD_START, -np.inf)
    fit = fit_by(method, key, ys, us * np.nan)
    assert (fit.status, fit.failed_step) == (js.Status.INVALID_DENSITY, 0)
    assert np.isnan(fit.params["q"])


@pytest.mark.slow
def test_a_fit_that_runs_out_of_steps_has_not_settled(key):
    ys, us, _ = problem("a mean far from zero")
    fit = fit_by(js.maximize_likelihood, key, ys, us, num_steps=4)
    assert fit.status == js.Status.NOT_SETTLED
    assert fit.log_likelihood == approx(exact(fit.params, ys, us), rel=1e-3)


@pytest.mark.slow
def test_a_walk_of_the_users_is_judged_by_unperturbed_filters(key):
    ys, us, _ = problem("ordinary")
    start, held = TRUTH | {"mean": 0.0}, dict.fromkeys(["a", "first", "r"], js.fixed)
    sizes = [0.03, 1e-4, 3.0]

    def fit(size):
        options = {"constraints": CONSTRAINTS | held, "step_size": size, "num_steps": 50}
        return fit_by(js.iterated_filtering, key, ys, us, start, **options)

    fits = list(map(fit, sizes))
    assert [x.status for x in fits] == [0, js.Status.NOT_SETTLED, js.Status.NOT_SETTLED]
    assert exact(fits[0].params, ys, us) > exact(TRUTH, ys, us) - 1


@pytest.mark.slow
def test_iterated_filtering_on_a_degenerate_filter_has_not_settled(key):
    ys, us, _ = problem("ordinary")
    options = {"constraints": CONSTRAINTS | {"r": js.fixed}, "num_particles": 20}
    fit = fit_by(js.iterated_filtering, key, ys, us, TRUTH | {"r": 0.01}, **options)
    assert fit.status == js.Status.NOT_SETTLED


@pytest.mark.slow
def test_iterated_filtering_leaves_a_start_at_which_the_data_are_impossible(key):
    bounded = js.StateSpaceModel(
        lambda p: Normal(), lambda p, x, u: Normal(p, 0.3), lambda p, x, u: Uniform(x - 1, x + 1)
    )
    ys = np.array(js.simulate(key, bounded, 2.5, 30).observations)

    def log_likelihood(v):
        return np.log(stats.norm.cdf(ys + 1, v, 0.3) - stats.norm.cdf(ys - 1, v, 0.3)).sum()

    fit = js.check(js.iterated_filtering(key, bounded, 0.0, ys, num_particles=500))
    assert fit.trace.objective[0] == -np.inf
    assert log_likelihood(float(fit.params)) > maximum(log_likelihood, [2.5]).value - 0.5


@pytest.mark.slow
def test_iterated_filtering_settles_beside_where_the_model_is_invalid(key):
    truth = {"mu": -1.0, "phi": 0.97, "sigma": 0.3}
    ys = js.simulate(jax.random.key(1), volatility, truth, 150).observations
    fit = js.check(
        js.iterated_filtering(key, volatility, truth | {"phi": 0.5}, ys, num_particles=500)
    )
    at_truth = js.particle_filter(key, volatility, truth, ys, num_particles=5000).log_likelihood
    assert fit.log_likelihood > at_truth - 0.5


@pytest.mark.slow
def test_an_optimizer_of_the_users_is_judged_and_keeps_its_trace(key):
    ys, us, _ = problem("ordinary")
    held = dict.fromkeys(["a", "first", "r", "slope"], js.fixed)

    def fit(rate):
        options = {"constraints": CONSTRAINTS | held, "optimizer": optax.sgd(rate), "num_steps": 60}
        return fit_by(js.maximize_likelihood, key, ys, us, TRUTH | {"mean": 0.0}, **options)

    fits = jax.vmap(fit)(jnp.array([0.008, 1e-6, 1e3]))
    assert fits.status[:2].tolist() == [0, js.Status.NOT_SETTLED]
    assert fits.status[2] not in (0, js.Status.NOT_SETTLED)
    best = maximum(lambda v: exact(TRUTH | {"mean": v[0], "q": v[1]}, ys, us), [2, 1])
    assert fits.log_likelihood[0] == approx(best.value, abs=0.05)
    assert errors_of(fits)[:, 0] == approx(np.r_[0, 0, best.errors, 0, 0], rel=0.1)
    assert np.isnan(fits.params["q"]).tolist() == [False, False, True]
    np.testing.assert_array_equal(
        np.isfinite(fits.trace.params["q"][2]), np.arange(60) <= fits.failed_step[2]
    )


@pytest.mark.slow
def test_a_hidden_markov_model_with_rows_on_the_simplex():
    chain = js.StateSpaceModel(
        lambda p: Categorical(probs=jnp.array([0.5, 0.5])),
        lambda p, x, u: Categorical(probs=p["moves"][x]),
        lambda p, x, u: Normal(p["means"][x], 10.0),
    )
    truth = {"means": np.array([100.0, 130.0]), "moves": np.array([[0.9, 0.1], [0.3, 0.7]])}
    ys = np.array(js.simulate(jax.random.key(0), chain, truth, 150).observations)

    def log_likelihood(v):
        moves = np.array([[1 - v[2], v[2]], [v[3], 1 - v[3]]]).clip(1e-9)
        return forward([0.5, 0.5], moves, stats.norm.pdf(ys[:, None], v[:2], 10))[0]

    def fit(key):
        start = {"means": [90, 150], "moves": np.full((2, 2), 0.5)}
        constraints = {"means": js.ordered, "moves": js.simplex}
        return js.maximize_likelihood(
            key, chain, start, ys, num_particles=300, constraints=constraints
        )

    def as_vectors(p):
        return np.c_[p["means"], p["moves"][:, 0, 1], p["moves"][:, 1, 0]]

    fits = js.check(js.map_runs(fit, keys(2)))
    best = maximum(log_likelihood, [100, 130, 0.1, 0.3], np.diag([10, 10, 0.1, 0.1]))
    assert min(map(log_likelihood, as_vectors(fits.params))) > best.value - 0.3
    assert as_vectors(fits.standard_errors) / best.errors == approx(np.ones((2, 4)), rel=0.15)


@pytest.mark.slow
def test_pound_dollar(reference, key):
    ys = pound_dollar(reference)
    grid = np.linspace(-6, 4, 150)
    likelihoods, width = stats.norm.pdf(ys[:, None], 0, np.exp(grid / 2)), grid[1] - grid[0]

    def log_likelihood(v):
        mu, phi, sigma = map(float, v)
        moves = stats.norm.pdf(grid, mu + phi * (grid[:, None] - mu), sigma) * width
        first = stats.norm.pdf(grid, mu, sigma / np.sqrt(1 - phi**2)) * width
        return forward(first, moves, likelihoods)[0]

    start = {"mu": 1, "phi": 0.5, "sigma": 1}
    fit = js.check(
        js.maximize_likelihood(
            key, volatility, start, ys, num_particles=64, constraints=VOLATILITY_CONSTRAINTS
        )
    )
    best = maximum(log_likelihood, [-0.92, 0.974, 0.171], np.diag([1, 0.02, 0.1]))
    assert best.value == approx(-918.6526, abs=0.01)
    assert log_likelihood(fit.params.values()) > best.value - 0.1
    assert errors_of(fit) == approx(best.errors, rel=0.1)


@pytest.mark.slow
def test_a_rounded_parameter_has_no_gradient(key):
    rounded = js.StateSpaceModel(
        lambda p: jnp.round(p[1] * 100), lambda p, x, u: Normal(p[0] * x, 1), linear.observation
    )
    fit = js.maximize_likelihood(key, rounded, [0.5, 0.02], Y, num_particles=50, num_steps=5)
    assert fit.status == js.Status.ZERO_GRADIENT


def test_a_simulator_is_sent_to_iterated_filtering(key):
    simulator = js.StateSpaceModel(
        lambda p: 0, lambda p, x, u: Custom(lambda k: jax.random.poisson(k, p)), linear.observation
    )
    with pytest.raises(ValueError, match="iterated_filtering"):
        js.maximize_likelihood(key, simulator, 1.0, Y, num_particles=50)


@pytest.mark.slow
def test_consett_measles(reference, key):
    ys, unit = column(reference("consett_measles.csv")), js.interval(0, 1)
    start = {"beta": 15, "rho": 0.5, "eta": 0.06}
    constraints = {"beta": js.positive, "rho": unit, "eta": unit}
    fit = js.check(
        js.iterated_filtering(key, measles, start, ys, num_particles=1000, constraints=constraints)
    )
    assert fit.log_likelihood > -104.36 - 1.2
