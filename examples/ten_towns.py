"""An epidemic in ten towns that report at irregular times: a panel, fitted and profiled.

The towns share a rate of contact, and each has its own chance that a case is reported.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxsamp as js
from jaxsamp.distributions import Binomial, Custom, NegativeBinomial

SUB_STEPS, RECOVERY = 3, 0.15


def between_reports(p: dict, state: dict, u: dict) -> Custom:
    days = u["days"] / SUB_STEPS

    def sub_step(x: dict, key: jax.Array) -> tuple[dict, None]:
        first, second = jax.random.split(key)
        force = p["contacts"] * x["ill"] / p["people"]
        infected = Binomial(x["susceptible"], -jnp.expm1(-force * days)).sample(first)
        recovered = Binomial(x["ill"], -jnp.expm1(-RECOVERY * days)).sample(second)
        return {
            "susceptible": x["susceptible"] - infected,
            "ill": x["ill"] + infected - recovered,
            "new": x["new"] + infected,
        }, None

    # "new" accumulates the cases since the last report, so each row starts it at zero.
    return Custom(
        lambda key: jax.lax.scan(sub_step, state | {"new": 0}, jax.random.split(key, SUB_STEPS))[0]
    )


model = js.StateSpaceModel(
    initial=lambda p: {"susceptible": p["people"] - 50, "ill": 50, "new": 0},
    transition=between_reports,
    observation=lambda p, x, u: NegativeBinomial(p["reported"] * x["new"] + 0.1, 20),
)

rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 12)
people, reported = rng.integers(5_000, 50_000, 10), rng.uniform(0.2, 0.6, 10)
inputs = [{"days": rng.integers(3, 10, rng.integers(10, 15))} for _ in people]
cases = []
for key, size, chance, u in zip(keys[2:], people, reported, inputs, strict=True):
    town = {"contacts": 0.3, "people": size, "reported": chance}
    cases.append(js.simulate(key, model, town, len(u["days"]), inputs=u).observations)

panel = js.Panel(cases, inputs, specific=["people", "reported"])
start = {"contacts": 0.5, "people": people, "reported": np.full(10, 0.5)}
options = {
    "num_particles": 100,
    "constraints": {"contacts": js.positive, "people": js.fixed, "reported": js.interval(0, 1)},
}
fit = js.check(js.iterated_filtering(keys[0], model, start, panel, **options))
print(fit)

values = fit.params["contacts"] + np.linspace(-0.009, 0.009, 7)
profile = js.profile_likelihood(keys[1], model, fit.params, panel, "contacts", values, **options)
print("95% interval for contacts:", js.check(profile).interval())

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
for ys, u in zip(cases, inputs, strict=True):
    left.plot(np.cumsum(u["days"]), ys / u["days"], ".-")
left.set(xlabel="day", ylabel="reports a day")
middle.plot(reported, fit.params["reported"], "o")
middle.axline((0.4, 0.4), slope=1, color="grey", linestyle=":")
middle.set(xlabel="true chance of a report", ylabel="fitted")
js.plot.profile(profile, ax=right)
figure.savefig("ten_towns.png")
