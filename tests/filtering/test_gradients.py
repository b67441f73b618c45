import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats
from scipy.signal import lfilter

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, MultivariateNormal, Normal, Poisson, Uniform
from tests.exact import approx, assert_mean, forward, kalman, keys, on_grid, pdf, slope
from tests.models import GAPPED, U, Y, hidden, hidden_moves, linear, linear_exact, linear_guide


def scores(
    model,
    at,
    ys,
    count=100,
    num_particles=5000,
    of=lambda run: run.log_likelihood,
    by=jax.grad,
    **options,
):
    def one(key):
        return by(
            lambda p: of(
                js.particle_filter(key, model, p, ys, num_particles=num_particles, **options)
            )
        )(at)

    return js.map_runs(one, keys(count))


@pytest.mark.parametrize(
    "options",
    [
        {"ess_threshold": 0},
        {"ess_threshold": 0.5, "proposal": linear_guide},
        {"ess_threshold": 1},
        {"ess_threshold": 1, "resampler": "stratified", "by": jax.jacfwd},
        {"ess_threshold": 0.9, "resampler": "multinomial"},
        {"ess_threshold": 1, "resampler": "residual"},
    ],
)
def test_the_mean_gradient_is_the_kalman_score(options):
    assert_mean(scores(linear, 0.8, Y, inputs=U, **options), -0.0720, bias=2e-3, error=0.02)
    assert_mean(scores(linear, 0.8, GAPPED, inputs=U, **options), -0.9132, bias=2e-3, error=0.01)


@pytest.mark.parametrize("length", [1, 13, 24])
@pytest.mark.slow
def test_series_that_do_and_do_not_fill_their_blocks(length, key):
    ys = np.asarray(js.simulate(key, linear, 0.8, length).observations)
    exact = slope(lambda a: linear_exact(a, ys).log_likelihood, 0.7)
    assert_mean(scores(linear, 0.7, ys), exact, bias=0.02, error=0.08)


def test_the_bias_shrinks_as_the_particles_grow():
    few, more = (
        scores(linear, 0.8, Y, 20_000, n, inputs=U, ess_threshold=1).mean() for n in (10, 200)
    )
    assert abs(more + 0.072) < abs(few + 0.072) / 5


def test_correlated_components_that_take_different_routes():
    """A place has little noise beside its spread, and its speed has much."""
    move, noise = np.array([[1.0, 1], [0, 1]]), np.array([[1 / 3, 1 / 2], [1 / 2, 1]])
    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(2), jnp.array([5.0, 0.3])),
        lambda p, x, u: MultivariateNormal(move @ x + p, p * p * noise),
        lambda p, x, u: Normal(x[0], 4.0),
    )

    def exact(p):
        given = p * p * noise, [[1, 0]], 16.0, [0, 0], np.diag([25, 0.09]), np.full((3, 2), p)
        return kalman(4 * Y, move, *given).log_likelihood

    assert_mean(scores(model, 0.7, 4 * Y), slope(exact, 0.7), bias=2e-3, error=0.02)


def test_filtered_means():
    exact = slope(lambda a: linear_exact(a, Y, U).filtered[0], 0.8)
    found = scores(
        linear, 0.8, Y, of=lambda run: run.mean, by=jax.jacrev, inputs=U, ess_threshold=1
    )
    assert_mean(found, exact, bias=1e-3, error=0.005)


def test_the_value_is_unchanged(key):
    def log_likelihood(a):
        return js.particle_filter(key, linear, a, Y, num_particles=20).log_likelihood

    assert jax.value_and_grad(log_likelihood)(0.8)[0] == approx(log_likelihood(0.8), rel=1e-5)


def test_a_hidden_markov_model():
    ys = np.array([0.1, 2.5, 1.0, -0.7, 1.8, 2.2])
    likelihoods = stats.norm.pdf(ys[:, None], [0, 2])
    exact = slope(lambda p: forward([p, 1 - p], hidden_moves(p), likelihoods)[0], 0.8)
    assert_mean(scores(hidden, 0.8, ys), exact, bias=5e-3, error=0.005)


