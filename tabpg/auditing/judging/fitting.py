"""Finding the formula that a number for each step follows, with the checks' diagnosis.

The diagnosis fits a recursion to the rewards and values that it is given. A whole program may also
reshape its rewards, keep a running baseline, or whiten returns before it subtracts V, so those are
tried here, where a quick regression shows that they are worth the time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar

from tabpg.arrays import Floats, Integers
from tabpg.auditing.judging.regression import WeightFit, fit_weights, rewards_by_rollout
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.auditing.recording import TIME_LIMIT
from tabpg.checks.diagnosis.advantages import Reading, judged, measure_recursion, recognise
from tabpg.checks.diagnosis.findings import FLIPPED_SIGN, GENERAL, Finding
from tabpg.checks.diagnosis.numbers import Blocks
from tabpg.checks.diagnosis.sums import accepted_forms
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.algorithms import ALGORITHMS, Sum
from tabpg.checks.formulas.rollout import Rollout, mean_within, ratio_or_zero, total

TOLERANCE = 5e-5
_NEAR = 10 * TOLERANCE
_ANY = ALGORITHMS["unbiased"]
# Code that cuts its rollouts in mid-episode and has a critic must bootstrap wherever it cuts.
_BOOTSTRAPPED = replace(_ANY, sums=(Sum.GAE, Sum.LAMBDA_RETURN))
_WITHOUT_BASELINE = ("the discounted return", "the episode's return", "the λ-return")


@dataclass(frozen=True, eq=False)
class Signal:
    """A number for each step in `rollout.mask`, and the count of rows that it was averaged with."""

    rollout: Rollout
    numbers: Floats
    counts: Floats

    def against(self, column: Floats, blocks: Integers | None = None) -> tuple[Floats, Floats]:
        """The slope and the intercept of the numbers on a column, in each step's batch."""
        ones = self.rollout.mask.astype(float)
        batches = Blocks(self.rollout.batch if blocks is None else blocks)
        slopes = batches.slopes(self.numbers, batches.without(column * ones, ones))
        return slopes, batches.slopes(self.numbers - slopes * column, ones)

    def is_affine_in(self, column: Floats) -> bool:
        slopes, intercepts = self.against(column)
        left = (self.numbers - slopes * column - intercepts)[self.rollout.mask]
        return bool(np.linalg.norm(left) < _NEAR * np.linalg.norm(self.numbers[self.rollout.mask]))

    @property
    def has_single_episodes(self) -> bool:
        r = self.rollout
        pairs = set(zip(r.batch[r.mask], r.episode[r.mask], strict=True))
        return len(pairs) == len(set(r.batch[r.mask]))


@dataclass(frozen=True, eq=False)
class Measured:
    """`raw` are the advantages at every step, before any whitening.

    `fading` is γ if each weight has γᵗ, and otherwise 1. If `standardised`, V is subtracted only
    after the returns are whitened. If `rescaled`, the program changes the rewards itself.
    """

    signal: Signal
    reading: Reading
    raw: Floats
    gamma: float
    lam: float
    findings: tuple[Finding, ...]
    fading: float = 1.0
    standardised: bool = False
    rescaled: bool = False

    @property
    def faults(self) -> list[str]:
        return [finding.name for finding in self.findings if not finding.practice]

    @property
    def subtracts_values(self) -> bool:
        return self.standardised or self.reading.form.title not in _WITHOUT_BASELINE

    @property
    def bootstraps(self) -> bool:
        """Whether the critic stands in for rewards, and is more than a baseline."""
        r = self.signal.rollout
        looks_ahead = self.lam < 0.9999 or r.edge.any() or "step" in self.reading.form.title
        return bool(r.values.any() and looks_ahead)


