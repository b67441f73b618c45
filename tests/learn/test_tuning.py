import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from jax.tree_util import Partial

import jaxsamp as js
from jaxsamp.distributions import Categorical, MultivariateNormal, Normal, Poisson
from tests.exact import assert_likelihood, assert_mean, compilations, kalman, keys, slope
from tests.models import GAPPED, U, hidden, linear, volatility


def log_likelihoods(model, params, ys, proposal, num_particles=256, count=300):
    def one(key):
        run = js.particle_filter(
            key, model, params, ys, num_particles=num_particles, proposal=proposal
        )
        return run.log_likelihood

    found = np.asarray(js.map_runs(one, keys(count)), float)
    assert np.isfinite(found).all()
    return found


@pytest.mark.parametrize("size", [5, 10])
@pytest.mark.slow
def test_linear_gaussian_tuning_nears_the_locally_optimal_proposal(size, key):
    rng = np.random.default_rng(size)
    move = 0.42 ** (1 + np.abs(np.subtract.outer(range(size), range(size))))
    noise, look = 0.7 * np.eye(size) + 0.3, np.eye(size) + 0.2 * rng.normal(size=(size, size))

    def optimal(p, x, u, y):
        rows = jnp.where(jnp.isnan(y)[:, None], 0, look) / 0.1
        cov = jnp.linalg.inv(np.linalg.inv(noise) + rows.T @ rows)
        return MultivariateNormal(
            cov @ (np.linalg.solve(noise, move) @ x + rows.T @ jnp.nan_to_num(y) / 0.1), cov
        )

    model = js.StateSpaceModel(
        lambda p: Normal(jnp.zeros(size), 1),
        lambda p, x, u: MultivariateNormal(move @ x, noise),
        lambda p, x, u: Normal(look @ x, 0.1),
    )
    old, new = np.array(jax.vmap(lambda k: js.simulate(k, model, None, 30).observations)(keys(2)))
    old[3], new[5], new[9, :2] = np.nan, np.nan, np.nan
    tuned = js.check(js.tune_filter_proposal(key, model, None, old))
    found = log_likelihoods(model, None, new, tuned.proposal)
    assert found.std() < 1.2 * log_likelihoods(model, None, new, optimal).std()
    exact = kalman(new, move, noise, look, 0.01 * np.eye(size), np.zeros(size), np.eye(size))
    assert_likelihood(found, exact.log_likelihood, error=0.02)
    js.particle_filter(key, model, None, old, num_particles=9, proposal=tuned.proposal)
    with compilations() as seen:
        js.particle_filter(key, model, None, new, num_particles=9, proposal=tuned.proposal)
    assert not seen


def growth(observation):
    return js.StateSpaceModel(
        lambda p: Normal(),
        lambda p, x, u: Normal(x / 2 + 5 * x / (1 + x**2), 1),
        lambda p, x, u: observation(x),
    )


@pytest.mark.parametrize(
    "observation", [lambda x: Normal(x + x**3 / 20, 0.05), lambda x: Poisson(100 * jnp.exp(x / 2))]
)
@pytest.mark.slow
def test_a_nonlinear_model_beats_a_bootstrap_filter_with_ten_times_the_particles(observation, key):
    model = growth(observation)
    ys = js.simulate(key, model, None, 50).observations
    tuned = log_likelihoods(model, None, ys, js.tune_filter_proposal(key, model, None, ys).proposal)
    assert tuned.var() < log_likelihoods(model, None, ys, None, 2560).var() / (
        10 if ys.dtype == "float32" else 1
    )


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (volatility, {"mu": -1, "phi": 0.97, "sigma": 0.2}),
        (growth(lambda x: Normal(x**2 / 5, 1)), None),
    ],
)
@pytest.mark.slow
def test_tuning_does_no_harm(model, params, key):
    ys = js.simulate(key, model, params, 50).observations
    tuned = js.check(js.tune_filter_proposal(key, model, params, ys))
    assert (
        log_likelihoods(model, params, ys, tuned.proposal).std()
        < 1.2 * log_likelihoods(model, params, ys, None).std()
    )


@pytest.mark.slow
def test_the_default_family_is_exact_for_a_mixed_state_and_so_is_its_gradient(key):
    model = js.StateSpaceModel(
        lambda a: {"x": Normal(), "lag": 0.0, "coin": 0},
        lambda a, s, u: {
            "x": numpyro.Normal(a * s["x"] + u, 1.0),
            "lag": a * s["x"],
            "coin": Categorical(jnp.array([a, 1 - a])),
        },
        lambda a, s, u: Normal(s["x"] + s["lag"], 0.5),
    )
    tuned = js.check(js.tune_filter_proposal(key, model, 0.8, GAPPED, inputs=U))

    def exact(a):
        first = np.diag([1.0, 0])
        return kalman(
            GAPPED, [[a, 0], [a, 0]], first, [1, 1], 0.25, [0, 0], first, np.outer(U, [1, 0])
        ).log_likelihood

    def log_likelihood(a, key):
        return js.particle_filter(
            key, model, a, GAPPED, inputs=U, num_particles=2000, proposal=tuned.proposal
        ).log_likelihood

    values, scores = js.map_runs(
        lambda key: jax.value_and_grad(log_likelihood)(0.8, key), keys(200)
    )
    assert_likelihood(values, exact(0.8))
    assert_mean(scores, slope(exact, 0.8), bias=5e-3, error=0.02)


