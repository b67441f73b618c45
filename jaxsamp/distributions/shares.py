"""Distributions that share out a whole: the Dirichlet and the multinomial.

Each is that of independent parts given their sum. So its log density is a difference of theirs,
and keeps its digits at any size.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, Shape, derive
from jaxsamp._jax.taint import marked
from jaxsamp.core.arrays import as_floats
from jaxsamp.distributions import count_draws
from jaxsamp.distributions.base import Builtin, is_positive
from jaxsamp.distributions.counts import Poisson, as_total
from jaxsamp.distributions.gamma import Gamma, standard_gamma

# How far from 1 the sum of some shares may be.
_SLACK = 1e-4


class Dirichlet(Builtin):
    """Shares that add up to one along the last axis, with means in proportion to `concentration`.

    A draw is gamma draws (Marsaglia and Tsang, 2000) over their sum.
    """

    concentration: Any

    def __post_init__(self) -> None:
        self._set(concentration=_as_parts(self, self.concentration))

    def _valid(self) -> jax.Array:
        return is_positive(self.concentration).all(-1)

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        draws, log_factors = standard_gamma(key, shape, self.concentration)
        draws *= jnp.exp(log_factors - lax.stop_gradient(log_factors.max(-1, keepdims=True)))
        shares = jnp.maximum(draws / draws.sum(-1, keepdims=True), jnp.finfo(self.dtype).tiny)
        return jnp.where(self._valid()[..., None], shares, jnp.nan)

    def _log_prob(self, x: jax.Array) -> jax.Array:
        _require_categories(self, x)
        total = self.concentration.sum(-1)
        parts = Gamma(self.concentration, total[..., None])
        whole = Gamma(total, total)._log_prob(jnp.ones_like(total))
        return _given_sum(self, x, parts, whole, jnp.abs(x.sum(-1) - 1) <= _SLACK)


class Multinomial(Builtin):
    """How `total_count` trials fall into categories, whose `probs` add up to one on the last axis.

    A draw is exact. Each category takes a binomial share (Hörmann, 1993) of what is left.
    """

    total_count: Any
    probs: Any

    has_rsample = False

    def __post_init__(self) -> None:
        self._set(total_count=as_total(self.total_count), probs=_as_parts(self, self.probs))
        self._require_broadcast()

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes((*self.total_count.shape, 1), self.probs.shape)

    def _valid(self) -> jax.Array:
        is_whole = jnp.abs(self.probs.sum(-1) - 1) <= _SLACK
        return (self.total_count >= 0) & (self.probs >= 0).all(-1) & is_whole

    def _sample(self, key: Key, shape: Shape) -> jax.Array:
        def share(left: jax.Array, category: Any) -> tuple[jax.Array, jax.Array]:
            number, own, later = category
            # Drawing the rarer side keeps the digits of a small chance beside a large one.
            rarer = jnp.minimum(own, later)
            chance = jnp.where(valid & (rarer > 0), rarer / (own + later), 0)
            drawn = count_draws.binomial(derive(key, number), shape[:-1], left, chance)
            taken = jnp.where(own > later, left - drawn, drawn)
            return left - taken, taken

        valid, probs = self._valid(), jnp.moveaxis(lax.stop_gradient(self.probs), -1, 0)
        later = lax.scan(lambda tail, p: (tail + p, tail), probs[-1], probs[:-1], reverse=True)[1]
        total = jnp.broadcast_to(jnp.where(valid, self.total_count, 0), shape[:-1])
        last, counts = lax.scan(share, total, (jnp.arange(len(later)), probs[:-1], later))
        return marked(valid[..., None], jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1))

    def _log_prob(self, x: jax.Array) -> jax.Array:
        _require_categories(self, x)
        total = self.total_count.astype(self.dtype)
        parts = Poisson(total[..., None] * (self.probs / self.probs.sum(-1, keepdims=True)))
        whole = Poisson(total)._log_prob(self.total_count)
        # The sum as integers is exact, and that as floats shows if it has wrapped round.
        adds_up = x.astype(int).sum(-1) == self.total_count
        adds_up &= x.astype(self.dtype).sum(-1) <= 1.5 * total
        return _given_sum(self, x, parts, whole, adds_up)


def _as_parts(owner: Builtin, given: Any) -> jax.Array:
    (parts,) = as_floats(given)
    if parts.shape[-1:] in ((), (0,)):
        raise ValueError(
            f"{type(owner).__name__} needs an axis of categories, and got shape {parts.shape}."
        )
    return parts


def _require_categories(owner: Builtin, x: jax.Array) -> None:
    if x.shape[-1:] != owner.shape[-1:]:
        raise ValueError(
            f"{type(owner).__name__}.log_prob needs a value for each of {owner.shape[-1]} "
            f"categories along the last axis, and got shape {x.shape}."
        )


def _given_sum(
    owner: Dirichlet | Multinomial, x: jax.Array, parts: Builtin, whole: jax.Array, adds_up: Any
) -> jax.Array:
    """The log density of independent `parts`, given a sum whose log density is `whole`."""
    terms = parts._log_prob(x)
    inside = adds_up & (terms > -jnp.inf).all(-1)
    value = jnp.where(inside, terms.sum(-1) - whole, -jnp.inf)
    return jnp.where(owner._valid() & ~jnp.isnan(x).any(-1), value, jnp.nan)
