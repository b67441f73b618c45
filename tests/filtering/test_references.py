"""The filter on public data, against likelihoods from deterministic filters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsamp as js
from jaxsamp.distributions import Binomial, Normal
from tests.exact import assert_likelihood, keys
from tests.models import NILE_PARAMS, column, level, measles, nile, pound_dollar, volatility

pytestmark = pytest.mark.slow


def check(model, params, ys, expected, num_particles=4000, bias=1e-3, **options):
    def one(key):
        run = js.particle_filter(key, model, params, ys, num_particles=num_particles, **options)
        return run.log_likelihood

    assert_likelihood(js.map_runs(one, keys(32)), expected, bias, error=0.2)


def test_pound_dollar(reference):
    params = {"phi": 0.974324, "sigma": 0.169728, "mu": 2 * np.log(0.631817)}
    check(volatility, params, pound_dollar(reference), -918.6542)


def test_gbp_usd(reference):
    params = {"phi": 0.9702, "sigma": 0.178, "mu": -1.02}
    check(volatility, params, column(reference("gbp_usd.csv")), -492.4542)


@pytest.mark.parametrize(("gaps", "expected"), [(False, -639.306901), (True, -387.347971)])
def test_nile(gaps, expected):
    check(level, NILE_PARAMS, nile(gaps), expected)


def seen_from_the_start(transition, observation):
    """A model whose first row observes x ~ N(0, 1), flagged by the input."""

    def flagged(p, x, first):
        mean, sd = transition(x)
        return Normal(jnp.where(first, 0, mean), jnp.where(first, 1, sd))

    return js.StateSpaceModel(lambda p: 0.0, flagged, lambda p, x, u: observation(x))


def test_nutria(reference):
    ys = column(reference("nutria.csv"))
    model = seen_from_the_start(
        lambda x: (x + 0.15 - 0.12 * jnp.exp(0.1 * x), 0.47), lambda x: Normal(x, 0.39)
    )
    check(model, None, ys, -78.3154, inputs=np.arange(len(ys)) == 0)


def test_thalamus(reference):
    ys = column(reference("thalamus.csv"))
    model = seen_from_the_start(
        lambda x: (0.9981 * x, 0.1089**0.5), lambda x: Binomial(50, jax.nn.sigmoid(x))
    )
    check(model, None, ys, -3080.5388, 10_000, inputs=np.arange(len(ys)) == 0)


def test_consett_measles(reference):
    params = {"beta": 3.788053, "rho": 0.05785164, "eta": 0.5884615}
    check(measles, params, column(reference("consett_measles.csv")), -104.360, bias=0.02)
