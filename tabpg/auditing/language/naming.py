"""The published algorithm that a fitted formula is, and how it departs from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tabpg.auditing.language import tree
from tabpg.auditing.language.advantages import Still
from tabpg.auditing.language.weighting import Weighting, count_within
from tabpg.checks.diagnosis.findings import FLIPPED_SIGN, Finding
from tabpg.checks.diagnosis.normalising import MAX_EPSILON, judge_normalisation
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.formulas.algorithms import ALGORITHMS, Algorithm
from tabpg.checks.formulas.normalisation import Divisor, Normalisation, Scope
from tabpg.checks.formulas.objectives import Surrogate
from tabpg.checks.formulas.rollout import total
from tabpg.estimators.base import Estimator
from tabpg.estimators.groups import GRPO, RLOO, DrGRPO
from tabpg.estimators.likelihood_ratio import TotalReturn

_ANY_RATIO = tuple(each for each in Surrogate if each != Surrogate.ON_POLICY)
_CLIPS = tuple(each for each in _ANY_RATIO if each != Surrogate.UNCLIPPED)
EXPECTED = {
    "reinforce": replace(ALGORITHMS["unbiased"], name="reinforce", title="REINFORCE"),
    **{
        n: ALGORITHMS[n]
        for n in ("reinforce++", "rloo", "dr-grpo", "grpo", "dapo", "gspo", "cispo")
    },
}


@dataclass(frozen=True, eq=False)
class Scaled:
    """A weighting's scale is `unit` × `gain`. The gain is n/(n − 1) for a leave-one-out baseline.

    The unit is `factor` times that of a mean, which is 1 unless the gradient is scaled.
    """

    fit: Weighting
    normalisation: Normalisation
    unit: float
    gain: float
    factor: float
    fault: Finding | None = None


def scaled(still: Still) -> Scaled:
    """Among the formulas that fit alike, the one whose scale a faithful loss would have."""
    options = [(rank, each) for fit in still.fits for rank, each in _scales(still, fit)]
    return min(options, key=lambda option: option[0])[1]


def _scales(still: Still, fit: Weighting) -> Iterator[tuple[int, Scaled]]:
    trained, whole = still.evidence.trained, still.evidence.sampled.rollout
    steps, mean, n = trained.rollout, fit.aggregation, fit.advantage.group_size
    how = replace(
        fit.advantage.normalisation,
        dropped=still.dropped,
        divisor=mean.divisor,
        counts_dropped=mean.counts_dropped and mean.divisor != Divisor.LENGTH,
    )
    scale = float(fit.scales[fit.used].mean())
    if still.varies:  # No one scale says anything of it.
        yield 6 - how.ddof, Scaled(fit, how, scale, gain=1.0, factor=1.0)
        return
    parts = int(np.median(count_within(steps.batch, trained.backward)))
    rows = float(np.median(total(steps.batch, steps.starts)))
    share = rows / float(np.median(total(whole.batch, whole.starts)))
    splits = {1 / parts: f"1 over its {parts} micro-batches"}
    if share < 1 or parts > 1:
        splits[share] = splits[1 / share] = "the ratio of a step's answers to those sampled at once"
    if parts < rows or how.divisor != Divisor.NONE:  # Otherwise it may be a plain sum.
        splits[parts] = f"the number of its micro-batches, {parts}"
    gains = [1.0]
    if how.baseline == Scope.GROUP:
        gains.append(n / max(n - 1, 1))
    lengths = (
        [1, tree.MAX_LENGTH, still.evidence.seen.limit] if how.divisor == Divisor.NONE else [1]
    )
    for gain, length in product(gains, lengths):
        found = Scaled(fit, how, scale / gain, gain, 1.0)
        factor = abs(found.unit) * length
        if abs(factor - 1) < 0.002 + still.tolerance / 2:
            yield 2 * (gain > 1 and how.standardises), found
        # It may sum its answers or its groups, or divide by a round length.
        for rank, usual in ((3, rows), (3, rows / n), (4, 2 ** np.log2(factor).round())):
            if abs(factor / usual - 1) < 0.002:
                yield rank, replace(found, factor=float(usual / length))
        for split, name in splits.items():
            if split != 1 and abs(factor / split - 1) < 0.002 + still.tolerance / 2:
                text = (
                    f"The gradient is {figure(split)} times that of the mean over its batch, which "
                    f"is {name}. So its scale depends on how the batch is split for accumulation. "
                    "Divide by the count of all that one step accumulates."
                )
                yield 1, replace(found, factor=split, fault=Finding("accumulation-scale", text))
    yield 6 - how.ddof, Scaled(fit, how, scale, gain=1.0, factor=float(f"{abs(scale):.4g}"))


def recognised(found: Scaled, surrogate: Surrogate | None = None) -> Algorithm:
    how = found.normalisation
    if Scope.GROUP not in (how.baseline, how.deviation):
        return EXPECTED["reinforce++" if how.standardises else "reinforce"]
    if surrogate in (Surrogate.GSPO, Surrogate.CISPO):
        return EXPECTED[surrogate.name.lower()]
    if how.deviation != Scope.GROUP:
        return EXPECTED["rloo" if found.gain > 1 else "dr-grpo"]
    return EXPECTED["grpo" if how.divisor in (Divisor.NONE, Divisor.LENGTH) else "dapo"]


def accepted_ratios(found: Scaled, expect: Algorithm | None) -> tuple[Surrogate, ...]:
    """Answers that are used again need a ratio, and GRPO's family clips it."""
    if expect and expect.is_loss:
        return expect.surrogates
    is_clipped = (expect or recognised(found)).standardised or expect is EXPECTED["dr-grpo"]
    clips = (Surrogate.PPO, Surrogate.DUAL_CLIP) if expect else _CLIPS
    return clips if is_clipped else (*clips, Surrogate.UNCLIPPED)


