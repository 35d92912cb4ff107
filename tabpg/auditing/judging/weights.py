"""Judging each step's weight before any parameter has moved, when it is the advantage."""

from dataclasses import replace

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.fitting import (
    Measured,
    Signal,
    match_formula,
    measure,
    measure_quickly,
    signals,
)
from tabpg.auditing.judging.regression import explain_by_lag, fit_weights
from tabpg.auditing.judging.scoring import ScoredRows
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.auditing.recording import Family
from tabpg.auditing.report import Report, Unseen
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import Blocks, figure
from tabpg.checks.formulas.rollout import ratio_or_zero, total

_FEWEST_STEPS, _FEWEST_ENDS = 60, 2
_ADVICE = {
    "misaligned-advantages": "Rewards or advantages belong to other steps: see that each reward is "
    "stored with its action, that returns are accumulated in reverse order and then put back, and "
    "that they are flattened and shuffled as the observations are.",
    "depends-on-other-episode": "Compute each environment's and each episode's returns apart.",
}


def fresh_signals(
    evidence: Evidence, rows: ScoredRows, steps: JudgedSteps, report: Report
) -> list[Signal]:
    rows = rows[evidence.is_fresh(rows)]
    weights = rows.weight
    if report.faults and (abs(rows.own_ratio - 1) > 1e-3).any():  # That is among the faults.
        kept = rows.live | (abs(rows.own_ratio - 1) < 1e-3)
        rows, weights = rows[kept], ratio_or_zero(weights, rows.own_ratio)[kept]
    if len(weights):
        found = signals(steps, rows.observation, weights, rows.backward, rows.update)
        r = found[0].rollout
        # A program may leave a kind of end out of its loss, but it must have met that kind.
        known = steps.rollout.mask if r.mask.mean() > 0.7 else r.mask
        ends = (known & r.terminated).sum()
        if "step-after-end" not in report.faults:
            ends = min(ends, (known & r.cut).sum())
        if r.mask.sum() >= _FEWEST_STEPS and ends >= _FEWEST_ENDS:
            return found
    raise Unseen(
        f"{len(weights)} steps were scored by the parameters that took them, which did not show "
        "how it treats every kind of episode end. Let it train for at least 1,000 steps."
    )


def judge_fading(signal: Signal, steps: JudgedSteps, report: Report) -> bool:
    """Whether the weights die away over the run, which no schedule does so soon."""
    mask = signal.rollout.mask & (signal.numbers != 0)
    if mask.sum() < _FEWEST_STEPS:
        return False
    sizes = abs(signal.numbers[mask])[np.argsort(steps.time[mask])]
    early, middle, late = (np.median(part) for part in np.array_split(sizes, 3))
    if not late < middle / 4 < early / 16:
        return False
    report.fault(
        "wrong-scale",
        f"The weights fade as the run goes on, from about {figure(early)} to {figure(late)} in "
        f"{len(sizes):,} steps. If they carry γᵗ, start t afresh with each episode.",
    )
    return True


def read_weights(
    evidence: Evidence, rows: ScoredRows, steps: JudgedSteps, given: list[Signal]
) -> Measured | None:
    """The formula that the weights follow, if they follow one."""
    signal = given[0]
    if signal.is_affine_in(0 * signal.numbers):
        return match_formula(signal) if signal.has_single_episodes else None
    if signal.is_affine_in(signal.rollout.values):
        raise Unseen(
            "Its weights are the critic's outputs alone, as with a critic of actions, Q(s, a). "
            "The audit knows advantages that are made from rewards and V(s)."
        )
    if measured := measure(given, steps):
        return measured
    if evidence.family == Family.CATEGORICAL:
        chances = np.exp(_log_probabilities(evidence, rows, steps))
        if measured := measure_quickly(
            replace(given[0], numbers=given[0].numbers / chances), steps
        ):
            text = "Each step's weight is its advantage times the probability π of its action."
            finding = Finding("probability-for-log-probability", text)
            return replace(measured, findings=(*measured.findings, finding))
    return None


def _log_probabilities(evidence: Evidence, rows: ScoredRows, steps: JudgedSteps) -> Floats:
    rows, logs = rows[evidence.is_fresh(rows)], np.zeros(len(steps.t))
    first, places = steps.first_of(rows.observation)
    logs[places] = evidence.log_density(rows.parameters, rows.actions).sum(axis=1)[first]
    return logs