@pytest.mark.parametrize("coin", [lambda p: Categorical(jnp.array([1 - p, p])), numpyro.Bernoulli])
def test_a_discrete_part_beside_a_continuous_one(coin):
    model = js.StateSpaceModel(
        lambda p: (0, 0.0),
        lambda p, x, u: (coin(p), Normal(p, 0.6)),
        lambda p, x, u: Normal(x[0] + x[1], 0.8),
    )
    exact = slope(lambda p: np.log(stats.norm.pdf(1, [p, p + 1]) @ [1 - p, p]), 0.3)
    assert_mean(scores(model, 0.3, [1.0]), exact, bias=1e-3, error=0.005)


def test_a_poisson_transition():
    model = js.StateSpaceModel(
        lambda p: 0, lambda p, x, u: Poisson(p), lambda p, x, u: Normal(x, 1)
    )
    values = np.arange(40)
    exact = slope(lambda p: np.log(stats.poisson.pmf(values, p) @ stats.norm.pdf(4, values)), 2.0)
    assert_mean(scores(model, 2.0, [4.0]), exact, bias=1e-3)


def test_a_missing_component_has_no_nan_gradient(key):
    model = js.StateSpaceModel(
        lambda m: 0.0, lambda m, x, u: x, lambda m, x, u: Normal(m + jnp.zeros(2), 1)
    )
    assert scores(model, 0.5, [[2, np.nan]], 1, 3)[0] == approx(1.5)


def test_what_a_model_closes_over_is_differentiated():
    def one(key, a):
        model = js.StateSpaceModel(
            linear.initial, lambda _, x, u: Normal(a * x + u, 1), linear.observation
        )
        return js.particle_filter(key, model, None, Y, inputs=U, num_particles=5000).log_likelihood

    assert_mean(
        js.map_runs(lambda key: jax.grad(one, 1)(key, 0.8), keys(100)),
        -0.072,
        bias=2e-3,
        error=0.02,
    )


def test_a_smooth_simulator_passes_its_gradient():
    def move(a, x, u):
        return Custom(lambda key: a * x + u + jax.random.normal(key), has_rsample=True)

    model = js.StateSpaceModel(linear.initial, move, linear.observation)
    assert_mean(scores(model, 0.8, Y, inputs=U), -0.072, bias=2e-3, error=0.02)


