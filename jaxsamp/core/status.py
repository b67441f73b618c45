"""Numerical failure: a code that survives `jit`, and the words for it."""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsamp.core.struct import Struct

T = TypeVar("T")


class Status(enum.IntEnum):
    """How a run ended. Results hold it as an integer array, with one entry for each run."""

    OK = 0
    ZERO_WEIGHTS = 1
    INVALID_DENSITY = 2
    INVALID_DRAW = 3
    PARTLY_MISSING = 4
    INVALID_NUM_ROWS = 5
    BROKEN_ENVELOPE = 6
    TOO_FEW_ACCEPTED = 7
    BAD_START = 8
    IMPROPER_DENSITY = 9
    STUCK = 10
    DIVERGED = 11
    ZERO_GRADIENT = 12
    COLLAPSED = 13
    NOT_SETTLED = 14
    LOST_TRACK = 15
    DEGENERATE = 16
    LOST_PRECISION = 17
    NOT_MIXED = 18


_MESSAGES = {
    Status.OK: "OK",
    Status.ZERO_WEIGHTS: (
        "every weight is zero: no sample is possible under the target or the observation. "
        "Check that the data lie in the support, or use more samples or heavier tails"
    ),
    Status.INVALID_DENSITY: (
        "a log density is NaN or +inf. Look for an invalid parameter, such as a negative scale, "
        "or a NaN among the inputs, and return -inf outside the support"
    ),
    Status.INVALID_DRAW: (
        "a draw is NaN or invalid. Look for an invalid parameter, such as a negative scale, "
        "a NaN among the parameters or inputs, or a count past 2e9"
    ),
    Status.PARTLY_MISSING: (
        "an observation is partly missing, and its density cannot drop a component. "
        "Return one log density for each component, give a Custom handles_missing=True, or mark "
        "the whole row as missing"
    ),
    Status.INVALID_NUM_ROWS: "num_rows is negative or exceeds the number of observations",
    Status.BROKEN_ENVELOPE: (
        "the density rises above the envelope, so the bound is too low. "
        "Raise log_bound, or use a proposal with heavier tails"
    ),
    Status.TOO_FEW_ACCEPTED: (
        "too few proposals were accepted within the limit on trials. "
        "Check that the proposal covers the target, and that the bound is tight"
    ),
    Status.BAD_START: (
        "the start is outside the support: its log density is -inf, or it breaks a constraint. "
        "Start where the density is positive"
    ),
    Status.IMPROPER_DENSITY: (
        "the density is improper: it is constant, or does not fall away in some direction. "
        "Check that it is a log density, and that every variable has a prior or a bound"
    ),
    Status.STUCK: (
        "the chain is stuck: it, or one of its blocks, never moved. "
        "Use a smaller step, a longer warm-up or another start"
    ),
    Status.DIVERGED: (
        "the fit diverged: its objective, gradient or parameters are not finite. "
        "Add constraints, start elsewhere, or lower the learning rate"
    ),
    Status.ZERO_GRADIENT: (
        "the gradient of a free parameter was always exactly zero: it is unused, or is rounded. "
        "Mark it as fixed, or use iterated_filtering, which needs no gradient"
    ),
    Status.COLLAPSED: (
        "the fit collapsed: the latent draws lost their spread, as when a variance reaches zero. "
        "Use more samples a step, add a prior, or start elsewhere"
    ),
    Status.NOT_SETTLED: (
        "the trace is still moving. Raise num_steps, go on from the parameters reached, or use "
        "more particles or draws"
    ),
    Status.LOST_TRACK: (
        "the filter lost the state: the data are where hardly any particle is, so its estimates "
        "from there on may be far off. Use more particles or a proposal, start the state near the "
        "data, or give the model heavier tails or more noise"
    ),
    Status.DEGENERATE: (
        "the sample rests on a handful of draws, so its estimates and their errors may be far "
        "off. Use more samples, or a proposal that is closer to the target"
    ),
    Status.LOST_PRECISION: (
        "the state or the observations vary more finely than floats of their size can hold, as "
        "map coordinates and Julian dates do in float32. Centre them, by subtracting one constant "
        "from the data and the model's locations, or turn on jax_enable_x64"
    ),
    Status.NOT_MIXED: (
        "the chains disagree, and their averages may be far off. Run them for longer, or use "
        "js.nuts. If they sit in different modes, use js.tempered_smc, which weighs modes"
    ),
}
_SOFT = (
    Status.STUCK,
    Status.NOT_SETTLED,
    Status.LOST_TRACK,
    Status.DEGENERATE,
    Status.LOST_PRECISION,
    Status.NOT_MIXED,
)


