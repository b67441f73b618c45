"""The loop over a sampler's stages, and its result.

A plain call steers the loop from Python, so that chains and filters can go to every core and
device, and Ctrl-C is heard. Under `jit` the same steps make one program.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from jaxsamp._jax.chunks import in_chunks
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.programs import is_tracing
from jaxsamp._jax.random import Key
from jaxsamp.bayes import moves, stages
from jaxsamp.bayes.particles import Problem
from jaxsamp.bayes.stages import Progress, Run
from jaxsamp.core.status import Result, Status, first_failure
from jaxsamp.core.trees import only_where
from jaxsamp.weights.logspace import failure_mark
from jaxsamp.weights.sample import WeightedSample

NO_GRADIENT = (
    "Cannot differentiate an SMC sampler, since acceptance jumps. The gradient of the log evidence "
    "is the posterior's expectation of the gradient of the log prior and the log-likelihood."
)
FEWEST = 64
"""The fewest particles that can tune the moves, and estimate an error."""


class Evidence(Result):
    """A posterior sample, and the evidence for its model."""

    posterior: WeightedSample
    """Equally weighted draws. Its `ess` counts their independent families, and errs low."""
    log_evidence: jax.Array
    """The log of the marginal likelihood. -inf after a hard failure."""
    log_evidence_error: jax.Array
    """Its Monte Carlo standard error, from this run alone: inf if none can be trusted."""
    num_stages: jax.Array
    """How often the particles were resampled and moved."""
    status: jax.Array

    _shown: ClassVar[tuple[str, ...]] = ("log_evidence", "log_evidence_error", "mean", "num_stages")

    @property
    def mean(self) -> Any:
        """The posterior mean."""
        return self.posterior.mean


def sample(key: Key, problem: Problem, size: int, progress: bool, least_renewal: float = 0) -> Run:
    """Run to the end, to a failure, or to a stage that renews its estimates too seldom."""
    run = stages.begin(key, problem, size=size)
    size, bar = len(run.log_weights), _Bar(problem.num_rows) if progress else None
    numbers = np.arange(size, dtype=np.int32)
    look_ahead = in_chunks(stages.look_ahead, problem, size, run.chunk_size)
    pairs = size // (2 * moves.KEPT), max(run.chunk_size // 2, 1)
    run_chains = in_chunks(moves.run_chains, problem, *pairs)

    def goes_on(at: Progress) -> Any:
        return (at.status == 0) & ~at.is_done & (at.renewal >= least_renewal)

    def needs_rows(at: Progress) -> Any:
        return goes_on(at) & ~at.is_due

    def take_rows(run: Run) -> Run:
        shared = run.key, run.progress.num_stages, run.progress.num_rows, run.block
        rows = numbers, run.particles.position, run.particles.fit.memory
        return stages.take_rows(run, *look_ahead(shared, rows))

    def move(run: Run) -> Run:
        run, stage, starts = stages.resample(run)
        run = stages.take_chains(run, starts[1], *run_chains(stage, starts))
        return _while(needs_rows, take_rows, run, bar) if problem.num_rows > 1 else run

    try:
        run = _while(needs_rows, take_rows, run, bar)
        run = _while(goes_on, move, run, bar)
    finally:
        if bar is not None:
            bar.finish(run.progress)
    return run


def _while(
    holds: Callable[[Progress], Any], step: Callable[[Run], Run], run: Run, bar: "_Bar | None"
) -> Run:
    def shown(run: Run) -> Run:
        run = step(run)
        if bar is not None:
            bar.show(run.progress)
        return run

    if is_tracing():
        return lax.while_loop(lambda run: holds(run.progress), shown, run)
    while holds(jax.tree.map(np.asarray, run.progress)):
        run = shown(run)
    return run


class _Bar:
    """The share of the likelihood that has been taken in. It opens when the work begins."""

    def __init__(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self.bar: Any = None

    def show(self, at: Progress) -> None:
        self._call(self._update, at)

    def finish(self, at: Progress) -> None:
        self._call(self._close, at)

    def _call(self, fn: Callable[[Progress], None], at: Progress) -> None:
        if is_tracing():
            jax.debug.callback(fn, at)
        else:
            fn(at)

    def _update(self, at: Progress) -> None:
        if self.bar is None:
            unit = "rows" if self.num_rows > 1 else "temperature"
            layout = "{l_bar}{bar}| " + unit + " {n:.4g}/{total} [{elapsed}{postfix}]"
            self.bar = tqdm(total=self.num_rows, bar_format=layout, miniters=0)
        self.bar.set_postfix(stage=int(at.num_stages), refresh=False)
        self.bar.n = int(at.num_rows) - 1 + float(at.fraction)
        self.bar.update(0)

    def _close(self, _: Progress) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


@compiled
def finish(run: Run, *, size: int) -> Evidence:
    """The result of a run, with `size` draws."""
    failure, is_degenerate = run.progress.status, run.degenerate_at >= 0
    ok, value = failure == 0, run.log_gains.sum()
    # A log-likelihood is rounded in its last digits, however many particles there are.
    variance = run.ancestry.variance + jnp.square(jnp.finfo(value.dtype).eps * value)
    is_degenerate |= variance > 1
    posterior = WeightedSample._of(
        only_where(ok, jax.tree.map(lambda x: x[:size], run.particles.position)),
        jnp.where(ok, jnp.zeros(size, value.dtype), failure_mark(failure).astype(value.dtype)),
        jnp.repeat(run.ancestry.families, moves.KEPT)[:size],
        log_offset=jnp.where(ok, value, 0),
        offset_variance=variance,
    )
    posterior = posterior._replace(
        _inherited=posterior._inherited._replace(degenerate=is_degenerate)
    )
    return Evidence(
        posterior,
        jnp.where(ok, value, -jnp.inf),
        only_where(ok, jnp.where(is_degenerate, jnp.inf, jnp.sqrt(variance))),
        run.progress.num_stages,
        first_failure({Status.DEGENERATE: is_degenerate}, failure),
    )
