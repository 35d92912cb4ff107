"""Other keywords under which a function would pass: its algorithm, its layout or its constants."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tabpg.checks.calling import CheckedFunction
from tabpg.checks.diagnosis.advantages import Reading, judged
from tabpg.checks.diagnosis.numbers import agree
from tabpg.checks.diagnosis.patterns import USUAL_CONSTANTS
from tabpg.checks.examination import Examination
from tabpg.checks.experiments.weights import recognised
from tabpg.checks.formulas.algorithms import ALGORITHMS, Algorithm
from tabpg.checks.formulas.objectives import KL, Surrogate
from tabpg.checks.options import Options
from tabpg.checks.probes.survey import Survey
from tabpg.episodes.user_function import FunctionError

_OF_RULES = {"sequence-level-ratio", "clipped-importance-weight", "dual-clip"}
_ONE_AXIS = ("flat", "episode")
_COMMONEST_CONSTANTS = {"gamma": 0.99, "lam": 0.95}


def published(found: Examination) -> str:
    """A sentence that names the algorithm, if the function is faithful to another one."""
    survey, reading = found.survey, found.reading
    if survey.provisional:
        return ""
    if found.weighable and not (reading and reading.exact):
        reading = recognised(survey, ALGORITHMS["unbiased"], misread=False)
    if reading is None:
        return ""
    # What the weights and the ratio's rule don't account for is a fault under any algorithm.
    others = {each.name for each in survey.findings if not each.practice} - _OF_RULES
    others = others - {each.name for each in found.reading.findings} if found.reading else set()
    if any(term.kl == KL.K3 for term in found.terms):
        others = {"k3" if name == "kl-estimate-as-loss" else name for name in others}
    rollout = survey.rollout
    departures = {
        algorithm: judged(rollout, reading, algorithm).findings
        for algorithm in ALGORITHMS.values()
        if _could_be(found, reading, algorithm)
        and others <= ({"k3"} if algorithm.name == "grpo" else set())
    }
    faithful = [each for each in departures if all(f.practice for f in departures[each])]
    if not faithful:
        return ""
    best = min(faithful, key=lambda each: len(departures[each]))
    title = (
        f"{best.title} as published"
        if best.grouped or best.is_loss or best.whitened
        else best.title
    )
    return f"This is {title}; pass expect={best.name!r}."


def _could_be(found: Examination, reading: Reading, algorithm: Algorithm) -> bool:
    options = found.survey.options
    surrogate = found.rule.surrogate if found.rule else Surrogate.ON_POLICY
    if (
        algorithm.name in ("unbiased", "vtrace", options.expect)
        or surrogate not in algorithm.surrogates
    ):
        return False
    if algorithm.is_loss and options.level != "loss":
        return False
    if reading.form.is_given:
        return algorithm.is_loss or options.algorithm.standardised
    return reading.form.family in algorithm.sums and algorithm.grouped == options.on_prompts


def own_constants(reading: Reading | None) -> dict[str, float]:
    """The usual γ and λ that the code was measured to have, in place of the batch's."""
    names = {each.name for each in reading.findings} if reading else set()
    measured = {"gamma": reading.gamma, "lam": reading.lam} if reading else {}
    pinned = {"gamma": "gamma-ignored" in names, "lam": "lambda-ignored" in names}
    return {
        name: min(USUAL_CONSTANTS, key=lambda usual: abs(usual - value))
        for name, value in measured.items()
        if pinned[name] and value is not None and (name == "gamma" or 0.01 < value < 0.9999)
    }


def other_layouts(user: CheckedFunction, raised: bool) -> Iterator[dict[str, Any]]:
    """Changes of keywords under which a few calls give a known formula, the likeliest first."""
    options = replace(user.options, backend=user.backend)
    # A loss is slow to differentiate on new shapes, and its layout seldom matters if it runs.
    if options.level == "loss" and not raised:
        return
    unpinned = options.gamma is None and options.lam is None and not options.on_prompts
    for arrangement in _arrangements(options):
        for constants in [{}, _COMMONEST_CONSTANTS] if unpinned else [{}]:
            changes: dict[str, Any] = arrangement | constants
            try:
                survey = Survey(
                    CheckedFunction(user.function, replace(options, **changes)), quick=True
                )
                reading = survey.measurable and recognised(survey, options.algorithm)
            except FunctionError:
                break
            if reading and reading.scale > 0:
                yield changes
            if not (constants or _ignores_gamma(survey)):
                break


def _ignores_gamma(survey: Survey) -> bool:
    trial = survey.trials[0]
    # The bootstrap in the rewards is left as it is, so that only the function's own use counts.
    rewards = trial.field("bootstrapped_rewards", 0)
    try:
        first, other = (
            survey.user.call(each, 0, bootstrapped_rewards=rewards)
            for each in (trial, replace(trial, gamma=0.5, lam=0.5, given=trial.advantages))
        )
    except FunctionError:
        return False
    return all(agree(first[name], other[name]) for name in first)


def spelled(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in changes.items())


def _arrangements(options: Options) -> list[dict[str, Any]]:
    """Each other layout and order of axes, as its difference from the one that was asked for."""
    choices = [(layout, turned) for layout in ("packed", "padded") for turned in (False, True)]
    if options.backend != "jax":  # It would compile anew for each length.
        choices += [("flat", False)] if options.group else [(each, False) for each in _ONE_AXIS]
    changes = [
        {
            name: value
            for name, value in zip(("layout", "time_major"), choice, strict=True)
            if value != getattr(options, name)
        }
        for choice in choices
    ]
    # Most code runs on a lone episode, whatever it was written for, so rows come first.
    return sorted(filter(None, changes), key=lambda c: (c.get("layout") in _ONE_AXIS, len(c)))
