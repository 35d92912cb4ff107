"""Measuring a function's coefficients by raising one input at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import agree, figure, listed, written
from tabpg.checks.experiments.weights import leave_one_out_factor, predicted
from tabpg.checks.failing_episode import SideBySide, failing_episodes
from tabpg.checks.formulas.normalisation import Scope
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

# The weights of a trial's one call, or of all.
Weigher = Callable[[Trial, int | None], Floats]
_OF_VALUES = {"values", "next_values", "last_values", "bootstrapped_rewards"}
# The fields of a batch through which each of a trial's arrays can reach the function.
_FIELDS = {
    "rewards": {"rewards", "bootstrapped_rewards"},
    "values": _OF_VALUES,
    "next_values": _OF_VALUES,
    "given": {"advantages"},
}
_FOREIGN = "depends-on-other-episode"
_SIZES = (4.0, -3.0)
_MAX_EPISODES, _MAX_STEPS, _MAX_CLAUSES = 14, 8, 4


class Variable(NamedTuple):
    """The entries `steps` of one of a trial's arrays. `cause` is what a wrong share of it is."""

    label: str
    array: str
    steps: Flags
    cause: str = "wrong-coefficient"

    def raised(self, trial: Trial, size: float) -> Trial:
        rollout, changes = trial.rollout, {}
        if trial.calls.options.level == "loss":
            changes["given"] = trial.advantages
        if self.array == "junk":
            return replace(trial, junk=trial.junk + size, given=changes.get("given", trial.given))
        changes[self.array] = (
            changes.get(self.array, getattr(trial, self.array)) + size * self.steps
        )
        if self.array == "values":  # It is the previous step's next value too.
            changes["next_values"] = trial.next_values + size * (
                np.roll(self.steps, -1) & ~rollout.ends
            )
        return replace(trial, **changes)  # type: ignore[arg-type]


def explain(
    survey: Survey,
    expected: Weigher,
    scale: float,
    symbol: str = "A",
    actual: Weigher | None = None,
    trials: list[Trial] | None = None,
) -> Finding | None:
    """The shortest episode on which a coefficient is off, and by how much.

    Coefficients are given as multiples of `scale`. Under whitening, `expected` must not whiten.
    """
    actual = actual or survey.weights
    whitens = _whitens(survey, actual)
    unread = {array for array, fields in _FIELDS.items() if not survey.user.read & fields}
    if "advantages" in survey.user.read and survey.options.level != "loss":
        unread = set()  # The batch's advantages then follow its rewards and values.
    candidates: dict[tuple[int, str, bool], tuple[SideBySide, int]] = {}
    for trial in trials or survey.trials:
        comparison = SideBySide(trial, expected(trial, None), actual(trial, None))
        for episode in failing_episodes(trial.rollout, *comparison[1:3], survey.tolerance):
            last = trial.calls.episodes.offsets[episode + 1] - 1
            kind = trial.calls.lengths[episode], _ending(trial, last), trial.rollout.last[last]
            candidates.setdefault(kind, (comparison, int(episode)))
    ordered = [candidates[kind] for kind in sorted(candidates, key=lambda kind: kind[0])]
    for comparison, episode in ordered[:_MAX_EPISODES]:
        measure = _Episode(comparison.trial, episode, survey.tolerance, symbol)
        if finding := measure.differences(actual, expected, scale, whitens, unread):
            return finding
    if not ordered:
        return None
    (trial, wanted, got, _), episode = ordered[0]
    repadded = replace(trial, junk=trial.junk + _SIZES[0], given=trial.advantages)
    if survey.options.level == "loss" and not agree(actual(repadded, None), got, survey.tolerance):
        text = "Its weights change with the numbers in the padding. Take means over the mask alone."
        return Finding("depends-on-padding", text)
    step = int((abs(wanted - got) * (trial.calls.episode == episode)).argmax())
    text = (
        f"{_Episode(trial, episode, 0, symbol).title}: {symbol}{trial.calls.t[step]} is "
        f"{got[step]:.7g}, and should be {wanted[step]:.7g}, though no single reward or "
        "value has a wrong share in it."
    )
    return Finding("wrong-scale", text)


