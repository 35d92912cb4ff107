"""The entropy and KL terms: their forms, their coefficients and how they are averaged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.normalising import aggregations
from tabpg.checks.diagnosis.numbers import TOLERANCE, agree, best_scale, figure, multiple
from tabpg.checks.experiments.ratios import RATIOS
from tabpg.checks.experiments.weights import read_baseline
from tabpg.checks.formulas.heads import Head
from tabpg.checks.formulas.normalisation import Normalisation
from tabpg.checks.formulas.objectives import KL, RatioRule
from tabpg.checks.formulas.rollout import total
from tabpg.checks.probes.batches import unit_gradients
from tabpg.checks.probes.calls import Calls
from tabpg.checks.probes.models import ripple
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

_ESTIMATES = (KL.K3, KL.K1, KL.ABSOLUTE)


@dataclass(frozen=True)
class Term:
    """An entropy bonus, or with `kl` a penalty. `size` is its coefficient times the loss's scale,
    unless the term was found `in_reward`. A `sampled` entropy is −log π on each score."""

    size: float
    aggregation: Normalisation
    kl: KL | None = None
    in_reward: bool = False
    sampled: bool = False

    def output(self, trial: Trial, scale: float = 1.0) -> Floats:
        """Its ascent direction: slopes for the entropy, and weights on the score for a KL."""
        size = self.size * (scale if self.in_reward else 1)
        factors = size * self.aggregation.factors(trial.rollout)
        if self.kl is None:
            return factors[:, None] * (_sampled(trial.head) if self.sampled else trial.head.entropy)
        return -factors * self.kl.weights(trial.rollout, reference_k1(trial.calls))


def _sampled(head: Head) -> Floats:
    """Its mean over the actions is the entropy's gradient."""
    return -head.logp[:, None] * head.score


def reference_k1(calls: Calls) -> Floats:
    """log π − log reference at each step, for a reference well away from the model's policy."""
    table = calls.probe.policy.probabilities
    table = table.reshape(-1, table.shape[-1])
    tilt = 0.9 * ripple(table.shape, 0.3)
    totals = (table * np.exp(tilt)).sum(axis=1)[calls.policy_rows]
    return np.log(totals) - tilt[calls.policy_rows, calls.actions]


def mean_gradients(terms: list[Term], scale: float, trial: Trial) -> Any:
    """(units, d): what the terms add to each estimate."""
    known = [term for term in terms if term.kl or trial.calls.options.plain_logits]
    blank = unit_gradients(trial.calls, np.zeros(len(trial.rewards)))
    return sum((unit_gradients(trial.calls, term.output(trial, scale)) for term in known), blank)


def read_regularisers(survey: Survey, reading: Reading | None) -> list[Term]:
    own = reading.normalisation if reading else Normalisation()
    policy = Normalisation().aggregated_like(own)
    means = [policy, *aggregations(survey.trials[0].rollout, Normalisation(dropped=own.dropped))]
    trial = survey.trials[0]
    offset = survey.offset(trial) * survey.has_offset
    if survey.has_offset and "ref_logp" in survey.user.read:
        # At k1 = 0 a penalty may have a corner, where rounding picks a side.
        sides = [survey.unrewarded(replace(trial, k1=trial.k1 + k)) for k in (1e-3, -1e-3)]
        offset = np.mean(sides, axis=0)
        offset *= abs(offset).max() > 0.05 * TOLERANCE * abs(survey.output(trial)).max()
    terms, constant = _read_offset(survey, offset, means) if offset.any() else ([], None)
    kl = _read_kl(survey, offset, means) if "ref_logp" in survey.user.read else None
    if constant and survey.options.kl and not kl:
        kl = replace(constant, kl=KL.K1)
    elif constant and kl and kl.kl == KL.K2 and abs(constant.size / kl.size - 1) < 1e-3:
        kl = replace(kl, kl=KL.K1_PLUS_ONE)
    elif constant and survey.options.entropy and not terms:
        text = "Its entropy term is −log π of the action taken, whose gradient has the mean 0."
        survey.fault("entropy-of-taken-action", text)
    elif constant:
        text = f"Each score also has the weight {figure(-constant.size)}, and in the formula has 0."
        survey.provisional.append(Finding("extra-baseline", text))
    return [*terms, *filter(None, [kl])]


