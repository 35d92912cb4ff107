"""Whether a function that is right on the probes stays so at zeros, outliers and long episodes."""

from collections.abc import Callable
from functools import partial

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.findings import CLIPPED, Finding
from tabpg.checks.diagnosis.numbers import agree, best_scale, differs, figure
from tabpg.checks.experiments.weights import predicted
from tabpg.checks.probes import extremes
from tabpg.checks.probes.outputs import SOUND
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.user_function import FunctionError

# An ε in a logarithm or a deviation, or single precision, may move a weight by less than this.
SLACK = 0.01

Formula = Callable[[Trial], Floats]


def read_extremes(survey: Survey, reading: Reading | None) -> None:
    """Clips and clamps are guards that people mean to have, so they count as standard practice."""
    options, first = survey.options, survey.trials[0]
    if survey.is_imprecise:
        survey.missed.append("zeros, outliers and long episodes, as its precision is low")
        return
    if options.level != "advantages" and first.scoring is SOUND:
        trial, what = extremes.with_sharp_policy(first), "a policy with outputs far from 0"
        if text := _departure(survey, what, trial, lambda _: survey.weights(first)):
            survey.findings.append(Finding(CLIPPED, text, practice=True))
    if reading is None or not reading.exact:
        return
    formula = partial(predicted, reading)
    trial = extremes.with_zeros(first)
    if text := _departure(survey, "some rewards and values of exactly 0", trial, formula):
        survey.fault("zero-taken-for-padding", text)
        return
    if text := _departure(survey, "the opposite rewards and values", first.times(-1), formula):
        survey.fault("not-linear", text)
        return
    for sign in (1, -1):
        trial, what = extremes.with_outliers(first, sign), "a reward and a value of about ±100"
        if text := _departure(survey, what, trial, formula):
            survey.findings.append(Finding(CLIPPED, text, practice=True))
            break
    # A function that is checked on the user's own model need not suit any other.
    on_any_model = options.mdp is None and not options.on_prompts
    if options.level == "advantages" and options.algorithm.sums_to_end and on_any_model:
        _read_long_episode(survey, formula)


def read_far_ratios(survey: Survey, stale: Trial, formula: Formula, weigh: Formula) -> None:
    """`formula` is the rule in the ratio that `weigh` follows nearer to 1."""
    if survey.is_imprecise:
        return
    for ratio in extremes.FAR_RATIOS:
        far, what = extremes.with_ratio(stale, ratio), f"an importance ratio of {ratio:g}"
        if text := _departure(survey, what, far, formula, weigh):
            survey.findings.append(Finding(CLIPPED, text, practice=True))
            return


def _read_long_episode(survey: Survey, formula: Formula) -> None:
    def rescaled(trial: Trial) -> Floats:  # A scale such as 1/T changes with the width.
        expected, is_short = formula(trial), trial.calls.episode > 0
        told_by = is_short if is_short.any() else trial.rollout.ends
        return expected * best_scale(survey.weights(trial)[told_by], expected[told_by])

    trial = extremes.with_a_long_episode(survey.arranger)
    if text := _departure(survey, f"an episode of {extremes.LONG_EPISODE} steps", trial, rescaled):
        survey.fault("sum-cut-short", text)


def _departure(
    survey: Survey, what: str, trial: Trial, formula: Formula, weigh: Formula | None = None
) -> str | None:
    try:
        actual = (weigh or survey.weights)(trial)
    except FunctionError:
        survey.missed.append(f"{what}, on which it fails")
        return None
    expected = formula(trial)
    if agree(actual, expected, SLACK):
        return None
    survey.show(trial, expected, actual)
    step = int((abs(actual - expected) * differs(actual, expected, SLACK)).argmax())
    return (
        f"Given {what}, step {trial.calls.t[step]} has the weight {figure(actual[step])}, and the "
        f"formula gives {figure(expected[step])}."
    )
