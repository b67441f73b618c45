"""The stages of a waste-free sampler (Dau and Chopin, 2022), from the prior to the posterior.

The cloud takes in rows of the likelihood until its weights are uneven, and the last of them only
in part. Then a quarter as many particles are resampled, and each starts a chain, whose states are
the next cloud. Nothing here runs the user's code but `begin` and `look_ahead`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.chunks import chunk_limit
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, derive, fork, split_key
from jaxsamp.bayes import moves
from jaxsamp.bayes.ancestry import Ancestry
from jaxsamp.bayes.moves import KEPT, Stage, Tally, Tuning
from jaxsamp.bayes.particles import Fit, Pace, Particles, Problem, is_fault
from jaxsamp.core.status import Status, either, first_failure
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, is_invalid, select, strongly_typed
from jaxsamp.mcmc.kernel import MOST_INVALID
from jaxsamp.weights.logspace import failure_of, normalize
from jaxsamp.weights.resampling import ancestors, resampling_noise

# The most rows that are taken in at once, and the most stages that one row may have.
_BLOCK, _MOST_STAGES = 32, 5000
# The chains have forgotten their starts if their correlation is below this.
_MIXED = 0.35
# A stage is degenerate with fewer effective draws, fewer families or less acceptance than these.
_FEWEST_DRAWS, _FEWEST_FAMILIES, _LEAST_ACCEPTANCE = 10, 4, 0.02
# A new estimate of the likelihood is accepted this often when its log has an sd of 2.3.
_LEAST_RENEWAL = 0.1


class Progress(NamedTuple):
    """Where a run stands."""

    num_rows: jax.Array
    fraction: jax.Array
    """How much of the last of those rows has been taken in."""
    num_stages: jax.Array
    is_due: jax.Array
    """Whether the particles have to move before they take in more."""
    is_done: jax.Array
    renewal: jax.Array
    """How often the last stage accepted a new estimate of the likelihood at the same place."""
    status: jax.Array
    """A hard failure, or OK."""


class Run(Struct):
    """A sampler between two of its steps."""

    key: Key
    particles: Particles
    log_weights: jax.Array
    """They are normalised."""
    log_gains: jax.Array
    """The log evidence of each row, given the earlier ones."""
    tuning: Tuning
    ancestry: Ancestry
    progress: Progress
    block: jax.Array
    """How many rows to try next."""
    row_stages: jax.Array
    degenerate_at: jax.Array
    """The first row at which a stage was degenerate, or -1."""
    chunk_size: int = static()
    pace: Pace = static()

    def key_for(self, purpose: int) -> Key:
        return derive(self.key, self.progress.num_stages, purpose)

    def advanced(self, **fields: Any) -> "Run":
        return self._replace(progress=self.progress._replace(**fields))


@compiled
def begin(key: Key, problem: Problem, *, size: int) -> Run:
    """At least `size` draws from the prior, before any row."""
    num_chains = 2 * math.ceil(size / (2 * KEPT))
    size, (key, prior_key, start_key) = KEPT * num_chains, fork(key, 3)
    positions, free, inside = problem.prior.draw(prior_key, size)
    keys, zeros = split_key(start_key, size), jnp.zeros(size, free.dtype)
    fit = Fit(zeros, zeros, problem.start(keys, positions))
    particles = Particles(positions, free, jax.vmap(problem.prior.locate)(free)[1], fit)
    weights = normalize(jnp.where(inside, zeros, -jnp.inf))
    causes = {
        Status.INVALID_DRAW: is_invalid(positions),
        Status.INVALID_DENSITY: jnp.isnan(particles.log_prior).mean() > MOST_INVALID,
        Status.BAD_START: ~inside.any(),
    }
    zero, no = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
    one = jax.tree.map(lambda x: x[:1], (keys, positions, fit.memory))
    run = Run(
        key=key,
        particles=particles,
        log_weights=weights.log_normalized,
        log_gains=jnp.zeros(problem.num_rows, free.dtype),
        tuning=moves.first_tuning(free),
        ancestry=Ancestry.of(num_chains, zeros[0]).weighed(1 / size - weights.normalized),
        progress=Progress(zero, zeros[0] + 1, zero, no, no, zeros[0] + 1, first_failure(causes)),
        block=zero + 1,
        row_stages=zero,
        degenerate_at=zero - 1,
        chunk_size=chunk_limit(lambda: problem.step(one[0], one[1], one[2], 0)),
        pace=problem.pace,
    )
    return strongly_typed(run._replace(key=None))._replace(key=key)


def look_ahead(problem: Problem, shared: PyTree, rows: PyTree) -> tuple[PyTree, jax.Array]:
    """For numbered particles, the memory after a block of rows, and each row's log-likelihood."""
    (key, num_stages, first, block), (numbers, positions, memory) = shared, rows
    keys = derive(derive(key, num_stages, 3), numbers)

    def step(index: jax.Array, carry: PyTree) -> PyTree:
        memory, gain = problem.step(keys, positions, carry[0], first + index)
        return memory, carry[1].at[index].set(gain.astype(gains.dtype))

    gains = jnp.zeros((min(_BLOCK, problem.num_rows), len(numbers)))
    memory, gains = lax.fori_loop(0, block, step, (memory, gains))
    return memory, gains.T


