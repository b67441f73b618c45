"""One density with two bumps, by inverse transform, rejection and importance sampling."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxsamp as js
from jaxsamp.distributions import Normal


def log_density(z: jax.Array) -> jax.Array:
    return jnp.logaddexp(jnp.log(0.6) - (z + 1) ** 2 / 0.5, jnp.log(0.4) - (z - 1.5) ** 2 / 0.32)


keys, proposal = jax.random.split(jax.random.key(0), 4), Normal(0.0, 1.5)

inverted = js.inverse_transform(keys[0], js.quantile_from_log_density(log_density, -8, 8), 20_000)

log_bound = js.find_log_bound(keys[1], log_density, proposal)
rejected = js.check(
    js.rejection_sample(keys[2], log_density, proposal, 20_000, log_bound=log_bound)
)
print(rejected)

weighted = js.check(js.importance_sample(keys[3], log_density, proposal, 20_000))
print(weighted)
value, error = weighted.probability(lambda z: z > 0)
print(f"P(z > 0) = {value:.3f} +/- {error:.3f}, Pareto k = {weighted.pareto_k():.2f}")

panels = {"Inverse transform": inverted, "Rejection": rejected.samples, "Importance": weighted}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), sharey=True, layout="constrained")
for ax, (title, sample) in zip(axes, panels.items(), strict=True):
    js.plot.weighted_sample(sample, log_density, ax=ax).set(title=title, xlabel="z")
figure.savefig("direct_samplers.png")
