"""Valid models run, and invalid ones fail."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.core.trees import select
from jaxsamp.distributions import Custom, MultivariateNormal, Normal, Poisson
from jaxsamp.learn.guide import guide
from tests.exact import assert_likelihood, assert_mean, kalman, keys, slope

MOVE = np.array([[1.0, 0.7], [0.0, 1.0]])
TRACK = np.array([[0.3, 0.6], [1.2, np.nan], [np.nan, np.nan], [2.9, 1.4], [np.nan, 0.8]])
ERROR = np.array([[1.0, 0.3], [0.3, 0.8]])
# Each is a lower triangular factor of singular noise.
ROOTS = np.array([[[0, 0], [0, 0.6]], [[0.245, 0], [0.7, 0]], [[0, 0], [0.4, 0.3]]])


def _move(p, x, u):
    root, is_factor = p
    both = (
        MultivariateNormal(MOVE @ x, scale_tril=root),
        MultivariateNormal(MOVE @ x, root @ root.T),
    )
    return select(is_factor, *both)


tracker = js.StateSpaceModel(
    lambda p: Normal(jnp.zeros(2), 1.0), _move, lambda p, x, u: MultivariateNormal(x, ERROR)
)


def exact_track(root):
    return kalman(TRACK, MOVE, root @ root.T, np.eye(2), ERROR, np.zeros(2), np.eye(2))


def test_singular_noise_is_filtered_and_smoothed_as_a_covariance_and_as_a_factor():
    def both(key, p):
        run = js.particle_filter(key, tracker, p, TRACK, num_particles=1000)
        return run, js.smooth(key, tracker, p, TRACK, num_particles=1000, num_paths=200)

    many = jax.jit(jax.vmap(both, (0, None)))
    for p in itertools.product(ROOTS, [False, True]):
        (runs, paths), exact = map(js.check, many(keys(40), p)), exact_track(p[0])
        assert_likelihood(runs.log_likelihood, exact.log_likelihood, error=0.02)
        assert_mean(runs.mean, exact.filtered[0], bias=0.005, error=0.02)
        assert_mean(paths.mean, exact.smoothed[0], bias=0.005, error=0.02)
        assert_mean(paths.variance, exact.smoothed[1], bias=0.01, error=0.03)


@pytest.mark.slow
def test_singular_noise_has_a_guide():
    model = js.StateSpaceModel(
        tracker.initial,
        lambda p, x, u: MultivariateNormal(MOVE @ x, scale_tril=ROOTS[1]),
        lambda p, x, u: Normal(x[1], 0.5),
    )
    settings = {"trust": 0.9, "shift": np.full(2, 0.2), "log_scale": np.full(2, 0.2)}
    options = {"num_particles": 500, "proposal": lambda *given: guide(model, settings, *given)}
    runs = js.map_runs(
        lambda k: js.particle_filter(k, model, None, TRACK[:, 1], **options), keys(40)
    )
    exact = kalman(TRACK[:, 1], MOVE, ROOTS[1] @ ROOTS[1].T, [0, 1], 0.25, [0, 0], np.eye(2))
    assert_likelihood(runs.log_likelihood, exact.log_likelihood, error=0.02)


def status_of(initial, transition, params, ys=(0.0, 0.0), observation=None, proposal=None):
    """The status of a filter at each of `params`."""
    model = js.StateSpaceModel(
        initial, transition, observation or (lambda p, x, u: Normal(0.0, 1.0))
    )

    def run(p):
        given = jax.random.key(3), model, p, np.array(ys)
        return js.particle_filter(*given, num_particles=8, proposal=proposal).status

    return [js.Status(int(code)).name for code in js.map_runs(run, jnp.array(params))]


def test_an_invalid_count_cannot_hide_in_a_float_state():
    def week(rate, x, u):
        def day(x, key):
            return 0.9 * x + 1e-9 * Poisson(rate).sample(key), None

        return Custom(lambda key: jax.lax.scan(day, 1.0 * x, jax.random.split(key, 3))[0])

    found = status_of(
        lambda p: Poisson(p[0]), lambda p, x, u: week(p[1], x, u), [[1, 1], [-1, 1], [1, -1]]
    )
    assert found == ["OK", "INVALID_DRAW", "INVALID_DRAW"]


def test_a_large_negative_integer_is_valid_unless_it_has_overflowed():
    sums = np.array([[-9, -3], [16, -3], [16, 6], [16, 15]]) * 10**8
    found = status_of(lambda p: p[0], lambda p, x, u: x + p[1], sums, ys=[0.0])
    assert found == ["OK"] * 2 + ["INVALID_DRAW"] * 2
    doubling = js.StateSpaceModel(lambda p: 1_700_000_000, lambda p, x, u: 2 * x, lambda p, x, u: 0)
    assert js.simulate(jax.random.key(0), doubling, None, 1).status == js.Status.INVALID_DRAW


def test_an_invalid_numpyro_distribution_fails_the_run_in_any_role():
    def coin(role):
        return lambda p, *_: numpyro.Bernoulli(probs=p[role])

    params = np.vstack([np.full(4, 0.5), np.ones(4), 0.5 + 0.7 * np.eye(4)])
    found = status_of(coin(0), coin(1), params, [1.0, 1.0], coin(2), proposal=coin(3))
    assert [name[:7] for name in found] == ["OK"] * 2 + ["INVALID"] * 4


def test_a_proposal_of_another_rank_than_its_target_fails(key):
    def noise(thin):
        return MultivariateNormal(0, scale_tril=jnp.array([[1, 0], [1, 1 - thin]]))

    found = status_of(
        lambda p: jnp.zeros(2),
        lambda p, x, u: noise(p[0]),
        [[0, 0], [1, 1], [0, 1], [1, 0]],
        proposal=lambda p, x, u, y: noise(p[1]),
    )
    assert found == ["OK"] * 2 + ["INVALID_DENSITY"] * 2
    sample = js.importance_sample(key, lambda x: -x @ x, noise(1), num_samples=9)
    assert sample.status == js.Status.INVALID_DENSITY


def test_a_custom_observation_can_handle_its_own_gaps():
    """A target that is seen with some chance, among clutter, in rows that are padded with NaN."""
    scans = np.array([[0.4, -2.0, np.nan], [np.nan] * 3, [1.1, np.nan, np.nan], [0.2, 3.0, 0.9]])

    def observation(chance, x, u):
        def log_prob(y):
            seen = ~jnp.isnan(y)
            hits = jnp.exp(Normal(x, 0.5).log_prob(jnp.where(seen, y, 0)))
            return jnp.log(1 - chance + chance * jnp.where(seen, hits, 0).sum() / 0.2)

        return Custom(log_prob=log_prob, handles_missing=True)

    def exact(chance):
        hits = np.nansum(stats.norm(0, np.hypot(1, 0.5)).pdf(scans), 1)
        return np.log(1 - chance + chance * hits / 0.2).sum()

    def log_likelihood(chance, key):
        model = js.StateSpaceModel(lambda p: 0.0, lambda p, x, u: Normal(), observation)
        return js.particle_filter(key, model, chance, scans, num_particles=1000).log_likelihood

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_likelihood), (None, 0)))(0.8, keys(40))
    assert_likelihood(values, exact(0.8), error=0.02)
    assert_mean(slopes, slope(exact, 0.8), bias=0.01, error=0.005)
