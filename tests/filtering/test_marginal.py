import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import block_diag, solve_discrete_are

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, MultivariateNormal, Normal, Poisson
from tests.exact import approx, assert_likelihood, assert_mean, kalman, keys, pdf, slope
from tests.models import NILE_PARAMS, Y, level, nile, nile_exact

MOVE, LOOK = np.array([[1, 1, 0], [0, 0.9, 0], [0, 1, 0]]), np.array([[1, 0, 0], [0.5, 0, 2]])
NOISE, ERROR = np.array([[0.25, 0.5], [0.5, 1]]), np.array([[1, 0.3], [0.3, 0.5]])

# Singular noise, a lag with none, inputs, and correlated errors.
tracker = js.StateSpaceModel(
    lambda q: {"now": Normal(jnp.array([100.0, 0.0]), 3.0), "was": 0},
    lambda q, x, u: {
        "now": MultivariateNormal(MOVE[:2, :2] @ x["now"] + u, q * NOISE),
        "was": x["now"][1],
    },
    lambda q, x, u: MultivariateNormal(LOOK @ jnp.append(x["now"], x["was"]), ERROR),
)
RNG = np.random.default_rng(1)
PUSHES = RNG.normal(size=(30, 2))
READINGS = np.cumsum(RNG.normal(size=(30, 2)), 0) + np.array([100, 50])
READINGS[[0, 7, 8]] = READINGS[12:15, 0] = READINGS[20, 1] = np.nan


def tracker_exact(q):
    noise, first, pushes = (
        block_diag(q * NOISE, 0),
        np.diag([9, 9, 0]),
        np.pad(PUSHES, [(0, 0), (0, 1)]),
    )
    return kalman(READINGS, MOVE, noise, LOOK, ERROR, [100, 0, 0], first, pushes)


def stacked(x):
    return np.concatenate([x["now"], x["was"][..., None]], -1)


def test_with_nothing_to_sample_it_is_the_kalman_filter(key):
    def run(rows, start=None):
        return js.particle_filter(
            key,
            js.marginalize(tracker),
            0.5,
            READINGS[rows],
            inputs=PUSHES[rows],
            num_particles=4000,
            start=start,
            record=lambda particles: particles.quantile(0.9)["was"],
        )

    exact, first = tracker_exact(0.5), js.check(run(slice(15)))
    second = js.check(run(slice(15, None), first.final))
    both = jax.tree.map(
        lambda *x: np.concatenate(x),
        *((r.mean, r.variance, r.recorded, r.log_likelihood_steps) for r in (first, second)),
    )
    mean, variance = exact.filtered
    assert both[3] == approx(exact.steps, abs=2e-3)
    assert stacked(both[0]) == approx(mean, abs=1e-3)
    assert stacked(both[1]) == approx(variance, rel=1e-3)
    assert second.log_likelihood_error == 0 == second.mean_error["now"].max()
    sds = variance[:, 2] ** 0.5
    assert (both[2] - mean[:, 2]) / sds == approx(np.full(30, 1.2816), abs=4.5 * 1.71 / 4000**0.5)
    final = stacked(second.final.particles.samples)
    assert final.var(0) == approx(variance[-1], rel=4.5 * (2 / 4000) ** 0.5)


def test_a_linear_gaussian_model_is_smoothed_exactly(key):
    found = js.smooth(key, tracker, 0.5, READINGS, inputs=PUSHES, num_particles=2, num_paths=4000)
    mean, variance = tracker_exact(0.5).smoothed
    assert stacked(js.check(found).mean) == approx(mean, abs=2e-3)
    assert stacked(found.variance) == approx(variance, rel=2e-3)
    assert_mean(stacked(found.states), mean, error=0.03)
    assert stacked(found.states).var(0) == approx(variance, rel=4.5 * (2 / 4000) ** 0.5)
    paths = jax.tree.map(lambda x: x[:100], (found.initial, found.states))
    assert np.isfinite(jax.vmap(lambda x: tracker.log_joint(0.5, x, READINGS, PUSHES))(paths)).all()


def test_the_likelihood_and_its_derivatives_are_exact(key):
    def log_likelihood(q):
        found = js.log_likelihood(key, tracker, q, READINGS, inputs=PUSHES, num_particles=5)
        return found.value, found

    (_, found), score = jax.value_and_grad(log_likelihood, has_aux=True)(0.5)
    assert js.check(found).value == approx(tracker_exact(0.5).log_likelihood, abs=2e-3)
    assert found.standard_error == 0
    assert score == approx(slope(lambda q: tracker_exact(q).log_likelihood, 0.5), rel=1e-3)


