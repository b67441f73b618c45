"""Count and gamma draws with a parameter for each element, and a filter that lives on them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsamp as js
from benchmarks import models, peers
from benchmarks.filters import log_likelihood
from benchmarks.harness import Case, Jitted, Run, jitted, keys
from jaxsamp.distributions import Binomial, Gamma, Multinomial, Poisson


def draw_case(name: str, cls: Any, theirs: Any, size: int, *params: np.ndarray) -> Case:
    def ours(key: jax.Array, *params: jax.Array) -> jax.Array:
        return cls(*params).sample(key)

    key, arrays = keys(1)[0], [jnp.asarray(p) for p in params]
    contenders = {
        "jaxsamp plain": lambda: lambda: ours(key, *arrays),
        "jaxsamp jit": lambda: jitted(ours, key, *arrays),
        "jaxsamp jit(vmap)": lambda: jitted(jax.vmap(ours), keys(size), *arrays),
        "jax.random": lambda: jitted(theirs, key, *arrays),
    }
    return Case(
        name,
        f"{size:,}",
        size,
        "draws",
        contenders,
        tolerance=80 / size**0.5,
        quick=size == 1000 and cls is Gamma,
    )


def multinomial_case(size: int, categories: int = 5) -> Case:
    """Beside as many independent binomials, with the same margins."""
    rng = np.random.default_rng(0)
    totals = jnp.asarray(np.exp(rng.uniform(0, 9, size)), int)
    probs = jnp.asarray(rng.dirichlet(np.ones(categories), size))

    def ours(key: jax.Array, totals: jax.Array, probs: jax.Array) -> jax.Array:
        return Multinomial(totals, probs).sample(key)

    key = keys(1)[0]
    contenders = {
        "jaxsamp jit": lambda: jitted(ours, key, totals, probs),
        "our Binomial for each category": lambda: jitted(
            exact_binomial, key, totals[:, None], probs
        ),
        "jax.random": lambda: jitted(jax.random.multinomial, key, 1.0 * totals, probs),
    }
    return Case(
        "multinomial",
        f"{size:,}",
        size * categories,
        "counts",
        contenders,
        tolerance=40 / size**0.5,
    )


def exact_binomial(key: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    return Binomial(n, p).sample(key)


MEASLES, WEEKS = models.measles(exact_binomial), 42


def pomp_measles(runs: int, size: int) -> Jitted:
    from pypomp.random import fast_binomial

    problem = models.measles(fast_binomial, np.float32)
    return jitted(peers.pomp_filter(problem, MEASLES.data(WEEKS), size), keys(runs))


def measles_case(runs: int, size: int) -> Case:
    on_jax, many = models.measles(jax.random.binomial, np.float32), keys(runs)

    def batch(problem: models.Problem) -> Run:
        one = log_likelihood(problem, MEASLES.data(WEEKS), size)
        return lambda: js.map_runs(lambda key: one(key, problem.params), many)

    contenders = {
        "jaxsamp map_runs": lambda: batch(MEASLES),
        "our filter on jax.random.binomial": lambda: batch(on_jax),
        "pypomp, approximate draws": lambda: pomp_measles(runs, size),
    }
    return Case(
        "filter, measles",
        f"{runs} x {size:,}",
        runs * size * WEEKS,
        "particle-steps",
        contenders,
        tolerance=2,
    )


def cases(large: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for size in [1000, 30_000, 1_000_000] + [30_000_000] * large:
        means, chances = np.exp(rng.uniform(-2, 7, size)), rng.uniform(0.01, 0.99, size)
        yield draw_case(
            "binomial",
            Binomial,
            jax.random.binomial,
            size,
            np.ceil(means / chances).astype(np.int32),
            chances,
        )
        yield draw_case("Poisson", Poisson, jax.random.poisson, size, means)
        yield draw_case("gamma", Gamma, jax.random.gamma, size, means)
        yield multinomial_case(size // 5)
    yield measles_case(1, 2000)
    yield measles_case(16, 2000)
    if large:
        yield measles_case(512, 2048)
