"""From what a function did to its verdict."""

import dataclasses
import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from tabpg.arrays import frozen
from tabpg.checks import wording
from tabpg.checks.examination import Examination
from tabpg.checks.expectation import Finding, unseen_events
from tabpg.checks.faults import BATCH_STATISTICS, LEAKS, UNEXPLAINED
from tabpg.checks.matching import Match, Matcher
from tabpg.checks.options import DEFAULT_GROUP, Options
from tabpg.checks.readings import readings
from tabpg.checks.ruling import Ruling, best_match, rule
from tabpg.checks.signatures import require_arguments
from tabpg.checks.slips import likely_changes, spelled
from tabpg.checks.subject import TOLERANCE, InvalidError, Run, Subject
from tabpg.checks.survey import uses_group_ids
from tabpg.checks.verdict import Verdict
from tabpg.errors import EstimatorError

_MAX_RETRIES = 2


def check(function: Callable[..., Any], options: Options) -> Verdict:
    name = name_of(function)
    require_arguments(function, options.level)
    subject = Subject(function, options)
    # 0/0 in padding is the function's own business. NaN that matters is reported.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        verdict = _judge(name, subject)
        raised = verdict.error is not None
        slip = _slip(name, subject, raised) if raised or UNEXPLAINED in verdict.causes else []
    notes, mutated = (*verdict.notes, *slip), tuple(sorted(subject.mutated))
    return dataclasses.replace(verdict, notes=notes, mutated=mutated)


def _judge(name: str, subject: Subject) -> Verdict:
    try:
        return _verdict(name, *_examine(subject))
    except InvalidError as failure:
        return invalid(name, subject.options, failure)


def _slip(name: str, subject: Subject, raised: bool) -> list[str]:
    """A note of other keywords under which the whole check passes, or names the fault."""
    for changes in islice(likely_changes(subject, raised), _MAX_RETRIES):
        options = dataclasses.replace(subject.options, **changes)
        verdict, keywords = _judge(name, Subject(subject.function, options)), spelled(changes)
        advice = "Pass that if it is what your code is written for."
        if changes.get("layout") in ("padded", "episode"):
            advice += " That layout has no resets inside a row, so it would hide a fault at one."
        if verdict.ok:
            return [f"It passes with {keywords}. {advice}"]
        if verdict.causes and UNEXPLAINED not in verdict.causes:
            return [f"With {keywords}, its fault is known: {', '.join(verdict.causes)}. {advice}"]
    return []


def name_of(function: Any) -> str:
    if not callable(function):
        raise EstimatorError(f"The first argument is a {type(function).__name__}. Give a function.")
    return str(getattr(function, "__name__", type(function).__name__))


def invalid(name: str, options: Options, failure: InvalidError) -> Verdict:
    notes = [str(failure)]
    if options.backend == "numpy" and "numpy.ndarray" in str(failure.error):
        notes.append("It was given NumPy arrays. For others, pass backend='torch' or 'jax'.")
    return Verdict(
        name,
        "invalid",
        wording.target(options, None, False),
        error=failure.error,
        traceback=failure.traceback,
        notes=tuple(notes),
    )


def _examine(subject: Subject) -> tuple[Examination, list[str]]:
    """A function that turns out to need groups is given them."""
    options = subject.options
    may_group = not options.group and options.layout in ("padded", "flat") and not options.max_steps
    may_group = may_group and not (options.batch or DEFAULT_GROUP) % DEFAULT_GROUP
    examination = Examination(subject)
    if not may_group or not uses_group_ids(subject, examination.runs[0]):
        return examination, []
    subject.options = dataclasses.replace(options, group=DEFAULT_GROUP)
    note = (
        f"It uses group_ids, so it was given groups of {DEFAULT_GROUP}. Pass group= for your size."
    )
    return Examination(subject), [note]


def _verdict(name: str, examination: Examination, notes: list[str]) -> Verdict:
    options, subject, runs = examination.options, examination.subject, examination.runs
    finding: Finding | None = None
    scales, size = examination.scales(), options.group or 1
    if options.expect == "unbiased":
        finding = examination.expectation()
        passed = Match(finding.formula, finding.scale) if finding.outcome == "unbiased" else None
        exact, method = finding.exact, wording.expectation_method(finding)
        unsure = finding.outcome == "inconclusive"
        if passed:
            scales, size = examination.scales(examination.design), examination.design.size
    else:
        runs, passed, exact, method, unsure = _compare(examination)
        if options.expect != "ppo" and examination.habits.separable and exact:
            finding = _cheap_expectation(examination)
    matcher = Matcher(runs, options, subject.tolerance)
    ruling = rule(matcher, passed, examination)
    # A known fault settles a doubtful scale, but not a sample that saw no bias at all.
    settled = finding and finding.guessed and ruling.causes != (UNEXPLAINED,)
    if unsure and not settled:
        notes = [_doubt(finding), *notes]
        if ruling.causes and UNEXPLAINED not in ruling.causes:
            notes.append(f"Its numbers are those of a known fault: {', '.join(ruling.causes)}.")
        ruling = Ruling("inconclusive", ruling.match)
    trials = [run.trial for run in runs]
    verdict = ruling.verdict(name, matcher, scales, size)
    return dataclasses.replace(
        verdict,
        exact=exact,
        method=method,
        notes=(
            *verdict.notes,
            *notes,
            *_habits(examination, verdict),
            *_bias(finding, verdict, options),
        ),
        not_exercised=wording.not_exercised(options, trials, subject.read, finding),
        **_figures(finding, verdict),
    )


