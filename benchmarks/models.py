"""State-space models, each written for jaxsamp and as the array functions that the peers take."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxsamp as js
from jaxsamp import distributions as d


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model twice over. The array functions take the whole cloud, with particles first."""

    model: js.StateSpaceModel
    params: dict[str, float]
    first: Callable[[Any, jax.Array, int], Any]
    move: Callable[[Any, jax.Array, Any, jax.Array], Any]
    log_fit: Callable[[Any, Any, jax.Array], jax.Array]
    proposal: Any = None

    def data(self, length: int) -> jax.Array:
        """A simulated series."""
        return js.simulate(jax.random.key(7), self.model, self.params, length).observations


def _stationary_sd(p: Any) -> jax.Array:
    return p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)


def _drift(p: Any, x: jax.Array) -> jax.Array:
    return p["mu"] + p["phi"] * (x - p["mu"])


def _volatility_model(normal: Any = d.Normal, move: Any = None) -> js.StateSpaceModel:
    return js.StateSpaceModel(
        lambda p: normal(p["mu"], _stationary_sd(p)),
        lambda p, x, u: (move or normal)(_drift(p, x), p["sigma"]),
        lambda p, x, u: normal(0.0, jnp.exp(x / 2)),
    )


VOLATILITY = Problem(
    _volatility_model(),
    {"mu": -1.0, "phi": 0.97, "sigma": 0.18},
    lambda p, key, n: p["mu"] + _stationary_sd(p) * jax.random.normal(key, (n,)),
    lambda p, key, x, y: _drift(p, x) + p["sigma"] * jax.random.normal(key, x.shape),
    lambda p, x, y: -(x + y**2 * jnp.exp(-x) + float(np.log(2 * np.pi))) / 2,
)


def _grow(p: Any, x: jax.Array) -> jax.Array:
    return x + 0.15 - p["crowding"] * jnp.exp(0.1 * x)


GROWTH = Problem(
    js.StateSpaceModel(
        lambda p: d.Normal(0.0, 1.0),
        lambda p, x, u: d.Normal(_grow(p, x), 0.47),
        lambda p, x, u: d.Normal(x, 0.39),
    ),
    {"crowding": 0.12},
    lambda p, key, n: jax.random.normal(key, (n,)),
    lambda p, key, x, y: _grow(p, x) + 0.47 * jax.random.normal(key, x.shape),
    lambda p, x, y: stats.norm.logpdf(y, x, 0.39),
)


