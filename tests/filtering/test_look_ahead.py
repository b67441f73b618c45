import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import (
    Binomial,
    Categorical,
    Cauchy,
    Custom,
    Gamma,
    Normal,
    Poisson,
    StudentT,
)
from jaxsamp.filtering import look_ahead
from tests.exact import approx, assert_likelihood, assert_mean, keys, on_grid, pdf, slope
from tests.filtering.test_marginal import PUSHES, READINGS, tracker, tracker_exact
from tests.models import (
    GAPPED,
    U,
    linear,
    linear_exact,
    pound_dollar,
    volatility,
)


def estimates(model, params, ys, count, num_particles, **options):
    return js.map_runs(
        lambda key: js.log_likelihood(
            key, model, params, ys, num_particles=num_particles, **options
        ),
        keys(count),
    )


def test_five_particles_are_unbiased_whatever_the_twist(monkeypatch):
    """The mean is not linear, the noise depends on the state, and a switch is not normal."""
    fitted = look_ahead.fitted_twist

    def wrong(*given):
        twist, is_smooth = fitted(*given)
        here, ahead = (x._replace(centre=x.centre + 0.4) for x in twist[:2])
        here = here._replace(slope=0.3 - here.slope).times(0.5)
        return twist._replace(here=here, ahead=ahead.times(1.5)), is_smooth

    monkeypatch.setattr(look_ahead, "fitted_twist", wrong)
    monkeypatch.setattr(look_ahead, "_trial", lambda *_: (jnp.array(True), jnp.zeros(())))
    model = js.StateSpaceModel(
        lambda p: (Gamma(4.0, 4.0), 0),
        lambda p, x, u: (
            Normal(jnp.sin(x[0]) + u, 0.4 + 0.1 * jnp.abs(x[0])),
            Categorical(jnp.array([0.7, 0.3])),
        ),
        lambda p, x, u: Poisson(jnp.exp(x[0] / 2) + x[1]),
    )
    points, ys, us = np.arange(-8, 10, 0.02), np.array([2, np.nan, 0, 3]), np.array([0, 1, -1, 0.5])
    fits = sum(
        w * stats.poisson.pmf(ys[:, None], np.exp(points / 2) + i) for i, w in enumerate([0.7, 0.3])
    )
    exact, _ = on_grid(
        points,
        stats.gamma(4, scale=0.25).pdf,
        lambda t, x, z: pdf(z, np.sin(x) + us[t], 0.4 + 0.1 * np.abs(x)),
        np.nan_to_num(fits, nan=1),
    )
    found = js.map_runs(
        lambda key: js.log_likelihood(key, model, None, ys, inputs=us, num_particles=5).value,
        keys(40_000),
    )
    assert found.std() > 0.3
    assert_likelihood(found, exact, error=0.005)


@pytest.mark.slow
def test_the_twist_of_a_linear_gaussian_model_is_exact(key):
    """The observation is hidden from the Kalman filter, and handles its own gaps."""

    def observation(*args):
        normal = tracker.observation(*args)
        return Custom(
            log_prob=lambda y: normal.marginal_log_prob(jnp.nan_to_num(y), ~jnp.isnan(y)),
            handles_missing=True,
        )

    model = js.StateSpaceModel(tracker.initial, tracker.transition, observation)
    value, score = jax.value_and_grad(
        lambda q: js.log_likelihood(key, model, q, READINGS, inputs=PUSHES, num_particles=5).value
    )(0.5)
    assert value == approx(tracker_exact(0.5).log_likelihood, abs=5e-3)
    assert score == approx(slope(lambda q: tracker_exact(q).log_likelihood, 0.5), rel=5e-3)


counts = js.StateSpaceModel(
    lambda p: Normal(0.0, 3.0),
    lambda p, x, u: Normal(x, p),
    lambda p, x, u: Poisson(jnp.exp(x)),
)
# They lie far from where the state starts.
COUNTS = np.random.default_rng(0).poisson(30 * np.exp(np.sin(np.arange(60) / 5))).astype(float)
COUNTS[[0, 20, 21]] = np.nan


def counts_exact(sd):
    points = np.arange(-2, 9, 0.02)
    fits = np.nan_to_num(stats.poisson.pmf(COUNTS[:, None], np.exp(points)), nan=1)
    moves = pdf(points, points[:, None], sd)
    return on_grid(points, lambda x: pdf(x, 0, 3), lambda *_: moves, fits)


