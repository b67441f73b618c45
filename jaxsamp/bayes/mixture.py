"""A mixture of Student's t distributions that follows a cloud, by a round of EM at each stage.

Component 0 covers the whole cloud, and the others share it out. Points are columns, which keeps
the long axis last.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp.core.matrices import diagonal, inverse, product
from jaxsamp.core.trees import select

_MOST_PARTS = 8
# Every component keeps this much weight, so that a mode that it covers is never out of reach.
_LEAST_WEIGHT = 0.02
# A component with less worth than this is put to other use.
_IDLE = 0.5


class Mixture(NamedTuple):
    """The components lie along the first axis of each field."""

    centres: jax.Array
    roots: jax.Array
    """The Cholesky factors of the scale matrices."""
    whiteners: jax.Array
    """Their inverses."""
    log_weights: jax.Array
    worth: jax.Array
    """Its share of the density at the points that it holds: near 1 if no other covers them."""

    @property
    def size(self) -> int:
        return self.centres.shape[-1]

    @property
    def freedom(self) -> int:
        """The degrees of freedom. With fewer, draws would miss the shell where a normal lies."""
        return self.size + 4

    def whiten(self, points: jax.Array) -> jax.Array:
        """The points in each component's own units, as (component, variable, point)."""
        return transform(self.whiteners, points - self.centres[..., None])

    def distances(self, points: jax.Array) -> jax.Array:
        """The squared distance of each point from each component, as (component, point)."""
        return _squared_length(self.whiten(points))

    def log_terms(self, distances: jax.Array) -> jax.Array:
        """The log of each component's term of the density, but for a constant."""
        heights = self.log_weights - jnp.log(diagonal(self.roots)).sum(-1)
        return heights[:, None] - (self.freedom + self.size) / 2 * jnp.log(self.freedom + distances)

    def shares(self, points: jax.Array) -> jax.Array:
        """Each component's share of the density at each point."""
        return jax.nn.softmax(self.log_terms(self.distances(points)), 0)


def transform(matrices: jax.Array, points: jax.Array) -> jax.Array:
    """Matrices times columns. A few variables are quicker as sums, which fuse."""
    size = matrices.shape[-1]
    if size > 4:
        return product(matrices, points)
    return sum(matrices[..., i, None] * points[..., i, None, :] for i in range(size))  # type: ignore[return-value]


def _squared_length(whitened: jax.Array) -> jax.Array:
    return jnp.fmin(jnp.square(whitened).sum(-2), jnp.finfo(whitened.dtype).max / 4)


