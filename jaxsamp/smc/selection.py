"""When a cloud is resampled, and which ancestors it goes on from."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._device.residuals import kept
from jaxsamp._device.unrolling import own_zeros
from jaxsamp._jax.gradients import tangent_only
from jaxsamp._jax.indexing import owners, take
from jaxsamp._jax.loops import if_any
from jaxsamp._jax.random import clone_keys
from jaxsamp.core.struct import Struct, static
from jaxsamp.weights.logspace import Weights, normalize
from jaxsamp.weights.resampling import (
    Resampler,
    ResamplingNoise,
    ancestors,
    as_resampler,
    offspring_ends,
)


class Selection(NamedTuple):
    """Where each particle of the next cloud comes from."""

    ancestors: jax.Array
    log_weights: jax.Array
    """What each particle weighs before it moves. They are normalised, at least on average."""
    is_resampled: bool | jax.Array
    ends: jax.Array | None
    """If the ancestors are in order, the cumulative number of offspring of the old particles."""


class Resampling(Struct):
    """Adaptive resampling: a scheme, and the share of the particles that the ESS may fall to."""

    resampler: Resampler
    ess_threshold: Any
    always: bool | None = static()
    """Whether every step resamples, or none does; None if that depends on the ESS."""
    in_order: bool = static(default=False)
    """Whether to keep relatives side by side, whatever the scheme."""

    def select(
        self, noise: ResamplingNoise, weights: Weights, log_twist: jax.Array | None = None
    ) -> Selection:
        """Choose ancestors by weight times twist, and take the twist out of their offspring."""
        size, own = len(weights.log_weights), weights.log_normalized
        same = jnp.arange(size, dtype=jnp.int32)
        unchanged = same, same + 1 if self.in_order else None
        if self.always is False:
            return Selection(same, own, False, unchanged[1])
        if log_twist is not None:
            weights = normalize(lax.stop_gradient(jnp.where(own == -jnp.inf, own, own + log_twist)))
        weights, threshold = lax.stop_gradient(weights), self.ess_threshold
        due = self.always or (weights.ess < threshold * size) | (threshold >= 1)

        def choose() -> tuple[jax.Array, jax.Array | None]:
            given = self.resampler, clone_keys(noise), weights, size
            if not self.in_order:
                return jnp.where(due, ancestors(*given), same), None
            ends = jnp.where(due, offspring_ends(*given), same + 1)
            return owners(ends, size, own_zeros(weights.log_weights)), ends

        indices, ends = if_any(due, choose, unchanged)
        indices = kept(indices)
        # A child keeps the derivative of its ancestor's weight (Ścibior and Wood, 2021).
        reset = tangent_only(take(own, indices)) - math.log(size)
        if log_twist is not None:
            reset += weights.log_total - lax.stop_gradient(take(log_twist, indices))
            reset = jnp.where(weights.status == 0, reset, weights.log_total_or_mark)
        return Selection(indices, jnp.where(due, reset, own), due, ends)


def as_resampling(resampler: Any, ess_threshold: Any) -> Resampling:
    """The checked options."""
    always = None
    if not isinstance(ess_threshold, jax.core.Tracer):
        if not 0 <= ess_threshold <= 1:
            raise ValueError(
                f"ess_threshold is a share of the particles, from 0 to 1, and got {ess_threshold}."
            )
        ess_threshold = float(ess_threshold)
        always = {0.0: False, 1.0: True}.get(ess_threshold)
    return Resampling(as_resampler(resampler), ess_threshold, always)