def explain_against(survey: Survey, sound: Reading, actual: Weigher) -> Finding | None:
    none = Scope.NONE
    unwhitened = replace(sound.normalisation, whitened_mean=none, whitened_deviation=none)
    bare, unit = replace(sound, normalisation=unwhitened), leave_one_out_factor(survey.options)
    return explain(survey, lambda t, _: predicted(bare, t), sound.scale / unit, actual=actual)


def hidden_faults(survey: Survey) -> Iterator[Finding]:
    """Faults that cost nothing under an exact critic: a sum that is no mixture of n-step returns,
    and one that runs on into the next episode."""
    trial, tolerance = survey.trials[0], 20 * survey.tolerance
    calls, rollout, base = trial.calls, trial.rollout, survey.weights(survey.trials[0])

    def response(step: int) -> Floats:
        variable = Variable("", "rewards", np.arange(len(base)) == step)
        call = int(calls.call[step])
        return (survey.weights(variable.raised(trial, 1), call) - base) * (calls.call == call)

    episode = int(calls.lengths.argmax())
    steps = np.flatnonzero(calls.episode == episode)[:_MAX_STEPS]
    if not survey.options.on_prompts and trial.gamma > 0:
        shares = np.array([response(step)[steps[0]] for step in steps])
        mixture = shares / trial.gamma ** np.arange(len(steps)) / (shares[0] or 1)
        rises = np.diff(mixture, prepend=1) > tolerance / trial.gamma ** np.arange(len(steps))
        if shares[0] and (off := rises | (mixture < -tolerance)).any():
            k = int(off.argmax())
            share = written(shares[k] / shares[0], trial.gamma, trial.lam)
            most = written(max(trial.gamma * shares[k - 1] / shares[0], 0), trial.gamma, trial.lam)
            yield Finding(
                "wrong-coefficient",
                f"{_Episode(trial, episode, 0, 'A').title}: A0 takes {share} of r{k}, and a "
                f"mixture of n-step returns takes from 0 to {most}. An exact critic hides that.",
            )
    if _carries_across_rows(survey):
        yield Finding(
            _FOREIGN,
            "A takes a share of other rows' rewards unless its own step ends the episode, and "
            "should take 0 or the same either way. Does its sum run along the wrong axis?",
        )
        return
    for ends in (rollout.terminated, rollout.cut):
        for step in np.flatnonzero(ends & ~rollout.last & ~rollout.starts)[:1]:
            shares = response(step + 1)
            # A baseline from other episodes reaches further, and doesn't fade along this one.
            elsewhere = (rollout.row != rollout.row[step]) | (
                calls.episode > calls.episode[step] + 1
            )
            fades = abs(shares[step]) > abs(shares[step - 1]) + tolerance
            if fades and (abs(shares[elsewhere]) <= tolerance).all():
                share = written(shares[step] / (shares[step + 1] or 1), trial.gamma, trial.lam)
                yield Finding(
                    "depends-on-other-episode",
                    f"At a step that is {_ending(trial, step)}, A takes {share} of the next "
                    "episode's first reward, and should take 0.",
                )
                return


def _carries_across_rows(survey: Survey) -> bool:
    """A baseline from other rows is sound, but not if the step's own end flag switches it off."""
    trial = survey.trials[0]
    calls, done = trial.calls, trial.rollout.done
    if survey.options.layout != "packed" or calls.rows_per_call < 3:
        return False
    own = calls.row == 1
    raised = Variable("", "rewards", ~own & calls.mask).raised(trial, 1)
    moves = abs(survey.weights(raised, 0) - survey.weights(trial)) > 20 * survey.tolerance
    return bool(done[own].any() and moves[own].any() and (moves == ~done)[own].all())


def _whitens(survey: Survey, actual: Weigher) -> bool:
    trial = survey.trials[0]
    if survey.options.on_prompts or not trial.rollout.has_batches:
        return False
    weights = actual(trial, None)[trial.calls.call == 0]
    doubled = actual(trial.times(2), 0)[trial.calls.call == 0]
    centred = abs(weights.sum()) <= 1e-3 * abs(weights).sum()
    return bool(weights.any()) and (centred or agree(weights, doubled, 1e-3))


