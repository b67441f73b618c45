"""Warm-up: learning one matrix, whose columns are the directions and lengths of a kernel's steps.

The kernel says by how much each column should grow. At first each chain searches alone, with a
matrix of its own, so that none is stranded by steps that suit the others. Its directions then come
from the curvature where it stands, which finds a ridge at once, even during a climb. Later the
chains learn one matrix together, from how they move. They never share where they are, so none is
drawn to another's mode.

The matrix is only ever multiplied, and so holds ridges whose covariance has no factor in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp.core.matrices import apply, diagonal, product
from jaxsamp.mcmc.batch import CHAINS, pool, total
from jaxsamp.mcmc.kernel import Shared

# With more variables than this, only their scales are learnt.
_MAX_DENSE = 100
# The share of warm-up in which each chain searches alone.
_ALONE = 0.4
# The curvature is measured after this many steps, or as many as there are variables.
_PERIOD = 10
# One measurement lengthens no direction by more than this factor.
_MAX_STRETCH = 10
# A second difference of the log density below this may be rounding.
_LEAST_BEND = 0.05


class Tuning(Shared):
    """The steps of a batch of chains."""

    factor: jax.Array
    """A square root of their covariance, or their sds if that is diagonal."""


class Search(NamedTuple):
    """What one chain keeps in warm-up."""

    factor: jax.Array
    """Its own while it searches alone, and then a copy of the batch's."""
    trail: jax.Array
    """Its recent displacement, as a multiple of each column."""


class Stage(NamedTuple):
    """How far warm-up has come."""

    step: jax.Array
    num_warmup: Any

    @property
    def steps_together(self) -> jax.Array:
        """For how many steps the chains have learnt together."""
        return jnp.asarray(self.step - _ALONE * self.num_warmup)

    @property
    def is_alone(self) -> jax.Array:
        """Whether each chain still searches alone."""
        return self.steps_together < 0


class Lesson(NamedTuple):
    """What a step of warm-up found, with an entry for each column."""

    moved: jax.Array
    """The multiple of it by which the chain moved."""
    growth: jax.Array
    """The log of the factor by which it should grow."""


def first_search(lengths: jax.Array) -> Search:
    """Steps of these lengths along the axes."""
    factor = jnp.diag(lengths) if len(lengths) <= _MAX_DENSE else lengths
    return Search(factor, jnp.zeros_like(lengths))


def combine(factor: jax.Array, multiples: jax.Array) -> jax.Array:
    """The sum of these multiples of the columns."""
    return apply(factor, multiples) if factor.ndim == 2 else factor * multiples


def column(factor: jax.Array, index: jax.Array) -> jax.Array:
    """One column, as a vector."""
    if factor.ndim == 2:
        return take(factor.T, index)
    return jnp.where(jnp.arange(len(factor)) == index, factor, 0)


def learn_alone(
    search: Search,
    lesson: Lesson,
    healthy: jax.Array,
    step: jax.Array,
    height: Callable[[jax.Array], jax.Array],
    reach: float,
) -> tuple[jax.Array, Search]:
    """A factor that is typical of the batch, and this chain's search, under `each_chain`.

    `height` gives the log density at an offset from where the chain stands. A column times
    `reach` spans about three sds.
    """
    factor = search.factor * jnp.exp(lesson.growth)
    if factor.ndim == 2 and len(factor) > 1:
        is_due = (step + 1) % max(_PERIOD, len(factor)) == 0
        factor = lax.cond(
            is_due, lambda x: _conjugated(reach * x, height) / reach, lambda x: x, factor
        )
    factor = jnp.where(healthy, factor, search.factor)
    return _median(factor, healthy), search._replace(factor=factor)


def learn_together(
    factor: jax.Array,
    search: Search,
    lesson: Lesson,
    healthy: jax.Array,
    elapsed: jax.Array,
    pace: float,
) -> tuple[jax.Array, Search]:
    """The batch's factor, and this chain's search. A step is worth `pace` independent draws.

    Steps lengthen along each chain's trail and shorten across it, as in Beyer and Sendhoff (2017).
    Only its heading counts (Tyler, 1987), so no heavy tail and no stray chain can swamp the rest.
    """
    trail = (1 - pace / 4) * search.trail + lesson.moved
    length = jnp.linalg.norm(trail)
    headings = lax.all_gather(jnp.where(healthy & (length > 0), trail / length, 0), CHAINS)
    squares = jnp.square(headings)
    if factor.ndim == 2:
        along, needed = product(product(factor, headings.T), headings), 3 * len(factor) + 6
    else:
        along, needed = factor * squares.sum(0), 20
    change = (len(factor) * along - squares.sum() * factor) / jnp.maximum(squares.sum(), 1)
    # Both gains fall, so that the later steps are averaged.
    elapsed, memory = elapsed.astype(factor.dtype), max(needed / (pace * len(headings)), 10)
    factor += change / (2 * memory + elapsed)
    factor *= jnp.exp(pool(lesson.growth, healthy, 0) / (1 + elapsed / 15))
    return factor, Search(factor, trail)


def _conjugated(factor: jax.Array, height: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The nearest columns along which the log density has no cross terms, by finite differences."""
    rows, columns = jnp.triu_indices(len(factor))

    def bend(pair: jax.Array) -> jax.Array:
        a, b = take(factor.T, pair) / 4
        corners = jax.vmap(height)(jnp.stack([a - b, b - a, a + b, -a - b]))
        return (corners[:2] - corners[2:]).sum()

    bends = lax.map(bend, jnp.stack([rows, columns], 1)).astype(factor.dtype)
    hessian = jnp.zeros_like(factor).at[rows, columns].set(bends).at[columns, rows].set(bends)
    # A column along which the density is flat or cut off stays as it is.
    own = jnp.abs(diagonal(hessian))
    is_bent = (own > _LEAST_BEND) & jnp.isfinite(own)
    scales = jnp.sqrt(jnp.where(is_bent, own, 1))
    couplings = jnp.where(
        is_bent & is_bent[:, None] & jnp.isfinite(hessian),
        jnp.clip(hessian / scales / scales[:, None], -1, 1),
        jnp.eye(len(factor), dtype=factor.dtype),
    )
    values, vectors = jnp.linalg.eigh(couplings)
    root = product(vectors * jnp.minimum(lax.rsqrt(jnp.abs(values)), _MAX_STRETCH), vectors.T)
    # A column that was far too long would magnify the errors in its couplings.
    return product(factor / scales, root) * jnp.minimum(scales, _MAX_STRETCH)


def _median(factor: jax.Array, healthy: jax.Array) -> jax.Array:
    """The healthy chains' factor of middle volume: neither a stray's nor a flat one."""
    size = jnp.linalg.slogdet(factor)[1] if factor.ndim == 2 else jnp.log(factor).sum()
    sizes = lax.all_gather(jnp.where(healthy, size, jnp.inf), CHAINS)
    middle = jnp.argsort(sizes)[(sizes < jnp.inf).sum() // 2]
    return total(jnp.where(lax.axis_index(CHAINS) == middle, factor, 0))
