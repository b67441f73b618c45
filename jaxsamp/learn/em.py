"""Monte Carlo EM (Wei and Tanner, 1990) and stochastic EM, which is that with one draw a step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxsamp._jax.random import Key, derive, fork, split_key
from jaxsamp._jax.user_code import as_function, as_optional_function
from jaxsamp._jax.vmap import fast_vmap
from jaxsamp.core.arrays import as_arrays, as_count, as_scalar, require_like
from jaxsamp.core.status import Status, first_failed, first_failure
from jaxsamp.core.struct import static
from jaxsamp.core.trees import PyTree, is_finite, is_float, only_where
from jaxsamp.learn import settling
from jaxsamp.learn.ascent import as_optimizer
from jaxsamp.learn.loop import Fit, FitState, Method, Step, Trace, run
from jaxsamp.learn.m_step import minimize
from jaxsamp.mcmc.batch import each_chain, start_chains
from jaxsamp.mcmc.gibbs import ExactUpdate, KernelUpdate, Update, mcmc_update
from jaxsamp.mcmc.kernel import Kernel, State
from jaxsamp.mcmc.slice import slice_sampler

LogJoint = Callable[[PyTree, PyTree], Any]

_SETTLED = 0.5
_BURN_IN = 30


class EMFit(Fit):
    """An EM estimate. The trace's objective is the mean of `log_joint` over each step's draws."""

    monte_carlo_error: PyTree
    """How much `params` would differ with another key. It is not the statistical error."""
    latent: PyTree
    """The last draws of the latent variables, along the leading axis."""

    _shown = ("params", "monte_carlo_error")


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
    progress: bool = False,
) -> EMFit:
    """Maximise a likelihood whose latent variables can be drawn but not integrated out.

    The estimate is the mean of the second half of the steps. The status is `NOT_SETTLED` if they
    still drift or are fewer than ten, and `COLLAPSED` if the draws have lost their spread.

    Args:
        key: a random key.
        log_joint: `(params, latent) -> log p(latent, data | params)`.
        params: where to start.
        latent: a starting value of the latent variables.
        e_step: `params -> distribution` of the latent variables given the data, an
            `mcmc_update(make_kernel)` or a `path_update`. By default, slice sampling. There is a
            chain for each draw, which goes on from one step to the next.
        m_step: `(latent_samples, params) -> params`. By default, numerical.
        num_samples: the draws for each step. By default 5000 numbers in all, in 20 to 1000 draws.
        constraints: a pytree prefix of `positive`, `interval(low, high)` and `fixed`.
        num_steps: the number of EM steps.
        optimizer: one of optax's, for the numerical M step. By default L-BFGS.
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
        num_samples = min(max(5000 // sum(x.size for x in jax.tree.leaves(latent)), 20), 1000)
    method = _EM(
        as_arrays(params, "params"),
        constraints,
        num_steps,
        as_function(log_joint, "log_joint"),
        latent,
        e_step if isinstance(e_step, Update) else as_function(e_step, "e_step"),
        as_optional_function(m_step, "m_step"),
        as_optimizer(optimizer),
        as_count(num_samples, "num_samples"),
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
    """`monte_carlo_em` with one draw a step. Its bias falls as the latent variables grow many."""
    return monte_carlo_em(
        key, log_joint, params, latent, num_samples=1, num_steps=num_steps, **options
    )


def _at_position(log_joint: LogJoint, position: dict[str, PyTree]) -> Any:
    return log_joint(position["params"], position["latent"])


class _EM(Method):
    """The carry is a batch of chains over the latent variables."""

    log_joint: LogJoint
    latent: PyTree
    e_step: Any
    m_step: Callable[[PyTree, PyTree], PyTree] | None
    optimizer: Any
    num_samples: int = static()

    def _kernel(self, params: PyTree) -> Kernel:
        update = self.e_step
        if not isinstance(update, Update):
            update = ExactUpdate(lambda position: self.e_step(position["params"]))
        elif isinstance(update, KernelUpdate) and update.log_density is None:
            update = update._replace(log_density=Partial(_at_position, self.log_joint))
        return update.kernel({"params": params, "latent": self.latent}, "latent")

    def _log_joints(self, params: PyTree, draws: PyTree) -> jax.Array:
        def one(latent: PyTree) -> jax.Array:
            return as_scalar(self.log_joint(params, latent), "log_joint")

        return fast_vmap(one, self.num_samples, draws)

    def begin(self, key: Key) -> State:
        keys = split_key(key, self.num_samples)
        return start_chains(self._kernel(self.space.position), self.latent, keys)

    def _draw(self, key: Key, number: jax.Array, params: PyTree, states: State) -> State:
        """Move the chains. They burn in before the first step, and tune until half way."""
        kernel = self._kernel(params)
        tuning_steps = int(self.num_steps * (1 - _SETTLED))

        def move(key: Key, state: State) -> tuple[State, None]:
            refresh_key, tune_key, key = fork(key, 3)
            state = kernel.refresh(state, state.position, refresh_key)

            def tune(step: jax.Array, state: State) -> State:
                return kernel.warm_up(derive(tune_key, step), state, step, _BURN_IN + tuning_steps)

            def sweep(state: State) -> State:
                keys = split_key(key, kernel.sweep_length(state))
                return kernel.steps(keys, None, state)[0]

            if not isinstance(self.e_step, Update):
                return sweep(state), None
            first = jnp.where(number == 0, 0, _BURN_IN + number)
            state = lax.fori_loop(
                first, _BURN_IN + jnp.minimum(number + 1, tuning_steps), tune, state
            )
            is_renewed = (number < tuning_steps) & (kernel.sweep_length(state) == 1)
            return lax.cond(is_renewed, lambda state: state, sweep, state), None

        return each_chain(move, split_key(key, self.num_samples), states)[0]

    def advance(self, key: Key, number: jax.Array, params: PyTree, states: State) -> Step:
        space, moved = self.space, self._draw(key, number, params, states)
        values = self._log_joints(params, moved.position)
        if self.m_step is None:
            # Differences keep the digits that a large density would lose.
            new, slope = minimize(
                lambda p: (values - self._log_joints(p, moved.position)).mean(),
                params,
                space,
                self.optimizer,
            )
        else:
            slope = jnp.ones(())
            new = as_arrays(self.m_step(moved.position, params))
            require_like(new, params, "The result of m_step")
            new = space.unravel(space.ravel(new), params)
        # A variance of zero shows as a density that is infinite, or as a parameter on its bound.
        on_bound = is_finite(new) & ~is_finite(space.unconstrain(new))
        causes = {
            Status.COLLAPSED: (self._log_joints(new, moved.position) == jnp.inf).any() | on_bound,
            Status.INVALID_DENSITY: jnp.isnan(values).any(),
            Status.DIVERGED: ~is_finite((values, slope)),
        }
        status = first_failure(causes, first_failed(moved.status)[0])
        notes = settling.movement(states.position, moved.position), slope
        return Step(new, moved, values.mean(), status, notes)

    def finish(self, key: Key, end: FitState, trace: Trace, notes: PyTree) -> EMFit:
        space, draws = self.space, end.carry.position
        # A density so sharp that rounding the parameters changes it has collapsed onto its data.
        exact = space.ravel(end.params)
        nudged = space.unravel(exact * (1 - 8 * jnp.finfo(exact.dtype).eps), end.params)
        value, near = (self._log_joints(at, draws).mean() for at in (end.params, nudged))
        sharp = ~(jnp.abs(value - near) < 1 + 1e-5 * jnp.abs(value))
        movements, slopes = notes
        causes = {
            Status.COLLAPSED: sharp | settling.has_collapsed(movements, draws),
            Status.ZERO_GRADIENT: (slopes == 0).all(0).any(),
        }
        end = end._replace(status=first_failure(causes, end.status))

        rows = self.tail(end, trace, _SETTLED)
        status = first_failure({Status.NOT_SETTLED: settling.is_drifting(rows)}, end.status)
        errors = self.as_errors(only_where(end.status == 0, settling.error_of_mean(rows)))
        params = self.average(end, trace, _SETTLED)
        return EMFit(params, trace, status, end.failed_step, errors, draws)
