import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsamp as js
from jaxsamp.distributions import Beta, Categorical, Cauchy, Normal, Uniform
from tests.exact import approx, assert_follows, assert_mean, keys


def bumps(z):
    return jnp.log(0.6 * jnp.exp(-((z + 1) ** 2) / 0.5) + 0.4 * jnp.exp(-((z - 1.5) ** 2) / 0.32))


def test_two_bumps(key):
    proposal = Normal(0, 1.5)
    grid = jnp.linspace(-6, 6, 100_001)
    peak = (bumps(grid) - proposal.log_prob(grid)).max()
    assert js.find_log_bound(key, bumps, proposal) - peak == approx(0.01, abs=1e-3)
    run = js.check(
        js.rejection_sample(key, bumps, proposal, 100_000, log_bound=peak + np.log(1.02))
    )
    assert run.acceptance_rate == approx(1.153 / 1.02 / np.exp(peak), rel=0.01)
    assert np.exp(run.log_normalizer) == approx(1.153, rel=0.01)
    assert_mean(run.samples, -0.130, bias=1e-3, error=0.007)


def test_a_tight_bound_passes_and_a_broken_one_is_flagged(key):
    def run(bound):
        return js.rejection_sample(
            key, Beta(2, 2).log_prob, Uniform(), 50_001, log_bound=jnp.log(bound)
        )

    runs = jax.vmap(run)(jnp.array([1.5, 1.0, 30.0]))
    assert runs.status.tolist() == [0, js.Status.BROKEN_ENVELOPE, 0]
    assert runs.acceptance_rate[::2] == approx(np.array([2 / 3, 1 / 30]), rel=0.02)
    assert np.isnan(runs.samples[1]).all()
    for draws in runs.samples[::2]:
        assert_follows(draws, stats.beta(2, 2))
        assert_mean((draws[1:] - 0.5) * (draws[:-1] - 0.5), 0)
    np.testing.assert_array_equal(runs.samples[0], run(1.5).samples)
    with pytest.raises(js.SamplingError, match=r"log ratio of 0\.405"):
        js.check(runs)


def test_single_draws_of_a_pytree():
    def log_density(x):
        return jnp.where(jnp.sum(x["point"] ** 2) < 1, jnp.log(1.0 + x["side"]), -jnp.inf)

    proposal = {"point": Uniform(-jnp.ones(3), 1), "side": Categorical([0.5, 0.5])}
    runs = js.map_runs(
        lambda k: js.rejection_sample(k, log_density, proposal, 1, log_bound=np.log(32)), keys(5000)
    )
    assert_follows(np.linalg.norm(js.check(runs).samples["point"], axis=-1), stats.beta(3, 1))
    assert_mean(runs.samples["side"], 2 / 3, error=0.01)


@pytest.mark.parametrize(
    ("log_density", "proposal", "status"),
    [
        (Uniform(2, 3).log_prob, Uniform(), "TOO_FEW_ACCEPTED"),
        (lambda x: jnp.log(x - 0.5), Uniform(), "INVALID_DENSITY"),
        (lambda x: 0.0, Normal(0, -1), "INVALID_DRAW"),
    ],
)
def test_a_hopeless_target_ends_with_a_status(log_density, proposal, status, key):
    run = js.rejection_sample(key, log_density, proposal, 1000, log_bound=0)
    assert run.status == js.Status[status]
    assert np.isnan(run.samples).all()


def test_the_bound_in_ten_dimensions_at_an_edge_and_under_heavy_tails(key):
    for log_density, proposal, peak in [
        (
            lambda x: Normal(1, 1).log_prob(x).sum(),
            Normal(jnp.zeros(10), 2),
            10 * (np.log(2) + 1 / 6),
        ),
        (lambda x: 5 * x, Uniform(), 5),
        (Normal(0, 1e-3).log_prob, Cauchy(0, 1e-3), np.log(np.sqrt(2 * np.pi / np.e))),
    ]:
        assert 0 < js.find_log_bound(key, log_density, proposal) - peak < 0.02


def test_a_gradient_is_refused(key):
    def mean(loc):
        return js.rejection_sample(
            key, Normal(loc).log_prob, Cauchy(), 9, log_bound=2
        ).samples.mean()

    with pytest.raises(ValueError, match="Cannot differentiate"):
        jax.jacfwd(mean)(0.0)