def _read_offset(
    survey: Survey, offset: Floats, means: list[Normalisation]
) -> tuple[list[Term], Term | None]:
    """Split the output without rewards into the entropy's gradient and a constant on the score."""
    trial, tolerance = survey.trials[0], min(100 * survey.tolerance, 0.03)
    if offset.ndim == 1:
        read_baseline(survey, [survey.offset(each) for each in survey.trials])
        return [], None
    head = trial.head
    taken = -(np.exp(head.logp) * (1 + head.logp))[:, None] * head.score
    sampled = _sampled(head)
    for entropy, mean in product((head.entropy, sampled, taken), means):
        factors = mean.factors(trial.rollout)[:, None]
        design = np.column_stack([(factors * entropy).ravel(), (-factors * head.score).ravel()])
        sizes = np.linalg.lstsq(design, offset.ravel(), rcond=None)[0]
        if agree(design @ sizes, offset.ravel(), tolerance):
            bonus, constant = (
                Term(float(size), mean) if abs(size) > 1e-3 * abs(sizes).max() else None
                for size in sizes
            )
            bonus = bonus and replace(bonus, sampled=entropy is sampled)
            if entropy is taken:
                text = "Its entropy term is −π log π of the action taken alone."
                survey.fault("entropy-of-taken-action", text)
            return list(filter(None, [bonus])), constant
    weights, left = head.split(offset)
    if agree(offset - left, offset, tolerance) and not (
        survey.options.entropy or survey.options.kl
    ):
        read_baseline(survey, [t.on_score(survey.offset(t)) for t in survey.trials])
        return [], None
    step = int(abs(offset).max(axis=1).argmax())
    actual, wanted = (", ".join(map(figure, each[step])) for each in (offset, head.entropy))
    text = (
        f"With every advantage at 0 and at the reference, a step's ascent direction is ({actual})"
    )
    if survey.options.entropy:
        text += f". It should be the entropy's gradient, ({wanted}), times one constant."
    else:
        text += ", and should be 0."
    survey.fault("wrong-regulariser", text)
    survey.show(trial, 0 * weights, weights, "weight without rewards")
    return [Term(np.nan, means[0])], None


def _read_kl(survey: Survey, offset: Floats, means: list[Normalisation]) -> Term | None:
    """What a reference other than the policy adds to the weights."""
    trial, tolerance = survey.trials[0], 10 * survey.tolerance
    k1, base = reference_k1(trial.calls), survey.weights(trial)
    # The added weights are a small difference of large ones, so the totals are what is compared.
    moved = trial.on_score(survey.output(replace(trial, k1=k1)) - offset)
    if agree(moved, base, survey.tolerance):
        return None
    for mean, form in product(means, KL):
        shape = -mean.factors(trial.rollout) * form.weights(trial.rollout, k1)
        size = best_scale(moved - base, shape, 0)
        if form != KL.K1_PLUS_ONE and _adds(moved, base, size * shape, survey.tolerance):
            return Term(size, mean, form)
    beta = survey.options.kl or 0.1
    for size, (kind, penalised) in product((beta, -beta), _penalised(trial, k1)):
        shape = survey.weights(penalised(size)) - base
        if ratio := multiple(moved - base, shape, 10 * tolerance):
            return Term(size * ratio, means[0], kind, in_reward=True)
    kept = moved != 0
    if agree(moved[kept], (base * np.exp(k1))[kept], tolerance):
        text = (
            "Each weight is multiplied by exp(log π − ref_logp), which should play no part in it."
        )
        survey.fault("ratio-to-reference-policy", text)
        survey.show(trial, base, moved)
        return None
    step = int(abs(moved - base).argmax())
    text = (
        f"Where log π − ref_logp is {figure(k1[step])}, the KL term adds "
        f"{figure(moved[step] - base[step])} to the weight. That follows no known estimate: k2 as "
        f"a loss would add {figure(-k1[step])} times its coefficient."
    )
    survey.fault("wrong-regulariser", text)
    survey.show(trial, base - survey.options.kl * k1, moved)
    return Term(np.nan, means[0], KL.K2)


def _adds(moved: Floats, base: Floats, added: Floats, tolerance: float) -> bool:
    return agree(moved, base + added, tolerance) and agree(moved - base, added, 0.02)


def _penalised(trial: Trial, k1: Floats) -> Iterator[tuple[KL, Any]]:
    """The trial with a penalty put by hand into each reward, the last one, or the advantages."""
    r, k1 = trial.rollout, k1 * trial.calls.mask
    given = trial.advantages if trial.calls.options.level == "loss" else None
    summed = total(r.episode, k1) * r.ends
    yield KL.TO_GO, lambda size: replace(trial, rewards=r.rewards - size * k1, given=given)
    yield KL.EPISODE, lambda size: replace(trial, rewards=r.rewards - size * summed, given=given)
    yield KL.K2, lambda size: replace(trial, given=trial.advantages - size * k1)


