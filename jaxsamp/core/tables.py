"""What pandas' objects say beyond their numbers. They are recognised without importing pandas."""

import itertools
import re
from typing import Any

import jax
import numpy as np

from jaxsamp.core.trees import PyTree

_TIME_NAME = re.compile(r"t|(.*[\W_])?(year|yr|date|time|timestamp)s?", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d.*)?")
_YEARS = range(1600, 2200)


def require_one_timeline(**series: PyTree) -> None:
    """Raise unless the pandas objects in these pytrees share an index that does not go backward."""
    indexes = [
        (name + jax.tree_util.keystr(path), leaf.index)
        for name, tree in series.items()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, list))
        if hasattr(leaf, "iloc")
    ]
    for (name, index), (other_name, other) in itertools.pairwise(indexes):
        if difference := _difference(index, other):
            raise ValueError(
                f"{name} and {other_name} have different indexes: {difference}. Rows are paired by "
                "position, and are never aligned. Use .reindex to match them by label, .shift for "
                "a lag, or .to_numpy() to pair them as they stand."
            )
    for name, index in indexes[:1]:
        _require_forward(index, name)


def has_missing_flags(table: Any) -> bool:
    """Whether a boolean column holds NA."""
    columns = [table[name] for name in table.columns] if hasattr(table, "columns") else [table]
    return any(str(getattr(x, "dtype", "")) == "boolean" and x.isna().any() for x in columns)


def _difference(index: Any, other: Any) -> str | None:
    if index.equals(other):
        return None
    if len(index) != len(other):
        return f"one has {len(index)} rows and the other {len(other)}"
    # Equal labels may differ in type, as one instant does in two time zones.
    pairs = enumerate(zip(index, other, strict=True))
    unequal = (
        f"row {i} is {a!r} in one and {b!r} in the other" for i, (a, b) in pairs if _ne(a, b)
    )
    return next(unequal, None)


def _ne(a: Any, b: Any) -> bool:
    return str(a == b) != "True"  # a comparison with NA is NA, which has no truth value


def _require_forward(index: Any, name: str) -> None:
    """Levels that are not times count only after one that is, as a month does after its year."""
    if index.is_monotonic_increasing:
        return
    times = index.dropna()
    while len(times) and times.nlevels > 1 and not _is_time(times.get_level_values(0)):
        times = times.droplevel(0)
    if not len(times) or not _is_time(times.get_level_values(0)):
        return
    backward, is_tied = False, True
    for level in map(times.get_level_values, range(times.nlevels)):
        if level.inferred_type != "integer" and not _is_time(level):
            break
        backward |= is_tied & (level[1:] < level[:-1])
        is_tied &= level[1:] == level[:-1]
    if np.any(backward):
        row = np.argmax(backward)
        raise ValueError(
            f"The index of {name} goes backward in time, from {times[row]} to {times[row + 1]}, "
            "and rows are taken in the order given. Use .sort_index() to put the oldest first, or "
            ".to_numpy() if the order is right."
        )


def _is_time(index: Any) -> bool:
    """Other integers are row labels, which sorting a table by its dates leaves in any order."""
    kind = index.inferred_type
    if kind == "integer":
        are_years = index.name is None and index.min() in _YEARS and index.max() in _YEARS
        return are_years or bool(_TIME_NAME.fullmatch(str(index.name)))
    if kind == "string":
        return all(map(_ISO_DATE.fullmatch, index))
    return kind.startswith(("date", "period", "timedelta", "floating"))
