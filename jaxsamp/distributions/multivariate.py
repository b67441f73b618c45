"""The multivariate normal distribution."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp.core import random
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.random import Shape
from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, FromNoise


class MultivariateNormal(FromNoise):
    """A normal vector, given a positive definite covariance or a lower triangular factor of it."""

    loc: jax.Array
    scale_tril: jax.Array

    noise = staticmethod(random.normal)

    def __init__(self, loc: Any, covariance_matrix: Any = None, *, scale_tril: Any = None) -> None:
        if (covariance_matrix is None) == (scale_tril is None):
            raise TypeError("MultivariateNormal needs one of covariance_matrix and scale_tril.")
        loc, matrix = as_floats(loc, covariance_matrix if scale_tril is None else scale_tril)
        size = matrix.shape[-1:]
        if matrix.ndim < 2 or matrix.shape[-2:] != size * 2 or loc.shape[-1:] not in ((), size):
            raise ValueError(
                "MultivariateNormal needs a vector and a square matrix of its size, and got shapes "
                f"{loc.shape} and {matrix.shape}. Use Normal for independent components."
            )
        self._set(loc=loc, scale_tril=_factor(matrix) if scale_tril is None else jnp.tril(matrix))

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.loc.shape, self.scale_tril.shape[:-1])

    @property
    def covariance_matrix(self) -> jax.Array:
        """The covariance."""
        return jnp.matmul(self.scale_tril, self.scale_tril.mT, precision="highest")

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return self.loc + apply(self.scale_tril, noise)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        return _log_density(x - self.loc, self.scale_tril, self.shape[-1])

    def marginal_log_prob(self, x: jax.Array, seen: jax.Array) -> jax.Array:
        """The log density of the components of `x` that are `seen`."""
        factor = masked_factor(self.scale_tril, seen)
        return _log_density(jnp.where(seen, x - self.loc, 0), factor, seen.sum(-1))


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


@jax.jit
def _factor(covariance: jax.Array) -> jax.Array:
    spread = jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
    slack = 1e-2 * spread[..., None] * spread[..., None, :]
    symmetric = (jnp.abs(covariance - covariance.mT) <= slack).all((-2, -1), keepdims=True)
    return jnp.where(symmetric, jnp.linalg.cholesky(covariance), jnp.nan)


def _log_density(gap: jax.Array, factor: jax.Array, size: Any) -> jax.Array:
    log_scale = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * jnp.square(whiten(factor, gap)).sum(-1) - log_scale - size * LOG_ROOT_TWO_PI
