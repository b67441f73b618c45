"""Engel's 235 household food budgets (from statsmodels): a regression, by Metropolis."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import engel

import jaxsamp as js
from jaxsamp.distributions import Normal

households = engel.load().data
income, food = np.log(households["income"].to_numpy()), np.log(households["foodexp"].to_numpy())


def log_density(p: dict) -> jax.Array:
    """With flat priors. The intercept and the slope have a correlation of -0.998."""
    return Normal(p["intercept"] + p["slope"] * income, p["sigma"]).log_prob(food).sum()


kernel = js.metropolis(log_density, constraints={"sigma": js.positive})
start = {"intercept": 0, "slope": 0, "sigma": 1}
chains = js.check(js.run_chains(jax.random.key(0), kernel, start, num_samples=2000, thin=5))
print(chains.summary())

figure, axes = plt.subplots(3, 2, figsize=(11, 6), width_ratios=[2, 1], layout="constrained")
for (left, right), (name, draws) in zip(axes, chains.samples.items(), strict=True):
    left.plot(draws.T, linewidth=0.3, alpha=0.7)
    left.set(ylabel=name)
    js.plot.weighted_sample(draws.ravel(), ax=right).set(xlabel=name)
axes[-1, 0].set(xlabel="draw")
figure.savefig("chains.png")
