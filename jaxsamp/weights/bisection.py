"""Quantiles of a weighted sample by bisection, for loops in which a sort would cost the most."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri

from jaxsamp._jax.loops import if_any
from jaxsamp.core.arrays import promote
from jaxsamp.core.trees import first_row, is_float, select
from jaxsamp.weights.logspace import Weights

# The share of a level's Monte Carlo error that the search may leave.
_TOLERANCE = 0.1
# A round ends by shrinking the bracket to the samples in it, which settles ties and long tails.
_CUTS, _MOST_ROUNDS = 12, 256
# Its first cuts go where the quantile would be if the samples were normal. The rest halve.
_GUESSES = 5


class _Bracket(NamedTuple):
    """For each level, the interval (floor, ceiling] that holds its quantile."""

    floor: jax.Array
    ceiling: jax.Array
    below: jax.Array
    """The weight up to the floor."""
    up_to: jax.Array
    """The weight up to the ceiling."""


def rough_quantiles(weights: Weights, values: jax.Array, levels: jax.Array) -> jax.Array:
    """A sample at each level, to well within its Monte Carlo error, as (level, ...).

    `values` have the samples on their leading axis. Levels lie inside (0, 1).
    """
    spacing, values = 0 if is_float(values) else 1, promote(values)
    top, mass = jnp.finfo(values.dtype).max, weights.normalized
    samples = jnp.moveaxis(jnp.clip(values, -top, top), 0, -1)
    levels = levels.astype(mass.dtype).reshape(-1, *(1,) * (values.ndim - 1))
    slack = _TOLERANCE * jnp.sqrt(levels * (1 - levels) / weights.ess)
    edge = 0.4 / len(values)

    def ends(bracket: _Bracket) -> tuple[jax.Array, jax.Array]:
        above, under = samples > bracket.floor[..., None], samples <= bracket.ceiling[..., None]
        return (
            jnp.where(above & (mass > 0), samples, top).min(-1),
            jnp.where(under & (mass > 0), samples, -top).max(-1),
        )

    def is_heavy(bracket: _Bracket) -> jax.Array:
        return jnp.minimum(levels - bracket.below, bracket.up_to - levels) > slack

    def score(share: jax.Array) -> jax.Array:
        return ndtri(jnp.clip(share, edge, 1 - edge))

    def narrow(state: tuple) -> tuple:
        count, bracket, least, most = state

        def cut(turn: tuple[int, _Bracket]) -> tuple[int, _Bracket]:
            done, old = turn
            low, high = jnp.maximum(old.floor, least), jnp.minimum(old.ceiling, most)
            share = (score(levels) - score(old.below)) / (score(old.up_to) - score(old.below))
            share = jnp.where((done < _GUESSES) & (share > 0) & (share < 1), share, 0.5)
            middle = (low * (1 - share) + high * share).astype(low.dtype)
            if spacing:
                middle = jnp.maximum(jnp.floor(middle), old.floor + 1)
            middle = jnp.where(middle < high, jnp.maximum(middle, low), low)
            found = jnp.where(samples <= middle[..., None], mass, 0).sum(-1)
            lower = old._replace(ceiling=middle, up_to=found)
            upper = old._replace(floor=middle, below=found)
            is_lower = (found >= levels) | (middle >= most)
            return done + 1, select(is_lower, lower, upper)

        def goes_on(turn: tuple[int, _Bracket]) -> jax.Array:
            done, old = turn
            width = jnp.minimum(old.ceiling, most) - jnp.maximum(old.floor, least - spacing)
            return (done == 0) | (done < _CUTS) & (is_heavy(old) & (width > spacing)).any()

        bracket = lax.while_loop(goes_on, cut, (0, bracket))[1]
        if not spacing:
            return count + 1, bracket, *ends(bracket)
        # A bracket that holds one whole number needs no search for its ends.
        last = jnp.minimum(bracket.ceiling, most)
        is_single = (last - jnp.maximum(bracket.floor, least - 1) == 1).all()
        found = if_any(~is_single, lambda: ends(bracket), (last, last))
        return count + 1, bracket, *found

    def is_open(state: tuple) -> jax.Array:
        count, bracket, least, most = state
        return ((least < most) & is_heavy(bracket)).any() & (count < _MOST_ROUNDS)

    shape = len(levels), *values.shape[1:]
    far, none = jnp.full(shape, jnp.inf, values.dtype), jnp.zeros(shape, mass.dtype)
    whole = _Bracket(-far, far, none, none + 1)
    least, most = (jnp.broadcast_to(x, shape) for x in ends(first_row(whole)))
    _, bracket, least, most = lax.while_loop(is_open, narrow, (0, whole, least, most))
    return jnp.where(levels - bracket.below < bracket.up_to - levels, least, most)
