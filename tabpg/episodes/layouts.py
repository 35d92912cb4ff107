"""The four ways in which steps are arranged for a user's function, and the way back."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tabpg.arrays import Flags, Integers
from tabpg.errors import EstimatorError
from tabpg.estimators.custom import check_layout
from tabpg.lazy import cached_property
from tabpg.limits import MAX_BATCH_CELLS, require_room

# A packed row is about this many of the longest episodes wide.
PACKED_EPISODES = 4


@dataclass(frozen=True, eq=False)
class Placement:
    """Row i holds the steps from `offsets[i]` up to `offsets[i + 1]`, and then padding.

    In the flat and episode layouts arrays have one axis and no padding, and a "row" is an episode.
    """

    offsets: Integers
    layout: str = "padded"
    time_major: bool = False

    @cached_property
    def lengths(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def has_rows(self) -> bool:
        return self.layout in ("padded", "packed")

    @cached_property
    def width(self) -> int:
        return int(self.lengths.max(initial=0))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.has_rows:
            return (int(self.offsets[-1]),)
        rows = len(self.lengths)
        what = f"A batch with {rows:,} rows of {self.width:,} steps"
        remedy = "Use fewer episodes, a max_steps, or layout='flat'."
        require_room(rows * self.width, what, remedy, most=MAX_BATCH_CELLS)
        return (self.width, rows) if self.time_major else (rows, self.width)

    @cached_property
    def filled(self) -> Flags | None:
        """(rows, time): the cells that hold a step, or None if they all do."""
        if math.prod(self.shape) == self.offsets[-1]:
            return None
        return np.arange(self.width, dtype=np.int32) < self.lengths.astype(np.int32)[:, None]

    def spread(self, column: NDArray[Any], padding: ArrayLike = 0) -> NDArray[Any]:
        """A fresh array in the layout, with any further axes that the column has.

        `padding` is a number, or broadcasts to (rows, time).
        """
        if not self.has_rows:
            return column.copy()
        grid = np.empty(self.shape + column.shape[1:], column.dtype)
        rows = grid.swapaxes(0, 1) if self.time_major else grid
        if self.filled is None:
            rows[...] = column.reshape(rows.shape)
        else:
            rows[...] = padding
            rows[self.filled] = column
        return grid

    def collect(self, array: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `spread`: one entry per step. Axes beyond the layout's are kept."""
        if not self.has_rows:
            return array
        rows = array.swapaxes(0, 1) if self.time_major else array
        return rows.reshape(-1, *array.shape[2:]) if self.filled is None else rows[self.filled]


def place(offsets: Integers, layout: str = "padded", time_major: bool = False) -> Placement:
    """Arrange whole episodes. Packed rows hold several, and are padded where they fall short."""
    check_layout(layout, time_major)
    if layout == "episode" and len(offsets) != 2:
        raise EstimatorError(
            f"A batch in the episode layout holds one episode, not {len(offsets) - 1:,}. "
            "Use layout='flat' to have them end to end."
        )
    if layout == "packed" and offsets[-1]:
        marks = np.arange(0, offsets[-1], PACKED_EPISODES * np.diff(offsets).max())
        offsets = np.unique(np.append(offsets[np.searchsorted(offsets, marks)], offsets[-1]))
    return Placement(offsets, layout, time_major)
