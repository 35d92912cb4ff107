"""Groups whose rewards tie or nearly tie, where an ε and the precision start to matter."""

from dataclasses import replace

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.normalising import MAX_EPSILON
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.experiments.weights import predicted
from tabpg.checks.formulas.normalisation import Scope
from tabpg.checks.formulas.rollout import total
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

# A group's rewards are a level, plus a gap for some members. No level is short in binary.
_LEVELS = np.array([0.7, 0.7, 0.7, 0.1, 0.7, 0.7])
_GAPS = np.array([0, 1e-5, 1e-4, 0, 1e-3, 1e-2])
# A weight above this, where a usual one is about 1, is a signal.
_SIGNAL = 1e-3
# Single precision knows the smallest gap to about 1%.
_SLACK = 0.05


def close_rewards(trial: Trial) -> tuple[Trial, Floats]:
    """The trial with tied and nearly tied groups, and the gap in each step's group."""
    rollout = trial.rollout
    assert rollout.group is not None
    kind, raised = rollout.group % len(_GAPS), trial.calls.episode % trial.calls.size % 3 == 0
    gaps = _GAPS[kind]
    return replace(trial, rewards=(_LEVELS[kind] + gaps * raised) * rollout.ends), gaps


def read_ties(survey: Survey, reading: Reading) -> None:
    own, first = reading.normalisation, survey.trials[0]
    plain = own.whitened_mean == own.whitened_deviation == Scope.NONE and first.gamma == 1
    if reading.form.is_given or own.baseline != Scope.GROUP:
        return
    if not plain or own.deviation not in (Scope.NONE, Scope.GROUP) or survey.is_imprecise:
        survey.missed.append("rewards that nearly tie")
        return
    trial, gaps = close_rewards(first)
    weights, factors = survey.weights(trial), abs(reading.scale) * own.factors(trial.rollout)
    signal = (abs(weights[gaps == 0]) / np.maximum(factors[gaps == 0], 1e-300)).max()
    if signal > _SIGNAL:
        text = f"A group whose rewards all tie gets weights of {figure(signal)}, and should get 0."
        if _lowers_precision(survey, first):
            survey.fault("signal-from-tied-rewards", text)
            survey.show(trial, weights * (gaps > 0), weights)
        else:
            survey.notes.append(f"{text} That is rounding, at the precision that it was given.")
    misfits = {}
    for power in (1, 2):
        expected = _with_fitted_epsilon(reading, trial, weights, gaps == _GAPS[1], power)
        assert trial.rollout.group is not None
        sizes = total(trial.rollout.group, abs(expected))
        errors = total(trial.rollout.group, abs(weights - expected))
        misfits[power] = np.where(gaps > 0, errors / np.maximum(sizes, 1e-300), 0), expected
    errors, expected = min(misfits.values(), key=lambda misfit: misfit[0].max())
    if errors.max() > _SLACK:
        step = int((abs(weights - expected) * (errors == errors.max())).argmax())
        text = (
            f"In a group whose rewards differ by {gaps[step]:g}, an answer has the weight "
            f"{figure(weights[step])}, and should have {figure(expected[step])}. No one ε gives "
            "the weights of all the close groups."
        )
        survey.fault("close-rewards-distorted", text)
        survey.show(trial, np.where(errors > _SLACK, expected, weights), weights)


def _with_fitted_epsilon(
    reading: Reading, trial: Trial, weights: Floats, closest: np.ndarray, power: int
) -> Floats:
    """The reading's weights, with the ε that the closest groups imply."""
    bare = replace(reading.normalisation, epsilon=0.0, epsilon_power=power)
    spread = bare.advantages(trial.rollout, reading.form.compute(trial.rollout))[1][closest].mean()
    without = abs(predicted(replace(reading, normalisation=bare), trial))[closest].sum()
    shrink = without / max(abs(weights[closest]).sum(), 1e-30)
    epsilon = spread**power * (shrink**power - 1)
    fitted = replace(bare, epsilon=epsilon if 0 < epsilon <= MAX_EPSILON else 0.0)
    return predicted(replace(reading, normalisation=fitted), trial)


def _lowers_precision(survey: Survey, trial: Trial) -> bool:
    """Whether it is blind to a change that the rewards, as it is given them, can hold."""
    if survey.user.single:
        return False
    nudged = replace(trial, rewards=trial.rewards * (1 + 1e-11 * np.cos(trial.calls.episode)))
    return np.array_equal(survey.weights(nudged), survey.weights(trial))