def departures(still: Still, found: Scaled, expect: Algorithm | None) -> Iterator[Finding]:
    how, advantage = found.normalisation, found.fit.advantage
    algorithm = expect or recognised(found)
    if not expect and not algorithm.grouped:
        algorithm = replace(algorithm, whitened=False)
    if not expect and how.baseline == Scope.GROUP and found.gain == 1:
        # Trainers offer the deviation and the mean over tokens as independent options.
        algorithm = replace(
            algorithm, divisors=(*algorithm.divisors, Divisor.LENGTH, Divisor.GROUP)
        )
    for finding in judge_normalisation(advantage.rollout, how, algorithm):
        text = finding.text.replace("each step that terminates an episode", "the end token")
        yield replace(finding, text=text.replace("step", "token").replace("episode", "answer"))
    if advantage.mixed:
        text = (
            f"Advantages are taken within groups of {advantage.group_size} that mix answers to "
            "different prompts. Group the rewards in the order in which the prompts were repeated, "
            "and before any shuffle."
        )
        yield Finding("groups-mix-prompts", text)
    if how.epsilon > MAX_EPSILON:
        text = (
            f"It adds {figure(how.epsilon)} to the group's standard deviation, which is no small ε."
        )
        yield Finding("close-rewards-distorted", text)
    if found.unit < 0:
        yield FLIPPED_SIGN
    if uneven := found.fit.aggregation.uneven:
        text = f"{uneven}, so the gradient depends on how the batch is split for accumulation."
        yield Finding("micro-batch-weights", f"{text} Divide by a count of the whole batch.")
    if still.varies:
        text = "Each update has a scale or a baseline of its own, which all its prompts share."
        yield Finding("whitened-advantages", text, practice=True)
    yield from filter(None, [found.fault])
    yield from _left_out(still, found.fit)


def _left_out(still: Still, fit: Weighting) -> Iterator[Finding]:
    """Answers that were sampled and are in no loss, in the eras that a later one followed."""
    evidence, values = still.evidence, fit.advantage.values()
    sampled, whole = evidence.sampled, evidence.sampled.rollout
    is_over = np.isin(sampled.era, evidence.seen.finished_eras())
    is_out = ~np.isin(sampled.twins, sampled.twins[evidence.trained.index])
    is_out &= is_over & whole.ends & (abs(values) > 1e-3)
    if is_out.sum() < 6 or fit.advantage.greedy is not None:
        return
    count = f"{is_out.sum()} of {(is_over & whole.ends).sum()} answers"
    if whole.cut[is_out].all():
        yield Finding("cut-answers-dropped", "Answers that are cut are left out.", practice=True)
    elif abs(np.sign(values[is_out]).mean()) == 1 and is_out.sum() > 15:
        text = f"{count} are never trained on, and their advantages all have one sign."
        yield Finding("answers-left-out", f"{text} That biases the gradient.")
    else:
        yield Finding("answers-left-out", f"{count} are never trained on.", practice=True)


def estimator(found: Scaled, groups: int) -> Estimator:
    """The nearest of tabpg's own. A statistic or a count of a large batch is a constant."""
    how, n = found.normalisation, found.fit.advantage.group_size
    if how.baseline != Scope.GROUP:
        return TotalReturn()
    length = {Divisor.NONE: None, Divisor.LENGTH: "own", Divisor.GROUP: "group"}.get(
        how.divisor, "group" if groups == 1 else None
    )
    if how.deviation != Scope.GROUP:
        return (RLOO if found.gain > 1 else DrGRPO)(n, length=length)
    epsilon = float(f"{how.epsilon:.2g}") if how.epsilon_power == 1 else 0.0
    return GRPO(n, deviation=("population", "sample")[how.ddof], epsilon=epsilon, length=length)
