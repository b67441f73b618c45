"""Products with small matrices and their Cholesky factors."""

import jax
import jax.numpy as jnp


def apply(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A matrix times a vector, at full precision: a GPU would otherwise keep ten bits."""
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix times a matrix, at full precision."""
    return jnp.matmul(left, right, precision="highest")


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal of each matrix of a batch."""
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def inverse(factor: jax.Array) -> jax.Array:
    """The inverse of a lower triangular factor, with 1 in place of each zero on its diagonal."""
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    filled = factor + identity * (factor == 0)
    # Solved from this side, the inverse undoes a product with the factor however ill-conditioned.
    return jax.lax.linalg.triangular_solve(filled, identity, left_side=False, lower=True)


def whiten(factor: jax.Array, gap: jax.Array) -> jax.Array:
    """The solution of `apply(factor, noise) == gap`, with 0 for each column that is zero."""
    # Under `vmap` a shared factor is inverted once, which leaves one product for each point.
    return apply(jnp.where(diagonal(factor)[..., None] == 0, 0, inverse(factor)), gap)
