"""The sentences of a verdict: its target, its bias, and what was and was not tried."""

from typing import Any

import numpy as np

from tabpg.arrays import frozen
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.numbers import best_scale, figure, listed
from tabpg.checks.examination import Examination
from tabpg.checks.formulas.normalisation import Divisor, Scope
from tabpg.checks.formulas.objectives import Surrogate
from tabpg.checks.formulas.rollout import Rollout, total
from tabpg.checks.options import Options
from tabpg.checks.probes.expectation import Expectation, Measurement
from tabpg.checks.probes.survey import Survey

_NO_BIAS = 1e-6
_ONE_STEP_NAN = (
    "It gives NaN on one-step episodes, where a deviation is 0 or undefined. Those were set aside."
)


def expected(options: Options) -> str:
    if callable(options.expect):
        return f"the reference function {getattr(options.expect, '__name__', '')}".rstrip()
    return options.algorithm.title


def target(found: Examination) -> str:
    """What the function was held to, in the form that it was found to have."""
    options, reading, rule = found.survey.options, found.reading, found.rule
    text, limited = expected(options), any(p.has_time_limit for p in found.survey.probes)
    if reading and options.expect != "unbiased":
        form, own = reading.form, reading.normalisation
        if options.expect in ("n-step", "lambda-return") or "skipping" in form.title:
            text = form.title
        elif options.algorithm.is_loss:
            text += f", on {form.title}"
        if options.expect == "returns" and limited:
            text += f", {'with' if form.bootstraps else 'without'} a bootstrap at a time limit"
        if own.deviation == Scope.GROUP and options.algorithm.standardised:
            text += f", by the {'sample' if own.ddof else 'population'} deviation"
        if own.divisor != Divisor.NONE and own.divisor in options.algorithm.divisors:
            text += f", with each weight divided by {own.divisor}"
    clips = rule and rule.surrogate != Surrogate.ON_POLICY and not found.of_ratios
    if rule and clips and not options.algorithm.is_loss:
        text += f", with {rule.surrogate}"
    text += found.caps
    if reading and reading.normalisation.discounted and options.level == "advantages":
        text += "; its weights carry γᵗ themselves"
    if options.entropy:
        text += f", plus an entropy bonus of {options.entropy:g}"
    for term in (term for term in found.terms if term.kl and options.kl):
        assert term.kl is not None
        text += f", less {options.kl:g} times {term.kl.gradient_of} ({term.kl})"
    if options.expect == "unbiased" and found.mean and limited:
        later = (
            "the critic's value stands in for" if found.mean.target.form.bootstraps else "it omits"
        )
        text += f". Where a time limit cuts an episode, {later} the later rewards"
    return text


def method(found: Examination) -> str:
    mean, survey = found.mean, found.survey
    if mean is None or survey.options.expect != "unbiased":
        models = ", ".join(dict.fromkeys(probe.mdp.name or "the model" for probe in survey.probes))
        return (
            f"{'Exact' if found.exhaustive else 'Sampled'}: each step of {found.episodes:,} "
            f"episodes (models: {models}), under a deliberately wrong critic."
        )
    size, units = mean.design.size, sum(each.units for each in mean.measurements)
    what = f"{units:,} episodes" if size == 1 else f"{units:,} batches of K = {size}"
    models = ", ".join(dict.fromkeys(m.probe.mdp.name or "the model" for m in mean.measurements))
    if mean.exact:
        return f"Exact: its expectation over all {what} (models: {models}), under an exact critic."
    text = f"Sampled: {what} (models: {models}), paired with a reference under an exact critic."
    if mean.detectable and mean.detectable < 10:
        text += f" A bias below {percent(mean.detectable)} of the target could go unseen."
    return text


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 10 else "over 1,000%"


def figures(mean: Expectation | None) -> dict[str, Any]:
    """The mean, the gradient and their distance, on the model where that is largest."""
    if mean is None:
        return {}

    def on(measurement: Measurement) -> dict[str, Any]:
        tallies, probe = measurement.tallies, measurement.probe
        own = tallies[mean.target].u
        twins = [t for t in tallies if t.form is mean.target.form and t.discounted]
        gradient = tallies[twins[0]].r
        scale = mean.scale if mean.outcome != "biased" else max(best_scale(own, gradient), 0) or 1.0
        size = np.linalg.norm(gradient)
        bias = float(np.linalg.norm(own / scale - gradient) / size) if size else None
        if mean.outcome == "unbiased" and mean.target.discounted:
            bias = 0.0
        shape, added = probe.policy.shape, measurement.regularisers
        return {
            "model": probe.mdp.title,
            "mean": frozen((own + added).reshape(shape)),
            "gradient": frozen((gradient + added / scale).reshape(shape)),
            "bias": bias,
        }

    own_model = mean.design.arranger.options.mdp is not None
    measurements = sorted(
        mean.measurements[: 1 if own_model else None], key=lambda m: m.probe.has_time_limit
    )
    return max(map(on, measurements), key=lambda each: round(each["bias"] or 0, 6))


