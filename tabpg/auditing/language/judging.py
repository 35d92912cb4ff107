"""From a recording to findings: first the positions, then the forward passes, then the weights.

Each step needs the earlier ones to be sound, so a later fault may show only once they are fixed.
"""

from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from tabpg.auditing.language import bias, forward, naming, scores, tree
from tabpg.auditing.language.advantages import Measurements, Still
from tabpg.auditing.language.movement import Moved, Penalty
from tabpg.auditing.language.recording import Stage, Transcript
from tabpg.auditing.report import Report, Unseen
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import figure, listed
from tabpg.checks.formulas.algorithms import Algorithm
from tabpg.checks.formulas.normalisation import Divisor, Drop, Scope
from tabpg.checks.formulas.objectives import KL
from tabpg.checks.formulas.rollout import total

Rewards = dict[tuple[str, str], float]
_EXACT_TERMS = {scores.EXACT_KL: KL.K2.weights, scores.FORWARD_KL: KL.K3.weights}
_UNNAMED = ("wrong-ratio-weight", "wrong-regulariser")
_AGGREGATIONS = {
    Divisor.NONE: "a sum over each answer's tokens",
    Divisor.LENGTH: "a mean over each answer's tokens",
    Divisor.GROUP: "a mean over each group's tokens",
    Divisor.BATCH: "a mean over the batch's tokens",
    Divisor.MICRO_BATCH: "a mean over each micro-batch's tokens",
}


def judge(seen: Transcript, rewards: Rewards, expect: Algorithm | None, report: Report) -> None:
    """Fill in the report. It raises `Unseen` where it can go no further."""
    if evidence := _measure(seen, rewards, report):
        _judge_weights(evidence, expect, report)


def _measure(seen: Transcript, rewards: Rewards, report: Report) -> Measurements | None:
    if not all(np.isfinite(row.gradient).all() for row in seen.rows):
        text = (
            "The gradient is NaN or infinite. The usual cause is a division by the standard "
            "deviation of a group whose rewards tie, with no ε, or by a count of 0 tokens, as "
            "when the end token is masked."
        )
        report.fault("not-finite", text)
        return None
    sampler = forward.judge_sampler(seen)
    report.findings += sampler.findings
    if seen.stray:
        report.findings.append(_unrewarded(len(seen.stray), len(seen.stray) + len(seen.rows)))
        return None
    sampled, trained = scores.tabulate(seen, rewards, sampler.versions)
    firsts = np.flatnonzero(np.isin(sampled.answer, sampled.answer[trained.index]))
    old = np.array(seen.tables)[sampled.version[firsts], sampled.node[firsts]]
    if abs(trained.gradient[np.array(seen.stages)[trained.version] == Stage.STILL]).max() < 5e-8:
        text = (
            "The rewards give no gradient at any token. The advantages are all zero, as when a "
            "broadcast averages them or a group has one answer, or else the ratio's old "
            "log-probabilities are not detached, and cancel the new ones."
        )
        greedy = forward.judge_frequencies(log_softmax(old, axis=1), sampled.action[firsts])
        report.findings += (
            greedy if greedy and not sampler.versions else [Finding("no-gradient", text)]
        )
        return None
    misplaced = list(scores.judge_positions(seen))
    is_scored = abs(trained.gradient).max(axis=1) > 0
    places = [(p, p.source.version) for p, s in zip(trained.places, is_scored, strict=True) if s]
    report.findings += [*misplaced, *forward.judge_passes(seen, places, "scoring")]
    if any(each.name == "logits-off-by-one" for each in misplaced):
        return None
    split = scores.split_gradient(seen, sampled, trained, sampler.temperature or 1.0)
    _excuse_truncation(seen, sampler, trained, report)
    if split is None:
        report.findings.append(scores.explain_score(sampled, trained))
        return None
    report.found["temperature"] = round(split.temperature, 3)
    if (
        sampler.temperature
        and abs(split.temperature / sampler.temperature - 1) > 0.003 + seen.tolerance
    ):
        text = (
            f"It samples at temperature {sampler.temperature:.3g}, and scores at "
            f"{split.temperature:.3g}."
        )
        report.fault("temperature-mismatch", text)
    if not sampler.versions:
        report.not_exercised.append(
            "the sampler's probabilities, as it makes no call of torch.multinomial that could be "
            f"read (only the frequencies of {len(firsts)} tokens were tested)"
        )
    if not report.findings:
        logp = log_softmax(old / split.temperature, axis=1)
        report.findings += forward.judge_frequencies(logp, sampled.action[firsts])
    if any(
        seen.answers[i].version > sampler.versions.get(seen.answers[i].call, np.inf)
        and seen.stages[seen.answers[i].version] > Stage.STILL
        for i in np.unique(sampled.answer)
    ):
        text = (
            "The sampler is a copy whose weights lag the policy's. See that it is ever refreshed."
        )
        report.practice("stale-sampler", text)
    return Measurements(seen, rewards, sampled, trained, split)


