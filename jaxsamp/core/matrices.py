"""Products with small matrices and their Cholesky factors."""

import jax
import jax.numpy as jnp

# Up to this size, elimination in array operations beats a call of LAPACK.
_SMALL = 4


def apply(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A matrix times a vector, at full precision: a GPU would otherwise keep ten bits."""
    if vector.shape[-1] == 1:
        return matrix[..., 0] * vector
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix times a matrix, at full precision."""
    if left.shape[-1] == 1:
        return left * right
    return jnp.matmul(left, right, precision="highest")


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal of each matrix of a batch."""
    if matrix.shape[-1] == 1:
        return matrix[..., 0]
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def inverse(factor: jax.Array) -> jax.Array:
    """The inverse of a lower triangular factor, with 1 in place of each zero on its diagonal."""
    if factor.shape[-1] == 1:
        return 1 / jnp.where(factor == 0, 1, factor)
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    filled = factor + identity * (factor == 0)
    # Solved from this side, the inverse undoes a product with the factor however ill-conditioned.
    return jax.lax.linalg.triangular_solve(filled, identity, left_side=False, lower=True)


def whitening(factor: jax.Array) -> jax.Array:
    """The `inverse` of a factor, with a row of zeros for each column of it that is zero."""
    return jnp.where(diagonal(factor)[..., None] == 0, 0, inverse(factor))


def whiten(factor: jax.Array, gap: jax.Array) -> jax.Array:
    """The solution of `apply(factor, noise) == gap`, with 0 for each column that is zero."""
    # Under `vmap` a shared factor is inverted once, which leaves one product for each point.
    return apply(whitening(factor), gap)


def root_of(matrix: jax.Array) -> jax.Array:
    """The Cholesky factor of one positive definite matrix. Any other gives some NaN."""
    if len(matrix) > _SMALL:
        return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    columns = []
    for j in range(len(matrix)):
        columns.append(jnp.where(jnp.arange(len(matrix)) < j, 0, matrix[j] / matrix[j, j] ** 0.5))
        matrix -= jnp.outer(columns[-1], columns[-1])
    return jnp.stack(columns, 1)


def inverse_root(matrix: jax.Array) -> jax.Array:
    """The inverse of `root_of(matrix)`."""
    size = len(matrix)
    if size > _SMALL:
        return inverse(root_of(matrix))
    root = jnp.eye(size, dtype=matrix.dtype)
    for j in range(size - 1):
        column = jnp.where(jnp.arange(size) > j, matrix[:, j] / matrix[j, j], 0)[:, None]
        matrix, root = matrix - column * matrix[j], root - column * root[j]
    return root * jax.lax.rsqrt(diagonal(matrix))[:, None]
