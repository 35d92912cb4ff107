"""Measuring the entropy bonus, and whatever else the loss does to the policy."""

import numpy as np
from scipy.special import digamma, polygamma

from tabpg.arrays import Floats, Integers
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.scoring import ScoredRows
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.auditing.recording import Family
from tabpg.auditing.report import Report
from tabpg.checks.diagnosis.numbers import Blocks, agree, figure
from tabpg.checks.formulas import heads as formulas
from tabpg.checks.formulas.rollout import ratio_or_zero, total

_NEGLIGIBLE = 1e-5
_OTHER_TERM = (
    "If that is meant as the entropy, look at its formula. Switch any other term of the policy's "
    "loss off to have the rest judged."
)


def judge_entropy(
    evidence: Evidence, steps: JudgedSteps, step_units: Floats | None, fading: float, report: Report
) -> None:
    """The coefficient is relative to the weight of an advantage of 1, as `loss_units` gives it.

    If the weights carry `fading`ᵗ, the bonus may too.
    """
    rows = evidence.scored[np.isfinite(evidence.scored.weight)]
    if "raw outputs in loss" in evidence.recording.signs:
        report.doubts.append(
            "Its loss takes the policy's outputs from a forward pass that makes no distribution of "
            "them. Take any entropy bonus from the pass that gives log π."
        )
        return
    counted = rows.has_gradient
    if step_units is None:
        units = ratio_or_zero(counted, total(rows.passes, counted))
    else:
        units = counted * _by_update(rows, steps, step_units)
    t = steps.t[steps.place[rows.observation]]
    readings = [
        _read_bonus(evidence, rows, units * decay**t) for decay in dict.fromkeys([1, fading])
    ]
    reading = min(readings, key=lambda each: len(each.doubts))
    report.findings += reading.findings
    report.doubts += reading.doubts
    report.not_exercised += reading.not_exercised
    report.found |= reading.found


def _read_bonus(evidence: Evidence, rows: ScoredRows, units: Floats) -> Report:
    report, live, bonuses = Report(), rows.live, rows.bonus.mean(axis=1)
    coefficient = float(np.median(bonuses[live] / units[live]))
    is_whole = live & np.isfinite(rows.whole).all(axis=(1, 2))
    # An estimate of the entropy from a draw has a gradient of its own at every parameter.
    is_sampled = "reparameterised" in evidence.recording.signs
    is_plain = is_whole & evidence.is_fresh(rows) & (not is_sampled)
    if evidence.family == Family.NORMAL and is_plain.any():
        _judge_means(rows[is_plain], report)
    if evidence.family == Family.BETA and is_plain.any():
        coefficient = _from_concentrations(rows[is_plain], units[is_plain], report)
    elif evidence.family == Family.CATEGORICAL and (rows.slopes.any() or is_whole.any()):
        seen = live if rows.slopes.any() else is_whole
        from_logits = _from_logits(evidence, rows[seen], units[seen], report)
        coefficient = coefficient or from_logits
    elif evidence.family == Family.NORMAL and not coefficient:
        coefficient = _from_deviations(evidence, rows, units, report)
    elif not _is_even(bonuses[live], units[live], rows.passes[live]):
        report.doubts.append(f"Its entropy bonus differs from step to step. {_OTHER_TERM}")
    if report.doubts:
        return report
    coefficient *= abs(coefficient) > _NEGLIGIBLE
    report.found["entropy"] = float(f"{coefficient:.4g}") + 0.0
    if coefficient < 0:
        text = f"The entropy's coefficient is {figure(coefficient)}, so the loss drives it down."
        report.fault("flipped-entropy-sign", text)
    return report


def _is_even(bonuses: Floats, units: Floats, passes: Integers) -> bool:
    """Whether each backward pass has one coefficient for all its rows."""
    return agree(bonuses, Blocks(passes).slopes(bonuses, units) * units, 0.01)


def _by_update(rows: ScoredRows, steps: JudgedSteps, step_units: Floats) -> Floats:
    """Each row's unit: that of the last update, up to its own, to score a new step."""
    first, places = steps.first_of(rows.observation)
    updates, chosen = np.unique(rows.update[first], return_index=True)
    latest = np.maximum(np.searchsorted(updates, rows.update, side="right") - 1, 0)
    return step_units[places[chosen]][latest]


def _from_logits(evidence: Evidence, rows: ScoredRows, units: Floats, report: Report) -> float:
    """What is left of the gradient at the logits, after the score's part, is the regularisers'."""
    shape = -1, evidence.width
    logs, slopes = rows.parameters.reshape(shape), rows.slopes.reshape(shape)
    slopes = slopes - np.exp(logs) * slopes.sum(axis=1, keepdims=True)
    whole = rows.whole.reshape(shape)
    slopes = np.where(np.isnan(whole), slopes, whole)
    head = formulas.categorical(logs, rows.actions.astype(int).ravel())
    left = (slopes - rows.weights.reshape(-1, 1) * head.score).ravel()
    towards_old = np.nan_to_num(np.exp(evidence.acted[rows.observation]) - np.exp(rows.parameters))
    terms = np.array([head.entropy.ravel(), towards_old.ravel()])
    return _split(rows, left, terms, units, np.linalg.norm(slopes), report)


def _from_concentrations(rows: ScoredRows, units: Floats, report: Report) -> float:
    both, sums = rows.parameters, rows.parameters.sum(axis=2, keepdims=True)
    logs = np.stack([np.log(rows.actions), np.log1p(-rows.actions)], axis=2)
    left = rows.whole - rows.weights[..., None] * (logs - digamma(both) + digamma(sums))
    entropy = (sums - 2) * polygamma(1, sums) - (both - 1) * polygamma(1, both)
    terms = np.array([entropy.ravel(), np.zeros(entropy.size)])
    return _split(rows, left.ravel(), terms, units, np.linalg.norm(rows.whole), report)


