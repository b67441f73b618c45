"""A prior that is drawn from, and then explored as a free vector."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key, fork, uniform
from jaxsamp._jax.user_code import call_user
from jaxsamp.core.constraints import Constraint, FreeSpace, fixed, interval, positive, simplex
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, flatten, is_float
from jaxsamp.distributions import (
    Beta,
    Custom,
    Dirichlet,
    Exponential,
    Gamma,
    LogNormal,
    Uniform,
    tree,
)
from jaxsamp.distributions.base import Builtin


class Prior(Struct):
    """A pytree of distributions and fixed values, and the user's constraints.

    A whole number stands for the unit interval around it, so that every variable is continuous.
    """

    distribution: PyTree
    constraints: PyTree

    def draw(self, key: Key, size: int) -> tuple[PyTree, jax.Array, jax.Array]:
        """Positions, their free vectors, and whether each keeps to the constraints.

        Where a draw has rounded to zero or to a bound, it stands for all the mass beyond what
        floats can hold, which no density describes. Its vector is NaN, so it never moves.
        """
        space = self._space()

        def place(noise: PyTree, _: PyTree, position: PyTree) -> tuple[PyTree, Any, Any]:
            position = jax.tree.map(jnp.asarray, position)
            leaves = jax.tree.leaves(position)
            floats = [leaves[i] for i in space.moving if is_float(leaves[i])]
            is_tiny = [(jnp.abs(x) <= jnp.finfo(x.dtype).tiny).any() for x in floats]
            spread = jax.tree.map(lambda x, u: x if is_float(x) else x + u - 0.5, position, noise)
            free = space.unconstrain(spread)
            is_rounded = jnp.array([jnp.isinf(free).any(), *is_tiny]).any()
            return position, jnp.where(is_rounded, jnp.nan, free), ~jnp.isnan(free).any()

        key, *keys = fork(key, 1 + len(space.leaves))
        noise = [uniform(k, (size, *x.shape)) for k, x in zip(keys, space.leaves, strict=True)]
        noise = space.structure.unflatten(noise)
        return tree.sample_each(key, lambda _: self.distribution, noise, size, place)

    def locate(self, free: jax.Array) -> tuple[PyTree, jax.Array]:
        """The position that a vector stands for, and the vector's log density."""
        like = self._like()
        spread, log_jacobian = self._space().constrain_with_jacobian(free)
        exact = jax.tree.map(lambda x, a: x if is_float(a) else jnp.round(x), spread, like)
        position = jax.tree.map(lambda x, a: x.astype(a.dtype), exact, like)
        is_held = flatten(jax.tree.map(jnp.equal, position, exact)).all()
        parts = tree.pair(self.distribution, position, "A draw from the prior")
        value = sum(_log_prob(part, x) for part, x in parts if tree.is_distribution(part))
        inside = is_held & (log_jacobian > -jnp.inf) & jnp.isfinite(free).all()
        return position, jnp.where(inside, value + log_jacobian, -jnp.inf).astype(free.dtype)

    def _like(self) -> PyTree:
        """A position with the right shapes, types and fixed values."""

        def blank(part: Any) -> PyTree:
            if not tree.is_distribution(part):
                return part
            draw = jax.eval_shape(lambda: tree.sample(jax.random.key(0), part))
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), draw)

        parts, structure = tree.split(self.distribution)
        return structure.unflatten(map(blank, parts))

    def _space(self) -> FreeSpace:
        like = self._like()
        given, rules = iter(FreeSpace(self.constraints, like).rules), []
        for part, value in tree.pair(self.distribution, like, "A draw from the prior"):
            rules += [_rule(part, leaf, next(given)) for leaf in jax.tree.leaves(value)]
        return FreeSpace(jax.tree.unflatten(jax.tree.structure(like), rules), like)


def _log_prob(part: Any, value: PyTree) -> jax.Array:
    """NumPyro's densities may go on past their support, which it gives as a test."""
    result = tree.log_prob(part, value)
    if isinstance(part, Builtin | Custom):
        return result
    return jnp.where(call_user(_is_supported, part, value), result, -jnp.inf)


def _is_supported(part: Any, value: PyTree) -> Any:
    support = getattr(part, "support", None)
    return jnp.all(support(value)) if callable(support) else jnp.array(True)


def _rule(part: Any, leaf: jax.Array, given: Constraint) -> Constraint:
    """The user's constraint on a leaf, or else the one that its distribution implies."""
    if not tree.is_distribution(part):
        return fixed
    if given.is_fixed:
        raise ValueError(
            "A variable with a prior cannot be js.fixed. Put its value in the prior, in place of "
            "its distribution."
        )
    if type(given) is not Constraint:
        if not is_float(leaf):
            raise ValueError(
                "A variable of whole numbers takes no constraint: its prior bounds it."
            )
        return given
    if isinstance(part, Gamma | Exponential | LogNormal):
        return positive
    if isinstance(part, Dirichlet):
        return simplex
    if isinstance(part, Beta):
        return interval(0.0, 1.0)
    return interval(part.low, part.high) if isinstance(part, Uniform) else given


def as_prior(prior: Any, constraints: PyTree) -> Prior:
    """The checked prior."""
    advice = (
        "prior must be a distribution, or a pytree of them, that can be both drawn from and "
        "scored: the evidence needs a proper one. For a joint prior, use Custom(sample, log_prob)."
    )
    if callable(prior) and not tree.is_distribution(prior):
        raise TypeError(f"Got a function, but {advice}")
    prior = tree.as_parts(prior)
    parts = list(filter(tree.is_distribution, tree.split(prior)[0]))
    if not parts or any(isinstance(x, Custom) and None in (x.sampler, x.density) for x in parts):
        raise TypeError(advice)
    return Prior(prior, constraints)