@compiled
def take_rows(run: Run, memory: PyTree, gains: jax.Array) -> Run:
    """Take in a block of rows, or ask for a shorter one if the weights turn uneven too soon."""
    done, total, offsets = run.progress.num_rows, len(run.log_gains), jnp.arange(gains.shape[1])
    statuses = failure_of(gains.T)
    gains = jnp.where(statuses == 0, gains.T, -jnp.inf).astype(run.log_weights.dtype)
    sums = jnp.cumsum(jnp.concatenate([jnp.zeros_like(gains[:1]), gains]), 0)
    weights = jax.vmap(normalize)(run.log_weights + sums)
    before = jax.vmap(lambda x: x.normalized)(weights)[:-1]
    faults = (before * is_fault(statuses)).sum(1)
    is_low = ~jax.vmap(lambda x: run.pace.allows(x, len(run.log_weights)))(weights)[1:]
    last = jnp.argmax(is_low | (faults > MOST_INVALID) | (offsets == run.block - 1)).astype(
        jnp.int32
    )

    totals = jax.vmap(lambda x: x.log_total)(weights)
    places = jnp.where(offsets < last, done + offsets, total)
    fit = run.particles.fit
    fit = Fit(fit.earlier + fit.latest + sums[last], gains[last], memory)
    fault = statuses[last, jnp.argmax(before[last] * is_fault(statuses[last]))]
    done += run.block
    taken = run._replace(
        particles=run.particles._replace(fit=fit),
        log_weights=run.log_weights + sums[last] - totals[last],
        log_gains=run.log_gains.at[places].set(jnp.diff(totals), mode="drop"),
        block=jnp.clip(done // 8, 1, jnp.clip(total - done, 1, gains.shape[0])),
        row_stages=jnp.zeros_like(run.row_stages),
    ).advanced(
        num_rows=done,
        fraction=jnp.zeros_like(run.progress.fraction),
        status=jnp.where(faults[last] > MOST_INVALID, fault, 0),
    )
    return select(last == run.block - 1, _temper(taken), run._replace(block=last + 1))


def _temper(run: Run) -> Run:
    """Take in as much more of the last row as the pace allows, among those that it leaves alive."""
    progress, latest = run.progress, run.particles.fit.latest
    is_alive = (run.log_weights > -jnp.inf) & (latest > -jnp.inf)
    peak = jnp.where(is_alive, latest, -jnp.inf).max()
    rest = 1 - progress.fraction

    def weigh(step: jax.Array) -> Any:
        return normalize(jnp.where(is_alive, run.log_weights + step * (latest - peak), -jnp.inf))

    def is_enough(step: jax.Array) -> jax.Array:
        return run.pace.allows(weigh(step), is_alive.sum())

    def bisect(_: int, bounds: PyTree) -> PyTree:
        middle = (bounds[0] + bounds[1]) / 2
        return select(is_enough(jnp.exp(middle)), (middle, bounds[1]), (bounds[0], middle))

    # The search is over the step's logarithm, since under a vague prior the first ones are minute.
    limits = jnp.finfo(rest.dtype)
    least = jnp.log(jnp.maximum(4 * limits.eps * progress.fraction, limits.tiny / limits.eps))
    step = jnp.exp(lax.fori_loop(0, 14, bisect, (least, jnp.fmax(jnp.log(rest), least)))[0])
    is_whole = is_enough(rest) | (run.row_stages >= _MOST_STAGES)
    fraction = jnp.where(is_whole, 1, jnp.minimum(progress.fraction + step, 1))
    step = fraction - progress.fraction
    weights = weigh(step)
    gain = weights.log_total + step * peak
    is_last = progress.num_rows == len(run.log_gains)
    return run._replace(
        log_weights=weights.log_normalized,
        log_gains=run.log_gains.at[progress.num_rows - 1].add(gain),
    ).advanced(
        fraction=fraction,
        is_due=(fraction < 1) | is_last | (weights.ess < run.pace.ess_share * len(latest)),
        status=either(progress.status, weights.status),
    )


@compiled
def resample(run: Run) -> tuple[Run, Stage, tuple[jax.Array, Particles]]:
    """Fit the moves to the cloud, and choose the numbered starts of the chains, in pairs."""
    particles, progress, weights = run.particles, run.progress, normalize(run.log_weights)
    size = len(run.log_weights)
    log_target = particles.log_target(progress.fraction)
    tuning = moves.refit(run.tuning, particles.free, weights.normalized, log_target)
    noise = resampling_noise(run.key_for(0), run.key_for(1))
    parents = ancestors("systematic", noise, weights, size // KEPT)
    ancestry = run.ancestry.weighed(weights.normalized - 1 / size)
    ancestry = ancestry._replace(families=take(ancestry.families, parents // KEPT))
    is_few = (weights.ess < _FEWEST_DRAWS) | (ancestry.number < _FEWEST_FAMILIES)
    starts = jnp.arange(len(parents), dtype=jnp.int32), take(particles, parents)
    return (
        _doubted(run, is_few)._replace(tuning=tuning, ancestry=ancestry),
        Stage(run.key_for(2), tuning, progress.num_rows, progress.fraction),
        jax.tree.map(moves.paired, starts),
    )


@compiled
def take_chains(run: Run, starts: Particles, kept: Particles, tally: Tally) -> Run:
    """Make the chains' states the cloud, learn from how they moved, and take in more of the row."""
    starts, kept, tally = jax.tree.map(moves.unpaired, (starts, kept, tally))
    progress, correlation = run.progress, moves.correlation(run.tuning, starts, kept)
    num_tried, renewal = tally.tried.sum(), tally.renewal.mean()
    is_stuck = (tally.accepted.sum() < _LEAST_ACCEPTANCE * num_tried) | (renewal < _LEAST_RENEWAL)
    is_faulty = tally.num_faults.sum() > MOST_INVALID * num_tried
    is_done = (progress.num_rows == len(run.log_gains)) & (progress.fraction == 1)
    moved = _doubted(run, is_stuck)._replace(
        particles=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), kept),
        log_weights=jnp.full_like(run.log_weights, -math.log(len(run.log_weights))),
        tuning=moves.retune(run.tuning, tally, correlation, run.pace.most_thin),
        ancestry=run.ancestry.refounded((correlation < _MIXED) & ~is_done),
        row_stages=run.row_stages + 1,
    )
    moved = moved.advanced(
        num_stages=progress.num_stages + 1,
        is_done=is_done,
        renewal=renewal,
        status=jnp.where(is_faulty, tally.fault.max(), 0),
    )
    return _temper(moved)


def _doubted(run: Run, is_degenerate: jax.Array) -> Run:
    is_first = is_degenerate & (run.degenerate_at < 0)
    return run._replace(
        degenerate_at=jnp.where(is_first, run.progress.num_rows - 1, run.degenerate_at)
    )