class SamplingError(RuntimeError):
    """Raised by `check` for a result that failed."""


class Result(Struct):
    """The base of everything that carries a `status`. Printing one gives a short summary."""

    _shown: ClassVar[tuple[str, ...]] = ()
    _shown_if_any: ClassVar[tuple[str, ...]] = ()

    def _detail(self, run: tuple[int, ...]) -> str:
        """What is known about one run's failure, beyond its cause."""
        step = getattr(self, "failed_step", None)
        return "" if step is None or np.asarray(step)[run] < 0 else f" at step {step[run]}"

    def _explain(self, status: Status, run: tuple[int, ...]) -> str:
        """The cause of one run's failure, and what to do."""
        return _MESSAGES[status]

    def _outcome(self) -> str:
        codes = np.asarray(self.status)  # type: ignore[attr-defined]
        if not codes.any():
            return "OK"
        run = tuple(int(i) for i in np.argwhere(codes)[0])
        status = Status(int(codes[run]))
        where = ""
        if run:
            index = run[0] if len(run) == 1 else run
            where = f" in run {index} ({np.count_nonzero(codes)} of {codes.size} failed)"
        return f"{status.name}{where}{self._detail(run)}: {self._explain(status, run)}."

    def __repr__(self) -> str:
        if not all(map(_is_concrete, jax.tree.leaves(self))):
            return super().__repr__()
        names = *self._shown, *(x for x in self._shown_if_any if np.any(getattr(self, x)))
        lines = [f"  {name}: {brief(getattr(self, name))}" for name in names]
        return "\n".join([type(self).__name__, *lines, f"  status: {self._outcome()}"])


def check(result: T) -> T:
    """Return `result` if all of its runs succeeded.

    Args:
        result: any result, a batch of them, or a pytree that holds some.

    Raises:
        SamplingError: naming the cause, the run and the step of the first failure.
    """
    parts = jax.tree.leaves(result, is_leaf=lambda part: isinstance(part, Result))
    results: list[Any] = [part for part in parts if isinstance(part, Result)]
    if not results:
        raise TypeError(f"check needs a result with a status, and got {type(result).__name__}.")
    for part in results:
        if isinstance(part.status, jax.core.Tracer):
            raise TypeError(
                "check cannot raise under jit or vmap: return the result, and check it."
            )
        if (outcome := part._outcome()) != "OK":
            raise SamplingError(outcome)
    return result


def require_one(result: Any, rank: int = 0) -> None:
    """Raise if `result` is a batch. The status of one result has this many axes."""
    if np.ndim(result.status) != rank:
        raise ValueError("This is a batch. Pick one run, as in jax.tree.map(lambda x: x[0], runs).")


def either(before: Any, after: Any) -> jax.Array:
    """The status `before` if that is a failure, and otherwise `after`."""
    return jnp.where(before != 0, before, after)


def hard_failure(status: Any) -> jax.Array:
    """The status if it leaves no numbers, and OK if it only casts doubt on them."""
    return jnp.where(jnp.isin(status, np.array(_SOFT)), 0, status)


def first_failure(causes: Mapping[Status, Any], before: Any = Status.OK.value) -> jax.Array:
    """The status `before` if that is a failure, else the first of `causes` that holds, else OK."""
    status = jnp.zeros((), jnp.int32)
    for cause, holds in reversed(list(causes.items())):
        status = jnp.where(holds, cause.value, status)
    return either(before, status).astype(jnp.int32)


def first_failed(statuses: jax.Array, before: Any = Status.OK.value) -> tuple[jax.Array, jax.Array]:
    """The first failure in a vector and its index, or OK and -1. One `before` counts as index 0."""
    statuses = statuses.at[0].set(either(before, statuses[0]))
    index = jnp.where(statuses.any(), jnp.argmax(statuses != 0), -1)
    return statuses[index], index


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not isinstance(
        leaf, jax.core.Tracer
    )


def brief(value: Any) -> str:
    """A pytree of arrays in one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {brief(part)}" for name, part in value.items()) + "}"
    if not _is_concrete(value):
        return "(" + ", ".join(map(brief, jax.tree.leaves(value))) + ")"
    if value.size > 8:
        known = np.asarray(value)[~np.isnan(np.asarray(value))]
        span = f" from {known.min():.6g} to {known.max():.6g}" if known.size else " of nan"
        return f"{value.dtype}{list(value.shape)}{span}"
    number = {"float_kind": "{:.6g}".format}
    return np.array2string(np.asarray(value), formatter=number).replace("\n", "")  # type: ignore[arg-type]
