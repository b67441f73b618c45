"""Newton's method on a noisy log-likelihood, which learns its own units and knows when to stop.

Each round surveys the point, fits the frame to the information, and tries steps of several lengths.
Once nothing is left to gain but noise, the rounds are averaged (Robbins and Monro, 1951).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, derive, fork
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.matrices import apply, diagonal, product
from jaxsamp.core.trees import PyTree, cast_like, is_finite, select, strongly_typed
from jaxsamp.learn.information import Reading, Survey, Surveyor, in_frame, whitening
from jaxsamp.learn.surface import Surface

T = TypeVar("T")

# No probe or step takes a logarithm further than this.
_LONGEST = 1.5
# Nor does a probe take another parameter further than this, in units of its start.
_FURTHEST = 1e8
# A frame fits if the information in it is within this factor of the identity.
_MISFIT = 5
_FIRST_FRAME, _MOST_GROWTH, _MOST_SHRINKAGE, _MOST_SHRINKAGE_IN_NOISE = 0.1, 10, 30, 2
_MOST_BLUR, _CLOSING = 0.06, 0.9
_PATIENCE = 7
# Judging another method's end takes a round for every six of its steps, within these limits.
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 16
_SHORTER, _LONGER = (1 / 16, 1 / 4, 3), (1, 4, 32, 256)


class Search(NamedTuple):
    """Where a search stands."""

    point: jax.Array
    """Where the last round took its `reading`."""
    reading: Reading
    target: jax.Array
    """Where the next will."""
    frame: jax.Array
    survey: Survey
    """The mean of the quiet rounds' surveys, or else the last, in the coordinates of `frame`."""
    num_quiet: Any
    """How many rounds in a row have found nothing to gain."""
    fits: Any
    """Whether the last round's frame fitted the information."""
    patience: Any
    """For how many more rounds the start may be held, while its probes are too short to tell."""
    shortfall: jax.Array
    """How far below the maximum the noise is expected to have left the point."""

    @property
    def noise(self) -> jax.Array:
        """The sd of one estimate of the log-likelihood."""
        return jnp.sqrt(self.survey.variance.sum())

    def has_settled(self, tolerance: float) -> jax.Array:
        """Whether the point is at a maximum, to within about `tolerance`."""
        return (self.num_quiet >= 2) & self.fits & (self.shortfall < tolerance)

    def is_done(self, tolerance: float) -> jax.Array:
        """Whether it has settled, and the information is known well enough."""
        return self.has_settled(tolerance) & (self.survey.blur < _MOST_BLUR)


def begin(surface: Surface, point: jax.Array) -> Search:
    """A search that knows nothing yet."""
    frame = _FIRST_FRAME * surface.by_series(FreeSpace.units)[..., None] * jnp.eye(point.shape[1])
    zeros, zero = jnp.zeros_like(point), jnp.zeros((), point.dtype)
    reading = Reading(zero - jnp.inf, zero, jnp.zeros((), jnp.int32))
    survey = Survey(zeros, 0 * frame, zeros, zeros[:, 0], zeros[0] + 1, zero)
    return strongly_typed(
        Search(point, reading, point, frame, survey, 0, False, _PATIENCE, zero + jnp.inf)
    )


