"""Judging that the loss scores the steps and the actions that really occurred."""

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.matching import UNKNOWN
from tabpg.auditing.judging.policy import SAME, policy_gaps
from tabpg.auditing.judging.scoring import ScoredRows
from tabpg.auditing.recording import Family
from tabpg.auditing.report import Report, Unseen
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.formulas.heads import excess_likelihood

_SATURATED = 3.0  # Beyond this, a draw cannot be recovered from its tanh in single precision.
_FEWEST_UNDRAWN = 8
_UNMATCHED = (
    "The inputs in its updates are not those that it acted on, and could not be matched to steps. "
    "If it normalises or augments observations again in the update, store what the policy saw."
)
_SIGNS = {
    "outer-product-broadcast": "The log-probabilities of N steps become an N × N table.",
    "advantage-not-detached": "The critic's output multiplies log π and still has its gradient, so "
    "the policy loss trains the critic too.",
}


def judge_rows(evidence: Evidence, report: Report) -> ScoredRows:
    """Gives the scored rows that are steps, and judges the others."""
    rows, events = evidence.scored, evidence.events
    for sign in evidence.recording.signs & _SIGNS.keys():
        report.fault(sign, _SIGNS[sign])
    rows = _without_nan(evidence, rows, report)
    live, is_step = rows.live, evidence.step[rows.observation] != UNKNOWN
    if evidence.matching.is_ambiguous(rows.input):
        raise Unseen(
            "The network gets the same input at different steps, so a row of a batch does not name "
            "its step. Audit it on an environment with a Box of observations."
        )
    if (live & (rows.observation == UNKNOWN)).sum() > 0.02 * live.sum():
        raise Unseen(_UNMATCHED)
    _judge_padding(evidence, rows, report)
    for number, event in enumerate(events):
        if event.overrun and "step-after-end" not in report.faults:
            is_over = events[evidence.matching.previous[number]].terminated
            end = "it has terminated" if is_over else "its time limit has truncated it"
            text = f"It steps on in an episode after {end}. Reset when `terminated or truncated`"
            report.fault("step-after-end", text + ", or allow this if that can never happen.")
    once_a_rollout = max(evidence.recording.rollout - 1, 3)
    if (unread := evidence.matching.unread) > 0.01 * len(events) or unread >= once_a_rollout:
        report.fault(
            "stale-observation",
            f"At {unread} steps the policy acts on an observation that is not the current one, as "
            "when the result of reset() or step() is not kept.",
        )
    after_end = (live & ~is_step & evidence.ended[rows.observation]).sum()
    is_aligned = not (unread or evidence.matching.were_likened(rows.input))
    if after_end > 1 and is_aligned and _action_errors(evidence, rows[live & is_step]).mean() < 0.1:
        report.fault(
            "reset-step-as-transition",
            f"{after_end} of {len(live)} rows in the updates are the step after an episode's end, "
            "whose action was ignored. With autoreset_mode=SAME_STEP there are none.",
        )
    if not (live & is_step).any():
        report.fault(
            "no-policy-gradient", "Every weight on log π is 0, so the policy cannot learn."
        )
        raise Unseen("Nothing else could be measured.")
    return rows[is_step]


