"""Refusing data whose variation float32 would round away, such as map coordinates."""

import numpy as np

# A column is far from zero, so that centring it helps, at this many times its spread.
_FAR = 50
# Rounding may take this share of the typical variation.
_TOLERANCE = 1 / 20
# Long data are judged by this many windows of consecutive rows.
_WINDOWS, _WINDOW = 8, 64


def require_resolved(array: np.ndarray, name: str, in_time: bool = False) -> None:
    """Raise if float32 would blur the variation of a column along the leading axis.

    That is the typical change from row to row if the rows are `in_time`, and else their spread.
    """
    if array.ndim == 0 or len(array) < 2 or array.size == 0 or np.can_cast(array.dtype, np.float32):
        return
    with np.errstate(all="ignore"):
        rows = _some_rows(array.reshape(len(array), -1)).astype(float)
        rows[np.abs(rows) > np.finfo(np.float32).max] = np.nan
        centre = _median(rows)
        distances = np.abs(rows - centre)
        far = np.abs(centre) > _FAR * _median(distances, 0.9)
        if not far.any():
            return
        rows, centre, distances = rows[:, far], centre[far], distances[:, far]
        changes = np.abs(np.diff(_without_gaps(rows), axis=0)) if in_time else distances
        # Smaller changes are what arithmetic in float64 leaves in a constant.
        variation = _median(np.where(changes > 1e-9 + 1e-14 * np.abs(centre), changes, np.nan))
        lost = _median(np.abs(rows - rows.astype(np.float32)), 0.75)
        blurred = lost > _TOLERANCE * variation
        if blurred.any() and (blurred := blurred & ~_only_flickers(rows)).any():
            column = blurred.argmax()
            raise ValueError(_message(name, centre[column], variation[column], array.dtype))


def require_resolved_series(array: np.ndarray, name: str) -> None:
    """`require_resolved`, for rows in time."""
    require_resolved(array, name, in_time=True)


def require_resolved_floats(array: np.ndarray, name: str) -> None:
    """`require_resolved`, where integers stay integers, as counts and seeds do."""
    if array.dtype.kind == "f":
        require_resolved(array, name)


def _some_rows(table: np.ndarray) -> np.ndarray:
    if len(table) > _WINDOWS * _WINDOW and (gaps := np.isnan(table)).any():
        table = table[~gaps.all(1)] if not gaps.all() else table[:1]
    if len(table) <= _WINDOWS * _WINDOW:
        return table
    starts = np.arange(_WINDOWS) * (len(table) - _WINDOW) // (_WINDOWS - 1)
    return table[(starts[:, None] + np.arange(_WINDOW)).ravel()]


def _median(table: np.ndarray, level: float = 0.5) -> np.ndarray:
    """The median of each column, or another quantile, of what is not NaN. NumPy's is slow."""
    ranks = (level * ((table == table).sum(0) - 1)).astype(int)
    return np.sort(table, axis=0)[ranks, np.arange(table.shape[1])]


def _without_gaps(table: np.ndarray) -> np.ndarray:
    return np.take_along_axis(table, np.argsort(np.isnan(table), axis=0, stable=True), axis=0)


def _only_flickers(table: np.ndarray) -> np.ndarray:
    """Whether a column repeats a few nearly equal values, as the steps of an even grid do."""
    levels = 1 + (np.diff(np.sort(table, axis=0), axis=0) > 0).sum(0)
    highest = _median(table, 1)
    is_narrow = highest - _median(table, 0) < np.spacing(np.abs(highest).astype(np.float32))
    return is_narrow & (levels <= 3) & (len(table) >= 4 * levels)


def _message(name: str, centre: float, variation: float, dtype: np.dtype) -> str:
    spacing = np.spacing(np.float32(abs(centre)))
    exact = " If they are counts that stay integers, pass them through jnp.asarray."
    return (
        f"float32 cannot resolve {name}: values near {centre:.9g} vary by about {variation:.2g}, "
        f"and float32 rounds them to steps of {spacing:.2g}. Centre them, by subtracting one "
        "constant from them and from the model's locations, or use float64, with "
        f'jax.config.update("jax_enable_x64", True).{exact if dtype.kind in "iu" else ""}'
    )
