"""Monte Carlo EM (Wei and Tanner, 1990) and stochastic EM, which is that with one draw a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsamp._jax.random import Key
from jaxsamp._jax.user_code import as_function, as_optional_function
from jaxsamp.core.arrays import as_arrays, as_count, require_like
from jaxsamp.core.matrices import diagonal
from jaxsamp.core.status import Status, first_failed, first_failure
from jaxsamp.core.struct import static
from jaxsamp.core.trees import PyTree, is_finite, is_float, only_where, select
from jaxsamp.learn import louis, settling
from jaxsamp.learn.ascent import as_optimizer
from jaxsamp.learn.e_step import EStep, LogJoint
from jaxsamp.learn.gauge import Aim, Gauge, Local, each_draw, first_gauge, measure, prepare
from jaxsamp.learn.loop import Fit, FitState, Method, Step, Trace, run
from jaxsamp.learn.m_step import maximize
from jaxsamp.mcmc.gibbs import Update, mcmc_update
from jaxsamp.mcmc.kernel import MOST_INVALID, Kernel, State
from jaxsamp.mcmc.slice import slice_sampler

_AVERAGED = 0.5
# In standard errors: how near a settled estimate is to the maximum, how far its trace may drift,
# how near the user's M step is to that of `log_joint` if they agree, and what rounding may do.
_NEAR, _DRIFT, _AGREES, _ROUNDING = 0.5, 0.1, 0.01, 1e-3


class EMFit(Fit):
    """An EM estimate. The trace's objective is the mean of `log_joint` over each step's draws."""

    standard_errors: PyTree
    """From the observed information; 0 if fixed, and `inf` if the draws cannot tell it from zero.

    They are NaN for over 100 free parameters, or if `log_joint` has no gradient.
    """
    monte_carlo_error: PyTree
    """How far `params` is likely to be from where EM would end, given endless draws and steps."""
    latent: PyTree
    """The last draws of the latent variables, along the leading axis."""

    _shown = ("params", "standard_errors", "monte_carlo_error")


def monte_carlo_em(
    key: Key,
    log_joint: LogJoint,
    params: PyTree,
    latent: PyTree,
    *,
    e_step: Any = None,
    m_step: Callable[[PyTree, PyTree], PyTree] | None = None,
    num_samples: int | None = None,
    constraints: PyTree = None,
    num_steps: int = 300,
    optimizer: Any = None,
    accelerate: bool = True,
    progress: bool = False,
) -> EMFit:
    """Maximise a likelihood whose latent variables can be drawn but not integrated out.

    This is Monte Carlo EM (Wei and Tanner, 1990), with standard errors by Louis (1982). The
    estimate is the mean of the second half of the steps. The status is `NOT_SETTLED` unless they
    show that it is at a maximum, and `COLLAPSED` if the draws have lost their spread.

    Args:
        key: a random key.
        log_joint: `(params, latent) -> log p(latent, data | params)`.
        params: where to start.
        latent: a starting value of the latent variables.
        e_step: `params -> distribution` of the latent variables given the data, an
            `mcmc_update(make_kernel)` or a `path_update`. By default, slice sampling. There is a
            chain for each draw, which goes on from one step to the next.
        m_step: `(latent_samples, params) -> params`. By default, numerical.
        num_samples: the draws for each step. By default 5000 numbers in all, in 20 to 100 draws,
            or up to 1000 without `accelerate`.
        constraints: a pytree prefix of constraints, such as `positive` and `fixed`.
        num_steps: the number of EM steps.
        optimizer: one of optax's, for the numerical M step. By default L-BFGS.
        accelerate: after the first step, let the latent variables follow the parameters (Meng
            and van Dyk, 1997), or use the E step's own density. It needs eight draws or more.
        progress: show a bar.
    """
    if not callable(log_joint):
        raise TypeError(
            "The order is (key, log_joint, params, latent), and log_joint is a function."
        )
    latent = as_arrays(latent, "latent")
    if e_step is None:
        if not all(map(is_float, jax.tree.leaves(latent))):
            raise TypeError(
                "The default E step moves continuous latent variables, and these hold integers. "
                "Start from floats, or pass an e_step that draws integers."
            )
        e_step = mcmc_update(slice_sampler)
    elif isinstance(e_step, Kernel) or not (callable(e_step) or isinstance(e_step, Update)):
        raise TypeError("e_step must be `params -> distribution`, an mcmc_update or a path_update.")
    if num_samples is None:
        size = sum(x.size for x in jax.tree.leaves(latent))
        num_samples = min(max(5000 // size, 20), 100 if accelerate else 1000)
    sampler = EStep(
        as_function(log_joint, "log_joint"),
        latent,
        e_step if isinstance(e_step, Update) else as_function(e_step, "e_step"),
        as_count(num_samples, "num_samples"),
    )
    method = _EM(
        as_arrays(params, "params"),
        constraints,
        num_steps,
        sampler,
        as_optional_function(m_step, "m_step"),
        as_optimizer(optimizer),
        bool(accelerate) and sampler.num_samples >= louis.MANY,
    )
    return run(key, method, progress)


def stochastic_em(
    key: Key,
    log_joint: LogJoint,
    params: PyTree,
    latent: PyTree,
    *,
    num_steps: int = 1000,
    **options: Any,
) -> EMFit:
    """`monte_carlo_em` with one draw a step (Celeux and Diebolt, 1985), and no acceleration.

    Its bias falls as the latent variables grow many.
    """
    return monte_carlo_em(
        key, log_joint, params, latent, num_samples=1, num_steps=num_steps, **options
    )


class _Carry(NamedTuple):
    states: State
    draws: PyTree
    """The chains' positions, moved to suit the new parameters."""
    gauge: Gauge | None


