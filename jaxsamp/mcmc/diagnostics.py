"""Summaries of chains, through ArviZ."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsamp.core.extras import require
from jaxsamp.core.trees import PyTree, named_leaves, scalar_names, with_nans

_LEVELS = (0.05, 0.5, 0.95)
# The limits of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).
_MAX_R_HAT = 1.01
_MIN_ESS = 400
_FEWEST_DRAWS = 4
_MAX_ROWS = 40


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Estimates and diagnostics, each shaped like one draw. Print it for a table."""

    mean: PyTree
    sd: PyTree
    quantiles: PyTree
    """The 5%, 50% and 95% points, along a new first axis."""
    mcse: PyTree
    """The Monte Carlo error of the mean."""
    ess: PyTree
    """The bulk effective sample size. NaN if a chain is stuck."""
    r_hat: PyTree
    """Rank-normalised split R-hat. NaN if a chain is stuck."""
    warnings: tuple[str, ...]
    """What is wrong, in words. Empty if the chains have mixed."""
    notes: tuple[str, ...] = ()
    """How many proposals were invalid and how many steps diverged, if any."""

    def __repr__(self) -> str:
        names = scalar_names(self.mean)
        quantiles = [jax.tree.map(lambda q, i=i: q[i], self.quantiles) for i in range(len(_LEVELS))]
        columns = map(_flat, (self.mean, self.sd, *quantiles, self.mcse, self.ess, self.r_hat))
        formats = [".4g"] * 5 + [".2g", ".0f", ".3f"]
        width = max(map(len, names))
        heads = ("mean", "sd", "5%", "50%", "95%", "mcse", "ess", "r_hat")
        lines = [" " * width + "".join(f"{head:>11}" for head in heads)]
        for name, *values in list(zip(names, *columns, strict=True))[:_MAX_ROWS]:
            cells = (f"{value:>11{form}}" for value, form in zip(values, formats, strict=True))
            lines.append(name.ljust(width) + "".join(cells))
        if len(names) > _MAX_ROWS:
            lines.append(f"and {len(names) - _MAX_ROWS} more")
        if constant := [name for name, sd in zip(names, _flat(self.sd), strict=True) if sd == 0]:
            lines.append(f"Never moved, so either fixed or stuck: {', '.join(constant[:5])}.")
        return "\n".join([*lines, *self.notes, *self.warnings])


def summarize(samples: PyTree, outcome: str, notes: tuple[str, ...] = ()) -> Summary:
    """The summary of draws with axes (chain, draw, ...), from a run that ended in `outcome`."""
    draws = jax.tree.map(_as_floats, samples)
    with np.errstate(all="ignore"):
        mcse, ess, r_hat = jax.tree.transpose(
            jax.tree.structure(draws), None, jax.tree.map(_diagnose, draws)
        )
    names, sizes, r_hats = np.array(scalar_names(ess)), _flat(ess), _flat(r_hat)
    # Beside variables that move in a sound run, one that is the same everywhere is meant to be.
    constant = _flat(jax.tree.map(lambda x: np.ptp(x, (0, 1)) == 0, draws))
    undefined = np.isnan(r_hats) & ~(constant & (outcome == "OK") & ~constant.all())
    faults = {
        "R-hat and ESS are undefined, as a chain is stuck, failed or too short,": undefined,
        f"R-hat is above {_MAX_R_HAT}": r_hats > _MAX_R_HAT,
        f"the ESS is below {_MIN_ESS}": sizes < _MIN_ESS,
    }
    warnings = [] if outcome == "OK" else [f"Warning: {outcome}"]
    for fault, found in faults.items():
        if found.any():
            listed = ", ".join(names[found][:5]) + (" and more" if found.sum() > 5 else "")
            warnings.append(f"Warning: the chains have not mixed: {fault} for {listed}.")
    if (r_hats > _MAX_R_HAT).any() and "tempered_smc" not in outcome:
        warnings.append(
            "If a longer run does not help, look for modes, which js.tempered_smc weighs."
        )
    return Summary(
        mean=jax.tree.map(lambda x: x.mean((0, 1)), draws),
        sd=jax.tree.map(lambda x: (x - x[0, 0]).std((0, 1)), draws),
        quantiles=jax.tree.map(lambda x: np.quantile(x, _LEVELS, (0, 1)), draws),
        mcse=mcse,
        ess=ess,
        r_hat=r_hat,
        warnings=tuple(warnings),
        notes=notes,
    )


def to_arviz(samples: PyTree, stats: dict[str, Any]) -> Any:
    """A `DataTree` whose groups have a variable for each leaf."""
    groups = {
        group: {name: np.asarray(leaf) for name, leaf in named_leaves(tree)}
        for group, tree in {"posterior": samples, "sample_stats": stats}.items()
    }
    return require("arviz_base", "diagnostics").from_dict(groups)


def _diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    stats = require("arviz_stats.base", "diagnostics").array_stats
    results = np.full((3, *draws.shape[2:]), np.nan)
    for index in np.ndindex(draws.shape[2:]):
        x = draws[(..., *index)]
        # ArviZ takes a constant for perfectly mixed, and a tiny scale for a constant.
        if x.shape[1] >= _FEWEST_DRAWS and np.isfinite(x).all() and not _is_stuck(x):
            z = (x - x.mean()) / x.std()
            halves = z if len(z) > 1 else z[:, : z.shape[1] // 2 * 2].reshape(2, -1)
            results[(..., *index)] = stats.mcse(z) * x.std(), stats.ess(z), stats.rhat(halves)
    return results[0], results[1], results[2]


def _is_stuck(draws: np.ndarray) -> bool:
    """Whether a chain stays at a value that no moving chain takes, as a rare indicator would."""
    moves = np.ptp(draws, axis=1) > 0
    return not (moves.all() or np.isin(draws[~moves, 0], draws[moves]).all())


def _as_floats(leaf: Any) -> np.ndarray:
    return with_nans(np.asarray(leaf)).astype(float)


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
