"""Holding a function to the user's own reference function, on the same calls."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.calling import CheckedFunction
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import agree, figure, multiple
from tabpg.checks.experiments.extremes import SLACK
from tabpg.checks.experiments.impulses import explain
from tabpg.checks.experiments.ratios import stale_trials
from tabpg.checks.experiments.regularisers import reference_k1
from tabpg.checks.experiments.ties import close_rewards
from tabpg.checks.probes import extremes
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.user_function import FunctionError
from tabpg.errors import EstimatorError
from tabpg.estimators.custom import BACKENDS

_QUANTITIES = {"weights": "weight", "slopes": "weight", "targets": "value target"}


def compare_with_reference(survey: Survey) -> float:
    """Record the first difference, and give the constant between the two functions."""
    assert callable(survey.options.expect)
    # The plain version of a function is often written for another framework.
    backends = [survey.user.backend, "numpy", *(name for name in BACKENDS if name in sys.modules)]
    failures = []
    for backend in dict.fromkeys(backends):
        if backend != "numpy" or not survey.options.attached:
            options = replace(survey.options, backend=backend)
            try:
                return _compare(survey, CheckedFunction(survey.options.expect, options))
            except _ReferenceFailed as failure:
                failures.append(failure)
    raise EstimatorError(f"The reference function in expect failed. {failures[0]}") from failures[0]


class _ReferenceFailed(Exception):
    pass


class _Situation(NamedTuple):
    """Calls to compare the functions on, and what a difference that only they show is."""

    trial: Trial
    opening: str = ""
    cause: str = "wrong-score"
    tolerance: float = 0.0


def _situations(survey: Survey) -> Iterator[_Situation]:
    first = survey.trials[0]
    yield from map(_Situation, [*survey.trials, *survey.draws()[:2]])
    if survey.measurable:
        for _, stale in stale_trials(survey):
            yield _Situation(stale, "At ratios other than 1, ", "wrong-ratio-weight")
        for ratio in () if survey.is_imprecise else extremes.FAR_RATIOS:
            far, opening = extremes.with_ratio(stale, ratio), f"At a ratio of {ratio:g}, "
            yield _Situation(far, opening, "wrong-ratio-weight", SLACK)
        away = replace(first, k1=reference_k1(first.calls))
        yield _Situation(away, "Away from the reference policy, ", "wrong-regulariser")
    if not survey.is_imprecise:
        yield _Situation(extremes.with_zeros(first), "Given zeros, ", "not-linear", SLACK)
        for sign in (1, -1):
            trial = extremes.with_outliers(first, sign)
            yield _Situation(trial, "Given outliers, ", "not-linear", SLACK)
        if survey.measurable and survey.options.level != "advantages":
            trial = extremes.with_sharp_policy(first)
            yield _Situation(trial, "Under a sharp policy, ", "wrong-score", SLACK)
    if survey.has_offset:
        yield _Situation(first.times(0), "With every advantage at 0, ", "wrong-regulariser")
    if survey.options.group:
        opening = "Where a group's rewards nearly tie, "
        yield _Situation(close_rewards(first)[0], opening, "close-rewards-distorted", 0.05)


def _compare(survey: Survey, theirs: CheckedFunction) -> float:
    def run(user: CheckedFunction, trial: Trial, only: int | None = None) -> dict[str, Floats]:
        try:
            results = user.run(trial, only) if survey.measurable else {}
            if survey.options.level == "gradient" and only is None:
                results["gradient"] = user.gradients(trial)
            return results
        except FunctionError as failure:
            if user is theirs:
                raise _ReferenceFailed(f"{failure}\n{failure.traceback or ''}") from failure
            raise

    def by_step(
        user: CheckedFunction, name: str, factor: float, trial: Trial, only: int | None
    ) -> Floats:
        return trial.on_score(factor * run(user, trial, only)[name][trial.calls.cell])

    scale = 0.0
    for situation in _situations(survey):
        trial = situation.trial
        mine, wanted = run(survey.user, trial), run(theirs, trial)
        tolerance = situation.tolerance or 3 * max(survey.tolerance, theirs.tolerance)
        main = next(iter(mine))
        scale = scale or multiple(mine[main], wanted[main], tolerance) or 1.0
        for name in (name for name in mine if name in wanted):
            factor = 1.0 if name == "targets" else scale
            if agree(mine[name], factor * wanted[name], tolerance):
                continue
            found = None
            if name != "gradient":
                actual = partial(by_step, survey.user, name, 1.0)
                expected = partial(by_step, theirs, name, factor)
                quantity = _QUANTITIES.get(name, f"gradient in {name}")
                survey.show(trial, expected(trial, None), actual(trial, None), quantity)
                if not situation.opening:
                    symbol = "target " if name == "targets" else "A"
                    found = explain(survey, expected, abs(factor), symbol, actual, [trial])
            survey.findings.append(
                found or _difference(situation, name, mine[name], factor * wanted[name])
            )
            return scale
    if scale < 0:
        survey.fault("flipped-sign", "It has the opposite sign to the reference.")
    return scale


def _difference(situation: _Situation, name: str, actual: Floats, wanted: Floats) -> Finding:
    trial, place = situation.trial, np.unravel_index(abs(actual - wanted).argmax(), actual.shape)
    where = "in one batch" if name == "gradient" else "in the padding"
    for step in np.flatnonzero((trial.calls.cell == place[0]) & (name != "gradient")):
        where = f"at a step with the advantage {figure(trial.advantages[step])}"
        where += f" and the ratio {figure(np.exp(trial.log_ratios[step]))}"
    what = f"its {_QUANTITIES[name]}" if name in ("weights", "targets") else "its gradient"
    text = (
        f"{situation.opening}{what} {where} is {figure(actual[place])}, and should be the "
        f"reference's {figure(wanted[place])}."
    )
    return Finding(situation.cause, text[0].upper() + text[1:])