@pytest.mark.parametrize(
    ("transition", "observation", "words"),
    [
        (
            lambda p, x, u: Custom(lambda k: p + jax.random.poisson(k, p)),
            linear.observation,
            "iterated_filtering",
        ),
        (
            lambda p, x, u: Custom(lambda k: jax.random.poisson(k, p)),
            linear.observation,
            "iterated_filtering",
        ),
        (linear.transition, lambda p, x, u: Uniform(x - 3 * p, x + 3), "bounds"),
        (linear.transition, lambda p, x, u: numpyro.Uniform(-3, 3 * p), "bounds"),
        (linear.transition, lambda p, x, u: box(x, p), "threshold"),
        (linear.transition, lambda p, x, u: Normal(jnp.where(x > p, 2.0, 0.0)), "threshold"),
        (lambda p, x, u: Normal(jnp.floor(p * x)), linear.observation, "threshold"),
        (lambda p, x, u: Normal(jnp.digitize(x, p * Y[1:])), linear.observation, "threshold"),
        (lambda p, x, u: window(p * x), linear.observation, "threshold"),
        (lambda p, x, u: smooth_simulator(p), lambda p, x, u: Normal(jnp.sign(x)), "threshold"),
        (lambda p, x, u: x + p, lambda p, x, u: Normal(jnp.round(x)), "threshold"),
        (lambda p, x, u: Normal(in_substeps(x, p)), linear.observation, "threshold"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused(transition, observation, words):
    model = js.StateSpaceModel(lambda p: 0, transition, observation)
    for by in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match=words):
            scores(model, 0.8, Y, 1, 10, by=by)


def box(centre, reach):
    return Custom(log_prob=lambda y: jnp.where(jnp.abs(y - centre) < reach, 0.0, -jnp.inf))


def smooth_simulator(p):
    return Custom(lambda key: p + jax.random.normal(key), has_rsample=True)


def in_substeps(x, p):
    return jax.lax.fori_loop(0, 3, lambda _, x: jnp.where(x > 0, x - p, x + 1), x * 1.0)


def test_an_edge_that_only_a_library_knows_gives_nan():
    def hidden_box(p, x, u):
        return Custom(log_prob=lambda y: jax.scipy.stats.uniform.logpdf(y, x - 1, 2))

    model = js.StateSpaceModel(linear.initial, linear.transition, hidden_box)
    assert np.isnan(scores(model, 0.8, Y, 1, 1000)).all()


POINTS = np.arange(-8, 8, 0.02) + 0.01
JUMPS = {
    "in the observation": (
        lambda xp, a, x: a * x,
        lambda p, x, u: Normal(x + jnp.where(x > 0, 2.0, 0.0), 1.0),
        pdf(Y[:, None], POINTS + 2 * (POINTS > 0), 1),
    ),
    "in the transition": (
        lambda xp, a, x: xp.where(x > 0, a, -1.0),
        linear.observation,
        pdf(Y[:, None], POINTS, 0.5),
    ),
    "at bounds": (
        lambda xp, a, x: a * x,
        lambda p, x, u: Uniform(x - 1.5, x + 1.5),
        (np.abs(Y[:, None] - POINTS) < 1.5) / 3,
    ),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_in_the_state_takes_score_terms_whatever_the_noise(name):
    mean, observation, fits = JUMPS[name]
    model = js.StateSpaceModel(
        lambda a: Normal(a, 1.0), lambda a, x, u: Normal(mean(jnp, a, x), 0.25), observation
    )

    def exact(a):
        move = lambda t, x, z: pdf(z, mean(np, a, x), 0.25)  # noqa: E731
        return on_grid(POINTS, lambda x: pdf(x, a, 1), move, fits)[0]

    assert_mean(scores(model, 0.8, Y, 100, 20_000), slope(exact, 0.8), bias=0.01, error=0.04)


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.slow
def test_a_part_with_no_noise_keeps_its_derivative_beside_a_jump(as_vector):
    def transition(p, x, u):
        loc = jnp.array([p, p * x[0]])
        return Normal(loc, jnp.array([1.0, 0.0])) if as_vector else (Normal(loc[0], 1.0), loc[1])

    def model(which):
        return js.StateSpaceModel(
            lambda p: jnp.ones(2) if as_vector else (1.0, 1.0),
            transition,
            lambda p, x, u: Normal(jnp.where(x[which] > 0, 2.0, 0.0) + x[1], 1.0),
        )

    exact = slope(
        lambda p: np.log(pdf(1.5, np.array([p + 2, p]), 1) @ stats.norm.cdf([p, -p])), 0.3
    )
    assert_mean(scores(model(0), 0.3, [1.5]), exact, bias=1e-3)
    if as_vector:
        assert np.isnan(scores(model(1), 0.3, [1.5], 1, 10)).all()


def test_kinks_and_wrapped_angles_are_not_jumps(key):
    def observation(p, x, u):
        kinked = jnp.maximum(p * x, 0) + jnp.abs(x - p) + jax.nn.elu(p * x) + jnp.clip(x, p, 2)
        return Custom(
            log_prob=lambda y: (
                Normal(0, 1).log_prob((y - kinked + np.pi) % (2 * np.pi) - np.pi)
                + jax.scipy.stats.beta.logpdf(0.3, jnp.exp(p * x), 2)
                + jnp.where(p > 0, 0, 1)
            )
        )

    model = js.StateSpaceModel(linear.initial, linear.transition, observation)
    run = jax.grad(lambda p: js.particle_filter(key, model, p, Y, num_particles=5).log_likelihood)
    assert jax.eval_shape(run, 0.8).shape == ()


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
def test_a_second_derivative_is_refused(outer, key):
    def log_likelihood(a):
        return js.particle_filter(key, linear, a, Y, num_particles=5).log_likelihood

    with pytest.raises(ValueError, match="only a first derivative"):
        jax.eval_shape(outer(jax.grad(jax.jit(log_likelihood))), 0.8)


@pytest.mark.slow
def test_the_gradient_of_a_long_series_is_steady_at_any_noise():
    model = js.StateSpaceModel(
        linear.initial, lambda p, x, u: Normal(p[0] * x, p[1]), lambda p, x, u: Normal(x, p[2])
    )
    limits = {
        (0.9, 1, 0.5): (4.5, 10, 24),
        (0.97, 0.18, 1): (7.8, 22, 2.4),
        (0.99, 0.02, 1): (37, 30, 1),
    }

    @jax.jit
    def score(p, key, ys):
        return jax.grad(
            lambda p: js.particle_filter(key, model, p, ys, num_particles=1000).log_likelihood
        )(p)

    for p, limit in limits.items():
        p, rng = np.array(p), np.random.default_rng(0)
        ys = lfilter([1], [1, -p[0]], p[1] * rng.normal(size=1000)) + p[2] * rng.normal(size=1000)

        def exact(p, ys=ys):
            return kalman(ys, p[0], p[1] ** 2, 1.0, p[2] ** 2, 0.0, 1.0).log_likelihood

        errors = np.array([score(p, key, ys) for key in keys(32)])
        errors -= [slope(lambda h, e=e, p=p: exact(p + h * e), 0.0) for e in np.eye(3)]
        assert np.all(np.sqrt(np.mean(errors**2, 0)) < limit)


@pytest.mark.slow
def test_a_failed_run_puts_no_nan_into_a_shared_gradient():
    model = js.StateSpaceModel(
        linear.initial, linear.transition, lambda a, x, u: Normal(x, a * jnp.sqrt(u))
    )

    def loss(a, keys, inputs):
        runs = jax.vmap(
            lambda k, u: js.particle_filter(k, model, a, Y, inputs=u, num_particles=50)
        )(keys, inputs)
        return jnp.where(runs.status == 0, runs.log_likelihood, 0).sum()

    inputs = np.array([[1, 1, 1], [1, -1, 1], [1, np.nan, 1.0]])
    alone = jax.grad(loss)(0.8, keys(3)[:1], inputs[:1])
    assert jax.grad(loss)(0.8, keys(3), inputs) == approx(alone, rel=1e-4)


@pytest.mark.slow
def test_reverse_mode_memory_grows_as_the_root_of_the_length(key):
    def memory(length):
        def log_likelihood(a, ys):
            return js.particle_filter(key, linear, a, ys, num_particles=10_000).log_likelihood

        compiled = jax.jit(jax.grad(log_likelihood)).lower(0.8, jnp.zeros(length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(10_007) < 12 * memory(101)


def test_a_simulation_has_pathwise_gradients_or_none(key):
    tangents = jax.vmap(
        jax.jacfwd(lambda k, a: js.simulate(k, linear, a, 2, inputs=U[:2]).observations, 1),
        (0, None),
    )
    assert_mean(tangents(keys(1000), 0.8), [0, 1], error=0.09)
    with pytest.raises(ValueError, match="has_rsample"):
        jax.grad(lambda p: js.simulate(key, hidden, p, 5).observations.mean())(0.8)


def window(centre):
    """A uniform distribution that declares neither its bounds nor a pathwise gradient."""
    return Custom(
        lambda key: centre + jax.random.uniform(key, minval=-1),
        lambda x: jnp.where(jnp.abs(x - centre) <= 1, -jnp.log(2), -jnp.inf),
    )


@pytest.mark.slow
def test_a_score_term_that_would_miss_a_moving_edge_is_nan():
    model = js.StateSpaceModel(window, lambda a, x, u: x, linear.observation)
    assert np.isnan(scores(model, 0.0, Y, 1, 1000)).all()


def test_a_score_term_is_exact_beside_an_edge_that_stays():
    def wait(rate, x, u):
        return Custom(
            lambda key: jax.random.exponential(key) / rate,
            lambda x: jnp.where(x >= 0, jnp.log(rate) - rate * x, -jnp.inf),
        )

    model = js.StateSpaceModel(lambda rate: 0.0, wait, linear.observation)
    exact = slope(lambda rate: stats.exponnorm.logpdf(1.5, 2 / rate, scale=0.5), 2.0)
    assert_mean(scores(model, 2.0, [1.5]), exact, bias=1e-3)


def test_a_density_that_underflows_has_no_edge():
    def narrow(p, x, u):
        normal = Normal(p, 0.1)
        return Custom(normal.sample, lambda z: jnp.log(jax.scipy.stats.norm.pdf(z, p, 0.1)))

    model = js.StateSpaceModel(lambda p: 0.0, narrow, linear.observation)
    assert_mean(scores(model, 1000.0, [1000.5]), 0.5 / 0.26, bias=0.01, error=0.02)
