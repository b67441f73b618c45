"""Models that several test modules use."""

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import nile as nile_data

import jaxsamp as js
from jaxsamp.distributions import Binomial, Categorical, Custom, NegativeBinomial, Normal
from tests.exact import kalman

U, Y = np.array([1.0, -2.0, 3.0]), np.array([1.5, -0.5, 2.0])
GAPPED = np.array([1.5, np.nan, 2.0])

linear = js.StateSpaceModel(
    initial=lambda a: Normal(0.0, 1.0),
    transition=lambda a, x, u: Normal(a * x + (0 if u is None else u), 1.0),
    observation=lambda a, x, u: Normal(x, 0.5),
)


def wrapped(model, *names):
    """The model with these of its functions' distributions hidden in a `Custom`.

    A hidden observation keeps a linear model from the Kalman filter, and a hidden transition keeps
    it from any looking ahead.
    """

    def hide(fn):
        return lambda *args: Custom((found := fn(*args)).sample, found.log_prob, has_rsample=True)

    return js.StateSpaceModel(
        **{k: hide(fn) if k in names else fn for k, fn in vars(model).items()}
    )


def linear_exact(a, ys, inputs=None):
    return kalman(ys, a, 1.0, 1.0, 0.25, 0.0, 1.0, inputs)


@jax.jit
def linear_guide(a, x, u, y):
    return Normal(0.3 * (a * x + (0 if u is None else u)) + 0.7 * y, 0.6)


def hidden_moves(p):
    return [[p, 1 - p], [0.3, 0.7]]


hidden = js.StateSpaceModel(
    initial=lambda p: Categorical(probs=jnp.array([p, 1 - p])),
    transition=lambda p, x, u: Categorical(probs=jnp.array(hidden_moves(p))[x]),
    observation=lambda p, x, u: Normal(2.0 * x, 1.0),
)

volatility = js.StateSpaceModel(
    initial=lambda p: Normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)),
    transition=lambda p, x, u: Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"]),
    observation=lambda p, x, u: Normal(0.0, jnp.exp(x / 2)),
)
VOLATILITY_CONSTRAINTS = {"phi": js.interval(-1, 1), "sigma": js.positive}


def column(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=-1)


def pound_dollar(reference):
    returns = column(reference("pound_dollar.csv"))
    return returns - returns.mean()


level = js.StateSpaceModel(
    initial=lambda p: Normal(1000.0, 1e5**0.5),
    transition=lambda p, x, u: Normal(x, jnp.sqrt(p["level"])),
    observation=lambda p, x, u: Normal(x, jnp.sqrt(p["noise"])),
)
NILE_PARAMS = {"level": 1469.1, "noise": 15099.0}


def nile(gaps=False):
    flow = nile_data.load().data["volume"].to_numpy().copy()
    if gaps:
        flow[20:40] = flow[60:80] = np.nan
    return flow


def nile_exact(flow, p=NILE_PARAMS):
    return kalman(flow, 1.0, float(p["level"]), 1.0, float(p["noise"]), 1000.0, 1e5)


def _week(p, x, u):
    def day(x, key):
        s, i, h = x
        first, second = jax.random.split(key)
        infected = Binomial(s, -jnp.expm1(-p["beta"] * i / 38_000 / 7)).sample(first)
        recovered = Binomial(i, -jnp.expm1(-2 / 7)).sample(second)
        return (s - infected, i + infected - recovered, h + recovered), None

    return Custom(lambda key: jax.lax.scan(day, (x[0], x[1], 0), jax.random.split(key, 7))[0])


measles = js.StateSpaceModel(
    initial=lambda p: (jnp.round(p["eta"] * 38_000).astype(int), 1, 0),
    transition=_week,
    observation=lambda p, x, u: NegativeBinomial(p["rho"] * x[2], 10.0),
)
