"""Learning a proposal for importance sampling."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function
from jaxsamp.core.arrays import as_arrays, as_count
from jaxsamp.core.struct import static
from jaxsamp.core.trees import LogDensity, PyTree
from jaxsamp.direct.importance import importance_sample
from jaxsamp.distributions import tree
from jaxsamp.learn.ascent import Gradient, as_optimizer
from jaxsamp.learn.loop import run
from jaxsamp.learn.tuning import Tuned, Tuner, as_family, inclusive_kl
from jaxsamp.weights.logspace import normalize


def tune_importance_proposal(
    key: Key,
    log_density: LogDensity,
    family: Callable[[PyTree], PyTree],
    family_params: PyTree,
    *,
    num_samples: int = 1024,
    constraints: PyTree = None,
    num_steps: int = 1000,
    optimizer: Any = None,
    progress: bool = False,
) -> Tuned:
    """Fit a proposal to a target by inclusive KL, which makes it cover the target's mass.

    Only the family's density is differentiated, so mixtures and discrete families work. The
    trace's objective is the ESS, as a share of the samples.

    Args:
        log_density: the target's. It need not be normalised.
        family: `q -> distribution`.
        family_params: the first `q`.
        num_samples: the draws for each step.
        constraints: on `q`.
        num_steps: the number of gradient steps.
        optimizer: any of optax's that needs only gradients. By default Adam, slowing down.
        progress: show a bar.
    """
    method = _ImportanceTuner(
        as_arrays(family_params),
        constraints,
        num_steps,
        as_optimizer(optimizer),
        as_family(family, family_params),
        as_function(log_density, "log_density"),
        as_count(num_samples, "num_samples", 2),
    )
    tuned = run(key, method, progress)
    return tuned._replace(proposal=family(tuned.params))


class _ImportanceTuner(Tuner):
    log_density: LogDensity
    num_samples: int = static()

    learning_rate = 0.1

    def gradient(self, key: Key, number: jax.Array, at: Any, free: PyTree, carry: None) -> Gradient:
        def log_prob(free: PyTree, x: PyTree) -> jax.Array:
            return tree.log_prob(self.family(at(free)), x)

        drawn = importance_sample(key, self.log_density, self.family(at(free)), self.num_samples)
        weights = normalize(drawn.log_weights)
        direction = inclusive_kl(log_prob, free, drawn.samples, weights, 1 / self.num_samples)
        return Gradient(direction, weights.ess / self.num_samples, weights.status)
