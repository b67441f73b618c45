"""Results that have a row for each step of a series."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxsamp.core.extras import require
from jaxsamp.core.status import Result, require_one
from jaxsamp.core.trees import PyTree, first_row, scalar_names, with_nans


class SeriesResult(Result):
    """The base of every result that has a row for each step of a series."""

    _tabled: ClassVar[tuple[str, ...]] = ("mean", "variance")

    def _columns(self) -> dict[str, PyTree]:
        """What goes in the table. Each leaf has the rows on its leading axis."""
        return {name: getattr(self, name) for name in self._tabled}

    def to_pandas(self, index: Any = None) -> Any:
        """A `DataFrame` with a column for each number of a row, such as "mean.place[0]".

        Args:
            index: a label for each row, such as the data's own index; 0, 1, ... by default.
        """
        require_one(self)
        columns: dict[str, np.ndarray] = {}
        for name, rows in jax.device_get(list(self._columns().items())):
            numbers = (x for leaf in jax.tree.leaves(rows) for x in leaf.reshape(len(leaf), -1).T)
            for label, x in zip(scalar_names({str(name): first_row(rows)}), numbers, strict=True):
                columns[label] = with_nans(x)
        frame = require("pandas", "pandas").DataFrame(columns)
        if index is not None and len(index) != len(frame):
            raise ValueError(
                f"index has {len(index)} labels, and needs one for each of {len(frame)} rows."
            )
        return frame if index is None else frame.set_axis(index)
