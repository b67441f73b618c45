"""Whether the data tell a state more finely than its floating type can hold it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp.core.trees import PyTree, first_row, is_float
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.kalman import Kalman
from jaxsamp.filtering.monitor import Report
from jaxsamp.filtering.observations import Row, observation_log_prob

# A standard deviation has to span this many floats.
_FLOATS = 8
# A whole number with this many floats to its neighbour is a count or a label, and is exact.
_COUNT = 64


def is_unresolved(model: Filtering, rows: Row, reports: Report, usable: jax.Array) -> jax.Array:
    """Whether moving by a few floats matters to the observation's density.

    For the observation, that is at a typical row. For the parts of the state whose particles lie
    within a few floats of each other it is over all the rows, since what they lose adds up.
    """

    def curvatures(row: Row, state: PyTree, variance: PyTree) -> jax.Array:
        state_steps = jax.tree.map(_step_if_narrow, state, variance)
        row_steps = jax.tree.map(_step, row.values)

        def fit(of_state: jax.Array, of_row: jax.Array) -> jax.Array:
            moved = row._replace(values=_nudge(row.values, row_steps, of_row))
            seen = model.model.observation(
                model.params, _nudge(state, state_steps, of_state), row.inputs
            )
            return observation_log_prob(seen, moved)[0]

        nudges = np.outer(np.eye(2), [-1, 1, -0.5, 0.5]).reshape(2, -1)
        fits = jax.vmap(fit)(*nudges).reshape(2, 2, 2).sum(-1)
        # A jump in the density, as at a censored value, is the same for both sizes of nudge.
        rounding = 16 * jnp.finfo(fits.dtype).eps * jnp.abs(fits[:, 0])
        found = jnp.abs(fits[:, 0] - fits[:, 1]) * 4 / 3 - rounding
        # A count that is nudged has no density at all.
        return jnp.where(jnp.isfinite(found), jnp.clip(found, 0, 4), 0)

    found = lax.stop_gradient(jax.vmap(curvatures)(rows, reports.specimen, reports.variance))
    of_state, of_rows = jnp.where(usable[:, None], found, 0).sum(0)
    is_coarse = (of_state > 2) | (rounding_variance(model, reports, usable) > 1)
    return is_coarse | (of_rows > (usable & ~jax.vmap(lambda row: row.is_empty)(rows)).sum())


def rounding_variance(model: Filtering, reports: Report, usable: jax.Array) -> Any:
    """What rounding its means adds to the variance of a Kalman filter's log-likelihood.

    Noise dithers a particle's rounding, but a mean loses whole every change of under half a float.
    """
    if not isinstance(model, Kalman):
        return 0.0

    def of_part(mean: jax.Array, variance: jax.Array) -> jax.Array:
        mean, variance = (jnp.moveaxis(x, 0, -1) for x in (mean, variance))
        # The drift that matters is a row's usual correction, or one that adds up to an sd.
        changes = jnp.diff(mean, prepend=mean[..., :1])
        usual = changes.var(-1, where=usable, keepdims=True) + variance / usable.sum()
        return (jnp.spacing(mean) ** 2 / 12 / usual).sum(where=usable & (variance > 0))

    linear = model.model.linear(first_row(reports.mean))
    moments = lax.stop_gradient((reports.mean, reports.variance))
    total = sum(map(of_part, *(linear.pick(jax.tree.leaves(x)) for x in moments)))
    return jnp.where(total > 1e-4, total, 0)  # any sum of floats is as far out as the rest


def _step(x: jax.Array) -> Any:
    """A few floats, in directions that do not cancel in a sum or a difference."""
    if not is_float(x):
        return 0
    step = _FLOATS * jnp.abs(jnp.spacing(x))
    sizes = jnp.array([1, -1, 0.5], x.dtype)[jnp.arange(x.size) % 3].reshape(x.shape)
    return jnp.where((x == jnp.round(x)) & (step * _COUNT < _FLOATS), 0, step * sizes)


def _step_if_narrow(x: jax.Array, variance: jax.Array) -> Any:
    return is_float(x) and jnp.where(variance < (_FLOATS * jnp.spacing(x)) ** 2, _step(x), 0)


def _nudge(values: PyTree, steps: PyTree, sign: jax.Array) -> PyTree:
    def one(x: jax.Array, step: Any) -> jax.Array:
        return x + sign.astype(x.dtype) * step if is_float(x) else x

    return jax.tree.map(one, values, steps)
