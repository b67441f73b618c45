"""Standard errors from the outer products of each row's score."""

import jax
import jax.numpy as jnp

from jaxsamp.core.trees import only_where

# The rows beyond the few largest must hold this share of a parameter's information.
_FEW, _LEAST_SHARE = 8, 0.05
# Their squares must be signal, and not Monte Carlo noise, to this share.
_LEAST_SIGNAL = 0.2


def from_scores(scores: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Standard errors, and the gain left to a Newton step, from scores (filter, row, parameter).

    `count` filters succeeded, and the scores of the others are zero.
    """
    units = jnp.sqrt(jnp.square(scores).sum((0, 1)) / count)
    scores /= units
    mean = scores.sum(0) / count
    with jax.default_matmul_precision("highest"):
        raw = mean.T @ mean
        gain = mean.sum(0) @ jnp.linalg.pinv(raw, hermitian=True) @ mean.sum(0) / 2
        # Leaving out each filter's product with itself removes the Monte Carlo noise.
        own = jnp.einsum("fri,frj->ij", scores, scores) / count
    information = (count * raw - own) / (count - 1)
    signal = (count * mean**2 - jnp.square(scores).sum(0) / count) / (count - 1)
    known = _is_spread(mean**2, signal)
    information = jnp.where(known[:, None] & known, information, raw)
    return only_where(known, jnp.sqrt(jnp.diag(jnp.linalg.inv(information))) / units), gain


def _is_spread(squares: jax.Array, signal: jax.Array) -> jax.Array:
    """Whether many rows bear on each parameter. The squares of only a few say little."""
    few = min(_FEW, len(squares) // _FEW)
    rest = squares <= jnp.sort(squares, axis=0)[-1 - few]
    beyond = signal.sum(0, where=rest)
    is_clear = beyond > _LEAST_SIGNAL * squares.sum(0, where=rest)
    return is_clear & (beyond > _LEAST_SHARE * signal.sum(0)) & (few > 1)
