"""The route that a filter's derivative takes: through a draw, or by the score of its density.

A derivative through the draws is steady only where the noise is small beside the cloud. Any other
normal component takes a score term, averaged over two parents that could have given it, so that
the early rows' terms do not rest on a few lines of descent (Olsson and Westerborn, 2017).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import differentiated_as
from jaxsamp._jax.random import Key, integers
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.trees import PyTree
from jaxsamp.distributions import Normal, tree
from jaxsamp.distributions.gaussian import Gaussian, as_normal, noise_scales, to_noise

Drawn = tuple[PyTree, jax.Array]
"""States, and a log weight for each."""

# The two routes are about as noisy where the noise has this share of the cloud's variance.
_LEAST_NOISE = 0.075


def by_least_noise(
    key: Key, make: Callable[[PyTree], PyTree], parents: Drawn, drawn: Drawn, may_score: Any
) -> Drawn:
    """Draws from `make(parent)`, in which each normal component takes the steadier route."""
    states, log_ratios = drawn

    def scales(parent: PyTree, state: PyTree) -> list[Any]:
        normals = ((as_normal(part), x) for part, x in tree.pair(make(parent), state, "A draw"))
        return [normal and (noise_scales(normal), x) for normal, x in normals]

    def is_noisy(scales: jax.Array, x: jax.Array) -> jax.Array:
        scales, x = (jnp.moveaxis(a, 0, -1) for a in (scales, x))
        return may_score & (jnp.square(scales).mean(-1) > _LEAST_NOISE * x.var(-1))

    def surrogate() -> Drawn:
        found = lax.stop_gradient(fast_vmap(scales, len(log_ratios), parents[0], states))
        masks = [pair and is_noisy(*pair) for pair in found]
        held, scores = _scored(key, make, parents, states, len(log_ratios), masks)
        return held, log_ratios + scores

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

    def hold(parent: PyTree, state: PyTree) -> tuple[PyTree, jax.Array, Any]:
        distribution, held, total, is_whole = make(parent), [], jnp.zeros(()), jnp.array(True)
        for i, (part, x) in enumerate(tree.pair(distribution, state, "A draw")):
            if (normal := as_normal(part)) is not None:
                mask = (noise_scales(normal) > 0) & (masks is None or masks[i])
                x, score = _hold(normal, x, mask)
                total, is_whole = total + score, is_whole & mask.all()
            elif masks is None and tree.is_distribution(part) and tree.has_density(part):
                x = lax.stop_gradient(x)
                total += tree.score_of(part, x)
            held.append(x)
        parts, structure = tree.split(distribution)
        return structure.unflatten(held), total, is_whole if all(map(as_normal, parts)) else None

    held, scores, is_whole = fast_vmap(hold, size, parents[0], states)
    if is_whole is None or parents[0] is None:
        return held, scores
    # Barker's move to another parent keeps the distribution of a parent given its child.
    shift = integers(key, (), size)
    others, log_weights = jax.tree.map(lambda x: jnp.roll(x, shift, 0), parents)
    _, other_scores, is_other_whole = fast_vmap(hold, size, others, states)
    gap = log_weights + other_scores - parents[1] - scores
    is_open = is_whole & is_other_whole & jnp.isfinite(gap)
    chance = lax.stop_gradient(jnp.where(is_open, jax.nn.sigmoid(gap), 0))
    return held, scores + chance * jnp.where(is_open, gap, 0)


def _hold(normal: Gaussian, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A draw whose masked components have no derivative, and their log density, less a constant."""
    still = lax.stop_gradient(x)
    noise = to_noise(normal, still)
    noise = jnp.where(mask, noise, lax.stop_gradient(noise))
    log_scales = jnp.log(jnp.where(noise_scales(normal) > 0, noise_scales(normal), 1))
    score = jnp.where(mask, -noise * noise / 2 - log_scales, 0).sum()
    if isinstance(normal, Normal):
        return jnp.where(mask, still, x), score
    return jnp.where(mask.any(), normal.from_noise(noise), x).astype(x.dtype), score