def _unrewarded(count: int, among: int) -> Finding:
    text = (
        f"{count} of {among} sequences in the loss are no prompt and completion that the reward "
        "was given. Prompts and completions are paired in another order, a prompt is cut short, or "
        "the completion's text runs past its end token."
    )
    return Finding("trained-on-other-tokens", text)


def _excuse_truncation(
    seen: Transcript, sampler: forward.SamplerReading, trained: scores.Trained, report: Report
) -> None:
    """The scorer may cut off the same tokens as the sampler, and then has no gradient there."""
    if sampler.kept is None:
        return
    direct = [row for row in seen.rows if row.source.is_direct]
    counts = [np.count_nonzero(row.gradient, axis=1).max() for row in direct]
    gradient = abs(trained.gradient[trained.gradient.any(axis=1)])
    cuts_answers = (gradient < 1e-5 * gradient.max(axis=1, keepdims=True)).any(axis=1).mean() > 0.2
    if cuts_answers or 0 < max(counts, default=0) <= sampler.kept < tree.VOCABULARY:
        report.withdraw("sampler-truncated")
    if cuts_answers:
        raise Unseen("The scorer truncates its softmax too. Audit it with no top-k or top-p.")


def _judge_weights(evidence: Measurements, expect: Algorithm | None, report: Report) -> None:
    seen = evidence.seen
    is_sound = not report.faults
    if seen.has_critic:
        raise Unseen("It trains a critic, so its advantages and its ratios are not judged.")
    if "dropout" in report.faults:
        return  # Its noise is in every ratio, so no formula would fit.
    still = Still(evidence)
    if not still.fits:
        if Drop.TERMINATED in still.dropped:
            report.fault("end-token-masked", "The end token has weight 0.")
        if is_sound:
            is_scattered = seen.scattered > 0.05 * len(seen.rows)
            scattered = [_unrewarded(seen.scattered, len(seen.rows))] if is_scattered else []
            report.findings += scattered or forward.judge_unscored_passes(seen) or still.findings
        return
    found = naming.scaled(still)
    report.findings += naming.departures(still, found, expect)
    moved = Moved(still, found.fit, found.unit)
    if not (still.is_masked or report.faults & forward.FAULTS.keys()):
        moved.find_penalty()
        if moved.saw_penalty:
            moved.find_rule(naming.accepted_ratios(found, expect))
    if not moved.saw_penalty or (moved.penalty and moved.penalty.in_reward):
        still.findings[:] = [each for each in still.findings if each.name != "tied-groups-weighted"]
    report.findings += still.findings
    if moved.findings and any(each.name == "stale-sampler" for each in report.findings):
        text = (
            "The sampler is a copy with older weights than the policy's, and the loss does not "
            "correct for that. Sample from the policy, or take the ratio against that copy."
        )
        report.withdraw("stale-sampler")
        moved.findings = [Finding("stale-sampler", text)]
    unnamed = [each for each in moved.findings if each.name in _UNNAMED]
    if unnamed and not is_sound:  # It may follow from the earlier fault, and it may not.
        report.doubts.append(f"An allowed fault may or may not explain this: {unnamed[0].text}")
        report.findings += [each for each in moved.findings if each not in unnamed]
    else:
        report.findings += (unnamed and forward.judge_unscored_passes(seen)) or moved.findings
    if expect and moved.surrogate and moved.rule is None:
        report.fault("other-algorithm", f"It uses {moved.surrogate}, and {expect.title} has none.")
    penalty = _exact_terms(evidence, found, report) or moved.penalty
    algorithm = naming.recognised(found, moved.rule.surrogate if moved.rule else None)
    _describe(algorithm, found, moved, penalty, report)
    _list_unreached(still, found, moved, report)
    steps, size = evidence.trained.rollout, found.fit.advantage.group_size
    groups = max(1, round(float(np.median(total(steps.batch, steps.starts))) / size))
    report.fields["scale"] = found.factor
    if is_sound and not (
        moved.findings or found.fit.advantage.mixed or still.findings or found.unit < 0
    ):
        report.fields["estimator"] = naming.estimator(found, groups)
        baseline = 0.0 if moved.has_baseline else -moved.offset / found.unit
        formula = bias.Formula(found.normalisation, size, groups, found.gain, baseline, penalty)
        _state_bias(evidence, formula, report)


