import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Categorical, Custom, Normal, Poisson, Uniform
from tests.exact import approx, assert_mean, forward, keys, slope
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
        (linear.transition, lambda p, x, u: Uniform(x - 3, x + 3), "bounds"),
        (linear.transition, lambda p, x, u: numpyro.Uniform(x - 3, x + 3), "bounds"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused(transition, observation, words):
    model = js.StateSpaceModel(lambda p: 0, transition, observation)
    for by in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match=words):
            scores(model, 0.8, Y, 1, 10, by=by)


def test_undeclared_bounds_that_move_give_nan():
    def box(p, x, u):
        return Custom(log_prob=lambda y: jnp.where(jnp.abs(y - x) < 1, 0.0, -jnp.inf))

    assert np.isnan(
        scores(js.StateSpaceModel(linear.initial, linear.transition, box), 0.8, Y, 1, 1000)
    ).all()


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


def test_undeclared_bounds_that_move_with_a_parameter_give_nan():
    def box(w, x, u):
        return Custom(log_prob=lambda y: jnp.where(jnp.abs(y - x) < w, -jnp.log(2 * w), -jnp.inf))

    model = js.StateSpaceModel(linear.initial, lambda w, x, u: Normal(x), box)
    assert np.isnan(scores(model, 1.0, Y, 1, 1000)).all()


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


def shifted_exponential(low, outside=-jnp.inf):
    return Custom(
        lambda key: low + jax.random.exponential(key),
        lambda x: jnp.where(x >= low, low - x, outside),
    )


@pytest.mark.parametrize(
    ("initial", "transition", "at"),
    [
        (linear.initial, lambda a, x, u: window(a * x), 0.8),
        (window, lambda a, x, u: x, 0.0),
        (linear.initial, lambda a, x, u: shifted_exponential(a, -1e30), 1e-3),
    ],
)
@pytest.mark.slow
def test_a_score_term_that_would_miss_a_moving_edge_is_nan(initial, transition, at):
    model = js.StateSpaceModel(initial, transition, linear.observation)
    assert np.isnan(scores(model, at, Y, 1, 1000)).all()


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
