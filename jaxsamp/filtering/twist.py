"""A quadratic guess, for each row, at the log-likelihood of that row and all the later ones.

Newton's method finds the likeliest path of the model's normal parts, each step being a Kalman
smoother. Every observation's quadratic is then fitted over the smoothed spread about that path,
and a backward pass adds them up. Only that last pass is differentiated.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.loops import any_in_batch
from jaxsamp.core.matrices import apply, diagonal, inverse_root, product, root_of, whitening
from jaxsamp.core.trees import (
    PyTree,
    append_row,
    cast_like,
    first_row,
    is_finite,
    prepend_row,
    select,
)
from jaxsamp.distributions import tree
from jaxsamp.distributions.gaussian import Coordinates
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import Row, observation_log_prob

_MOST_ROUNDS, _MOST_CUTS = 25, 16
# Newton's method has arrived when no row's log density is this far from what its step foresaw.
_ARRIVED = 0.02


class Quadratic(NamedTuple):
    """A log density but for its constant, held about a centre so that float32 keeps its digits."""

    centre: Any
    slope: Any
    precision: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        gap = x - self.centre
        return (gap * (self.slope - apply(self.precision, gap) / 2)).sum(-1)

    def times(self, factor: Any) -> "Quadratic":
        return Quadratic(self.centre, factor * self.slope, factor * self.precision)

    def tilt(self, factor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """What this does to the white noise of `mean + factor @ noise`: (shift, gain, root).

        It becomes `shift - gain @ (mean - centre) + root.T @ noise`.
        """
        pulled, identity = (
            product(factor.T, self.precision),
            jnp.eye(len(factor), dtype=factor.dtype),
        )
        root = inverse_root(identity + product(pulled, factor))
        covariance = product(root.T, root)
        return apply(covariance, apply(factor.T, self.slope)), product(covariance, pulled), root


class Twist(NamedTuple):
    """What guides a particle at one row, or at the start."""

    here: Quadratic
    """Of the state, for this row and the later ones."""
    ahead: Quadratic
    """Of the mean of the next transition, for the later rows."""
    next_inputs: PyTree


class _Pass(NamedTuple):
    """One backward pass, and the Markov chain of deviations from the path that it leaves."""

    here: Quadratic
    before: Quadratic
    """`here` integrated over the row's noise, as a function of the transition's mean."""
    offset: jax.Array
    carry_over: jax.Array
    spread: jax.Array
    """A deviation is `offset + carry_over @ previous + spread @ noise`."""


@dataclasses.dataclass(frozen=True)
class Smoother:
    """A model and its data, as functions of a path: a vector for the start and for each row."""

    model: StateSpaceModel
    params: PyTree
    rows: Row
    active: jax.Array
    coordinates: Coordinates
    others: PyTree
    """A state for the start and for each row, which gives the leaves that are not coordinates."""

    def log_fits(self, path: jax.Array) -> jax.Array:
        """The log density of each observation, and zero at the start."""

        def one(x: jax.Array, other: PyTree, row: Row) -> jax.Array:
            state = self.coordinates.put(x, other)
            fit = observation_log_prob(self.model.observation(self.params, state, row.inputs), row)
            return fit[0].astype(x.dtype)

        fits = jax.vmap(one)(path[1:], jax.tree.map(lambda x: x[1:], self.others), self.rows)
        return jnp.pad(jnp.where(self.active, fits, 0), (1, 0))

    def slopes(self, path: jax.Array) -> jax.Array:
        return jax.grad(lambda path: self.log_fits(path).sum())(path)

    def moments(self, path: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and the factor of each state, given the path's one before it."""

        def one(x: jax.Array, other: PyTree, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
            state = self.coordinates.put(x, other)
            moved = self.model.transition(self.params, state, inputs)
            return self.coordinates.moments(moved, state)

        first = self.coordinates.moments(self.model.initial(self.params), first_row(self.others))
        others = jax.tree.map(lambda x: x[:-1], self.others)
        later = jax.vmap(one)(path[:-1], others, self.rows.inputs)
        later = select(self.active, later, (path[1:], 0))
        return prepend_row(first, later)

    def backward(self, seen: Quadratic) -> tuple[_Pass, jax.Array]:
        """Add up the observations' quadratics from the end. Also gives each mean's Jacobian."""
        path, identity = seen.centre, jnp.eye(self.coordinates.size, dtype=seen.centre.dtype)
        jacobians, moments = _row_jacobians(self.moments, path)

        def step(later: Any, given: Any) -> tuple[Any, _Pass]:
            seen, (mean, factor), jacobian = given
            here = Quadratic(seen.centre, seen.slope + later[0], seen.precision + later[1])
            shift, gain, root = here.tilt(factor)
            kept, gap = identity - product(factor, gain), mean - here.centre
            # As a sum of squares, this loses no digits to a sharp observation.
            precision = product(product(kept.T, here.precision), kept) + product(gain.T, gain)
            slope = apply(kept.T, here.slope) - apply(precision, gap)
            offset = apply(kept, gap) + apply(factor, shift)
            chain = offset, product(kept, jacobian), product(factor, root.T)
            earlier = apply(jacobian.T, slope), product(product(jacobian.T, precision), jacobian)
            return earlier, _Pass(here, Quadratic(mean, slope, precision), *chain)

        nothing = jnp.zeros_like(path[0]), jnp.zeros_like(identity)
        return lax.scan(step, nothing, (seen, moments, jacobians), reverse=True)[1], jacobians


def other_leaves(
    model: StateSpaceModel, params: PyTree, rows: Row, first: PyTree, length: int, all_normal: bool
) -> PyTree:
    """States for the start and each row. What is not normal takes one draw of its path."""
    if all_normal:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (length + 1, *x.shape)), first)

    def step(state: PyTree, given: Any) -> tuple[PyTree, PyTree]:
        moved = tree.sample(given[0], model.transition(params, state, given[1]))
        return cast_like(moved, state), state

    keys = jax.random.split(jax.random.key(0), length)
    last, earlier = lax.scan(step, first, (keys, rows.inputs))
    return append_row(earlier, last)