def improve(
    key: Key,
    surface: Surface,
    surveyor: Surveyor,
    old: Search,
    tolerance: Any,
    moves: bool = True,
) -> Search:
    """One round. Unless it `moves`, it only judges the point."""
    survey_key, line_key = fork(key, 2)
    point = target = old.target
    reading, fresh = surveyor(survey_key, surface, point, old.frame)
    # Where one round is too noisy to show that the frame fits, their mean is left to show it. That
    # begins further from the top, so it forgets its first rounds sooner.
    is_noisy = fresh.blur > 1 / _MISFIT
    weight, before = (1 / jnp.maximum((old.num_quiet - n) / (1 + 2 * is_noisy), 1) for n in (0, 1))
    # As the mean of the quiet rounds grows exact, wide probes close in, for the errors' sake.
    nearer = jnp.minimum(old.survey.reach, jnp.maximum(_CLOSING * old.survey.reach, 1))
    reach = jnp.where(fresh.blur > 0, nearer, old.survey.reach)
    reach = jnp.where(old.num_quiet > 0, reach, fresh.reach)
    blur = fresh.blur * jnp.square(fresh.reach / reach).max()
    mean = jax.tree.map(lambda a, b: (1 - weight) * a + weight * b, old.survey, fresh)

    # After this change of frame, the unit is a standard error.
    damped = mean.information / reach / reach[:, None] + _damping(surface, old.frame)
    change, eigenvalues = whitening(surface, damped, _length)
    change /= reach[:, None]
    is_near_one = ((eigenvalues > 1 / _MISFIT) & (eigenvalues < _MISFIT)).all(1)
    fits = is_near_one[0] & (is_near_one[1:].mean() > 0.9)

    waits = (old.patience > 0) & (jnp.abs(eigenvalues).min() < _MISFIT**-2)

    def slope(survey: Survey) -> jax.Array:
        return surface.pool(apply(change.mT, survey.slope))

    gain = surface.total(slope(mean) ** 2) / 2
    by_chance = apply(change.mT**2, mean.slope_variance).sum() / 2
    allowance = 2 * weight * by_chance * (1 + 3 * (2 / surface.space.size) ** 0.5)
    is_quiet = (fits | is_noisy & ~waits) & (gain < tolerance + allowance)
    if moves:
        noise, step = mean.variance.sum() ** 0.5, apply(product(old.frame, change), slope(fresh))
        shift = _linear_step(surface, old.frame, fresh.slope, damped * reach * reach[:, None])
        target, found = _line_search(line_key, surface, point, step, shift, weight, noise)
        target = jnp.where(waits, point, target)
        is_quiet &= found < 2 * tolerance + 5 * noise

    change *= reach
    # A degenerate filter has outliers, which pass for walls and would shrink the frame away.
    most = jnp.where(fresh.variance.max() > 1, _MOST_SHRINKAGE_IN_NOISE, _MOST_SHRINKAGE)
    change *= jnp.maximum(1 / (most * jnp.abs(diagonal(change))), 1)[:, None]
    change = product(change, _alignment(surface, product(old.frame, change)))
    mean = mean._replace(
        slope=apply(change.mT, mean.slope),
        slope_variance=apply(change.mT**2, mean.slope_variance),
        information=in_frame(mean.information, change),
        reach=reach,
        blur=jnp.hypot((1 - weight) * old.survey.blur, weight * blur),
    )
    count, frame = jnp.where(is_quiet, old.num_quiet + 1, 0), product(old.frame, change)
    shortfall = by_chance * before
    new = Search(
        point,
        reading,
        target,
        frame,
        mean,
        count,
        fits,
        jnp.where(waits, old.patience - 1, 0),
        shortfall,
    )
    stuck = old._replace(point=point, reading=reading, num_quiet=0, fits=False)
    return cast_like(select((reading.status == 0) & is_finite((frame, mean)), new, stuck), old)


def second_look(
    surface: Surface, start: jax.Array, search: Search, first: Search, has_ended: jax.Array
) -> tuple[Search, Search]:
    """The search, and its first end. That is blank unless the search has been sent back from it.

    While a mean is far off, a variance or a coefficient may run to the edge of its range, where its
    logarithm has no slope to come back by. Then all that is not yet clear is started again, for
    as long as that does better.
    """
    gaps, probes = jnp.abs(search.point - start), jnp.linalg.norm(search.frame, axis=-1)
    is_stranded = surface.is_bent & (probes > _LONGEST / 2) & (gaps > _LONGEST)
    has_risen = (search.num_quiet > 0) & (
        search.reading.value > first.reading.value + 2 + 3 * search.noise
    )
    is_due = has_ended & is_stranded.any() & ((first.reading.value == -jnp.inf) | has_risen)
    again = begin(surface, jnp.where(is_stranded | (gaps < 4 * probes), start, search.point))
    return select(is_due, (again, search), (search, first))


def better(search: Search, first: Search, tolerance: float) -> Search:
    """The higher of a search's two ends. It has not settled if its second look was cut short."""
    is_worse = search.reading.value < first.reading.value - first.noise
    first = first._replace(num_quiet=jnp.where(search.has_settled(tolerance), first.num_quiet, 0))
    return select(is_worse, first, search)