def linear(size: int, full: bool = False, error: float = 3.0) -> Problem:
    """A vector autoregression, of which two components are seen, or all if `full`."""
    gaps = np.abs(np.subtract.outer(range(size), range(size)))
    matrix, covariance = np.float32(0.4 ** (1 + gaps)), np.float32(0.5**gaps)
    factor, seen = np.linalg.cholesky(covariance), size if full else 2
    whitener = np.linalg.inv(error * factor)

    def transition(p: Any, x: jax.Array, u: None) -> Any:
        mean = p["gain"] * (matrix @ x)
        return d.MultivariateNormal(mean, covariance) if full else d.Normal(mean, 1.0)

    def observation(p: Any, x: jax.Array, u: None) -> Any:
        return d.MultivariateNormal(x, error**2 * covariance) if full else d.Normal(x[:2], error)

    def move(p: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, x.shape)
        return p["gain"] * (x @ matrix.T) + (noise @ factor.T if full else noise)

    def log_fit(p: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        if full:
            return stats.norm.logpdf((y - x) @ whitener.T).sum(-1) + np.log(np.diag(whitener)).sum()
        return stats.norm.logpdf(y, x[..., :seen], error).sum(-1)

    model = js.StateSpaceModel(lambda p: d.Normal(jnp.zeros(size), 1.0), transition, observation)
    return Problem(
        model, {"gain": 1.0}, lambda p, key, n: jax.random.normal(key, (n, size)), move, log_fit
    )


def _trend_move(p: Any, key: jax.Array, x: Any, y: jax.Array) -> Any:
    first, second = jax.random.normal(key, (2, len(x["level"])))
    return {
        "level": x["level"] + x["slope"] + 0.3 * first,
        "slope": p["keep"] * x["slope"] + 0.1 * second,
    }


TREND = Problem(
    js.StateSpaceModel(
        lambda p: {"level": d.Normal(), "slope": 0.0},
        lambda p, x, u: {
            "level": d.Normal(x["level"] + x["slope"], 0.3),
            "slope": d.Normal(p["keep"] * x["slope"], 0.1),
        },
        lambda p, x, u: d.Normal(x["level"], 1.0),
    ),
    {"keep": 0.8},
    lambda p, key, n: {"level": jax.random.normal(key, (n,)), "slope": jnp.zeros(n)},
    _trend_move,
    lambda p, x, y: stats.norm.logpdf(y, x["level"]),
)


def _switches(p: Any) -> jax.Array:
    return p["stickiness"] * jnp.eye(5)


# pypomp tries the transition on floats, which cannot index.
REGIMES = Problem(
    js.StateSpaceModel(
        lambda p: d.Categorical(logits=jnp.zeros(5)),
        lambda p, x, u: d.Categorical(logits=_switches(p)[x]),
        lambda p, x, u: d.Normal(x, 1.0),
    ),
    {"stickiness": 3.0},
    lambda p, key, n: jax.random.randint(key, (n,), 0, 5),
    lambda p, key, x, y: jax.random.categorical(key, _switches(p)[x.astype(int)]),
    lambda p, x, y: stats.norm.logpdf(y, x),
)


_LOADINGS = np.float32(np.cos(np.arange(12)).reshape(6, 2))
COUNTS = Problem(
    js.StateSpaceModel(
        lambda p: d.Normal(jnp.zeros(2), 0.3),
        lambda p, x, u: d.Normal(p["keep"] * x, 0.15),
        lambda p, x, u: d.Poisson(jnp.exp(1 + _LOADINGS @ x)),
    ),
    {"keep": 0.9},
    lambda p, key, n: 0.3 * jax.random.normal(key, (n, 2)),
    lambda p, key, x, y: p["keep"] * x + 0.15 * jax.random.normal(key, x.shape),
    lambda p, x, y: stats.poisson.logpmf(y, jnp.exp(1 + x @ _LOADINGS.T)).sum(-1),
)


def _simulator(mean: jax.Array, sd: jax.Array) -> d.Custom:
    return d.Custom(lambda key: mean + sd * jax.random.normal(key), has_rsample=True)


SIMULATOR = dataclasses.replace(VOLATILITY, model=_volatility_model(move=_simulator))


def on_numpyro() -> Problem:
    """Stochastic volatility in NumPyro's distributions."""
    from numpyro.distributions import Normal

    return dataclasses.replace(VOLATILITY, model=_volatility_model(Normal))


# The locally optimal proposal for GROWTH, whose weight depends on the parent alone.
_SHARE = 0.47**2 / (0.47**2 + 0.39**2)
_SPREAD = 0.39 * _SHARE**0.5


def _guided_move(p: Any, key: jax.Array, x: Any, y: jax.Array) -> Any:
    prior = _grow(p, x[0])
    return prior + _SHARE * (y - prior) + _SPREAD * jax.random.normal(key, prior.shape), prior


def _guided_fit(p: Any, x: Any, y: jax.Array) -> jax.Array:
    state, prior = x
    proposed = stats.norm.logpdf(state, prior + _SHARE * (y - prior), _SPREAD)
    return stats.norm.logpdf(y, state, 0.39) + stats.norm.logpdf(state, prior, 0.47) - proposed


GUIDED = dataclasses.replace(
    GROWTH,
    first=lambda p, key, n: (jax.random.normal(key, (n,)), jnp.zeros(n)),
    move=_guided_move,
    log_fit=_guided_fit,
    proposal=jax.jit(lambda p, x, u, y: d.Normal((1 - _SHARE) * _grow(p, x) + _SHARE * y, _SPREAD)),
)


def measles(binomial: Callable[..., jax.Array], dtype: Any = int) -> Problem:
    """An epidemic in a town of 38,000, a week at a time, with draws by `binomial(key, n, p)`."""

    def week(p: Any, x: jax.Array, key: jax.Array) -> Any:
        def day(x: Any, key: jax.Array) -> tuple[Any, None]:
            first, second = jax.random.split(key)
            infected = binomial(first, x[0], -jnp.expm1(-p["beta"] * x[1] / 38_000 / 7)).astype(
                dtype
            )
            recovered = binomial(second, x[1], -jnp.expm1(-2 / 7) + 0 * x[1]).astype(dtype)
            return (x[0] - infected, x[1] + infected - recovered, x[2] + recovered), None

        return jax.lax.scan(day, (x[0], x[1], 0 * x[2]), jax.random.split(key, 7))[0]

    def log_fit(p: Any, x: Any, y: jax.Array) -> jax.Array:
        return stats.nbinom.logpmf(y, 10.0, 10 / (10 + 0.058 * x[2]))

    start = tuple(np.asarray([22_000, 5, 0], dtype))
    model = js.StateSpaceModel(
        lambda p: start,
        lambda p, x, u: d.Custom(functools.partial(week, p, x)),
        lambda p, x, u: d.NegativeBinomial(0.058 * x[2], 10.0),
    )
    return Problem(
        model,
        {"beta": 3.8},
        lambda p, key, n: tuple(jnp.full(n, count) for count in start),
        lambda p, key, x, y: week(p, x, key),
        log_fit,
    )
