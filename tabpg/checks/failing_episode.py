"""The shortest episode on which a function's numbers are not the expected ones."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tabpg.arrays import Floats, Integers, frozen
from tabpg.checks.diagnosis.numbers import differs
from tabpg.checks.formulas.advantages import episode_returns
from tabpg.checks.formulas.rollout import Rollout
from tabpg.display import SHOWN_ROWS, Printable, Summary, rounded

if TYPE_CHECKING:
    from tabpg.checks.probes.trial import Trial


@dataclass(frozen=True, eq=False, repr=False)
class FailingEpisode(Printable):
    """`expected` and `actual` have a number per step, and `ends` names each step's flags.

    `group_returns` has the return of each episode in its group, with its own first. `ratios` is
    empty unless the fault shows only away from a ratio of 1.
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
    ratios: tuple[float, ...] = ()
    group_returns: tuple[float, ...] = ()

    json_keys = (
        "model",
        "quantity",
        "t",
        "states",
        "actions",
        "rewards",
        "values",
        "next_values",
        "ends",
        "expected",
        "actual",
        "ratios",
        "group_returns",
    )

    def __len__(self) -> int:
        return len(self.t)

    def summary(self) -> Summary:
        names = ["t", "state", "action", "reward", "V(s)", "V(s′)", "end"]
        columns: list[Any] = [self.t, self.states, self.actions, self.rewards]
        columns += [self.values, self.next_values, self.ends]
        if self.ratios:
            names.append("ratio")
            columns.append(self.ratios)
        names += ["expected", "actual"]
        columns += [self.expected, self.actual]
        notes, last = [], max(int(abs(self.expected - self.actual).argmax()) + 2, SHOWN_ROWS)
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


class SideBySide(NamedTuple):
    """The expected and the actual `quantity` at each step of a trial."""

    trial: "Trial"
    expected: Floats
    actual: Floats
    quantity: str = "weight"


def failing_episodes(
    rollout: Rollout, expected: Floats, actual: Floats, tolerance: float
) -> Integers:
    """The shortest first."""
    off = differs(actual * rollout.mask, expected * rollout.mask, 2 * tolerance)
    episodes = np.unique(rollout.episode[off])
    return episodes[np.argsort(np.bincount(rollout.episode)[episodes], kind="stable")]


def smallest_failure(comparisons: list[SideBySide], tolerance: float) -> FailingEpisode | None:
    firsts = []
    for each in comparisons:
        episodes = failing_episodes(each.trial.rollout, each.expected, each.actual, tolerance)
        if len(episodes):
            firsts.append((each, np.flatnonzero(each.trial.calls.episode == episodes[0])))
    if not firsts:
        return None
    (trial, expected, actual, quantity), steps = min(firsts, key=lambda pair: len(pair[1]))
    mdp, ratios = trial.calls.probe.mdp, np.exp(trial.log_ratios[steps])
    return replace(
        episode_of(trial.rollout, steps, expected, actual, mdp.name or "the model"),
        quantity=quantity,
        states=tuple(map(mdp.state_name, trial.calls.states[steps])),
        actions=tuple(map(mdp.action_name, trial.calls.actions[steps])),
        ratios=tuple(ratios.tolist()) if (ratios != 1).any() else (),
    )


def episode_of(
    rollout: Rollout, steps: Integers, expected: Floats, actual: Floats, model: str
) -> FailingEpisode:
    """These steps' weights, without their states and actions."""
    flags = {
        "terminated": rollout.terminated,
        "truncated": rollout.truncated,
        "row ends": rollout.edge,
        "masked": rollout.holes,
    }
    first, returns = steps[0], []
    if rollout.group is not None:
        others = rollout.starts & (rollout.group == rollout.group[first])
        others[first] = False
        returns = episode_returns(rollout)[[first, *np.flatnonzero(others)]].tolist()
    return FailingEpisode(
        model=f"{model} with gamma = {rollout.gamma[first]:g} and lam = {rollout.lam[first]:g}",
        quantity="weight",
        t=frozen(rollout.t[steps], int),
        states=(),
        actions=(),
        rewards=frozen(rollout.rewards[steps]),
        values=frozen(rollout.values[steps]),
        next_values=frozen(rollout.next_values[steps]),
        ends=tuple(", ".join(name for name, held in flags.items() if held[i]) for i in steps),
        expected=frozen(expected[steps]),
        actual=frozen(actual[steps]),
        group_returns=tuple(returns),
    )
