"""The normal parts of a distribution over a pytree, as one vector with a mean and a factor."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from jaxsamp.core.matrices import diagonal, whiten
from jaxsamp.core.trees import PyTree, is_float
from jaxsamp.distributions import tree
from jaxsamp.distributions.continuous import Normal
from jaxsamp.distributions.foreign import componentwise
from jaxsamp.distributions.multivariate import MultivariateNormal

Gaussian = Normal | MultivariateNormal


def as_normal(part: Any) -> Gaussian | None:
    """A normal part, ours or NumPyro's, as ours. None for any other."""
    part = componentwise(part)
    kind = type(part).__module__.partition(".")[0], type(part).__name__
    if kind == ("numpyro", "Normal"):
        return Normal(part.loc, part.scale)
    if kind == ("numpyro", "MultivariateNormal"):
        return MultivariateNormal(part.loc, scale_tril=part.scale_tril)
    return part if type(part) in (Normal, MultivariateNormal) else None


def by_leaf(distribution: PyTree, value: PyTree, name: str = "A state") -> list[Gaussian | None]:
    """The normal distribution of each leaf of `value`, or None. A plain float has no noise."""
    found: list[Gaussian | None] = []
    for part, share in tree.pair(distribution, value, name):
        normal = as_normal(part) if tree.is_distribution(part) else Normal(part, 0)
        if normal is not None:
            tree.require_shape(normal, share, name)
        is_plain = not tree.is_distribution(part)
        found += [None if is_plain and not is_float(x) else normal for x in jax.tree.leaves(share)]
    return found


def joint(normals: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    """The mean of independent normals side by side, and a lower triangular factor."""
    means = [jnp.broadcast_to(x.loc, x.shape).ravel() for x in normals]
    return jnp.concatenate(means), block_diag(*map(_factor, normals))


def _factor(normal: Gaussian) -> jax.Array:
    if isinstance(normal, Normal):
        scales = noise_scales(normal).ravel()
        return jnp.where(jnp.eye(len(scales), dtype=bool), scales, 0)
    size = normal.shape[-1]
    factors = jnp.broadcast_to(normal.scale_tril, (*normal.shape, size))
    return block_diag(*factors.reshape(-1, size, size))


def noise_scales(normal: Gaussian) -> jax.Array:
    """The sd of each component given the earlier ones, which is NaN if it is negative."""
    scales = normal.scale if isinstance(normal, Normal) else diagonal(normal.scale_tril)
    return jnp.broadcast_to(jnp.where(scales >= 0, scales, jnp.nan), normal.shape)


def to_noise(normal: Gaussian, value: jax.Array) -> jax.Array:
    """The inverse of `from_noise`, with zero for each component that has no noise."""
    if isinstance(normal, Normal):
        is_live = normal.scale != 0
        return (value - normal.loc) * jnp.where(is_live, 1 / jnp.where(is_live, normal.scale, 1), 0)
    return whiten(normal.scale_tril, value - normal.loc)


class Coordinates:
    """Some of the leaves of pytrees like this one, given by their numbers, as one vector."""

    def __init__(self, like: PyTree, chosen: Iterable[int]) -> None:
        self.chosen = list(chosen)
        self.shapes = self.pick([x.shape for x in jax.tree.leaves(like)])
        self.size = sum(map(math.prod, self.shapes))

    def pick(self, leaves: Sequence[Any]) -> list[Any]:
        """The entries for the chosen leaves, from a list with one for each leaf."""
        return [leaves[i] for i in self.chosen]

    def ravel(self, value: PyTree) -> jax.Array:
        return jnp.concatenate([x.ravel() for x in self.pick(jax.tree.leaves(value))])

    def put(self, vector: jax.Array, value: PyTree) -> PyTree:
        """`value` with the vector in place of the chosen leaves."""
        (leaves, structure), start = jax.tree.flatten(value), 0
        for i, shape in zip(self.chosen, self.shapes, strict=True):
            stop = start + math.prod(shape)
            leaves[i], start = vector[start:stop].reshape(shape).astype(leaves[i].dtype), stop
        return jax.tree.unflatten(structure, leaves)

    def moments(self, distribution: PyTree, draw: PyTree) -> tuple[jax.Array, jax.Array]:
        """The vector's mean and factor. A leaf that is not normal stands at its value in `draw`."""
        pairs = zip(by_leaf(distribution, draw), jax.tree.leaves(draw), strict=True)
        return joint([normal or Normal(x, 0) for normal, x in self.pick(list(pairs))])
