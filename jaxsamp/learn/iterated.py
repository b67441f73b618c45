"""Iterated filtering (IF2), with a walk that is fitted to the data by unperturbed filters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.loops import if_any
from jaxsamp._jax.random import Key, fork, split_key
from jaxsamp.core.arrays import as_lengths
from jaxsamp.core.status import Status
from jaxsamp.core.trees import PyTree, cast_like, select
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.panel import as_panel
from jaxsamp.filtering.settings import as_filter
from jaxsamp.learn import newton
from jaxsamp.learn.approach import approach
from jaxsamp.learn.filter_fit import MOST_NOISE, FilterFit, FilterMethod
from jaxsamp.learn.information import from_values
from jaxsamp.learn.loop import FitState, Step, Trace, run
from jaxsamp.learn.surface import Surface
from jaxsamp.learn.swarm import Swarm, gathered, sweep
from jaxsamp.weights.resampling import Resampler

# The gain in log-likelihood below which a fit stops, and the most that an OK fit may see.
_AIM, _TOLERANCE = 0.3, 1.0
# Over one pass the walk spreads this many standard errors, but no further than this in a logarithm.
_HOT, _COLD, _WIDEST = 4.0, 0.5, 0.6
# It halves at each review with no gain, which goes on being counted once the walk is cold.
_STALLED = _COLD / 4
_PASSES_A_REVIEW = 4
_ROUNDS, _ROUNDS_AT_THE_ENDS = 4, 16
# A user's walk ends at this share of its first size, and this share of its passes is averaged.
_COOLING, _AVERAGED = 0.04, 0.1


def iterated_filtering(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    constraints: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    num_steps: int = 100,
    step_size: PyTree = None,
    progress: bool = False,
) -> FilterFit:
    """Maximise the likelihood by IF2 (Ionides and others, 2015), which suits simulators.

    Every fourth pass, unperturbed filters check the swarm's progress, fit the walk to the
    information in the data, and take Newton steps. The fit stops once they show nothing left to
    gain, and is `NOT_SETTLED` if they never do. The trace's objective is the log-likelihood of the
    perturbed model. A `Panel` gets panel iterated filtering (Bretó, Ionides and King, 2020).

    Args:
        observations: those of one series, or a `Panel`.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
        num_steps: the most passes over the data.
        step_size: for plain IF2, the walk's sd for each row of the first pass, on the
            unconstrained scale, as a number or a pytree prefix. It cools 25-fold over all of the
            passes, and unperturbed filters only judge the end.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    params, panel = as_panel(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    given = params, constraints, num_steps, settings, panel
    if step_size is None:
        return run(key, _Guided(*given), progress)
    return run(key, _Plain(*given, as_lengths(step_size, "step_size")), progress)


class _Plain(FilterMethod):
    """The carry is the swarm."""

    step_size: PyTree

    tolerance = _TOLERANCE

    def begin(self, key: Key) -> Swarm:
        surface = self.surface
        sizes = surface.by_series(lambda space: space.per_coordinate(self.step_size))
        return gathered(surface.point(self.space.position), sizes, self.settings.num_particles)

    def advance(self, key: Key, number: jax.Array, params: PyTree, swarm: Swarm) -> Step:
        surface, sds = (
            self.surface,
            jnp.full_like(swarm.mean, _COOLING ** (number / self.num_steps)),
        )
        swarm, value, status = sweep(key, surface, swarm, sds)
        return Step(surface.params(swarm.mean), swarm, value, status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: Any) -> FilterFit:
        surface, (judge_key, start_key) = self.surface, fork(key, 2)
        params = self.average(end, trace, _AVERAGED)
        search = newton.judge(judge_key, surface, from_values, params, _TOLERANCE, self.num_steps)
        at_start = self.panel.estimate(start_key, self.settings, self.space.position)[0]
        return self.conclude(end, trace, search, self.num_steps, at_start)


class _Progress(NamedTuple):
    start: jax.Array
    search: newton.Search
    first: newton.Search
    swarm: Swarm
    heat: jax.Array
    level: jax.Array
    """The log-likelihood at the last review."""
    at_start: jax.Array
    num_steps: Any

    @property
    def is_done(self) -> jax.Array:
        return (self.heat <= _COLD) & self.search.is_done(_AIM)


class _Guided(FilterMethod):
    tolerance = _TOLERANCE

    def begin(self, key: Key) -> _Progress:
        surface = self.surface
        start = approach(key, surface, surface.point(self.space.position))
        search = newton.begin(surface, start)
        swarm = gathered(search.point, search.frame, self.settings.num_particles)
        unknown = search.reading.value
        heat = jnp.full_like(unknown, _HOT)
        return _Progress(start, search, search, swarm, heat, unknown, unknown, 0)

    def advance(self, key: Key, number: jax.Array, params: PyTree, old: _Progress) -> Step:
        surface, (review_key, sweep_key) = self.surface, fork(key, 2)
        is_last = number == self.num_steps - 1
        is_due = ~old.is_done & ((number % _PASSES_A_REVIEW == 0) | is_last)
        new = if_any(
            is_due,
            lambda: select(is_due, _review(review_key, surface, old, number, is_last), old),
            old,
        )
        goes_on = ~new.is_done & ~is_last

        def swept() -> tuple[Swarm, jax.Array]:
            lengths = self.panel.num_rows
            lengths = (
                jnp.full(self.panel.shape[:1], self.panel.shape[1]) if lengths is None else lengths
            )
            sds = surface.pool(lengths[:, None] * jnp.ones_like(new.swarm.mean)) ** -0.5
            swarm, value, status = sweep(sweep_key, surface, new.swarm, sds)
            # A walk that strays where the model is invalid is dropped.
            return select(goes_on, (select(status == 0, swarm, new.swarm), value), idle)

        idle = new.swarm, new.search.reading.value
        swarm, value = if_any(goes_on, swept, idle)
        status = new.search.reading.status
        status = jnp.where(status == Status.ZERO_WEIGHTS.value, 0, status)
        new = new._replace(swarm=swarm, num_steps=new.num_steps + ~old.is_done)
        return Step(surface.params(swarm.mean), new, value, status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: Any) -> FilterFit:
        search = newton.better(end.carry.search, end.carry.first, _TOLERANCE)
        return self.conclude(end, trace, search, end.carry.num_steps, end.carry.at_start)


def _review(
    key: Key, surface: Surface, old: _Progress, number: jax.Array, is_last: jax.Array
) -> _Progress:
    """Follow the swarm unless it has done harm, refit the frame there, and cool if it is level."""
    judge_key, rounds_key = fork(key, 2)
    search, margin = old.search, 1 + 3 * old.search.noise
    points = jnp.stack([search.target, old.swarm.mean])
    before, after = surface.values(split_key(judge_key, 2), points).sum(1)
    # A cold swarm has to do better, or it would undo the averaging of the last rounds.
    follows = after >= before + jnp.where((old.heat <= _COLD) | is_last, margin, -margin)
    search = select(follows, search._replace(target=old.swarm.mean, num_quiet=0), search)
    level = jnp.maximum(before, after)
    has_gained = level >= old.level + margin
    # Where the filter degenerates, its noise can shrink the frame to nothing. That starts anew.
    is_lost = ~has_gained & ~search.fits & (search.survey.variance.max() > MOST_NOISE**2)
    search = select(is_lost, newton.begin(surface, search.target), search)
    heat = jnp.where(has_gained | is_lost, old.heat, old.heat / 2)
    heat = jnp.where(is_last, _COLD, heat)

    def round_of(key: Key, ends: Any) -> Any:
        search = newton.improve(key, surface, from_values, ends[0], _AIM)
        has_ended = search.is_done(_AIM) | (heat <= _STALLED)
        return newton.second_look(surface, old.start, search, ends[1], has_ended)

    def goes_on(ends: Any) -> jax.Array:
        is_ready = jnp.where(heat <= _COLD, ends[0].is_done(_AIM), ends[0].fits)
        return ~is_ready & (ends[0].reading.status == 0)

    most = jnp.where((number == 0) | is_last, _ROUNDS_AT_THE_ENDS, _ROUNDS)
    search, first = newton.repeat(rounds_key, round_of, (search, old.first), goes_on, most)
    axes = jnp.maximum(heat, _COLD) * search.frame / search.survey.reach
    widths = jnp.abs(axes).max((0, 1), where=surface.is_bent[:, None], initial=_WIDEST)
    swarm = gathered(search.target, axes * _WIDEST / widths, surface.settings.num_particles)
    at_start = jnp.where(number == 0, jnp.minimum(before, after), old.at_start)
    new = _Progress(old.start, search, first, swarm, heat, level, at_start, old.num_steps)
    return cast_like(new, old)