def signals(
    steps: JudgedSteps,
    observations: Integers,
    numbers: Floats,
    backward: Integers,
    update: Integers,
) -> list[Signal]:
    """The first number of each step, in the batches that it may have been normalised in."""
    rows, places = steps.first_of(observations)
    backward, update = (np.unique(ids, return_inverse=True)[1] for ids in (backward, update))
    pairs = np.unique(backward * len(steps.place) + observations, return_inverse=True)[1]
    size = len(steps.t)
    spread, counts, mask = np.zeros(size), np.ones(size), np.zeros(size, bool)
    # A step may be in one pass twice, as V(s) and as V(s′) are, or by being drawn twice.
    spread[places] = mean_within(pairs, numbers, numbers != 0)[rows]
    counts[places], mask[places] = total(backward, numbers != 0)[rows], True
    found = []
    for ids in [update, backward] if backward.max() > update.max() else [update]:
        batch = np.zeros(len(steps.t), int)
        if np.median(np.bincount(ids)) >= 4:
            batch[places] = ids[rows]
        rollout = replace(steps.rollout, mask=mask & steps.rollout.mask, batch=batch)
        found.append(Signal(rollout, spread, counts))
    return found


def measure(given: list[Signal], steps: JudgedSteps, symbol: str = "A") -> Measured | None:
    """The recursion or the other formula that one of the signals follows, if any does."""
    first, fitted = given[0], None
    by_episode = replace(first, rollout=replace(first.rollout, batch=first.rollout.episode))
    if not by_episode.is_affine_in(0 * first.numbers):  # An episode's steps differ in weight.
        fitted = next(filter(None, _attempts(given, steps, symbol)), None)
    if fitted and set(fitted.faults).isdisjoint(GENERAL):
        return fitted
    # A recursion that looks one step further, and has no trace, also fits a 2-step return.
    return min(filter(None, [fitted, match_formula(first)]), key=_oddness, default=None)


def _attempts(given: list[Signal], steps: JudgedSteps, symbol: str) -> Iterator[Measured | None]:
    first, r = given[0], given[0].rollout
    yield from (measure_quickly(signal, steps, symbol) for signal in given)
    if r.values.any():
        bare = replace(r, values=0 * r.values, next_values=0 * r.values)
        for signal in _with_values_added(first):
            if measured := measure_quickly(replace(signal, rollout=bare), steps, symbol):
                yield replace(measured, standardised=True)
        rewards = rewards_by_rollout(r, first.numbers, steps, _NEAR)
        if rewards is not None:
            measured = _diagnose(replace(first, rollout=replace(r, rewards=rewards)), symbol)
            yield measured and replace(measured, rescaled=True)
    yield from (_diagnose_on_own_scale(signal, symbol) for signal in given)
    for name, kind, ends in (
        ("stale-last-value", "reach the end of a rollout", r.last),
        ("wrong-bootstrap", "meet a time limit", r.cut),
        ("wrong-bootstrap", "terminate", r.terminated),
    ):
        rest = replace(r, mask=r.mask & (total(r.episode, ends) == 0))
        is_enough = steps.are_certain and rest.mask.sum() > 100
        if is_enough and (measured := measure_quickly(replace(first, rollout=rest), steps, symbol)):
            slopes, intercepts = measured.signal.against(measured.raw)
            left = abs(first.numbers - slopes * measured.raw - intercepts) * (slopes != 0) * r.mask
            if len(set(r.episode[left > 0.01 * first.numbers[r.mask].std()])) < 3:
                continue  # An odd step or two says nothing of their kind.
            text = f"{symbol} is {measured.reading.form.title}, except in episodes that {kind}. "
            finding = Finding(name, text + "Look at the bootstrap and the mask at their last step.")
            yield replace(measured, findings=(*measured.findings, finding))


def _diagnose_on_own_scale(signal: Signal, symbol: str) -> Measured | None:
    """Beside a fault that the quick regression cannot follow, the rewards may still be scaled."""
    r, measured = signal.rollout, _diagnose(signal, symbol)
    if measured and "wrong-coefficient" in measured.faults:
        inputs = np.column_stack([r.rewards, r.values, r.next_values, np.roll(measured.raw, -1)])
        plain = ~r.ends & ~r.starts & ~np.roll(r.ends, -1)  # The fault may lie beside an end.
        reward, value, *_ = np.linalg.lstsq(inputs[plain], measured.raw[plain])[0]
        if (scale := ratio_or_zero(reward, -value)) > 1e-5 and not 0.8 < scale < 1.25:
            scaled = _diagnose(
                replace(signal, rollout=replace(r, rewards=scale * r.rewards)), symbol
            )
            if scaled and _oddness(scaled) < _oddness(measured):
                return replace(scaled, rescaled=True)
    return measured


