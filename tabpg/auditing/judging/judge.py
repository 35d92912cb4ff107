"""The order in which a recording is judged."""

import numpy as np

from tabpg.auditing.judging.actions import judge_actions, judge_rows
from tabpg.auditing.judging.critic import CriticJudge
from tabpg.auditing.judging.entropy import judge_entropy
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.fitting import Measured
from tabpg.auditing.judging.policy import judge_policy, judge_reuse
from tabpg.auditing.judging.ratios import judge_clip, judge_dimensions, judge_own_ratios
from tabpg.auditing.judging.scoring import ScoredRows, scoring_moment
from tabpg.auditing.judging.steps import lay_out
from tabpg.auditing.judging.weights import (
    explain_weights,
    fresh_signals,
    judge_fading,
    judge_weights,
    loss_units,
    read_weights,
)
from tabpg.auditing.recording import Family, Recording
from tabpg.auditing.report import Report, Unseen

# After any of these, the weights belong to other steps, and would only mislead.
_MISPLACED = {"wrong-action-scored", "stale-observation"}
_SCRAMBLED = {*_MISPLACED, "outer-product-broadcast", "stale-rollouts", "wrong-score"}
_OTHER_VALUES = {"advantage-not-detached", "recurrent-state-mismatch", "policy-mismatch"}
_OUT_OF_REACH = {
    "copies gradients": "It copies its gradients to another model's parameters, as A3C does. Audit "
    "it with one model that the optimiser steps.",
    "correlated": "Its Gaussian has correlated dimensions. Audit it with a diagonal covariance.",
    "half precision": "Its layers work in half precision, whose rounding hides the formula. Audit "
    "it in float32.",
}


def judge(recording: Recording, report: Report) -> Measured | None:
    """Fill in the report. Gives the advantage's formula, if one was found."""
    try:
        with np.errstate(all="ignore"):
            return _judge(recording, report)
    except Unseen as reason:
        report.doubts.append(str(reason))
        return None


def _judge(recording: Recording, report: Report) -> Measured | None:
    _require_training(recording)
    if signs := sorted(recording.signs & _OUT_OF_REACH.keys()):
        raise Unseen(" ".join(_OUT_OF_REACH[sign] for sign in signs))
    if not (trained := [head for head in recording.heads if scoring_moment(head)]):
        _explain_no_gradient(recording, report)
        return None
    evidence = Evidence(recording, trained)
    rows = judge_rows(evidence, report)
    judge_actions(evidence, rows, report)
    _note_unused(evidence, rows, report)
    if any(head.second_softmax and head.scores for head in trained):
        report.notes.append(
            "Its logits are the probabilities of an earlier softmax, so no action can become more "
            "than e times as likely as another. Unless that is meant, drop the first softmax."
        )
    if not report.faults & _MISPLACED:
        judge_policy(evidence, rows, report)
        judge_reuse(rows, report)
        judge_dimensions(evidence, rows, report)
        judge_own_ratios(evidence, rows[np.isfinite(rows.low)], report)
    if report.faults & _SCRAMBLED:
        return None
    steps = lay_out(evidence, rows)
    if not report.faults:
        rows = rows[~evidence.is_rounded(rows)]
    given = fresh_signals(evidence, rows, steps, report)
    if judge_fading(given[0], steps, report):
        report.hidden("the advantages and the critic's targets")
        return None
    policy, units = read_weights(evidence, rows, steps, given), None
    critic = CriticJudge(evidence, steps, policy)
    if policy:
        judge_weights(evidence, rows, policy, report)
        units = loss_units(policy, report.found["whitening"] != "none")
        if "probability-for-log-probability" not in report.faults:
            judge_entropy(evidence, steps, units, policy.fading, report)
        judge_clip(evidence, rows, steps, policy, report)
    else:
        # An exponential that is never clamped may be no ratio, so it is only a last resort.
        judge_own_ratios(evidence, rows[np.isnan(rows.low)], report)
        if report.faults - {"reset-step-as-transition", "step-after-end"}:
            report.hidden("the advantages")
        else:
            explain_weights(evidence, rows, steps, given[0], bool(critic.measured), report)
    if recording.rollout - recording.first < 2:
        report.not_exercised.append("a second rollout")
    if not report.faults & _OTHER_VALUES:
        critic.judge(units, report)
    elif steps.critic:
        report.hidden("the critic's targets")
    return policy


def _note_unused(evidence: Evidence, rows: ScoredRows, report: Report) -> None:
    """Either may be intended, as with episodes of evaluation or a frozen encoder."""
    recording = evidence.recording
    if recording.starved:
        report.notes.append(
            f"Parameters of shape {recording.starved} are in an optimiser and never get a "
            "gradient. If they should learn, look for a detach() or no_grad() after them."
        )
    finished = range(recording.first, recording.rollout - 1)
    taken = [
        number
        for number, event in enumerate(recording.events)
        if event.action is not None and event.rollout in finished
    ]
    unused = ~np.isin(taken, evidence.step[rows.observation])
    if len(taken) > 100 and unused.mean() > 0.5 and not report.faults:
        report.notes.append(
            f"{unused.mean():.0%} of the steps that it takes never enter the policy's loss. Unless "
            "they are for evaluation, look at its minibatch indices and where it calls backward()."
        )


def _require_training(recording: Recording) -> None:
    steps = sum(event.action is not None for event in recording.events)
    if not steps:
        raise Unseen(
            "It never stepped a Gymnasium environment. If yours is no gymnasium.Env, name its "
            "class with --env, or audit a function of `make_env`."
        )
    if not recording.inputs:
        raise Unseen(
            f"It took {steps} steps, and no PyTorch layer was seen to run. JAX, TensorFlow, "
            "TorchScript and networks in other processes are out of sight: use plain nn.Module "
            "layers here, or check the loss with `tabpg check`."
        )
    if not recording.rollout or "stepped" not in recording.signs:
        raise Unseen(
            f"It took {steps} steps and made no update with backward() and a torch.optim "
            "optimiser's step(). Give it the arguments that make it train for a few updates."
        )


def _explain_no_gradient(recording: Recording, report: Report) -> None:
    """That is a fault only in what is plainly an actor-critic: it samples, and trains a critic."""
    signs, sampled = recording.signs, [head for head in recording.heads if head.draws is not None]
    is_actor_critic = sampled and "loss has critic" in signs and "autograd.grad" not in signs
    is_discrete = sampled and sampled[0].family == Family.CATEGORICAL
    only_critic = is_actor_critic and not signs & {"loss has policy", "loss has another layer"}
    if only_critic and (is_discrete or len(recording.action_sizes) > 1):
        text = "It samples from a policy and trains a critic, but the policy gets no gradient. "
        report.fault("no-policy-gradient", text + "Is log π detached, or made under no_grad?")
        return
    if sampled and "softmax-across-steps" in signs:
        text = "A softmax runs across the steps, and should run along the axis of the actions."
        report.fault("log-softmax-missing", text)
        return
    is_read = "unread distribution" not in signs and recording.rollout < len(recording.events) / 4
    if is_actor_critic and is_discrete and is_read:
        report.fault(
            "log-softmax-missing",
            "The loss uses the policy's outputs, and they are no log-probabilities: they "
            "are never normalised by a softmax along the axis of the actions.",
        )
        return
    raise Unseen(
        "No gradient was seen at a policy's log-probability. The audit knows REINFORCE, A2C and "
        "PPO, and not methods such as DQN, DDPG or TRPO. If this is one of the three, end the "
        "policy with an nn.Linear and the Categorical, Bernoulli, Normal or Beta of "
        "torch.distributions, and see that log π is not detached."
    )
