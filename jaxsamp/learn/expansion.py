"""Latent variables that move with the parameters, so that less information is missing.

EM is slow, and its scores are noisy, when the latent variables say much more about the parameters
than the data do. Any change of latent variables that depends on the parameters leaves the
likelihood as it is (Meng and van Dyk, 1997). A `Frame` is the one that shifts and stretches them
as their posterior would, which removes nearly all of the missing information if that is normal.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from jaxsamp.core.matrices import apply, product
from jaxsamp.core.trees import PyTree, first_row, flatten, is_finite, select

# The curvature is averaged over this many draws and their reflections.
_PAIRS = 4
_SOLVER_STEPS = 100
# A stretch may mix this many numbers, if there are this many draws for each of its entries.
_WIDEST, _DRAWS_EACH = 4, 3
# The density must be finite this many times further out than any draw, or it has an edge.
_REACH = 2.0


class Frame(NamedTuple):
    """How the latent variables follow a step in the parameters."""

    centre: jax.Array
    shifts: jax.Array
    """(parameter, latent number)."""
    stretches: list[jax.Array]
    """For each leaf, (parameter, k, k): a linear map about the centre, of its rows of k numbers."""

    def move(self, step: jax.Array, latent: PyTree) -> tuple[PyTree, jax.Array]:
        """One draw after the step, and the log Jacobian of its move."""
        unravel, (leaves, structure) = ravel_pytree(latent)[1], jax.tree.flatten(latent)
        centres = jax.tree.leaves(unravel(self.centre))
        shifts = jax.tree.leaves(unravel(apply(self.shifts.T, step)))
        moved, log_jacobian = [], jnp.zeros((), self.centre.dtype)
        for z, centre, shift, slopes in zip(leaves, centres, shifts, self.stretches, strict=True):
            matrix, width = (step[:, None, None] * slopes).sum(0), slopes.shape[1]
            # The size grows exponentially, as an sd does in its logarithm, and the shape linearly.
            log, identity = jnp.trace(matrix) / width, jnp.eye(width, dtype=matrix.dtype)
            change = jnp.expm1(log) * (z - centre)
            log_jacobian += z.size * log
            if width > 1:
                shape = matrix - log * identity
                change += jnp.exp(log) * apply(shape, z - centre)
                log_jacobian += z.size / width * jnp.linalg.slogdet(identity + shape)[1]
            moved.append((z + shift + change).astype(z.dtype))
        return jax.tree.unflatten(structure, moved), log_jacobian

    def after(self, step: jax.Array) -> "Frame":
        """The frame about the centre that the step leads to."""
        return self._replace(centre=self.centre + apply(self.shifts.T, step))


def still(zero: jax.Array, draws: PyTree) -> Frame:
    """The frame that moves nothing. `zero` is a step of no length."""
    centre, leaves = flatten(first_row(draws)), jax.tree.leaves(draws)
    # A short last axis holds effects that are correlated, such as an intercept and a slope.
    widths = [x.shape[-1] if x.ndim > 2 and x.shape[-1] <= _WIDEST else 1 for x in leaves]
    if _DRAWS_EACH * sum(k**2 for k in widths) > len(leaves[0]):
        widths = [1] * len(widths)
    shifts = jnp.zeros((len(zero), len(centre)), centre.dtype)
    return Frame(centre, shifts, [jnp.zeros((len(zero), k, k), centre.dtype) for k in widths])


def fit_frame(
    log_density: Callable[[jax.Array, PyTree], jax.Array], zero: jax.Array, draws: PyTree
) -> tuple[Frame, PyTree]:
    """The frame for draws from `log_density(zero, latent)`, and the draws about its centre.

    The centre takes Newton steps, so it finds the posterior even if the chains are slow to. The
    shifts are its derivatives, by conjugate gradients. The stretches are by least squares.
    """
    like, first = first_row(draws), still(zero, draws)
    unravel, rows = ravel_pytree(like)[1], jax.vmap(flatten)(draws)
    mean = rows.mean(0)
    gaps = rows - mean

    def density(step: jax.Array, z: jax.Array) -> jax.Array:
        return log_density(step, unravel(z))

    each = jax.vmap(jax.value_and_grad(density, (0, 1)), (None, 0))

    def newton(_: int, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        centre = found[0]
        pulls = each(zero, centre + gaps)[1][1]
        units = 1 / pulls.std(0)
        points = jnp.concatenate([gaps[:_PAIRS], -gaps[:_PAIRS]])

        def pull(step: jax.Array, z: jax.Array) -> jax.Array:
            return jax.vmap(jax.grad(density, 1), (None, 0))(step, z + points).mean(0)

        change = jax.linearize(pull, zero, centre)[1]

        def solve(vector: jax.Array) -> jax.Array:
            def precision(x: jax.Array) -> jax.Array:
                return -units * change(zero, units * x)

            return units * cg(precision, units * vector, tol=1e-5, maxiter=_SOLVER_STEPS)[0]

        drifts = jax.vmap(change, (0, None))(jnp.eye(len(zero), dtype=zero.dtype), 0 * centre)
        solved = jax.vmap(solve)(jnp.concatenate([pulls.mean(0)[None], drifts]))
        return centre + solved[0], solved[1:]

    centre, shifts = lax.fori_loop(0, 2, newton, (mean, first.shifts))
    probes = jnp.stack([rows, centre + gaps, mean + _REACH * gaps, mean - _REACH * gaps])
    values = lax.map(lambda zs: jax.vmap(density, (None, 0))(zero, zs), probes)
    centre = jnp.where((values[1] - values[0]).mean() > 0, centre, mean)

    # By Stein's identity, each way to move the draws adds a term of mean zero to their scores.
    scores, pulls = each(zero, centre + gaps)[1]
    widths, terms = [x.shape[1] for x in first.stretches], []
    leaves = (jax.tree.leaves(jax.vmap(unravel)(x)) for x in (pulls, gaps))
    for k, pull, gap in zip(widths, *leaves, strict=True):
        pairs = pull.reshape(len(rows), -1, k, 1) * gap.reshape(len(rows), -1, 1, k)
        terms.append(pairs.sum(1).reshape(len(rows), -1))
    stretched = jnp.concatenate(terms, 1)
    stretched -= stretched.mean(0)
    shifted = scores + product(pulls, shifts.T)
    sizes = jnp.linalg.norm(stretched, axis=0)
    slopes = -jnp.linalg.lstsq(stretched / sizes, shifted - shifted.mean(0))[0].T / sizes
    helps = (shifted + product(stretched, slopes.T)).var(0) < scores.var(0)
    is_open = is_finite(values[2:])
    shifts, slopes = select(helps & is_open, (shifts, slopes), (0, 0))
    parts = jnp.split(slopes, np.cumsum(np.square(widths))[:-1], 1)
    stretches = [x.reshape(-1, k, k) for x, k in zip(parts, widths, strict=True)]
    return Frame(centre, shifts, stretches), jax.vmap(unravel)(
        jnp.where(is_open, centre + gaps, rows)
    )