@pytest.mark.slow
def test_raw_counts_have_the_right_value_error_and_score():
    def one(key):
        def run(sd):
            found = js.log_likelihood(key, counts, sd, COUNTS, num_particles=200)
            return found.value, found

        return jax.grad(run, has_aux=True)(0.15)

    scores, found = js.map_runs(one, keys(200))
    assert_likelihood(js.check(found).value, counts_exact(0.15)[0], error=0.002)
    assert np.median(found.standard_error) == approx(found.value.std(), rel=0.25)
    assert_mean(scores, slope(lambda sd: counts_exact(sd)[0], 0.15), bias=0.01, error=0.002)


@pytest.mark.slow
def test_smoothing_looks_ahead():
    found = js.map_runs(
        lambda key: js.smooth(key, counts, 0.15, COUNTS, num_particles=200, num_paths=200), keys(50)
    )
    assert_mean(js.check(found).mean, counts_exact(0.15)[1], bias=1e-3, error=0.002)
    assert found.num_distinct.min() > 80


@pytest.mark.slow
def test_pound_dollar(reference):
    params = {"mu": 2 * np.log(0.631817), "phi": 0.974324, "sigma": 0.169728}
    found = estimates(volatility, params, pound_dollar(reference), 100, 256)
    assert_likelihood(js.check(found).value, -918.6542, error=0.008)


def _growth(p, x, u):
    return Normal(x / 2 + 25 * x / (1 + x * x) + 8 * jnp.cos(1.2 * u), 10**0.5)


def _first_order(a, sd, observation):
    return js.StateSpaceModel(
        lambda p: Normal(0.5, 1.0), lambda p, x, u: Normal(a * x, sd), observation
    )


