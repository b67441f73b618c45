"""Scoring observations, of which any component may be missing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp.core.trees import PyTree, is_float
from jaxsamp.distributions import Custom, MultivariateNormal, tree
from jaxsamp.distributions.foreign import componentwise


class Row(NamedTuple):
    """What is given at one step."""

    values: PyTree
    """The observation, with a harmless number in each gap."""
    seen: PyTree
    inputs: PyTree
    twist: Any = None

    @property
    def observation(self) -> PyTree:
        """The observation with its NaNs."""
        return jax.tree.map(
            lambda y, seen: jnp.where(seen, y, jnp.nan) if is_float(y) else y,
            self.values,
            self.seen,
        )

    @property
    def is_empty(self) -> jax.Array:
        """Whether the whole observation is missing."""
        return ~jnp.array([seen.any() for seen in jax.tree.leaves(self.seen)]).any()


def prepare(observations: PyTree, inputs: PyTree) -> Row:
    """All the rows. A gap is filled, since masking a NaN density still leaves a NaN derivative."""

    def fill(y: jax.Array, seen: jax.Array) -> jax.Array:
        if not is_float(y):
            return y
        # A value that this component took at another time is the likeliest to be in its support.
        least = jax.lax.stop_gradient(jnp.where(seen, y, jnp.inf).min(0))
        return jnp.where(seen, y, jnp.where(jnp.isfinite(least), least, 1))

    seen = jax.tree.map(lambda y: ~jnp.isnan(y), observations)
    return Row(jax.tree.map(fill, observations, seen), seen, inputs)


def observation_log_prob(distribution: PyTree, row: Row) -> tuple[jax.Array, jax.Array]:
    """The log density of what was seen, and whether some of that had to be left out."""
    name = "An observation"
    total, lossy = jnp.zeros(()), jnp.zeros((), bool)
    masks = (seen for _, seen in tree.pair(distribution, row.seen, name))
    for (part, y), seen in zip(tree.pair(distribution, row.values, name), masks, strict=True):
        if _handles_missing(part):
            total += tree.terms(part, Row(y, seen, None).observation, name).sum()
            continue
        terms = tree.terms(componentwise(part), y, name)
        if isinstance(part, MultivariateNormal):
            total += part.marginal_log_prob(y, seen).sum()
            continue
        # Each term stands for some components, and can be dropped only with all of them.
        leaves = jax.tree.leaves(seen)
        if terms.ndim and not all(leaf.shape[: terms.ndim] == terms.shape for leaf in leaves):
            terms = terms.sum()
        covered = jnp.concatenate([leaf.reshape(*terms.shape, -1) for leaf in leaves], -1)
        total += jnp.where(covered.all(-1), terms, 0).sum()
        lossy |= (covered.any(-1) & ~covered.all(-1)).any()
    return total, lossy


def is_uninformative(observation: Callable[[], PyTree], row: Row) -> jax.Array:
    """Whether a row has a likelihood of 1: all of it is missing, and no density scores that."""
    scored: list[bool] = []
    jax.eval_shape(lambda: scored.extend(map(_handles_missing, tree.split(observation())[0])))
    return row.is_empty & (not any(scored))


def _handles_missing(part: Any) -> bool:
    return isinstance(part, Custom) and part.handles_missing
