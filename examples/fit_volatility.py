"""Stochastic volatility of four years of the S&P 500, fitted by the filter's gradient."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from arch.data import sp500

import jaxsamp as js
from jaxsamp.distributions import Normal

returns = 100 * np.log(sp500.load()["Adj Close"]).diff().loc["2007":"2010"]

model = js.StateSpaceModel(
    initial=lambda p: Normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)),
    transition=lambda p, x, u: Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"]),
    observation=lambda p, x, u: Normal(0.0, jnp.exp(x / 2)),
)
fit = js.maximize_likelihood(
    jax.random.key(0),
    model,
    {"mu": -1, "phi": 0.5, "sigma": 1},
    returns,
    num_particles=64,
    constraints={"phi": js.interval(-1, 1), "sigma": js.positive},
)
print(js.check(fit))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
js.plot.trace(fit, ax=left)
js.plot.trace(fit, objective=True, ax=right).set(ylabel="log-likelihood")
figure.savefig("fit_volatility.png")
