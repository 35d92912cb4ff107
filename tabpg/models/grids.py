"""Gridworlds, from a size or from a map with a legend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Integers, flag, floats, fraction, whole
from tabpg.errors import ModelError, suggest
from tabpg.models import validation
from tabpg.models.layout import COMPASS, Layout
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import Columns, check_size
from tabpg.models.validation import ModelOptions


@dataclass(frozen=True)
class Tile:
    """What a symbol on the map means. `send_to` and `jump_to` are symbols that occur once."""

    wall: bool = False
    start: bool = False
    terminal: bool = False
    reward: float | None = None
    """Paid for a move that ends here, in place of the step's reward."""
    send_to: str | None = None
    """Where a move that would end here ends instead, as at a cliff."""
    jump_to: str | None = None
    """Where every action taken here leads."""
    jump_reward: float | None = None


DEFAULT_LEGEND = {".": Tile(), "#": Tile(wall=True), "S": Tile(start=True)}
DEFAULT_LEGEND["G"] = Tile(terminal=True)


def grid(
    rows: int | str | Sequence[str],
    columns: int | None = None,
    *,
    legend: Mapping[str, Mapping[str, object]] | None = None,
    slip: float = 0.0,
    step_reward: float = -1.0,
    bump_reward: float | None = None,
    actions: Sequence[str] = ("up", "right", "down", "left"),
    **options: Unpack[ModelOptions],
) -> MDP:
    """A gridworld, from its size or from a map. States are numbered row by row, without the walls.

    Args:
        rows: The height of an open room, which runs from the top left to a goal at the bottom
            right. Or a map, as text or a list of rows, in which "." is floor, "#" a wall, "S" a
            start and "G" a goal, and spaces mean nothing.
        columns: The width of an open room, which is square unless this is given.
        legend: More symbols, each with any of the keys wall, start, terminal, reward, send_to,
            jump_to and jump_reward. docs/models.md says what they mean.
        slip: The probability that a move goes sideways, half to each side.
        step_reward: What a move pays.
        bump_reward: What a blocked move pays instead. It ends where it began.
        actions: Any of up, right, down, left, the four compass points and stay.
        **options: The keywords of `MDP`, such as `gamma`.

    >>> ledge = tabpg.grid(["...", "SCG"], legend={"C": {"reward": -20, "send_to": "S"}}, gamma=1)
    >>> round(tabpg.optimal(ledge).J, 6)
    -4.0
    """
    lines = _open_room(rows, columns) if isinstance(rows, Real) else map_lines(rows, columns)
    meanings = DEFAULT_LEGEND | {
        symbol: tile_from(symbol, keys) for symbol, keys in _mapping(legend or {}, "legend").items()
    }
    names = validation.names(actions, None, "actions") or ()
    check_size(len(lines) * len(lines[0]), len(names))
    board = _Board(lines, meanings)
    moves = tuple(move_of(name) for name in names)
    slip = fraction(slip, "slip", ModelError)
    # A quarter turn to one side or the other, or none, with its probability.
    turns = [(0, 1 - slip), (1, slip / 2), (-1, slip / 2)] if slip else [(0, 1.0)]
    shape = (board.size, len(moves), len(turns))
    check_size(board.size, len(moves), board.size * len(moves) * len(turns), named=True)

    step = _number(step_reward, "step_reward")
    entering = board.table([step if tile.reward is None else tile.reward for tile in board.tiles])
    here = np.arange(board.size, dtype=np.int32)
    landing = here.copy()
    for tile, states in board.marked("send_to"):
        landing[states] = board.only(tile.send_to)
    next_state, reward = np.empty(shape, np.int32), np.empty(shape)
    for action, (down, right) in enumerate(moves):
        for outcome, (turn, _) in enumerate(turns):
            target = board.step(turn * right, -turn * down) if turn else board.step(down, right)
            next_state[:, action, outcome] = landing[target]
            reward[:, action, outcome] = entering[target]
            if bump_reward is not None:
                reward[target == here, action, outcome] = _number(bump_reward, "bump_reward")
    for tile, states in board.marked("jump_to"):
        next_state[states] = destination = board.only(tile.jump_to)
        reward[states] = entering[destination] if tile.jump_reward is None else tile.jump_reward

    state, chosen, turn_taken = np.indices(shape, np.int32, sparse=True)
    chances = np.array([chance for _, chance in turns])
    outcomes = Columns(
        state=np.broadcast_to(state, shape).ravel(),
        action=np.broadcast_to(chosen, shape).ravel(),
        next_state=next_state.ravel(),
        probability=np.broadcast_to(chances[turn_taken], shape).ravel(),
        reward=reward.ravel(),
    )
    starts = board.table([tile.start for tile in board.tiles])
    places = tuple(zip(board.row.tolist(), board.column.tolist(), strict=True))
    defaults: ModelOptions = {
        "name": f"grid-{len(lines)}x{len(lines[0])}",
        "start": starts / starts.sum() if starts.any() else None,
        "terminal": board.table([tile.terminal for tile in board.tiles]),
        "state_names": board.names(),
        "action_names": names,
        "layout": Layout(lines, places, moves),
    }
    return MDP.from_columns(outcomes, board.size, len(moves), **defaults | options)


