"""What a run of chains gives, and the verdict on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp._jax.loops import update_if_any
from jaxsamp.core.status import Result, Status, brief, first_failure, require_one
from jaxsamp.core.struct import Struct
from jaxsamp.core.trees import PyTree, flatten, only_where, scalar_names
from jaxsamp.mcmc import diagnostics, mixing
from jaxsamp.mcmc.kernel import MOST_INVALID, State, Totals

# What has not moved in this many steps is stuck.
_STUCK_STEPS = 100
# The share of steps that may diverge.
_MOST_DIVERGENT = 0.01


class ChainsState(Struct):
    """Where a batch of chains stopped. Pass it as `initial` to go on, with the tuning kept."""

    states: State
    step: jax.Array
    """How many steps each chain has taken in all."""

    @property
    def position(self) -> PyTree:
        """Each chain's position."""
        return self.states.position

    @property
    def status(self) -> jax.Array:
        """Each chain's status."""
        return self.states.status


class _Findings(NamedTuple):
    """What the message of a failure says."""

    invalid_share: jax.Array
    divergent_share: jax.Array
    r_hat: PyTree
    frozen: PyTree


class Chains(Result):
    """Draws from a batch of chains. A chain's draws are NaN from a hard failure on."""

    samples: PyTree
    """Positions, or what `record` returned, with axes (chain, draw, ...)."""
    sample_stats: dict[str, jax.Array]
    """What the kernel reports of each draw, under ArviZ's names, such as "lp" and "diverging"."""
    acceptance_rate: jax.Array
    num_capped: jax.Array
    """How often a loop of each chain ended at its limit, which leaves the draws valid."""
    num_invalid: jax.Array
    """How many proposals each chain rejected after warm-up for a density of NaN or +inf."""
    num_divergent: jax.Array
    """How many of each chain's steps diverged after warm-up."""
    status: jax.Array
    failed_step: jax.Array
    """Each chain's first draw after a hard failure, or -1."""
    final: ChainsState
    _findings: _Findings

    _shown = ("samples", "acceptance_rate")
    _shown_if_any = ("num_invalid", "num_divergent")

    def summary(self) -> diagnostics.Summary:
        """Estimates and diagnostics, which say in words if the chains have not mixed."""
        require_one(self, rank=1)
        counts = {
            "proposals were rejected for a density of NaN or +inf": self.num_invalid.sum(),
            "steps diverged": self.num_divergent.sum(),
        }
        notes = tuple(f"{count} {what}." for what, count in counts.items() if count)
        return diagnostics.summarize(self.samples, self._outcome(), notes)

    def to_arviz(self) -> Any:
        """An ArviZ `DataTree`, with the groups `posterior` and `sample_stats`."""
        require_one(self, rank=1)
        shape = jax.tree.leaves(self.samples)[0].shape[:2]
        stats = {"diverging": np.zeros(shape, bool)} | self.sample_stats
        return diagnostics.to_arviz(self.samples, stats)

    def _explain(self, status: Status, run: tuple[int, ...]) -> str:
        found = jax.tree.map(lambda x: np.asarray(x)[run[:-1]], self._findings)
        general = super()._explain(status, run)
        if status == Status.INVALID_DENSITY and found.invalid_share > MOST_INVALID:
            place = brief(jax.tree.map(lambda x: x[run], self.final.states.invalid_at))
            return f"at {found.invalid_share:.1%} of the proposals, such as {place}, {general}"
        if status != Status.NOT_MIXED:
            return general
        if found.divergent_share > _MOST_DIVERGENT:
            return (
                f"{found.divergent_share:.1%} of the steps diverged, so the chains may have missed "
                "part of the posterior. Take smaller steps, as with a higher target_acceptance, "
                "give bounds as constraints, or write a hierarchy in its non-centred form"
            )
        frozen = jax.tree.map(lambda x: x[run[-1]], found.frozen)
        if any(x.any() for x in jax.tree.leaves(frozen)):
            return (
                f"{scalar_names(frozen)[flatten(frozen).argmax()]} never moved. Let warm-up choose "
                "its steps, or centre it if they are too small for floats of its size"
            )
        r_hats = flatten(found.r_hat)
        name = scalar_names(found.r_hat)[r_hats.argmax()]
        return f"R-hat is {r_hats.max():.3g} for {name}, so {general}"


def conclude(
    samples: PyTree,
    stats: PyTree,
    totals: Totals,
    moved: PyTree,
    final: ChainsState,
    num_steps: int,
    thin: int,
) -> Chains:
    """The result of a run. `moved` tells of each chain which continuous variables ever did.

    `totals` and `num_steps` leave out warm-up.
    """
    before = final.status
    # Block by block, since the many proposals of one would hide those of another.
    invalid_share = (totals.num_invalid.sum(0) / jnp.maximum(totals.num_proposals.sum(0), 1)).max()
    num_invalid = totals.num_invalid.sum(1, jnp.int32)
    is_void = (invalid_share > MOST_INVALID) & (num_invalid > 0) & (before == 0)
    samples = update_if_any(is_void.any(), lambda x: only_where(~is_void, x), samples)
    hard = first_failure({Status.INVALID_DENSITY: is_void}, before)
    sound = hard == 0

    is_long = num_steps >= _STUCK_STEPS
    findings = _Findings(
        invalid_share,
        totals.num_divergent.sum() / totals.num_steps.sum(dtype=float),
        mixing.disagreement(samples, sound),
        jax.tree.map(lambda x: ~x & is_long, moved),
    )
    unmixed = findings.divergent_share > _MOST_DIVERGENT
    for r_hat in jax.tree.leaves(findings.r_hat):
        unmixed |= r_hat.any()
    for frozen in jax.tree.leaves(findings.frozen):
        unmixed |= frozen.reshape(len(sound), -1).any(1)
    causes = {Status.STUCK: (totals.block_rates == 0).any(1) & is_long, Status.NOT_MIXED: unmixed}
    return Chains(
        samples,
        stats,
        only_where(sound, totals.block_rates.mean(1) / num_steps),
        totals.num_capped,
        num_invalid,
        totals.num_divergent,
        first_failure(causes, hard),
        jnp.where(sound, -1, jnp.where(is_void, 0, totals.num_steps // thin)),
        final._replace(states=final.states._replace(status=hard)),
        findings,
    )
