"""The route that a filter's derivative takes: through a draw, or by the score of its density.

A derivative through the draws is steady only where the noise is small beside the cloud. Any other
normal component takes a score term, averaged over two parents that could have given it, so that
the early rows' terms do not rest on a few lines of descent (Olsson and Westerborn, 2017).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import differentiated_as, tangent_only
from jaxsamp._jax.indexing import roll
from jaxsamp._jax.random import Key, integers
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.matrices import whiten
from jaxsamp.core.trees import PyTree, select
from jaxsamp.distributions import MultivariateNormal, tree
from jaxsamp.distributions.gaussian import Gaussian, as_normal, noise_scales, to_noise

Drawn = tuple[PyTree, jax.Array]
"""States, and a log weight for each."""

# The two routes are about as noisy where the noise has this share of the cloud's variance.
_LEAST_NOISE = 0.075
_SURVEYED = 64


def by_least_noise(
    key: Key, make: Callable[[PyTree], PyTree], parents: Drawn, drawn: Drawn, is_plain: Any
) -> Drawn:
    """Draws whose normal components each take the steadier route.

    They keep their own unless `is_plain` says that they are from `make(parent)` itself.
    """
    states, log_ratios = drawn

    def spreads(parent: PyTree, state: PyTree) -> list[Any]:
        normals = ((as_normal(part), x) for part, x in tree.pair(make(parent), state, "A draw"))
        return [normal and (noise_scales(normal), x) for normal, x in normals]

    def is_noisy(scales: jax.Array, x: jax.Array) -> jax.Array:
        return is_plain & (jnp.square(scales).mean(0) > _LEAST_NOISE * x.var(0))

    def surrogate() -> Drawn:
        some = jax.tree.map(lambda x: x[:: max(len(x) // _SURVEYED, 1)], (parents[0], states))
        masks = [pair and is_noisy(*pair) for pair in jax.vmap(spreads)(*lax.stop_gradient(some))]
        # The derivative is quicker to work out again than to store.
        scored = functools.partial(_scored, key, make, parents, states, len(log_ratios), masks)
        held, scores = jax.checkpoint(scored, prevent_cse=False)()
        return held if is_plain is True else select(is_plain, held, states), log_ratios + scores

    return differentiated_as(drawn, surrogate)


def by_score_alone(key: Key, make: Callable[[PyTree], PyTree], parents: Any, drawn: Drawn) -> Drawn:
    """Draws from any proposal, which take the score of `make(parent)` wherever it has one."""
    return differentiated_as(
        drawn, lambda: _scored(key, make, parents, drawn[0], len(drawn[1]), None)
    )


def _scored(
    key: Key, make: Callable[[PyTree], PyTree], parents: Any, states: PyTree, size: int, masks: Any
) -> Drawn:
    """The states with some components held still, and the scores of those.

    `masks` has one for each normal part, and None for the others. With no masks, all are held.
    """

    def hold(distribution: PyTree, state: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
        held, total, is_whole = [], jnp.zeros(()), jnp.array(True)
        for i, (part, x) in enumerate(tree.pair(distribution, state, "A draw")):
            if (normal := as_normal(part)) is not None:
                mask = (noise_scales(normal) > 0) & (masks is None or masks[i])
                x, score = _hold(normal, x, mask)
                total, is_whole = total + score, is_whole & mask.all()
            elif masks is None and tree.is_distribution(part) and tree.has_density(part):
                x = lax.stop_gradient(x)
                total += tree.score_of(part, x)
            held.append(x)
        return tree.split(distribution)[1].unflatten(held), total, is_whole

    def one(parent: PyTree, child: PyTree, stranger: PyTree) -> Any:
        distribution = make(parent)
        may_adopt = parent is not None and all(map(as_normal, tree.split(distribution)[0]))
        return hold(distribution, child), hold(distribution, stranger)[1:] if may_adopt else None

    shift = integers(key, (), size)
    strangers = jax.tree.map(lambda x: jnp.roll(x, -shift, 0), lax.stop_gradient(states))
    (held, scores, is_whole), adopted = fast_vmap(one, size, parents[0], states, strangers)
    if adopted is None:
        return held, scores
    # Barker's move to another parent keeps the distribution of a parent given its child.
    other = roll(jnp.where(adopted[1], parents[1] + adopted[0], -jnp.inf), shift)
    gap = jnp.where(is_whole, other - parents[1] - scores, -jnp.inf)
    chance = lax.stop_gradient(jnp.where(gap < jnp.inf, jax.nn.sigmoid(gap), 0))
    return held, scores + chance * tangent_only(gap)


def _hold(normal: Gaussian, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A draw whose masked components have no derivative, and their log density, less a constant."""
    still = lax.stop_gradient(x)
    noise = to_noise(normal, still)
    noise = jnp.where(mask, noise, lax.stop_gradient(noise))
    if isinstance(normal, MultivariateNormal):  # it is the others' noise that is held, not they
        rows = jnp.where(mask[..., None], normal.scale_tril, jnp.eye(x.shape[-1], dtype=x.dtype))
        noise = whiten(rows, jnp.where(mask, still - normal.loc, lax.stop_gradient(noise)))
    log_scales = jnp.log(jnp.where(noise_scales(normal) > 0, noise_scales(normal), 1))
    score = jnp.where(mask, -noise * noise / 2 - log_scales, 0).sum()
    return jnp.where(mask, still, normal.from_noise(noise)).astype(x.dtype), score
