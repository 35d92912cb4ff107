"""Judging that the policy that is scored before any step is the one that acted."""

import numpy as np

from tabpg.arrays import Floats
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.scoring import ScoredRows
from tabpg.auditing.recording import IMPOSSIBLE, Family
from tabpg.auditing.report import Report, Unseen
from tabpg.checks.diagnosis.numbers import figure

SAME = 2e-3
MISMATCHES = {
    "mask-missing-in-update": "They mask different actions.",
    "temperature-mismatch": "The scored logits are {factor} times those that acted.",
    "recurrent-state-mismatch": "Replay each sequence in order from the hidden state that it began "
    "with, and reset that state at the same steps as when acting.",
    "stale-policy": "They agree at first, so it acts with an old copy that is not kept up to date.",
    "policy-mismatch": "Look for dropout or batch normalisation in training mode, or observations "
    "that are normalised or scaled differently in the update.",
}


def judge_policy(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    rows = rows[evidence.is_fresh(rows)]
    if len(rows.observation) and np.isnan(evidence.acted[rows.observation]).all():
        raise Unseen(
            "The policy was not seen to act, as when it does so in another process or in NumPy. "
            "Audit it with its collector in the main process, and sample with torch.distributions."
        )
    gaps = policy_gaps(evidence, rows)
    if (off := gaps > SAME).sum() < 2:
        return
    acted, scored = evidence.acted[rows.observation][off], rows.parameters[off]
    name, factor, is_first = "policy-mismatch", 1.0, rows.version == rows.version[0]
    if evidence.is_recurrent:
        name = "recurrent-state-mismatch"
    elif not off[is_first].any():
        name = "stale-policy"
    advice = MISMATCHES[name]
    if evidence.family == Family.CATEGORICAL:
        legal = [logs > IMPOSSIBLE / 4 for logs in (acted, scored)]
        old, new = (legal[0] * (logs - logs.max(axis=2, keepdims=True)) for logs in (acted, scored))
        factor = np.vdot(old, new) / np.vdot(old, old)
        if (legal[0] != legal[1]).any():
            advice = MISMATCHES[name := "mask-missing-in-update"]
        elif abs(new - factor * old).max() < SAME:
            advice = MISMATCHES[name := "temperature-mismatch"]
    elif abs(acted - scored)[..., 0].max() < SAME < abs(acted - scored).max():
        advice = "The means agree, and the standard deviations do not."
    report.fault(
        name,
        f"In {off.sum()} of {len(off)} rows, before any step, the policy that is scored is not the "
        f"one that acted. Their {evidence.family.value} differ by up to {figure(gaps.max())}. "
        + advice.format(factor=figure(factor)),
    )


def policy_gaps(evidence: Evidence, rows: ScoredRows) -> Floats:
    """For each row, how far its policy is from the one that acted."""
    acted, scored = evidence.acted[rows.observation], rows.parameters
    if evidence.family == Family.CATEGORICAL:  # A mask may be −1e8 or a floor such as 1e-10.
        acted, scored = np.maximum(acted, -12), np.maximum(scored, -12)
    gaps = np.nan_to_num(abs(acted - scored)).max(axis=(1, 2), initial=0)
    if evidence.family == Family.CATEGORICAL or not np.isnan(evidence.draws).all():
        return gaps
    # A Gaussian by hand is not seen while it acts, but its layers are.
    first: dict[tuple[int, int, int], float] = {}
    recording, change = evidence.recording, np.zeros(len(evidence.step))
    for call in recording.values:
        if call.layer in recording.policy_layers:
            for seen, value in zip(
                evidence.matching.observation[call.rows], call.values, strict=True
            ):
                earlier = first.setdefault((call.layer, call.version, seen), value)
                change[seen] = max(change[seen], abs(value - earlier))
    return np.maximum(gaps, change[rows.observation])


def judge_reuse(rows: ScoredRows, report: Report) -> None:
    """Each rollout is for one update, of however many epochs."""
    rows = rows[rows.live]
    _, first, inverse = np.unique(rows.observation, return_index=True, return_inverse=True)
    if (old := rows.rollout > rows.rollout[first][inverse]).sum() > 0.1 * len(old):
        text = f"{old.sum()} of {len(old)} rows in its updates are old steps that an earlier "
        text += "rollout's update has used."
        opening = rows.observation[rows.rollout == rows.rollout[0]]
        later = rows.observation[rows.rollout == np.unique(rows.rollout)[1]]
        if np.isin(opening, later).mean() > 0.8:
            report.fault("stale-rollouts", f"{text} Clear the buffer after each update.")
        else:
            report.doubts.append(f"{text} Methods with a replay buffer are not known to the audit.")