def _with_values_added(signal: Signal) -> Iterator[Signal]:
    """What the numbers were before V was subtracted, under each usual reduction of a loss."""
    for factor in (signal.counts, 1, signal.counts / 2, 0.5):
        yield replace(signal, numbers=signal.numbers * factor + signal.rollout.values)


def measure_quickly(signal: Signal, steps: JudgedSteps, symbol: str = "A") -> Measured | None:
    """As `measure`, for sums that stay within their episodes."""
    r = signal.rollout
    if not signal.numbers[r.mask].any():
        return None
    quick = fit_weights(r, signal.numbers, steps.t)
    if quick.misfit > _NEAR:
        quick = fit_weights(replace(r, batch=r.episode), signal.numbers, steps.t)
    if quick.misfit > _NEAR:
        return None
    fading = quick.fading if abs(quick.fading - 1) > 2e-4 else 1.0
    signal = replace(signal, numbers=signal.numbers / fading**steps.t)
    choices = [signal]
    if (rewards := quick.rewards()) is not None:
        choices.append(replace(signal, rollout=replace(r, rewards=rewards)))
        # A few time limits cannot tell a bonus there from the bootstrap, so try without one.
        without_bonus = quick.rewards(ends=("terminated",))
        if without_bonus is not None and not np.array_equal(without_bonus, rewards):
            choices.append(replace(signal, rollout=replace(r, rewards=without_bonus)))
    results = []
    for choice in choices:
        if measured := _diagnose(choice, symbol, quick) or _less_baseline(choice, symbol):
            results.append(replace(measured, fading=fading, rescaled=choice is not signal))
    return min(results, key=_oddness, default=None)


def _oddness(measured: Measured) -> tuple[int, int]:
    return sum(name in GENERAL for name in measured.faults), len(measured.faults)


def _diagnose(signal: Signal, symbol: str, quick: WeightFit | None = None) -> Measured | None:
    r, gamma = signal.rollout, quick and quick.gamma_on_own_value()
    algorithm = _BOOTSTRAPPED if r.values.any() and (r.edge & r.mask).any() else _ANY
    if quick and gamma:  # The diagnosis would look for γ on V(s′).
        r = r.at(gamma, quick.carry / gamma)
    weights = ratio_or_zero(signal.numbers, signal.numbers[r.mask].std())  # The fit starts near 1.
    reading = measure_recursion(r, weights, algorithm, TOLERANCE, not gamma, symbol)
    if reading is None or reading.raw is None:
        return None
    # A shift or a scale that is no statistic of these rows, such as a running one, does no harm.
    findings = [finding for finding in reading.findings if finding.name != "wrong-scale"]
    if np.median(signal.against(reading.raw)[0][r.mask]) < 0 < reading.scale:
        findings.append(FLIPPED_SIGN)
    gamma, lam = (gamma, r.lam[0]) if gamma else (reading.gamma or 0, reading.lam or 0)
    if all(each.practice for each in findings):
        findings = _unconfirmed(r.at(gamma, lam), reading, reading.raw, symbol) or findings
    return Measured(signal, reading, reading.raw, gamma, float(lam), tuple(findings))


