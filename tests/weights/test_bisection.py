import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsamp.weights.bisection import rough_quantiles
from jaxsamp.weights.logspace import normalize

SHAPE, LEVELS = (3000, 8), np.array([1e-5, 0.01, 0.05, 0.5, 0.95, 0.99, 0.9999])
SAMPLES = {
    "normal": lambda rng: rng.normal(1e4, 3, SHAPE),
    "heavy tails": lambda rng: rng.standard_cauchy(SHAPE) ** 5,
    "two modes": lambda rng: rng.normal(size=SHAPE) + 1e6 * (rng.random(SHAPE) < 0.5),
    "an atom": lambda rng: np.maximum(rng.normal(size=SHAPE), 0),
    "small counts": lambda rng: rng.poisson(np.geomspace(0.01, 30, SHAPE[1]), SHAPE),
    "huge counts": lambda rng: rng.poisson(np.geomspace(1e5, 1e9, SHAPE[1]), SHAPE),
    "a lattice": lambda rng: 100 * rng.binomial(3, 0.3, SHAPE) - 100,
    "flags": lambda rng: rng.random(SHAPE) < 0.04,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_quantile_is_a_sample_within_a_tenth_of_its_error(name):
    rng = np.random.default_rng(0)
    values = jnp.asarray(SAMPLES[name](rng))
    logs = np.where(rng.random(SHAPE[0]) < 0.2, -np.inf, rng.normal(size=SHAPE[0]))
    weights = normalize(jnp.asarray(logs))
    found = np.asarray(jax.jit(rough_quantiles)(weights, values, jnp.asarray(LEVELS)))

    x, mass = np.float32(values).T, np.float64(weights.normalized)
    below, tied = (x < found[..., None]) @ mass, (x == found[..., None]) @ mass
    slack = 1e-6 + 0.1 * np.sqrt(LEVELS * (1 - LEVELS) / weights.ess)
    assert (tied > 0).all()
    assert (LEVELS + slack >= below.T).all() and (LEVELS - slack <= (below + tied).T).all()


def test_quantiles_of_counts_are_those_of_the_sorted_sample():
    values = np.random.default_rng(0).poisson([0.1, 3, 40], (4001, 3)) + np.array([0, -5, 10**7])
    found = jax.jit(rough_quantiles)(normalize(jnp.zeros(4001)), values, LEVELS)
    slack = 0.2 * np.sqrt(LEVELS * (1 - LEVELS) / 4001)
    low, high = (np.quantile(values, LEVELS + s, 0, method="inverted_cdf") for s in (-slack, slack))
    assert np.all((low <= found) & (found <= high))


def test_quantiles_survive_ties_long_tails_and_dead_samples():
    rng = np.random.default_rng(0)
    size, z = 4000, rng.normal(size=4000)
    columns = [z, np.exp(20 * z), np.maximum(z, 0), 1e6 + z, 0 * z, np.where(z > 2, np.inf, z)]
    values, logs = np.float32(columns).T, rng.normal(size=size).astype(np.float32)
    values[:9], logs[:9] = np.nan, -np.inf
    weights = normalize(jnp.asarray(logs))
    found = np.asarray(jax.jit(rough_quantiles)(weights, values, LEVELS))[..., None]
    found = np.where(found > 3e38, np.inf, found)
    slack = (0.2 * np.sqrt(LEVELS * (1 - LEVELS) / weights.ess))[:, None] + 1e-6
    assert ((found > values.T) @ weights.normalized <= LEVELS[:, None] + slack).all()
    assert ((found >= values.T) @ weights.normalized >= LEVELS[:, None] - slack).all()
