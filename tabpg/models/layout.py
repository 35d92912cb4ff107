"""Where a model's states lie on a map, for drawing."""

from dataclasses import dataclass

# The (down, right) step of each action that a grid may have.
COMPASS = {
    **{"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1), "stay": (0, 0)},
    **{"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)},
}


@dataclass(frozen=True)
class Layout:
    """`rows` is the map, one character per cell, and `cells[s]` is state s's (row, column).

    A cell that no state occupies is a wall. `moves[a]` is action a's (down, right) step.
    """

    rows: tuple[str, ...]
    cells: tuple[tuple[int, int], ...]
    moves: tuple[tuple[int, int], ...]
