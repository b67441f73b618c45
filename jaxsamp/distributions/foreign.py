"""Whether the parameters of a NumPyro distribution are valid, which it cannot check when traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Shape
from jaxsamp.core.matrices import diagonal
from jaxsamp.distributions.factors import cholesky

_MATRICES = ("_PositiveDefinite", "_PositiveSemiDefinite", "_CorrMatrix")
# How far rounding may take probabilities below zero, and their sum from one.
_BELOW, _OFF = 1e-6, 1e-4


def validity(part: Any) -> Any:
    """Whether each member of the batch is valid, or None if the part is not NumPyro's."""
    if not _is_numpyro(part):
        return None
    shape = tuple(part.batch_shape)
    given = {name: x for name, x in part.get_args().items() if _is_numbers(x)}
    checks = [_meets(part.arg_constraints[name], jnp.asarray(x)) for name, x in given.items()]
    if {"low", "high"} <= given.keys():
        checks.append(given["low"] <= given["high"])
    # A wrapper or a mixture holds other distributions.
    held = filter(_is_numpyro, jax.tree.leaves(list(vars(part).values()), _is_numpyro))
    # The last axes of their batches may be the wrapper's event, or the mixture's components.
    checks += [x.all(tuple(range(len(shape), x.ndim))) for x in map(validity, held)]
    valid = _all_of(checks, shape)
    return valid | jnp.logical_not(part._mask) if hasattr(part, "_mask") else valid


def componentwise(part: Any) -> Any:
    """What lies inside NumPyro's `to_event`, which only adds up independent terms."""
    while hasattr(part, "reinterpreted_batch_ndims") and hasattr(part, "base_dist"):
        part = part.base_dist
    return part


def spread(valid: Any, shape: Shape) -> jax.Array:
    """Flags that broadcast to `shape`: these if they do, and otherwise whether all of them hold."""
    sizes = zip(jnp.shape(valid)[::-1], shape[::-1], strict=False)
    fits = jnp.ndim(valid) <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
    return jnp.asarray(valid) if fits else jnp.all(valid)


# Plain calls trace the checks again, which is quicker for one call of a `jit` than for its parts.
@functools.partial(jax.jit, static_argnums=1)
def _all_of(checks: list[Any], shape: Shape) -> jax.Array:
    return functools.reduce(
        jnp.logical_and, (spread(x, shape) for x in checks), jnp.ones(shape, bool)
    )


@jax.jit
def _within(x: jax.Array, lower: Any, upper: Any) -> jax.Array:
    # XLA takes `exp(x) >= 0` for true, even where x is NaN.
    return (x >= lower) & (x <= upper) & ~jnp.isnan(x)


def _is_numpyro(node: Any) -> bool:
    return hasattr(node, "arg_constraints") and hasattr(node, "get_args")


def _is_numbers(value: Any) -> bool:
    return (
        isinstance(value, int | float)
        or hasattr(value, "__array__")
        or isinstance(value, jax.Array)
    )


def _meets(constraint: Any, x: jax.Array) -> jax.Array:
    """Whether a parameter is in its set or on the boundary, where a rate of zero is."""
    kind = type(constraint).__name__
    if hasattr(constraint, "base_constraint"):
        axes = range(-constraint.reinterpreted_batch_ndims, 0)
        return _meets(constraint.base_constraint, x).all(tuple(axes))
    if kind == "_Simplex":
        return (x >= -_BELOW).all(-1) & (jnp.abs(x.sum(-1) - 1) <= _OFF)
    if kind in _MATRICES:
        return ~jnp.isnan(cholesky(jax.lax.stop_gradient(x) * 1.0)).any((-2, -1))
    if kind.endswith("Cholesky"):
        return (diagonal(x) >= 0).all(-1) & (jnp.tril(x) == x).all((-2, -1))
    if kind != "_Dependent" and (constraint.is_discrete or constraint.event_dim):
        return constraint(x)
    lower, upper = (
        getattr(constraint, "lower_bound", -jnp.inf),
        getattr(constraint, "upper_bound", jnp.inf),
    )
    return _within(x, lower, upper)
