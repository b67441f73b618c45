"""The sine and cosine of a small angle."""

import math

import jax
import jax.numpy as jnp

from jaxsamp._device import tricks


def sin_and_cos(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For an angle between -pi / 2 and pi / 2."""
    if not tricks.uses("polynomial_sine"):
        return jnp.sin(angle), jnp.cos(angle)
    # Taylor series are exact to rounding here, and vectorise where `sin` does not.
    sin = cos = jnp.zeros_like(angle)
    for k in reversed(range(12 if angle.dtype == jnp.float64 else 7)):
        sin = 1 / math.factorial(2 * k + 1) - sin * angle**2
        cos = 1 / math.factorial(2 * k) - cos * angle**2
    return sin * angle, cos
