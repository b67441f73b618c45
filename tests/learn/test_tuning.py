import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import optax
import pytest
from jax.tree_util import Partial

import jaxsamp as js
from jaxsamp.distributions import Categorical, MultivariateNormal, Normal, Poisson
from tests.exact import approx, assert_likelihood, assert_mean, compilations, kalman, keys, slope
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
    assert tuned.params["trust"] == approx(1, abs=0.05)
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


def test_a_marginalised_model_has_no_proposal_to_tune(key):
    with pytest.raises(ValueError, match="takes no proposal"):
        js.tune_filter_proposal(key, js.marginalize(linear), 0.8, GAPPED)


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


def diagonal(q):
    return Normal(q[0], jnp.exp(q[1]))


def test_importance_tuning_keeps_both_modes_or_says_that_it_cannot(key):
    def tune(key, gap, sd):
        def log_density(x):
            left, right = (Normal(at, 1.0).log_prob(x).sum() for at in (-gap, gap))
            return jnp.logaddexp(jnp.log(0.25) + left, jnp.log(0.75) + right)

        start = jnp.array([[0, 0], [1, 1]]) * jnp.log(sd)
        return js.tune_importance_proposal(key, log_density, diagonal, start)

    runs = js.map_runs(tune, keys(8), np.repeat([8.0, 60], 4), np.repeat([20.0, 60], 4))
    # Inclusive KL matches the moments.
    assert not runs.status[:4].any()
    assert_mean(runs.params[:4, 0], 4, bias=0.1, error=0.04)
    assert_mean(runs.params[:4, 1], np.log(1 + 48) / 2, bias=0.02, error=0.02)
    # No normal is good for modes so far apart. One on a single mode would only seem to be.
    assert np.all(runs.status[4:] == js.Status.DEGENERATE)
    assert np.all(runs.params[4:, 1] > np.log(30))


@pytest.mark.slow
def test_importance_tuning_arrives_at_a_regression_on_raw_data(key):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(50), rng.normal(100, 10, 50), rng.normal(0, 1e-3, 50)]
    ys = design @ [40, 0.5, 3000] + rng.normal(size=50)

    def log_density(beta):
        return Normal(design @ beta, 1.0).log_prob(ys).sum()

    def family(q):
        factor = jnp.tril(q["factor"], -1) + jnp.diag(jnp.exp(jnp.diag(q["factor"])))
        return MultivariateNormal(q["mean"], scale_tril=factor)

    start = {"mean": np.zeros(3), "factor": np.zeros((3, 3))}
    tuned = js.check(js.tune_importance_proposal(key, log_density, family, start, num_steps=2000))
    sds = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert np.all(np.abs(tuned.params["mean"] - np.linalg.lstsq(design, ys)[0]) < 0.05 * sds)
    assert tuned.trace.objective[-1] > 0.98


def tune_each(key, **options):
    """Each tuner for a few steps, from a start of zero that is good."""
    target = Normal().log_prob
    yield lambda: js.tune_importance_proposal(key, target, lambda q: Normal(q, 1.2), 0.0, **options)
    yield lambda: js.tune_metropolis_proposal(
        key, target, lambda q, x: Normal(x + q, 2.0), 0.0, 0.0, **options
    )
    yield lambda: js.tune_filter_proposal(
        key,
        linear,
        0.8,
        np.ones(10),
        family=lambda q, p, x, u, y: Normal(p * x + q, 1.0),
        family_params=0.0,
        **options,
    )


@pytest.mark.slow
def test_a_tuner_that_goes_astray_returns_its_start(key):
    astray = optax.GradientTransformation(lambda q: (), lambda g, s, q: (0 * g + 1, s))
    for tune in tune_each(key, optimizer=astray, num_steps=5):
        tuned = js.check(tune())
        assert (tuned.trace.params[-1], tuned.params) == (4, 0)


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.lbfgs(), "has a line search"),
        (optax.polyak_sgd(), "cannot step from gradients"),
        (optax.lookahead(optax.adam(0.1), 5, 0.5), "cannot step from gradients"),
        (optax.adam, "must be one of optax's"),
    ],
)
def test_an_optimiser_that_cannot_work_says_so(optimizer, words, key):
    with pytest.raises(TypeError, match=words):
        next(tune_each(key, optimizer=optimizer))()


@pytest.mark.slow
def test_a_filter_that_keeps_a_handful_of_particles_fails_and_a_good_one_is_kept(key):
    def tune(key, sd, **options):
        model = growth(lambda x: Normal(x, sd))
        ys = js.simulate(jax.random.key(0), model, None, 10).observations
        return js.tune_filter_proposal(key, model, None, ys, num_steps=30, **options)

    blind = {"family": lambda q, p, x, u, y: Normal(q * x, 3.0), "family_params": 1.0}
    assert tune(key, 1e-3, **blind).status == js.Status.DEGENERATE
    runs = js.check(js.map_runs(lambda key: tune(key, 0.7)._replace(proposal=None), keys(40)))
    assert np.all(runs.params["trust"] > 0.8)


def test_a_tuned_proposal_takes_plain_numbers(key):
    tuned = js.tune_filter_proposal(key, linear, 0.8, np.ones(3), num_particles=8, num_steps=1)
    proposal = tuned.proposal(0.8, 1.0, None, 2.0)
    same = tuned.proposal(0.8, jnp.ones(()), None, jnp.array(2.0))
    assert proposal.log_prob(1.5) == same.log_prob(jnp.array(1.5))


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
