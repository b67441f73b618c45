"""Metropolis moves that tune themselves from a cloud.

Every proposal is reversible for a mixture that was fitted to the cloud. The longest is a fresh draw
from it, which crosses between modes. The others are Crank-Nicolson steps within one component
(Cotter and others, 2013), down to a short random walk. Each half of the cloud moves by the mixture
of the other half: one fitted to the particles that it moves would bias the evidence.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from jaxsamp._jax.random import Key, derive, normal
from jaxsamp.bayes import mixture as mixtures
from jaxsamp.bayes.mixture import Mixture
from jaxsamp.bayes.particles import Particles, Problem, is_fault
from jaxsamp.core.trees import PyTree, select

KEPT = 4
"""How many states of each chain join the next cloud."""

# The share of a component's scale that a step spans. The first is the fresh draw.
_STEPS = np.array([1, 0.75, 0.4, 0.2, 0.07, 0.015])
_EXPLORING = 0.15
# Kendall's correlation to aim for, between states of a chain that are two apart.
_AIM = 0.2
# About this many chains are enough to measure that.
_WATCHED = 500
# A mixture is fitted to about this many points for each variable, as if there were ten more.
_POINTS = 100


class Tuning(NamedTuple):
    """How the chains of a stage move."""

    mixtures: Mixture
    """One fitted to each half of the cloud."""
    odds: jax.Array
    """How often each of `_STEPS` is taken."""
    thin: jax.Array
    """The moves for each state that is kept, once rounded."""


class Tally(NamedTuple):
    """What happened to each chain."""

    tried: jax.Array
    accepted: jax.Array
    """The sum of the chances of acceptance, for each of `_STEPS`."""
    num_faults: jax.Array
    fault: jax.Array
    """The status of one of the proposals whose density could not be computed."""
    renewal: jax.Array
    """The chance that a new estimate of the likelihood at the chain's start was accepted."""


class Stage(NamedTuple):
    """What the chains of one stage share."""

    key: Key
    tuning: Tuning
    num_rows: jax.Array
    fraction: jax.Array


def first_tuning(free: jax.Array) -> Tuning:
    """The tuning that suits these draws from the prior."""
    both = jax.vmap(mixtures.first_mixture)(_halves(free).mT)
    odds = jnp.asarray(np.square(_STEPS) / np.square(_STEPS).sum(), free.dtype)
    return Tuning(both, _exploring(odds), jnp.full((), 2, free.dtype))


