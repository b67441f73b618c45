"""The numerical M step of EM."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsamp.core.matrices import apply, product
from jaxsamp.core.trees import PyTree, select
from jaxsamp.learn.ascent import has_line_search
from jaxsamp.learn.gauge import Aim, Local, each_draw

_MAX_TURNS = 30


def maximize(
    local: Local, aim: Aim, draws: PyTree, size: jax.Array, optimizer: Any
) -> tuple[jax.Array, jax.Array]:
    """The best step, by L-BFGS if there is no `optimizer`, and the slope before it.

    `size` is that of `log_joint`, which sets how small a change it can show.
    """
    gauge, basis, units = local.gauge, aim.basis, local.space.units()
    searches = optimizer is None or has_line_search(optimizer, local.zero)
    # An optimiser with a learning rate works in the units that the rate was chosen for.
    start = local.zero if searches else local.free / units

    def as_step(point: jax.Array) -> jax.Array:
        if gauge is None or basis is None:
            return (point - start) * units
        if not searches:
            return apply(gauge.basis.inverse, (point - start) * units)
        return apply(product(gauge.basis.inverse, basis.columns), point * aim.has_slope)

    # Differences keep the digits that a large density would lose.
    values = each_draw(local.controlled, draws, aim.weight, local.zero)

    def loss(point: jax.Array) -> jax.Array:
        step = as_step(point)
        growth = (aim.spread * step).sum()
        fall = (values - each_draw(local.controlled, draws, aim.weight, step)).mean()
        return (fall - aim.reward * (growth - growth**2 / 2)).astype(point.dtype)

    rounding = (2 * jnp.finfo(values.dtype).eps * (size + 10)).astype(start.dtype)
    is_whitened = searches and basis is not None
    line = optax.scale_by_backtracking_linesearch(
        30, slope_rtol=0.1, decrease_factor=0.3, increase_factor=100, atol=rounding
    )
    default = optax.lbfgs(memory_size=5, scale_init_precond=not is_whitened, linesearch=line)
    best, slope = _minimize(loss, start, rounding, optimizer or default, searches, is_whitened)
    return as_step(best), slope


class _Search(NamedTuple):
    turn: Any
    going: Any
    point: jax.Array
    memory: PyTree
    best: jax.Array
    least: Any
    first_slope: jax.Array


def _minimize(
    loss: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    rounding: jax.Array,
    optimizer: Any,
    searches: bool,
    is_whitened: bool,
) -> tuple[jax.Array, jax.Array]:
    """Lower `loss` from zero until it stops falling or, if its curvature is one, has no slope."""

    def step(search: _Search) -> _Search:
        value, slope = jax.value_and_grad(loss)(search.point)
        is_best = value <= search.least + rounding
        best, least = select(is_best, (search.point, value), (search.best, search.least))
        going = jnp.abs(value - search.least) > 1e-3 * jnp.abs(value) + rounding
        if is_whitened:
            going &= jnp.square(slope).sum() > 1e-4 * jnp.abs(value) + rounding
        going = (going | (search.turn < 2 - searches)) & (search.turn < _MAX_TURNS)

        def update() -> tuple[jax.Array, PyTree]:
            extras = {"value": value, "grad": slope, "value_fn": loss} if searches else {}
            return optimizer.update(slope, search.memory, search.point, **extras)

        change, memory = lax.cond(going, update, lambda: (0 * slope, search.memory))
        first = jnp.where(search.turn == 0, slope, search.first_slope)
        return _Search(search.turn + 1, going, search.point + change, memory, best, least, first)

    search = _Search(0, True, start, optimizer.init(start), start, jnp.inf, start)
    search = lax.while_loop(lambda search: search.going, step, search)
    return search.best, search.first_slope
