"""The critic's side: the value targets that come with advantages, and a loss's gradient for it."""

from dataclasses import replace

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.calling import ATTACHED
from tabpg.checks.diagnosis.advantages import Reading, measure_recursion, recognise
from tabpg.checks.diagnosis.findings import GENERAL, Finding
from tabpg.checks.diagnosis.numbers import agree, figure, multiple
from tabpg.checks.diagnosis.targets import is_swapped, judge_targets, sound_targets
from tabpg.checks.experiments.impulses import explain
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.algorithms import Algorithm, Sum
from tabpg.checks.formulas.rollout import Rollout, joined
from tabpg.checks.probes.outputs import Outputs
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

_ERRORS = Algorithm("critic", "the critic's error", (Sum.GAE, Sum.RETURNS_LESS_VALUES, Sum.N_STEP))
_SYMBOL = "the critic's gradient"


def _by_step(survey: Survey, name: str, trials: list[Trial]) -> Floats:
    return np.concatenate([survey.results(t)[name][t.calls.cell] * t.calls.mask for t in trials])


def swapped_outputs(survey: Survey) -> Finding | None:
    if "targets" not in survey.results(survey.trials[0]):
        return None
    targets = _by_step(survey, "targets", survey.trials)
    finding = is_swapped(survey.rollout, survey.all_weights(), targets, survey.tolerance)
    if finding:
        trial = survey.trials[0]
        survey.show(trial, _by_step(survey, "targets", [trial]), survey.weights(trial))
    return finding


def read_targets(survey: Survey, reading: Reading | None) -> None:
    first, tolerance = survey.trials[0], survey.tolerance
    if "targets" not in survey.results(first):
        return

    def redrawn() -> tuple[Rollout, Floats]:
        draws = survey.draws()
        return joined([trial.rollout for trial in draws]), _by_step(survey, "targets", draws)

    targets = _by_step(survey, "targets", survey.trials)
    findings = judge_targets(
        survey.rollout, survey.all_weights(), targets, reading, tolerance, redrawn
    )
    shown = first
    if "advantages" in survey.user.read:
        shown = replace(first, given=first.advantages + np.cos(first.calls.cell))
        unmoved = agree(survey.weights(shown), survey.weights(first), tolerance)
        if unmoved and not agree(
            _by_step(survey, "targets", [shown]), targets[: len(first.rewards)], tolerance
        ):
            text = "Its value targets follow the stored batch.advantages, and its weights don't."
            findings = [Finding("stale-value-targets", text)]
    actual = _by_step(survey, "targets", [shown])
    nearest = min(
        sound_targets(first.rollout), key=lambda f: abs(f.compute(first.rollout) - actual).sum()
    )
    if findings is None and survey.options.expect == "unbiased":
        survey.notes.append("Its value targets are of no known form, and were not judged.")
        return
    if findings is None:
        found = explain(
            survey,
            lambda trial, _: nearest.compute(trial.rollout) * trial.calls.mask,
            1.0,
            "target ",
            lambda trial, only: survey.user.run(trial, only)["targets"][trial.calls.cell],
        )
        findings = [Finding("wrong-value-targets", found.text if found else "They are no return.")]
    survey.findings += findings
    if findings:
        survey.show(shown, nearest.compute(first.rollout), actual, "value target")


def read_critic(survey: Survey) -> None:
    """Under attached=True: which of the batch's fields get a gradient, and what the critic's is."""
    # Errors are small, so that a Huber loss is quadratic. The advantages belong to these values.
    draws = [trial.times(0.05) for trial in survey.draws()]
    draws = [replace(trial, given=formulas.gae(trial.rollout)) for trial in draws]
    first, tolerance = draws[0], 3 * survey.tolerance
    other = replace(first, chosen=Outputs.of(first.calls, 1), log_ratios=first.log_ratios + 0.02)
    slopes = {name: _by_step(survey, name, [first]) for name in ATTACHED}
    moved = [n for n in ATTACHED if not agree(slopes[n], _by_step(survey, n, [other]), tolerance)]
    if moved:
        text = f"The policy term sends a gradient into batch.{moved[0]}, and should send none."
        survey.fault("advantage-not-detached", text)
        survey.show(first, 0 * first.rewards, slopes[moved[0]], f"gradient in {moved[0]}")
    if "values" in moved:
        survey.missed.append("a critic's loss, which the policy term's gradient hides")
        return
    errors, rollout = formulas.td_errors(first.rollout), first.rollout
    residual = errors - first.gamma * np.roll(errors * ~rollout.ends, 1)
    leaks = [
        name for name in ("advantages", "next_values") if name not in moved and slopes[name].any()
    ]
    if leaks or multiple(slopes["values"], residual * rollout.mask, tolerance):
        through = f"batch.{leaks[0]}" if leaks else "the next step's value"
        text = f"The critic's target gets a gradient through {through}, and should get none."
        survey.fault("target-not-detached", text)
        name = leaks[0] if leaks else "values"
        survey.show(first, errors * (not leaks), slopes[name], f"gradient in {name}")
        return
    if not slopes["values"].any():
        survey.missed.append("a critic's loss, as batch.values got no gradient")
        return
    _read_padded_values(survey, first)
    reading = recognise(rollout, slopes["values"], _ERRORS, tolerance)
    opening = "With A for the critic's target less V(s): " if reading else ""
    if reading is None:
        rollouts, gradients = joined([t.rollout for t in draws]), _by_step(survey, "values", draws)
        reading = measure_recursion(rollouts, gradients, _ERRORS, tolerance, symbol=_SYMBOL)
    findings = [
        Finding("wrong-critic-gradient" if each.name in GENERAL else each.name, opening + each.text)
        for each in (reading.form.findings if reading else ())
        if not each.practice
    ]
    if reading and reading.scale < 0:
        text = f"V(s) moves by {figure(reading.scale)} (target − V), away from its target."
        findings.append(Finding("flipped-critic-sign", text))
    if reading is None or reading.normalisation.standardises:
        text = "The critic's gradient is no multiple of a return or a λ-return less V(s)."
        if reading:
            text = "The critic's target is built from advantages that were already standardised."
        findings.append(
            Finding("stale-value-targets" if reading else "wrong-critic-gradient", text)
        )
    survey.findings += findings
    if findings:
        survey.show(first, errors, slopes["values"], "gradient in values")


def _read_padded_values(survey: Survey, trial: Trial) -> None:
    if survey.options.layout != "padded":
        return
    slopes = survey.results(trial)["values"].copy()
    size = abs(slopes).max()
    slopes[trial.calls.cell] = 0
    if abs(slopes).max() > 10 * survey.tolerance * size:
        text = (
            f"The critic's values in the padding get a gradient of up to "
            f"{figure(abs(slopes).max() / size)} of the largest, and should get 0."
        )
        survey.fault("padding-in-loss", text)
