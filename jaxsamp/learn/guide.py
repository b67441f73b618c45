"""The default family of filter proposals: a Kalman update of each particle's transition.

The normal parts of the transition are written as a function of white noise z. The observation's
log density is taken as quadratic in z, by Gauss-Newton steps where it is normal and by Newton
steps elsewhere. What is learnt is how far to trust that, and a shift and a scale for each
component. With no trust, it is the bootstrap proposal; with full trust, on a linear-Gaussian
model, it is the locally optimal one, whichever components are missing.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxsamp._jax.random import Key, fork, normal
from jaxsamp.core.arrays import as_arrays
from jaxsamp.core.matrices import apply, inverse_root, product
from jaxsamp.core.trees import PyTree, first_row, flatten, is_finite, select
from jaxsamp.distributions import Custom, MultivariateNormal, tree
from jaxsamp.distributions.factors import masked_factor
from jaxsamp.distributions.gaussian import Gaussian, as_normal, noise_scales, to_noise
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import Row, observation_log_prob, prepare

# The quadratic is fitted again this many times, at most this many sds further on each time.
_REFITS, _STRIDE = 2, 3.0
_MISFIT = 5.0


def first_guide(transition: PyTree) -> dict[str, jax.Array]:
    """The parameters that give the bootstrap proposal."""
    zeros = _Noisy(transition).zeros
    if not zeros.size:
        raise ValueError(
            "There is a default family only for a transition with a Normal or MultivariateNormal "
            "part. Pass `family` and `family_params`."
        )
    return {"trust": jnp.zeros((), zeros.dtype), "shift": zeros, "log_scale": zeros}


def guide(model: StateSpaceModel, q: PyTree, p: PyTree, x: PyTree, u: PyTree, y: PyTree) -> Custom:
    """The proposal with parameters `q`."""
    x, y = jax.tree.map(jnp.asarray, as_arrays((x, y)))
    transition = model.transition(p, x, u)
    noisy = _Noisy(transition)
    row = first_row(prepare(jax.tree.map(lambda leaf: leaf[None], y), None))
    # The other parts need some value in the observation's density. Any fixed one is valid.
    others = tree.sample(jax.random.key(0), transition)

    def observation(z: jax.Array) -> PyTree:
        return model.observation(p, noisy.state(z, others), u)

    point = noisy.zeros
    for _ in range(_REFITS):
        pull, curvature = _quadratic(observation, row, point)
        point += jnp.clip(_posterior(pull, curvature)[0] - point, -_STRIDE, _STRIDE)
    trust = jnp.where(q["trust"] < 0, -q["trust"], q["trust"])
    pull, curvature = lax.stop_gradient(_quadratic(observation, row, point))
    mean, precision, root = _posterior(trust * pull, trust * curvature)
    shift, log_scale = (jnp.where(noisy.live, q[name], 0) for name in ("shift", "log_scale"))

    # Where the quadratic is wrong about the place that it points to, the transition is safer.
    fits = [observation_log_prob(observation(z), row)[0] for z in (point, mean)]
    expected = ((mean - point) * (pull - apply(curvature, mean + point) / 2)).sum()
    is_sound = lax.stop_gradient(fits[1] - fits[0] > expected - _MISFIT)

    def sample(key: Key) -> PyTree:
        key, others_key = fork(key, 2) if len(noisy.normals) < len(noisy.parts) else (key, key)
        noise = normal(key, mean.shape, mean.dtype)
        z = jnp.where(is_sound, mean + apply(root.T, shift + jnp.exp(log_scale) * noise), noise)
        return noisy.state(z, tree.sample(others_key, transition))

    def log_prob(state: PyTree) -> jax.Array:
        state = as_arrays(state)
        z = noisy.noise(state)
        noise = (apply(root, apply(precision, z - mean)) - shift) * jnp.exp(-log_scale)
        change = (z**2 - noise**2) / 2 - log_scale - jnp.log(jnp.diagonal(root))
        change = jnp.where(is_sound, change, 0)
        # The draw hides the parts that have no pathwise derivative, so their score is put in here.
        return tree.log_prob(transition, state) + change.sum() - tree.score_term(transition, state)

    return Custom(sample, log_prob, has_rsample=True)


def _normals(distribution: PyTree) -> dict[int, Gaussian]:
    """The normal parts, by their place among all the parts."""
    found = map(as_normal, tree.split(distribution)[0])
    return {i: part for i, part in enumerate(found) if part is not None}


class _Noisy:
    """The normal parts of a transition, as a function of one vector of white noise."""

    def __init__(self, transition: PyTree) -> None:
        self.parts, self.structure = tree.split(transition)
        self.normals = _normals(transition)
        scales, self.unravel = ravel_pytree({i: noise_scales(x) for i, x in self.normals.items()})
        self.zeros, self.live = jnp.zeros_like(scales), scales != 0

    def state(self, z: jax.Array, others: PyTree) -> PyTree:
        values = self.structure.flatten_up_to(others)
        for i, noise in self.unravel(z).items():
            values[i] = self.normals[i].from_noise(noise)
        return self.structure.unflatten(values)

    def noise(self, state: PyTree) -> jax.Array:
        values = self.structure.flatten_up_to(state)
        return flatten([to_noise(part, values[i]) for i, part in self.normals.items()])


def _whiten(part: Gaussian, gap: jax.Array, seen: jax.Array) -> jax.Array:
    """A gap from a normal part's mean in units of its noise, with zero for what is not seen."""
    if isinstance(part, MultivariateNormal):
        part = part._replace(scale_tril=masked_factor(part.scale_tril, seen))
    return to_noise(part._replace(loc=0), jnp.where(seen, gap, 0))


