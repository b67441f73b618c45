"""The distribution protocol, and what the built-in classes share."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from jaxsamp._jax import random
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.random import Key, Shape, as_key, split_key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import as_arrays, as_floats, as_shape
from jaxsamp.core.resolution import require_resolved, require_resolved_floats
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, is_float

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """Anything that can be drawn from and scored. NumPyro's distributions qualify."""

    def sample(self, key: Key, sample_shape: Shape = ()) -> Any:
        """Independent draws, with `sample_shape` before the shape of one."""

    def log_prob(self, x: Any, /) -> Any:
        """The log density or log mass, as terms that samplers add up."""


class Builtin(Struct):
    """A distribution whose fields are parameters that broadcast against each other."""

    has_rsample: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set(**dict(zip(vars(self), as_floats(*vars(self).values()), strict=True)))
        self._require_broadcast()

    def _require_broadcast(self) -> None:
        try:
            _ = self.shape
        except ValueError:
            found = {name: value.shape for name, value in vars(self).items()}
            raise ValueError(
                f"The parameters of {type(self).__name__} do not broadcast: {found}."
            ) from None

    @property
    def shape(self) -> Shape:
        """The shape of one draw."""
        return jnp.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(self)))

    @property
    def dtype(self) -> Any:
        """The floating type of the parameters."""
        return jnp.result_type(*filter(is_float, jax.tree.leaves(self)))

    def sample(self, key: Key, sample_shape: Shape = ()) -> jax.Array:
        """Independent draws, with `sample_shape` before the shape of one."""
        return _sample(self, as_key(key), shape=as_shape(sample_shape) + self.shape)

    def log_prob(self, x: Any) -> jax.Array:
        """The log density or log mass of each component of `x`."""
        x = as_arrays(x, "x", require_resolved if self.has_rsample else require_resolved_floats)
        _refuse_square(self, jnp.shape(x))
        return _log_prob(self, x)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        raise NotImplementedError

    def _log_prob(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class FromNoise(Builtin):
    """A function of noise that is free of the parameters, so that a batch can draw it at once."""

    noise: ClassVar[Any] = staticmethod(random.uniform)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        """The draw that this noise stands for."""
        raise NotImplementedError

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        return self.from_noise(self.noise(key, shape, self.dtype))


def _refuse_square(distribution: Builtin, given: Shape) -> None:
    """Raise if a column of n and a vector of n would be spread into n by n."""
    if not given:
        return
    vector, column = sorted((given, distribution.shape), key=len)
    if len(vector) == 1 and vector != (1,) and column[-2:] == (*vector, 1):
        raise ValueError(
            f"{type(distribution).__name__}.log_prob got values of shape {given} for parameters of "
            f"shape {distribution.shape}, which would score every value against every parameter. "
            "To pair them, flatten the column with [..., 0]. To get every pair, give both the "
            "same number of axes, as in loc[None]."
        )


@compiled
def _sample(distribution: Builtin, key: Key, *, shape: Shape) -> jax.Array:
    return distribution._sample(key, shape)


@compiled
def _log_prob(distribution: Builtin, x: jax.Array) -> jax.Array:
    return distribution._log_prob(jnp.asarray(x))


class Custom(Struct):
    """A distribution made of plain functions. A simulator has only the first.

    Args:
        sample: `key -> x`, one draw.
        log_prob: `x -> float`, or one term for each component, which lets some be missing.
        has_rsample: whether a draw is smooth in the parameters, as a reparameterisation is.
        handles_missing: whether `log_prob` takes an observation with its NaNs, even if all of it is
            NaN. Otherwise it sees a stand-in for each, and their terms are dropped.
    """

    sampler: Callable[[Key], PyTree] | None
    density: Callable[[PyTree], Any] | None
    has_rsample: bool = static()
    handles_missing: bool = static()

    def __init__(
        self,
        sample: Callable[[Key], PyTree] | None = None,
        log_prob: Callable[[PyTree], Any] | None = None,
        *,
        has_rsample: bool = False,
        handles_missing: bool = False,
    ) -> None:
        if sample is None and log_prob is None:
            raise TypeError("Custom needs a sample function, a log_prob function, or both.")
        self._set(
            sampler=as_optional_function(sample, "sample"),
            density=as_optional_function(log_prob, "log_prob"),
            has_rsample=has_rsample,
            handles_missing=handles_missing,
        )

    def sample(self, key: Key, sample_shape: Shape = ()) -> PyTree:
        """Independent draws, with `sample_shape` before the shape of one."""
        if self.sampler is None:
            raise TypeError("This Custom distribution cannot be drawn from: give it `sample`.")
        shape = as_shape(sample_shape)
        if not shape:
            return jax.tree.map(jnp.asarray, as_arrays(self.sampler(key)))
        draws = jax.vmap(self.sample)(split_key(key, math.prod(shape)))
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), draws)

    def log_prob(self, x: PyTree) -> Any:
        """The log density of one draw."""
        if self.density is None:
            raise TypeError("This Custom distribution has no density: give it `log_prob`.")
        return self.density(x)


def guard(log_prob: jax.Array, x: jax.Array, inside: Any, valid: Any) -> jax.Array:
    """`log_prob` inside the support, -inf outside, and NaN for a NaN or for invalid parameters."""
    return jnp.where(valid & ~jnp.isnan(x), jnp.where(inside, log_prob, -jnp.inf), jnp.nan)


def shrinking(size: jax.Array) -> jax.Array:
    """A factor for numbers of this size that keeps their sums, and reciprocals of those, in range.

    It is 1 except near the largest float, where XLA's division by way of a reciprocal underflows.
    """
    return jnp.where(size > jnp.finfo(size.dtype).max / 64, 1 / 16, jnp.ones_like(size))


def is_positive(*values: jax.Array) -> Any:
    """Whether all the values are finite and above zero."""
    flags: Any = True
    for value in values:
        flags &= (value > 0) & (value < jnp.inf)
    return flags
