"""The flat list of outcomes that every model is made of, and its validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.errors import ModelError, TooLargeError
from tabpg.limits import MAX_OUTCOMES, MAX_PAIRS, require_memory

# Probabilities may sum this far from 1. The last factor lets 0.99999 pass, despite its rounding.
SUM_TOLERANCE = 1e-5 * (1 + 1e-9)
# Renormalising a sum that was further off than this gets a note.
NOTED_GAP = 1e-12
# Sums this close to 1 are left alone, so that reading a saved model changes no bit.
ROUNDING = 1e-14
# The square of a long sum of such rewards still fits in a float64.
MAX_REWARD = 1e100
# The most that building a model holds at once, as measured on the generators.
_BYTES_PER_OUTCOME, _BYTES_PER_PAIR, _BYTES_PER_NAME = 60, 35, 220


class Outcomes(NamedTuple):
    """Outcomes sorted by pair: those of state s and action a are `first[s*A + a]` onwards.

    Every probability is positive. A pair with no outcomes is not available. `noise` is the standard
    deviation of each reward's Gaussian noise, and is empty in a model that has none.
    """

    first: NDArray[np.int64]
    probability: Floats
    next_state: NDArray[np.int32]
    reward: Floats
    terminated: Flags
    noise: Floats


@dataclass(frozen=True)
class Columns:
    """Outcomes as a reader finds them: one per row, in any order, and not yet checked.

    A column is anything that NumPy can read as an array, or one value for every row. `place` turns
    a row's number into the start of an error, such as "lake.csv, line 14".
    """

    state: Any
    action: Any
    next_state: Any
    probability: Any
    reward: Any
    terminated: Any = False
    noise: Any = 0.0
    place: Callable[[int], str] | None = None

    def take(self, rows: Integers) -> "Columns":
        """These rows alone, with an array for every column."""
        count, place = np.size(self.state), self.place
        arrays = {name: np.broadcast_to(getattr(self, name), count)[rows] for name in _COLUMN_NAMES}
        return Columns(**arrays, place=(lambda row: place(int(rows[row]))) if place else None)


_COLUMN_NAMES = ("state", "action", "next_state", "probability", "reward", "terminated", "noise")


def label(names: Sequence[str] | None, index: int) -> str:
    """How an error refers to a state or an action."""
    return f'"{names[index]}"' if names and 0 <= index < len(names) else str(index)


def check_size(n_states: int, n_actions: int, n_outcomes: int = 0, named: bool = False) -> None:
    """Refuse a model that is too large, before anything of its size is allocated.

    `named` says that a name is yet to be made for each state.
    """
    if n_states < 1 or n_actions < 1:
        raise ModelError("A model needs at least one state and one action.")
    if n_states * n_actions > MAX_PAIRS:
        raise TooLargeError(
            f"{n_states:,} states with {n_actions:,} actions exceed the limit of {MAX_PAIRS:,} "
            "state-action pairs. Use a smaller model."
        )
    if n_outcomes > MAX_OUTCOMES:
        raise TooLargeError(
            f"{n_outcomes:,} outcomes exceed the limit of {MAX_OUTCOMES:,}. Use a smaller model."
        )
    per_state = _BYTES_PER_PAIR * n_actions + _BYTES_PER_NAME * named
    size = _BYTES_PER_OUTCOME * n_outcomes + per_state * n_states
    require_memory(size, "Building this model", "Use a smaller one.")


def gather(
    columns: Columns,
    terminal: Flags,
    n_actions: int,
    state_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
) -> tuple[Outcomes, list[str]]:
    """Check, sort and normalise outcomes. Also returns notes on what was changed.

    Rows that leave a `terminal` state are ignored, and a reward of −∞ removes its whole action.
    """
    n_states = len(terminal)
    rows = _Rows(columns, state_names, action_names)
    state = rows.indices("state", n_states)
    pair = state * n_actions + rows.indices("action", n_actions)
    next_state = rows.indices("next_state", n_states)
    probability, reward, noise = map(rows.numbers, ("probability", "reward", "noise"))
    terminated = rows.numbers("terminated", None)
    if terminated.dtype != bool:
        terminated = rows.numbers("terminated")
    rows.require((terminated == 0) | (terminated == 1), "terminated", "be true or false")

    removed = np.repeat(terminal, n_actions)
    removed[pair[(reward == -np.inf) & (probability != 0)]] = True
    ignored = removed[pair]
    rows.require(ignored | (probability >= 0), "probability", "be a number from 0 to 1")
    kept = ~ignored & (probability > 0)
    bounded = (reward >= -MAX_REWARD) & (reward <= MAX_REWARD)
    rows.require(~kept | bounded, "reward", f"be a number within ±{MAX_REWARD:g}")
    rows.require(~kept | ((noise >= 0) & (noise <= MAX_REWARD)), "noise", "be finite, 0 or more")

    totals = np.bincount(pair, probability, n_states * n_actions)
    counts = np.bincount(pair, minlength=len(totals))
    gaps = np.where(removed | (counts == 0), 0, abs(totals - 1))
    if gaps.max() > SUM_TOLERANCE:
        row = int(np.argmax(gaps[pair] > SUM_TOLERANCE))
        raise rows.error(
            row,
            f"has probabilities that sum to {totals[pair[row]]:.10g}, not 1. "
            "Correct them, or add the missing outcome.",
        )

    order: slice | Integers = slice(None)
    if not kept.all():
        order = np.flatnonzero(kept)
        pair = pair[order]
        counts = np.bincount(pair, minlength=len(totals))
    if (pair[1:] < pair[:-1]).any():
        ranks = np.argsort(pair, kind="stable")
        order = ranks if isinstance(order, slice) else order[ranks]
    del pair, state, ignored, kept, bounded

    def own(column: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        """A private, sorted array, copied once: these are most of a large model's memory."""
        return column[order].astype(dtype, copy=isinstance(order, slice))

    probability, reward = own(probability, np.float64), own(reward, np.float64)
    next_state, spread = own(next_state, np.int32), noise[order] if noise.any() else noise
    reward += 0.0  # Turns −0 into 0, so that equal models have equal bits.
    uneven = gaps > ROUNDING * np.maximum(counts / 16, 1)
    if uneven.any():
        probability /= np.repeat(np.where(uneven, totals, 1.0), counts)
    stuck = ~counts.reshape(n_states, n_actions).any(axis=1) & ~terminal
    if (barred := stuck & removed.reshape(n_states, n_actions).any(axis=1)).any():
        raise ModelError(
            f"Every action of state {label(state_names, int(barred.argmax()))} has a reward of "
            "-inf, so none is available. Give it an action, or declare it terminal."
        )
    outcomes = Outcomes(
        first=frozen(np.concatenate([[0], np.cumsum(counts)]), np.int64),
        probability=frozen(probability),
        next_state=frozen(next_state, np.int32),
        reward=frozen(reward),
        terminated=frozen((terminated != 0)[order] | (terminal | stuck)[next_state], bool),
        noise=frozen(spread + 0.0 if spread.any() else np.empty(0)),
    )
    notes = []
    if gaps.max() > NOTED_GAP:
        notes.append(
            f"Probabilities were renormalised for {(gaps > NOTED_GAP).sum():,} state-action pairs; "
            f"the largest sum was off by {gaps.max():.2g}."
        )
    return outcomes, notes


