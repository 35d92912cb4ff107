"""Judging the importance ratio and its clip, on the rows scored after the policy has moved."""

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.fitting import Measured
from tabpg.auditing.judging.policy import MISMATCHES, SAME
from tabpg.auditing.judging.scoring import ScoredRows
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.auditing.report import Report
from tabpg.checks.diagnosis.numbers import Blocks, figure
from tabpg.checks.diagnosis.ratios import RatioTable
from tabpg.checks.formulas.objectives import RatioRule, Surrogate
from tabpg.checks.formulas.rollout import ratio_or_zero, total

_FEWEST_ROWS = 30
_ACCEPTED = (Surrogate.PPO, Surrogate.DUAL_CLIP, Surrogate.UNCLIPPED, Surrogate.ON_POLICY)
# After any of these, a weight is not the measured advantage times a function of the true ratio.
_OTHER_RATIOS = {
    *MISMATCHES,
    "wrong-old-log-probability",
    "ratio-per-head",
    "clipped-action-scored",
    "wrong-coefficient",
    "wrong-bootstrap",
}
_OLD_LOG_PROBABILITY = (
    "The ratio must be 1 before the first step. The old log-probability is not that of the scored "
    "action under the policy that acted, or it is computed in another way, as with a tanh "
    "correction on one side only."
)


def _powers(evidence: Evidence) -> dict[float, str]:
    """The powers of the true ratio that programs use by mistake."""
    return {
        1 / evidence.dimensions: "mean-over-action-dimensions",
        1: "",
        0: "importance-ratio-missing",
        -1: "importance-ratio-inverted",
        2: "importance-ratio-squared",
    }