def refit(tuning: Tuning, free: jax.Array, weights: jax.Array, log_target: jax.Array) -> Tuning:
    """The tuning with mixtures that fit this weighted cloud."""
    stride = max(len(free) // (2 * _POINTS * (free.shape[1] + 10)), 1)
    free, weights, log_target = (_halves(x)[:, ::stride] for x in (free, weights, log_target))
    weights = jnp.where(jnp.isnan(free[..., 0]), 0, weights)
    weights = jax.vmap(_favour_peaks)(weights, log_target)
    # The states of a chain are alike, so a draw counts as half of one.
    squares = jnp.maximum(jnp.square(weights).sum(1, keepdims=True), 1e-30)
    counts = weights * weights.sum(1, keepdims=True) / squares / 2
    points = jnp.where(weights[..., None] > 0, free, tuning.mixtures.centres[:, :1]).mT
    both = jax.vmap(mixtures.refit)(tuning.mixtures, points, counts, log_target)
    return tuning._replace(mixtures=jax.vmap(mixtures.reweigh)(both, points[::-1], counts[::-1]))


def _favour_peaks(weights: jax.Array, log_target: jax.Array) -> jax.Array:
    """More weight for the densest points, as in a narrow mode or a funnel's neck.

    They are few, and would get no component, but later stages grow from them. Among the top fifth,
    each tenfold range of ranks gets the same weight.
    """
    count = len(weights) // 5
    places = lax.top_k(jnp.where(weights > 0, log_target, -jnp.inf), count)[1]
    return weights.at[places].multiply((count + 2) / (jnp.arange(count, dtype=weights.dtype) + 3))


def retune(tuning: Tuning, tally: Tally, correlation: jax.Array, most_thin: int) -> Tuning:
    """The steps that went furthest, and enough of them, given how the last stage went."""
    rates = (tally.accepted.sum(0) + 0.1) / (tally.tried.sum(0) + 1)
    progress = jnp.square(rates * jnp.asarray(1 - np.sqrt(1 - _STEPS**2), rates.dtype))
    growth = math.log(_AIM) / jnp.log(jnp.clip(correlation, _AIM**2, _AIM**0.25))
    thin = jnp.clip(jnp.sqrt(tuning.thin * jnp.round(tuning.thin)) * growth, 1, most_thin)
    return tuning._replace(odds=_exploring(progress / progress.sum()), thin=thin)


def _exploring(odds: jax.Array) -> jax.Array:
    return (1 - _EXPLORING) * odds + _EXPLORING / len(odds)


def correlation(tuning: Tuning, starts: Particles, kept: Particles) -> jax.Array:
    """Kendall's correlation at a lag of two states, of the slowest variable or the likelihood."""

    def watched(particles: Particles) -> jax.Array:
        values = jnp.concatenate([particles.free, particles.fit.latest[..., None]], -1)
        halves = _halves(values)[:, :: max(len(values) // _WATCHED, 1)]
        return halves.reshape(-1, *values.shape[1:])

    series = jnp.concatenate([watched(starts)[:, None], watched(kept)], 1)
    # Chains that lie far apart in the cloud are not related.
    shifts = len(series) // 2, len(series) // 3, len(series) // 5
    signs = jnp.stack([jnp.nan_to_num(jnp.sign(series - jnp.roll(series, n, 0))) for n in shifts])
    agreement = signs[:, :, 2:] * signs[:, :, :-2]
    each = agreement.sum((0, 1, 2)) / jnp.maximum(jnp.abs(agreement).sum((0, 1, 2)), 1)
    # A likelihood with a few levels may keep to one, however well the variables mix.
    slowest = each.at[-1].multiply(jnp.abs(agreement[..., -1]).mean()).max()
    # Ranks hardly notice a small part that chains neither enter nor leave. Two kinds matter: a
    # mode, which has a component, and the highest likelihoods, from which later stages grow.
    points = _halves(series[:, ::2, :-1].reshape(-1, series.shape[-1] - 1)).mT
    shares = jax.vmap(Mixture.shares)(jax.tree.map(lambda x: x[::-1], tuning.mixtures), points)
    modes = _persistence(shares.reshape(*shares.shape[:2], len(series) // 2, -1)).max(1).mean()
    heights = series[:, ::2, -1]
    is_top = heights > lax.top_k(heights.ravel(), heights.size // 30 + 2)[0][-1]
    return jnp.max(jnp.array([slowest, modes, _persistence(is_top.astype(heights.dtype))]))


def _persistence(shares: jax.Array) -> jax.Array:
    """Roughly Kendall's correlation of memberships, as (..., chain, state), if many hold them."""
    gaps = jnp.nan_to_num(shares - jnp.nanmean(shares, (-2, -1), keepdims=True))
    lagged = (gaps[..., 1:] * gaps[..., :-1]).mean((-2, -1))
    return 0.7 * lagged / (jnp.square(gaps).mean((-2, -1)) + 1 / shares.shape[-2])


def run_chains(
    problem: Problem, stage: Stage, pairs: tuple[jax.Array, Particles]
) -> tuple[Particles, Tally]:
    """`KEPT` states of each numbered chain. The axes are (pair, half of the cloud, ...)."""
    numbers, particles = jax.tree.map(unpaired, pairs)
    both = jax.tree.map(lambda x: x[::-1], stage.tuning.mixtures)
    thin = jnp.round(stage.tuning.thin).astype(jnp.int32)
    size, dtype = particles.free.shape[1], particles.free.dtype

    def survey(free: jax.Array) -> tuple[jax.Array, jax.Array]:
        distances = jax.vmap(Mixture.distances)(both, _halves(free).mT)
        return distances, logsumexp(jax.vmap(Mixture.log_terms)(both, distances), 1)

    def move(number: jax.Array, carry: PyTree) -> PyTree:
        old, (distances, log_mixture), tally = carry
        keys, filter_keys = (derive(stage.key, 2 * number + i, numbers) for i in range(2))
        length = 2 * size + both.freedom + 6
        noise = _halves(jax.vmap(lambda key: normal(key, (length,), dtype))(keys)).mT
        # Half the sum of two squared normals is exponential.
        log_uniforms = -(jnp.square(noise[:, 0:3]) + jnp.square(noise[:, 3:6])) / 2
        odds = stage.tuning.odds[:, None]
        chosen = jax.vmap(_choose, (None, 0))(odds, jnp.exp(log_uniforms[:, 0]))
        given = _halves(old.free).mT, distances, chosen, jnp.exp(log_uniforms[:, 1]), noise[:, 6:]
        free = jax.vmap(_propose)(both, *given).mT.reshape(old.free.shape)
        is_renewal = problem.is_noisy and number == 0
        free = jnp.where(is_renewal, old.free, free)

        new, status = problem.evaluate(filter_keys, free, stage.num_rows)
        surveyed = survey(free)
        # Differences first, which keeps the digits of a large log-likelihood.
        gaps = [a - b for a, b in zip(_terms(new), _terms(old), strict=True)]
        log_ratio = gaps[0] + gaps[1] + stage.fraction * gaps[2]
        log_ratio += (log_mixture - surveyed[1]).ravel()
        log_ratio = jnp.where(jnp.isnan(log_ratio), -jnp.inf, log_ratio)
        accept, chance = log_uniforms[:, 2].ravel() < log_ratio, jnp.exp(jnp.minimum(log_ratio, 0))

        is_frozen = jnp.isnan(old.free[:, 0])
        tried = chosen.swapaxes(1, 2).reshape(len(free), -1) & ~(is_renewal | is_frozen)[:, None]
        tally = Tally(
            tally.tried + tried,
            tally.accepted + tried * chance[:, None],
            tally.num_faults + is_fault(status),
            jnp.where(is_fault(status), status, tally.fault),
            jnp.where(is_renewal & ~is_frozen, chance, tally.renewal),
        )
        moved = _halves(accept)
        surveyed = (
            jnp.where(moved[:, None], surveyed[0], distances),
            jnp.where(moved, surveyed[1], log_mixture),
        )
        return select(accept, new, old), surveyed, tally

    def keep(carry: PyTree, index: jax.Array) -> tuple[PyTree, Particles]:
        first = jnp.where(index == 0, int(not problem.is_noisy), 1 + index * thin)
        carry = lax.fori_loop(first, 1 + (index + 1) * thin, move, carry)
        return carry, carry[0]

    counts, zeros = jnp.zeros((len(numbers), len(_STEPS)), dtype), jnp.zeros_like(numbers)
    tally = Tally(counts, counts, zeros, zeros, jnp.ones(len(numbers), dtype))
    start: PyTree = particles, survey(particles.free), tally
    (*_, tally), kept = lax.scan(keep, start, jnp.arange(KEPT, dtype=jnp.int32))
    return jax.tree.map(paired, (jax.tree.map(lambda x: x.swapaxes(0, 1), kept), tally))


def _terms(particles: Particles) -> tuple[jax.Array, ...]:
    return particles.log_prior, *particles.fit[:2]


def _propose(
    mixture: Mixture,
    points: jax.Array,
    distances: jax.Array,
    chosen: jax.Array,
    uniform: jax.Array,
    noise: jax.Array,
) -> jax.Array:
    """A step from each point. Given its component and its precision, a t is a normal."""
    size, freedom, is_fresh = mixture.size, mixture.freedom, chosen[0]
    step = (chosen * jnp.asarray(_STEPS[:, None], points.dtype)).sum(0)
    terms = jnp.where(is_fresh, mixture.log_weights[:, None], mixture.log_terms(distances))
    component = _choose(jnp.exp(terms - terms.max(0)), uniform)
    squares = jnp.square(noise[size:])
    chi_squared = squares[:freedom].sum(0) + jnp.where(is_fresh, 0, squares[freedom:].sum(0))
    spread = freedom + jnp.where(component & ~is_fresh, distances, 0).sum(0)
    jumps = mixtures.transform(mixture.roots, noise[:size] * step * jnp.sqrt(spread / chi_squared))
    centres = mixture.centres[..., None]
    proposals = centres + jnp.sqrt(1 - step**2) * (points - centres) + jumps
    return jnp.where(component[:, None], proposals, 0).sum(0)


def _choose(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """For each column, a flag on one row, drawn in proportion to its weight."""
    below, index = jnp.zeros_like(uniform), jnp.zeros(uniform.shape, jnp.int32)
    level = uniform * weights.sum(0)
    for weight in weights[:-1]:
        below += weight
        index += below < level
    return jnp.arange(len(weights))[:, None] == index


def _halves(rows: jax.Array) -> jax.Array:
    return rows.reshape(2, -1, *rows.shape[1:])


def paired(rows: jax.Array) -> jax.Array:
    """Each row of the first half beside one of the second."""
    return _halves(rows).swapaxes(0, 1)


def unpaired(pairs: jax.Array) -> jax.Array:
    """The inverse of `paired`."""
    return pairs.swapaxes(0, 1).reshape(-1, *pairs.shape[2:])
