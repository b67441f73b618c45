"""Does a fall in the S&P 500 raise its volatility? Two models of 2007 and 2008, weighed by SMC²."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from arch.data import sp500

import jaxsamp as js
from jaxsamp.distributions import Beta, Gamma, Normal, Uniform

returns = 100 * np.log(sp500.load()["Adj Close"]).diff()
today, yesterday = returns.loc["2007":"2008"], returns.shift().loc["2007":"2008"]


def transition(p: dict[str, jax.Array], x: jax.Array, last_return: jax.Array) -> Normal:
    """The log variance. Its shock has a correlation of `rho` with that of the last return."""
    leverage = p["rho"] * p["sigma"] * last_return * jnp.exp(-x / 2)
    mean = p["mu"] + p["phi"] * (x - p["mu"]) + leverage
    return Normal(mean, p["sigma"] * jnp.sqrt(1 - p["rho"] ** 2))


model = js.StateSpaceModel(
    initial=lambda p: Normal(p["mu"], 1.0),
    transition=transition,
    observation=lambda p, x, u: Normal(0.0, jnp.exp(x / 2)),
)
prior = {"mu": Normal(0, 2), "phi": Beta(20, 1.5), "sigma": Gamma(4, 16)}
plain, leveraged = (
    js.smc_squared(
        key,
        model,
        prior | {"rho": rho},
        today,
        inputs=yesterday,
        num_parameters=500,
        num_particles=256,
        progress=True,
    )
    for key, rho in zip(jax.random.split(jax.random.key(0)), (0.0, Uniform(-1, 1)), strict=True)
)
print(js.check(plain), js.check(leveraged), sep="\n")
gap = leveraged.log_evidence - plain.log_evidence
error = np.hypot(leveraged.log_evidence_error, plain.log_evidence_error)
print(f"The log Bayes factor for leverage is {gap:.1f} ± {error:.1f}.")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
left.plot(today.index, np.cumsum(leveraged.log_evidence_steps - plain.log_evidence_steps))
left.set(ylabel="log Bayes factor for leverage")
left.tick_params(axis="x", rotation=30)
right.hist(np.asarray(leveraged.posterior.samples["rho"]), bins=25, density=True)
right.set(xlabel="rho", ylabel="posterior density")
figure.savefig("compare_volatility.png")