def _exact_terms(evidence: Measurements, found: naming.Scaled, report: Report) -> Penalty | None:
    """The entropy bonus, and a KL that is summed over the vocabulary."""
    penalty, has_moved = None, ~evidence.at_stage(Stage.STILL)
    for name, column in evidence.split.terms.items():
        used = evidence.trained.is_certain & (has_moved | (name == scores.ENTROPY))
        size = column[used].sum() / (abs(found.unit) * found.fit.aggregation.factors[used].sum())
        if name == scores.ENTROPY:
            report.found["entropy"] = float(f"{size:.3g}")
            if size < 0:
                text = f"The entropy has the coefficient {figure(size)}, whose sign lowers it."
                report.fault("flipped-entropy-sign", text)
            continue
        penalty = Penalty(f"{name}, summed over the vocabulary", -size, _EXACT_TERMS[name])
        if size > 0:
            text = f"The KL term has the coefficient {figure(-size)}, whose sign raises it."
            report.fault("flipped-kl-sign", text)
    return penalty


def _describe(
    algorithm: Algorithm,
    found: naming.Scaled,
    moved: Moved,
    penalty: Penalty | None,
    report: Report,
) -> None:
    how, advantage = found.normalisation, found.fit.advantage
    name, title = algorithm.name, algorithm.title
    if name == "gspo" and how.divisor == Divisor.NONE:
        name, title = "luspo", "LUSPO"
    elif name == "dapo" and how.divisor == Divisor.MICRO_BATCH:
        name, title = "bnpo", "BNPO"
    elif name == "grpo" and how.divisor == Divisor.NONE:
        title = "GRPO with Dr. GRPO's loss"
    elif moved.surrogate and moved.rule is None:
        title = moved.surrogate.partition("'")[0]
        name = title.lower()
    baselines = {
        Scope.GROUP: "the group's mean",
        Scope.NONE: "a constant" if moved.offset else "none",
    }
    baseline = baselines.get(how.baseline, f"the mean over {how.baseline}")
    if found.gain > 1:
        baseline = "the mean of the rest of the group (leave-one-out)"
    elif advantage.greedy is not None:
        name, title, baseline = "remax", "ReMax", "the greedy answer's reward"
    scopes = [scope for scope in (how.deviation, how.whitened_deviation) if scope != Scope.NONE]
    owners = ["the group's" if scope == Scope.GROUP else "the batch's" for scope in scopes]
    deviation = (
        f"{listed(owners)} {('population', 'sample')[how.ddof]} deviation" if scopes else "none"
    )
    report.found = (
        {
            "algorithm": name,
            "group": advantage.group_size,
            "baseline": baseline,
            "deviation": deviation,
            "aggregation": _AGGREGATIONS[how.divisor],
            "ratio": moved.surrogate and str(moved.surrogate),
            "clip": None,
            "kl": float(f"{penalty.beta:.3g}") if penalty else 0.0 if moved.saw_penalty else None,
            "kl_estimator": penalty and penalty.name.replace("episode", "answer"),
            "entropy": None if moved.still.evidence.seen.is_half else 0.0,
        }
        | report.found
        | moved.constants
    )
    shown = report.found
    parts = [f"{key}: {shown[key]}" for key in ("baseline", "deviation", "aggregation")]
    if moved.surrogate:
        constants = ", ".join(f"{key} {value:g}" for key, value in moved.constants.items())
        parts.append(f"ratio: {moved.surrogate}" + (f" ({constants})" if constants else ""))
    if penalty:
        parts.append(f"KL term: {shown['kl']:g} × {shown['kl_estimator']}")
    parts += [f"{key}: {shown[key]:g}" for key in ("entropy", "temperature") if shown[key]]
    grouped = f" on groups of {advantage.group_size}" if algorithm.grouped else ""
    report.description = f"{title}{grouped}, with {'; '.join(parts)}"


