"""The shortest episode on which a function's numbers are not the expected ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabpg.arrays import Floats, Integers, frozen
from tabpg.checks.matching import band
from tabpg.checks.trials import Trial
from tabpg.display import SHOWN_ROWS, Printable, Summary, rounded

_QUANTITIES = {
    "advantages": "weight",
    "targets": "value target",
    "loss": "worst entry of −∂loss/∂logits",
    "gradient": "gradient",
}


@dataclass(frozen=True, eq=False, repr=False)
class FailingEpisode(Printable):
    """`expected` and `actual` have a number per step, or theta's shape for a gradient.

    `ends` names each step's flags. A gradient that needs several episodes to fail lists them all.
    `group_returns` has the return of each episode in its group, with its own first.
    """

    model: str
    quantity: str
    t: Integers
    states: tuple[str, ...]
    actions: tuple[str, ...]
    rewards: Floats
    values: Floats
    next_values: Floats
    ends: tuple[str, ...]
    expected: Floats
    actual: Floats
    parameters: tuple[str, ...] = ()
    group_returns: tuple[float, ...] = ()

    json_keys = (
        *("model", "quantity", "t", "states", "actions", "rewards", "values", "next_values"),
        *("ends", "expected", "actual", "group_returns"),
    )

    def __len__(self) -> int:
        return len(self.t)

    def summary(self) -> Summary:
        names = ["t", "state", "action", "reward", "V(s)", "V(s′)", "end"]
        columns: list[Any] = [self.t, self.states, self.actions, self.rewards]
        columns += [self.values, self.next_values, self.ends]
        gaps, notes, last = abs(self.expected - self.actual).ravel(), [], len(self)
        if self.quantity == "gradient":
            for name, index in zip(self.parameters, np.argsort(-gaps, kind="stable"), strict=False):
                expected, actual = self.expected.flat[index], self.actual.flat[index]
                notes.append(f"gradient[{name}]: expected {expected:.6g}, actual {actual:.6g}")
        else:
            names += ["expected", "actual"]
            columns += [self.expected, self.actual]
            last = max(int(gaps.argmax()) + 2, SHOWN_ROWS)
        if self.group_returns:
            own, *others = (f"{total:.6g}" for total in self.group_returns)
            notes.append(f"Its return is {own}. The rest of its group have {', '.join(others)}.")
        rows = [
            [rounded(cell, 5) if isinstance(cell, float) else cell for cell in row]
            for row in zip(*columns, strict=True)
        ]
        title = (
            f"Smallest failing episode, on the model {self.model}. Compared: the {self.quantity}."
        )
        return Summary(title, names, rows[max(last - SHOWN_ROWS, 0) : last], notes)


def smallest_failure(
    level: str, comparisons: Iterable[tuple[Trial, Floats, Floats]], tolerance: float
) -> FailingEpisode | None:
    """From trials, each with its expected and actual output. `level` may also be "targets"."""
    failures = []
    for trial, expected, actual in comparisons:
        off = abs(expected - actual) > band(abs(actual) + abs(expected), 2 * tolerance)
        owner = trial.call if level == "gradient" else trial.episode
        if level == "gradient":
            failing = np.flatnonzero(off.reshape(trial.calls, -1).any(axis=1))
        else:
            failing = np.unique(owner[off.reshape(len(owner), -1).any(axis=1)])
        if len(failing):
            lengths = np.bincount(owner, trial.real)[failing]
            failures.append(
                (lengths.min(), trial, failing[lengths.argmin()], expected, actual, off)
            )
    return _episode(level, *min(failures, key=lambda entry: entry[0])[1:]) if failures else None


def _episode(
    level: str, trial: Trial, index: int, expected: Floats, actual: Floats, off: Any
) -> FailingEpisode:
    mdp, policy = trial.probe.mdp, trial.probe.policy
    parameters: tuple[str, ...] = ()
    if level == "gradient":
        cells = np.flatnonzero((trial.call == index) & trial.real)
        outcomes = trial.cells(trial.steps.outcomes)[cells]
        length = int(trial.steps.lengths[trial.episode[cells[0]]])
        if np.array_equal(outcomes, np.resize(outcomes[:length], len(cells))):
            cells = cells[:length]
        expected, actual = (part.reshape(-1, *policy.shape)[index] for part in (expected, actual))
        worst = np.argsort(-abs(expected - actual).ravel(), kind="stable")[:3]
        parameters = tuple(policy.parameter_name(int(entry)) for entry in worst)
    else:
        expected, actual, off = (p.reshape(len(trial.call), -1) for p in (expected, actual, off))
        cells = np.flatnonzero((trial.episode == index) & (trial.real | off.any(axis=1)))
        gaps = abs(expected - actual)[cells]
        entries = gaps.argmax(axis=1)
        if level == "loss":
            entries = np.where(off[cells].any(axis=1), entries, trial["actions"][cells])
        expected, actual = expected[cells, entries], actual[cells, entries]
    flags = {
        "terminated": trial["terminated"],
        "truncated": trial["truncated"],
        "row ends": trial.cut_rows,
        "masked": trial.real & ~trial["mask"],
        "padding": ~trial.real,
    }
    return FailingEpisode(
        f"{mdp.name or 'the model'} with gamma = {mdp.gamma:g} and lam = {trial.steps.lam:g}",
        _QUANTITIES[level],
        frozen(trial["t"][cells], int),
        tuple(map(mdp.state_name, trial["states"][cells])),
        tuple(map(mdp.action_name, trial["actions"][cells])),
        frozen(trial["rewards"][cells]),
        frozen(trial["values"][cells]),
        frozen(trial["next_values"][cells]),
        tuple(", ".join(name for name, held in flags.items() if held[cell]) for cell in cells),
        frozen(expected),
        frozen(actual),
        parameters,
        _group_returns(trial, trial.episode[cells]),
    )


def _group_returns(trial: Trial, shown: Integers) -> tuple[float, ...]:
    """Empty unless the cells `shown` are of one episode, and that is in a group."""
    own = shown[0]
    if not trial.steps.group or (shown != own).any():
        return ()
    members = np.flatnonzero(trial.episode_group == trial.episode_group[own])
    return tuple(trial.returns[[own, *members[members != own]]].tolist())
