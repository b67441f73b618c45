"""The slope and the observed information around a point, from filters on either side of it.

A frame is a matrix for each series, whose columns are the offsets of the probes. Everything here is
in its coordinates, which keeps raw units and strong correlations away from the arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._jax.random import Key, derive, fork
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.matrices import diagonal, product
from jaxsamp.core.status import Status, first_failed, first_failure
from jaxsamp.core.trees import PyTree, is_finite, select
from jaxsamp.learn.surface import Surface

# How many filters run at the point itself.
_GRADIENTS, _VALUES = 4, 8
# How much of the information along an axis one row's score may stand for.
_MOST_SHARE = 0.1
# Of many parameters, only some pairs are probed in each survey, so that its cost stays linear.
_PAIRS_AN_AXIS = 3
# How far the products may be from the second differences, in sds of one filter's log-likelihood.
_SLACK = 2.5
_LEAST_REACH = 1.5
# A direction is flat if the data supply less than this share of the curvature that its frame fits.
_FLAT = 0.1


class Reading(NamedTuple):
    """The log-likelihood at a point."""

    value: jax.Array
    error: jax.Array
    status: jax.Array


class Survey(NamedTuple):
    """What the probes show. The first four have a leading axis of series."""

    slope: jax.Array
    information: jax.Array
    slope_variance: jax.Array
    """The Monte Carlo variance of each component of `slope`."""
    variance: jax.Array
    """That of one filter's log-likelihood."""
    reach: jax.Array
    """How many standard errors away each probe should be, to stand clear of the noise."""
    blur: jax.Array
    """The Monte Carlo error of an entry of `information`, if standard errors rest on it."""


Surveyor = Callable[[Key, Surface, jax.Array, jax.Array], tuple[Reading, Survey]]


