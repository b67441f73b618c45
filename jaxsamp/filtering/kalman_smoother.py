"""The Kalman smoother, for a model with nothing left to sample.

It goes back through the white noise of each row's factor. There every step is a contraction, where
one through the state itself would magnify the rounding of whatever has no noise.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, normal
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.matrices import apply, product
from jaxsamp.core.trees import PyTree, append_row, cast_like, first_row, prepend_row
from jaxsamp.distributions import Normal
from jaxsamp.distributions.gaussian import by_leaf
from jaxsamp.filtering.history import Path
from jaxsamp.filtering.kalman import Kalman, Moments
from jaxsamp.filtering.marginal import find_ties
from jaxsamp.filtering.monitor import Monitor
from jaxsamp.filtering.observations import Row
from jaxsamp.smc import engine
from jaxsamp.smc.selection import as_resampling


def smooth_exactly(
    key: Key, model: Kalman, rows: Row, num_paths: int
) -> tuple[engine.Run, Path, PyTree, PyTree]:
    """The filter's monitored run, paths with axes (row, path, ...), and their mean and variance."""
    length = leading_size(rows, "observations")
    (cloud, unused), never = model.launch(key, rows), as_resampling("systematic", 0)
    watch = {"monitor": Monitor(model)}
    run = engine.run(model, never._replace(in_order=True), cloud, rows, unused, watch)
    first, row = first_row(cloud.particles), first_row(rows)
    ties = find_ties(model.model, model.params, first.state, row.values, row.inputs)
    linear, size = ties.linear, ties.linear.size

    def forward(before: Moments, row: Row) -> tuple[Moments, PyTree]:
        parent = linear.put(before[0], first.state)
        found = model.update(ties, row, parent, before[1], parent, looks_back=True)
        mean, factor = cast_like(found[1:3], before)
        link = mean[size:], factor[size:, :size], factor[size:, size:]
        return (mean[:size], factor[:size, :size]), (before, link)

    def backward(later: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
        (paths, mean, covariance), ((shift, gain, left), noise) = later, given
        paths = shift + apply(gain, paths) + apply(left, noise)
        covariance = product(product(gain, covariance), gain.T) + product(left, left.T)
        return (paths, shift + apply(gain, mean), covariance), later

    last, (earlier, links) = lax.scan(forward, (linear.ravel(first.state), first.factor), rows)
    noise = normal(key, (length + 1, num_paths, size), last[0].dtype)
    end = noise[0], jnp.zeros_like(last[0]), jnp.eye(size, dtype=noise.dtype)
    start, later = lax.scan(backward, end, (links, noise[1:]), reverse=True)
    paths, means, covariances = prepend_row(start, later)
    centres, factors = append_row(earlier, last)
    paths, means = (
        centres[:, None] + apply(factors[:, None], paths),
        centres + apply(factors, means),
    )
    variances = (product(factors, covariances) * factors).sum(-1)
    each = jax.vmap(lambda vector: linear.put(vector, first.state))

    def follow(parents: PyTree, given: tuple[PyTree, Row]) -> tuple[PyTree, PyTree]:
        states = jax.vmap(functools.partial(_consistent, model, given[1]))(parents, given[0])
        return states, states

    path = each(paths[0]), lax.scan(follow, each(paths[0]), (jax.vmap(each)(paths[1:]), rows))[1]
    return run, path, each(means[1:]), each(variances[1:])


def _consistent(model: Kalman, row: Row, parent: PyTree, state: PyTree) -> PyTree:
    """The state, with what has no noise put where `log_joint` expects it, to the last digit."""
    leaves, structure = jax.tree.flatten(state)
    exact = (
        jnp.where(part.scale == 0, part.loc, x).astype(x.dtype) if isinstance(part, Normal) else x
        for part, x in zip(by_leaf(model.transition(row, parent), state), leaves, strict=True)
    )
    return jax.tree.unflatten(structure, exact)
