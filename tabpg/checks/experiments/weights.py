"""What a function's weights are, on-policy and without a regulariser."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from tabpg.arrays import Floats, Integers
from tabpg.checks.diagnosis.advantages import Reading, measure_recursion, recognise
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import agree, best_scale, differs, figure, multiple
from tabpg.checks.diagnosis.sums import Form, accepted_forms, misread_forms
from tabpg.checks.formulas.algorithms import Algorithm, Sum
from tabpg.checks.formulas.normalisation import Divisor, Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout, joined, mean_within
from tabpg.checks.options import Options
from tabpg.checks.probes.batches import dense, unit_gradients
from tabpg.checks.probes.calls import Calls
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

_WHITENING = ("whitened_mean", "whitened_deviation", "ddof", "epsilon", "epsilon_power")
_NO_CRITIC = (Sum.RETURNS, Sum.EPISODE_RETURN)


def predicted(reading: Reading, trial: Trial) -> Floats:
    if reading.form.is_given:
        reading = replace(reading, form=Form.of_given(trial.advantages, trial.rollout))
    return reading.weights(trial.rollout)


def recognised(survey: Survey, algorithm: Algorithm, misread: bool = True) -> Reading | None:
    takes_given = survey.options.level == "loss" and "advantages" in survey.user.read
    weights, given = survey.all_weights(), survey.advantages if takes_given else None
    return recognise(survey.rollout, weights, algorithm, survey.tolerance, given, misread)


def read_weights(survey: Survey) -> Reading | None:
    """A known formula, or else a fitted recursion. None if the weights are neither."""
    algorithm = survey.options.algorithm
    reading = recognised(survey, algorithm)
    if reading or not survey.repeatable or algorithm.grouped or ignores_rewards(survey):
        return reading and _unless_leave_one_out(survey, reading)
    draws = survey.draws()
    rollout, weights = joined([trial.rollout for trial in draws]), survey.all_weights(draws)
    reading = measure_recursion(rollout, weights, algorithm, survey.tolerance)
    if reading is None:
        return _without_critic(survey)
    if any(not finding.practice for finding in reading.form.findings):
        return reading
    expected = np.concatenate([predicted(reading, trial) for trial in survey.trials])
    if scale := multiple(survey.all_weights(), expected, 3 * survey.tolerance):
        return replace(reading, scale=reading.scale * scale, exact=True)
    # Under the default, λ may be any number on each probe. A formula has no such freedom.
    return reading if algorithm.name == "unbiased" else None


def ignores_rewards(survey: Survey) -> bool:
    trial = survey.trials[0]
    if survey.options.level != "loss" or "advantages" not in survey.user.read:
        return False
    bare = replace(trial.times(0), given=trial.advantages)
    return agree(survey.weights(bare), survey.weights(trial), survey.tolerance)


def _minds_company(survey: Survey) -> bool:
    """Whether an episode's weights change when the rest of its call is replaced."""
    trial, plan, per_call = survey.trials[0], survey.plans[0], survey.arranger.per_call
    if per_call == 1 or survey.options.layout == "packed" or not survey.measurable:
        return False
    alone = replace(plan.trial(survey.arranger, plan.units[[0] * per_call]), scoring=trial.scoring)
    count = alone.calls.episodes.offsets[alone.calls.size]
    return not agree(survey.weights(alone)[:count], survey.weights(trial)[:count], 1e-3)


def _unless_leave_one_out(survey: Survey, reading: Reading) -> Reading:
    """A baseline from the other episodes gives a multiple of the weights that include their own."""
    size = survey.trials[0].calls.averaged
    if reading.normalisation.baseline != Scope.TIME_CELLS:
        return reading
    if abs(reading.scale * (size - 1) / size - 1) > 3 * survey.tolerance:
        return reading
    text = (
        "It subtracts the other episodes' mean. That is a valid baseline, which the formula lacks."
    )
    others = [each for each in reading.findings if each.name != "same-batch-baseline"]
    return replace(reading, findings=(*others, Finding("extra-baseline", text)))


def _without_critic(survey: Survey) -> Reading | None:
    """Returns that are standardised in their episode, before a critic is subtracted."""
    trials = [replace(t, values=0 * t.values, next_values=0 * t.values) for t in survey.trials[:1]]
    rollout, algorithm = trials[0].rollout, replace(survey.options.algorithm, sums=tuple(Sum))
    reading = recognise(rollout, survey.all_weights(trials), algorithm, survey.tolerance)
    own = reading.normalisation if reading else Normalisation()
    if reading and Scope.EPISODE in (own.baseline, own.deviation):
        return replace(reading, exact=False)
    return None