def in_own_words(finding: Finding) -> Finding:
    """The checks speak of rows of an array, which here are rollouts, and call the reward r."""
    text = finding.text.replace("its row", "its rollout").replace("each row", "each rollout")
    if finding.name == "wrong-coefficient":
        text = text.replace(" of r,", " of its own reward r,")
    return replace(finding, text=text)


def judge_weights(evidence: Evidence, rows: ScoredRows, measured: Measured, report: Report) -> None:
    signal, r = measured.signal, measured.signal.rollout
    for finding in measured.findings:
        if finding.name == "divided-by-episode-length" and signal.has_single_episodes:
            report.practice("token-mean", "The loss is a mean over one episode's steps.")
        elif finding.name != "whitened-advantages":
            report.findings.append(in_own_words(finding))
    # Whitening takes in any reset steps too, so look at whole passes.
    passes = np.isin(evidence.scored.backward, rows.backward[evidence.is_fresh(rows)])
    scope = _whitening(evidence.scored[passes])
    report.found |= {"gamma": round(measured.gamma, 5) + 0.0, "lam": round(measured.lam, 5) + 0.0}
    report.found["whitening"] = scope
    is_own = measured.reading.form.whole or "normalised-within-episode" in report.faults
    if (scope != "none" or measured.standardised) and not is_own:
        what = "Returns" if measured.standardised else "Advantages"
        report.practice("whitened-advantages", f"{what} are whitened over a batch.")
    if measured.fading != 1 and abs(measured.fading - measured.gamma) > 1e-3:
        report.fault(
            "wrong-coefficient",
            f"The weight at step t of an episode has the factor {figure(measured.fading)}ᵗ, and "
            f"should have γᵗ or none. Its discount γ is {figure(measured.gamma)}.",
        )
    if measured.rescaled:
        report.notes.append(
            "It scales or shifts the rewards itself, or its critic's output, which is taken as "
            "intended. Coefficients are in the units of the critic's last layer."
        )
    elif scope == "none" and measured.subtracts_values and not measured.standardised:
        _judge_offset(measured, report)
    if not measured.reading.form.bootstraps and not measured.faults:
        report.notes.append(
            "It does not bootstrap at a time limit, so it optimises the return up to that limit."
        )
    left_out = r.terminated & ~r.mask & (total(r.episode, ~r.mask) == 1)
    if left_out.sum() > 0.8 * r.terminated.sum() > 5:
        text = "The step that terminates an episode never enters the loss, and should."
        report.fault("last-action-not-scored", text)
    kinds = {"a time limit": r.cut, "a step with both end flags": r.terminated & r.truncated}
    if r.edge.any():
        kinds["a termination on a rollout's last step"] = r.terminated & r.last
        kinds["a time limit on a rollout's last step"] = r.cut & r.last
    met = signal.numbers != 0 if measured.faults else r.mask  # A fault's steps may be masked.
    report.not_exercised += [kind for kind, where in kinds.items() if not (where & met).any()]


def _judge_offset(measured: Measured, report: Report) -> None:
    slopes, intercepts = measured.signal.against(measured.raw)
    offsets = ratio_or_zero(intercepts, slopes)[measured.signal.rollout.mask]
    low, offset, high = np.quantile(offsets, [0.1, 0.5, 0.9])
    if 2e-4 < abs(offset) < 0.5 and high - low < 0.02 * abs(offset):
        report.fault(
            "entropy-of-taken-action",
            f"Every advantage is shifted by {figure(offset)}, as by an entropy bonus of −log π at "
            "the action taken. That term's expected gradient is 0.",
        )


def _whitening(rows: ScoredRows) -> str:
    """The batches over which the weights sum to 0."""
    weights = rows.weight * total(rows.passes, np.ones(len(rows.passes)))

    def are_centred(ids: Integers) -> Flags:
        return abs(np.bincount(ids, weights)) < 1e-4 * np.bincount(ids, abs(weights))

    if are_centred(rows.passes).mean() > 0.5:
        steps = len(set(rows.observation[rows.rollout == rows.rollout[0]]))
        return "minibatch" if (rows.passes == 0).sum() < steps else "rollout"
    return "rollout" if are_centred(rows.rollout - rows.rollout[0])[0] else "none"