def test_the_hessian_of_a_kalman_filter_is_exact(key):
    def at(x):
        return {name: value * x[i] for i, (name, value) in enumerate(NILE_PARAMS.items())}

    def exact(*steps):
        return nile_exact(nile(), at(1 + 1e-3 * sum(steps))).log_likelihood

    expected = [
        [(exact(a, b) - exact(a, -b) - exact(-a, b) + exact(-a, -b)) / 4e-6 for a in np.eye(2)]
        for b in np.eye(2)
    ]
    hessian = jax.hessian(
        lambda x: js.log_likelihood(key, level, at(x), nile(), num_particles=1).value
    )
    assert jax.jit(hessian)(jnp.ones(2)) == approx(np.array(expected), rel=2e-3)


def test_a_kalman_filter_goes_on_from_ordinary_particles(key):
    first = js.particle_filter(key, level, NILE_PARAMS, nile()[:3], num_particles=20_000)
    run = js.particle_filter(
        key,
        js.marginalize(level),
        NILE_PARAMS,
        nile()[3:6],
        num_particles=20_000,
        start=first.final,
    )
    exact = nile_exact(nile()[:6]).steps[3:].sum()
    assert 0 < run.log_likelihood_error < 0.02
    assert run.log_likelihood == approx(exact, abs=0.05)


def test_a_mean_that_rounds_its_slope_away_is_reported(key):
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.array([p, 0.002]), jnp.array([1, 0.001])),
        lambda p, x, u: Normal(jnp.array([x.sum(), x[1]]), jnp.array([0.01, 0])),
        lambda p, x, u: Normal(x[0], 1.0),
    )
    ys = 0.002 * np.arange(3000) + np.random.default_rng(0).normal(size=3000)
    near, far = (js.log_likelihood(key, model, at, ys + at, num_particles=1) for at in (0.0, 1e5))
    assert (near.status, far.status) == (js.Status.OK, js.Status.LOST_PRECISION)
    assert near.standard_error == 0 and abs(far.value - near.value) < 4 * far.standard_error


def test_smoothing_a_state_that_shrinks_with_no_noise(key):
    move = np.array([[0.9, 0.3, 0], [0.1, 0.5, 0.1], [0.2, 0.1, 0.3]])
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(3), 1), lambda p, x, u: move @ x, lambda p, x, u: Normal(x[0], 1)
    )
    ys, powers = (
        np.sin(np.arange(60)),
        np.array([np.linalg.matrix_power(move, t + 1) for t in range(60)]),
    )
    first = np.linalg.inv(np.eye(3) + powers[:, 0].T @ powers[:, 0])
    found = js.smooth(key, model, None, ys, num_particles=1, num_paths=1)
    assert found.mean == approx(powers @ first @ powers[:, 0].T @ ys, abs=1e-4)
    assert found.variance == approx((powers @ first * powers).sum(-1), abs=1e-4)


def test_the_score_where_a_component_is_about_to_get_noise(key):
    model = js.StateSpaceModel(
        lambda b: Normal(0, jnp.array([0, 1])),
        lambda b, x, u: Normal(jnp.array([0.5 * x[0] + b * x[1], 0.8 * x[1]]), jnp.array([0, 1])),
        lambda b, x, u: Normal(x.sum(), 1),
    )

    def exact(b):
        noise = np.diag([0.0, 1])
        return kalman(Y, [[0.5, b], [0, 0.8]], noise, [[1, 1]], 1.0, [0, 0], noise).log_likelihood

    score = jax.grad(lambda b: js.log_likelihood(key, model, b, Y, num_particles=1).value)(0.0)
    assert score == approx(slope(exact, 0.0), rel=1e-3)


def test_observations_with_no_noise(key):
    """A moving average, whose state is its last two shocks."""
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(2), 1.0),
        lambda p, x, u: Normal(jnp.array([0, x[0]]), jnp.array([1, 0])),
        lambda p, x, u: x[0] + p * x[1],
    )
    covariance = 1.36 * np.eye(3) + 0.6 * (np.eye(3, k=1) + np.eye(3, k=-1))
    found = js.check(js.log_likelihood(key, model, 0.6, Y, num_particles=1))
    assert found.value == approx(stats.multivariate_normal(cov=covariance).logpdf(Y), abs=1e-4)


