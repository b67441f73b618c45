"""Rejection, importance and inverse transform sampling of a density with two bumps."""

from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from scipy.stats.sampling import NumericalInversePolynomial

import jaxsamp as js
from benchmarks.harness import Case, jitted, keys
from jaxsamp.distributions import Normal

SCALE, BOUND = 1.5, 3.2


def density(x: Any, xp: ModuleType = np) -> Any:
    return 0.6 * xp.exp(-2 * (x + 1) ** 2) + 0.4 * xp.exp(-3.125 * (x - 1.5) ** 2)


def cdf(x: Any, ndtr: Any = special.ndtr) -> Any:
    return (0.3 * ndtr((x + 1) / 0.5) + 0.16 * ndtr((x - 1.5) / 0.4)) / 0.46


@jax.jit
def log_density(x: jax.Array) -> jax.Array:
    return jnp.log(density(x, jnp))


def numpy_ratios(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    z = rng.standard_normal(size, np.float32)
    x = SCALE * z
    return x, density(x) * np.exp(z**2 / 2) * np.float32(SCALE * np.sqrt(2 * np.pi))


def numpy_rejection(size: int) -> np.ndarray:
    rng, kept = np.random.default_rng(0), []
    while sum(map(len, kept)) < size:
        x, ratios = numpy_ratios(rng, min(3 * size, 2**16))
        kept.append(x[BOUND * rng.random(len(x), np.float32) < ratios])
    return np.concatenate(kept)[:size]


def numpy_importance(size: int) -> float:
    x, ratios = numpy_ratios(np.random.default_rng(0), size)
    return (ratios * x).sum() / ratios.sum()


def cases(large: bool) -> Iterator[Case]:
    key, proposal, log_bound = keys(1)[0], Normal(0.0, SCALE), np.log(BOUND)
    for size in [1000, 1_000_000, 10_000_000] + [100_000_000] * large:

        def rejection(key: jax.Array, size: int = size) -> jax.Array:
            return js.rejection_sample(
                key, log_density, proposal, size, log_bound=log_bound
            ).samples

        def importance(key: jax.Array, size: int = size) -> jax.Array:
            return js.importance_sample(key, log_density, proposal, size).mean

        for name, ours, theirs in (
            ("rejection", rejection, numpy_rejection),
            ("importance", importance, numpy_importance),
        ):
            contenders = {
                "jaxsamp plain": lambda ours=ours: lambda: ours(key),
                "jaxsamp jit": lambda ours=ours: jitted(ours, key),
                "NumPy": lambda theirs=theirs, size=size: lambda: theirs(size),
            }
            yield Case(
                name,
                f"{size:,}",
                size,
                "draws",
                contenders,
                tolerance=12 / size**0.5,
                quick=size == 1000,
            )
        yield inversion_case(size)


def inversion_case(size: int) -> Case:
    """Set-up is included. The same levels go to each, so that their errors can be compared."""
    levels = np.random.default_rng(0).random(size, np.float32)
    on_device = jnp.asarray(levels)

    def from_cdf(u: jax.Array) -> jax.Array:
        return js.quantile_from_cdf(lambda x: cdf(x, jax.scipy.special.ndtr))(u)

    def polynomial() -> np.ndarray:
        return NumericalInversePolynomial(
            SimpleNamespace(pdf=density), center=-1, domain=(-8, 8)
        ).ppf(levels)

    def error(x: Any, seconds: float) -> str:
        return f"(largest error in u {np.abs(cdf(np.asarray(x, float)) - levels).max():.0e})"

    contenders = {
        "jaxsamp from the density": lambda: (
            lambda: js.quantile_from_log_density(log_density, -8, 8)(on_device)
        ),
        "jaxsamp from the cdf, jit": lambda: jitted(from_cdf, on_device),
        "SciPy's polynomial inversion": lambda: polynomial,
    }
    return Case(
        "numerical inversion", f"{size:,}", size, "draws", contenders, tolerance=1e-3, extra=error
    )
