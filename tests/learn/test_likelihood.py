import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxsamp as js
from jaxsamp.distributions import Custom, Normal
from tests.exact import approx, kalman, keys
from tests.models import (
    VOLATILITY_CONSTRAINTS,
    Y,
    column,
    linear,
    measles,
    pound_dollar,
    volatility,
)

noisy_ar = js.StateSpaceModel(
    lambda p: Normal(0, 1),
    lambda p, x, u: Normal(p["a"] * x, p["q"]),
    lambda p, x, u: Normal(x, p["r"]),
)
CONSTRAINTS = {"a": js.interval(-1, 1), "q": js.positive, "r": js.positive}
POOR = {"a": -0.2, "q": 3, "r": 0.3}


def exact_fit(log_likelihood, start):
    """The maximum, and the standard errors from the curvature there."""
    found = optimize.minimize(
        lambda v: -log_likelihood(v),
        start,
        method="Nelder-Mead",
        options={"xatol": 1e-3, "fatol": 1e-3},
    )
    steps = 2e-3 * np.eye(len(start))
    curvature = [
        [
            sum(s * t * log_likelihood(found.x + s * a + t * b) for s in (1, -1) for t in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    return -found.fun, np.sqrt(np.diag(np.linalg.inv(-np.array(curvature) / 16e-6)))


@pytest.fixture(scope="module")
def series():
    ys = np.array(
        js.simulate(jax.random.key(0), noisy_ar, {"a": 0.85, "q": 0.7, "r": 1.0}, 200).observations
    )
    ys[50:60] = np.nan

    def exact(v):
        return kalman(ys, float(v[0]), float(v[1]) ** 2, 1, float(v[2]) ** 2, 0, 1).log_likelihood

    return ys, exact, *exact_fit(exact, [0.85, 0.7, 1])


def test_a_linear_gaussian_model(series, key):
    ys, exact, best, errors = series
    fit = js.check(
        js.maximize_likelihood(key, noisy_ar, POOR, ys, num_particles=1000, constraints=CONSTRAINTS)
    )
    assert exact(list(fit.params.values())) > best - 0.3
    assert np.array(list(fit.standard_errors.values())) == approx(errors, rel=0.3)
    assert fit.log_likelihood == approx(best, abs=1)
    assert fit.trace.params["q"][0] == approx(3)


def test_iterated_filtering_of_a_linear_gaussian_model(series, key):
    ys, exact, best, _ = series
    fit = js.check(
        js.iterated_filtering(key, noisy_ar, POOR, ys, num_particles=1000, constraints=CONSTRAINTS)
    )
    assert exact(list(fit.params.values())) > best - 0.3


@pytest.mark.slow
def test_pound_dollar(reference, key):
    ys = pound_dollar(reference)

    def exact(v):
        mu, phi, sigma = map(float, v)
        if abs(phi) >= 1:
            return -np.inf
        grid = np.linspace(-6, 4, 150)
        moves = stats.norm.pdf(grid, mu + phi * (grid[:, None] - mu), sigma) * (grid[1] - grid[0])
        belief, total = (
            stats.norm.pdf(grid, mu, sigma / np.sqrt(1 - phi**2)) * (grid[1] - grid[0]),
            0,
        )
        for likelihood in stats.norm.pdf(ys[:, None], 0, np.exp(grid / 2)):
            belief = belief @ moves * likelihood
            total, belief = total + np.log(belief.sum()), belief / belief.sum()
        return total

    start = {"mu": 1, "phi": 0.5, "sigma": 1}
    fit = js.check(
        js.maximize_likelihood(
            key, volatility, start, ys, num_particles=1000, constraints=VOLATILITY_CONSTRAINTS
        )
    )
    best, errors = exact_fit(exact, [-0.92, 0.974, 0.171])
    assert best == approx(-918.6526, abs=0.01)
    assert exact(list(fit.params.values())) > best - 0.3
    assert np.array(list(fit.standard_errors.values())) == approx(errors, rel=0.3)


@pytest.mark.slow
def test_many_starts_with_a_fixed_parameter(series):
    def fit(key, a):
        start, constraints = (
            {"a": a, "q": 0.7, "r": 1},
            CONSTRAINTS | {"q": js.fixed, "r": js.fixed},
        )
        return js.maximize_likelihood(
            key,
            noisy_ar,
            start,
            series[0],
            num_particles=600,
            constraints=constraints,
            num_steps=100,
        )

    fits = js.map_runs(fit, keys(3), [-0.5, 0.95, 2.0])
    assert fits.status.tolist() == [0, 0, js.Status.BAD_START]
    best = max(series[1]([a, 0.7, 1]) for a in np.linspace(0.75, 0.95, 21))
    assert min(series[1]([a, 0.7, 1]) for a in fits.params["a"][:2]) > best - 0.3
    assert (fits.params["r"][0], fits.standard_errors["r"][0]) == (1, 0)


@pytest.mark.slow
def test_a_fit_that_goes_wrong_says_so_and_keeps_its_trace(series, key):
    def fit(rate):
        return js.maximize_likelihood(
            key,
            noisy_ar,
            POOR,
            series[0],
            num_particles=100,
            constraints=CONSTRAINTS,
            num_steps=9,
            optimizer=optax.sgd(rate),
        )

    fits = jax.vmap(fit)(jnp.array([1e-6, 1e3]))
    assert fits.status[0] == js.Status.NOT_SETTLED
    assert fits.status[1] not in (0, js.Status.NOT_SETTLED)
    assert np.isnan(fits.params["q"]).tolist() == [False, True]
    np.testing.assert_array_equal(
        np.isfinite(fits.trace.params["q"][1]), np.arange(9) <= fits.failed_step[1]
    )


@pytest.mark.slow
def test_a_rounded_parameter_has_no_gradient(key):
    model = js.StateSpaceModel(
        lambda p: jnp.round(p[1] * 100), lambda p, x, u: Normal(p[0] * x, 1), linear.observation
    )
    fit = js.maximize_likelihood(key, model, [0.5, 0.02], Y, num_particles=50, num_steps=5)
    assert fit.status == js.Status.ZERO_GRADIENT


def test_a_simulator_is_sent_to_iterated_filtering(key):
    model = js.StateSpaceModel(
        lambda p: 0, lambda p, x, u: Custom(lambda k: jax.random.poisson(k, p)), linear.observation
    )
    with pytest.raises(ValueError, match="iterated_filtering"):
        js.maximize_likelihood(key, model, 1.0, Y, num_particles=50)


@pytest.mark.slow
def test_consett_measles(reference, key):
    ys, unit = column(reference("consett_measles.csv")), js.interval(0, 1)
    start, constraints = (
        {"beta": 15, "rho": 0.5, "eta": 0.06},
        {"beta": js.positive, "rho": unit, "eta": unit},
    )
    fit = js.check(
        js.iterated_filtering(key, measles, start, ys, num_particles=2000, constraints=constraints)
    )
    assert (
        js.particle_filter(key, measles, fit.params, ys, num_particles=50_000).log_likelihood
        > -104.36 - 1
    )


@pytest.mark.slow
def test_a_parameter_of_the_initial_state_has_no_standard_error(series, key):
    model = js.StateSpaceModel(
        lambda p: Normal(p["first"], 0.1),
        lambda p, x, u: Normal(p["a"] * x, 0.7),
        lambda p, x, u: Normal(x, 1),
    )
    fit = js.maximize_likelihood(
        key, model, {"first": 0, "a": 0.8}, series[0], num_particles=200, num_steps=50
    )
    assert np.isnan(list(fit.standard_errors.values())).tolist() == [False, True]


def test_iterated_filtering_on_a_degenerate_filter_has_not_settled(series, key):
    start, constraints = POOR | {"r": 0.01}, CONSTRAINTS | {"r": js.fixed}
    fit = js.iterated_filtering(
        key, noisy_ar, start, series[0], num_particles=20, constraints=constraints
    )
    assert fit.status == js.Status.NOT_SETTLED


@pytest.fixture(scope="module")
def persistent():
    """A series near a unit root, and a fit of its coefficient with no constraint on it."""
    truth = {"a": 0.97, "q": 0.7, "r": 1.0}
    ys = np.array(js.simulate(jax.random.key(0), noisy_ar, truth, 400).observations)

    def fit(key, **options):
        start, constraints = truth | {"a": 0.8}, {"q": js.fixed, "r": js.fixed}
        return js.maximize_likelihood(
            key, noisy_ar, start, ys, num_particles=300, constraints=constraints, **options
        )

    return fit, lambda a: kalman(ys, float(a), 0.49, 1, 1, 0, 1).log_likelihood


@pytest.mark.slow
def test_a_fit_turns_back_from_where_the_model_explodes(persistent, key):
    fit, exact = persistent
    found = js.check(fit(key))
    assert found.trace.params["a"].max() > 1.05
    # Over keys, with or without a constraint, the estimate has an sd of 0.01.
    assert found.params["a"] == approx(max(np.linspace(0.93, 1, 15), key=exact), abs=0.03)


@pytest.mark.slow
def test_a_fit_that_ends_where_the_model_explodes_has_not_settled(persistent, key):
    onward = optax.stateless(
        lambda slopes, _: jax.tree.map(lambda x: jnp.full_like(x, 0.03), slopes)
    )
    assert persistent[0](key, optimizer=onward, num_steps=10).status == js.Status.NOT_SETTLED


@pytest.mark.slow
def test_a_steep_but_honest_gradient_does_not_turn_a_fit_back():
    model = js.StateSpaceModel(
        noisy_ar.initial, noisy_ar.transition, lambda p, x, u: Normal(x + p["b"] * u, 0.5)
    )
    us = 60 * np.random.default_rng(0).normal(size=100)
    truth = {"a": 0.8, "b": 0.02, "q": 1.0}
    ys = np.array(js.simulate(jax.random.key(0), model, truth, 100, inputs=us).observations)

    def exact(v):
        a, b, q = map(float, v)
        return kalman(ys - b * us, a, q**2, 1, 0.25, 0, 1).log_likelihood

    def fit(key):
        start, constraints = {"a": 0, "b": 0, "q": 3}, {"a": js.interval(-1, 1), "q": js.positive}
        return js.maximize_likelihood(
            key, model, start, ys, inputs=us, num_particles=500, constraints=constraints
        )

    fits = js.check(js.map_runs(fit, keys(3)))
    best = exact_fit(exact, list(truth.values()))[0]
    assert min(map(exact, zip(*fits.params.values(), strict=True))) > best - 1
