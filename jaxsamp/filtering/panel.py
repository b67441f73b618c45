"""Panels: independent series of one model, with shared parameters and parameters of their own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsamp._device import tricks
from jaxsamp._jax.random import Key, derive
from jaxsamp.core.arrays import as_arrays, leading_size
from jaxsamp.core.status import first_failed
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, first_row, named_leaves, shapes
from jaxsamp.filtering.model import as_problem, as_series, require_model
from jaxsamp.filtering.run import estimate_likelihood
from jaxsamp.filtering.settings import Filter

# How many particles, over all filters, are moved at once: what fits a CPU's cache, or fills a GPU.
_CPU_PARTICLES, _GPU_PARTICLES = 2**13, 2**20


class Panel(Struct):
    """Independent series of any lengths, to pass in place of `observations`.

    `log_likelihood`, `maximize_likelihood`, `iterated_filtering`, `profile_likelihood` and `pmmh`
    take one. Each series has a filter of its own, with `num_particles` particles.

    Args:
        observations: a list with the observations of each series.
        inputs: a list with the inputs of each series, or None.
        specific: the names of the parameters that differ between series, with dots for nested
            ones. Each has a leading axis of series, and the model sees its own series' value.
    """

    observations: PyTree
    """As (series, row, ...). A short series is padded to the length of the longest."""
    inputs: PyTree
    num_rows: jax.Array | None
    """The length of each series, or None if they are equal."""
    specific: tuple[str, ...] = static()

    def __init__(
        self,
        observations: Sequence[PyTree],
        inputs: Sequence[PyTree] | None = None,
        specific: Sequence[str | int] = (),
    ) -> None:
        if not (isinstance(observations, list | tuple) and observations):
            raise TypeError(
                "A Panel's observations must be a list with one entry for each series, such as "
                "[table[town] for town in towns], or list(array) if each row is a series."
            )
        inputs = [None] * len(observations) if inputs is None else inputs
        if not isinstance(inputs, list | tuple) or len(inputs) != len(observations):
            raise ValueError(
                f"A Panel's inputs must be a list with an entry for each of its "
                f"{len(observations)} series. If they have the same inputs, repeat them."
            )
        series = [_as_series(*given) for given in enumerate(zip(observations, inputs, strict=True))]
        rows = [jax.tree.map(lambda x: x.shape[1:], one) for one in series]
        if odd := [i for i, row in enumerate(rows) if row != rows[0]]:
            raise ValueError(
                f"Series may differ only in length, but a row of (observations, inputs) has shape "
                f"{rows[0]} in series 0 and {rows[odd[0]]} in series {odd[0]}."
            )
        lengths = np.array([leading_size(one, "observations") for one in series], np.int32)
        observations, inputs = jax.tree.map(lambda *x: _stack(x, int(lengths.max())), *series)
        names = [specific] if isinstance(specific, str | int) else specific
        self._set(
            observations=observations,
            inputs=inputs,
            num_rows=None if lengths.min() == lengths.max() else lengths,
            specific=tuple(map(str, names)),
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The number of series, and the length of the longest."""
        return jax.tree.leaves(self.observations)[0].shape[:2]

    def is_specific(self, params: PyTree) -> PyTree:
        """Whether each leaf of `params` has an axis of series."""
        paths = [path for path, _ in named_leaves(params)]
        for name in self.specific:
            if not any(_is_under(path, name) for path in paths):
                raise ValueError(f"specific names {name!r}, but the parameters are {paths}.")
        flags = [any(_is_under(path, name) for name in self.specific) for path in paths]
        return jax.tree.unflatten(jax.tree.structure(params), flags)

    def own(self, params: PyTree, index: Any) -> PyTree:
        """The parameters as one series sees them."""
        flags = self.is_specific(params)
        for (name, leaf), flag in zip(named_leaves(params), jax.tree.leaves(flags), strict=True):
            if flag and jnp.shape(leaf)[:1] != self.shape[:1]:
                raise ValueError(
                    f"{name} is specific, so it needs a leading axis of {self.shape[0]} series, "
                    f"and has shape {shapes(leaf)}. Give each a value, as in np.full(n, start)."
                )
        return jax.tree.map(lambda x, flag: jnp.asarray(x)[index] if flag else x, params, flags)

    def series(self, index: Any) -> tuple[PyTree, PyTree, jax.Array | None]:
        """The observations, the inputs and the `num_rows` of one series."""
        index = index if self.shape[0] > 1 else 0
        given = self.observations, self.inputs, self.num_rows
        return jax.tree.map(lambda x: jnp.asarray(x)[index], given)

    def each(
        self, run: Callable[[Key, jax.Array, jax.Array], PyTree], keys: Key, num_particles: int
    ) -> PyTree:
        """`run(key, number, index)` for each of `keys` and each series, as (key, series, ...)."""
        count = self.shape[0]

        def job(place: jax.Array) -> PyTree:
            number, index = jnp.divmod(place, count)
            return run(keys[number] if count == 1 else derive(keys[number], index), number, index)

        most = (_CPU_PARTICLES if tricks.on_cpu() else _GPU_PARTICLES) // num_particles
        results = _in_batches(job, len(keys) * count, max(most, 1))
        return jax.tree.map(lambda x: x.reshape(len(keys), count, *x.shape[1:]), results)

    def estimate(self, key: Key, settings: Filter, params: PyTree) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of all the series, and the first hard failure among them."""

        def one(key: Key, _: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            found = estimate_likelihood(key, settings, self.own(params, index), *self.series(index))
            return found.value, found.status

        values, statuses = first_row(self.each(one, key[None], settings.num_particles))
        return values.sum(), first_failed(statuses)[0]


def as_panel(
    model: Any, params: PyTree, observations: PyTree, inputs: PyTree
) -> tuple[PyTree, Panel]:
    """The checked parameters and data. A single series becomes a panel of one."""
    if not isinstance(observations, Panel):
        params, observations, inputs = as_problem(model, params, observations, inputs)
        observations, inputs = jax.tree.map(lambda x: x[None], (observations, inputs))
        panel = object.__new__(Panel)
        panel._set(observations=observations, inputs=inputs, num_rows=None, specific=())
        return params, panel
    if inputs is not None:
        raise ValueError("A Panel holds its own inputs: pass them as Panel(observations, inputs).")
    require_model(model)
    return as_arrays(params, "params"), observations


def _as_series(index: int, given: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    try:
        return as_series(*given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In series {index} of the Panel: {error}") from None


def _stack(columns: Sequence[Any], length: int) -> Any:
    """Arrays as one, each padded with its last row."""
    xp = jnp if any(isinstance(x, jax.core.Tracer) for x in columns) else np
    dtype = jnp.result_type(*columns)
    rows = [xp.asarray(x, dtype)[np.minimum(np.arange(length), len(x) - 1)] for x in columns]
    return xp.stack(rows)


def _is_under(path: str, name: str) -> bool:
    return path == name or path.startswith(f"{name}.")


def _in_batches(job: Callable[[jax.Array], PyTree], count: int, most: int) -> PyTree:
    """`vmap(job)(arange(count))`, in equal batches, since a remainder would be compiled again."""
    turns = math.ceil(count / most)
    size = math.ceil(count / turns)
    places = np.minimum(np.arange(turns * size, dtype=np.int32), count - 1)
    batch = jax.vmap(job) if size > 1 else lambda x: jax.tree.map(lambda y: y[None], job(x[0]))
    if turns == 1:
        return batch(jnp.asarray(places))
    results = lax.map(batch, places.reshape(turns, size))
    return jax.tree.map(lambda x: x.reshape(len(places), *x.shape[2:])[:count], results)
