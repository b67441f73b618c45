"""The slope and curvature of the likelihood, measured from the draws of each EM step.

Accelerated EM adds a control to `log_joint`: a term whose gradient has mean zero over the draws,
and cancels that of the missing information. It is minus the E step's own log density, or what a
`Frame` adds. The control's weight in the M step starts at zero, which is plain EM, and stops short
of one, so that `log_joint` still bars a variance from leaping to zero.

Near zero the likelihood is flat in a variance's logarithm, and no gradient leads out. The first
steps therefore earn a small reward for the latents' entropy, as in annealed EM (Ueda and Nakano,
1998), so that a variance is approached from above. A trace of the reward stays wherever the
likelihood is flat, and holds a variance whose best value is zero just above that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsamp._jax.indexing import take
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import leading_size
from jaxsamp.core.constraints import FreeSpace
from jaxsamp.core.matrices import apply, diagonal, product
from jaxsamp.core.trees import PyTree, cast_like, first_row, flatten, is_finite, select
from jaxsamp.learn import louis
from jaxsamp.learn.e_step import EStep
from jaxsamp.learn.expansion import Frame, fit_frame, still

# The information costs two gradients for each free parameter, and its square in memory.
_MOST_PARAMETERS = 100
# A sweep of the chains is taken to cost as much as this many pairs of gradients.
_SWEEP = 8
# The weight of plain EM halves at each step, down to this.
_LEAST_PLAIN = 1e-4
# This much reward stays if the log of the latents' spread has a variance above this.
_LEAST_REWARD, _FLAT = 0.03, 2.0


class Gauge(NamedTuple):
    """How the draws are read. Only its sums change in the second half of the steps."""

    basis: louis.Basis
    frame: Frame | None
    is_controlled: jax.Array | None
    """None if there is no control, and False once it has been found wrong."""
    scores: jax.Array
    controls: jax.Array
    """Each chain's sums over this stretch of steps. The controls are in the free parameters."""

    def is_biased(self, count: int) -> jax.Array:
        """Whether the controls' mean is not zero, as when a density jumps or chains are stuck."""
        means = self.controls / max(count, 1)
        least = 0.01 * jnp.linalg.norm(self.basis.inverse, axis=0)
        return (jnp.abs(means.mean(0)) > 5 * means.std(0) / len(means) ** 0.5 + least).any()


class Aim(NamedTuple):
    """What an M step maximises beside `log_joint`, and in which basis."""

    weight: Any = 0.0
    """The control's."""
    reward: Any = 0.0
    spread: Any = 0.0
    """The slope of the log of the latents' spread, whose growth earns `reward`."""
    basis: louis.Basis | None = None
    has_slope: Any = True
    """Along which of its directions there is more slope than rounding would give."""


class Local(NamedTuple):
    """The log densities of one draw, as functions of a step along the gauge's basis."""

    sampler: EStep
    space: FreeSpace
    free: jax.Array
    gauge: Gauge | None = None

    @property
    def zero(self) -> jax.Array:
        """No step."""
        return jnp.zeros_like(self.free)

    def params(self, step: jax.Array) -> PyTree:
        """Where the step leads."""
        change = step if self.gauge is None else apply(self.gauge.basis.columns, step)
        return self.space.constrain(self.free + change)

    def plain(self, step: jax.Array, latent: PyTree) -> jax.Array:
        """`log_joint`."""
        return self.sampler.log_joint(self.params(step), latent)

    def density(self, step: jax.Array, latent: PyTree) -> jax.Array:
        """The E step's."""
        return self.sampler.log_density(self.params(step), latent)

    def controlled(self, weight: Any, step: jax.Array, latent: PyTree) -> jax.Array:
        """`log_joint`, and the control at this weight."""
        plain = self.plain(step, latent)
        if self.gauge is None or self.gauge.is_controlled is None:
            return plain
        # A control of no weight must not pass on a gradient that is NaN.
        step = jnp.where(weight > 0, step, lax.stop_gradient(step))
        control = -(plain if self.sampler.targets_joint else self.density(step, latent))
        if self.gauge.frame is not None:
            moved, log_jacobian = self.gauge.frame.move(step, latent)
            control += self.density(step, moved) + log_jacobian
        return plain + jnp.where(weight > 0, weight * control, 0)


def each_draw(fn: Callable[..., PyTree], draws: PyTree, *args: Any) -> PyTree:
    """`fn(*args, latent)` for each of the draws."""
    return fast_vmap(lambda latent: fn(*args, latent), leading_size(draws, "draws"), draws)