def _judge_padding(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    outside = rows.input[(rows.observation == UNKNOWN) & ~rows.live & rows.has_gradient]
    padding = sum(not evidence.matching.sketches[row].any() for row in outside)
    if padding > 0.02 * len(rows.input):
        report.fault(
            "padding-in-loss",
            f"{padding:,} of {len(rows.input):,} rows are padding and get a gradient, though not "
            "from the policy term. Look at the entropy's mean.",
        )


def _without_nan(evidence: Evidence, rows: ScoredRows, report: Report) -> ScoredRows:
    broken = np.unique(rows.backward[~np.isfinite(rows.weights).all(axis=1)])
    lost = np.isin(rows.backward, broken)
    if lost.sum() == len(broken) > 0 and not lost.all():
        report.notes.append("An update with a single step in it has a gradient of NaN.")
    elif lost.any():
        report.fault("not-finite", f"The gradient is NaN or infinite in {len(broken)} updates.")
    return rows[~lost]


def judge_actions(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    """The scored action must be the policy's draw, and the environment's must follow from it."""
    observations, rows = np.unique(rows.observation), rows[rows.live]
    wrong, draws = _action_errors(evidence, rows), evidence.draws[rows.observation]
    if rows.attached.mean() > 0.5:
        if wrong.mean() > 0.5:
            raise Unseen(
                "It differentiates through new draws of the action, as SAC does. The audit knows "
                "REINFORCE, A2C and PPO."
            )
        report.fault(
            "sample-not-detached",
            "The action comes from rsample() and keeps its gradient inside log_prob, which cancels "
            "the gradient of the mean. Use sample(), or detach the action.",
        )
    if _bypasses_policy(evidence, rows, report):
        return
    taken, share = evidence.taken[rows.observation], f"{wrong.sum()} of {len(wrong)} rows"
    if evidence.family == Family.CATEGORICAL:
        if wrong.sum() > 1 and _follows(rows.actions, taken) and not np.isnan(draws).any():
            text = f"In {share} the action taken is not the one that the policy drew, as with a "
            report.fault("action-not-sampled", text + "greedy or ε-greedy choice. Take the draw.")
        elif wrong.sum() > 1 or not _follows(rows.actions, taken):
            _report_other_action(evidence, rows, report)
        elif np.isnan(draws).any():
            seen, first = np.unique(rows.observation, return_index=True)
            _judge_frequencies(evidence.acted[seen], rows.actions[first], report)
        else:  # A clip silences rows by their action, so those count too.
            _judge_frequencies(evidence.acted[observations], evidence.draws[observations], report)
    elif wrong.sum() > 1 and _follows(draws, rows.actions):
        i = np.unravel_index(abs(draws - rows.actions).argmax(), draws.shape)
        report.fault(
            "clipped-action-scored",
            f"In {share} the loss scores a clipped, squashed or scaled action: "
            f"{figure(rows.actions[i])} where the policy drew {figure(draws[i])}.",
        )
    elif wrong.mean() > 0.02 or not _follows(rows.actions, taken):
        _report_other_action(evidence, rows, report)
    elif np.isnan(draws).any() and evidence.family == Family.NORMAL:
        _judge_spread(evidence, rows, report)


def _bypasses_policy(evidence: Evidence, rows: ScoredRows, report: Report) -> bool:
    """A sampler that is seen to draw at some steps is not unseen at the others, but unused."""
    if evidence.family == Family.CATEGORICAL:  # A forced action needs no draw.
        rows = rows[(evidence.log_density(rows.parameters, rows.actions) < -1e-6).any(axis=1)]
    undrawn = np.isnan(evidence.draws[np.unique(rows.observation)]).all(axis=1)
    is_partial = undrawn.sum() >= _FEWEST_UNDRAWN and 0.01 < undrawn.mean() < 0.95
    if not is_partial or evidence.matching.were_likened(rows.input):
        return False
    report.fault(
        "action-not-sampled",
        f"At {undrawn.sum()} of the {len(undrawn)} steps that it trains on, the policy drew no "
        "action, as with ε-greedy exploration. Always take the policy's draw.",
    )
    return True


def _action_errors(evidence: Evidence, rows: ScoredRows) -> Flags:
    draws = evidence.draws[rows.observation]
    if np.isnan(draws).all() and evidence.family == Family.CATEGORICAL:
        draws = evidence.taken[rows.observation] - np.nanmin(evidence.taken, axis=0)
        return (abs(rows.actions - draws) > 0).any(axis=1) & ~_follows(rows.actions, draws)
    is_lost = (evidence.family == Family.NORMAL) & (abs(draws) > _SATURATED)
    return ((abs(rows.actions - draws) > SAME * (1 + abs(draws))) & ~is_lost).any(axis=1)


def _follows(first: Floats, second: Floats) -> np.bool_:
    """Whether, in each dimension, the second is a function of the first that never falls."""
    if np.isnan(second).all():  # The environment takes its actions in some other form.
        return np.True_
    for one, other in zip(first.T, second.T, strict=True):
        if not (one % 1).any():  # Choices may be renumbered in any way.
            if len(set(zip(one, other, strict=True))) > len(set(one)):
                return np.False_
        elif (np.diff(other[np.argsort(one)]) < -SAME).mean() > 0.002 or not np.ptp(other):
            return np.False_
    return np.True_


def _report_other_action(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    before = evidence.matching.previous[rows.observation]
    known = evidence.taken if np.isnan(evidence.draws).all() else evidence.draws
    shifts = {"the step before": before, "the step after": evidence.step[rows.observation]}
    text = "The action that is scored at an observation is not the one that was taken there"
    for where, others in shifts.items():
        if (abs(known[others] - rows.actions) < SAME).all(axis=1).mean() > 0.75:
            report.fault(
                "wrong-action-scored",
                f"{text}, but that of {where}. Store each action with the observation that the "
                "policy acted on, and not with the next observation.",
            )
            return
    if evidence.is_recurrent and policy_gaps(evidence, rows[evidence.is_fresh(rows)]).max() > SAME:
        raise Unseen(
            "Its recurrent network reorders the steps in a way that could not be followed. Audit "
            "it with one environment, or with a feed-forward network."
        )
    if evidence.matching.were_likened(rows.input):
        raise Unseen(_UNMATCHED)
    if not np.isnan(evidence.draws).all() and not _action_errors(evidence, rows).any():
        text = "The environment does not get the action that the policy drew and the loss scores, "
        report.fault("action-not-sampled", text + "as when noise is added, or the mean is taken.")
        return
    report.fault(
        "wrong-action-scored",
        f"{text}. It was drawn again, or actions and observations are shuffled or flattened "
        "differently. Score the stored action of the same step.",
    )


def _judge_frequencies(logs: Floats, chosen: Floats, report: Report) -> None:
    """A greedy or a blurred choice shows in the likelihood, and a stuck one in the counts."""
    known, actions = ~np.isnan(logs[..., 0] + chosen), np.nan_to_num(chosen).astype(int)
    if abs(excess := excess_likelihood(logs[known], actions[known])) > 5.5:
        kind = (
            "more often, as a greedy choice does" if excess > 0 else "less often, as ε-greedy does"
        )
        text = f"The actions are not sampled from the policy: it takes the likelier ones {kind}."
        report.fault("action-not-sampled", text)
        return
    chances = np.exp(logs[known])
    counts, expected = np.bincount(actions[known], minlength=logs.shape[2]), chances.sum(axis=0)
    scores = (counts - expected) / np.sqrt((chances * (1 - chances)).sum(axis=0) + 1)
    if scores[most := scores.argmax()] > 6.5:
        report.fault(
            "action-not-sampled",
            f"It takes action {most} at {counts[most]:,} steps, where draws from the policy would "
            f"at about {expected[most]:,.0f}. Is the generator seeded again before each draw?",
        )


def _judge_spread(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    from scipy.stats import kstest  # It is slow to import, and few audits come here.

    seen, first = np.unique(rows.observation, return_index=True)
    acted = evidence.acted[seen]
    noise = (rows.actions[first] - acted[..., 0]) / acted[..., 1]
    z, whole = noise[np.isfinite(noise)], noise[np.isfinite(noise).all(axis=1)]
    if len(whole) > 50 and (abs(np.triu(np.atleast_2d(np.corrcoef(whole.T)), 1)) > 0.97).any():
        report.fault(
            "action-not-sampled",
            "The action's dimensions share their noise, and are scored as if each had its own. "
            "Draw noise of the mean's shape.",
        )
    elif len(z) > 50 and kstest(z, "norm").pvalue < 1e-7:
        bounds = rows.actions.min(axis=0), rows.actions.max(axis=0)
        reach = (acted[..., 0] + 2 * acted[..., 1] > bounds[1]).mean()
        is_taken = np.allclose(rows.actions, evidence.taken[rows.observation], atol=1e-5)
        hint = "The action may be clipped or squashed by tanh before it is scored, or the noise "
        hint = hint if is_taken and reach > 0.5 else "The sampler's noise "
        report.fault(
            "action-not-sampled",
            "The scored actions are not draws from the policy's Gaussian: they spread by "
            f"{figure(z.std())} of its standard deviation. {hint}may have another scale.",
        )
