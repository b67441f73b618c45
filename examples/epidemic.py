"""An epidemic whose transition is only a simulator: filtered, and fitted with no gradient."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxsamp as js
from jaxsamp.distributions import Binomial, Custom, NegativeBinomial

POPULATION = 100_000


def week(p: dict, state: dict, u: None) -> Custom:
    def day(x: dict, key: jax.Array) -> tuple[dict, None]:
        first, second = jax.random.split(key)
        infected = Binomial(
            x["susceptible"], -jnp.expm1(-p["contacts"] * x["ill"] / POPULATION)
        ).sample(first)
        recovered = Binomial(x["ill"], 0.15).sample(second)
        return {
            "susceptible": x["susceptible"] - infected,
            "ill": x["ill"] + infected - recovered,
            "new": x["new"] + infected,
        }, None

    return Custom(lambda key: jax.lax.scan(day, state | {"new": 0}, jax.random.split(key, 7))[0])


model = js.StateSpaceModel(
    initial=lambda p: {"susceptible": POPULATION - 20, "ill": 20, "new": 0},
    transition=week,
    observation=lambda p, x, u: NegativeBinomial(p["reported"] * x["new"], 20),
)
truth = {"contacts": 0.25, "reported": 0.3}
keys = jax.random.split(jax.random.key(0), 3)
outbreak = js.simulate(keys[0], model, truth, 25)

fit = js.iterated_filtering(
    keys[1],
    model,
    {"contacts": 0.4, "reported": 0.7},
    outbreak.observations,
    num_particles=1000,
    constraints={"contacts": js.positive, "reported": js.interval(0, 1)},
)
print(js.check(fit))
run = js.check(
    js.particle_filter(keys[2], model, fit.params, outbreak.observations, num_particles=5000)
)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
js.plot.states(run, component=lambda x: x["ill"], ax=left, label="filtered")
left.plot(range(1, 26), outbreak.states["ill"], "k.", label="true")
left.set(xlabel="week", ylabel="people ill")
left.legend()
js.plot.ess(run, ax=middle).set(xlabel="week")
js.plot.trace(fit, ax=right).set(title="Iterated filtering")
for value in truth.values():
    right.axhline(value, color="grey", linestyle=":")
figure.savefig("epidemic.png")
