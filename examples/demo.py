"""Stochastic volatility of the S&P 500: a grid of parameter values, filtered in one batch."""

import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from arch.data import sp500

import jaxsamp as js
from jaxsamp.distributions import Normal

NUM_PARTICLES = 32

returns = 100 * np.log(sp500.load()["Adj Close"]).diff().dropna()
returns -= returns.mean()

# The state is the log of the day's variance.
model = js.StateSpaceModel(
    initial=lambda p: Normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["phi"] ** 2)),
    transition=lambda p, x, u: Normal(p["mu"] + p["phi"] * (x - p["mu"]), p["sigma"]),
    observation=lambda p, x, u: Normal(0.0, jnp.exp(x / 2)),
)


def log_likelihood(key: jax.Array, params: dict) -> jax.Array:
    return js.log_likelihood(key, model, params, returns, num_particles=NUM_PARTICLES).value


phi, sigma = np.meshgrid(np.linspace(0.96, 0.998, 16), np.linspace(0.1, 0.3, 16))
grid = {"mu": np.full(phi.size, -0.2), "phi": phi.ravel(), "sigma": sigma.ravel()}
grid_key, best_key = jax.random.split(jax.random.key(0))

start = time.perf_counter()
surface = np.asarray(
    js.map_runs(log_likelihood, jax.random.split(grid_key, phi.size), grid, progress=True)
)
seconds = time.perf_counter() - start

best = {name: values[surface.argmax()] for name, values in grid.items()}
run = js.check(js.particle_filter(best_key, model, best, returns, num_particles=16_384))

print(f"{phi.size} filters of {NUM_PARTICLES} particles on {len(returns)} daily returns")
print("best:", ", ".join(f"{name} = {value:.3f}" for name, value in best.items()))
print(f"log-likelihood: {run.log_likelihood:.2f}, Monte Carlo error {run.log_likelihood_error:.2f}")
print(f"typical Monte Carlo error of the log variance: {np.median(run.mean_error):.4f}")
print(f"device: {jax.devices()[0].device_kind}")
print(f"the whole grid: {seconds:.1f} s, compilation included")

figure, axes = plt.subplot_mosaic("aac;bbc", figsize=(13, 5.5), layout="constrained")
axes["a"].plot(returns, color="dimgrey", linewidth=0.4)
axes["a"].set(title="S&P 500", ylabel="daily return, %")
js.plot.states(run, times=returns.index, ax=axes["b"], linewidth=0.6)
levels = [0.25, 0.5, 1, 2, 4]
axes["b"].set_yticks(2 * np.log(levels), levels)
axes["b"].set(title="Filtered volatility, with a band of two sds", ylabel="daily volatility, %")
drop = surface.reshape(phi.shape) - surface.max()
filled = axes["c"].contourf(phi, sigma, drop, np.arange(-40, 1, 4), extend="min")
axes["c"].plot(best["phi"], best["sigma"], "r*", markersize=12)
axes["c"].set(title="Log-likelihood, less its maximum", xlabel="phi", ylabel="sigma")
axes["c"].locator_params(axis="x", nbins=4)
figure.colorbar(filled)
figure.savefig("demo.png", dpi=100)
print("picture: demo.png")
