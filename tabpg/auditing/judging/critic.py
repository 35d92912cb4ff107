"""Judging the critic's gradient, which must point from V at a detached return or λ-return."""

from dataclasses import replace

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.judging.evidence import Evidence
from tabpg.auditing.judging.fitting import Measured, Signal, measure, signals
from tabpg.auditing.judging.matching import UNKNOWN
from tabpg.auditing.judging.regression import explain_by_lag
from tabpg.auditing.judging.steps import JudgedSteps
from tabpg.auditing.judging.weights import in_own_words
from tabpg.auditing.report import Report
from tabpg.checks.diagnosis.findings import GENERAL, Finding
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.formulas.rollout import total

_SYMBOL = "the critic's target less V(s)"
_FEWEST_STEPS = 60
_NOT_THE_TARGETS = ("normalised-within-episode", "divided-by-episode-length")


class CriticJudge:
    """`pulls` has the pull on each step's value, where the loss is quadratic, and `measured` is the
    formula that it follows."""

    def __init__(self, evidence: Evidence, steps: JudgedSteps, policy: Measured | None) -> None:
        self.evidence, self.steps, self.policy = evidence, steps, policy
        self.pulls: list[Signal] = []
        self.measured: Measured | None = None
        self.after_ends, self.skips_starts = 0, False
        rows = [
            (moment.backward, moment.update, row, -gradient)
            for call in steps.critic
            if (moment := call.gradient.moment) and moment.rollout >= evidence.recording.first
            for row, gradient in zip(call.rows, call.gradient.array, strict=True)
            if np.isfinite(gradient)
        ]
        if not any(row[3] for row in rows):
            return
        backward, update, inputs, pulls = map(np.array, zip(*sorted(rows), strict=True))
        seen = evidence.matching.observation[inputs]
        self.after_ends = (
            (pulls != 0) & evidence.ended[seen] & (evidence.step[seen] == UNKNOWN)
        ).sum()
        first, places = steps.first_of(seen)
        self.skips_starts = bool(len(places)) and steps.t[places].min() > 0
        known = np.ones(len(steps.t), bool)
        known[places] = ~_saturated(pulls, backward)[first]
        for signal in signals(steps, seen, pulls, backward, update):
            self.pulls.append(
                replace(signal, rollout=replace(signal.rollout, mask=signal.rollout.mask & known))
            )
        pull = self.pulls[0]
        if pull.rollout.mask.sum() < _FEWEST_STEPS or self._is_broadcast:
            return
        if policy and not policy.standardised and pull.is_affine_in(policy.raw):
            # It has the policy's advantages, whose faults need no second telling.
            flipped = np.median(pull.against(policy.raw)[0][pull.rollout.mask]) < 0
            findings = (Finding("flipped-sign", ""),) if flipped else ()
            self.measured = replace(policy, signal=pull, findings=findings)
        else:
            self.measured = measure(self.pulls, steps, _SYMBOL)

    @property
    def _is_broadcast(self) -> bool:
        return self.pulls[0].is_affine_in(self.pulls[0].rollout.values)

    def judge(self, units: Floats | None, report: Report) -> None:
        """`units` are the policy loss's, which the value coefficient is relative to."""
        policy = self.policy
        is_attached = "target-not-detached" in self.evidence.recording.signs
        if self.after_ends > 1 and self.skips_starts:
            report.fault(
                "wrong-critic-gradient",
                f"The critic is trained at {self.after_ends} observations that ended an episode, "
                "and at none that began one. Fit it at s, and not at the next observation.",
            )
        elif (
            self.after_ends > 1
            and not is_attached
            and "reset-step-as-transition" not in report.faults
        ):
            report.fault(
                "reset-step-as-transition",
                f"The critic is trained at {self.after_ends} observations that ended an episode, "
                "towards the value of the next episode's start.",
            )
        if not self.pulls:
            if self.steps.critic and policy and policy.subtracts_values:
                text = "The advantages use a critic that gets no gradient, so it is never trained."
                report.fault("critic-not-trained", f"{text} Is its loss detached, or left out?")
        elif self.measured and not self.measured.faults:
            self._judge_formula(self.measured, policy, units, report)
        elif is_attached:
            text = "The critic's target has a gradient, so its loss also moves V(s′) towards V(s)."
            report.fault("target-not-detached", text)
        elif self.pulls[0].rollout.mask.sum() < _FEWEST_STEPS:
            report.doubts.append(
                "The critic's loss pulls equally hard at every error, which hides its target. "
                "Audit it with a squared error."
            )
        elif self._is_broadcast:
            text = "In the value loss, every V is pulled towards one target, the batch's mean."
            report.fault("outer-product-broadcast", text)
        elif policy and not policy.standardised and self._fits_advantages(policy):
            text = "The critic's target is the advantage A, and should be the return, A + V(s)."
            report.fault("wrong-value-targets", text)
        elif self.measured:
            self._judge_formula(self.measured, policy, units, report)
        elif policy:
            text = explain_by_lag(self.pulls[0].rollout, self.pulls[0].numbers, self.steps)[1]
            report.fault(
                "wrong-critic-gradient",
                "The critic's gradient does not point at a return or a λ-return of its own step. "
                + text.replace("weight", "value target"),
            )

    def _fits_advantages(self, policy: Measured) -> bool:
        """Whether the pull is A − V, on any scale."""
        signal, r = self.pulls[0], self.pulls[0].rollout
        terms = np.column_stack([policy.raw, r.values])[r.mask & policy.signal.rollout.mask]
        target = (signal.numbers * signal.counts)[r.mask & policy.signal.rollout.mask]
        (on_advantage, on_value), *_ = np.linalg.lstsq(terms, target)
        return policy.subtracts_values and abs(on_advantage + on_value) < 1e-3 * abs(on_advantage)

    def _judge_formula(
        self, critic: Measured, policy: Measured | None, units: Floats | None, report: Report
    ) -> None:
        mask = critic.signal.rollout.mask
        slopes, intercepts = critic.signal.against(critic.raw)
        shifts = intercepts[mask & (slopes != 0)]  # A batch of one step has no slope.
        is_shifted = np.linalg.norm(shifts) > 2e-3 * np.linalg.norm(critic.signal.numbers[mask])
        if policy and critic.standardised != policy.standardised and policy.subtracts_values:
            whose = "critic's targets" if critic.standardised else "returns in the advantage"
            text = f"Only the {whose} are normalised, so V and the returns are in different units."
            report.fault("wrong-value-targets", text)
        elif not critic.subtracts_values and not (policy and policy.faults):
            text = "The critic's gradient does not depend on V, so V never settles at its target."
            report.fault("wrong-critic-gradient", text)
        elif is_shifted and not (critic.standardised or critic.rescaled):
            text = "The critic's target is V plus whitened or shifted advantages."
            report.fault("stale-value-targets", text)
        elif not critic.standardised and policy:
            relative = slopes * critic.signal.counts if units is None else slopes / units
            size = np.median(relative[mask]) / 2
            report.found["value"] = float(f"{abs(size):.4g}")
        shared = {*report.faults, *_NOT_THE_TARGETS}
        for finding in map(in_own_words, critic.findings):
            if finding.name == "flipped-sign":
                text = "The critic's gradient moves V away from its target."
                report.fault("flipped-critic-sign", text)
            elif not finding.practice and finding.name not in shared:
                name = "wrong-value-targets" if finding.name in GENERAL else finding.name
                report.fault(name, finding.text)
        if policy and abs(critic.gamma - policy.gamma) > 2e-3 and not critic.faults + policy.faults:
            report.fault(
                "wrong-value-targets",
                f"The critic's target has the discount γ = {figure(round(critic.gamma, 5))}, and "
                f"the policy's advantage has {figure(policy.gamma)}.",
            )


def _saturated(pulls: Floats, backward: Integers) -> Flags:
    """A Huber loss pulls equally hard at every large error, which hides the target."""
    ids, sizes = np.unique(backward, return_inverse=True)[1], abs(pulls)
    saturated = np.zeros(len(ids), bool)
    for scaled in (sizes, sizes * total(ids, sizes != 0)):  # The loss is a sum, or a mean.
        if (ties := scaled > (1 - 1e-6) * scaled.max()).sum() > max(0.02 * len(ids), 3):
            saturated |= ties
    return saturated
