"""The multivariate normal distribution."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax import random
from jaxsamp._jax.random import Shape
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.matrices import apply, masked_factor, whiten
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


@jax.jit
def _factor(covariance: jax.Array) -> jax.Array:
    spread = jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
    slack = 1e-2 * spread[..., None] * spread[..., None, :]
    symmetric = (jnp.abs(covariance - covariance.mT) <= slack).all((-2, -1), keepdims=True)
    return jnp.where(symmetric, jnp.linalg.cholesky(covariance), jnp.nan)


def _log_density(gap: jax.Array, factor: jax.Array, size: Any) -> jax.Array:
    log_scale = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * jnp.square(whiten(factor, gap)).sum(-1) - log_scale - size * LOG_ROOT_TWO_PI
