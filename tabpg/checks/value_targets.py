"""Judging the value targets that a function returns beside its weights."""

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.faults import UNEXPLAINED
from tabpg.checks.formula import SUM_OPTIONS, Formula
from tabpg.checks.matching import Matcher, band
from tabpg.checks.readings import BOOTSTRAPPED, GAE, RETURNS
from tabpg.checks.reference import Reference
from tabpg.checks.subject import Run, Subject

STALE = "stale-value-targets"


def judge_targets(subject: Subject | None, matcher: Matcher, formula: Formula | None) -> str | None:
    """The fault in the targets, if any. `formula` is what the weights were found to be."""
    runs = matcher.runs
    if matcher.options.on_prompts or any(run.targets is None for run in runs):
        return None
    if subject and _follow_old_advantages(subject, runs[0]):
        return STALE
    pairs = list(zip(runs, matcher.references, strict=True))
    for fault, forms in ((None, _sound), (STALE, _stale)):
        fits = [
            [_fits(run, form, matcher.tolerance) for form in forms(run, reference, formula)]
            for run, reference in pairs
        ]
        if np.all(fits, axis=0).any():
            return fault
    return UNEXPLAINED


def expected_targets(reference: Reference, formula: Formula | None) -> Floats:
    """The λ-return, or the plain return, with any fault of the weights' own sum."""
    summed = formula is not None and formula.base in ("gae", "returns")
    raw = Formula(**{key: getattr(formula, key) for key in SUM_OPTIONS}) if summed else GAE
    values = reference.trial["values"] * (raw.base == "gae")
    return (reference.advantages(raw) + values) * reference.mask


def _sound(run: Run, reference: Reference, formula: Formula | None) -> list[Floats]:
    returns = [RETURNS, BOOTSTRAPPED, BOOTSTRAPPED._replace(boots_limit=False)]
    forms = [expected_targets(reference, each) for each in (formula, GAE, *returns)]
    # Targets that follow from unexplained weights add no fault of their own.
    return forms + [run.output + run.trial["values"], run.output] * (formula is None)


def _stale(run: Run, reference: Reference, formula: Formula | None) -> list[Floats]:
    trial, values = run.trial, run.trial["values"]
    advantages = (expected_targets(reference, formula) - values) * reference.mask
    later = np.roll(advantages, -1) * ~trial.line_ends
    earlier = np.roll(advantages, 1) * ~np.roll(trial.line_ends, 1)
    whitened = [
        reference.advantages(GAE._replace(baseline="call", deviation="call", ddof=ddof))
        for ddof in (0, 1)
    ]
    shifted = [later, later * ~trial["done"], earlier, earlier * ~trial["episode_starts"]]
    return [values + form for form in (0, run.output, *shifted, *whitened)]


def _fits(run: Run, form: Floats, tolerance: float) -> bool:
    assert run.targets is not None
    return bool((abs(run.targets - form * run.trial["mask"]) <= band(run.targets, tolerance)).all())


def _follow_old_advantages(subject: Subject, run: Run) -> bool:
    """Whether the targets, but not the weights, follow an earlier call or `batch.advantages`."""
    assert run.targets is not None
    weights, targets = subject.call(run.trial, 0, advantages=run.trial.part("advantages", 0) + 1)
    same = [
        new is not None and (abs(new - old[: len(new)]) <= band(new, subject.tolerance)).all()
        for new, old in ((weights, run.output), (targets, run.targets))
    ]
    return bool(same[0] and not same[1])