def _list_unreached(still: Still, found: naming.Scaled, moved: Moved, report: Report) -> None:
    steps, at = still.evidence.trained.rollout, still.evidence.trained.index
    reached = {
        "a KL term": moved.saw_penalty,
        "a ratio other than 1, and so the clip": moved.surrogate or moved.findings,
        "an entropy or KL term that half precision hides": not still.evidence.seen.is_half,
        "accumulation over micro-batches": still.evidence.trained.forward.max() > steps.batch.max(),
        "left padding": any(place.span.first for place in still.evidence.trained.places),
        "a group whose rewards tie": found.fit.advantage.is_tied[at].any(),
        "a batch with several prompts": (
            total(steps.batch, steps.starts).max() > found.fit.advantage.group_size
        ),
    }
    report.not_exercised += [what for what, is_reached in reached.items() if not is_reached]


def _state_bias(evidence: Measurements, formula: bias.Formula, report: Report) -> None:
    seen, how, penalty = evidence.seen, formula.normalisation, formula.penalty
    is_known = how.whitened_deviation == Scope.NONE and how.baseline != Scope.GROUP_STEPS
    if not is_known or set(how.dropped) - {Drop.CUT_EPISODE} or how.divisor == Divisor.MICRO_BATCH:
        return
    is_linear = how.divisor in (Divisor.NONE, Divisor.LENGTH) and not how.standardises
    version, where = 0, "at the reference"
    if penalty and (is_linear or not penalty.in_reward) and Stage.APART in seen.stages:
        version, where = seen.stages.index(Stage.APART), "away from the reference"
    size = min(formula.size, bias.MAX_GROUP)
    groups = formula.groups if how.divisor == Divisor.BATCH else 1
    logits, reference = np.array(seen.tables)[[version, 0]] / evidence.split.temperature
    formula = replace(formula, size=size, groups=groups)
    mean, gradient = bias.expectation(formula, logits, reference, evidence.rewards, seen.limit)
    nearest = mean * max(float(np.vdot(mean, gradient)), 0) / np.vdot(mean, mean)
    share = float(np.linalg.norm(nearest - gradient) / np.linalg.norm(gradient))
    report.fields |= {"model": "token-tree", "mean": mean, "gradient": gradient, "bias": share}
    goal = "the gradient of the reward"
    if penalty:
        goal += f" less {penalty.beta:.3g} × KL(π ‖ reference) over whole answers"
    text = f"its bias is {share:.1%} of {goal}" if share > 1e-4 else f"it is unbiased for {goal}"
    notes = []
    if size < formula.size or size == bias.MAX_GROUP:
        notes.append(f"for groups of {size}")
    if {how.baseline, how.deviation} - {Scope.NONE, Scope.GROUP}:
        notes.append("with the batch's statistics at their limit")
    report.notes.append(
        f"On the task's token tree, {', '.join([where, *notes])}, {text}, up to a constant factor."
    )