def bias_notes(found: Examination, bias: float | None, wrong: bool) -> list[str]:
    mean, options = found.mean, found.survey.options
    if mean is None or bias is None or mean.outcome == "inconclusive":
        return []
    if bias < _NO_BIAS:
        text = "Under an exact critic and at a ratio of 1, it has no bias on these whole episodes."
        return [text] if wrong else []
    size, where = mean.design.size, ""
    if size > 1:
        where = f" in {'groups' if size == options.group else 'batches'} of {size} episodes"
    text = (
        f"Its bias{where} is {'about' if not mean.exact else 'exactly'} {percent(bias)}: that is "
        "the distance from its mean, at the best scale, to the gradient."
    )
    if not wrong and found.reading and (reasons := _reasons(found.reading, options, mean)):
        published = f"{options.algorithm.title} as published" if options.algorithm.grouped else "It"
        text += f" {published} is biased because it {listed(reasons)}."
    if wrong and options.level == "loss":
        text += " That is of its weights on the score at a ratio of 1, which may miss the fault."
    if mean.design.whole_calls and not options.batch:
        text += " Pass batch= for your own size."
    return [text]


def _reasons(reading: Reading, options: Options, mean: Expectation) -> list[str]:
    own, reasons = reading.normalisation, []
    if own.standardises or own.whitened_mean != Scope.NONE:
        reasons.append("uses statistics of the sample")
    if own.divisor != Divisor.NONE:
        reasons.append(f"divides each weight by {own.divisor}")
    if own.dropped or any(each.name.endswith("dropped") for each in reading.findings):
        reasons.append("drops steps")
    discounts = any(each.probe.mdp.gamma < 1 for each in mean.measurements)
    if options.level != "advantages" and discounts and not (own.discounted or reading.form.whole):
        reasons.append("leaves out γᵗ")
    return reasons


def doubt(found: Examination) -> str:
    mean = found.mean
    if found.unmeasured:
        return (
            f"It is random or has a state, so {listed(found.unmeasured)} could not be measured. "
            "Check it with its state held still, and its random numbers fixed."
        )
    if mean and mean.exact:
        return (
            "Its own terms are so large that their rounding could hide a bias. Use a smaller "
            "baseline, or a tighter tolerance= if it works in float64 throughout."
        )
    if mean and mean.guessed:
        return (
            f"Its mean is near {mean.scale:.3g} times the target, and a sample can't tell that "
            "from a bias. Remove the factor, or raise n."
        )
    return "The sample is too small for the events that matter. Raise n, or use a smaller model."


def habits(found: Examination) -> list[str]:
    survey, reading, notes = found.survey, found.reading, []
    if not survey.options.tolerance and survey.is_imprecise:
        error = percent(5 * survey.tolerance)
        notes.append(f"It works in half precision, so an error below {error} could go unseen.")
    if not survey.repeatable:
        notes.append(
            "It gave different numbers for the same batch, so it is random or has a state."
        )
    if survey.user.nan_on_one_step:
        notes.append(_ONE_STEP_NAN)
    lam = survey.trials[0].lam
    own = reading.lam if reading and not reading.form.findings else None
    if own is not None and abs(own - lam) > 1e-3:
        notes.append(
            f"Its λ is {figure(own)} where the batch's is {lam:g}. Any λ passes by default."
        )
    return notes


def not_exercised(survey: Survey, found: Examination | None = None) -> tuple[str, ...]:
    options, rollout, read = survey.options, survey.rollout, survey.user.read
    limited = any(probe.has_time_limit for probe in survey.probes) and rollout.truncated.any()
    gammas, is_loss = set(rollout.gamma.tolist()), options.level == "loss"
    rule, reading = (found.rule, found.reading) if found else (None, None)
    on_policy = rule is not None and rule.surrogate == Surrogate.ON_POLICY
    clips = rule is not None and not on_policy and rule.surrogate != Surrogate.UNCLIPPED
    by_mean = options.expect == "unbiased" and not (reading and reading.exact)
    own_rewards = not (reading and reading.form.is_given)
    is_unmasked, is_detached = not (options.action_mask or options.continuous), not options.attached
    missed: dict[str, object]
    if options.group:
        missed = {"cut answers": not rollout.truncated.any(), "tied rewards": not _ties(rollout)}
    else:
        missed = {
            "time limits": not rollout.truncated.any(),
            "time limits, as nothing lies beyond the horizon (give a max_steps below it)": (
                rollout.truncated.any() and not limited
            ),
            "steps with both flags": limited and not (rollout.truncated & rollout.terminated).any(),
            "rows cut mid-episode": own_rewards and not rollout.edge.any(),
            "resets inside a row (layout='packed')": (
                own_rewards and options.layout in ("padded", "episode")
            ),
        }
    missed |= {
        "several rows in one call": options.layout == "packed" and not survey.arranger.fills_rows,
        "masks with holes (holes=True)": not options.holes,
        f"any gamma but {min(gammas):g}": len(gammas) == 1,
        "a wrong critic (name the formula with expect=)": by_mean and "values" in read,
        f"an n above {rollout.t.max()}": options.expect == "n-step",
        "stale data, with ratios other than 1 (off_policy=True)": (
            (on_policy and is_loss) or ("logp" in read and not is_loss and not options.off_policy)
        ),
        "ratios other than 1": is_loss and found and rule is None and not found.faults,
        "the clip's exact range (clip=)": clips and not options.clip,
        "illegal actions (action_mask=True)": is_loss and is_unmasked,
        "attached advantages, and a critic's loss (attached=True)": is_loss and is_detached,
    }
    return (*(text for text, held in missed.items() if held), *survey.missed)


def _ties(rollout: Rollout) -> bool:
    assert rollout.group is not None
    returns = total(rollout.episode, rollout.rewards)
    first = returns[np.unique(rollout.group, return_index=True)[1]][rollout.group]
    return bool((total(rollout.group, returns != first) == 0).any())