def judge_dimensions(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    spread = np.ptp(rows.weights, axis=1) > SAME * abs(rows.weights).max(axis=1)
    if spread[evidence.is_fresh(rows)].sum() > 1:
        text = "The dimensions of one action get different weights. Sum their log-probabilities."
        report.fault("wrong-score", text)
    elif spread.sum() > 1:
        report.fault("ratio-per-head", "Each dimension of the action has its own ratio and clip.")


def judge_own_ratios(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    """Where the program was seen to form a ratio, it must be the true one."""
    rows = rows[np.isfinite(rows.own_ratio * evidence.ratios(rows)) & rows.live]
    own, true, fresh = rows.own_ratio, evidence.ratios(rows), evidence.is_fresh(rows)
    off = abs(own - true) > 5 * SAME * true
    if off.sum() <= 0.02 * len(off) or report.faults & {*MISMATCHES, "ratio-per-head"}:
        return
    name, advice = "wrong-old-log-probability", _OLD_LOG_PROBABILITY
    if off[fresh].sum() > 1:
        off &= fresh
    else:
        fits = (
            name for p, name in _powers(evidence).items() if np.allclose(own, true**p, 5 * SAME)
        )
        name = next(fits, "wrong-ratio-weight")
        advice = (
            "It must be exp(logp − old_logp), with the old one kept from when the policy acted."
        )
    shown = np.flatnonzero(off)[abs(true[off] - 1.5).argmin()]
    text = f"Its ratio is {figure(own[shown])} where π/π_old is {figure(true[shown])}."
    report.fault(name, f"{text} {advice}")


def _read_clamp(rows: ScoredRows, report: Report) -> tuple[float, float] | None:
    """The (low, high) of the program's own clip, if it was seen to clamp its ratio."""
    clamped = rows[np.isfinite(rows.low)]
    if not len(clamped.low):
        return None
    _note_clip(report, 1 - clamped.low[0], clamped.high[0] - 1)
    return 1 - clamped.low.mean(), clamped.high.mean() - 1


def judge_clip(
    evidence: Evidence, rows: ScoredRows, steps: JudgedSteps, measured: Measured, report: Report
) -> None:
    """Tabulate the weight over the advantage against the ratio, and have the checks read it."""
    clip = _read_clamp(rows, report)
    if report.faults & _OTHER_RATIOS:
        if not evidence.is_fresh(rows).all():
            report.hidden("the ratio and its clip")
        return
    reuses = len(rows.observation) > 1.2 * len(set(rows.observation))
    rows = _stale_rows(evidence, rows, steps, measured)
    ratios, places = evidence.ratios(rows), steps.place[rows.observation]
    if (abs(np.log(ratios)) > 0.02).sum() < _FEWEST_ROWS:
        if clip:
            report.not_exercised.append("the clip")
        return
    if report.faults & {*_powers(evidence).values(), "wrong-ratio-weight"}:
        return
    # A minibatch's advantages are the raw ones, shifted and scaled by numbers of its own.
    weights, ids = rows.weight / measured.fading ** steps.t[places], rows.passes
    if np.median(np.bincount(ids)) < 6:
        ids = np.unique(rows.rollout, return_inverse=True)[1]
    terms = np.array([np.ones(len(places)), measured.raw[places], steps.rollout.values[places]])
    terms = terms if measured.standardised else terms[:2]
    fits = [_fit(terms, weights / ratios**power, ids, rows.live) for power in _powers(evidence)]
    advantages, misfit = min(fits, key=lambda fit: fit[1])
    if not (is_exact := misfit < SAME):
        advantages = _fit(terms, weights / ratios, ids, abs(np.log(ratios)) < 0.1)[0]
    kept = abs(advantages) > 0.1 * np.sqrt(Blocks(ids).slopes(advantages**2, terms[0]))
    kept &= ~_near_clip(rows, ratios)
    signs = np.sign(advantages) * (-1 if "flipped-sign" in report.faults else 1)
    factors = ratio_or_zero(weights, advantages)
    table = RatioTable(
        ratios[kept], signs[kept], factors[kept], tolerance=0.02 if is_exact else 0.1
    )
    if clip and not is_exact:
        ppo, logs = RatioRule(Surrogate.PPO, *clip).factors(ratios, signs), np.log(ratios)
        penalised = np.array([*terms * ppo, terms[0], ratios, logs, ratios * logs])
        if _fit(penalised, weights, ids, kept)[1] < SAME:
            report.notes.append("Its loss also has a term in the ratio, such as a KL penalty.")
            return
    if kept.sum() < _FEWEST_ROWS:
        report.doubts.append(
            "Its minibatches are too small to show how it uses the ratio. Use larger ones."
        )
    elif is_exact or clip:
        _judge_table(table, clip, reuses, report)
    else:
        judge_own_ratios(evidence, rows, report)
        report.doubts.append(
            "After the policy has moved, its weights follow no rule that the audit knows, as with "
            "V-trace or a sampled KL penalty. Switch that off to have the rest judged."
        )


def _stale_rows(
    evidence: Evidence, rows: ScoredRows, steps: JudgedSteps, measured: Measured
) -> ScoredRows:
    """The rows that were scored after a move, and whose raw advantage and ratio are known."""
    r = measured.signal.rollout
    # A rare kind of step is known only in the episodes that were scored afresh.
    is_known = (r.mask | (total(r.episode, r.last) == 0)) & steps.rollout.mask
    rows = rows[~evidence.is_fresh(rows) & (steps.place[rows.observation] >= 0)]
    return rows[is_known[steps.place[rows.observation]] & np.isfinite(evidence.ratios(rows))]


def _judge_table(
    table: RatioTable, clip: tuple[float, float] | None, reuses: bool, report: Report
) -> None:
    low, high = clip or (0.25, 0.3)
    sides = [table.ratios < 1 - low, table.ratios > 1 + high]
    reached = min((side & (table.signs == sign)).sum() for side in sides for sign in (1, -1)) > 1
    rule, findings = table.explain(_ACCEPTED, clip)
    if rule and not reached:
        report.not_exercised.append("ratios on both sides of the clip")
        findings = findings if rule.surrogate == Surrogate.ON_POLICY else []
    report.findings += findings
    if rule and not findings:
        _report_rule(rule, table, reuses, reached, report)


def _report_rule(
    rule: RatioRule, table: RatioTable, reuses: bool, reached: bool, report: Report
) -> None:
    constants = {name: _roundest(*bracket) for name, bracket in table.brackets().items()}
    if rule.surrogate in (Surrogate.PPO, Surrogate.DUAL_CLIP) and "clip" not in report.found:
        _note_clip(report, constants.get("clip", np.nan), constants.get("clip_high", np.nan))
    if rule.surrogate == Surrogate.DUAL_CLIP:
        report.found["dual_clip"] = constants["dual_clip"]
    if rule.surrogate == Surrogate.ON_POLICY and reuses:
        report.fault(
            "importance-ratio-missing",
            "It trains on the same steps in several epochs, and their weight is A whatever the "
            "ratio π/π_old has become. It should be the ratio times A.",
        )
    elif rule.surrogate == Surrogate.ON_POLICY:
        report.notes.append("Some steps are scored once the policy has moved, with no ratio.")
    elif rule.surrogate == Surrogate.UNCLIPPED and reuses and reached and "kl" not in report.found:
        report.fault(
            "clip-missing",
            f"At ratio {table.ratios[table.signs > 0].max():.3g} with A > 0 the weight is still "
            "the ratio times A, and under PPO's clip it would be 0.",
        )


def _note_clip(report: Report, low: float, high: float) -> None:
    report.found["clip"] = round(float(high if np.isnan(low) else low), 6)
    if abs(high - low) > 1e-6:
        report.found["clip_high"] = round(float(high), 6)


def _near_clip(rows: ScoredRows, ratios: Floats) -> Flags:
    """Rows that rounding, or a schedule for the clip, may put on either side of it."""
    near = np.zeros(len(ratios), bool)
    for bounds in (rows.low, rows.high):
        if np.isfinite(bounds).any():
            near |= (ratios > np.nanmin(bounds) - SAME) & (ratios < np.nanmax(bounds) + SAME)
    return near


def _fit(terms: Floats, target: Floats, ids: Integers, used: Flags) -> tuple[Floats, float]:
    """Least squares in each batch, on the rows `used`. A batch with too few of them gets 0."""
    fitted, misfits = np.zeros(len(target)), np.full(len(target), np.nan)
    for rows in np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids))[:-1]):
        if len(some := rows[used[rows]]) > len(terms) + 1:
            fitted[rows] = np.linalg.lstsq(terms[:, some].T, target[some])[0] @ terms[:, rows]
            misfits[rows] = np.linalg.norm((fitted - target)[some]) / np.linalg.norm(target[some])
    if np.isnan(misfits).all():
        return fitted, np.inf
    # An odd batch may hold a rare kind of step, whose raw advantage was not measured.
    usual = float(np.nanquantile(misfits, 0.7))
    return fitted * (misfits < SAME if usual < SAME else 1), usual


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits in a bracket."""
    rounded = (round((low + high) / 2, digits) for digits in range(7))
    return next((number for number in rounded if low - 1e-4 <= number <= high + 1e-4), low)
