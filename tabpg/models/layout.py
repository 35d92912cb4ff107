"""Where a model's states lie on a map, for drawing."""

from dataclasses import dataclass

from tabpg.errors import ModelError

# The (down, right) step of each action that a grid may have.
COMPASS = {
    "up": (-1, 0),
    "right": (0, 1),
    "down": (1, 0),
    "left": (0, -1),
    "stay": (0, 0),
    "north": (-1, 0),
    "east": (0, 1),
    "south": (1, 0),
    "west": (0, -1),
}


@dataclass(frozen=True)
class Layout:
    """`rows` is the map, one character per cell, and `cells[s]` is state s's (row, column).

    A cell that no state occupies is a wall. `moves[a]` is action a's (down, right) step.
    """

    rows: tuple[str, ...]
    cells: tuple[tuple[int, int], ...]
    moves: tuple[tuple[int, int], ...]

    def check(self, n_states: int, n_actions: int) -> None:
        """Refuse a layout that is not a picture of a model of this size."""
        if (len(self.cells), len(self.moves)) != (n_states, n_actions):
            raise ModelError(
                f"layout has {len(self.cells)} cells and {len(self.moves)} moves. Give one for "
                f"each of the model's {n_states} states and {n_actions} actions."
            )
        height, width = len(self.rows), max(map(len, self.rows), default=0)
        if any(len(row) != width for row in self.rows):
            raise ModelError("layout has rows of different lengths. Make them equal.")
        if not all(0 <= row < height and 0 <= column < width for row, column in self.cells):
            raise ModelError(f"layout has a cell outside its {height} × {width} map. Move it.")
