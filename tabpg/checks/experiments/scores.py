"""Whether a loss's gradient is a weight times each step's own score."""

from dataclasses import replace

import numpy as np

from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import agree, differs, figure
from tabpg.checks.probes.outputs import SOUND, Outputs, misreadings
from tabpg.checks.probes.survey import Survey


def read_scores(survey: Survey) -> bool:
    """Find how the function scores an action, and go on under that scoring. False if none fits.

    At a ratio of 1 the weights can't depend on the policy, so two unrelated ones must agree.
    """
    first = survey.trials[0]
    if survey.options.level == "loss" and abs(survey.output(first)).max() < 1e-13:
        text = "Its gradient is 0 at every step, and should be A times the score. Is it detached?"
        survey.fault("wrong-score", text)
        survey.show(first, first.advantages, 0 * first.advantages)
        return False
    other = replace(first, chosen=Outputs.of(first.calls, seed=1))
    for scoring in (SOUND, *misreadings(survey.options)):
        pair = [first, other]
        if scoring.fault:
            pair = [replace(trial, scoring=scoring) for trial in pair]
        signals = [survey.signal(trial) for trial in pair]
        (weights, left), (again, also_left) = map(lambda t, s: t.head.split(s), pair, signals)
        along = agree(signals[0] - left, signals[0], 3 * survey.tolerance)
        along = along and agree(signals[1] - also_left, signals[1], 3 * survey.tolerance)
        # Under the wrong scoring a clip can silence every step, and then anything would fit.
        heard = scoring is SOUND or np.mean(weights[first.calls.mask] != 0) > 0.6
        if along and heard and agree(weights, again, 3 * survey.tolerance):
            break
    else:
        _describe(survey, survey.weights(other))
        return False
    if scoring.fault:
        survey.findings.append(scoring.fault)
        survey.show(first, weights, survey.weights(first))
        survey.trials = [replace(trial, scoring=scoring) for trial in survey.trials]
    _read_padding(survey)
    return not scoring.shift


def _read_padding(survey: Survey) -> None:
    for trial in survey.trials:
        slopes = survey.results(trial)["slopes"].copy()
        size, real = abs(slopes).max(), trial.outputs.sources(trial.scoring)
        slopes[real[trial.calls.mask]] = 0
        if abs(slopes).max() > 10 * survey.tolerance * size:
            what = "masked steps" if slopes[real].any() else "padding"
            text = (
                f"The logits of {what} get a gradient of up to {figure(abs(slopes).max() / size)} "
                "of the largest, and should get 0."
            )
            survey.fault("padding-in-loss", text)
            after = np.roll(abs(slopes).max(axis=1), -1)[trial.calls.cell]
            survey.show(trial, 0 * after, after, f"gradient in the {what} after each step")
            return


def _describe(survey: Survey, elsewhere: np.ndarray) -> None:
    """One step at which the gradient is no score, or its weight moves with the policy."""
    trial, options = survey.trials[0], survey.options
    signal = survey.signal(trial)
    weights, left = trial.head.split(signal)
    turned = differs(signal - left, signal, 3 * survey.tolerance).any(axis=1)
    if turned.any():
        step = int(np.argmax(abs(left).max(axis=1) * turned))
        actual, score = (", ".join(map(figure, row[step])) for row in (signal, trial.head.score))
        order = "the means and then the log deviations" if options.continuous else "the logits"
        text = (
            f"At one step its ascent direction in {order} is ({actual}), and should be a multiple "
            f"of the score, ({score})."
        )
    else:
        step = int(abs(weights - elsewhere).argmax())
        text = (
            f"At a ratio of 1, one step's score has the weight {figure(weights[step])} under one "
            f"policy and {figure(elsewhere[step])} under another. It should be the same, A."
        )
    # All-action estimators, and baselines that read the policy, are judged by their mean.
    (survey.provisional if options.plain_logits else survey.findings).append(
        Finding("wrong-score", text)
    )
    if options.level == "loss":
        survey.show(trial, trial.advantages, weights)
        _read_padding(survey)
