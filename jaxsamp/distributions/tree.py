"""Drawing from and scoring any distribution, or any pytree of distributions and plain arrays."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.gradients import refuse_gradient, without_gradient
from jaxsamp._jax.programs import Program
from jaxsamp._jax.random import Key, Shape, fork, split_key
from jaxsamp._jax.score import score
from jaxsamp._jax.taint import can_fail, checked
from jaxsamp._jax.user_code import call_user
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import as_array, as_arrays
from jaxsamp.core.trees import (
    PyTree,
    describe_row,
    is_count,
    is_float,
    is_invalid,
    only_where,
    shapes,
)
from jaxsamp.distributions.base import Builtin, Custom, FromNoise
from jaxsamp.distributions.continuous import Normal
from jaxsamp.distributions.foreign import spread, validity
from jaxsamp.distributions.multivariate import MultivariateNormal

_NO_GRADIENT = (
    "Cannot differentiate through a simulator that has no density. Give its Custom a log_prob, "
    "or set has_rsample=True if its draws are smooth in the parameters. To fit the model as it "
    "is, use iterated_filtering, which needs no gradient."
)
_NO_PATHWISE = (
    "Cannot differentiate a simulation through a draw that has no `has_rsample`, such as a count. "
    "Stop the gradient of its parameters, or differentiate a filter, which adds score terms."
)


def is_distribution(node: Any) -> bool:
    """Whether a node of a pytree is a distribution."""
    return hasattr(node, "sample") and hasattr(node, "log_prob")


def split(distribution: PyTree) -> tuple[list[Any], Any]:
    """The independent parts, which are distributions or arrays, and how they are arranged."""
    leaves, structure = jax.tree.flatten(distribution, is_leaf=_is_part)
    for leaf in leaves:
        if not (
            is_distribution(leaf) or isinstance(leaf, int | float | list) or hasattr(leaf, "dtype")
        ):
            raise TypeError(
                "Expected a distribution, with `sample` and `log_prob`, and got "
                f"{type(leaf).__name__}. Wrap plain functions in jaxsamp.distributions.Custom."
            )
    if not leaves:
        raise TypeError(f"Expected a distribution, and got {distribution!r}. Is a return missing?")
    return [x if is_distribution(x) else jnp.asarray(as_array(x)) for x in leaves], structure


def as_parts(distribution: PyTree) -> PyTree:
    """A value, a distribution or a mix of them, with the values made arrays."""
    leaves, structure = jax.tree.flatten(distribution, is_leaf=_is_part)
    return jax.tree.unflatten(structure, [x if is_distribution(x) else as_array(x) for x in leaves])


def _is_part(node: Any) -> bool:
    return is_distribution(node) or (isinstance(node, list) and hasattr(as_arrays(node), "dtype"))


def _through_tape(fn: Callable[..., Any], part: Any, *args: Any) -> Any:
    """`fn(part, *args)`. The methods of any distribution but ours are the user's code."""
    return fn(part, *args) if isinstance(part, Builtin | Custom) else call_user(fn, part, *args)


def _ask(part: Any, method: str, value: PyTree) -> Any:
    return _through_tape(_call_method, part, method, value)


def _call_method(part: Any, name: str, value: PyTree) -> Any:
    return getattr(part, name)(value)


def _attribute(part: Any, name: str) -> Any:
    return _through_tape(_get_attribute, part, name)


def _get_attribute(part: Any, name: str) -> Any:
    try:
        return getattr(part, name, None)
    except NotImplementedError:
        return None


def has_density(distribution: PyTree) -> bool:
    """Whether every part can be scored."""
    return not any(isinstance(x, Custom) and x.density is None for x in split(distribution)[0])


def sample(key: Key, distribution: PyTree) -> PyTree:
    """One draw. A derivative passes through only the parts that have `has_rsample`."""
    return from_noise(distribution, noise_source(distribution)(key))


def sample_unweighted(key: Key, distribution: PyTree) -> PyTree:
    """`sample` where there is no weight to carry a score term, so that needing one raises."""
    drawn = sample(key, distribution)
    rough = [part for part in split(distribution)[0] if not is_pathwise(part)]
    captured = Program(lambda: [_ask(part, "sample", jax.random.key(0)) for part in rough]).captured
    return refuse_gradient(drawn, captured, _NO_PATHWISE)