class _Rows:
    """Reads columns, and says which row is at fault."""

    def __init__(
        self, columns: Columns, states: Sequence[str] | None, actions: Sequence[str] | None
    ) -> None:
        self.columns, self.state_names, self.action_names = columns, states, actions
        self.count = np.size(columns.state)
        if not self.count:
            raise ModelError("The model has no outcomes. Give at least one.")

    def numbers(self, name: str, dtype: DTypeLike | None = np.float64) -> NDArray[Any]:
        try:
            return np.broadcast_to(np.asarray(getattr(self.columns, name), dtype), self.count)
        except (TypeError, ValueError, OverflowError) as cause:
            raise ModelError(f"Each outcome needs one number as its {name}: {cause}") from None

    def indices(self, name: str, size: int) -> Integers:
        values = self.numbers(name, None)
        if values.dtype.kind not in "iu":
            values = self.numbers(name)
            self.require(values == np.floor(values), name, "be a whole number")
        self.require((values >= 0) & (values < size), name, f"lie from 0 to {size - 1}")
        return values.astype(np.int32, copy=False)

    def require(self, holds: Flags, name: str, rule: str) -> None:
        if not holds.all():
            row = int(holds.argmin())
            value = self.numbers(name)[row]
            raise self.error(row, f"has the {name.replace('_', ' ')} {value:g}; it must {rule}.")

    def error(self, row: int, fault: str) -> ModelError:
        state, action = (np.nan_to_num(self.numbers(key)[row]) for key in ("state", "action"))
        opening = f"{self.columns.place(row)}: from" if self.columns.place else "From"
        return ModelError(
            f"{opening} state {label(self.state_names, int(state))}, "
            f"action {label(self.action_names, int(action))} {fault}"
        )
