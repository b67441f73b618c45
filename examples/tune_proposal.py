"""A precise, nonlinear sensor starves the bootstrap filter. A tuned proposal does not."""

import jax
import matplotlib.pyplot as plt

import jaxsamp as js
from jaxsamp.distributions import Normal

model = js.StateSpaceModel(
    initial=lambda p: Normal(0.0, 1.0),
    transition=lambda p, x, u: Normal(x / 2 + 5 * x / (1 + x**2), 1.0),
    observation=lambda p, x, u: Normal(x + x**3 / 20, 0.1),
)
keys = jax.random.split(jax.random.key(0), 4)
old, new = (js.simulate(key, model, None, 100).observations for key in keys[:2])
tuned = js.check(js.tune_filter_proposal(keys[2], model, None, old))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
for name, proposal in {"bootstrap": None, "tuned": tuned.proposal}.items():
    runs = js.map_runs(
        lambda key, q=proposal: js.particle_filter(
            key, model, None, new, num_particles=256, proposal=q
        ),
        jax.random.split(keys[3], 100),
    )
    print(f"{name}: the log-likelihood has sd {runs.log_likelihood.std():.2f}")
    js.plot.ess(jax.tree.map(lambda x: x[0], runs), ax=right, label=name)
js.plot.trace(tuned, objective=True, ax=left).set(title="Tuning", ylabel="mean ESS / particles")
right.set(title="On a new series", xlabel="row")
right.legend()
figure.savefig("tune_proposal.png")