@pytest.mark.slow
def test_covariances_stay_sound_over_a_long_series_in_float32(key):
    """A diffuse start, a sharp sensor and a slope that hardly moves."""
    move, look, noise = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]]), np.array([1e-3, 1e-5])
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(2), 1e3),
        lambda p, x, u: Normal(move @ x, noise),
        lambda p, x, u: Normal(x[0], 1e-2),
    )
    ys = 1e-2 * np.random.default_rng(0).normal(size=100_000)
    run = js.check(js.particle_filter(key, js.marginalize(model), None, ys, num_particles=1))
    ahead = solve_discrete_are(move.T, look.T, np.diag(noise**2), 1e-4)
    steady = np.diag(ahead) - ahead[0] ** 2 / (ahead[0, 0] + 1e-4)
    assert run.variance[np.array([5000, -1])] == approx(np.stack([steady] * 2), rel=1e-3)


SDS, SHIFTS, YS = np.array([0.2, 1.5]), np.array([0.0, 2.0]), np.array([0.3, 2.6, np.nan, 4.0, 1.1])


def stays(p):
    return [[p, 1 - p], [0.4, 0.6]]


switching = js.StateSpaceModel(
    lambda p: {"regime": 0, "level": Normal(0.0, 1.0)},
    lambda p, x, u: {
        "regime": Categorical(jnp.array(stays(p[0]))[x["regime"]]),
        "level": Normal(p[1] * x["level"], jnp.array(SDS)[x["regime"]]),
    },
    lambda p, x, u: Normal(x["level"] + jnp.array(SHIFTS)[x["regime"]], 0.5),
)
P = np.array([0.7, 0.9])


def enumerated(p):
    """The log-likelihood, the last level's mean and variance, and the smoothed regimes."""
    paths, seen, found = np.array(list(itertools.product([0, 1], repeat=5))), ~np.isnan(YS), []
    lags = np.arange(1, 6)[:, None] - np.arange(6)
    for path in paths:
        before = np.r_[0, path[:-1]]
        root = np.where(lags >= 0, p[1] ** np.abs(lags), 0) * np.r_[1, SDS[before]]
        levels, gaps = root @ root.T, (YS - SHIFTS[path])[seen]
        spread = levels[seen][:, seen] + 0.25 * np.eye(4)
        weight = np.array(stays(p[0]))[before, path].prod()
        gain = np.linalg.solve(spread, levels[-1, seen])
        variance = levels[-1, -1] - gain @ levels[-1, seen]
        found.append(
            (weight * stats.multivariate_normal(cov=spread).pdf(gaps), gain @ gaps, variance)
        )
    weights, means, variances = np.transpose(found)
    shares = weights / weights.sum()
    mean = shares @ means
    return np.log(weights.sum()), mean, shares @ (variances + means**2) - mean**2, shares @ paths


def test_a_switching_model_matches_enumeration():
    model, (value, mean, variance, _) = js.marginalize(switching, "level"), enumerated(P)

    def one(key):
        def run(p):
            found = js.particle_filter(key, model, p, YS, num_particles=500)
            draws = found.final.particles
            drawn = draws.weights @ (draws.samples["level"] - mean) ** 2
            return found.log_likelihood, (
                found.mean["level"][-1],
                found.variance["level"][-1],
                drawn,
            )

        return jax.value_and_grad(run, has_aux=True)(P)

    (values, (means, variances, drawn)), scores = js.map_runs(one, keys(200))
    assert_likelihood(values, value, error=0.01)
    assert_mean(means, mean, bias=1e-3, error=0.006)
    assert_mean(np.c_[variances, drawn], variance, bias=1e-3, error=0.006)
    exact = [slope(lambda h, e=e: enumerated(P + h * e)[0], 0.0) for e in np.eye(2)]
    assert_mean(scores, exact, bias=0.01, error=0.02)


