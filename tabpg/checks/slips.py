"""Slips in how a check was asked for: another layout, or a γ and λ of the function's own."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from tabpg.checks import survey
from tabpg.checks.bench import Bench
from tabpg.checks.designs import common_width
from tabpg.checks.faults import FAULTS
from tabpg.checks.matching import Matcher
from tabpg.checks.options import Options
from tabpg.checks.probes import rich_probes
from tabpg.checks.readings import readings
from tabpg.checks.subject import InvalidError, Subject

_USUAL_GAMMAS = (0.99, 1.0, 0.95, 0.9, 0.995, 0.999, 0.98, 0.97)
_USUAL_LAMS = (0.95, 0.9, 0.97, 0.98, 0.92, 0.8, 1.0)
# So much code has this fault that a slip must be found in spite of it.
_COMMONEST_FAULT = "time-limit-as-termination"
_LEAST_EPISODES = 8
_ONE_AXIS = ("flat", "episode")


def likely_changes(subject: Subject, raised: bool) -> Iterator[dict[str, Any]]:
    """Changes of keywords under which a few calls give a usual formula, the likeliest first."""
    options = dataclasses.replace(subject.options, backend=subject.backend)
    probes = rich_probes(options)
    probe, width = probes[0], common_width(probes, options)
    # A loss is slow to differentiate on new shapes, and its layout seldom matters if it runs.
    arrangements = _arrangements(options) if raised or options.level != "loss" else [{}]
    for arrangement in arrangements:
        changed = dataclasses.replace(options, **arrangement)
        bench, retried = Bench(changed, width, changed.cuts), Subject(subject.function, changed)
        plan = survey.plan(probe, bench)
        count = max(bench.per_call, _LEAST_EPISODES // (changed.group or 1))
        try:
            run = retried.run(plan.trial(bench, plan.units[:count]))
        except InvalidError:
            continue
        constants = own_constants(Matcher([run], changed, retried.tolerance), retried.read)
        if constants is not None and (arrangement or constants):
            yield arrangement | constants


def own_constants(matcher: Matcher, read: Collection[str]) -> dict[str, float] | None:
    """What must be pinned, if anything, for the numbers to be a usual formula. None if in vain."""
    options = matcher.options
    formulas = readings(options)
    overlooked = {*options.allow, _COMMONEST_FAULT}
    faults = [fault for fault in FAULTS if overlooked.issuperset(fault.names)]
    formulas += [formula._replace(**fault.changes) for fault in faults for formula in formulas]
    traced = [formula for formula in formulas if formula.base == "gae" and formula.lam is None]
    lams = _USUAL_LAMS if options.lam is None else ()
    pinned = {formula._replace(lam=lam): lam for lam in lams for formula in traced}
    for gamma in (None, *(_USUAL_GAMMAS if options.gamma is None else ())):
        tried = matcher.with_gamma(gamma, "bootstrapped_rewards" in read) if gamma else matcher
        for formula, scale in tried.matches([*formulas, *pinned]):
            if scale > 0:
                constants = {"gamma": gamma, "lam": pinned.get(formula)}
                return {name: value for name, value in constants.items() if value is not None}
    return None


def spelled(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in changes.items())


def _arrangements(options: Options) -> list[dict[str, Any]]:
    """Each layout and order of axes, as its difference from the one that was asked for."""
    with_rows = [(layout, turned) for layout in ("packed", "padded") for turned in (False, True)]
    without = [(layout, False) for layout in _ONE_AXIS[: 1 + (not options.group)]]
    if options.backend == "jax":  # It would compile anew for each length.
        without = [choice for choice in without if choice[0] == options.layout]
    changes = [
        {
            name: value
            for name, value in zip(("layout", "time_major"), choice, strict=True)
            if value != getattr(options, name)
        }
        for choice in with_rows + without
    ]
    # Most code runs on a lone episode, whatever it was written for, so rows come first.
    return sorted(changes, key=lambda change: (change.get("layout") in _ONE_AXIS, len(change)))