def judge_regularisers(
    survey: Survey, terms: list[Term], reading: Reading | None, scale: float, rule: RatioRule | None
) -> None:
    """`scale` is the constant of the policy term, against which the coefficients are read.

    `rule` is its use of the ratio, or None if a fault would confuse the KL term's.
    """
    options, named = survey.options, {finding.name for finding in survey.findings}
    trial = survey.trials[0]
    for is_kl, declared, noun in ((False, options.entropy, "entropy"), (True, options.kl, "KL")):
        term = next((term for term in terms if bool(term.kl) == is_kl), None)
        size = 0.0 if term is None else term.size / (1 if term.in_reward else scale)
        if np.isnan(size) or (not is_kl and "entropy-of-taken-action" in named):
            continue
        text = f"The {noun} term has the coefficient {figure(size)}, and should have {declared:g}."
        slack, before = max(2e-3, 5 * survey.tolerance) * declared, len(survey.findings)
        if size < 0 < declared:
            survey.fault(f"flipped-{noun.lower()}-sign", text)
        if abs(abs(size) - declared) > slack:
            survey.fault("undeclared-term", text)
        if len(survey.findings) > before or (term and term.kl in _ESTIMATES):
            k1 = reference_k1(trial.calls) if is_kl else np.ones(len(trial.rewards))
            actual = term.kl.weights(trial.rollout, k1) if term and term.kl else k1
            survey.show(trial, declared * k1, size * actual, f"{noun} term's weight")
        if term and reading:
            survey.findings += _judge_aggregation(term.aggregation, reading.normalisation, noun)
        if term and term.kl in _ESTIMATES:
            k1 = np.array([0.5])
            weight = float(term.kl.weights(survey.rollout.of(k1, [True]), k1)[0])
            text = (
                f"It has {term.kl}. Where log π − ref_logp is 0.5, that weighs the score by "
                f"{figure(weight)}, and KL(π ‖ reference) needs 0.5. Its mean is the gradient of "
                f"{term.kl.gradient_of}."
            )
            published = term.kl == KL.K3 and options.expect == "grpo"
            survey.findings.append(Finding("kl-estimate-as-loss", text, practice=published))
    if rule and terms and not any(term.in_reward or np.isnan(term.size) for term in terms):
        _judge_when_stale(survey, terms, rule)


def _judge_aggregation(term: Normalisation, policy: Normalisation, noun: str) -> Iterator[Finding]:
    if (term.divisor, term.split) != (policy.divisor, policy.split):
        words = [
            "a constant" if each.divisor == "none" else each.divisor for each in (term, policy)
        ]
        text = f"The {noun} term is divided by {words[0]}, and the policy term by {words[1]}."
        yield Finding("wrong-regulariser", text)
    if term.discounted and not policy.discounted:
        text = f"The {noun} term is multiplied by γᵗ, and the policy term is not."
        yield Finding("wrong-regulariser", text)


def _judge_when_stale(survey: Survey, terms: list[Term], rule: RatioRule) -> None:
    """Away from a ratio of 1, a KL term may be weighed by the ratio, or clipped with it."""
    trial, kl = survey.trials[0], next((term for term in terms if term.kl), None)
    has_ratio = survey.options.level == "loss" and "old_logp" in survey.user.read
    if kl is None or kl.kl is None or not has_ratio:
        return
    ratios, k1 = np.resize(RATIOS[2:-3], len(trial.rewards)), reference_k1(trial.calls)
    stale = replace(trial, log_ratios=np.log(ratios), k1=k1)
    slopes = survey.unrewarded(stale) - sum(t.output(trial) for t in terms if t.kl is None)
    actual, factors = trial.on_score(slopes), -kl.size * kl.aggregation.factors(trial.rollout)
    shapes = [kl.kl.weights(trial.rollout, each) for each in (k1, k1 - np.log(ratios))]
    sound = [factors * s * f for s in shapes for f in (1, ratios, rule.factors(ratios, -s))]
    if not any(agree(actual, each, 30 * survey.tolerance) for each in sound):
        step = int(abs(actual - sound[0]).argmax())
        text = (
            f"At ratio {figure(ratios[step])} the KL term adds {figure(actual[step])} to the "
            f"weight, and should add {figure(sound[0][step])}, or that times the ratio."
        )
        survey.fault("wrong-regulariser", text)
