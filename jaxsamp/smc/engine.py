"""The step that resamples, moves and weighs a cloud of particles, and its scan over the rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._device import unrolling
from jaxsamp._device.gather import gather
from jaxsamp._jax.gradients import long_scan
from jaxsamp._jax.random import Key, clone_keys, step_keys
from jaxsamp.core.status import first_failed
from jaxsamp.core.trees import PyTree, select, strongly_typed
from jaxsamp.smc.selection import Resampling, Selection
from jaxsamp.smc.weightless import move_unevenly, reweigh
from jaxsamp.weights.logspace import Weights, failure_of, normalize
from jaxsamp.weights.resampling import ResamplingNoise, resampling_noise


class Cloud(NamedTuple):
    """Weighted particles."""

    particles: PyTree
    weights: Weights


class Noise(NamedTuple):
    """The randomness of one step."""

    resampling: ResamplingNoise
    moving: Key


def draw_noise(key: Key, first: Any, num_steps: int) -> tuple[Key, Noise]:
    """The initial particles' key, and every step's randomness, which is cheaper in one block."""
    initial, moving, *resampling = step_keys(key, first, num_steps, 4)
    return initial[0], Noise(resampling_noise(*resampling), moving)


class FeynmanKac:
    """How a whole cloud moves and is weighed at each step, which is given a `row`."""

    def move(self, key: Key, row: PyTree, parents: PyTree) -> tuple[PyTree, jax.Array]:
        """A particle from each parent, and its log potential, which `flag_invalid` may mark."""
        raise NotImplementedError

    def move_weighted(
        self, key: Key, row: PyTree, parents: PyTree, log_weights: jax.Array
    ) -> tuple[PyTree, jax.Array]:
        """`move`, for a model whose derivative needs the parents' weights."""
        return self.move(key, row, parents)

    def log_twist(self, row: PyTree, particles: PyTree) -> jax.Array | None:
        """A guess at how well each particle will do in this step, which steers the resampling."""
        return None

    def condition(
        self, noise: ResamplingNoise, row: PyTree, cloud: Cloud, selection: Selection
    ) -> Selection:
        """The selection, with any ancestors that the model chooses for itself."""
        return selection


class Step(NamedTuple):
    """What one step did."""

    row: PyTree
    old: Cloud
    selection: Selection
    parents: PyTree
    new: Cloud


class Collector:
    """Something to keep from a run. Under `jit`, one that nobody reads costs nothing."""

    def start(self, cloud: Cloud) -> PyTree:
        """The first carry."""
        return None

    def update(self, carry: PyTree, step: Step) -> tuple[PyTree, PyTree]:
        """The next carry, and what to keep of this step."""
        raise NotImplementedError


class Run(NamedTuple):
    """What a scan leaves. Rows from a failure on, and those that are not active, hold anything."""

    last: Cloud
    log_gains: jax.Array
    """The log of each step's total weight. The product of those is unbiased for the normaliser."""
    carries: dict[str, PyTree]
    rows: dict[str, PyTree]
    """What each collector kept of the steps, along the leading axis."""
    status: jax.Array
    failed_step: jax.Array


def step(
    model: FeynmanKac, resampling: Resampling, cloud: Cloud, row: PyTree, noise: Noise
) -> Step:
    """Resample, move and weigh."""
    twist = model.log_twist(row, cloud.particles)
    selection = resampling.select(noise.resampling, cloud.weights, twist)
    selection = model.condition(noise.resampling, row, cloud, selection)
    parents = cloud.particles
    if selection.is_resampled is not False:
        parents = jax.tree.map(lambda leaf: gather(leaf, selection.ancestors), parents)
    before = selection.log_weights

    def move(parents: PyTree) -> tuple[PyTree, jax.Array]:
        return model.move_weighted(clone_keys(noise.moving), row, parents, before)

    is_even = resampling.always and twist is None
    particles, log_potentials = move(parents) if is_even else move_unevenly(move, parents, before)
    log_weights = reweigh(before, log_potentials)
    return Step(
        row, cloud, selection, parents, Cloud(unrolling.apart(particles), normalize(log_weights))
    )


def run(
    model: FeynmanKac,
    resampling: Resampling,
    cloud: Cloud,
    rows: PyTree,
    noise: Noise,
    collectors: Mapping[str, Collector],
    active: jax.Array | None = None,
) -> Run:
    """Take a step for each row, or for each that is `active`."""

    def advance(state: tuple[Cloud, dict[str, PyTree]], given: Any) -> tuple[Any, Any]:
        (cloud, carries), (row, noise, is_active) = state, given
        taken = step(model, resampling, cloud, row, noise)
        kept = {name: c.update(carries[name], taken) for name, c in collectors.items()}
        new = taken.new, {name: carry for name, (carry, _) in kept.items()}
        outputs = taken.new.weights.log_total_or_mark, {name: x for name, (_, x) in kept.items()}
        return new if active is None else select(is_active, new, state), outputs

    start = strongly_typed((cloud, {name: c.start(cloud) for name, c in collectors.items()}))
    given = rows, noise, active
    (last, carries), (gains, outputs) = long_scan(advance, start, given, unrolling.steps_a_turn())
    statuses = failure_of(gains) if active is None else jnp.where(active, failure_of(gains), 0)
    return Run(last, gains, carries, outputs, *first_failed(statuses, cloud.weights.status))
