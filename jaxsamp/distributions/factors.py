"""Cholesky factors of covariances that may be singular.

A component that the earlier ones determine has a column of zeros. The noise of a factor in this
form is unique, and the other components are coordinates of the subspace that the draws lie in.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.loops import any_in_batch
from jaxsamp.core.matrices import apply, diagonal, inverse, product


@jax.jit
def cholesky(covariance: jax.Array) -> jax.Array:
    """The factor of a covariance, or NaN if that is not symmetric and positive semidefinite."""
    spread = jnp.sqrt(diagonal(lax.stop_gradient(covariance)))
    slack = 1e-2 * spread[..., None] * spread[..., None, :]
    skew = covariance - covariance.mT
    symmetric = (jnp.abs(skew) <= slack).all((-2, -1), keepdims=True)
    return jnp.where(symmetric, _cholesky(covariance - skew / 2), jnp.nan)


@jax.jit
def tidy_factor(matrix: jax.Array) -> jax.Array:
    """The lower triangle of a matrix, rotated if need be to leave zeros under a zero pivot."""
    factor = jnp.tril(matrix)
    untidy = ((diagonal(factor) == 0)[..., None, :] & (factor != 0)).any((-2, -1))
    return _mended(untidy, factor, lambda: triangular(factor))


@jax.jit
def masked_factor(factor: jax.Array, seen: jax.Array) -> jax.Array:
    """The factor of the covariance in which what is not `seen` is independent, with sd 1."""
    rows = jnp.where(seen[..., None], factor, 0)
    unseen = jnp.eye(seen.shape[-1], dtype=factor.dtype) * ~seen[..., None]
    root = jnp.concatenate(jnp.broadcast_arrays(rows, unseen), -1)
    return _mended(~seen.all(-1), rows, lambda: triangular(root))


def _mended(needed: jax.Array, factor: jax.Array, mend: Callable[[], jax.Array]) -> jax.Array:
    """`mend()` where it is needed. It costs nothing if no member of the batch needs it."""
    return lax.cond(
        any_in_batch(needed.any()),
        lambda: jnp.where(needed[..., None, None], mend(), factor),
        lambda: factor,
    )


@jax.custom_jvp
def _cholesky(covariance: jax.Array) -> jax.Array:
    factor = lax.linalg.cholesky(covariance, symmetrize_input=False)
    # LAPACK's factor stands unless a pivot is no larger than the rounding that went into it.
    growth = apply(jnp.square(inverse(factor)), diagonal(covariance))
    clear = (4 * jnp.finfo(factor.dtype).eps * growth < 1).all(-1)
    careful = jnp.vectorize(_semidefinite, signature="(n,n)->(n,n)")
    return _mended(~clear, factor, lambda: careful(covariance))


@_cholesky.defjvp
def _cholesky_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    factor = _cholesky(*primals)
    whitener = inverse(factor)
    return factor, _slope(factor, product(product(whitener, tangents[0]), whitener.mT))


@jax.custom_jvp
def triangular(root: jax.Array) -> jax.Array:
    """The factor of `root @ root.T`, without the loss of digits in that product."""
    least = 4 * root.shape[-1] * jnp.finfo(root.dtype).eps
    return jnp.vectorize(lambda x: _gram_schmidt(x, least), signature="(n,m)->(n,n)")(root)


@triangular.defjvp
def _triangular_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    factor = triangular(*primals)
    whitener = inverse(factor)
    half = product(product(whitener, tangents[0]), product(whitener, primals[0]).mT)
    # A determined row may start to share the noise of later ones, which only the upper part shows.
    is_zero = diagonal(factor)[..., None] == 0
    filled = factor + jnp.eye(factor.shape[-1], dtype=factor.dtype) * is_zero
    return factor, _slope(factor, half + half.mT) + product(filled, jnp.triu(half, 1) * is_zero)


def _slope(factor: jax.Array, change: jax.Array) -> jax.Array:
    """How a factor moves with a whitened change in its covariance, if the rank stays the same."""
    identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
    is_zero = diagonal(factor)[..., None, :] == 0
    lower = jnp.where(is_zero, 0, jnp.tril(change) / (1 + identity))
    return product(factor + identity * is_zero, lower)


def _semidefinite(covariance: jax.Array) -> jax.Array:
    """Cholesky's method on the correlations, largest pivot first, until only rounding is left."""
    size, spread = len(covariance), jnp.sqrt(diagonal(covariance))
    rounding = 6 * math.sqrt(size) * float(jnp.finfo(covariance.dtype).eps)
    unit = jnp.where(spread == 0, 1, spread)

    def eliminate(left: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        j = jnp.argmax(diagonal(left))
        column = jnp.where(left[j, j] > rounding, left[j] * lax.rsqrt(left[j, j]), 0)
        return left - jnp.outer(column, column), column

    left, columns = lax.scan(eliminate, covariance / unit / unit[:, None], length=size)
    factor = spread[:, None] * _gram_schmidt(columns.T, math.sqrt(rounding) / 16)
    is_sound = (jnp.abs(left) <= 16 * rounding) & ((spread > 0) | (covariance == 0))
    return jnp.where(is_sound.all(), factor, jnp.nan)


def _gram_schmidt(root: jax.Array, least: Any) -> jax.Array:
    """The rows in a basis made of them. One that adds under `least` of its length adds nothing."""

    def extend(basis: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = new = root[j]
        for _ in range(2):  # once leaves a short remainder far from orthogonal
            new -= apply(basis.T, apply(basis, new))
        length = jnp.linalg.norm(new)
        basis = basis.at[j].set(jnp.where(length > least * jnp.linalg.norm(row), new / length, 0))
        return basis, apply(basis, row)

    return lax.scan(extend, jnp.zeros_like(root), jnp.arange(len(root)))[1]
