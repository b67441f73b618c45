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
from jaxsamp.filtering.look_ahead import look_ahead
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

    def at(self, params: PyTree) -> Filtering:
        """The Feynman-Kac model at these parameters."""
        return Filtering(self.model, params, self.proposal, self.num_particles)

    def for_rows(
        self, key: Key, params: PyTree, rows: Row, active: jax.Array
    ) -> tuple[Filtering, Row]:
        """The Feynman-Kac model for these rows, and the rows as it takes them."""
        model = guard_jumps(self.at(params), first_row(rows))
        return (
            look_ahead(key, model, self.resampling, rows, active)
            if self.looks_ahead
            else (model, rows)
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
) -> Filter:
    """The checked settings of a filter."""
    if proposal is not None and (not callable(proposal) or hasattr(proposal, "log_prob")):
        raise TypeError("proposal must be a function (params, x, u, y) -> distribution.")
    require_arguments(proposal, "proposal", "params, x, u, y")
    return Filter(
        model,
        as_optional_function(proposal, "proposal"),
        as_resampling(resampler, ess_threshold),
        as_count(num_particles, "num_particles"),
    )