def first_mixture(points: jax.Array) -> Mixture:
    """Wide components around some of these independent draws, of which any may be NaN."""
    size, count = points.shape
    parts = 1 + min(max(count // (20 * (size + 2)), 2), _MOST_PARTS)
    low, centre, high = jnp.nanquantile(points[:, :128], jnp.array([0.16, 0.5, 0.84]), 1)
    centre, scale = jnp.nan_to_num(centre), jnp.where(high > low, (high - low) / 2, 1)
    gaps = jnp.nan_to_num((points[:, jnp.arange(parts) % count].T - centre) / scale)
    centres = centre + scale * jnp.clip(gaps, -2, 2).at[0].set(0) / math.sqrt(size)
    roots, whiteners = (jnp.tile(jnp.diag(x), (parts, 1, 1)) for x in (scale, 1 / scale))
    equal = jnp.full(parts, -math.log(parts), points.dtype)
    mixture = Mixture(centres, roots, whiteners, equal, jnp.full(parts, _IDLE))
    return jax.tree.map(lambda x: x.astype(points.dtype), mixture)


def refit(mixture: Mixture, points: jax.Array, counts: jax.Array, log_target: jax.Array) -> Mixture:
    """The mixture moved toward points that each stand for `counts` independent draws."""
    return _improve(_reseed(mixture, points, counts, log_target), points, counts)


def _improve(mixture: Mixture, points: jax.Array, counts: jax.Array) -> Mixture:
    """A round of EM, in each component's own units, which keeps thin directions accurate."""
    size, whitened = mixture.size, mixture.whiten(points)
    distances = _squared_length(whitened)
    shares = jax.nn.softmax(mixture.log_terms(distances)[1:], 0)
    held = jnp.concatenate([counts[None], shares * counts])
    pull = held * (mixture.freedom + size) / (mixture.freedom + distances)
    # One imagined draw at the old centre and scale steadies a component that holds nothing.
    total = pull.sum(-1) + 1
    whitened = jnp.where(pull[:, None] > 0, whitened, 0)
    shift = (whitened * pull[:, None]).sum(-1) / total[:, None]
    gaps = (whitened - shift[..., None]) * jnp.sqrt(pull)[:, None]
    scatter = product(gaps, gaps.mT)
    # The old shape counts as two draws for each variable, so that few draws still give a full rank.
    scale = (diagonal(scatter).mean(-1) + 1) / total
    ridge = ((2 * size + 1) * scale)[:, None, None] * jnp.eye(size, dtype=scale.dtype)
    change = jnp.linalg.cholesky((scatter + ridge) / (total + 2 * size)[:, None, None])
    roots = product(mixture.roots, change)
    new = mixture._replace(
        centres=mixture.centres + product(mixture.roots, shift[..., None])[..., 0],
        roots=roots,
        whiteners=inverse(roots),
        log_weights=jnp.log(held.sum(-1) + 1),
    )
    is_sound = jnp.isfinite(new.whiteners + jnp.log(diagonal(roots))[..., None]).all((1, 2))
    return select(is_sound, new, mixture._replace(log_weights=new.log_weights))


def _reseed(
    mixture: Mixture, points: jax.Array, counts: jax.Array, log_target: jax.Array
) -> Mixture:
    """Send an idle component toward the point that is covered worst, which may be a new mode's."""
    distances = mixture.distances(points)
    terms, numbers = mixture.log_terms(distances), jnp.arange(len(distances))
    worst = jnp.argmax(jnp.where(counts > 0, log_target - terms.max(0), -jnp.inf))
    owner = jnp.argmax(jnp.where(numbers > 0, terms[:, worst], -jnp.inf))
    worth = jnp.where((numbers > 0) & (numbers != owner), mixture.worth, jnp.inf)
    seed = jax.tree.map(lambda x: x[owner], mixture)
    # The part of its distance that is noise is taken off (James and Stein, 1961).
    reach = jnp.maximum(1 - mixture.size / distances[owner, worst], 0.3)
    centre = seed.centres + reach * (points[:, worst] - seed.centres)
    seed = seed._replace(centres=centre, worth=jnp.full_like(seed.worth, _IDLE))
    return select((numbers != jnp.argmin(worth)) | (worth.min() >= _IDLE), mixture, seed)


def reweigh(mixture: Mixture, points: jax.Array, counts: jax.Array) -> Mixture:
    """The weights that suit other points best, so that a component fitted to noise gets little."""
    even = mixture._replace(log_weights=jnp.zeros_like(mixture.log_weights))
    terms = even.log_terms(even.distances(points))
    densities, parts = jnp.exp(terms - terms.max(0)), len(terms)

    def improve(_: int, weights: jax.Array) -> jax.Array:
        held = weights * product(densities, counts / product(weights, densities)) + 1e-3
        return held / held.sum()

    weights = lax.fori_loop(0, 4, improve, jax.nn.softmax(mixture.log_weights))
    weights = (1 - parts * _LEAST_WEIGHT) * weights + _LEAST_WEIGHT
    shares = weights[:, None] * densities / product(weights, densities)
    # A component that holds nothing loses its worth slowly: a small mode may yet come back.
    worth = (product(jnp.square(shares), counts) + 0.2 * 0.95 * mixture.worth) / (
        product(shares, counts) + 0.2
    )
    return mixture._replace(log_weights=jnp.log(weights), worth=worth)
