"""Where a model's states lie on a map, for drawing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """`rows` is the map, one character per cell, and `cells[s]` is state s's (row, column).

    A cell that no state occupies is a wall. `moves[a]` is action a's (down, right) step.
    """

    rows: tuple[str, ...]
    cells: tuple[tuple[int, int], ...]
    moves: tuple[tuple[int, int], ...]