def read_baseline(survey: Survey, offsets: list[Floats]) -> None:
    """Judge the weights that each trial has when all its rewards and values are 0."""
    trial, offset = survey.trials[0], offsets[0]
    step = int(abs(offset).argmax())
    text = f"With every reward and value at 0, A{trial.calls.t[step]} of one episode is still "
    text += f"{figure(offset[step])}, and in the formula it is 0"
    ids = [_histories(each.calls) for each in survey.trials]

    def follows(which: int) -> bool:
        means = [mean_within(i[which], each) for i, each in zip(ids, offsets, strict=True)]
        return agree(np.concatenate(means), np.concatenate(offsets), 1e-3)

    if follows(0):
        finding = Finding("extra-baseline", f"{text}.")
    elif follows(1):
        text += ". That changes with the step's action or its next state."
        finding = Finding("action-dependent-baseline", text)
    else:
        text += ". That changes with what comes after the step, so it is no baseline."
        finding = Finding("wrong-coefficient", text)
    survey.provisional.append(finding)


def _histories(calls: Calls) -> tuple[Integers, Integers]:
    """Ids that steps share if their call and past agree up to their state, and their outcome."""
    before, after = calls.call * calls.probe.mdp.n_states + calls.states, 0 * calls.t
    for t in range(int(calls.t.max()) + 1):
        now = np.flatnonzero(calls.t == t)
        if t:
            before[now] = after[now - 1]
        pairs = np.column_stack([before[now], calls.episodes.outcomes[now]])
        after[now] = (
            max(before.max(), after.max()) + 1 + np.unique(pairs, axis=0, return_inverse=True)[1]
        )
    return before, after


def leave_one_out_factor(options: Options) -> float:
    """RLOO's weights over those that subtract the whole group's mean."""
    return (
        options.group / (options.group - 1) if options.group and options.expect == "rloo" else 1.0
    )


def sound_readings(survey: Survey, rollout: Rollout) -> Iterator[Reading]:
    """The algorithm's own formulas and normalisations, at a scale of 1."""
    algorithm, level = survey.options.algorithm, survey.options.level
    forms = [form for form in accepted_forms(algorithm, rollout) if not form.findings]
    if level == "loss" and "advantages" in survey.user.read:
        forms.insert(
            0, replace(Form.of_given(survey.advantages, rollout), whole=survey.options.on_prompts)
        )
    if forms[0].is_given and ignores_rewards(survey):
        forms = forms[:1]
    if not survey.user.read & {"values", "next_values"}:
        forms = [f for f in forms if f.is_given or f.family in _NO_CRITIC] or forms
    lenient = level == "loss" and not survey.options.strict and _minds_company(survey)
    divisors: list[Divisor] = [each for each in algorithm.divisors if each != Divisor.BATCH]
    if lenient:
        divisors.append(Divisor.BATCH)
    factor = leave_one_out_factor(survey.options)
    for form, divisor, discounted in product(forms, divisors, (False, True)):
        own = [Normalisation(discounted=discounted, divisor=divisor)]
        if not form.is_given and survey.options.on_prompts:
            spread = Scope.GROUP if algorithm.standardised else Scope.NONE
            centred = [
                replace(own[0], baseline=Scope.GROUP, deviation=spread, ddof=ddof)
                for ddof in ((0, 1) if algorithm.standardised else (0,))
            ]
            own = centred if algorithm.grouped else own + centred
        if algorithm.whitened:
            own = [replace(own[0], whitened_mean=Scope.STEPS, whitened_deviation=Scope.STEPS)]
        if not discounted or (rollout.gamma != 1).any():
            yield from (Reading(form, each, 1.0 if form.is_given else factor, ()) for each in own)


def usual_scales(scales: dict[str, float]) -> list[float]:
    """1, and those of the named constants that owe nothing to the size of a group."""
    return [1.0, *(value for name, value in scales.items() if "K" not in name)]


