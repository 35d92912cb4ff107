"""A CSV file with one outcome per row."""

import os
import re
import unicodedata
from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np

from tabpg.arrays import Flags, Integers
from tabpg.errors import ModelError
from tabpg.formats.csv_numbers import read_numbers
from tabpg.formats.csv_table import Table, listing
from tabpg.formats.text import read_text
from tabpg.models.inputs import Names
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import Columns

_ID = re.compile(r"(?:0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?")
_TRUE = {"true", "t", "yes", "y", "1", "x", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE = {"false", "f", "no", "n", "0", "", "falsch", "faux", "falso", "onwaar"}


def read_csv(path: str | os.PathLike[str], *, idoutcome: Any = None) -> MDP:
    """The model in a table of state, action, next_state, probability, reward[, terminated].

    Repeated rows add, and a state with no rows is terminal. Labels are text; if all are whole
    numbers, they are put in numerical order. Where a column `idoutcome` holds several models, the
    keyword picks one.
    """
    table = Table(read_text(path), str(path))
    probability, reward = read_numbers(table)
    (state, next_state), states = _labels(table, "state", "next_state")
    (action,), actions = _labels(table, "action")
    _check_lookalikes(table, states, state, next_state)
    fields = [state, action, next_state, probability, reward]
    if "terminated" in table.blocks:
        fields.append(_flags(table))
    rows = _chosen_rows(table, idoutcome, state * np.int64(len(actions)) + action)
    if rows is not None:
        fields = [field[rows] for field in fields]

    idle = np.flatnonzero(np.bincount(fields[0], minlength=len(states)) == 0).tolist()
    if idle:
        named = listing([states[number] for number in idle])
        table.notes.append(f"These states have no rows, so they are terminal: {named}.")
    state_names, action_names = _names(table, states, "state"), _names(table, actions, "action")
    return MDP.from_columns(
        Columns(*fields, place=lambda row: table.place(row if rows is None else int(rows[row]))),
        len(states),
        len(actions),
        state_names=state_names,
        action_names=action_names,
        notes=table.notes,
    )


def _distinct(table: Table, *columns: str) -> tuple[list[Integers], list[str]]:
    """Each cell's number among the distinct texts, in order of first appearance, and the texts."""
    index: dict[str, int] = defaultdict(count().__next__)
    numbers = [
        np.concatenate(
            [np.fromiter(map(index.__getitem__, run), np.int32) for run in table.cells(column)]
        )
        for column in columns
    ]
    return numbers, [unicodedata.normalize("NFC", text.strip()) for text in index]


def _labels(table: Table, *columns: str) -> tuple[list[Integers], list[str]]:
    numbers, texts = _distinct(table, *columns)
    if "" in texts:
        blank = np.array([not text for text in texts])
        for column, cells in zip(columns, numbers, strict=True):
            if blank[cells].any():
                row = int(blank[cells].argmax())
                raise table.error(row, f"the {column} is empty. Fill it in on every row.")
    if all(map(_ID.fullmatch, texts)):
        # A data frame writes the id 1 as 1.0 once its column has held a missing value.
        ids = [int(text.replace(",", ".").partition(".")[0]) for text in texts]
        ordered, renumbered = np.unique(ids, return_inverse=True)
        names = list(map(str, ordered.tolist()))
    else:
        index = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        renumbered, names = np.array([index[text] for text in texts]), list(index)
    return [renumbered.astype(np.int32)[cells] for cells in numbers], names


def _names(table: Table, labels: list[str], what: str) -> Names:
    """None for the ids 0, 1, 2 and so on, which are their own indices."""
    if all(label == str(number) for number, label in enumerate(labels)):
        return None
    if all(map(_ID.fullmatch, labels)):
        table.notes.append(
            f'The {what} ids are kept as names, in order: "{labels[0]}" has the index 0.'
        )
    return tuple(labels)


def _check_lookalikes(
    table: Table, names: list[str], state: Integers, next_state: Integers
) -> None:
    """A slip in a state's name would silently make a new state, so refuse the likely ones."""
    left, entered = (np.bincount(cells, minlength=len(names)) > 0 for cells in (state, next_state))
    if left.all() and entered.all():
        return
    folded = [_folded(name) for name in names]
    live = {folded[number]: number for number in np.flatnonzero(left).tolist()}
    for number in np.flatnonzero(~left).tolist():
        if folded[number] in live:
            raise table.error(
                int((next_state == number).argmax()),
                f"the state {names[number]!r} has no rows, but {names[live[folded[number]]]!r} "
                "does. Spell them alike or, if they differ, rename one.",
            )
    if all(name.startswith("#") for name in names):
        return
    for number in np.flatnonzero(~entered).tolist():
        if names[number].startswith("#"):
            raise table.error(
                int((state == number).argmax()),
                f"{names[number]!r} may be a state, or a row that is commented out. Rename the "
                "state, or delete the row.",
            )


def _folded(name: str) -> str:
    """Without what a typist or a spreadsheet changes. Single letters often differ by case alone."""
    if _ID.fullmatch(name):
        return re.split("[.,]", name)[0]
    name = re.sub(r"[\s\u200b\ufeff]", "", name)
    return name.casefold() if len(name) > 1 else name


def _flags(table: Table) -> Flags:
    (numbers,), texts = _distinct(table, "terminated")
    words = [_folded(text).casefold() for text in texts]
    for number, word in enumerate(words):
        if word not in _TRUE and word not in _FALSE:
            raise table.error(
                int((numbers == number).argmax()),
                f"terminated is {texts[number][:40]!r}; it must be true or false, or 1 or 0.",
            )
    return np.array([word in _TRUE for word in words])[numbers]


def _chosen_rows(table: Table, idoutcome: Any, pairs: Integers) -> Integers | None:
    """The rows of the chosen model, or None for every row."""
    if "idoutcome" not in table.blocks:
        if idoutcome is not None:
            raise ModelError(f"{table.source} has no column idoutcome. Leave that option out.")
        return None
    (model,), names = _labels(table, "idoutcome")
    if idoutcome is None and len(names) == 1:
        return None
    if idoutcome is None or str(idoutcome) not in names:
        fault = "several models" if idoutcome is None else f"no model {idoutcome!r}"
        raise table.error(
            int((model != model[0]).argmax()),
            f"the column idoutcome holds {fault}. Choose one of {listing(names)}, as in "
            f"tabpg.load(path, idoutcome={names[0] if names[0].isdecimal() else repr(names[0])}).",
        )
    rows = np.flatnonzero(model == names.index(str(idoutcome)))
    table.notes.append(f"This is the model with idoutcome {idoutcome}, of {len(names):,}.")
    if lacking := len(np.setdiff1d(pairs, pairs[rows])):
        table.notes.append(f"It lacks {lacking:,} state-action pairs that the others have.")
    return rows
