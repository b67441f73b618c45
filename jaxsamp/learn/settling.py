"""Reading a trace: has it settled or collapsed, and how exact is its mean?"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp.core.trees import PyTree, is_float

_FEWEST = 10
_BATCHES = 5
# The draws' movement has collapsed if it falls this many times over the second half of the steps.
_SHRINKAGE = 30


def is_drifting(rows: jax.Array) -> Any:
    """Whether any column has gone further than a random walk with its steps would."""
    if len(rows) < _FEWEST:
        return True
    distance = jnp.abs(rows[-1] - rows[0])
    walk = jnp.diff(rows, axis=0).std(0) * len(rows) ** 0.5
    return (distance > 2.5 * walk + 1e-4 * jnp.abs(rows[-1]) + 1e-7).any()


def error_of_mean(rows: jax.Array) -> jax.Array:
    """The larger of two standard errors: an autoregression's, and that of batch means."""
    if len(rows) < _FEWEST:
        return jnp.full_like(rows[0], jnp.nan)
    gaps = rows - rows.mean(0)
    variance = jnp.square(gaps).mean(0)
    # The estimate of the autocorrelation falls short by about (1 + 3 rho) / n.
    rho = jnp.nan_to_num((gaps[1:] * gaps[:-1]).mean(0) / variance)
    rho = jnp.clip(rho + (1 + 3 * rho) / len(rows), 0, 1 - 1 / len(rows))
    batches = _batch_means(gaps).var(0, ddof=1) / _BATCHES
    return jnp.sqrt(jnp.maximum(variance * (1 + rho) / (1 - rho) / len(rows), batches))


def movement(before: PyTree, after: PyTree) -> list[jax.Array]:
    """How far each continuous leaf has moved, on average."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return [jnp.abs(a - b).mean() for a, b in pairs if is_float(a)]


def has_collapsed(movements: list[jax.Array], draws: PyTree) -> Any:
    """Whether a leaf that used to move has dwindled, or now moves by no more than rounding."""
    collapsed = False
    for steps, leaf in zip(movements, filter(is_float, jax.tree.leaves(draws)), strict=True):
        if len(steps) >= 4 * _FEWEST:
            levels = _batch_means(steps[len(steps) // 2 :])
            rounding = 30 * jnp.finfo(leaf.dtype).eps * jnp.abs(leaf).mean()
            frozen = (levels[-1] <= rounding) & (steps[1:].max() > _SHRINKAGE * rounding)
            # Whole numbers held as floats are labels, which may rightly stop changing.
            whole = (leaf == jnp.round(leaf)).all() & (leaf != leaf.ravel()[0]).any()
            collapsed |= (frozen | (levels.max() > _SHRINKAGE * levels.min())) & ~whole
    return collapsed


def _batch_means(rows: jax.Array) -> jax.Array:
    return rows[len(rows) % _BATCHES :].reshape(_BATCHES, -1, *rows.shape[1:]).mean(1)