def first_gauge(local: Local, draws: PyTree, accelerate: bool) -> Gauge | None:
    """The gauge before any step, or None if `log_joint` cannot have one."""
    sampler, space, at = local.sampler, local.space, (local.zero, first_row(draws))

    def exists(derivative: Callable[..., PyTree]) -> bool:
        try:
            jax.eval_shape(derivative, *at)
        except (TypeError, ValueError, NotImplementedError):  # integers, callbacks, `while_loop`
            return False
        return True

    if space.size > _MOST_PARAMETERS or not exists(jax.grad(local.plain)):
        return None
    sums = jnp.zeros((sampler.num_samples, space.size), local.free.dtype)
    gauge = Gauge(louis.first_basis(space.units()), None, None, sums, sums)
    if accelerate and sampler.has_density(space.position):
        if sampler.is_exact and exists(jax.grad(local.density)):
            return gauge._replace(is_controlled=jnp.array(True))
        if not sampler.is_exact and exists(jax.hessian(local.density, (0, 1))):
            return gauge._replace(is_controlled=jnp.array(True), frame=still(local.zero, draws))
    return gauge


def prepare(
    gauge: Gauge, local: Local, draws: PyTree, number: jax.Array, half: int
) -> tuple[Gauge, PyTree]:
    """The gauge for a step, and where the chains go on from.

    The frame is fitted anew until `half`. In the first quarter of the steps it also centres the
    chains, and in the second the control is on trial.
    """
    if gauge.frame is not None:
        old = gauge.frame, draws
        frame, centred = lax.cond(
            (number > 0) & (number < half),
            lambda: cast_like(fit_frame(local.density, local.zero, draws), old),
            lambda: old,
        )
        gauge, draws = gauge._replace(frame=frame), select(number < half // 2, centred, draws)
    if gauge.is_controlled is not None:
        is_wrong = (number == half) & gauge.is_biased(half - half // 2)
        gauge = gauge._replace(is_controlled=gauge.is_controlled & ~is_wrong)
    is_first = (number == half // 2) | (number == half)
    scores, controls = (jnp.where(is_first, 0, x) for x in (gauge.scores, gauge.controls))
    return gauge._replace(scores=scores, controls=controls), draws


def measure(
    gauge: Gauge, local: Local, draws: PyTree, number: jax.Array, half: int
) -> tuple[Gauge, Aim, louis.Measured]:
    """The score and the information at a step's draws, and what its M step should do."""
    zero, count, latents = local.zero, local.sampler.num_samples, flatten(first_row(draws)).size
    values, slopes = each_draw(jax.value_and_grad(local._replace(gauge=None).plain), draws, zero)
    plain = full = product(slopes, gauge.basis.columns)
    is_on: Any = 0.0
    if gauge.is_controlled is not None:
        full = each_draw(jax.grad(local.controlled, 1), draws, 1.0, zero)
        is_on = (gauge.is_controlled & is_finite(full)).astype(zero.dtype)
        full = jnp.where(is_on, full, plain)
    missing = louis.covariance(plain)
    # The curvature is dear, so the draws take turns, to keep near the E step's cost.
    size = min(count, -(-count * (1 if local.sampler.is_exact else _SWEEP) // len(zero)))
    some = take(draws, (number * size + jnp.arange(size)) % count)
    # Even where the likelihood is flat, its probes must leave the latents' law much as it is.
    limits = jnp.sqrt(0.2 * latents / diagonal(missing))
    curvature = louis.curvature(
        lambda x: each_draw(local.controlled, some, is_on, x).mean(), limits
    )
    rounding = 4 * jnp.finfo(zero.dtype).eps
    information = curvature - louis.covariance(full) - rounding * missing
    measured = louis.Measured(full.mean(0), information, (slopes != 0).any(0))

    share = jnp.maximum(0.5 ** number.astype(zero.dtype), _LEAST_PLAIN)
    # The slope of the latents' entropy, for each number that they hold.
    spread = -apply((plain - plain.mean(0)).T, values - values.mean()) / (count * latents)
    spread = jnp.where(is_on * (number > 0), spread, 0).astype(zero.dtype)
    reward = jnp.where(number < half // 4, 1, _LEAST_REWARD * (jnp.square(spread).sum() > _FLAT))
    curvature += is_on * share * missing + reward * jnp.outer(spread, spread)
    basis = gauge.basis.whitening(curvature)
    slope = apply(basis.columns.T, apply(gauge.basis.inverse.T, measured.score + reward * spread))
    noise = rounding * apply(jnp.abs(basis.columns.T), jnp.abs(slopes).mean(0))
    aim = Aim(
        is_on * (1 - share), reward, spread, basis, basis.is_used & ~(jnp.abs(slope) <= noise)
    )
    controls = gauge.controls + product(full - plain, gauge.basis.inverse)
    return gauge._replace(scores=gauge.scores + full, controls=controls), aim, measured
