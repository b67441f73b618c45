"""The log-likelihood of a panel, as a noisy function of its unconstrained parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._jax.random import Key
from jaxsamp.core.constraints import Constraint, FreeSpace
from jaxsamp.core.trees import PyTree, first_row
from jaxsamp.filtering.panel import Panel
from jaxsamp.filtering.run import Likelihood, estimate_likelihood
from jaxsamp.filtering.settings import Filter


class Surface:
    """A point is a matrix, with a row of free numbers for each series.

    The columns of shared parameters are constant. A series depends on its own row alone, so one
    filter of each tests a specific parameter in all of them, and a fit's cost is linear in them.
    """

    def __init__(self, space: FreeSpace, settings: Filter, panel: Panel) -> None:
        self.space, self.settings, self.panel = space, settings, panel
        self.specific = panel.is_specific(space.position)
        self.num_series = panel.shape[0]
        self.indices = jnp.arange(self.num_series)
        own = self.space_of(0)
        units = [
            np.broadcast_to(own.rules[i].has_units(own.leaves[i].shape), shape).ravel()
            for i, shape in own.shapes.items()
        ]
        self.is_shared = own.per_coordinate(self.specific) == 0
        self.is_bent = ~np.concatenate(units)
        """Which columns are logarithms or ratios, in which a step of 1 is always a long one."""

    def space_of(self, index: Any) -> FreeSpace:
        """The free parameters of one series."""

        def own(leaf: jax.Array, rule: Constraint, is_specific: bool) -> Constraint:
            if not is_specific:
                return rule
            return jax.tree.map(lambda bound: jnp.broadcast_to(bound, leaf.shape)[index], rule)

        whole = self.space
        position = self.panel.own(whole.position, index)
        rules = jax.tree.map(
            own, whole.position, whole.structure.unflatten(whole.rules), self.specific
        )
        return FreeSpace(rules, position)

    def by_series(self, fn: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        """`fn(space, *row)` for each series, with its own free parameters and its row of each."""
        return jax.vmap(lambda index, *row: fn(self.space_of(index), *row))(self.indices, *rows)

    def gather(self, rows: PyTree) -> PyTree:
        """A pytree like the parameters, from one like them for each series."""
        return jax.tree.map(lambda x, flag: x if flag else x[0], rows, self.specific)

    def point(self, params: PyTree) -> jax.Array:
        """The point that stands for some parameters."""

        def row(space: FreeSpace, index: jax.Array) -> jax.Array:
            return space.unconstrain(self.panel.own(params, index))

        return self.by_series(row, self.indices)

    def params(self, point: jax.Array) -> PyTree:
        """The inverse of `point`."""
        return self.gather(self.by_series(FreeSpace.constrain, point))

    def pool(self, terms: jax.Array) -> jax.Array:
        """Each series' terms, with those of a shared parameter summed over the series."""
        return jnp.where(self.is_shared, terms.sum(0), terms)

    def total(self, pooled: jax.Array) -> jax.Array:
        """The sum of a pooled matrix, in which each shared parameter counts once."""
        return jnp.where(self.is_shared, first_row(pooled), pooled.sum(0)).sum()

    def filter(self, key: Key, index: jax.Array, row: jax.Array) -> Likelihood:
        """One series' filter. Parameters that round to the edge of their set are impossible."""
        params, log_jacobian = self.space_of(index).constrain_with_jacobian(row)
        found = estimate_likelihood(key, self.settings, params, *self.panel.series(index))
        return found._replace(value=jnp.where(log_jacobian > -jnp.inf, found.value, -jnp.inf))

    def probe(self, fn: Callable[..., PyTree], keys: Key, points: jax.Array) -> PyTree:
        """`fn(key, index, row)` at each point with its key, as (point, series, ...)."""

        def run(key: Key, number: jax.Array, index: jax.Array) -> PyTree:
            return fn(key, index, points[number, index])

        return self.panel.each(run, keys, self.settings.num_particles)

    def values(self, keys: Key, points: jax.Array) -> jax.Array:
        """The log-likelihood of each series at each point, or -inf."""
        return self.probe(lambda *given: self.filter(*given).value, keys, points)