class _Notes(NamedTuple):
    movement: list[jax.Array]
    invalid: jax.Array
    is_felt: jax.Array
    agrees: jax.Array
    """Whether the M step maximised `log_joint`."""
    measured: louis.Measured | None


class _EM(Method):
    sampler: EStep
    m_step: Callable[[PyTree, PyTree], PyTree] | None
    optimizer: Any
    accelerate: bool = static()

    @property
    def _count(self) -> int:
        """How many of the last steps make the estimate. Those before them also tune."""
        return max(1, int(_AVERAGED * self.num_steps))

    def _local(self, params: PyTree, gauge: Gauge | None = None) -> Local:
        space = self.space
        return Local(self.sampler, space, space.unconstrain(params), gauge)

    def begin(self, key: Key) -> _Carry:
        params = self.space.position
        states = self.sampler.start(key, params)
        gauge = first_gauge(self._local(params), states.position, self.accelerate)
        return _Carry(states, states.position, gauge)

    def advance(self, key: Key, number: jax.Array, params: PyTree, carry: _Carry) -> Step:
        sampler, (states, start, gauge) = self.sampler, carry
        half, aim, measured = self.num_steps - self._count, Aim(), None
        if gauge is not None:
            gauge, start = prepare(gauge, self._local(params, gauge), start, number, half)
        states, invalid = sampler.draw(key, number, half, params, states, start)
        local, draws = self._local(params, gauge), states.position
        values = each_draw(sampler.log_joint, draws, params)
        if gauge is not None:
            gauge, aim, measured = measure(gauge, local, draws, number, half)

        step, slope, agrees = local.zero, jnp.ones(()), jnp.array(True)
        if self.m_step is None or (gauge is not None and gauge.is_controlled is not None):
            step, slope = maximize(local, aim, draws, jnp.abs(values).mean(), self.optimizer)
        new, is_felt = local.params(step), slope != 0 if measured is None else measured.is_felt
        if self.m_step is not None:
            own = as_arrays(self.m_step(draws, params))
            require_like(own, params, "The result of m_step")
            own = local.space.unravel(local.space.ravel(own), params)
            agrees = self._is_maximum(own, draws, gauge, aim) & is_felt.all()
            new = select(agrees & (aim.weight > 0) & is_finite(slope), new, own)
            slope, is_felt = jnp.ones(()), jnp.array(True)

        if gauge is not None:
            if (frame := gauge.frame) is not None:
                step = jnp.where(agrees & (aim.weight > 0) & is_finite(step), step, 0)
                draws, frame = each_draw(frame.move, draws, step)[0], frame.after(step)
            basis = select(number < half - 1, aim.basis, gauge.basis)
            gauge = gauge._replace(basis=basis, frame=frame)
        # A variance of zero shows as a density that is infinite, or as a parameter on its bound.
        is_point = jnp.isinf(each_draw(sampler.log_joint, draws, new)).any() & is_finite(values)
        on_bound = ~is_finite(local.space.unconstrain(new))
        causes = {
            Status.COLLAPSED: is_finite(new) & (is_point | on_bound),
            Status.INVALID_DENSITY: jnp.isnan(values).any(),
            Status.DIVERGED: ~is_finite((values, slope)),
        }
        status = first_failure(causes, first_failed(states.status)[0])
        movement = settling.movement(start, states.position)
        notes = _Notes(movement, invalid, is_felt, agrees, measured)
        return Step(new, _Carry(states, draws, gauge), values.mean(), status, notes)

    def _is_maximum(self, params: PyTree, draws: PyTree, gauge: Gauge | None, aim: Aim) -> Any:
        """Of `log_joint`. The user's M step may know more: a prior, or that weights sum to one."""
        if gauge is None or aim.basis is None:
            return jnp.array(False)
        there = self._local(params, gauge._replace(basis=aim.basis))
        slope = jax.grad(lambda step: each_draw(there.plain, draws, step).mean())(there.zero)
        return (jnp.linalg.norm(slope) < _AGREES) & aim.basis.is_used.all()

    def finish(self, key: Key, end: FitState, trace: Trace, notes: _Notes) -> EMFit:
        space, draws = self.space, end.carry.draws
        # A density so sharp that rounding the parameters changes it has collapsed onto its data.
        exact = space.ravel(end.params)
        nudged = space.unravel(exact * (1 - 8 * jnp.finfo(exact.dtype).eps), end.params)
        value, near = (
            each_draw(self.sampler.log_joint, draws, at).mean() for at in (end.params, nudged)
        )
        sharp = ~(jnp.abs(value - near) < 1 + 1e-5 * jnp.abs(value))
        causes = {
            Status.INVALID_DENSITY: notes.invalid[-self._count :].mean() > MOST_INVALID,
            Status.COLLAPSED: sharp | settling.has_collapsed(notes.movement, draws),
            Status.ZERO_GRADIENT: ~notes.is_felt.any(0).all(),
        }
        end = end._replace(status=first_failure(causes, end.status))
        params = self.average(end, trace, _AVERAGED)
        *errors, is_settled = self._judge(params, end, trace, notes)
        sds, gaps = (self.as_errors(only_where(end.status == 0, x)) for x in errors)
        status = first_failure({Status.NOT_SETTLED: ~is_settled}, end.status)
        return EMFit(params, trace, status, end.failed_step, sds, gaps, draws)

    def _judge(
        self, params: PyTree, end: FitState, trace: Trace, notes: _Notes
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The standard errors, the Monte Carlo errors, and whether the fit has settled.

        Either the score and the information show that it has, or the trace does by mixing.
        """
        space, gauge, count = self.space, end.carry.gauge, self._count
        rows = self.tail(end, trace, _AVERAGED)
        is_settled, gaps = jnp.asarray(settling.is_mixing(rows)), settling.error_of_mean(rows)
        sds, scales, is_told = jnp.full_like(gaps, jnp.nan), jnp.zeros_like(gaps), jnp.array(False)
        if gauge is not None:
            free = space.unconstrain(params)
            places = jax.vmap(space.unconstrain)(trace.params)[-count:] - free
            measured, agrees = jax.tree.map(lambda x: x[-count:], (notes.measured, notes.agrees))
            statistical, distance, is_known = louis.judge(
                gauge.basis, places, measured, gauge.scores / count
            )
            sds, told = (space.ravel(space.errors(free, x)) for x in (statistical, distance))
            is_near = (diagonal(distance) <= _NEAR**2 * diagonal(statistical)).all()
            agrees = agrees.mean() > 0.5
            if gauge.is_controlled is not None:
                is_near &= ~gauge.is_biased(count)
                # With so little noise, only a flat likelihood hides its information.
                is_settled &= ~(agrees & gauge.controls.any())
            # One draw a step wanders too far for the score to be linear.
            is_told = is_known & agrees & (self.sampler.num_samples > 1)
            sds = jnp.where(is_known & (agrees | is_near), sds, jnp.inf)
            scales = jnp.where(sds < jnp.inf, sds, 0)
            gaps = jnp.where(
                is_told, jnp.maximum(gaps, jnp.maximum(told, _ROUNDING * scales)), gaps
            )
            is_settled = jnp.where(is_told, is_near, is_settled)
        gaps = jnp.where(is_told | is_settled, gaps, jnp.inf)
        return sds, gaps, is_settled & ~jnp.asarray(settling.is_drifting(rows, _DRIFT * scales))
