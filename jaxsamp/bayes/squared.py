"""SMC² (Chopin, Jacob and Papaspiliopoulos, 2013): a sampler whose particles each run a filter."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax import devices, memory
from jaxsamp._jax.compiled import compiled
from jaxsamp._jax.gradients import without_gradient
from jaxsamp._jax.programs import is_tracing
from jaxsamp._jax.random import Key, as_key, clone_keys
from jaxsamp.bayes.particles import Pace, Problem
from jaxsamp.bayes.prior import as_prior
from jaxsamp.bayes.sampler import FEWEST, NO_GRADIENT, Evidence, finish, sample
from jaxsamp.bayes.stages import Run
from jaxsamp.core.arrays import as_count, leading_size
from jaxsamp.core.series import SeriesResult
from jaxsamp.core.trees import PyTree, first_row, only_where, strongly_typed
from jaxsamp.filtering.model import StateSpaceModel, as_problem
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.smc import engine

# Filters need more particles once a new estimate is accepted this seldom: its log has an sd of 1.6.
_LEAST_RENEWAL = 0.25
_MOST_PARTICLES = 2**13


class SequentialEvidence(Evidence, SeriesResult):
    """A posterior sample, and the evidence for its model, row by row."""

    log_evidence_steps: jax.Array
    """log p(y_t | y_1..y_{t-1}) for each row, or NaN from a hard failure on."""
    failed_step: jax.Array
    """The row at which the run failed or was first degenerate, or -1."""
    num_particles: jax.Array
    """The particles that each filter had in the end."""

    _shown = (*Evidence._shown, "num_particles")
    _tabled = ("log_evidence_steps",)


def smc_squared(
    key: Key,
    model: StateSpaceModel,
    prior: PyTree,
    observations: PyTree,
    *,
    num_parameters: int,
    num_particles: int,
    constraints: PyTree = None,
    inputs: PyTree = None,
    progress: bool = False,
) -> SequentialEvidence:
    """A model's posterior and evidence, by SMC² (Chopin, Jacob and Papaspiliopoulos, 2013).

    Each draw of the parameters runs a bootstrap filter, so the model may be a simulator. As the
    rows come in, the draws are resampled and moved as in `tempered_smc`.

    Args:
        prior: of the model's parameters, as for `tempered_smc`.
        num_parameters: how many draws of them there are. A thousand suit most problems.
        num_particles: in each filter, at first. When the filters turn too noisy, a plain call
            doubles it, as often as the whole series seems to need, and goes over the rows again.
            Under `jit` or `vmap` it is fixed, and too few give `DEGENERATE`.
        constraints: as for `tempered_smc`.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    key, size = as_key(key), as_count(num_parameters, "num_parameters", FEWEST)
    _, observations, inputs = as_problem(model, None, observations, inputs)
    settings = as_filter(model, num_particles, ess_threshold=1)
    problem = _Filters(as_prior(prior, constraints), settings, _prepare(observations, inputs))

    def run(problem: _Filters, may_grow: bool) -> SequentialEvidence:
        count = problem.settings.num_particles
        ended = sample(key, problem, size, progress, _LEAST_RENEWAL * may_grow)
        if not may_grow or ended.progress.is_done or ended.progress.status != 0:
            return _finish(ended, size=size, num_particles=count)
        more, room = _more_particles(ended, count)
        settings = problem.settings._replace(num_particles=more)
        return run(problem._replace(settings=settings), more < room)

    may_grow = not is_tracing() and settings.num_particles < _MOST_PARTICLES
    return without_gradient(lambda: run(problem, may_grow), NO_GRADIENT)


_prepare = compiled(prepare)


def _more_particles(run: Run, count: int) -> tuple[int, float]:
    """The next number of particles, and the one beyond which they cannot be doubled.

    The variance of a log-likelihood grows as the rows over the particles. Starting again is exact,
    and costs about as much as the weights of an exchange step would lose.
    """
    fitting = count * devices.least(memory.capacity()) / (32 * memory.size_of(run.particles))
    room = min(fitting, _MOST_PARTICLES) / 2
    growth = min(len(run.log_gains) / int(run.progress.num_rows), 8, 2 * room / count)
    return count * 2 ** max(round(math.log2(growth)), 1), room + 1


class _Filters(Problem):
    """A filter's estimate of the likelihood."""

    settings: Filter
    rows: Row

    pace = Pace(ess_share=0.7, most_weight=math.inf, most_thin=10)
    is_noisy = True

    @property
    def num_rows(self) -> int:
        return leading_size(self.rows, "observations")

    def start(self, keys: Key, positions: PyTree) -> engine.Cloud:
        def one(key: Key, params: PyTree) -> engine.Cloud:
            key = engine.draw_noise(key, 0, 1)[0]
            return self.settings.at(params).start(key, first_row(self.rows.inputs))

        return strongly_typed(jax.vmap(one)(clone_keys(keys), positions))

    def step(
        self, keys: Key, positions: PyTree, memory: engine.Cloud, row: Any
    ) -> tuple[engine.Cloud, jax.Array]:
        given = jax.tree.map(lambda x: x[row], self.rows)

        def one(key: Key, params: PyTree, old: engine.Cloud) -> tuple[engine.Cloud, jax.Array]:
            model, noise = self.settings.at(params), first_row(engine.draw_noise(key, row, 1)[1])
            new = engine.step(model, self.settings.resampling, old, given, noise).new
            # A cloud that has failed stays so.
            gain, earlier = new.weights.log_total_or_mark, old.weights.log_total_or_mark
            return new, jnp.where(old.weights.status == 0, gain, earlier)

        return jax.vmap(one)(clone_keys(keys), positions, memory)


@compiled
def _finish(run: Run, *, size: int, num_particles: int) -> SequentialEvidence:
    result, at = finish(run, size=size), run.progress
    last = jnp.maximum(at.num_rows - 1, 0)
    usable = (at.status == 0) | (jnp.arange(len(run.log_gains)) < last)
    return SequentialEvidence(
        **vars(result),
        log_evidence_steps=only_where(usable, run.log_gains),
        failed_step=jnp.where(at.status == 0, run.degenerate_at, last),
        num_particles=jnp.asarray(num_particles, jnp.int32),
    )