def repeat(
    key: Key,
    round_of: Callable[[Key, T], T],
    state: T,
    goes_on: Callable[[T], jax.Array],
    most: jax.Array | int,
) -> T:
    """One round, and more for as long as it `goes_on`, up to `most` in all."""

    def is_due(both: tuple[jax.Array, T]) -> jax.Array:
        return (both[0] < most) & ((both[0] == 0) | goes_on(both[1]))

    def one(both: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        return both[0] + 1, round_of(derive(key, both[0]), both[1])

    return lax.while_loop(is_due, one, (jnp.zeros((), int), state))[1]


def judge(
    key: Key, surface: Surface, surveyor: Surveyor, params: PyTree, tolerance: float, num_steps: int
) -> Search:
    """Survey where another method has ended, until the frame fits and the verdict is clear."""

    def round_of(key: Key, state: tuple[Search, Any]) -> tuple[Search, Any]:
        search = improve(key, surface, surveyor, state[0], tolerance, moves=False)
        return search, state[1] + (search.fits & (search.num_quiet == 0))

    def is_unclear(state: tuple[Search, Any]) -> jax.Array:
        search, num_gains_seen = state
        return ~search.is_done(tolerance) & (num_gains_seen < 2) & (search.reading.status == 0)

    start = begin(surface, surface.point(params)), jnp.zeros((), int)
    return repeat(
        key, round_of, start, is_unclear, min(max(num_steps // 6, _FEWEST_ROUNDS), _MOST_ROUNDS)
    )[0]


def _length(eigenvalues: jax.Array) -> jax.Array:
    """Along a direction that curves upward, the step still climbs."""
    return jnp.minimum(jnp.abs(eigenvalues) ** -0.5, _MOST_GROWTH)


def _damping(surface: Surface, frame: jax.Array) -> jax.Array:
    """A little curvature, which keeps the frame finite along a direction that has none."""
    # Rounding sets a floor, beside each parameter's information when the others are held.
    lengths = jnp.abs(frame).max(-1, keepdims=True)
    unit = frame / lengths
    floor = jnp.finfo(frame.dtype).eps * jnp.square(jnp.linalg.inv(unit)).sum(1)[..., None]
    shares = surface.pool(jnp.ones_like(frame[..., 0]))[..., None]
    limits = jnp.where(surface.is_bent, _LONGEST, _FURTHEST * surface.by_series(FreeSpace.units))
    return product(unit.mT, (floor + (lengths / limits[..., None]) ** 2) * unit / shares)


def _alignment(surface: Surface, frame: jax.Array) -> jax.Array:
    """The rotation that brings each axis nearest to a parameter of its own.

    Otherwise one curved ridge would come to bend every probe, and hide the slope of the rest.
    """
    unit = frame / jnp.linalg.norm(frame, axis=-1, keepdims=True)

    def rotation(matrix: jax.Array, kept: jax.Array) -> jax.Array:
        block, identity = kept[:, None] & kept, jnp.eye(len(kept), dtype=frame.dtype)
        left, _, right = jnp.linalg.svd(jnp.where(block, matrix, identity))
        return jnp.where(block, product(left, right).mT, 0)

    return rotation(unit[0], surface.is_shared) + rotation(unit, ~surface.is_shared)


def _linear_step(
    surface: Surface, frame: jax.Array, slope: jax.Array, information: jax.Array
) -> jax.Array:
    """Newton's step with the logarithms held, which takes a far-off mean straight to the data."""
    basis = jnp.where(surface.is_bent, 0, jnp.linalg.inv(frame))
    sizes = surface.pool(jnp.abs(diagonal(in_frame(information, basis)))) ** 0.5
    basis /= jnp.where(sizes > 0, sizes, 1)[:, None]
    change = whitening(
        surface, in_frame(information, basis), lambda x: (jnp.abs(x) + 1e-6) ** -0.5
    )[0]
    change = product(basis, change)
    step = apply(product(frame, change), surface.pool(apply(change.mT, slope)))
    return jnp.where(surface.is_bent, 0, step)


def _line_search(
    key: Key,
    surface: Surface,
    point: jax.Array,
    step: jax.Array,
    shift: jax.Array,
    weight: jax.Array,
    noise: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """`weight` times the step, unless another length is clearly better, and the most gained."""
    limits = jnp.where(surface.is_bent, _LONGEST, jnp.inf)
    short = step / jnp.maximum(jnp.abs(step / limits).max(), 1)
    steps = [*(x * short for x in (weight, 0, *_SHORTER)), step, 8 * step]
    steps += [x * shift for x in _LONGER]
    points = point + jnp.clip(jnp.stack(steps), -limits, limits)
    values = surface.values(derive(key, jnp.zeros(len(points), int)), points).sum(1)
    best = jnp.argmax(values.at[0].add(2.5 * noise))
    return points[jnp.where(values[best] > -jnp.inf, best, 1)], values.max() - values[1]
