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
from jaxsamp.core.trees import PyTree, first_row, is_finite, select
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
# The probes' distances from the path, in sds.
_RADII = (1.7, 5.0, 15.0, 45.0, 135.0)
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
        is_sure = _is_linear(smoother) and has_arrived & _has_one_mode(smoother, twist, factors)
        is_sure = jnp.logical_and(is_sure, is_smooth & is_sound)
        verdict = lax.cond(
            any_in_batch(is_sound & ~is_sure),
            lambda: _trial(derive(key, 0, 8), plain, resampling, smoother, twist),
            lambda: (jnp.array(False), jnp.zeros((), path.dtype)),
        )
        helps, bias = select(is_sure, (True, 0), verdict)
        return twist, helps & is_sound, bias, is_smooth, path, factors

    try:
        program = Program(fit)
    except (ValueError, TypeError, NotImplementedError):
        # The model has no derivative, as with a callback. A mistake in it raises again in the run.
        return plain, rows
    twist, helps, bias, is_smooth, path, factors = program(lax.stop_gradient(program.captured))

    def last_pass() -> tuple[PyTree, jax.Array]:
        return fitted_twist(smoother, path, factors)[0].here, helps & is_smooth

    here = differentiated_as(twist.here, lambda: zero_gradient_on_failure(last_pass))
    model, rows = twisted(plain, smoother, twist._replace(here=here), helps)
    return dataclasses.replace(model, bias=jnp.where(helps, bias, 0)), rows


def twisted(plain: Filtering, smoother: Smoother, twist: Twist, on: Any) -> tuple[Twisted, Row]:
    """The filter with this twist, which is `on` or off."""
    first, later = first_row(twist), jax.tree.map(lambda x: x[1:], twist)
    strength = jnp.asarray(on, twist.here.centre.dtype)
    given = plain.model, plain.params, None, plain.num_particles
    return Twisted(
        *given, smoother.coordinates, first, strength, jump_guard=plain.jump_guard
    ), smoother.rows._replace(twist=later)


def _smoother(plain: Filtering, rows: Row, active: jax.Array) -> Smoother | None:
    model, params, inputs = plain.model, plain.params, first_row(rows.inputs)
    state = plain.specimen(inputs)
    moved = model.transition(params, state, inputs)
    normals = by_leaf(moved, state)
    coordinates = Coordinates(state, (i for i, x in enumerate(normals) if x is not None))
    if not any(map(as_normal, tree.split(moved)[0])) or coordinates.size > _MOST_COORDINATES:
        return None
    others = other_leaves(model, params, rows, state, len(active), None not in normals)
    return Smoother(model, params, rows, active, coordinates, lax.stop_gradient(others))


def _is_linear(smoother: Smoother) -> bool:
    """Whether the whole state starts normal, and moves linearly with noise that is free of it."""
    state = first_row(smoother.others)
    starts = by_leaf(smoother.model.initial(smoother.params), state)
    if None in starts or len(starts) > len(smoother.coordinates.chosen):
        return False
    mean, factor = degrees(smoother.moments, jax.vmap(smoother.coordinates.ravel)(smoother.others))
    return mean <= AFFINE and factor == CONSTANT


def _has_one_mode(smoother: Smoother, twist: Twist, factors: jax.Array) -> jax.Array:
    """Whether each observation is concave and well fitted, along a line through its centre."""
    path = twist.here.centre
    direction = jnp.cos(jnp.arange(path.size, dtype=path.dtype).reshape(path.shape) ** 1.5)
    direction = apply(factors, direction / jnp.linalg.norm(direction, axis=-1, keepdims=True))
    radii = jnp.array([*(-r for r in _RADII[::-1]), 0, *_RADII], path.dtype)
    probes = path + radii[:, None, None] * direction
    fits = jax.vmap(smoother.log_fits)(probes)
    slopes = jnp.diff(fits, axis=0) / jnp.diff(radii)[:, None]
    slack = 0.01 + 0.05 * (jnp.abs(slopes[1:]) + jnp.abs(slopes[:-1]))
    near = slice(len(_RADII) - 2, len(_RADII) + 3)
    later = jax.vmap(lambda x: twist.ahead(jnp.roll(smoother.moments(x)[0], -1, 0)))(probes[near])
    misfits = fits[near] + later - twist.here(probes[near])
    misfits -= misfits[2]
    excess = jnp.maximum(misfits[0], misfits[4])
    is_close = (jnp.abs(misfits[1:4]) < 1).all() & (excess.max() < _MOST_EXCESS)
    is_close &= excess.sum() < _MEAN_EXCESS * smoother.active.sum()
    return is_close.all() & ~(slopes[1:] > slopes[:-1] + slack).any()


def _trial(
    key: Key, plain: Filtering, resampling: Resampling, smoother: Smoother, twist: Twist
) -> tuple[jax.Array, jax.Array]:
    """Whether the twist helps, and how far low the mass that it misses would leave its estimate."""
    size = max(plain.num_particles, _FEWEST_ON_TRIAL)
    plain, active = dataclasses.replace(plain, num_particles=size), smoother.active
    levels = smoother.log_fits(twist.here.centre)[1:]

    def run(on: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        model, rows = twisted(plain, smoother, twist, on)
        initial_key, noise = engine.draw_noise(derive(key, on), 0, len(active))
        cloud = model.start(initial_key, first_row(rows.inputs))
        audit = {"audit": _Audit(model, levels)}
        run = engine.run(
            model, resampling._replace(in_order=True), cloud, rows, noise, audit, active
        )
        tally, weights = run.carries["audit"], run.last.weights
        value = jnp.where(run.status == 0, jnp.where(active, run.log_gains, 0).sum(), -jnp.inf)
        missed = tally.missed + (weights.normalized * (tally.young + tally.old)).sum()
        return value, jnp.minimum(tally.windows.variance(weights), 100), missed

    (plain_value, value), (plain_variance, variance), (missed, _) = lax.map(run, jnp.arange(2))
    # A bootstrap filter that lies far lower is lost, and what it finds weighs next to nothing.
    lead, doubt = value - plain_value, 3 * jnp.sqrt(jnp.minimum(plain_variance, 1) + variance)
    missed = missed * jnp.exp(-jnp.maximum(lead, 0)) + jnp.maximum(-lead - doubt, 0)
    helps = (1.5 * (variance + missed + missed**2) < plain_variance) | (lead > doubt + missed)
    return helps, missed.astype(levels.dtype)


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