def sample_each(
    key: Key,
    make: Callable[[PyTree], PyTree],
    inputs: PyTree,
    size: int,
    then: Callable[[PyTree, PyTree, PyTree], PyTree],
) -> PyTree:
    """`then(given, distribution, draw)` for a draw from `make(given)`, for each row of `inputs`.

    Noise is drawn in blocks, but distributions never leave the `vmap` that made them: one of
    NumPyro's that did would give every row the same noise.
    """
    sources: list[Any] = []
    making = Program(lambda given: sources.append(noise_source(make(given))), describe_row(inputs))

    def one(given: PyTree, noise: list[Any]) -> PyTree:
        distribution = make(given)
        if can_fail(making.jaxpr):  # `make` does arithmetic on counts, which has to be followed too
            return then(given, distribution, checked(lambda: _draw(make(given), noise)))
        return then(given, distribution, from_noise(distribution, noise))

    return fast_vmap(one, size, inputs, sources[0](key, (size,)))


def noise_source(distribution: PyTree) -> Callable[..., list[Any]]:
    """`(key, batch=()) -> noise` for distributions shaped like this one: numbers, or else keys."""

    def source_of(part: Any) -> Callable[[Key, Shape], Any]:
        if isinstance(part, FromNoise):
            noise, shape, dtype = part.noise, part.shape, part.dtype
            return lambda key, batch: noise(key, batch + shape, dtype)
        if is_distribution(part):
            return lambda key, batch: split_key(key, batch) if batch else key
        return lambda key, batch: None

    sources = list(map(source_of, split(distribution)[0]))

    def draw(key: Key, batch: Shape = ()) -> list[Any]:
        keys = [key] if len(sources) == 1 else fork(key, len(sources))
        return [source(key, batch) for source, key in zip(sources, keys, strict=True)]

    return draw


def from_noise(distribution: PyTree, noise: list[Any]) -> PyTree:
    """The draw that noise from `noise_source` stands for, which `is_invalid` if any step was."""
    if all(isinstance(x, Builtin) or not is_distribution(x) for x in split(distribution)[0]):
        return _draw(distribution, noise)
    return checked(lambda: _draw(distribution, noise))


def _draw(distribution: PyTree, noise: list[Any]) -> PyTree:
    def draw(part: Any, noise: Any) -> PyTree:
        if not is_distribution(part):
            return part
        if not has_density(part) and not part.has_rsample:
            return without_gradient(lambda: _ask(part, "sample", noise), _NO_GRADIENT)
        drawn = (
            part.from_noise(noise) if isinstance(part, FromNoise) else _ask(part, "sample", noise)
        )
        if (valid := _through_tape(validity, part)) is not None:
            drawn = only_where(valid.all(), drawn)
        return drawn if is_pathwise(part) else lax.stop_gradient(drawn)

    parts, structure = split(distribution)
    return jax.tree.unflatten(structure, [draw(*pair) for pair in zip(parts, noise, strict=True)])


def is_pathwise(part: Any) -> bool:
    """Whether a derivative passes through a draw from one part."""
    return not is_distribution(part) or _attribute(part, "has_rsample")


def score_term(distribution: PyTree, draw: PyTree) -> Any:
    """Zero, with the derivative that the parts with no `has_rsample` leave out of a draw."""
    scored = [(x, value) for x, value in pair(distribution, draw, "A draw") if not is_pathwise(x)]
    return sum(score_of(x, value) for x, value in scored if has_density(x))


def score_of(part: Any, value: PyTree) -> jax.Array:
    """Zero, with the derivative of one part's log density at a draw."""
    # Whole numbers held as floats are counts, whose support cannot slide past them.
    fractions = [(x != jnp.round(x)).any() for x in jax.tree.leaves(value) if is_float(x)]
    return score(lambda: terms(part, value).sum(), bool(fractions) and jnp.array(fractions).any())


def log_prob(distribution: PyTree, value: PyTree, name: str = "The value") -> jax.Array:
    """The log density of one draw: the sum over its parts and their components."""

    def total(part: Any, x: PyTree) -> jax.Array:
        result = terms(part, x, name).sum()
        if isinstance(part, Builtin) and not is_count(x):
            return result
        # An invalid draw must not pass for an impossible one, which only loses its weight.
        return jnp.where(is_invalid(jax.tree.map(jnp.asarray, x)), jnp.nan, result)

    return functools.reduce(jnp.add, (total(*each) for each in pair(distribution, value, name)))