def loss_units(measured: Measured, is_whitened: bool) -> Floats | None:
    """At each step, the weight that an advantage of 1 gets. None if the loss is a mean, so 1/N."""
    signal, r = measured.signal, measured.signal.rollout
    if measured.standardised:
        return None
    sizes = abs(signal.against(measured.raw)[0])
    if is_whitened:
        sizes = np.sqrt(Blocks(r.batch).slopes(signal.numbers**2, r.mask.astype(float)))
    slack = 0.2 if is_whitened else 1e-3
    unit, over_batch = (np.median(each[r.mask]) for each in (sizes, sizes * signal.counts))
    if abs(over_batch - 1) < slack <= abs(unit - 1):
        return None
    if not is_whitened:  # The whole loss may be scaled anew for each update, as by a GradScaler.
        return np.where(r.mask & (sizes > 0), sizes, unit)
    if abs(unit - 1) < slack:
        return np.ones(len(sizes))
    # Over k accumulated minibatches it is 1/k, which whitening by the sample deviation blurs.
    blur = over_batch * np.rint(1 / over_batch)
    return np.full(len(sizes), unit / blur if abs(blur - 1) < 0.07 else unit)


def explain_weights(
    evidence: Evidence,
    rows: ScoredRows,
    steps: JudgedSteps,
    signal: Signal,
    has_sound_critic: bool,
    report: Report,
) -> None:
    """The weights fit no formula. That is a fault only where nothing unseen could excuse it."""
    r = signal.rollout
    numbers, logs = signal.numbers[r.mask], _log_probabilities(evidence, rows, steps)
    if r.has_batches and not signal.has_single_episodes and signal.is_affine_in(0 * logs):
        text = "Every step of a batch gets the same weight, the mean advantage."
        report.fault("outer-product-broadcast", text)
        return
    spans_one = ((rows.low < 1) & (rows.high > 1)).any()
    if (numbers == 0).mean() > 0.2 and np.isfinite(rows.own_ratio).any() and not spans_one:
        side = "> 0" if numbers.max() <= 0 else "< 0" if numbers.min() >= 0 else "of either sign"
        report.fault(
            "wrong-clip-range",
            f"At ratio 1, {(numbers == 0).mean():.0%} of the weights are 0, those with A {side}. "
            "They should be A: the clip's range must have 1 inside it.",
        )
        return
    mirror = np.arange(len(r.t)) + r.lengths.astype(int) - 1 - 2 * r.t
    mirrored = replace(r, mask=r.mask[mirror], batch=r.batch[mirror])
    backwards = fit_weights(mirrored, signal.numbers[mirror], steps.t, direct=r.values[mirror])
    if backwards.misfit < 1e-3:
        text = "Each episode's returns are in reverse order, so its first step gets the last one's."
        report.fault("misaligned-advantages", f"{text} Reverse the list after filling it.")
        return
    name, text = explain_by_lag(r, signal.numbers, steps)
    plain = fit_weights(r, signal.numbers, steps.t).misfit
    # Rewards may be shaped by the observation, or have log π in them.
    shaping = np.column_stack([steps.features, abs(steps.features), steps.features**2, logs])
    shaped = fit_weights(r, signal.numbers, steps.t, traced=shaping, direct=logs).misfit
    is_hidden = steps.other_critics or "loss has another layer" in evidence.recording.signs
    with_entropy = fit_weights(r, signal.numbers, steps.t, direct=np.exp(logs) * (1 + logs)).misfit
    if with_entropy < min(0.5 * shaped, 0.1 * plain):
        text = "The loss has the entropy term −π log π of the action taken alone."
        report.fault("entropy-of-taken-action", text)
    elif name and shaped > 0.7 * plain and not is_hidden:
        report.fault(name, f"{text} {_ADVICE.get(name, '')}".rstrip())
    elif has_sound_critic and shaped > 0.7 * plain and not is_hidden:
        report.fault(
            "not-linear",
            "The critic's targets are returns of these rewards, but the policy's weights are no "
            f"advantage: the nearest formula misses by {plain:.0%}, as when advantages are "
            f"clipped or rectified. {text}",
        )
    else:
        report.doubts.append(
            f"Its weights follow no known formula: the nearest misses by {plain:.1%}. "
            f"{text} If its own code shapes or normalises rewards or values, or its baseline is "
            "no nn.Linear with one output, switch that off or move it into a wrapper."
        )