def _quadratic(observation: Any, row: Row, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """b and C such that the observation's log density is near b z - z C z / 2 about `point`."""
    here = observation(point)
    (parts, structure), normals = tree.split(here), _normals(here)
    values, seen = structure.flatten_up_to(row.values), structure.flatten_up_to(row.seen)
    rest = [i for i in range(len(parts)) if i not in normals]

    def residuals(z: jax.Array) -> jax.Array:
        moved = _normals(observation(z))
        return flatten([_whiten(normals[i], values[i] - moved[i].loc, seen[i]) for i in normals])

    def log_fit(z: jax.Array) -> jax.Array:
        moved = tree.split(observation(z))[0]
        chosen, ys, masks = (tuple(column[i] for i in rest) for column in (moved, values, seen))
        return observation_log_prob(chosen, Row(ys, masks, None))[0]

    slope, curvature = jnp.zeros_like(point), jnp.zeros(point.shape * 2, point.dtype)
    if normals:
        jacobian = jax.jacfwd(residuals)(point)
        slope -= apply(jacobian.T, residuals(point))
        curvature += jax.vmap(apply, (None, 0))(jacobian.T, jacobian.T)
    if rest:
        slope += jax.grad(log_fit)(point)
        curvature += _positive_part(-jax.hessian(log_fit)(point))
    # Each is checked alone, so that a curvature that all the particles share stays shared.
    curvature = jnp.where(is_finite(curvature), curvature, 0)
    pull = slope + apply(curvature, point)
    return select(is_finite(pull), pull, 0), curvature


def _positive_part(matrix: jax.Array) -> jax.Array:
    if len(matrix) == 1:
        return jnp.maximum(matrix, 0)
    values, vectors = jnp.linalg.eigh(matrix)
    return product(vectors * jnp.maximum(values, 0), vectors.T)


def _posterior(pull: jax.Array, curvature: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean and precision of z, and the inverse of the precision's Cholesky factor."""
    identity = jnp.eye(len(pull), dtype=pull.dtype)
    # A little more on the diagonal keeps a huge curvature of low rank positive definite.
    precision = identity + curvature * (1 + 16 * jnp.finfo(pull.dtype).eps * identity)
    root = inverse_root(precision)
    return apply(root.T, apply(root, pull)), precision, root
