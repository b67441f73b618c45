"""Reading a trace: has it settled or collapsed, and how exact is its mean?"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp.core.matrices import product
from jaxsamp.core.trees import PyTree, is_float

_FEWEST = 10
_BATCHES = 5
# A random walk passes this about one time in a hundred.
_RETURNS = 20
# The draws' movement has collapsed if it falls this many times over the second half of the steps.
_SHRINKAGE = 30


def is_drifting(rows: jax.Array, slack: Any = 0.0) -> Any:
    """Whether any column has gone further than a random walk with its steps would, by `slack`."""
    if len(rows) < _FEWEST:
        return True
    distance = jnp.abs(rows[-1] - rows[0])
    walk = jnp.diff(rows, axis=0).std(0) * len(rows) ** 0.5
    return (distance > 2.5 * walk + slack + _rounding(rows)).any()


def _rounding(rows: jax.Array) -> jax.Array:
    return 8 * jnp.finfo(rows.dtype).eps * jnp.abs(rows).max(0)


def is_mixing(rows: jax.Array) -> Any:
    """Whether the rows return to their mean, along every direction, as no random walk would."""
    if len(rows) < _FEWEST:
        return False
    gaps = rows - rows.mean(0)
    gaps = jnp.where(gaps.std(0) > _rounding(rows), gaps / gaps.std(0), 0)
    # These are Dickey and Fuller's statistics: the rows times one less their autocorrelation.
    if _FEWEST * rows.shape[1] > len(rows):
        rates = jnp.square(jnp.diff(gaps, axis=0)).sum(0) / 2
        return ((rates > _RETURNS) | ~gaps.any(0)).all()
    series, sizes, _ = jnp.linalg.svd(gaps, full_matrices=False)
    moves = jnp.diff(series, axis=0)
    spare = jnp.diag(jnp.where(sizes > 1e-3 * sizes[0], 0, 4))
    return len(rows) * jnp.linalg.eigvalsh(product(moves.T, moves) + spare)[0] / 2 > _RETURNS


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