def _judge_means(rows: ScoredRows, report: Report) -> None:
    """Neither a Gaussian's entropy nor, at a ratio of 1, a KL penalty moves its mean."""
    (mean, std), whole = np.moveaxis(rows.parameters, 2, 0), rows.whole[..., 0]
    left = whole - rows.weights * (rows.actions - mean) / std**2
    if (share := np.linalg.norm(left) / np.linalg.norm(whole)) > 1e-3:
        report.doubts.append(
            f"Its loss has a term in the Gaussian's mean beside log π, which makes "
            f"{share * 100:.2g}% of the gradient there. Switch it off to have the rest judged."
        )


def _split(
    rows: ScoredRows, left: Floats, terms: Floats, units: Floats, size: np.floating, report: Report
) -> float:
    """The coefficient of the first of `terms`, the gradients of the entropy and a KL penalty."""
    cells = rows.parameters[0].size
    terms = terms * np.repeat(units, cells)
    entropy, kl = np.linalg.lstsq(terms.T, left, rcond=1e-4)[0]
    # Either coefficient may be on a schedule.
    blocks = Blocks(np.repeat(rows.passes, cells))
    rest = blocks.without(blocks.without(left, terms[0]), blocks.without(terms[1], terms[0]))
    # A bonus is a small part of the gradient, so an error in it is judged beside the bonus.
    share, of_bonus = np.linalg.norm(rest) / size, np.linalg.norm(rest) / np.linalg.norm(left)
    if share > 1e-3 or (share > _NEGLIGIBLE and of_bonus > 0.01):
        report.doubts.append(
            "Its loss has a term in the policy that is no entropy bonus at every step and no "
            f"KL(π_old ‖ π), and makes {share * 100:.2g}% of the gradient. {_OTHER_TERM}"
        )
    elif abs(kl) > 1e-3 and np.linalg.norm(kl * terms[1]) > 1e-3 * size:
        report.found["kl"] = float(f"{kl:.4g}")
        if kl < 0:
            report.fault("flipped-kl-sign", f"The KL penalty's coefficient is {figure(kl)}.")
    return float(entropy)


def _from_deviations(evidence: Evidence, rows: ScoredRows, units: Floats, report: Report) -> float:
    """The gradient at log σ is the weight times its score, plus a constant for the entropy."""
    mean, std = rows.parameters[..., 0], rows.parameters[..., 1]
    score = formulas.normal(mean, np.log(std), rows.actions).score[:, evidence.dimensions :]
    bonus = np.broadcast_to(units[:, None], score.shape)
    columns = np.stack([rows.weights * score, rows.weights, bonus, bonus * np.log(std)], axis=-1)
    fresh = evidence.is_fresh(rows)
    if np.ptp(std[fresh & (rows.version == rows.version[0])], axis=0).max(initial=0) > 1e-5:
        if not rows.slopes.any() and "deviation has gradient" in evidence.recording.signs:
            report.not_exercised.append("the gradient for the standard deviation")
            return 0.0
        kept = fresh[:, None] & np.isfinite(rows.slopes[..., 0])
        whole, table = rows.slopes[..., 0][kept], columns[kept]
    else:
        sums = [
            (-gradient.sum(), columns[rows.update == update].sum(axis=(0, 1)))
            for update in np.setdiff1d(
                rows.update,
                rows.update[~fresh & rows.live & (evidence.step[rows.observation] >= 0)],
            )[:100]
            for value, gradient in evidence.recording.free.get(update, [])
            if np.allclose(np.exp(value), std[rows.update == update], rtol=1e-4)
        ]
        if not sums:
            return 0.0
        whole, table = map(np.array, zip(*sums, strict=True))
    explained, weights, constant, by_log_std = table.T
    coefficient = float(np.median(ratio_or_zero(whole - explained, constant)))

    def is_constant(left: Floats) -> bool:
        left = left - constant * np.median(ratio_or_zero(left, constant))
        return bool(np.linalg.norm(left) <= 5e-3 * np.linalg.norm(explained))

    if not whole.any():
        text = "The standard deviation gets no gradient from log π, so σ is never learned."
        report.fault("wrong-score", f"{text} Is log_std detached?")
    elif _varies_with(whole - explained, constant, by_log_std, np.linalg.norm(explained)):
        text = "Its bonus for log σ changes with σ, and a Gaussian's entropy's does not."
        report.doubts.append(f"{text} {_OTHER_TERM}")
    elif is_constant(whole - explained):
        return coefficient
    elif is_constant(whole - explained - weights):
        text = "The gradient for the standard deviation lacks the −log σ of the Gaussian's density."
        report.fault("wrong-score", text)
    else:
        text = "The gradient for its standard deviation is not the Gaussian's score plus an entropy"
        report.doubts.append(f"{text} bonus. {_OTHER_TERM}")
    return 0.0


def _varies_with(left: Floats, constant: Floats, column: Floats, size: np.floating) -> bool:
    """Whether `left` is far nearer to a line in a column than to a constant, and a steep one."""
    if len(left) < 4:
        return False
    flat = np.linalg.norm(left - constant * ratio_or_zero(left @ constant, constant @ constant))
    design = np.column_stack([constant, column])
    fitted = np.linalg.lstsq(design, left)[0]
    is_steep = abs(fitted[1]) > 0.3 * abs(left.sum() / constant.sum())
    is_nearer = np.linalg.norm(left - design @ fitted) < 0.2 * flat
    return bool(flat > _NEGLIGIBLE * size and is_nearer and is_steep)
