"""The multivariate normal distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax import random
from jaxsamp._jax.random import Shape
from jaxsamp.core.arrays import as_floats
from jaxsamp.core.matrices import apply, diagonal, inverse, product
from jaxsamp.distributions.base import LOG_ROOT_TWO_PI, FromNoise
from jaxsamp.distributions.factors import cholesky, masked_factor, tidy_factor


class MultivariateNormal(FromNoise):
    """A normal vector, given its covariance or a lower triangular factor of that.

    If the covariance is singular, draws lie in a subspace, on which `log_prob` is +inf.
    """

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
        self._set(loc=loc, scale_tril=(cholesky if scale_tril is None else tidy_factor)(matrix))

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.loc.shape, self.scale_tril.shape[:-1])

    @property
    def covariance_matrix(self) -> jax.Array:
        """The covariance."""
        return product(self.scale_tril, self.scale_tril.mT)

    @property
    def determined(self) -> jax.Array:
        """Which components the earlier ones determine. None do, unless it is singular."""
        return jnp.broadcast_to(diagonal(self.scale_tril) == 0, self.shape)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return self.loc + apply(self.scale_tril, noise)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        value = self.marginal_log_prob(x)
        return jnp.where(self.determined.any(-1) & (value > -jnp.inf), jnp.inf, value)

    def marginal_log_prob(self, x: jax.Array, seen: jax.Array | None = None) -> jax.Array:
        """The log density of the components of `x` that are `seen`, and are not `determined`.

        It is -inf if one that is determined has another value.
        """
        if seen is None:
            return log_density(x, self.loc, self.scale_tril, self.shape[-1])
        x, loc = jnp.where(seen, x, 0), jnp.where(seen, self.loc, 0)
        return log_density(x, loc, masked_factor(self.scale_tril, seen), seen.sum(-1))


@jax.jit
def log_density(x: jax.Array, loc: jax.Array, factor: jax.Array, size: Any) -> jax.Array:
    """The normal log density on the subspace that `factor` spans, counting `size` components."""
    x = x + jnp.zeros(factor.shape[-1], factor.dtype)
    gap, whitener, pivots = x - loc, inverse(factor), diagonal(factor)
    # For a determined component, this is its distance from the subspace.
    noise, is_fixed = apply(whitener, gap), pivots == 0
    distance = jnp.square(jnp.where(is_fixed, 0, noise)).sum(-1)
    log_scale = jnp.log(jnp.where(is_fixed, 1, pivots)).sum(-1)
    rank = (size - is_fixed.sum(-1)).astype(x.dtype)
    value = -0.5 * distance - log_scale - rank * LOG_ROOT_TWO_PI

    slack, blur = _rounding(*lax.stop_gradient((x, factor, whitener)))
    is_blurred = (blur > 1) & (distance > 0) & (jnp.sqrt(distance) < 16 * blur)
    # Far enough out, the product with the gap overflows, and may be NaN.
    is_possible = (~is_fixed | (jnp.abs(noise) < slack)).all(-1) & (distance < jnp.inf)
    is_valid = (~jnp.isnan(gap) & (pivots >= 0) & jnp.isfinite(factor).all(-1)).all(-1)
    value = jnp.where(is_possible, jnp.where(is_blurred, jnp.nan, value), -jnp.inf)
    return jnp.where(is_valid, value, jnp.nan)


def _rounding(x: jax.Array, factor: jax.Array, whitener: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far rounding may leave a draw from its subspace, and how many sds it may add to one."""
    limits, explained = jnp.finfo(factor.dtype), 4 * jnp.abs(jnp.tril(factor, -1)).sum(-1)
    error = limits.eps / 2 * jnp.maximum(jnp.abs(x), jnp.abs(factor).sum(-1))
    passed = apply(jnp.abs(jnp.tril(whitener, -1)), error)
    slack = 8 * (passed + error) + 256 * limits.eps * explained + limits.tiny
    # A component that is independent of the others is scored rightly wherever it is rounded to.
    blur = passed + diagonal(whitener) * jnp.minimum(error, explained)
    return slack, jnp.where(diagonal(factor) == 0, 0, blur).max(-1)