def _ending(trial: Trial, last: int) -> str:
    flags = {
        "terminated": trial.rollout.terminated[last],
        "truncated": trial.rollout.truncated[last],
    }
    return " and ".join(name for name, held in flags.items() if held) or "cut by the end of its row"


class _Episode:
    """One episode of a trial, and the inputs that its weights might take a share of."""

    def __init__(self, trial: Trial, episode: int, tolerance: float, symbol: str) -> None:
        self.trial, self.tolerance, self.symbol = trial, tolerance, symbol
        self.steps = np.flatnonzero(trial.calls.episode == episode)
        self.call, count = int(trial.calls.call[self.steps[0]]), len(self.steps)
        plural = "s" if count > 1 else ""
        self.title = f"{count} step{plural}, {_ending(trial, self.steps[-1])}"
        if trial.rollout.last[self.steps[-1]] and trial.rollout.done[self.steps[-1]]:
            full = trial.calls.width and not trial.rollout.padding[self.steps[-1]]
            if full:
                self.title += " in its row's last column"
        if trial.log_ratios.any():
            ratios = [figure(ratio) for ratio in np.exp(trial.log_ratios[self.steps])]
            self.title += f", at the ratio{plural} {listed(ratios)}"

    def differences(
        self, actual: Weigher, expected: Weigher, scale: float, whitens: bool, unread: set[str]
    ) -> Finding | None:
        variables = list(self._variables())
        wanted = self._coefficients(expected, variables, False) / scale
        got, read = 0 * wanted, np.array([each.array not in unread for each in variables])
        got[read] = self._coefficients(actual, list(compress(variables, read)), whitens)
        common = (abs(got[:, 0]) > 1e-3) & (abs(wanted[:, 0]) > 1e-3)
        # Whitening leaves the unit open, so the last step's own reward, if it has a share, sets it.
        units = abs(got[:, 0] / np.where(common, wanted[:, 0], 1)).T[::-1][common.T[::-1]]
        got = got / (units[0] if whitens and len(units) else scale)
        slack = 30 * self.tolerance * (1 + abs(wanted).max())
        off = (abs(got - wanted) > slack).any(axis=1)
        if not off.any():
            return None
        bent = off & ((np.ptp(got, axis=1) > slack) | (np.ptp(wanted, axis=1) > slack))
        if bent.any() and not (off & ~bent).any():
            which, step = np.argwhere(bent)[0]
            bends = np.ptp(got[which], axis=0)[step] > slack
            return self._curve(variables[which], int(step), actual, expected, bends)
        entries = sorted(np.argwhere(off & ~bent).tolist(), key=lambda entry: -entry[1])
        write = partial(written, gamma=self.trial.gamma, lam=self.trial.lam)
        clauses = [
            f"{self.symbol}{step} takes {write(got[which, 0, step], tolerance=slack / 3)} of "
            f"{variables[which].label}, and should take {write(wanted[which, 0, step])}"
            for which, step in entries[:_MAX_CLAUSES]
        ]
        causes = [variables[which].cause for which, _ in entries]
        single = [v.array == "given" and v.steps.sum() == 1 for v in variables]
        shares = got[single, 0, 0]
        if len(shares) > 1 and abs(shares[0]) > 1e-6 and np.ptp(shares) <= 1e-3 * abs(shares[0]):
            causes = ["outer-product-broadcast"]
        unit = "" if whitens or scale == 1 else f", apart from a constant factor of {figure(scale)}"
        return Finding(min(causes), f"{self.title}{unit}: {'; '.join(clauses)}.")

    def _coefficients(self, weigh: Weigher, variables: list[Variable], whitens: bool) -> Floats:
        """(variables, sizes, steps), without the shift and scale that whitening adds to each."""
        trial, base = self.trial, weigh(self.trial, self.call)
        rollout, inside = trial.rollout, (trial.calls.call == self.call) & trial.calls.mask
        anchors = inside & (rollout.row != rollout.row[self.steps[0]])
        if not anchors.any():
            anchors = inside & (rollout.episode > rollout.episode[self.steps[0]] + 2)
        design = np.column_stack([base, np.ones(len(base))])[anchors]
        table = np.zeros((len(variables), len(_SIZES), len(self.steps)))
        for (i, variable), (j, size) in product(enumerate(variables), enumerate(_SIZES)):
            if whitens and (variable.steps & anchors).any():
                continue
            raised = weigh(variable.raised(trial, size), self.call)
            if whitens and len(design) > 2:
                stretch, shift = np.linalg.lstsq(design, raised[anchors], rcond=None)[0]
                raised = (raised - shift) / (stretch or 1)
            table[i, j] = (raised - base)[self.steps] / size
        return table * trial.calls.mask[self.steps]

    def _curve(
        self, variable: Variable, step: int, actual: Weigher, expected: Weigher, bends: bool
    ) -> Finding:
        sizes, at = sorted((0.0, *_SIZES)), self.steps[step]
        trials = [variable.raised(self.trial, size) for size in sizes]
        got, wanted = (
            listed([figure(weigh(trial, self.call)[at]) for trial in trials])
            for weigh in (actual, expected)
        )
        now = getattr(self.trial, "advantages" if variable.array == "given" else variable.array)
        points = f"moved by {listed([figure(size) for size in sizes])}"
        if variable.steps.sum() == 1 and variable.array != "junk":
            points = f"at {listed([figure(now[variable.steps][0] + size) for size in sizes])}"
        name, text = f"{self.symbol}{step}", f"With {variable.label} {points}"
        text = f"{text}, {name} is {got}, and should be {wanted}."
        if bends and not self.trial.calls.options.algorithm.standardised:
            return Finding(
                "not-linear", f"{self.title}: {name} is not linear in {variable.label}. {text}"
            )
        return Finding(variable.cause, f"{self.title}: {text[0].lower()}{text[1:]}")

    def _variables(self) -> Iterator[Variable]:
        calls, r = self.trial.calls, self.trial.rollout
        index, last = np.arange(len(r.rewards)), self.steps[-1]
        paid = r.ends if calls.options.on_prompts else r.mask
        arrays = {"rewards": ("r{}", "reward", paid), "values": ("V(s{})", "value", index >= 0)}
        if calls.options.level == "loss":
            arrays["given"] = ("the advantage given at step {}", "given advantage", index >= 0)
        left = (calls.call == self.call) & (calls.episode != calls.episode[last])
        neighbours = {
            "the next episode's first": last + 1,
            "the previous episode's last": self.steps[0] - 1,
        }
        if calls.options.on_prompts:
            mates = np.flatnonzero(
                left & r.ends & (calls.episode // calls.size == calls.episode[last] // calls.size)
            )
            neighbours = {"another answer's": mates[0]} if len(mates) else {}
        for array, (label, noun, allowed) in arrays.items():
            for t, step in list(enumerate(self.steps))[-_MAX_STEPS:]:
                if allowed[step]:
                    yield Variable(label.format(t), array, index == step)
            rest = left & allowed
            for whose, step in neighbours.items():
                if 0 <= step < len(index) and rest[step]:
                    rest = rest & (index != step)
                    cause = "wrong-coefficient" if calls.options.on_prompts else _FOREIGN
                    where = " in its group" if calls.options.on_prompts else ""
                    yield Variable(f"{whose} {noun}{where}", array, index == step, cause)
            if calls.options.on_prompts:
                rest &= calls.episode // calls.size != calls.episode[last] // calls.size
            if rest.any():
                others = "groups" if calls.options.on_prompts else "episodes"
                yield Variable(f"a rise in all the other {others}' {noun}s", array, rest, _FOREIGN)
        if not calls.at_horizon[last]:
            yield Variable(f"V(s{len(self.steps)})", "next_values", index == last)
        if r.padding[calls.call == self.call].any():
            yield Variable(
                "a rise in the padding's values", "junk", index < 0, "depends-on-padding"
            )
