"""The flow of the Nile (from statsmodels) with forty years hidden: its posterior, and its level."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from statsmodels.datasets import nile

import jaxsamp as js
from jaxsamp.distributions import Exponential, Normal

flow = nile.load().data.set_index("year")["volume"]
seen = flow.mask(flow.index.isin([*range(1891, 1911), *range(1931, 1951)]))

model = js.StateSpaceModel(
    initial=lambda p: Normal(1000.0, 300.0),
    transition=lambda p, x, u: Normal(x, p["drift"]),
    observation=lambda p, x, u: Normal(x, p["noise"]),
)


def log_prior(p: dict) -> jax.Array:
    return Exponential(1 / 200).log_prob(jnp.array([p["drift"], p["noise"]])).sum()


chain_key, smooth_key = jax.random.split(jax.random.key(0))
kernel = js.pmmh(model, seen, log_prior, num_particles=200, constraints=js.positive)
chains = js.run_chains(
    chain_key, kernel, {"drift": 50, "noise": 100}, num_samples=4000, progress=True
)
summary = js.check(chains).summary()
print(summary)
paths = js.check(
    js.smooth(smooth_key, model, summary.mean, seen, num_particles=2000, num_paths=1000)
)

figure, axes = plt.subplot_mosaic("aab;aac", figsize=(12, 4.5), layout="constrained")
js.plot.states(paths, times=flow.index, ax=axes["a"], label="smoothed level")
axes["a"].plot(seen, "k.", label="seen")
axes["a"].plot(flow[seen.isna()], "x", color="grey", markersize=4, label="hidden")
axes["a"].set(xlabel="year", ylabel="flow at Aswan, $10^8$ m$^3$")
axes["a"].legend()
for panel, name in zip("bc", ("drift", "noise"), strict=True):
    js.plot.weighted_sample(chains.samples[name].ravel(), ax=axes[panel]).set(
        xlabel=f"sd of the {name}"
    )
figure.savefig("nile.png")