def from_gradients(
    key: Key, surface: Surface, point: jax.Array, frame: jax.Array
) -> tuple[Reading, Survey]:
    """Central differences of the filter's gradient, with common random numbers."""

    def one(key: Key, index: jax.Array, row: jax.Array) -> PyTree:
        def value(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            found = surface.filter(key, index, row)
            return found.value, found.status

        (found, status), slope = jax.value_and_grad(value, has_aux=True)(row)
        return found, slope, first_failure({Status.DIVERGED: ~jnp.isfinite(slope).all()}, status)

    centre, sides = _probe(key, surface, one, point, frame, _GRADIENTS)
    slopes, (ahead, behind) = (_in_frame(x.details, frame) for x in (centre, sides))
    variance = _moments(slopes, centre.is_sound)[1]
    differences = jnp.moveaxis(behind - ahead, 0, -1) / 2
    noise = jnp.sqrt(_by_kind(surface, surface.pool(variance)))
    reach = jnp.sqrt(jnp.maximum(jnp.clip(12 * noise, 0.0025, 1), 2 * noise))
    information = _where_sound((differences + differences.mT) / 2, sides.is_sound.all(0), reach)
    # Where noise outweighs their bias, the pairs of probes count toward the slope too.
    counted = jnp.concatenate(
        [centre.is_sound, sides.is_sound.all(0) & is_finite((ahead, behind)) & (reach.min() >= 1)]
    )
    slope, variance = _moments(jnp.concatenate([slopes, (ahead + behind) / 2]), counted)
    variance /= jnp.maximum(counted.sum(0), 1)[:, None]
    scatter = _moments(centre.values, centre.is_sound)[1]
    blur = (noise / reach**2).max() / 2**0.5
    is_felt = (centre.details != 0).any(0) | (sides.details != 0).any((0, 1))
    unused = {Status.ZERO_GRADIENT: (surface.pool(is_felt) == 0).any()}
    reading = _reading(centre)
    reading = reading._replace(status=first_failure(unused, reading.status))
    return reading, Survey(slope, information, variance, scatter, reach, blur)


def from_values(
    key: Key, surface: Surface, point: jax.Array, frame: jax.Array
) -> tuple[Reading, Survey]:
    """Differences of the log-likelihood, for a model with no gradient.

    Second differences are noisy. The outer products of each row's score (Berndt, Hall, Hall and
    Hausman, 1974) are not, but match the information only near the maximum of a true model, and
    only if many rows bear on each parameter. So those are used, as far as the first agree.
    """

    def one(key: Key, index: jax.Array, row: jax.Array) -> PyTree:
        found = surface.filter(key, index, row)
        return found.value, jnp.nan_to_num(found.steps), found.status

    (pairs_key, key), size = fork(key, 2), point.shape[1]
    pairs = np.transpose(np.triu_indices(size, 1))
    i, j = jax.random.permutation(pairs_key, pairs)[: _PAIRS_AN_AXIS * size].T
    axes = jnp.concatenate([frame, frame[..., i] + frame[..., j]], -1)
    centre, sides = _probe(key, surface, one, point, axes, _VALUES)
    value, variance = _moments(centre.values, centre.is_sound)
    variance = jnp.maximum(variance, _moments(centre.details, centre.is_sound)[1].sum(-1))
    variances = jnp.broadcast_to(variance[:, None], point.shape)
    noise = jnp.sqrt(_by_kind(surface, surface.pool(variances)))
    reach = jnp.maximum(jnp.minimum(2 * noise, jnp.sqrt(8 * noise)), _LEAST_REACH)

    is_sound = sides.is_sound.all(0)
    differences = select(is_sound, sides.details[0] - sides.details[1], 0)
    scores = jnp.moveaxis(differences[:size], 0, 1) / 2
    shares = jnp.square(scores / reach[:, None]).max(1, keepdims=True)
    outer = product(scores / jnp.maximum(shares / _MOST_SHARE, 1), scores.mT)

    bends = jnp.where(is_sound, 2 * value - sides.values.sum(0), jnp.nan).T
    crossed, own = (bends[:, size:] - bends[:, i] - bends[:, j]) / 2, np.arange(size)
    # Where the model is invalid on one side, that side is taken to be low, but within reach.
    walls = (value[:, None] - reach**2 / surface.pool(jnp.ones_like(point))).T
    ahead, behind = jnp.where(sides.is_sound[:, :size], sides.values[:, :size], walls).mT
    second = jnp.full_like(outer, jnp.nan).at[:, own, own].set(2 * value[:, None] - ahead - behind)
    second = second.at[:, i, j].set(crossed).at[:, j, i].set(crossed)

    def pool(terms: jax.Array) -> jax.Array:
        return jnp.where(surface.is_shared[:, None] & surface.is_shared, terms.sum(0), terms)

    gap, slack = pool(second - outer), _SLACK * jnp.sqrt(pool(variances[..., None] + 0 * outer))
    excess = jnp.nan_to_num(gap - jnp.clip(gap, -slack, slack)) / pool(jnp.ones_like(outer))
    information = _where_sound(outer + excess, sides.is_sound[:, :size].any(0), reach)
    survey = Survey(
        (ahead - behind) / 2, information, variances / 2, variance, reach, jnp.zeros(())
    )
    return _reading(centre), survey


def whitening(
    surface: Surface, information: jax.Array, length: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """A change of frame that gives each eigenvector its `length(eigenvalue)`, and the eigenvalues.

    Each series' specific parameters are eliminated first, which leaves one block for the shared.
    """
    shared, identity = surface.is_shared, jnp.eye(len(surface.is_shared), dtype=information.dtype)

    def root(matrix: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
        block = kept[:, None] & kept
        matrix = jnp.where(block, matrix, identity)
        sizes = jnp.sqrt(jnp.maximum(jnp.abs(diagonal(matrix)), 1))[..., None]
        values, vectors = jnp.linalg.eigh(matrix / sizes / sizes.mT)
        change = product(vectors * length(values)[..., None, :], vectors.mT) / sizes
        return jnp.where(block, change, identity), jnp.linalg.eigvalsh(matrix)

    own, specific = root(information, ~shared)
    coupling = jnp.where(~shared[:, None] & shared, information, 0)
    change = product(identity - product(product(own, own.mT), coupling), own)
    common, values = root(in_frame(information, change).sum(0), shared)
    return product(change, common), jnp.vstack([values, specific])


def in_frame(information: jax.Array, change: jax.Array) -> jax.Array:
    """The information after a change of frame."""
    return product(change.mT, product(information, change))


def standard_errors(surface: Surface, point: jax.Array, frame: jax.Array, survey: Survey) -> PyTree:
    """Each parameter's standard error, or inf if it moves along a direction with no curvature."""
    information, frame = (
        survey.information / survey.reach / survey.reach[:, None],
        frame / survey.reach,
    )

    def errors(flat_length: float) -> PyTree:
        def length(values: jax.Array) -> jax.Array:
            return jnp.where(values > _FLAT + survey.blur, jnp.abs(values) ** -0.5, flat_length)

        axes = product(frame, whitening(surface, information, length)[0])
        return surface.gather(surface.by_series(FreeSpace.errors, point, product(axes, axes.mT)))

    return jax.tree.map(
        lambda a, b: jnp.where(b > 1.2 * a, jnp.inf, a), errors(0), errors(_FLAT**-0.5)
    )


class _Probes(NamedTuple):
    values: jax.Array
    details: jax.Array
    statuses: jax.Array

    @property
    def is_sound(self) -> jax.Array:
        return (self.statuses == 0) & jnp.isfinite(self.values)


def _probe(
    key: Key,
    surface: Surface,
    fn: Callable[..., PyTree],
    point: jax.Array,
    frame: jax.Array,
    repeats: int,
) -> tuple[_Probes, _Probes]:
    """Probes at the point, as (repeat, series), and around it, as (side, axis, series)."""
    size, axes = frame.shape[-1], jnp.moveaxis(frame, -1, 0)
    offsets = jnp.concatenate([jnp.zeros((repeats, *point.shape), point.dtype), axes, -axes])
    numbers = jnp.concatenate([size + jnp.arange(repeats), jnp.arange(2 * size) % size])
    found = surface.probe(fn, derive(key, numbers), point + offsets)
    sides = (x[repeats:].reshape(2, size, *x.shape[1:]) for x in found)
    return _Probes(*(x[:repeats] for x in found)), _Probes(*sides)


def _in_frame(slopes: jax.Array, frame: jax.Array) -> jax.Array:
    return product(slopes[..., None, :], frame)[..., 0, :]


def _moments(repeats: jax.Array, is_sound: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance of the repeats that are sound."""
    kept = select(is_sound, jnp.ones_like(repeats, bool), False)
    count = kept.sum(0)
    mean = repeats.sum(0, where=kept) / jnp.maximum(count, 1)
    return mean, jnp.square(repeats - mean).sum(0, where=kept) / jnp.maximum(count - 1, 1)


def _by_kind(surface: Surface, pooled: jax.Array) -> jax.Array:
    """For each column, the mean over all the shared parameters, or over all the specific ones."""
    means, shared = pooled.mean(0), surface.is_shared
    return jnp.where(shared, means.mean(where=shared), means.mean(where=~shared))


def _where_sound(information: jax.Array, is_sound: jax.Array, reach: jax.Array) -> jax.Array:
    """An axis that could not be probed is taken to be four times too long."""
    is_sound = is_sound.T & jnp.isfinite(diagonal(information))
    return jnp.where(is_sound[..., None] & is_sound[:, None], information, jnp.diag(16 * reach**2))


def _reading(centre: _Probes) -> Reading:
    """The log of the mean likelihood, its jackknife error, and any failure of nearly all repeats.

    Each series is averaged on its own, which is far less noisy (Bretó, Ionides and King, 2020).
    """
    values, count = centre.values, len(centre.values)
    others = jax.nn.logsumexp(jnp.where(jnp.eye(count, dtype=bool)[..., None], -jnp.inf, values), 1)
    value = (jax.nn.logsumexp(values, 0) - jnp.log(count)).sum()
    causes = first_failure({Status.DIVERGED: True}, centre.statuses.max(0))
    status = first_failed(jnp.where(centre.is_sound.sum(0) < 2, causes, 0))[0]
    return Reading(value, jnp.sqrt((count - 1) * others.var(0).sum()), status)