def nearest_reading(survey: Survey, found: Reading | None, scales: dict[str, float]) -> Reading:
    """The sound formula to show beside faulty weights: the one that most of them agree with."""
    rollout, weights = survey.rollout, survey.all_weights()
    candidates = list(sound_readings(survey, rollout))
    if found:
        candidates = [_in_the_manner_of(found, each, survey.options.strict) for each in candidates]
    # A loss usually has one of the named constants. Weights have none, unless most of them show it.
    usual = [1.0] if survey.options.level == "advantages" else usual_scales(scales)
    if found and survey.options.level == "advantages" and not found.normalisation.standardises:
        centred = found.normalisation.baseline == Scope.GROUP
        usual.append(abs(found.scale) / (leave_one_out_factor(survey.options) if centred else 1))

    def merits(candidate: Reading) -> Iterator[tuple[float, float, Reading]]:
        expected = candidate.weights(rollout)
        telling = abs(expected) > 1e-6
        typical = np.median(abs(weights[telling] / expected[telling])) if telling.any() else 1.0
        for scale in (*usual, float(typical) or 1.0):
            share = np.mean(telling & ~differs(weights, scale * expected, 20 * survey.tolerance))
            if scale in usual or share > 0.7:
                fitted = abs(best_scale(weights, scale * expected))
                turn = np.linalg.norm(abs(weights) - fitted * scale * abs(expected))
                misfit = turn / (np.linalg.norm(weights) or 1) + 0.1 * abs(np.log(fitted or 1))
                misfit += 0.15 * candidate.normalisation.discounted + 0.1 * (scale != 1)
                yield (
                    round(float(share), 1),
                    -round(misfit, 6),
                    replace(candidate, scale=scale * candidate.scale),
                )

    return max((merit for each in candidates for merit in merits(each)), key=lambda m: m[:2])[2]


def _in_the_manner_of(found: Reading, sound: Reading, strict: bool) -> Reading:
    """The sound reading, with all that is sound or accepted in the one that was found."""
    own = found.normalisation
    kept: dict[str, Any] = {"discounted": own.discounted}
    if not strict:
        kept |= {key: getattr(own, key) for key in _WHITENING}
        kept |= {"divisor": own.divisor} if own.divisor == Divisor.BATCH else {}
    is_sound = not found.exact or not found.form.findings
    form = found.form if is_sound and not found.form.is_given else sound.form
    return replace(sound, form=form, normalisation=replace(sound.normalisation, **kept))


def call_gradients(trial: Trial, weights: Floats) -> Floats:
    """(calls, d): the mean gradient that these weights give each call."""
    calls = trial.calls
    each = replace(calls, size=calls.averaged, chances=np.zeros(len(calls)))
    return dense(unit_gradients(each, weights))


def read_gradients(survey: Survey, reading: Reading | None) -> Reading | None:
    """Hold a gradient function to its reading on the model's own states, or to any formula."""
    actual = np.concatenate([survey.user.gradients(trial).ravel() for trial in survey.trials])
    if survey.trials[0].scoring.fault:
        return reading
    if survey.measurable:
        expected = [call_gradients(t, survey.raw_weights(t)) for t in survey.trials]
        flat = np.concatenate([each.ravel() for each in expected])
        if agree(actual, flat, 3 * survey.tolerance):
            return reading
        if not flat.any() and survey.arranger.per_call > 1:
            text = (
                "A parameter that only one episode of the batch touches gets the gradient 0, so "
                "its baseline is that episode's own return."
            )
            survey.provisional.append(Finding("same-batch-baseline", text))
            return None
        opening = (
            "Where steps share a state, its gradient is not the sum of those that they get apart"
        )
    else:
        sound = list(sound_readings(survey, survey.rollout))
        misread = [(each, form) for each in sound for form in misread_forms([each.form])]
        sound += [replace(each, form=form, findings=form.findings) for each, form in misread]
        flats = [
            np.concatenate([call_gradients(t, predicted(each, t)).ravel() for t in survey.trials])
            for each in sound
        ]
        for each, flat in zip(sound, flats, strict=True):
            if (scale := multiple(actual, flat, 3 * survey.tolerance) or 0) > 0:
                return replace(each, scale=scale)
        flat = min(flats, key=lambda flat: float(np.linalg.norm(flat - actual)))
        opening = "Its gradient is not that of the formula"
    policy = survey.probes[0].policy
    entry = int(abs(actual - flat)[: len(survey.trials[0].calls) * policy.size].argmax())
    text = (
        f"{opening}. In one batch, gradient[{policy.parameter_name(entry % policy.size)}] is "
        f"{figure(actual[entry])}, and should be {figure(flat[entry])}."
    )
    survey.provisional.append(Finding("wrong-score", text))
    if policy.shape == policy.mdp.offered.shape:
        calls = survey.trials[0].calls
        own = calls.call * policy.size + calls.policy_rows * policy.mdp.n_actions + calls.actions
        quantity = "gradient at each step's state and action"
        survey.show(survey.trials[0], flat[own], actual[own], quantity)
    return reading and replace(reading, exact=False)