def likeliest_path(smoother: Smoother) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The path, a factor of the smoothed covariance about it, and whether the search arrived."""

    def improve(search: Any) -> Any:
        turn, _, path, _ = search
        curvatures, (slopes, _) = _row_jacobians(lambda x: (smoother.slopes(x), None), path)
        seen = _concave(path, slopes, -curvatures)
        passed, jacobians = smoother.backward(seen)
        steps = lax.scan(
            lambda before, x: (x[0] + apply(x[1], before),) * 2,
            jnp.zeros_like(path[0]),
            (passed.offset, passed.carry_over),
        )[1]
        steps, misfit = _trusted(smoother, seen, passed.before, jacobians, steps)
        return turn + 1, misfit, path + steps, (passed.carry_over, passed.spread)

    start = smoother.moments(jax.vmap(smoother.coordinates.ravel)(smoother.others))
    path, blank = jnp.broadcast_to(start[0][0], start[0].shape), jnp.zeros_like(start[1])
    _, misfit, path, chain = lax.while_loop(
        lambda search: (search[0] < _MOST_ROUNDS) & (search[1] > _ARRIVED),
        improve,
        (0, jnp.asarray(jnp.inf, path.dtype), path, (blank, blank)),
    )

    def widen(before: jax.Array, link: Any) -> tuple[jax.Array, jax.Array]:
        after = product(product(link[0], before), link[0].T) + product(link[1], link[1].T)
        return after, after

    covariances = lax.scan(widen, blank[0], chain)[1]
    return path, jax.vmap(_factor)(path, covariances), misfit <= _ARRIVED


def fitted_twist(smoother: Smoother, path: jax.Array, factors: jax.Array) -> tuple[Twist, Any]:
    """The twist for the start and each row, and whether every observation had a finite slope."""
    # The mean slope and curvature over each row's spread, by the unscented rule.
    arms = math.sqrt(3) * jnp.moveaxis(factors, -1, 0)
    slopes = jax.vmap(smoother.slopes)(path + jnp.concatenate([arms, -arms, 0 * arms[:1]]))
    up, down, middle = jnp.split(slopes, [len(arms), 2 * len(arms)])
    slope = middle[0] + (up + down - 2 * middle).sum(0) / 6
    curvature = product(jnp.moveaxis(down - up, 0, -1), whitening(factors)) / math.sqrt(12)
    moves = diagonal(factors) > 0
    curvature = jnp.where(moves[..., None], curvature, 0)
    passed = smoother.backward(_concave(path, jnp.where(moves, slope, 0), curvature))[0]
    ahead = jax.tree.map(lambda x: jnp.concatenate([x[1:], jnp.zeros_like(x[:1])]), passed.before)
    inputs = jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), smoother.rows.inputs)
    return Twist(passed.here, ahead, inputs), is_finite(slopes)


def _row_jacobians(fn: Any, path: jax.Array) -> tuple[jax.Array, Any]:
    """The Jacobians of `fn(path)[0]`, each row of which rests on one row; and `fn(path)`."""

    def shifted(shift: jax.Array) -> Any:
        return (result := fn(path + shift))[0], result

    return jax.jacfwd(shifted, has_aux=True)(jnp.zeros_like(path[0]))


def _concave(path: jax.Array, slopes: jax.Array, curvatures: jax.Array) -> Quadratic:
    """Each row's quadratic, flat where it would curve upward, and zero if it is not finite."""
    is_sound = jnp.isfinite(slopes).all(-1) & jnp.isfinite(curvatures).all((-2, -1))
    slopes, curvatures = select(is_sound, (slopes, (curvatures + curvatures.mT) / 2), (0, 0))
    size = path.shape[-1]
    if size == 1:
        return Quadratic(path, slopes, jnp.maximum(curvatures, 0))
    held = lax.stop_gradient(curvatures)
    units = jnp.sqrt(jnp.abs(diagonal(held)))
    units = jnp.where(units > 0, units, 1)
    units = units[..., None] * units[..., None, :]
    slack = 64 * size * jnp.finfo(path.dtype).eps * jnp.eye(size, dtype=path.dtype)
    bends_up = jnp.isnan(jax.vmap(root_of)(held / units + slack)).any((-2, -1))

    def excess() -> jax.Array:
        values, vectors = jnp.linalg.eigh(held / units)
        upward = product(vectors * jnp.minimum(values, 0)[..., None, :], vectors.mT)
        return select(bends_up, upward * units, 0)

    flattening = lax.cond(any_in_batch(bends_up.any()), excess, lambda: jnp.zeros_like(held))
    return Quadratic(path, slopes, curvatures - flattening)


