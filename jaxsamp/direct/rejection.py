"""Rejection sampling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._device.prefix_sum import prefix_sum
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.indexing import put
from jaxsamp._jax.loops import while_any
from jaxsamp._jax.random import Key, as_key, derive, uniform
from jaxsamp.core.arrays import as_count, as_floats
from jaxsamp.core.status import Result, Status, first_failure
from jaxsamp.core.trees import LogDensity, PyTree, only_where, select, strongly_typed
from jaxsamp.direct.importance import as_target, log_ratio
from jaxsamp.distributions import tree
from jaxsamp.weights.logspace import failure_of, peak_of

_NO_GRADIENT = (
    "Cannot differentiate rejection sampling, since acceptance jumps. "
    "Use importance_sample or inverse_transform, which have gradients."
)
_BLOCKS = 256, 2**14
# The trials allowed at the outset are those that this many draws would take at the lowest rate.
_GRACE = 20


class RejectionResult(Result):
    """Independent draws from the target. They are NaN if the run failed."""

    samples: PyTree
    acceptance_rate: jax.Array
    log_normalizer: jax.Array
    """An estimate of the log of the target's integral."""
    max_log_ratio: jax.Array
    """The largest log of target over proposal that was seen. `log_bound` has to be above it."""
    status: jax.Array

    _shown = ("samples", "acceptance_rate", "log_normalizer")

    def _detail(self, run: tuple[int, ...]) -> str:
        broken = self.status[run] == Status.BROKEN_ENVELOPE.value
        return f", with a log ratio of {self.max_log_ratio[run]:.6g}" if broken else ""


def rejection_sample(
    key: Key,
    log_density: LogDensity,
    proposal: PyTree,
    num_samples: int,
    *,
    log_bound: Any,
    min_acceptance_rate: float = 1e-5,
) -> RejectionResult:
    """Exactly `num_samples` independent draws from the target, by rejection (von Neumann, 1951).

    Args:
        key: a random key.
        log_density: the target's, for one sample. It need not be normalised.
        proposal: a distribution.
        num_samples: how many draws to return.
        log_bound: log k, where k times the proposal's density is nowhere below the target's.
        min_acceptance_rate: give up, with a status, once the rate is clearly below this.
    """
    key = as_key(key)
    log_density = as_target(log_density, proposal)
    (log_bound,) = as_floats(log_bound)
    if log_bound.shape:
        raise ValueError(f"log_bound must be one number, and has shape {log_bound.shape}.")
    if not 0 < min_acceptance_rate <= 1:
        raise ValueError(f"min_acceptance_rate must be in (0, 1], and got {min_acceptance_rate}.")
    size = as_count(num_samples, "num_samples")
    return _rejection_sample(key, log_density, proposal, log_bound, min_acceptance_rate, size=size)


class _Tally(NamedTuple):
    rounds: jax.Array
    accepted: jax.Array
    peak: jax.Array
    status: jax.Array


@compiled
def _rejection_sample(
    key: Key,
    log_density: LogDensity,
    proposal: PyTree,
    log_bound: jax.Array,
    min_rate: Any,
    *,
    size: int,
) -> RejectionResult:
    block = min(max(size // 4, _BLOCKS[0]), _BLOCKS[1])

    def propose(key: Key) -> tuple[PyTree, tuple[jax.Array, jax.Array]]:
        def weigh(_: None, proposal: PyTree, x: PyTree) -> Any:
            return x, log_ratio(log_density, proposal, x)

        return tree.sample_each(key, lambda _: proposal, None, block, weigh)

    def going(tally: _Tally) -> jax.Array:
        return (tally.accepted < size) & (tally.status == 0)

    def one_round(state: tuple[PyTree, _Tally]) -> tuple[PyTree, _Tally]:
        kept, tally = state
        draw_key, test_key = (derive(key, tally.rounds, family) for family in range(2))
        draws, (ratio, terms) = propose(draw_key)
        accept = jnp.log(uniform(test_key, (block,), ratio.dtype)) < ratio - log_bound
        counts, count = prefix_sum(accept)
        # The rest go to a spare last row: skipping them would be a branch that no CPU can predict.
        slots = jnp.where(accept, jnp.minimum(tally.accepted + counts - 1, size), size)
        kept = jax.tree.map(lambda rows, new: put(rows, slots, new), kept, draws)

        rounds, accepted = tally.rounds + 1, tally.accepted + count
        peak = jnp.maximum(tally.peak, peak_of(ratio))
        rounding = 32 * jnp.finfo(ratio.dtype).eps * (1 + terms)
        causes = {
            Status.BROKEN_ENVELOPE: (ratio - rounding > log_bound).any(),
            Status.TOO_FEW_ACCEPTED: (accepted < size)
            & (rounds * min_rate * block > accepted + _GRACE),
        }
        status = first_failure(causes, jnp.where(peak == -jnp.inf, 0, failure_of(peak)))
        return kept, select(going(tally), _Tally(rounds, accepted, peak, status), tally)

    def run() -> RejectionResult:
        draws, (ratio, _) = jax.eval_shape(propose, key)
        kept = jax.tree.map(lambda x: jnp.zeros((size + 1, *x.shape[1:]), x.dtype), draws)
        status = first_failure({Status.INVALID_DENSITY: jnp.isnan(log_bound)})
        tally = strongly_typed(
            _Tally(jnp.int32(0), jnp.int32(0), jnp.full((), -jnp.inf, ratio.dtype), status)
        )
        kept, tally = while_any(lambda s: going(s[1]), one_round, (kept, tally))
        rate = tally.accepted / jnp.maximum(tally.rounds, 1) / block
        estimates = jax.tree.map(lambda x: x[:size], kept), log_bound + jnp.log(rate)
        samples, log_normalizer = only_where(tally.status == 0, estimates)
        return RejectionResult(samples, rate, log_normalizer, tally.peak, tally.status)

    return without_gradient(run, _NO_GRADIENT)