@pytest.mark.slow
def test_a_neural_network_trained_on_a_batch_of_series(key):
    def network(q, p, x, u, y):
        features = jnp.stack([x, y])
        shift, log_scale = jnp.tanh(features @ q[0]) @ q[1] + features @ q[2] + q[3]
        return Normal(p * x + shift, jnp.exp(log_scale))

    start = [
        0.3 * jax.random.normal(key, (2, 8)),
        jnp.zeros((8, 2)),
        jnp.zeros((2, 2)),
        jnp.zeros(2),
    ]
    series = jax.vmap(lambda k: js.simulate(k, linear, 0.8, 30).observations)(keys(9))
    tuned = js.check(
        js.tune_filter_proposal(key, linear, 0.8, series[1:], family=network, family_params=start)
    )
    best = log_likelihoods(
        linear, 0.8, series[0], lambda a, x, u, y: Normal(0.2 * a * x + 0.8 * y, 0.2**0.5)
    )
    assert log_likelihoods(linear, 0.8, series[0], tuned.proposal).std() < 1.3 * best.std()


def test_a_discrete_model_needs_a_family(key):
    with pytest.raises(ValueError, match="Pass `family`"):
        js.tune_filter_proposal(key, hidden, 0.8, GAPPED)


def mixture(q):
    return numpyro.MixtureSameFamily(
        numpyro.Categorical(logits=q["logits"]), numpyro.Normal(q["loc"], q["scale"])
    )


@pytest.mark.parametrize(
    ("family", "start", "target"),
    [
        (
            lambda q: Normal(q["loc"], q["scale"]),
            {"loc": [0] * 4, "scale": [1] * 4},
            {"loc": [8, -3, 0, 1], "scale": [0.5, 3, 0.1, 1]},
        ),
        (
            mixture,
            {"logits": [0, 0], "loc": [-1, 1], "scale": [2, 2]},
            {"logits": [0, 1], "loc": [-3, 2], "scale": [0.5, 1]},
        ),
    ],
)
def test_importance_tuning_finds_the_target(family, start, target, key):
    def log_density(x):
        return (
            family({name: jnp.array(value, float) for name, value in target.items()})
            .log_prob(x)
            .sum()
            + 7
        )

    tuned = js.check(
        js.tune_importance_proposal(
            key, log_density, family, start, constraints={"scale": js.positive}
        )
    )
    assert js.importance_sample(key, log_density, tuned.proposal, 10_000).ess > 9000


def test_metropolis_tuning_suits_every_coordinate(key):
    scales = np.array([0.01, 0.3, 1, 10, 300])

    def log_density(x):
        return Normal(0, scales).log_prob(x).sum()

    def family(q, x):
        return Normal(x, jnp.exp(q))

    def jumps(proposal):
        kernel = js.metropolis_hastings(log_density, proposal)
        run = js.run_chains(
            key, kernel, Normal(0, scales), num_samples=1000, num_chains=200, num_warmup=0
        )
        return np.square(np.diff(run.samples, axis=1)).mean((0, 1))

    tuned = js.check(
        js.tune_metropolis_proposal(key, log_density, family, np.zeros(5), np.zeros(5))
    )
    assert np.all(
        jumps(tuned.proposal) > 0.8 * jumps(Partial(family, np.log(scales * 2.38 / 5**0.5)))
    )


@pytest.mark.slow
def test_tuning_survives_a_row_where_linearising_fails(key):
    def bearings(x):
        gaps = x - jnp.array([[0.0, 0.0], [3.0, 0.0]])
        return jnp.arctan2(gaps[..., 1], gaps[..., 0])

    model = js.StateSpaceModel(
        lambda p: Normal(jnp.array([3.0, 2.0]), 0.3),
        lambda p, x, u: Normal(x, 0.3),
        lambda p, x, u: Normal(bearings(x), 0.01),
    )
    ys = bearings(
        jnp.array([[3.0, height] for height in (2, 1.6, 1.2, 0.8, 0.4, 0.1, 0.4, 0.8)])[:, None]
    )
    tuned = js.tune_filter_proposal(key, model, None, ys)
    assert (
        log_likelihoods(model, None, ys, tuned.proposal, 2000).std()
        < log_likelihoods(model, None, ys, None, 2000).std()
    )