def _trusted(
    smoother: Smoother, seen: Quadratic, before: Quadratic, jacobians: jax.Array, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each row's step, cut back until the quadratics hold for it; and the whole steps' misfit."""
    path, fits = seen.centre, smoother.log_fits(seen.centre)
    rounding = 64 * jnp.finfo(path.dtype).eps * jnp.abs(fits)

    def length(gap: jax.Array) -> jax.Array:  # as the next row's transition feels it
        return jnp.pad((gap * apply(before.precision, gap)).sum(-1)[1:], (0, 1))

    def cut(search: Any) -> Any:
        turn, _, steps, first = search
        moved = path + steps
        foreseen, linear = seen(moved), (seen.slope * steps).sum(-1)
        surprise = jnp.where(jnp.isfinite(fits), smoother.log_fits(moved) - fits - foreseen, 0)
        carried = apply(jacobians, jnp.roll(steps, 1, 0))
        bend = length(smoother.moments(moved)[0] - before.centre - carried)
        holds = surprise > -1 - (jnp.abs(linear) + linear - foreseen) / 4
        holds &= bend < 1 + length(carried) / 4
        misfit = jnp.nan_to_num(jnp.abs(surprise) - rounding + bend, nan=jnp.inf).max()
        steps = select(holds, steps, steps / 3)
        return turn + 1, holds.all(), steps, jnp.where(turn == 0, misfit, first)

    start = 0, False, steps, jnp.zeros((), path.dtype)
    _, _, steps, misfit = lax.while_loop(lambda s: (s[0] < _MOST_CUTS) & ~s[1], cut, start)
    # A pass that is not finite will not become so.
    return jnp.nan_to_num(steps), jnp.where(is_finite(steps), misfit, jnp.nan)


def _factor(centre: jax.Array, covariance: jax.Array) -> jax.Array:
    """A factor that is widened enough to take differences along, but zero for what is constant."""
    variances = diagonal(covariance)
    least = jnp.square(64 * jnp.finfo(centre.dtype).eps * centre)
    widened = covariance + jnp.diag(jnp.where(variances > 0, variances * 1e-4 + least, 1))
    return jnp.where(variances > 0, root_of(widened), 0)
