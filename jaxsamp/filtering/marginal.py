"""Models with a linear-Gaussian part, and how that part is tied to the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxsamp._jax.linearity import AFFINE, CONSTANT, degrees
from jaxsamp.core.struct import static
from jaxsamp.core.trees import PyTree, named_leaves
from jaxsamp.distributions import Custom, tree
from jaxsamp.distributions.gaussian import Coordinates, by_leaf, joint
from jaxsamp.filtering.model import StateSpaceModel, require_model


class NotLinearGaussian(ValueError):
    """Raised for a part that a Kalman filter cannot integrate out."""


class Marginalized(StateSpaceModel):
    """What `marginalize` gives. Its three functions are those of the model that it came from."""

    paths: tuple[tuple[str, ...], ...] = static()
    """Where each linear part is in the state."""

    def within(self, index: int) -> "Marginalized":
        """The model for states that are tuples, with this model's state at `index`."""
        return self._replace(paths=tuple((str(index), *path) for path in self.paths))

    def linear(self, state: PyTree) -> Coordinates:
        """The parts of a state that are integrated out."""
        leaves = [
            tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
            for path, _ in jax.tree.leaves_with_path(state)
        ]
        found = [[leaf[: len(path)] == path for leaf in leaves] for path in self.paths]
        for path, flags in zip(self.paths, found, strict=True):
            if not any(flags):
                names = [name for name, _ in named_leaves(state)]
                raise ValueError(
                    f"parts names {path[-1]!r}, but the state holds {names}. To name parts, make "
                    "the state a dict."
                )
        return Coordinates(state, (i for i in range(len(leaves)) if any(x[i] for x in found)))


def marginalize(model: StateSpaceModel, parts: str | Sequence[str] | None = None) -> Marginalized:
    """Integrate out a linear-Gaussian part of the state, by a Kalman filter in each particle.

    This is the Rao-Blackwellised filter of Schön, Gustafsson and Nordlund (2005). With nothing left
    to sample, it is the Kalman filter and smoother. The matrices are found from the model as it is
    written, and its first use raises if the parts are not linear and Gaussian given the rest.

    Args:
        model: the model.
        parts: the names of parts of a dict state. By default, all of the state.
    """
    require_model(model)
    names = [parts] if isinstance(parts, str) else parts
    if names is not None and not (isinstance(names, list | tuple | set) and names):
        raise TypeError(f'parts must name some of the state, as in ["level"], and got {parts!r}.')
    paths = ((),) if names is None else tuple((str(name),) for name in names)
    return Marginalized(model.initial, model.transition, model.observation, paths)


class Ties(NamedTuple):
    """Which leaves of a state, and of an observation, a Kalman filter has to deal with."""

    linear: Coordinates
    driven: Coordinates
    """What is sampled, but has a mean that rests on the linear parts."""
    seen: Coordinates


def find_ties(
    model: Marginalized, params: PyTree, state: PyTree, y: PyTree, inputs: PyTree
) -> Ties:
    """The ties, given some state and some row."""
    linear = model.linear(state)
    names = [name for name, _ in named_leaves(state)]
    for source, distribution in (
        ("initial distribution", model.initial(params)),
        ("transition", model.transition(params, state, inputs)),
    ):
        for name, normal in linear.pick(
            list(zip(names, by_leaf(distribution, state), strict=True))
        ):
            if normal is None:
                _refuse(
                    f"the {source} of {name!r} is not a Normal, a MultivariateNormal or a float"
                )
    moves = _tied(lambda x: model.transition(params, x, inputs), linear, state, state, "transition")
    seen = _tied(lambda x: model.observation(params, x, inputs), linear, state, y, "observation")
    driven = (i for i in moves if i not in linear.chosen)
    return Ties(linear, Coordinates(state, driven), Coordinates(y, seen))


def _tied(
    make: Callable[[PyTree], PyTree], linear: Coordinates, state: PyTree, value: PyTree, role: str
) -> list[int]:
    """Which leaves of `value`, a draw from `make(state)`, rest on the linear parts."""

    def pieces(vector: jax.Array) -> list[Any]:
        found: list[Any] = []
        for part, x in tree.pair(make(linear.put(vector, state)), value, f"The {role}"):
            normals = by_leaf(part, x, f"The {role}")
            if None not in normals:
                found.append(joint(normals))
            elif isinstance(part, Custom) and not tree.has_density(part):
                found += [(None, tree.sample(jax.random.key(0), part))] * len(normals)
            else:
                found += [(None, tree.terms(part, x, f"The {role}"))] * len(normals)
        return found

    tied = []
    for (name, _), (mean, rest) in zip(
        named_leaves(value), degrees(pieces, linear.ravel(state)), strict=True
    ):
        what = f"the {role}" + (f" of {name!r}" if len(jax.tree.leaves(value)) > 1 else "")
        if mean is not None and mean > AFFINE:
            _refuse(f"the mean of {what} passes the marginalised parts through `{mean.culprit}`")
        if set(jax.tree.leaves(rest)) - {CONSTANT}:
            how = "is not normal, and depends" if mean is None else "has noise that depends"
            _refuse(f"{what} {how} on the marginalised parts")
        tied.append(mean == AFFINE)
    return [i for i, is_tied in enumerate(tied) if is_tied]


def _refuse(reason: str) -> None:
    raise NotLinearGaussian(
        f"Cannot marginalise: {reason}. They have to be linear and Gaussian given the rest of the "
        "state, so name fewer `parts`, or use the model as it is."
    )
