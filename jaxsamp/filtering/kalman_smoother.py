"""The smoother of Rauch, Tung and Striebel, for a model with nothing left to sample."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.random import Key, normal
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.matrices import apply, diagonal, inverse, product
from jaxsamp.core.trees import PyTree, first_row
from jaxsamp.distributions import Normal
from jaxsamp.distributions.gaussian import by_leaf
from jaxsamp.filtering.history import Path
from jaxsamp.filtering.kalman import Belief, Kalman, Moments, jointly, linearized
from jaxsamp.filtering.monitor import Monitor
from jaxsamp.filtering.observations import Row
from jaxsamp.smc import engine
from jaxsamp.smc.collectors import EachStep
from jaxsamp.smc.selection import as_resampling


def smooth_exactly(
    key: Key, model: Kalman, rows: Row, num_paths: int
) -> tuple[engine.Run, Path, PyTree, PyTree]:
    """The filter's monitored run, paths with axes (row, path, ...), and their mean and variance."""
    length = leading_size(rows, "observations")
    initial_key, unused = engine.draw_noise(key, 0, length)
    kept = {
        "monitor": Monitor(model),
        "earlier": EachStep(lambda step: first_row(step.old.particles)),
    }
    cloud, never = model.start(initial_key, first_row(rows.inputs)), as_resampling("systematic", 0)
    run = engine.run(model, never._replace(in_order=True), cloud, rows, unused, kept)
    earlier, last = run.rows["earlier"], first_row(run.last.particles)
    linear = model.model.linear(last.state)

    def step(later: PyTree, given: tuple[Belief, Row, jax.Array]) -> tuple[PyTree, PyTree]:
        (paths, mean, covariance), (belief, row, noise) = later, given

        def transition(vector: jax.Array) -> Moments:
            state = linear.put(vector, belief.state)
            return linear.moments(model.transition(row, state), state)

        filtered = linear.ravel(belief.state)
        predicted, passed, own = linearized(transition, filtered, belief.factor)
        joint = jointly(passed, own, belief.factor)
        whitener = jnp.where(diagonal(joint.outcome)[:, None] == 0, 0, inverse(joint.outcome))
        gain = product(joint.shared, whitener)
        paths = filtered + apply(gain, paths - predicted) + apply(joint.left, noise)
        covariance = product(product(gain, covariance), gain.T) + product(joint.left, joint.left.T)
        now = paths, filtered + apply(gain, mean - predicted), covariance
        return now, now

    mean = linear.ravel(last.state)
    noise = normal(key, (length + 1, num_paths, linear.size), mean.dtype)
    end = mean + apply(last.factor, noise[0]), mean, product(last.factor, last.factor.T)
    before = lax.scan(step, end, (earlier, rows, noise[1:]), reverse=True)[1]
    paths, means, covariances = jax.tree.map(
        lambda xs, x: jnp.concatenate([xs, x[None]]), before, end
    )
    each = jax.vmap(lambda vector: linear.put(vector, last.state))

    def follow(parents: PyTree, given: tuple[PyTree, Row]) -> tuple[PyTree, PyTree]:
        states = jax.vmap(functools.partial(_consistent, model, given[1]))(parents, given[0])
        return states, states

    path = each(paths[0]), lax.scan(follow, each(paths[0]), (jax.vmap(each)(paths[1:]), rows))[1]
    return run, path, each(means[1:]), each(diagonal(covariances[1:]))


def _consistent(model: Kalman, row: Row, parent: PyTree, state: PyTree) -> PyTree:
    """The state, with what has no noise put where `log_joint` expects it, to the last digit."""
    leaves, structure = jax.tree.flatten(state)
    exact = (
        jnp.where(part.scale == 0, part.loc, x).astype(x.dtype) if isinstance(part, Normal) else x
        for part, x in zip(by_leaf(model.transition(row, parent), state), leaves, strict=True)
    )
    return jax.tree.unflatten(structure, exact)