def _compare(examination: Examination) -> tuple[list[Run], Match | None, bool, str, bool]:
    """The runs, the reading that fits, whether that is exact, the method, and if it is in doubt."""
    options, subject, runs = examination.options, examination.subject, examination.runs
    formulas = readings(options)
    passed = best_match(Matcher(runs, options, subject.tolerance).matches(formulas))
    episodes, exact = sum(len(run.trial.steps.lengths) for run in runs), True
    if passed and options.mdp is not None:
        trials, exact = examination.further_trials()
        for trial in trials:
            both = [*runs, subject.run(trial)]
            matches = Matcher(both, options, subject.tolerance).matches(formulas)
            formulas, passed = [match.formula for match in matches], best_match(matches)
            episodes += len(trial.steps.lengths)
            if not passed:
                runs, exact = both, True
                break
    models = ", ".join(dict.fromkeys(p.mdp.name or "the model" for p in examination.probes))
    method = (
        f"{'Exact' if exact else 'Sampled'}: each step of {episodes:,} episodes "
        f"(models: {models}), under a deliberately wrong critic."
    )
    unsure = not exact and unseen_events(examination.probes[0], episodes)[0] == "inconclusive"
    return runs, passed, exact, method, unsure


def _cheap_expectation(examination: Examination) -> Finding | None:
    """Beside a formula the expectation only informs, so it is not worth a sample or many calls."""
    design = examination.design
    if examination.options.mdp is not None:
        return examination.expectation() if design.affordable(examination.probes, 1) else None
    return None if design.size > 16 or design.ordered else examination.expectation()


def _doubt(finding: Finding | None) -> str:
    if finding and finding.exact:
        return (
            "Its own terms are so large that their rounding could hide a bias. Use a smaller "
            "baseline, or a tighter tolerance= if it works in float64 throughout."
        )
    if finding and finding.guessed:
        return (
            f"Its mean is near {finding.scale:.3g} times the target, and a sample can't tell that "
            "from a bias. Remove the factor, or raise n."
        )
    return "The sample is too small for the events that matter. Raise n, or use a smaller model."


def _habits(examination: Examination, verdict: Verdict) -> list[str]:
    habits, options = examination.habits, examination.options
    notes = []
    if examination.bench.one_group:
        notes.append(
            "It treats its whole batch as one group, so it was called with one prompt at a time. "
            "The verdict does not hold for a batch of several."
        )
    if not options.tolerance and examination.subject.tolerance > TOLERANCE:
        error = wording.percent(5 * examination.subject.tolerance)
        notes.append(f"It works in half precision, so an error below {error} could go unseen.")
    if not habits.repeatable:
        notes.append(
            "It gave different numbers for the same batch, so it is random or has a state."
        )
    elif not habits.separable:
        notes.append(_coupling(options, verdict))
    return notes


def _coupling(options: Options, verdict: Verdict) -> str:
    """Why one episode's numbers depend on another's: by design, or as the fault itself."""
    faults = {*verdict.causes, *verdict.variants}
    if not faults & BATCH_STATISTICS:
        opening = "One episode's output depends on another: values leak across an episode boundary"
        if faults & LEAKS:
            return f"{opening}."
        if UNEXPLAINED in faults and options.expect in ("gae", "returns"):
            return f"{opening}, or it uses a statistic of the batch."
    advice = "" if options.batch else ", so its mean depends on the size. Pass batch= for yours"
    return f"It couples the {'groups' if options.group else 'episodes'} of a batch{advice}."


def _bias(finding: Finding | None, verdict: Verdict, options: Options) -> list[str]:
    if finding is None or finding.outcome == "inconclusive":
        return []
    if finding.outcome == "unbiased":
        hidden = verdict.status == "wrong" and options.expect != "unbiased"
        return ["Under an exact critic its weights have no bias."] * hidden
    if abs(finding.cosine) < 1e-9:
        return ["Its expectation has nothing of the gradient in it."]
    scaled = "even at the best scale " * (finding.cosine > 0)
    return [
        f"Its expectation is {'about ' * (not finding.exact)}{wording.percent(finding.distance)} "
        f"from the nearest gradient, {scaled}(cosine {finding.cosine:.6g}).".replace(", (", " (")
    ]


def _figures(finding: Finding | None, verdict: Verdict) -> dict[str, Any]:
    if finding is None:
        return {}
    first = finding.measurements[0]
    gradient = first.probe.setting.truth.gradient
    mean = frozen(first.tallies[finding.formula].u.reshape(gradient.shape))
    size = np.linalg.norm(gradient)
    bias = float(np.linalg.norm(mean / (verdict.scale or 1) - gradient) / size) if size else None
    return {"model": first.probe.mdp.title, "mean": mean, "gradient": gradient, "bias": bias}
