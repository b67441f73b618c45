"""Whether to twist a filter, on evidence that is independent of the run that is reported.

A linear transition and log-concave observations leave one mode, which a quadratic can cover. Any
other model gets two trial runs, one twisted and one not. The twist's harm would hide in weights
that are too rare for its own run to show, so the other run's particles look for them.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import differentiated_as, zero_gradient_on_failure
from jaxsamp._jax.indexing import take
from jaxsamp._jax.linearity import AFFINE, CONSTANT, degrees
from jaxsamp._jax.loops import any_in_batch
from jaxsamp._jax.programs import Program
from jaxsamp._jax.random import Key, derive
from jaxsamp.core.matrices import apply
from jaxsamp.core.trees import PyTree, cast_like, first_row, is_finite, is_narrow, select
from jaxsamp.distributions import tree
from jaxsamp.distributions.gaussian import Coordinates, as_normal, by_leaf
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.observations import Row
from jaxsamp.filtering.twist import (
    Quadratic,
    Smoother,
    Twist,
    fitted_twist,
    likeliest_path,
    other_leaves,
)
from jaxsamp.filtering.twisted import Twisted
from jaxsamp.smc import engine
from jaxsamp.smc.genealogy import Windows
from jaxsamp.smc.selection import Resampling

# A twist has a matrix for each row, and its fit takes the cube of this for each.
_MOST_COORDINATES = 64
# The probes' first distances from the path, in sds. The rest go on to where the prior could reach.
_NEAR, _FAR_PROBES, _LEAST_REACH = (1.7, 5.0), 7, 135.0
# At the second, a density may lie this far above its quadratic: on average, and in any row.
# At 6.25, the weights would have no variance.
_MEAN_EXCESS, _MOST_EXCESS = 1.5, 4.0
_FEWEST_ON_TRIAL, _LAG = 128, 8


def look_ahead(
    key: Key, plain: Filtering, resampling: Resampling, rows: Row, active: jax.Array
) -> tuple[Filtering, Row]:
    """The twisted filter and its rows, or the plain ones if the model has nothing to twist."""
    if (smoother := _smoother(plain, rows, active)) is None:
        return plain, rows

    def fit() -> tuple[Twist, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
        path, factors, has_arrived = likeliest_path(smoother)
        twist, is_smooth = fitted_twist(smoother, path, factors)
        is_sound = is_finite((twist.here, twist.ahead))
        here, ahead = (select(is_sound, x, Quadratic(0, 0, 0)) for x in twist[:2])
        twist = twist._replace(here=here, ahead=ahead)
        is_concave, has_one_peak, is_close = _probe(smoother, twist, factors)
        is_sure = is_concave & is_close & has_arrived & is_smooth & is_sound & _is_linear(smoother)
        verdict = lax.cond(
            any_in_batch(is_sound & ~is_sure),
            lambda: _trial(derive(key, 0, 8), plain, resampling, smoother, twist, has_one_peak),
            lambda: (jnp.array(False), jnp.zeros((), path.dtype)),
        )
        helps, unseen = select(is_sure, (True, 0), verdict)
        return twist, helps & is_sound, unseen, is_smooth, path, factors

    try:
        program = Program(fit)
    except (ValueError, TypeError, NotImplementedError):
        # The model has no derivative, as with a callback. A mistake in it raises again in the run.
        return plain, rows
    twist, helps, unseen, is_smooth, path, factors = program(lax.stop_gradient(program.captured))

    def last_pass() -> tuple[PyTree, jax.Array]:
        return fitted_twist(smoother, path, factors)[0].here, helps & is_smooth

    here = differentiated_as(twist.here, lambda: zero_gradient_on_failure(last_pass))
    model, rows = _twisted(plain, smoother, twist._replace(here=here), helps)
    return dataclasses.replace(model, unseen_error=jnp.where(helps, unseen, 0)), rows


def _twisted(plain: Filtering, smoother: Smoother, twist: Twist, on: Any) -> tuple[Twisted, Row]:
    """The filter with this twist, which is `on` or off."""
    first, later = first_row(twist), jax.tree.map(lambda x: x[1:], twist)
    strength = jnp.asarray(on, twist.here.centre.dtype)
    given = plain.model, plain.params, None, plain.num_particles
    return Twisted(
        *given, smoother.coordinates, first, strength, jump_guard=plain.jump_guard
    ), smoother.rows._replace(twist=later)


def twistable(plain: Filtering, inputs: PyTree) -> tuple[Coordinates, bool] | None:
    """The part of the state that a twist could move, if any, and whether that is all of it."""
    state = plain.specimen(inputs)
    moved = plain.model.transition(plain.params, state, inputs)
    normals = by_leaf(moved, state)
    coordinates = Coordinates(state, (i for i, x in enumerate(normals) if x is not None))
    if not any(map(as_normal, tree.split(moved)[0])) or coordinates.size > _MOST_COORDINATES:
        return None
    return None if is_narrow(state) else (coordinates, None not in normals)


def _smoother(plain: Filtering, rows: Row, active: jax.Array) -> Smoother | None:
    model, params, inputs = plain.model, plain.params, first_row(rows.inputs)
    if (found := twistable(plain, inputs)) is None:
        return None
    coordinates, is_whole = found
    first = cast_like(tree.sample(jax.random.key(0), plain.initial()), plain.specimen(inputs))
    others = other_leaves(model, params, rows, first, len(active), is_whole)
    return Smoother(model, params, rows, active, coordinates, lax.stop_gradient(others))


def _is_linear(smoother: Smoother) -> bool:
    """Whether the whole state starts normal, and moves linearly with noise that is free of it."""
    state = first_row(smoother.others)
    starts = by_leaf(smoother.model.initial(smoother.params), state)
    if None in starts or len(starts) > len(smoother.coordinates.chosen):
        return False
    mean, factor = degrees(smoother.moments, jax.vmap(smoother.coordinates.ravel)(smoother.others))
    return mean <= AFFINE and factor == CONSTANT


def _probe(smoother: Smoother, twist: Twist, factors: jax.Array) -> tuple[jax.Array, ...]:
    """Whether the observations are concave, have one peak, and are close to their quadratics.

    Each is probed along one line through its centre.
    """
    path = twist.here.centre
    direction = jnp.cos(jnp.arange(path.size, dtype=path.dtype).reshape(path.shape) ** 1.5)
    direction = apply(factors, direction / jnp.linalg.norm(direction, axis=-1, keepdims=True))
    # Four sds of a random walk with the model's noise.
    walked = jnp.cumsum(jnp.square(smoother.moments(path)[1]).sum(-1), 0)
    spreads = jnp.square(factors).sum(-1)
    reach = (4 * jnp.sqrt(walked / spreads)).max(-1, where=spreads > 0, initial=_LEAST_REACH)
    powers = jnp.arange(1, _FAR_PROBES + 1, dtype=path.dtype)[:, None] / _FAR_PROBES
    radii = jnp.vstack([*(r + 0 * reach for r in _NEAR), _NEAR[1] * (reach / _NEAR[1]) ** powers])
    radii = jnp.vstack([-radii[::-1], 0 * reach, radii])
    probes = path + radii[..., None] * direction
    fits = jax.vmap(smoother.log_fits)(probes)
    gains = jnp.diff(fits, axis=0)
    slopes = gains / jnp.diff(radii, axis=0)
    slack = 0.01 + 0.05 * (jnp.abs(slopes[1:]) + jnp.abs(slopes[:-1]))
    is_concave = ~(slopes[1:] > slopes[:-1] + slack).any()
    has_one_peak = ~((lax.cummin(jnp.nan_to_num(gains)) < -1) & (gains > 1)).any()

    near = slice(_FAR_PROBES, _FAR_PROBES + 5)
    later = jax.vmap(lambda x: twist.ahead(jnp.roll(smoother.moments(x)[0], -1, 0)))(probes[near])
    misfits = fits[near] + later - twist.here(probes[near])
    misfits -= misfits[2]
    excess = jnp.maximum(misfits[0], misfits[4])
    is_close = (jnp.abs(misfits[1:4]) < 1).all() & (excess.max() < _MOST_EXCESS)
    return (
        is_concave,
        has_one_peak,
        is_close & (excess.sum() < _MEAN_EXCESS * smoother.active.sum()),
    )


def _trial(
    key: Key,
    plain: Filtering,
    resampling: Resampling,
    smoother: Smoother,
    twist: Twist,
    has_one_peak: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Whether the twist helps, and the error from the mass that its own run will seldom see."""
    size = max(plain.num_particles, _FEWEST_ON_TRIAL)
    plain, active = dataclasses.replace(plain, num_particles=size), smoother.active
    levels = smoother.log_fits(twist.here.centre)[1:]

    def run(on: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        model, rows = _twisted(plain, smoother, twist, on)
        cloud, noise = model.launch(derive(key, on), rows)
        audit = {"audit": _Audit(model, levels)}
        run = engine.run(
            model, resampling._replace(in_order=True), cloud, rows, noise, audit, active
        )
        tally, weights = run.carries["audit"], run.last.weights
        value = jnp.where(run.status == 0, jnp.where(active, run.log_gains, 0).sum(), -jnp.inf)
        missed = tally.missed + (weights.normalized * (tally.young + tally.old)).sum()
        return value, jnp.minimum(tally.windows.variance(weights), 100), missed

    (plain_value, value), (plain_variance, variance), (missed, _) = lax.map(run, jnp.arange(2))
    lead, doubt = value - plain_value, 3 * jnp.sqrt(jnp.minimum(plain_variance, 1) + variance)
    # A bootstrap filter that lies far lower is lost, and what it finds weighs next to nothing,
    # unless that may be another peak.
    missed *= jnp.exp(-jnp.where(has_one_peak, jnp.maximum(lead, 0), 0))
    missed += jnp.maximum(-lead - doubt, 0)
    # Most runs lie low by that much, and the rare ones that find it add as much again in variance.
    unseen = missed + missed**2
    helps = (1.5 * (variance + unseen) < plain_variance) | (lead > doubt + missed)
    return helps, jnp.sqrt(unseen).astype(levels.dtype)


class _Tally(NamedTuple):
    windows: Windows
    young: jax.Array
    old: jax.Array
    """Each particle's share in what is missed, over the latest rows and over those before."""
    missed: jax.Array
    row: jax.Array


@dataclasses.dataclass(frozen=True)
class _Audit(engine.Collector):
    """Adds up the weight of particles that the twist would hardly ever draw, a few rows later."""

    model: Twisted
    levels: jax.Array
    """Each observation's log density at the centre of its twist."""

    def start(self, cloud: engine.Cloud) -> _Tally:
        zeros = jnp.zeros_like(cloud.weights.log_weights)
        return _Tally(Windows.open(cloud.weights), zeros, zeros, zeros[0], jnp.zeros((), int))

    def update(self, tally: _Tally, step: engine.Step) -> tuple[_Tally, None]:
        model, row, states = self.model, step.row, step.new.particles.state
        surprise = model.weigh(row, states, jnp.zeros_like(tally.old)) - self.levels[tally.row]
        surprise += model.foresee(row.twist.ahead, row.twist, states)
        surprise -= row.twist.here(jax.vmap(model.coordinates.ravel)(states))
        rarity = jnp.exp(jnp.minimum(surprise - math.log(model.num_particles), 0))
        young, old = take((tally.young, tally.old), step.selection.ancestors)
        young += jnp.where(surprise > 2, rarity, 0)
        is_due = tally.row % _LAG == 0
        missed = tally.missed + jnp.where(is_due, (step.new.weights.normalized * old).sum(), 0)
        young, old = select(is_due, (0, young), (young, old))
        windows = tally.windows.advance(step.selection)
        return _Tally(windows, young, old, missed, tally.row + 1), None