def ranks_differ(proposal: PyTree, target: PyTree = ()) -> Any:
    """Whether a singular covariance gives a proposal and its target different dimensions.

    Their densities then have no ratio. Rounding is enough to change the rank of a covariance.
    """

    def num_fixed(part: Any) -> Any:
        if isinstance(part, MultivariateNormal):
            return part.determined.sum()
        if isinstance(part, Normal):
            return jnp.broadcast_to(part.scale == 0, part.shape).sum()
        return 0 if is_distribution(part) else jnp.size(part)

    def is_thinner(these: list[Any], those: list[Any]) -> Any:
        vectors = [x for x in these if isinstance(x, MultivariateNormal)]
        if not vectors or any(isinstance(x, Custom) for x in those):
            return False
        return sum(map(num_fixed, vectors)) > sum(map(num_fixed, those))

    proposed, wanted = (jax.tree.leaves(x, _is_part) for x in (proposal, target))
    return is_thinner(proposed, wanted) | is_thinner(wanted, proposed)


def pair(distribution: PyTree, value: PyTree, name: str) -> Iterator[tuple[Any, PyTree]]:
    """Each part with its share of `value`."""
    parts, structure = split(distribution)
    try:
        return zip(parts, structure.flatten_up_to(value), strict=True)
    except ValueError:
        raise ValueError(
            f"{name} has shape {shapes(value)}, but its distribution is arranged as {structure}."
        ) from None


def terms(part: Any, value: PyTree, name: str = "The value") -> jax.Array:
    """One part's log density, as one term or several, once the shape of `value` is known to fit."""
    like = require_shape(part, value, name)
    if not is_distribution(part):
        return _point_mass(part, value)
    if isinstance(part, MultivariateNormal):  # a singular one is a density on its subspace
        return part.marginal_log_prob(value)
    result, valid = _terms(part, value, like, name), _through_tape(validity, part)
    return result if valid is None else jnp.where(spread(valid, result.shape), result, jnp.nan)


def require_shape(part: Any, value: PyTree, name: str) -> PyTree:
    """Raise unless `value` has the shape of a draw, and give `describe(part)`."""
    like = describe(part)
    if like is not None and shapes(like) != shapes(value):
        raise ValueError(
            f"{name} has shape {shapes(value)}, but its distribution draws shape {shapes(like)}. "
            "Nothing is broadcast: reshape the data, or the distribution's parameters. "
            "(Observations have time on their first axis, so a single row is y[None]. Drop a "
            "spare axis with squeeze, and pass a batch of series through map_runs.)"
        )
    return like


def _terms(part: Any, value: PyTree, like: PyTree, name: str) -> jax.Array:
    if not isinstance(part, Builtin | Custom) and hasattr(like, "dtype") and not is_float(like):
        # Counts with gaps arrive as floats, which other libraries' mass functions may refuse.
        whole = jnp.asarray(value).astype(like.dtype)
        result = jnp.asarray(_ask(part, "log_prob", whole))
        return jnp.where(jnp.all(whole == value), result, -jnp.inf)
    result = jnp.asarray(_ask(part, "log_prob", value))
    if result.ndim and not any(
        x.shape[: result.ndim] == result.shape for x in jax.tree.leaves(value)
    ):
        raise ValueError(
            f"{name} has shape {shapes(value)}, but its log density has shape {result.shape}. "
            "Something was broadcast: return one number, or one for each component."
        )
    if isinstance(part, Normal):  # with a scale of zero, it is a part with no noise
        return jnp.where(result == jnp.inf, 0, result)
    return result.astype(jnp.result_type(float, result))


def describe(part: Any) -> PyTree:
    """The shape and type of one draw, or None for a part that cannot be drawn from."""
    if isinstance(part, Builtin):
        return jax.ShapeDtypeStruct(part.shape, part.dtype)
    if not is_distribution(part):
        return part
    if isinstance(part, Custom) and part.sampler is None:
        return None
    return jax.eval_shape(lambda: _through_tape(_try_sample, part, jax.random.key(0)))


def _try_sample(part: Any, key: Key) -> PyTree:
    try:
        return part.sample(key)
    except NotImplementedError:
        return None


def _point_mass(point: jax.Array, value: jax.Array) -> jax.Array:
    # The same sum, compiled in two places, may round differently in its last bits.
    slack = 4 * jnp.finfo(point.dtype).eps * jnp.abs(point) if is_float(point) else 0
    found = (value == point) | (jnp.abs(jnp.subtract(value, point * 1.0)) < slack)
    return jnp.where(found, 0.0, -jnp.inf)


def bounds(part: Any) -> PyTree:
    """The values at which a part's density drops to zero, as far as it declares them."""
    if not is_distribution(part):
        return part
    return _attribute(part, "support")