def _unconfirmed(r: Rollout, reading: Reading, raw: Floats, symbol: str) -> list[Finding]:
    """A rare kind of step may have too few examples for its coefficients, but not for its sums."""
    forms = [reading.form, *(form for form in accepted_forms(_ANY, r) if form.findings)]
    sums = (form.compute(r) for form in forms)
    offs = ((abs(each - raw) > 0.003 * raw.std()) & r.mask & (raw != 0) for each in sums)
    if not (off := min(offs, key=np.sum)).any():
        return []
    text = f"{symbol} differs from {reading.form.title} in {len(set(r.episode[off]))} episodes"
    if (total(r.episode, r.last) > 0)[off].all():
        text += ", all at the end of a rollout, so the bootstrap after its last step is wrong."
        return [Finding("stale-last-value", text)]
    if (total(r.episode, r.cut) > 0)[off].all():
        text += ", all of which meet a time limit. Look at the bootstrap at their last step."
        return [Finding("wrong-bootstrap", text)]
    return [Finding("wrong-coefficient", f"{text}, too few to say why.")]


def _less_baseline(signal: Signal, symbol: str) -> Measured | None:
    """Take out a baseline that is constant within each episode, such as a running mean."""
    r, episodes = signal.rollout, Blocks(signal.rollout.episode)
    ones = r.mask.astype(float)
    centred = replace(signal, numbers=episodes.without(signal.numbers * ones, ones))
    if not (measured := _diagnose(centred, symbol)):
        return None
    findings = [each for each in measured.findings if each.name != "normalised-within-episode"]
    slopes, intercepts = signal.against(measured.raw, r.episode)
    firsts = r.starts & r.mask & (slopes != 0)
    own = episodes.slopes(measured.raw, ones)[firsts]
    share = np.polyfit(own, -ratio_or_zero(intercepts, slopes)[firsts], 1)[0]
    if measured.reading.normalisation.standardises:
        text = "Each weight is divided by the standard deviation over its own episode."
        findings.append(Finding("normalised-within-episode", text))
    elif share > 0.6:
        text = f"Each weight subtracts {share:.2g} of the mean over its own episode."
        findings.append(Finding("normalised-within-episode", text))
    return replace(measured, signal=signal, findings=tuple(findings))


def match_formula(signal: Signal) -> Measured | None:
    """Formulas that are no recursion: whole episodes' returns, n-step returns, group baselines."""
    r, ones = signal.rollout, signal.rollout.mask.astype(float)
    forms: list[Callable[[Rollout], Floats]] = [formulas.episode_returns, formulas.returns]
    forms += [partial(formulas.n_step, n=n) for n in range(2, TIME_LIMIT) if r.values.any()]
    if signal.has_single_episodes:
        signal = replace(signal, rollout=(r := replace(r, batch=0 * r.batch)))

    def misfit(gamma: float, form: Callable[[Rollout], Floats], scaled: Signal) -> float:
        raw = form(r.at(gamma))
        slopes, intercepts = scaled.against(raw)
        return float(
            ones @ (scaled.numbers - slopes * raw - intercepts) ** 2 / (ones @ scaled.numbers**2)
        )

    by_length = replace(signal, numbers=signal.numbers * r.lengths)
    tried = [(form, signal) for form in forms] + [(forms[0], by_length)]
    form, scaled = min(tried, key=lambda pair: misfit(0.98, *pair))
    best = minimize_scalar(misfit, bounds=(0, 1.001), args=(form, scaled), options={"xatol": 1e-7})
    for gamma in dict.fromkeys([round(best.x, 4), round(best.x, 2)]):
        rollout = replace(r.at(gamma), group=r.batch) if form is forms[0] else r.at(gamma)
        raw, readings = form(rollout), []
        for weights in (signal.numbers, signal.numbers * signal.counts):
            readings.append(recognise(rollout, weights, _ANY, TOLERANCE))
        if scaled is signal and signal.is_affine_in(raw):  # Its baseline may be a running one.
            readings.append(recognise(rollout, raw * np.median(signal.against(raw)[0]), _ANY))
        if reading := next(filter(None, readings), None):
            names = ["unbiased", "dr-grpo", "grpo"] if reading.form.whole else ["unbiased"]
            choices = [judged(rollout, reading, ALGORITHMS[name]) for name in names]
            reading = min(choices, key=lambda each: sum(not f.practice for f in each.findings))
            raw, signal = reading.form.compute(rollout), replace(signal, rollout=rollout)
            return Measured(signal, reading, raw, gamma, 1.0, reading.findings)
    return None
