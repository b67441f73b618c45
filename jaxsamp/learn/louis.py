"""The observed information from draws of latent variables, and what it says of an EM estimate.

T. A. Louis, Finding the observed information matrix when using the EM algorithm (1982).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp.core.matrices import product
from jaxsamp.core.trees import is_finite, select
from jaxsamp.learn import settling

# The information counts as known if each eigenvalue is this many of its own errors above zero.
_RESOLVED = 3.0
# This many chains can tell an error from their differences.
MANY = 8
# Gradients are compared this far along a basis, whose lengths change at most this much a step.
_REACH, _CHANGE = 0.2, 100.0


class Basis(NamedTuple):
    """Directions in the free parameters along which a curvature is the identity.

    Derivatives along them keep the digits that raw regressors would cancel.
    """

    columns: jax.Array
    inverse: jax.Array
    is_used: jax.Array
    """False for a direction with no curvature at all, as when parameters are redundant."""

    def whitening(self, curvature: jax.Array) -> "Basis":
        """The basis for a curvature in this one. A negative eigenvalue counts by its size."""
        values, vectors = jnp.linalg.eigh(curvature)
        scales = jnp.clip(jnp.sqrt(jnp.abs(values)), 1 / _CHANGE, _CHANGE)
        root = product(scales[:, None] * vectors.T, self.inverse)
        root = jnp.where(is_finite(curvature), root, 10 * self.inverse)  # it reached too far
        sizes = jnp.linalg.norm(root, axis=0)
        _, lengths, axes = jnp.linalg.svd(root / sizes)
        least = 100 * jnp.finfo(root.dtype).eps
        is_used, lengths = lengths > least, jnp.maximum(lengths, least)[:, None]
        new = Basis((axes / lengths / sizes).T, axes * lengths * sizes, is_used)
        return select(is_finite(new), new, self)


def first_basis(units: jax.Array) -> Basis:
    """Each free parameter alone, at a small share of these units."""
    units = units / 30
    return Basis(jnp.diag(units), jnp.diag(1 / units), jnp.ones(len(units), bool))


def curvature(fn: Callable[[jax.Array], jax.Array], limits: jax.Array) -> jax.Array:
    """Minus the Hessian at zero, from differences of gradients, which also see a kink.

    They are taken no further than `limits` along each axis.
    """
    reach = jnp.fmin(_REACH, limits)
    steps = jnp.concatenate([jnp.diag(reach), -jnp.diag(reach)])
    ahead, behind = jnp.split(jax.vmap(jax.grad(fn))(steps), 2)
    # Of the two estimates of each entry, that from the longer step has less rounding.
    change = (behind - ahead) / 2 * reach[:, None]
    return (change + change.T) / (reach**2 + reach[:, None] ** 2)


def covariance(rows: jax.Array) -> jax.Array:
    """That of the rows, or zeros if there is one."""
    gaps = rows - rows.mean(0)
    return product(gaps.T, gaps) / max(len(rows) - 1, 1)


class Measured(NamedTuple):
    """What one step's draws say of the likelihood, in a basis."""

    score: jax.Array
    information: jax.Array
    is_felt: jax.Array
    """Whether `log_joint` has any slope in each free parameter."""


class Verdict(NamedTuple):
    """Covariances of the free parameters, which mean something only if `is_known`."""

    statistical: jax.Array
    monte_carlo: jax.Array
    """The expected square of the distance from the maximum."""
    is_known: jax.Array


def judge(basis: Basis, places: jax.Array, steps: Measured, by_chain: jax.Array) -> Verdict:
    """Pool the steps that were taken from `places`, which are free vectors less the estimate.

    `by_chain` is each chain's mean score over those steps.
    """
    used = basis.is_used
    places, scores = product(places, basis.inverse.T) * used, steps.score * used
    informations = steps.information
    if len(by_chain) == 1:  # the scores' variance is then what the moving parameters leave of it
        gaps, moves = scores - scores.mean(0), places - places.mean(0)
        gaps -= product(moves, jnp.linalg.lstsq(moves, gaps)[0])
        informations -= gaps[:, :, None] * gaps[:, None]
    identity = jnp.eye(len(used), dtype=places.dtype)
    informations = jnp.where(used & used[:, None], informations, identity)
    values, vectors = jnp.linalg.eigh(informations.mean(0))
    along = jnp.einsum("ia,kij,ja->ka", vectors, informations, vectors, precision="highest")
    is_known = (values > _RESOLVED * settling.error_of_mean(along)).all()
    is_known &= (used | (jnp.abs(steps.score.mean(0)) < 1)).all()

    # From each step, Newton's method gives an estimate of the maximum.
    scores, by_chain = (product(x, vectors) / values for x in (scores, by_chain * used))
    targets = product(places, vectors) + scores
    variances = settling.error_of_mean(targets) ** 2
    if len(by_chain) >= MANY:
        variances = jnp.maximum(variances, by_chain.var(0, ddof=1) / len(by_chain))
    spreads, gap = targets.std(0), targets.mean(0)
    noise = covariance(targets * jnp.where(spreads > 0, jnp.sqrt(variances) / spreads, 0))
    squares = noise + jnp.outer(gap, gap)

    axes = product(basis.columns, vectors)
    statistical = product(axes / values, axes.T)
    # A parameter that a redundant direction moves is not identified.
    shares = jnp.square(basis.columns * jnp.linalg.norm(basis.inverse, axis=0)[:, None])
    is_lost = (shares / shares.sum(0) * ~used).sum(1) > 1e-4
    statistical += jnp.diag(jnp.where(is_lost, jnp.inf, 0))
    return Verdict(statistical, product(product(axes, squares), axes.T), is_known)
