"""From a function to its verdict."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from tabpg.checks import hints, wording
from tabpg.checks.calling import CheckedFunction
from tabpg.checks.diagnosis.findings import DROPPED_DISCOUNT, GENERAL, UNEXPLAINED, Finding
from tabpg.checks.examination import Examination, named_scales
from tabpg.checks.experiments.reference import compare_with_reference
from tabpg.checks.failing_episode import smallest_failure
from tabpg.checks.options import Options
from tabpg.checks.probes.survey import Survey
from tabpg.checks.signatures import name_of, require_arguments
from tabpg.checks.verdict import Verdict
from tabpg.episodes.user_function import FunctionError

_MAX_RETRIES = 2
# Sound code shows these when it is given a layout that it was not written for.
_OF_LAYOUT = frozenset({*GENERAL, "bootstrap-from-padding"})


def check(function: Callable[..., Any], options: Options) -> Verdict:
    name = name_of(function)
    for each in (function, options.expect):
        if callable(each):
            require_arguments(each, options.level)
    user = CheckedFunction(function, options)
    # 0/0 in padding is the function's own business. NaN that matters is reported.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        verdict, constants = _judge(name, user)
        notes = _other_keywords(verdict, user, constants)
    return replace(verdict, notes=(*verdict.notes, *notes), mutated=tuple(sorted(user.mutated)))


def invalid(name: str, options: Options, failure: FunctionError) -> Verdict:
    notes = [str(failure)]
    if options.backend == "numpy" and "numpy.ndarray" in str(failure.error):
        notes.append("It was given NumPy arrays. For others, pass backend='torch' or 'jax'.")
    target, error = wording.expected(options), failure.error
    return Verdict(
        name, "invalid", target, error=error, traceback=failure.traceback, notes=tuple(notes)
    )


def conclude(
    name: str,
    options: Options,
    target: str,
    findings: list[Finding],
    scale: float,
    scales: dict[str, float],
    tolerance: float,
    **fields: Any,
) -> Verdict:
    """The verdict on these findings, once the constant factor is named and held to `scale=`."""
    close = (text for text, value in scales.items() if abs(scale / value - 1) <= 5 * tolerance)
    scale = 1.0 if abs(scale - 1) <= 3 * tolerance else scale
    named = None if scale == 1 else next(close, None)
    if named and tolerance < 1e-4:
        scale = float(scales[named])
    pinned = scales.get(options.scale, np.nan) if isinstance(options.scale, str) else options.scale
    if (
        pinned
        and not abs(scale / pinned - 1) <= 5 * tolerance
        and all(f.practice or f.name in options.allow for f in findings)
    ):
        wanted = options.scale if isinstance(options.scale, str) else f"{pinned:g}"
        factor = f"{scale:.6g} = {named}" if named else f"{scale:.6g}"
        text = f"Each weight is {factor} times the formula's, and should be {wanted} times it."
        findings = [*findings, Finding("wrong-scale", text)]
    allow = (*options.allow, DROPPED_DISCOUNT)
    verdict = Verdict.of(name, target, findings, allow, options.strict, scale, **fields)
    if (
        verdict.ok
        and verdict.variants == (DROPPED_DISCOUNT,)
        and scale != 1
        and options.level == "loss"
    ):
        verdict = replace(verdict, status="scaled")
    return replace(verdict, scale_name=named, episode=None, remarks=()) if verdict.ok else verdict


def _judge(name: str, user: CheckedFunction) -> tuple[Verdict, dict[str, float]]:
    """The verdict, and any γ and λ that the function was measured to have of its own."""
    try:
        survey = Survey(user)
        found = Examination(survey, named_scales(survey, survey.options.group or 1))
        if callable(survey.options.expect):
            found.episodes = sum(len(trial.calls.lengths) for trial in survey.trials)
            found.scale = abs(compare_with_reference(survey))
        else:
            found.run()
        verdict = _verdict(name, found)
    except FunctionError as failure:
        return invalid(name, user.options, failure), {}
    return verdict, hints.own_constants(found.reading)


def _verdict(name: str, found: Examination) -> Verdict:
    survey, options, mean = found.survey, found.survey.options, found.mean
    findings, by_mean = survey.findings, options.expect == "unbiased" and mean is not None
    faults = found.faults
    if faults and not callable(options.expect) and (hint := hints.published(found)):
        found.remarks.append(hint)
    figures = wording.figures(mean)
    notes = [*survey.notes, *wording.habits(found)]
    notes += wording.bias_notes(found, figures.get("bias"), bool(faults))
    verdict = conclude(
        name,
        options,
        wording.target(found),
        findings,
        found.scale,
        found.scales | (named_scales(survey, mean.design.size) if mean and by_mean else {}),
        survey.tolerance,
        exact=mean.exact if mean and by_mean else found.exhaustive,
        method=wording.method(found),
        remarks=tuple(found.remarks),
        episode=smallest_failure(survey.shown, survey.tolerance),
        notes=tuple(notes),
        not_exercised=wording.not_exercised(survey, None if callable(options.expect) else found),
        **figures,
    )
    if survey.user.nan_on_one_step and set(verdict.causes) <= {UNEXPLAINED}:
        return replace(
            verdict, status="invalid", causes=(), findings=(), scale=None, scale_name=None
        )
    if verdict.ok and (found.unsure or found.unmeasured):
        notes.insert(0, wording.doubt(found))
        return replace(
            verdict, status="inconclusive", scale=None, scale_name=None, notes=tuple(notes)
        )
    return verdict


def _other_keywords(
    verdict: Verdict, user: CheckedFunction, constants: dict[str, float]
) -> list[str]:
    """A note of other keywords under which the whole check passes, or names the fault."""
    if callable(user.options.expect):
        return []
    raised = verdict.error is not None
    tries: Iterable[dict[str, Any]] = [constants] if constants else []
    if raised or _OF_LAYOUT & set(verdict.causes):
        tries = chain(tries, hints.other_layouts(user, raised))
    for changes in islice(tries, _MAX_RETRIES):
        retried = CheckedFunction(user.function, replace(user.options, **changes))
        again, keywords = _judge(verdict.name, retried)[0], hints.spelled(changes)
        advice = "Pass that if it is what your code is written for."
        if changes.get("layout") in ("padded", "episode"):
            advice += " That layout has no resets inside a row, so it would hide a fault at one."
        if again.ok:
            return [f"It passes with {keywords}. {advice}"]
        if again.causes and not _OF_LAYOUT & set(again.causes):
            return [f"With {keywords}, its fault is known: {', '.join(again.causes)}. {advice}"]
    return []
