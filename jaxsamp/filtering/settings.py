"""The options that every use of a filter shares."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_optional_function
from jaxsamp.core.arrays import as_count
from jaxsamp.core.hints import require_arguments
from jaxsamp.core.struct import Struct, static
from jaxsamp.core.trees import PyTree, first_row
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.jumps import guard_jumps
from jaxsamp.filtering.kalman import Kalman, exact_filter
from jaxsamp.filtering.look_ahead import look_ahead, twistable
from jaxsamp.filtering.marginal import Marginalized, find_ties
from jaxsamp.filtering.model import StateSpaceModel
from jaxsamp.filtering.observations import Row
from jaxsamp.smc.selection import Resampling, as_resampling


class Filter(Struct):
    """A model and the settings of its filter."""

    model: StateSpaceModel
    proposal: Callable[..., PyTree] | None
    resampling: Resampling
    num_particles: int = static()
    looks_ahead: bool = static(default=False)
    """Whether all the later rows may guide the particles, which then no longer filter."""
    guess: Callable[..., Any] | None = None
    """The auxiliary filter's `look_ahead`."""

    def at(self, params: PyTree) -> Filtering:
        """The Feynman-Kac model at these parameters."""
        kind: Any = Kalman if isinstance(self.model, Marginalized) else Filtering
        return kind(self.model, params, self.proposal, self.num_particles, look_ahead=self.guess)

    def exact(self, params: PyTree, rows: Row) -> Kalman | None:
        """The Kalman filter, if the model is linear and Gaussian and the settings leave it free."""
        return exact_filter(self.at(params), first_row(rows)) if self.looks_ahead else None

    def is_exact(self, params: PyTree, rows: Row) -> bool:
        """Whether a run is sure to sample nothing."""
        return getattr(self.model, "paths", None) == ((),) or bool(self.exact(params, rows))

    def sees_ahead(self, params: PyTree, rows: Row) -> bool:
        """Whether a run is exact, or may twist the whole state."""
        if not self.looks_ahead or isinstance(self.model, Marginalized):
            return self.is_exact(params, rows)
        found = twistable(self.at(params), first_row(rows.inputs))
        return found is not None and found[1]

    def for_rows(
        self, key: Key, params: PyTree, rows: Row, active: jax.Array
    ) -> tuple[Filtering, Row]:
        """The Feynman-Kac model for these rows, and the rows as it takes them."""
        model = guard_jumps(self.at(params), first_row(rows))
        if not self.looks_ahead or isinstance(model, Kalman):
            return model, rows
        return look_ahead(key, model, self.resampling, rows, active)

    def sampling_all(self, params: PyTree, rows: Row) -> "Filter":
        """The settings whose particles hold the whole state, as a path needs."""
        if not isinstance(model := self.model, Marginalized):
            return self
        row = first_row(rows)
        find_ties(model, params, self.at(params).specimen(row.inputs), row.values, row.inputs)
        return self._replace(
            model=StateSpaceModel(model.initial, model.transition, model.observation)
        )

    def looking_ahead(self) -> "Filter":
        """The settings that let later rows guide the particles, unless a proposal does."""
        return self._replace(looks_ahead=self.proposal is None)

    def in_order(self) -> "Filter":
        """The settings that a `Monitor` needs."""
        return self._replace(resampling=self.resampling._replace(in_order=True))


def as_filter(
    model: StateSpaceModel,
    num_particles: Any,
    proposal: Any = None,
    resampler: Any = "systematic",
    ess_threshold: Any = 0.5,
    guess: Any = None,
) -> Filter:
    """The checked settings of a filter."""
    if proposal is not None and (not callable(proposal) or hasattr(proposal, "log_prob")):
        raise TypeError("proposal must be a function (params, x, u, y) -> distribution.")
    require_arguments(proposal, "proposal", "params, x, u, y")
    require_arguments(guess, "look_ahead", "params, x, u, y")
    if proposal is not None and isinstance(model, Marginalized):
        raise ValueError(
            "A marginalised model takes no proposal. Use look_ahead, or the model as it was."
        )
    return Filter(
        model,
        as_optional_function(proposal, "proposal"),
        as_resampling(resampler, ess_threshold),
        as_count(num_particles, "num_particles"),
        guess=as_optional_function(guess, "look_ahead"),
    )
