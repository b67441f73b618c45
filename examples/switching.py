"""Calm and turbulent times in three US series (from statsmodels), by a Rao-Blackwellised filter."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import macrodata

import jaxsamp as js
from jaxsamp.distributions import Categorical, Normal

table = macrodata.load().data
years = table["year"] + (table["quarter"] - 1) / 4
levels = 100 * np.log(table[["realgdp", "realcons", "realinv"]].to_numpy())

SWITCHES = jnp.array([[0.95, 0.05], [0.05, 0.95]])
SHOCKS = jnp.array([[0.4, 0.4, 2.5], [1.1, 0.8, 5.5]])


# Each series has a level and a slope. The regime sets the size of the shocks to the levels.
def transition(p: None, x: dict, u: None) -> dict:
    return {
        "regime": Categorical(SWITCHES[x["regime"]]),
        "level": Normal(x["level"] + x["slope"], SHOCKS[x["regime"]]),
        "slope": Normal(0.8 + 0.8 * (x["slope"] - 0.8), 0.2),
    }


model = js.StateSpaceModel(
    initial=lambda p: {
        "regime": Categorical(jnp.array([0.5, 0.5])),
        "level": Normal(levels[0], 5.0),
        "slope": Normal(jnp.full(3, 0.8), 0.3),
    },
    transition=transition,
    observation=lambda p, x, u: Normal(x["level"], jnp.array([0.2, 0.2, 1.0])),
)

key = jax.random.key(0)
marginal = js.marginalize(model, ["level", "slope"])
run = js.check(js.particle_filter(key, marginal, None, levels, num_particles=200))
plain = js.particle_filter(key, model, None, levels, num_particles=20_000)
print(f"marginalised, 200 particles: {run.log_likelihood:.1f} ± {run.log_likelihood_error:.1f}")
print(
    f"as written, 20,000 particles: {plain.log_likelihood:.1f}, {js.Status(int(plain.status)).name}"
)

figure, (upper, lower) = plt.subplots(2, figsize=(10, 5.5), sharex=True, layout="constrained")
js.plot.states(run, times=years, component=lambda x: x["slope"][0], ax=upper)
upper.set(title="Trend growth of GDP, with a band of two sds", ylabel="% a quarter", xlabel="")
lower.fill_between(years, run.mean["regime"], color="dimgrey")
lower.set(title="Chance that the next quarter is turbulent", xlabel="year", ylim=(0, 1))
figure.savefig("switching.png")
