"""A logistic model with a random effect for each clinic, fitted to simulated data by EM."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxsamp as js
from jaxsamp.distributions import Binomial, Normal

rng = np.random.default_rng(0)
doses, clinics = np.linspace(-1, 1, 5), rng.normal(0, 1.2, 30)
cured = rng.binomial(4, jax.nn.sigmoid(2 * doses + clinics[:, None]))


def log_joint(p: dict, effects: jax.Array) -> jax.Array:
    chances = jax.nn.sigmoid(p["slope"] * doses + effects[:, None])
    return (
        Normal(0, p["spread"]).log_prob(effects).sum() + Binomial(4, chances).log_prob(cured).sum()
    )


fit = js.monte_carlo_em(
    jax.random.key(0),
    log_joint,
    {"slope": 0, "spread": 3},
    jnp.zeros(30),
    constraints={"spread": js.positive},
    num_samples=40,
    num_steps=100,
)
print(js.check(fit))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
js.plot.trace(fit, ax=left).set(title="Monte Carlo EM")
right.errorbar(clinics, fit.latent.mean(0), 2 * fit.latent.std(0), fmt="o", linewidth=0.6)
right.axline((0, 0), slope=1, color="grey", linestyle=":")
right.set(xlabel="true effect of a clinic", ylabel="posterior mean, with two sds")
figure.savefig("mixed_model.png")