@pytest.mark.slow
def test_paths_of_a_marginalised_model_match_enumeration(key):
    model, regimes = js.marginalize(switching, ["level"]), enumerated(P)[3]
    smoothed = js.map_runs(
        lambda key: js.smooth(key, model, P, YS, num_particles=2000, num_paths=500).mean, keys(30)
    )
    assert_mean(smoothed["regime"], regimes, bias=3e-3, error=0.012)
    path = js.simulate(key, model, P, 5)
    given = P, (path.initial, path.states), YS
    assert model.log_joint(*given) == switching.log_joint(*given)
    kernel = js.gibbs({"path": js.path_update(model, YS, num_particles=20, params=lambda _: P)})
    chains = js.run_chains(key, kernel, {"path": given[1]}, num_samples=500, num_chains=20)
    assert_mean(chains.samples["path"][1]["regime"].mean(1), regimes, error=0.02)


@pytest.mark.parametrize("reading", [jnp.tanh, lambda x: jnp.where(x > 0, 1.0, -1.0)])
@pytest.mark.slow
def test_a_sampled_part_that_the_linear_part_drives(reading):
    """A place that is seen in a nonlinear way, and a speed that is integrated out."""
    model = js.StateSpaceModel(
        lambda p: {"place": 0.0, "speed": Normal(p, 1.0)},
        lambda p, x, u: {"place": Normal(x["place"] + x["speed"], 0.5), "speed": x["speed"]},
        lambda p, x, u: (Normal(reading(x["place"]), 0.7), Normal(x["speed"], 2.0)),
    )
    points = np.arange(-8, 8, 0.01) + 0.005

    def exact(p):
        joint = stats.multivariate_normal([p, p], [[1.25, 1], [1, 5]])
        fits = pdf(-0.4, np.asarray(reading(points)), 0.7)
        return np.log(0.01 * fits @ joint.pdf(np.c_[points, np.full_like(points, 1.5)]))

    def one(key):
        given = js.marginalize(model, ["speed"]), (np.array([-0.4]), np.array([1.5]))
        return jax.value_and_grad(
            lambda p: js.log_likelihood(key, given[0], p, given[1], num_particles=1000).value
        )(0.3)

    values, scores = js.map_runs(one, keys(100))
    assert_likelihood(values, exact(0.3), error=0.005)
    assert_mean(scores, slope(exact, 0.3), bias=1e-3, error=0.005)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"transition": lambda p, x, u: Normal(jnp.abs(x))}, "transition.*`abs`"),
        ({"transition": lambda p, x, u: Normal(jnp.clip(x, -1e9, 1e9))}, "`clip`"),
        ({"transition": lambda p, x, u: Normal(jnp.where(x > 1e9, 0, x))}, "`gt`"),
        ({"transition": lambda p, x, u: Normal(x * x)}, "`mul`"),
        ({"transition": lambda p, x, u: Normal(x, jnp.exp(x))}, "noise that depends"),
        ({"transition": lambda p, x, u: Custom(Normal(x).sample)}, "transition of 'x' is not"),
        ({"initial": lambda p: Poisson(1.0)}, "initial distribution"),
        ({"observation": lambda p, x, u: Normal(1 / x)}, "observation.*`div`"),
        ({"observation": lambda p, x, u: Poisson(x)}, "observation is not normal"),
    ],
)
def test_a_part_that_is_not_linear_and_gaussian_is_refused(changes, words, key):
    model = js.marginalize(js.StateSpaceModel(**(vars(level) | changes)))
    with pytest.raises(ValueError, match=words):
        js.particle_filter(key, model, NILE_PARAMS, Y, num_particles=2)


def test_linear_loops_and_solves_are_accepted(key):
    def transition(p, x, u):
        moved = jax.lax.fori_loop(0, 4, lambda _, x: x.at[0].add(x[1] / 4), x)
        return Normal(jnp.linalg.solve(jnp.eye(2) * p, jnp.where(p > 0, moved, 0)), 1.0)

    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(2), 1), transition, lambda p, x, u: Normal(x.sum())
    )
    exact = kalman(Y, [[0.5, 0.5], [0, 0.5]], np.eye(2), [[1, 1]], 1.0, [0, 0], np.eye(2))
    run = js.particle_filter(key, js.marginalize(model), 2.0, Y, num_particles=1)
    assert run.log_likelihood == approx(exact.log_likelihood, abs=1e-4)


def test_mistakes_are_named(key):
    with pytest.raises(ValueError, match=r"'levl'.*\['level', 'regime'\]"):
        js.particle_filter(key, js.marginalize(switching, "levl"), P, YS, num_particles=2)
    with pytest.raises(ValueError, match="no proposal"):
        js.particle_filter(
            key, js.marginalize(level), P, YS, num_particles=2, proposal=lambda p, x, u, y: x
        )