def map_lines(drawing: object, columns: int | None = None) -> tuple[str, ...]:
    """The rows of a map, without spaces and blank lines."""
    given = drawing.splitlines() if isinstance(drawing, str) else drawing
    if not isinstance(given, Sequence) or not all(isinstance(line, str) for line in given):
        raise ModelError("A grid needs a number of rows, or a map: text with a line for each row.")
    if columns is not None:
        raise ModelError(f"columns is {columns!r}, but the map has its own width. Drop columns.")
    lines = tuple(row for line in given if (row := "".join(line.split())))
    if not lines:
        raise ModelError("The map is empty. Draw one symbol for each cell.")
    for number, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise ModelError(
                f"Row {number} of the map has {len(line)} cells, and row 0 has {len(lines[0])}. "
                "Make them equal, with # for a wall."
            )
    return lines


def tile_from(symbol: object, keys: object) -> Tile:
    """One entry of a legend, checked."""
    what = f"legend[{symbol!r}]"
    if not isinstance(symbol, str) or len(symbol) != 1 or symbol.isspace():
        raise ModelError(f"The legend has the symbol {symbol!r}; use one visible character.")
    known = [field.name for field in fields(Tile)]
    checked: dict[str, Any] = {}
    for key, value in _mapping(keys, what).items():
        if key not in known:
            raise ModelError(f"{what} has the unknown key {key!r}. {suggest(str(key), known)}")
        if value is not None and key.endswith("reward"):
            checked[key] = _number(value, f"{what}.{key}")
        elif value is not None:
            checked[key] = str(value) if key.endswith("_to") else flag(value, key, ModelError)
    tile = Tile(**checked)
    if tile.jump_reward is not None and tile.jump_to is None:
        raise ModelError(f"{what} has a jump_reward but no jump_to. Add one, or use reward.")
    if tile.wall and tile != Tile(wall=True):
        raise ModelError(f"{what} is a wall, which no one enters. Drop its other keys.")
    if tile.terminal and (tile.jump_to is not None or tile.send_to is not None):
        raise ModelError(f"{what} is terminal and also leads elsewhere. Choose one.")
    return tile


def move_of(action: str) -> tuple[int, int]:
    """The (down, right) step of an action."""
    if action.lower() not in COMPASS:
        raise ModelError(f"actions has {action!r}, which is no move. {suggest(action, COMPASS)}")
    return COMPASS[action.lower()]


class _Board:
    """A map as arrays over its states."""

    def __init__(self, lines: tuple[str, ...], meanings: dict[str, Tile]) -> None:
        self.symbols = sorted(set("".join(lines)))
        for symbol in sorted(set(self.symbols) - meanings.keys()):
            row = next(number for number, line in enumerate(lines) if symbol in line)
            raise ModelError(f"Row {row} of the map has the symbol {symbol!r}. Add it to legend.")
        self.tiles = [meanings[symbol] for symbol in self.symbols]
        codes = np.array(lines).view(np.uint32).reshape(len(lines), -1)
        kinds = np.searchsorted([ord(symbol) for symbol in self.symbols], codes)
        self.row, self.column = np.nonzero(~np.array([tile.wall for tile in self.tiles])[kinds])
        self.kind = kinds[self.row, self.column]
        self.size = len(self.kind)
        # A border of -1 makes the edge one more wall.
        self.state_at = np.full(np.add(kinds.shape, 2), -1, np.int32)
        self.state_at[self.row + 1, self.column + 1] = np.arange(self.size)

    def names(self) -> list[str]:
        """Each state's "(row,column)". Joining ready-made halves is quicker than formatting."""
        openings = np.array([f"({row}," for row in range(self.row.max() + 1)], object)
        closings = np.array([f"{column})" for column in range(self.column.max() + 1)], object)
        return list(openings[self.row] + closings[self.column])

    def table(self, per_symbol: Sequence[float]) -> NDArray[Any]:
        return np.array(per_symbol)[self.kind]

    def marked(self, key: str) -> list[tuple[Tile, Integers]]:
        """Each kind of cell that has `key`, with its states."""
        return [
            (tile, np.flatnonzero(self.kind == kind))
            for kind, tile in enumerate(self.tiles)
            if getattr(tile, key) is not None
        ]

    def only(self, symbol: str | None) -> int:
        states = np.flatnonzero(self.table([mark == symbol for mark in self.symbols]))
        if len(states) != 1:
            raise ModelError(
                f"legend leads to {symbol!r}, which marks {len(states)} open cells of the map. "
                "Use a symbol that marks one."
            )
        return int(states[0])

    def step(self, down: int, right: int) -> Integers:
        target = self.state_at[self.row + 1 + down, self.column + 1 + right]
        return np.where(target < 0, np.arange(self.size, dtype=np.int32), target)


def _open_room(rows: object, columns: object) -> tuple[str, ...]:
    height = whole(rows, "rows", error=ModelError)
    width = whole(height if columns is None else columns, "columns", error=ModelError)
    check_size(height * width, 4, named=True)
    if height * width < 2:
        raise ModelError("A grid of one cell has no room for a start and a goal. Use a larger one.")
    cells = f"S{'.' * (height * width - 2)}G"
    return tuple(cells[row * width : (row + 1) * width] for row in range(height))


def _number(value: object, what: str) -> float:
    number = floats(value, what, ModelError)
    if number.ndim:
        raise ModelError(f"{what} is {value!r}; it must be one number.")
    return float(number)


def _mapping(value: object, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ModelError(f"{what} is {value!r}; it must be a dictionary.")
    return value
