"""Models from TOML files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from msgspec import UNSET
from msgspec.structs import asdict

from tabpg.errors import ModelError, TooLargeError, suggest
from tabpg.formats.toml_document import Document, Keys
from tabpg.formats.toml_schema import Grid, Label, ModelFile, Outcome, Signal, SparseFeatures
from tabpg.models import settings
from tabpg.models.grids import cell_from, grid
from tabpg.models.inputs import Names
from tabpg.models.layout import Layout
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import Columns, check_size, label
from tabpg.models.partial import pomdp

# A count costs a few characters to write, and memory in proportion to its value.
MAX_TOML_COUNT = 10_000_000
_BODIES = ("outcomes", "grid", "lq")
_UNUSED = {
    "outcomes": (),
    "grid": ("states", "layout"),
    "lq": (
        *("average", "states", "actions", "observations", "start", "terminal", "observation"),
        *("features", "signals", "layout"),
    ),
}


def read_toml(path: str | os.PathLike[str]) -> Any:
    """The MDP or LQ in a file. docs/models.md describes the keys."""
    document = Document(path)
    file = document.file
    bodies = [key for key in _BODIES if getattr(file, key) is not None]
    if len(bodies) != 1:
        raise document.error(
            tuple(bodies[-1:]),
            f"the file has {' and '.join(bodies) or 'no model'}. Give one of outcomes, [grid] "
            "and [lq].",
        )
    for key in _UNUSED[bodies[0]]:
        if getattr(file, key) != getattr(ModelFile(), key):
            where = "Move it into [lq]." if key == "start" else "Remove it."
            raise document.error((key,), f"{key} has no meaning beside [{bodies[0]}]. {where}")
    name = Path(path).stem if file.name is None else file.name
    if file.lq is not None:
        return _linear_quadratic(document, name)
    if file.grid is not None:
        model = _grid(document, file.grid)
    else:
        model = _listed(document, file.outcomes or [])
    model = _configured(document, model.replace(name=name, notes=(*file.notes, *model.notes)))
    return model if file.signals is None else _with_signals(document, model, file.signals)


class _Labels:
    """The states, the actions or the observations: those declared, or else those that are used."""

    def __init__(self, document: Document, kind: str, declared: Any, used: Iterable[Label]) -> None:
        self.document, self.kind = document, kind
        self.names: Names = None
        if declared is None:
            labels = list(dict.fromkeys(used))
            numbers = [each for each in labels if isinstance(each, int)]
            self.numbered = len(numbers) == len(labels)
            declared = (
                max(numbers, default=0) + 1 if self.numbered else dict.fromkeys(map(str, labels))
            )
        else:
            self.numbered = True
        with document.at(f"{kind}s"):
            if not isinstance(declared, int):
                self.names = settings.names(declared, None, f"{kind}s")
        self.count: int = declared if self.names is None else len(self.names)
        self.indices = {name: index for index, name in enumerate(self.names or ())}

    def index(self, given: Label, *keys: str | int) -> int:
        named = self.indices.get(str(given))
        if named is None and self.numbered and re.fullmatch(r"\d{1,18}", str(given)):
            if int(given) < self.count and not (self.names and isinstance(given, str)):
                return int(given)
        elif named is not None:
            return named
        hint = suggest(str(given), self.names) if self.names else f"Use 0 to {self.count - 1}."
        raise self.document.error(keys, f"the {self.kind} {given!r} is unknown. {hint}")

    def matching(self, given: Label, *keys: str | int) -> Iterable[int]:
        every = given == "*" and "*" not in self.indices
        return range(self.count) if every else [self.index(given, *keys)]


def _listed(document: Document, rows: list[Outcome]) -> MDP:
    file = document.file
    if not rows:
        raise document.error(("outcomes",), "outcomes is empty. Give at least one.")
    ends = file.terminal if isinstance(file.terminal, list) else [file.terminal]
    used = [*(row.state for row in rows), *(row.next_state for row in rows)]
    states = _Labels(document, "state", file.states, used)
    actions = _Labels(document, "action", file.actions, (row.action for row in rows))
    with document.at("outcomes" if file.states is None else "states"):
        check_size(states.count, actions.count)
        _check_count(states.count * actions.count, "state-action pairs")
    table = [
        (
            states.index(row.state, "outcomes", n),
            actions.index(row.action, "outcomes", n),
            states.index(row.next_state, "outcomes", n),
            _probability(document, row.probability, "outcomes", n),
            *(row.reward, row.terminated, row.noise),
        )
        for n, row in enumerate(rows)
    ]
    terminal = [states.index(state, "terminal", n) for n, state in enumerate(ends)]
    # A misspelt next state would otherwise become a new state that ends the episode.
    described = {*(row[0] for row in table), *terminal}
    if len(described) < states.count:
        state = next(state for state in range(states.count) if state not in described)
        entry = next((n for n, row in enumerate(table) if row[2] == state), None)
        raise document.error(
            ("outcomes", entry)
            if entry is not None
            else ("states" if file.states else "outcomes",),
            f"state {label(states.names, state)} has no outcomes. Check its spelling, give it "
            "some, or list it in terminal.",
        )
    state, action, next_state, probability, reward, terminated, noise = zip(*table, strict=True)
    columns = Columns(
        *(state, action, next_state, probability, reward, terminated, noise),
        place=lambda n: document.place("outcomes", n),
    )
    with document.at("outcomes"):
        return MDP.from_columns(
            columns,
            states.count,
            actions.count,
            terminal,
            state_names=states.names,
            action_names=actions.names,
        )


def _grid(document: Document, table: Grid) -> MDP:
    file = document.file
    if file.terminal != []:
        raise document.error(("terminal",), "a grid marks its terminal cells in the legend.")
    legend = {
        symbol: {key.lower(): value for key, value in keys.items()}
        for symbol, keys in table.legend.items()
    }
    for symbol, keys in legend.items():
        with document.at("grid", "legend", symbol):
            if len(keys) < len(table.legend[symbol]):
                raise ModelError(f"legend[{symbol!r}] gives a key twice. Keep one.")
            cell_from(symbol, keys)
    options = asdict(table) | {"legend": legend}
    options["slip"] = _probability(document, table.slip, "grid", "slip")
    if file.actions is not None:
        options["actions"] = file.actions
    drawing = options.pop("map")
    try:
        return grid(drawing, **options)
    except ModelError as error:
        raise _grid_error(document, drawing, str(error)) from None


def _grid_error(document: Document, drawing: str | list[str], message: str) -> ModelError:
    """`grid` opens each error with the name of the argument, or the row of the map, at fault."""
    first, second, *_ = message.split()
    if first != "Row":
        keys = ("actions",) if first == "actions" else ("grid", first)
        return document.error(keys, message)
    lines = drawing.splitlines() if isinstance(drawing, str) else drawing
    entry = [n for n, line in enumerate(lines) if line.strip()][int(second)]
    if isinstance(drawing, list):
        return document.error(("grid", "map", entry), message)
    return ModelError(f"{document.place_in_text(entry, 'grid', 'map')}: {message}")


def _configured(document: Document, model: MDP) -> MDP:
    """One setting at a time, so that an error has its line."""
    file = document.file
    steps: dict[str, dict[str, Any]] = {}
    if file.gamma is not UNSET:
        steps["gamma"] = {"gamma": file.gamma}
    elif not file.average:
        steps["gamma"] = {"notes": (*model.notes, settings.DEFAULT_GAMMA_NOTE)}
    steps["horizon"] = {"horizon": file.horizon, "average": file.average}
    if file.start is not None:
        steps["start"] = {"start": _start(document, model)}
    if file.signals is None and (file.observation is not None or file.observations is not None):
        steps["observation" if file.observation else "observations"] = _seen(document, model)
    if file.layout is not None:
        steps["layout"] = {"layout": Layout(**asdict(file.layout))}
    for key, changes in steps.items():
        with document.at(key):
            model = model.replace(**changes)
    if file.features is None:
        return model
    with document.at("features"):
        if isinstance(file.features, SparseFeatures):
            return model.replace(features=_sparse_features(document, model, file.features))
        return model.replace(features=file.features)


def _start(document: Document, model: MDP) -> Any:
    start = document.file.start
    if isinstance(start, list):
        return [_probability(document, each, "start", n) for n, each in enumerate(start)]
    states = _Labels(document, "state", model.state_names or model.n_states, ())
    chances = start if isinstance(start, dict) else {start: 1.0}
    vector = np.zeros(model.n_states)
    for state, chance in chances.items():
        keys = ("start", str(state))
        vector[states.index(state, *keys)] += _probability(document, chance, *keys)
    return vector


def _seen(document: Document, model: MDP) -> dict[str, Any]:
    file = document.file
    given = range(model.n_states) if file.observation is None else file.observation
    seen = _Labels(document, "observation", file.observations, given)
    indices = list(given)
    if file.observation is not None:
        indices = [seen.index(each, "observation", n) for n, each in enumerate(given)]
    return {"observation": indices, "observation_names": seen.names}


def _sparse_features(document: Document, model: MDP, table: SparseFeatures) -> sp.csr_array:
    _check_count(table.count, "features")
    sizes = (model.n_observations, model.n_actions, table.count)
    for n, entry in enumerate(table.entries):
        if not all(0 <= index < size for index, size in zip(entry, sizes, strict=False)):
            raise document.error(
                ("features", "entries", n),
                f"{list(entry)} must be [observation, action, feature, value], with indices "
                f"below {sizes[0]}, {sizes[1]} and {sizes[2]}.",
            )
    rows = np.array([seen * model.n_actions + action for seen, action, *_ in table.entries], int)
    columns = np.array([entry[2] for entry in table.entries], int)
    values = [entry[3] for entry in table.entries]
    return sp.csr_array((values, (rows, columns)), (sizes[0] * sizes[1], table.count), float)


def _with_signals(document: Document, model: MDP, rows: list[Signal]) -> MDP:
    file = document.file
    for key in ("observation", "features"):
        if getattr(file, key) is not None:
            raise document.error((key,), f"{key} has no meaning beside signals. Remove one.")
    states = _Labels(document, "state", model.state_names or model.n_states, ())
    actions = _Labels(document, "action", model.action_names or model.n_actions, ())
    seen = _Labels(document, "observation", file.observations, (row.observation for row in rows))
    cells: list[tuple[int, int, float]] = []
    written: dict[tuple[int, int], Keys] = {}
    for n, row in enumerate(rows):
        keys = ("signals", n)
        observation = seen.index(row.observation, *keys)
        chance = _probability(document, row.probability, *keys)
        for action in actions.matching(row.action, *keys):
            for state in states.matching(row.next_state, *keys):
                cells.append((action * model.n_states + state, observation, chance))
                written.setdefault((action, state), keys)
        if len(cells) > MAX_TOML_COUNT // 10:
            raise document.error(keys, "signals has over a million entries. Use tabpg.pomdp.")
    with document.at("signals"):
        if not cells:
            raise ModelError("signals is empty. Give some, or remove it.")
        _check_count(seen.count, "observations")
        pairs, observations, chances = zip(*cells, strict=True)
        shape = (model.n_actions * model.n_states, seen.count)
        return pomdp(
            model,
            sp.csr_array((chances, (pairs, observations)), shape),
            observation_names=seen.names,
            place=lambda action, state: document.place(*written.get((action, state), ["signals"])),
        )


def _probability(document: Document, value: float | str, *keys: str | int) -> float:
    if not isinstance(value, str):
        return value
    ratio = re.fullmatch(r" *(\d+\.?\d*) *(?:/ *(\d+\.?\d*) *)?", value)
    if not ratio or not float(ratio[2] or 1):
        raise document.error(keys, f'{value!r} is no probability. Write 0.25 or "1/4".')
    return float(ratio[1]) / float(ratio[2] or 1)


def _check_count(count: int, what: str) -> None:
    if count < 1:
        raise ModelError(f"the model has {count} {what}. Give at least one.")
    if count > MAX_TOML_COUNT:
        raise TooLargeError(
            f"{count:,} {what} exceed the limit of {MAX_TOML_COUNT:,} for TOML. Use .npz."
        )


def _linear_quadratic(document: Document, name: str) -> Any:
    from tabpg.models.lq import LQ

    file = document.file
    with document.at("lq"):
        model = LQ(**asdict(file.lq), name=name)
    for key in ("gamma", "horizon"):
        if getattr(file, key) not in (UNSET, None):
            with document.at(key):
                model = model.replace(**{key: getattr(file, key)})
    return model
