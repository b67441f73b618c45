"""What a sampler is told of invalid counts, and of NumPyro's invalid parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from jax import lax

from jaxsamp.core.trees import is_invalid
from jaxsamp.distributions import Categorical, Custom, Poisson, tree
from tests.exact import keys


def coin(key, p):
    """0 or 1, and invalid if `p` is negative."""
    return Categorical(probs=jnp.stack([p, jnp.ones_like(p)], -1)).sample(key)


def count_up(key, p):
    return lax.while_loop(
        lambda x: x[0] < 3, lambda x: (x[0] + 1 + coin(key, p), x[1] + 1), (0, 0)
    )[1]


@jax.custom_jvp
def straight_through(p):
    return 1.0 * coin(jax.random.key(0), p)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))

HIDDEN = {
    "cancelled": lambda k, p: Poisson(p).sample(k) - Poisson(p).sample(k),
    "clipped": lambda k, p: jnp.maximum(coin(k, p), 0),
    "compared": lambda k, p: {"flag": coin(k, p) > 0, "other": 1.0},
    "an index": lambda k, p: jnp.arange(2.0)[coin(k, p)],
    "stacked": lambda k, p: lax.map(lambda q: coin(k, q), jnp.array([1, p]))[1] * 0.5,
    "a loop's test": count_up,
    "a batch of loops": lambda k, p: jax.vmap(count_up, (None, 0))(k, jnp.array([1, p]))[1],
    "a choice": lambda k, p: lax.cond(coin(k, p) > 0, lambda: 1.0, lambda: 2.0),
    "beside a key": lambda k, p: lax.fori_loop(
        0, 2, lambda _, x: (x[0], coin(x[0], p) / 2), (k, 0.0)
    )[1],
    "a branch": lambda k, p: lax.cond(p < 9, lambda: coin(k, p) / 2, lambda: 2.0),
    "checkpointed": lambda k, p: jax.checkpoint(coin)(k, p) / 2,
    "with a rule": lambda k, p: straight_through(p),
    "sorted": lambda k, p: jnp.sort(coin(k, jnp.array([1, p])))[1],
}
DROPPED = {
    "where": lambda k, p: jnp.where(p > 0, coin(k, p), 0),
    "summed": lambda k, p: jnp.where(np.array([True, False]), coin(k, jnp.array([1, p])), 0).sum(),
    "replaced": lambda k, p: coin(k, jnp.array([1, p])).at[1].set(0),
    "not chosen": lambda k, p: coin(k, jnp.array([1, p]))[jnp.array([0, 0])],
    "a branch": lambda k, p: lax.cond(p > 0, lambda: coin(k, p), lambda: 0),
    "a batch of loops": lambda k, p: jax.vmap(count_up, (None, 0))(k, jnp.array([1, p]))[0],
    "any integer": lambda k, p: jax.random.randint(k, (), -1_500_000_000, 1_500_000_000),
}


def invalid_at(simulator, values):
    """Whether the draw is invalid for each value. A valid one has to be the simulator's own."""

    def run(value):
        key = jax.random.key(1)
        drawn = tree.sample(key, Custom(lambda key: simulator(key, value)))
        same = jax.tree.map(jnp.array_equal, drawn, simulator(key, value))
        return is_invalid(drawn), jnp.array(jax.tree.leaves(same)).all()

    invalid, same = jax.jit(jax.vmap(run))(np.array(values))
    assert np.all(invalid | same)
    return invalid.tolist()


@pytest.mark.parametrize("name", HIDDEN)
def test_whatever_rests_on_an_invalid_count_is_invalid(name):
    assert invalid_at(HIDDEN[name], [0.5, -0.5]) == [False, True]


@pytest.mark.parametrize("name", DROPPED)
def test_an_invalid_count_that_is_not_used_does_no_harm(name):
    assert invalid_at(DROPPED[name], [0.5, -0.5]) == [False, False]


@pytest.mark.parametrize(
    "triple",
    [
        lambda n: n + n + n,
        lambda n: 3 * n / 7,
        lambda n: jnp.full(3, n).sum(),
        lambda n: jnp.full(3, n) @ jnp.ones(3, int),
        lambda n: jnp.full(2, n).at[jnp.array([0, 0])].add(n),
        lambda n: lax.fori_loop(0, 3, lambda _, total: total - n, 0),
    ],
)
def test_a_count_that_overflows_is_invalid_wherever_it_lands(triple):
    assert invalid_at(lambda _, n: triple(n), [500_000_000, 1_400_000_000]) == [False, True]


def test_other_samplers_raise_no_false_alarm_inside_a_simulator():
    def simulator(key, n):
        return numpyro.Binomial(n, 0.3).sample(key)

    run = jax.vmap(lambda key, n: is_invalid(tree.sample(key, Custom(lambda k: simulator(k, n)))))
    assert not jax.jit(run)(keys(200), np.arange(200) ** 3).any()


TENTHS = np.full(10, 0.1, np.float32)
AFFINE = numpyro.transforms.AffineTransform
# Each with values of its parameter that are valid, and then one that is not.
NUMPYRO = {
    "rate": (numpyro.Poisson, [2, 0, -1]),
    "probability": (lambda p: numpyro.Bernoulli(probs=p), [0, 1, 1.01]),
    "logit": (lambda p: numpyro.Bernoulli(logits=p), [-np.inf, np.nan]),
    "simplex": (lambda s: numpyro.Categorical(probs=s * TENTHS), [1, 1 + 3e-6, 1.1]),
    "bounds": (lambda high: numpyro.Uniform(1, high), [2, 0]),
    "wrapped": (lambda s: numpyro.Normal(0, s).expand([2, 3]).to_event(1), [1, -1]),
    "transformed": (
        lambda s: numpyro.TransformedDistribution(numpyro.Laplace(0, s), AFFINE(0, -s)),
        [1, -1],
    ),
    "mixture": (
        lambda s: numpyro.MixtureSameFamily(
            numpyro.Categorical(probs=TENTHS), numpyro.Normal(0, jnp.ones(10).at[3].set(s))
        ),
        [1, -1],
    ),
    "factor": (lambda s: numpyro.MultivariateNormal(0, scale_tril=s * jnp.eye(2)), [1, -1]),
}


@pytest.mark.parametrize("name", NUMPYRO)
def test_numpyro_parameters(name, key):
    make, values = NUMPYRO[name]

    def run(value):
        drawn = tree.sample(key, make(value))
        point = jax.tree.map(jnp.ones_like, drawn)
        return is_invalid(drawn), jnp.isnan(tree.log_prob(make(value), point))

    for found in jax.jit(jax.vmap(run))(np.array(values, np.float32)):
        assert found.tolist() == [False] * (len(values) - 1) + [True]
