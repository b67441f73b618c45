"""Products with small matrices and their Cholesky factors."""

import jax
import jax.numpy as jnp


def apply(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A matrix times a vector, at full precision: a GPU would otherwise keep ten bits."""
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")


def whiten(factor: jax.Array, gap: jax.Array) -> jax.Array:
    """The solution of `apply(factor, noise) == gap`, for a lower triangular factor."""
    # Under `vmap` a shared factor is inverted once, which leaves one product for each point.
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return apply(jax.scipy.linalg.solve_triangular(factor, identity, lower=True), gap)


def masked_factor(factor: jax.Array, seen: jax.Array) -> jax.Array:
    """The factor of the covariance in which what is not `seen` is independent, with sd 1."""
    rows = jnp.where(seen[..., None], factor, 0)
    unseen = jnp.eye(seen.shape[-1], dtype=factor.dtype) * ~seen[..., None]
    covariance = jnp.matmul(rows, rows.mT, precision="highest") + unseen
    return jnp.where(seen.all(-1)[..., None, None], factor, jnp.linalg.cholesky(covariance))
