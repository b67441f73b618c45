"""Iterated filtering (IF2): the filter, run on a model whose parameters take a cooling random walk.

E. L. Ionides, D. Nguyen, Y. Atchadé, S. Stoev and A. A. King, Inference for dynamic and latent
variable models via iterated, perturbed Bayes maps (2015).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsamp._jax.indexing import take
from jaxsamp._jax.random import Key, fork
from jaxsamp.core.arrays import as_lengths, leading_size
from jaxsamp.core.status import Status, first_failure
from jaxsamp.core.trees import PyTree, first_row, flatten
from jaxsamp.distributions import Normal, tree
from jaxsamp.filtering.feynman_kac import Filtering
from jaxsamp.filtering.model import StateSpaceModel, as_problem, as_state
from jaxsamp.filtering.observations import Row, prepare
from jaxsamp.filtering.settings import Filter, as_filter
from jaxsamp.learn.loop import Fit, FitState, Method, Step, Trace, run
from jaxsamp.smc import engine
from jaxsamp.weights.logspace import normalize, weighted_mean
from jaxsamp.weights.resampling import Resampler, ancestors, resampling_noise

# Over one pass of the series, the first walk spreads this far. The last is this share of it.
_SPREAD, _COOLING = 0.6, 0.04
_AVERAGED = 0.1
_MAX_SCATTER = 5.0
_IMPOSSIBLE = -1e9


def iterated_filtering(
    key: Key,
    model: StateSpaceModel,
    params: PyTree,
    observations: PyTree,
    *,
    num_particles: int,
    constraints: PyTree = None,
    inputs: PyTree = None,
    proposal: Callable[..., PyTree] | None = None,
    resampler: Resampler = "systematic",
    ess_threshold: float = 0.5,
    num_steps: int = 100,
    step_size: PyTree = None,
    progress: bool = False,
) -> Fit:
    """Maximise the likelihood by IF2, which needs no gradient, so the model may be a simulator.

    The trace's objective is the log-likelihood of the perturbed model.

    Args:
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
        num_steps: the number of passes over the series.
        step_size: the walk's sd for each row of the first pass, on the unconstrained scale, as a
            number or a pytree prefix. It cools 25-fold. By default 0.6 / sqrt(rows), times
            the size of a start that is unconstrained and above 1.
        progress: show a bar.

    The other arguments are `particle_filter`'s.
    """
    params, observations, inputs = as_problem(model, params, observations, inputs)
    settings = as_filter(model, num_particles, proposal, resampler, ess_threshold)
    step_size = as_lengths(step_size, "step_size")
    method = _Iterated(params, constraints, num_steps, settings, observations, inputs, step_size)
    return run(key, method, progress)


class _Forgiving(Filtering):
    """From a poor start an observation may be impossible for every particle. The swarm goes on."""

    def weigh(self, row: Row, states: PyTree, log_ratios: jax.Array) -> jax.Array:
        log_potentials = jnp.maximum(super().weigh(row, states, log_ratios), _IMPOSSIBLE)
        return jnp.where(log_ratios == -jnp.inf, log_ratios, log_potentials)


class _Iterated(Method):
    """The carry is the swarm: a vector of unconstrained parameters for each particle."""

    settings: Filter
    observations: PyTree
    inputs: PyTree
    step_size: PyTree

    def begin(self, key: Key) -> PyTree:
        free = self.space.as_tree(self.space.unconstrain(self.space.position))
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.settings.num_particles, *x.shape)), free
        )

    def advance(self, key: Key, number: jax.Array, params: PyTree, swarm: PyTree) -> Step:
        space, model, proposal = self.space, self.settings.model, self.settings.proposal
        length = leading_size(self.observations, "observations")
        if self.step_size is None:
            sizes = space.units() * _SPREAD / math.sqrt(length)
        else:
            sizes = space.ravel(self.step_size)
        sizes = space.as_tree(sizes * _COOLING ** (number / self.num_steps))

        def at(free: PyTree) -> PyTree:
            return space.constrain(flatten(free))

        def walk(free: PyTree) -> PyTree:
            return jax.tree.map(Normal, free, sizes)

        def perturbed(move: Callable[..., PyTree]) -> Callable[..., PyTree]:
            return lambda _, x, *given: (walk(x[0]), move(at(x[0]), x[1], *given))

        def first_state(free: PyTree, _: PyTree, state: PyTree) -> PyTree:
            return as_state(model, at(free), state, first_row(self.inputs))

        walk_key, filter_key, *swarm_keys = fork(key, 4)
        initial_key, noise = engine.draw_noise(filter_key, 0, length)
        size = self.settings.num_particles
        swarm = tree.sample_each(walk_key, walk, swarm, size, lambda _, __, free: free)
        states = tree.sample_each(
            initial_key, lambda free: model.initial(at(free)), swarm, size, first_state
        )
        augmented = model._replace(
            transition=perturbed(model.transition),
            observation=lambda _, x, u: model.observation(at(x[0]), x[1], u),
        )
        filtering = _Forgiving(augmented, None, proposal and perturbed(proposal), size)
        cloud = engine.Cloud((swarm, states), normalize(jnp.zeros(size)))
        rows = prepare(self.observations, self.inputs)
        result = engine.run(filtering, self.settings.resampling, cloud, rows, noise, {})
        (swarm, _), weights = result.last
        value = result.log_gains.sum()
        value = jnp.where((result.status == 0) & (value > _IMPOSSIBLE / 2), value, -jnp.inf)
        kept = ancestors("systematic", resampling_noise(*swarm_keys), weights, size)
        return Step(at(weighted_mean(weights, swarm)), take(swarm, kept), value, result.status)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: Any) -> Fit:
        last = trace.objective[-1 - int(_AVERAGED * self.num_steps) :]
        end = end._replace(
            status=first_failure({Status.ZERO_WEIGHTS: (last == -jnp.inf).all()}, end.status)
        )
        # A swarm that is still climbing, or is caught where the filter degenerates, is erratic.
        erratic = ~(last.std(where=last > -jnp.inf) < _MAX_SCATTER)
        status = first_failure({Status.NOT_SETTLED: erratic}, end.status)
        return Fit(self.average(end, trace, _AVERAGED), trace, status, end.failed_step)