HARD = {
    "growth": js.StateSpaceModel(linear.initial, _growth, lambda p, x, u: Normal(x * x / 20, 1.0)),
    "two signs": _first_order(0.95, 0.3, lambda p, x, u: Normal(x * x, 0.3)),
    "Cauchy": _first_order(0.9, 1.0, lambda p, x, u: Cauchy(x, 0.3)),
    "a step": _first_order(0.5, 5.0, lambda p, x, u: Binomial(1, jax.nn.sigmoid(x))),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.slow
def test_where_one_quadratic_cannot_serve_it_is_no_worse_than_the_bootstrap_filter(name, key):
    model, times = HARD[name], np.arange(1.0, 41)
    ys = js.simulate(key, model, None, 40, inputs=times).observations
    plain = js.map_runs(
        lambda key: (
            js.particle_filter(key, model, None, ys, inputs=times, num_particles=500).log_likelihood
        ),
        keys(400),
    )
    exact = jax.nn.logsumexp(plain) - np.log(400)
    found = estimates(model, None, ys, 400, 500, inputs=times)
    errors = [np.sqrt(np.mean((x - exact) ** 2)) for x in (found.value, plain)]
    assert errors[0] < 1.2 * errors[1]
    assert (
        np.mean((np.abs(found.value - exact) > 4 * found.standard_error) & (found.status == 0))
        < 0.03
    )


@pytest.mark.slow
def test_a_sharp_mode_that_is_left_out_shows_in_the_error_or_the_status():
    """The sign of the state is never seen, and the bootstrap filter is lost."""
    model = _first_order(0.5, 1.0, lambda p, x, u: Normal(x * x, 0.01))
    ys, points = np.linspace(0.5, 3, 20), np.arange(-2, 2, 0.002)
    moves, fits = pdf(points, 0.5 * points[:, None], 1), pdf(ys[:, None], points**2, 0.01)
    first = pdf(points, 0.25, 1.25**0.5) * np.ones((len(points), 1))
    exact, _ = on_grid(points, lambda x: 0 * x + 0.25, lambda t, *_: moves if t else first, fits)
    found = estimates(model, None, ys, 50, 128)
    assert (
        np.mean((np.abs(found.value - exact) > 3 * found.standard_error) & (found.status == 0))
        < 0.1
    )


@pytest.mark.slow
def test_the_stated_error_covers_heavy_tails():
    model = js.StateSpaceModel(
        lambda p: Normal(0.0, 10.0),
        lambda p, x, u: Normal(0.7 * x, 7.0),
        lambda p, x, u: StudentT(4.0, x, 5.0),
    )
    ys, points = (
        np.asarray(js.simulate(jax.random.key(0), model, None, 40).observations),
        np.linspace(-120, 120, 700),
    )
    fits = stats.t.pdf(ys[:, None], 4, points, 5)
    exact = on_grid(
        points, lambda x: pdf(x, 0, 10), lambda t, x, later: pdf(later, 0.7 * x, 7), fits
    )[0]
    runs = js.check(estimates(model, None, ys, 2000, 256))
    gaps = np.asarray(runs.value - exact)
    assert gaps.std() < 0.25 and np.median(runs.standard_error) < 1.5 * gaps.std()
    assert (np.abs(gaps) > 3 * runs.standard_error).mean() < 0.012


def test_a_model_with_no_derivative_moves_as_it_would(key):
    def observation(p, x, u):
        mean = jax.pure_callback(
            np.tanh, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims"
        )
        return Normal(mean, 1.0)

    given = key, js.StateSpaceModel(linear.initial, linear.transition, observation), 0.8, GAPPED
    plain = js.particle_filter(*given, num_particles=50).log_likelihood
    assert js.log_likelihood(*given, num_particles=50).value == approx(plain, rel=1e-5)


@pytest.mark.parametrize("observation", [Poisson, lambda x: Normal(x, np.float64(1))])
def test_a_narrow_state_with_wide_data(observation, x64, key):
    model = js.StateSpaceModel(
        lambda p: Normal(0.0, p), lambda p, x, u: Normal(p * x, p), lambda p, x, u: observation(x)
    )
    given = key, model, np.float32(0.5), GAPPED
    found = jax.eval_shape(lambda: js.smooth(*given, num_particles=8, num_paths=2))
    assert found.states.dtype == np.float32


@pytest.mark.slow
def test_failures_keep_their_cause_and_row():
    model = js.StateSpaceModel(
        linear.initial, linear.transition, lambda p, x, u: Poisson(jnp.exp(x))
    )
    ys, inputs = np.array([[1, 2, 0], [1, 2, 0], [1, 2, -1]]), np.array([U, GAPPED, U])
    found = js.map_runs(
        lambda key, y, u: js.log_likelihood(key, model, 0.8, y, inputs=u, num_particles=50),
        keys(3),
        ys,
        inputs,
    )
    assert list(found.status) == [js.Status.OK, js.Status.INVALID_DRAW, js.Status.ZERO_WEIGHTS]
    assert list(found.failed_step) == [-1, 1, 2]
    assert list(found.value == -np.inf) == [False, True, True]


GUESSES = {
    "right": lambda a, x, u, y: Normal(a * x + u, 1.25**0.5).log_prob(y),
    "rules out half": lambda a, x, u, y: jnp.where(x > 0, 0.0, -jnp.inf),
}


@pytest.mark.parametrize("name", GUESSES)
def test_the_auxiliary_filter_is_unbiased_for_a_simulator(name):
    def move(a, x, u):
        return Custom(lambda key: a * x + u + jax.random.normal(key))

    def one(key):
        model = js.StateSpaceModel(linear.initial, move, linear.observation)
        run = js.particle_filter(
            key,
            model,
            0.8,
            GAPPED,
            inputs=U,
            num_particles=1000,
            look_ahead=GUESSES[name],
            ess_threshold=1,
        )
        return run.log_likelihood, run.log_likelihood_error, run.mean

    exact, (values, errors, means) = linear_exact(0.8, GAPPED, U), js.map_runs(one, keys(1000))
    assert_likelihood(values, exact.log_likelihood, error=0.01)
    assert_mean(means, exact.filtered[0], bias=5e-3, error=0.005)
    assert np.median(errors) == approx(values.std(), rel=0.25)


def test_a_good_guess_lowers_the_error_and_keeps_the_score():
    model = js.StateSpaceModel(
        linear.initial, lambda a, x, u: Normal(a * x + u, 1.0), linear.observation
    )
    ys = np.asarray(js.simulate(keys(1)[0], model, 0.8, 3, inputs=U).observations)

    def optimal(a, x, u, y):
        return Normal(0.2 * (a * x + u) + 0.8 * y, 0.2**0.5)

    def one(key):
        def run(a):
            options = {"proposal": optimal, "look_ahead": GUESSES["right"], "ess_threshold": 1}
            found = js.particle_filter(key, model, a, ys, inputs=U, num_particles=500, **options)
            return found.log_likelihood, found.ess

        return jax.grad(run, has_aux=True)(0.8)

    scores, ess = js.map_runs(one, keys(200))
    assert ess.mean() > 495  # fully adapted, but for the floor under the guess
    exact = slope(lambda a: linear_exact(a, ys, U).log_likelihood, 0.8)
    assert_mean(scores, exact, bias=5e-3, error=0.01)
