"""Judging the value targets that come with a set of advantages."""

from collections.abc import Callable
from dataclasses import replace

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading, measure_recursion, recognise
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.normalising import NormalisationSearch
from tabpg.checks.diagnosis.numbers import agree, figure, multiple
from tabpg.checks.diagnosis.sums import Form, accepted_forms
from tabpg.checks.formulas.algorithms import ALGORITHMS, Algorithm, Sum
from tabpg.checks.formulas.normalisation import Normalisation
from tabpg.checks.formulas.rollout import Rollout

TARGETS = Algorithm("targets", "a value target", (Sum.LAMBDA_RETURN, Sum.RETURNS, Sum.N_STEP))


def sound_targets(rollout: Rollout) -> list[Form]:
    """Every return and λ-return, the latter with the steps that standard practice drops."""
    forms = [form for form in accepted_forms(TARGETS, rollout) if "less" not in form.title]
    return forms + [
        replace(form, compute=lambda r, form=form: form.compute(r) + r.values)  # type: ignore[misc]
        for form in accepted_forms(ALGORITHMS["gae"], rollout)
    ]


def _sound_matches(rollout: Rollout, targets: Floats, tolerance: float) -> list[Form]:
    forms = sound_targets(rollout)
    return [f for f in forms if agree(targets, f.compute(rollout) * rollout.mask, tolerance)]


def is_swapped(rollout: Rollout, first: Floats, second: Floats, tolerance: float) -> Finding | None:
    """Whether the pair is (value targets, advantages)."""
    swapped = rollout.values.any() and agree(
        first - rollout.values * rollout.mask, second, tolerance
    )
    if (
        not swapped
        and _sound_matches(rollout, first, tolerance)
        and not _sound_matches(rollout, second, tolerance)
    ):
        reading = recognise(rollout, second, ALGORITHMS["gae"], tolerance)
        swapped = reading is not None
    text = "Its first output is the value targets, and its second is the advantages."
    return Finding("swapped-outputs", text) if swapped else None


def judge_targets(
    rollout: Rollout,
    weights: Floats,
    targets: Floats,
    reading: Reading | None,
    tolerance: float,
    redrawn: Callable[[], tuple[Rollout, Floats]],
) -> list[Finding] | None:
    """The faults of the targets that the weights don't share, or None if they have no known form.

    `redrawn` gives a rollout and its targets, on which a recursion can be fitted if need be.
    """
    if matches := _sound_matches(rollout, targets, tolerance):
        weights_bootstrap = reading and reading.form.bootstraps and not reading.form.findings
        if weights_bootstrap and rollout.cut.any() and not any(f.bootstraps for f in matches):
            text = "At a truncated step, the value target takes 0 of V(s′), while A takes γ."
            return [Finding("time-limit-as-termination", text)]
        return []
    raw = targets - rollout.values * rollout.mask
    if agree(targets - raw, targets, tolerance):
        return [
            Finding("stale-value-targets", "Each value target is V(s), and should be V(s) + A.")
        ]
    own = reading.normalisation if reading else Normalisation()
    found = NormalisationSearch(rollout, weights, 3 * tolerance).find(raw)
    same_scale = found and (
        not reading or own.standardises or abs(abs(found[1] / reading.scale) - 1) < 1e-3
    )
    if found and same_scale and found[0].scopes == own.scopes:
        return []
    stale = recognise(rollout, raw, ALGORITHMS["gae"], tolerance)
    if stale and not stale.form.findings:
        is_plain = stale.normalisation == Normalisation()
        what = f"{figure(stale.scale)} A" if is_plain else "a normalised A"
        name = "wrong-value-targets" if stale.scale < 0 else "stale-value-targets"
        return [Finding(name, f"Each value target is V(s) + {what}, and should be V(s) + A.")]
    if multiple(raw, weights, tolerance):
        text = "Each value target is V(s) plus the normalised A, and should have the raw one."
        return [Finding("stale-value-targets", text)]
    fitted = measure_recursion(*redrawn(), TARGETS, tolerance, symbol="the value target")
    faults = [each for each in fitted.findings if not each.practice] if fitted else []
    if any(each.name == "wrong-coefficient" for each in faults):
        return None
    return faults or None
