"""Putting one function through the experiments, and weighing what they find."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.findings import DROPPED_DISCOUNT, UNEXPLAINED, Finding
from tabpg.checks.diagnosis.numbers import agree, figure
from tabpg.checks.experiments import critic, impulses, ratios, regularisers, scores, ties, weights
from tabpg.checks.experiments.extremes import read_extremes
from tabpg.checks.failing_episode import SideBySide
from tabpg.checks.formulas.normalisation import Normalisation, Scope
from tabpg.checks.formulas.objectives import RatioRule, Surrogate
from tabpg.checks.probes.batches import Runner, UnitDesign
from tabpg.checks.probes.expectation import (
    Expectation,
    bias_from_baseline,
    expectation,
    unseen_events,
)
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.user_function import FunctionError

_COMPARED_CELLS = 20_000
_MAX_FREE_UNIT = 64
# Under the default, these differences from a formula count only if the mean is wrong too.
_HARMLESS_IF_UNBIASED = ("wrong-coefficient", "wrong-scale", "td-on-lambda-return")
# The probes for the mean may not meet these, so they stand whatever it is.
_OF_DROPS = (
    "last-step-dropped",
    "truncated-step-dropped",
    "cut-answers-dropped",
    "cut-answers-in-divisor",
)
# Baselines that shrink the mean by (K−1)/K at every batch size, and do nothing else to it.
_SHRINKING = (Scope.BATCH, Scope.TIME_CELLS)


@dataclass(eq=False)
class Examination:
    """`scale` is the function's constant. `unsure` says that a sample, or rounding, left it open.

    `episodes` is how many were compared with the formula, and `exhaustive` whether that is all.
    """

    survey: Survey
    scales: dict[str, float]
    reading: Reading | None = None
    rule: RatioRule | None = None
    of_ratios: list[Finding] = field(default_factory=list)
    caps: str = ""
    terms: tuple[regularisers.Term, ...] = ()
    mean: Expectation | None = None
    scale: float = 1.0
    remarks: list[str] = field(default_factory=list)
    unsure: bool = False
    episodes: int = 0
    exhaustive: bool = True
    weighable: bool = True

    def run(self) -> None:
        survey, options = self.survey, self.survey.options
        if options.level == "advantages" and (swapped := critic.swapped_outputs(survey)):
            if swapped.name not in options.allow:
                survey.findings.append(swapped)
                return
            survey.user.targets_first = True
            self.survey = survey = Survey(survey.user)
            survey.findings.append(swapped)
        self._read_weights()
        can_experiment = survey.repeatable and survey.measurable
        if can_experiment:
            self._read_the_rest()
        elif options.level == "advantages" and "targets" in survey.results(survey.trials[0]):
            survey.missed.append("its value targets, as it is random or has a state")
        if options.expect == "unbiased":
            self._weigh_by_mean()
        else:
            self._weigh_by_formula()
        if can_experiment and (self.weighable or not self.faults):
            if not self.weighable:  # Its gradient is no score, and yet its mean is right.
                self._read_ratios()
            terms = list(self.terms)
            rule = None if self.faults else self.rule
            regularisers.judge_regularisers(survey, terms, self.reading, self._raw_scale, rule)
        if can_experiment and self.weighable and not self.faults:
            read_extremes(survey, self.reading)

    @property
    def faults(self) -> list[Finding]:
        """The findings so far that would make the verdict wrong."""
        options = self.survey.options
        counted = [each for each in self.survey.findings if options.strict or not each.practice]
        return [each for each in counted if each.name not in (*options.allow, DROPPED_DISCOUNT)]

    @property
    def unmeasured(self) -> list[str]:
        """The parts of a random or stateful function that no sample of its mean can judge."""
        survey, options = self.survey, self.survey.options
        has_ratio = options.level == "loss" and survey.user.read & {"old_logp", "old_head_logp"}
        parts = {
            "its use of the ratio": has_ratio or options.off_policy or options.clip,
            "its entropy term": options.entropy,
            "its KL term": options.kl,
            "what it detaches": options.attached,
        }
        return [part for part, matters in parts.items() if matters and not survey.repeatable]

    @property
    def _raw_scale(self) -> float:
        """What multiplies the advantages. RLOO's are those of the group's mean, times K/(K−1)."""
        reading, options = self.reading, self.survey.options
        if reading is None:
            return self.scale
        scale, size = abs(reading.scale), options.group
        if not size or reading.normalisation.baseline != Scope.GROUP:
            return scale
        shrunk = scale * (size - 1) / size
        usual = weights.usual_scales(self.scales)
        if options.algorithm.grouped:
            return shrunk if options.expect == "rloo" else scale
        return shrunk if any(abs(shrunk / value - 1) < 1e-4 for value in usual) else scale

    def _read_weights(self) -> None:
        survey, level = self.survey, self.survey.options.level
        self.weighable = survey.measurable
        if level != "advantages" and survey.measurable and survey.repeatable:
            self.weighable = scores.read_scores(survey)
        if self.weighable:
            self.reading = weights.read_weights(survey)
            if self.reading is None and survey.repeatable:
                self.weighable = ratios.read_first_ratio(survey)
        if level == "gradient" and survey.repeatable:
            self.reading = weights.read_gradients(survey, self.reading)
        self.episodes = sum(len(trial.calls.lengths) for trial in survey.trials)
        if survey.options.mdp is not None and survey.options.expect != "unbiased":
            self._compare_on_the_whole_model()

    def _compare_on_the_whole_model(self) -> None:
        survey, reading = self.survey, self.reading
        if not (reading and reading.exact) or any(not each.practice for each in reading.findings):
            return
        probe, by_call = survey.probes[0], survey.options.level == "gradient"
        design = UnitDesign(
            survey.arranger, Runner(survey.weights, by_call), survey.options.group or 1
        )
        self.exhaustive = bool(design.affordable([probe], 1))
        if by_call and not self.exhaustive:
            design = replace(design, size=design.size * survey.arranger.per_call, whole_calls=True)
        trials = design.enumerated if self.exhaustive else design.sampled
        for trial in trials(probe, probe.wrong_critic, _COMPARED_CELLS):
            trial = replace(trial, scoring=survey.trials[0].scoring)
            self.episodes += len(trial.calls.lengths)
            expected = weights.predicted(reading, trial)
            if by_call:
                expected = weights.call_gradients(trial, expected)
            actual = survey.user.gradients(trial) if by_call else survey.weights(trial)
            if not agree(actual, expected, 3 * survey.tolerance):
                survey.trials, self.reading, self.exhaustive = [trial], None, True
                if by_call:
                    weights.read_gradients(survey, None)
                return
        if not self.exhaustive:
            self.unsure = unseen_events(probe, self.episodes)[0] == "inconclusive"

    def _read_the_rest(self) -> None:
        survey, options, reading = self.survey, self.survey.options, self.reading
        if self.weighable or (options.expect == "unbiased" and not survey.findings):
            self.terms = tuple(regularisers.read_regularisers(survey, reading))
        if options.level == "advantages":
            critic.read_targets(survey, reading)
            self.caps = ratios.read_traces(survey, reading) if options.off_policy else ""
        elif self.weighable:
            self._read_ratios()
        if reading is None and self.rule and self.rule.surrogate == Surrogate.GSPO:
            # One ratio for the episode shares out its advantages, so it is given equal ones.
            survey.trials = [trial.with_one_advantage() for trial in survey.trials]
            self.reading = weights.read_weights(survey)
        if options.attached:
            critic.read_critic(survey)
        if options.group and reading and reading.exact:
            ties.read_ties(survey, reading)

    def _read_ratios(self) -> None:
        self.rule, self.of_ratios = ratios.read_ratios(self.survey, self.reading)
        self.survey.findings += self.of_ratios

    def _departures(self) -> list[Finding]:
        found = list(self.reading.findings) if self.reading else []
        # V-trace's policy weights are that extra step by definition.
        own = "td-on-lambda-return" if self.survey.options.off_policy else None
        return [each for each in found if each.name != own]

    def _weigh_by_formula(self) -> None:
        survey, reading = self.survey, self.reading
        survey.findings += [*self._departures(), *survey.provisional]
        self.scale = self._raw_scale
        self._show(explain=reading is None and self.weighable)
        algorithm = survey.options.algorithm
        if reading and not (algorithm.is_loss or algorithm.whitened):
            self._note_discount(reading.normalisation.discounted or reading.form.whole)
        if survey.repeatable and (self._has_twin or survey.options.level == "advantages"):
            with suppress(FunctionError):  # The mean only informs, and needs other batch sizes.
                self._take_cheap_mean()

    def _take_cheap_mean(self) -> None:
        options, design = self.survey.options, self._design()
        free = self._has_twin and (design.size <= _MAX_FREE_UNIT or options.batch)
        small = options.mdp is None or design.affordable(self.survey.probes, 1)
        if small and (free or design.size == 1):
            self._take_mean(design)

    def _weigh_by_mean(self) -> None:
        survey, reading = self.survey, self.reading
        provisional = [each for each in survey.provisional if each.name != "extra-baseline"]
        for each in self._departures():
            in_sum = reading is not None and each in reading.form.findings
            decides = (in_sum and each.name not in _HARMLESS_IF_UNBIASED) or each.name in _OF_DROPS
            if each.name != "extra-baseline":
                (survey.findings if decides else provisional).append(each)
        faulty, exact = bool(self.faults), reading is not None and reading.exact
        if faulty and not self._has_twin and survey.options.level != "advantages":
            outcome = "wrong already"  # Its mean would take many calls, and change nothing.
        else:
            mean = self._take_mean(self._design())
            outcome, self.scale = mean.outcome, mean.scale
            # A sample may be too small to show the bias of a formula that is known to have one.
            if reading and exact and provisional and not mean.exact and not _only_shrinks(reading):
                outcome = "biased"
            self.unsure = outcome == "inconclusive" and not (
                faulty or (mean.guessed and provisional)
            )
            if outcome == "unbiased":
                if self.weighable and survey.repeatable and not (faulty or exact):
                    survey.findings += impulses.hidden_faults(survey)
                if mean.exact and not (self.faults or self._has_twin):
                    self._weigh_with_a_baseline_error(mean, provisional)
                self._note_discount(mean.target.discounted)
        if outcome == "unbiased" or self.unsure:
            self._show(explain=False)
            return
        survey.findings += provisional
        if reading:
            self.scale = self._raw_scale
            self._note_discount(reading.normalisation.discounted or reading.form.whole)
        accounted_for = provisional or (reading and reading.findings)
        self._show(explain=outcome != "wrong already" and not accounted_for)

    def _weigh_with_a_baseline_error(self, mean: Expectation, provisional: list[Finding]) -> None:
        """An exact critic centres the weights, which hides a wrong factor beside them."""
        survey = self.survey
        if "values" not in survey.user.read:
            return
        if bias := bias_from_baseline(mean, survey.tolerance):
            text = (
                "Only an exact critic hides this. An error in V(s0), which is a mere baseline, "
                f"moves its mean by {figure(bias)} of the gradient's norm, and should not move it."
            )
            scored = [each for each in provisional if each.name == "wrong-score"]
            name = "wrong-score" if scored else "action-dependent-baseline"
            survey.findings += [*scored, Finding(name, text)]

    def _note_discount(self, discounted: bool) -> None:
        survey = self.survey
        matters = survey.options.level != "advantages" and (survey.rollout.gamma != 1).any()
        if matters and not discounted:
            text = "Step t's score has the weight A, where the discounted objective has γᵗA."
            survey.findings.append(Finding(DROPPED_DISCOUNT, text, practice=True))

    def _show(self, explain: bool) -> None:
        """Set the sound formula beside faulty weights. With `explain`, they still need a cause."""
        survey, reading, faults = self.survey, self.reading, self.faults
        in_weights = explain or (reading and any(each in faults for each in reading.findings))
        found = None
        if self.weighable and (in_weights or (faults and not survey.shown)):
            nearest = weights.nearest_reading(survey, reading, self.scales)
            actual = survey.raw_weights if survey.provisional else survey.weights
            survey.shown[:0] = [
                SideBySide(trial, weights.predicted(nearest, trial), actual(trial))
                for trial in survey.trials
            ]
            # A NumPy loss is slow to differentiate, so it is spared impulses where a name will do.
            slow = survey.options.level == "loss" and survey.user.backend == "numpy"
            if survey.repeatable and (explain or (in_weights and not slow)):
                found = impulses.explain_against(survey, nearest, actual)
        if found and explain:
            if weights.ignores_rewards(survey):  # Its ratios were read against no one advantage.
                survey.findings = [each for each in survey.findings if each not in self.of_ratios]
            survey.findings.append(found)
        elif found and found.name != "wrong-scale":
            self.remarks.append(f"The shortest case is {found.text}")
        elif explain and not faults:
            text = "It is wrong, and its weights could not be measured one input at a time."
            survey.fault(UNEXPLAINED, text)

    @property
    def _has_twin(self) -> bool:
        """Whether a formula gives the function's weights, and so can stand in for it."""
        survey, reading = self.survey, self.reading
        by_function = survey.options.mdp is not None and survey.options.expect == "unbiased"
        if reading is None or by_function or survey.provisional:
            return False
        # At another batch size, a formula can't tell whether the episode itself was left out.
        return reading.exact and not _only_shrinks(reading)

    def _design(self) -> UnitDesign:
        survey, reading = self.survey, self.reading
        if reading and self._has_twin:
            return UnitDesign.of(survey, Runner(partial(weights.predicted, reading), free=True))
        if survey.options.level == "gradient":
            return UnitDesign.of(survey, Runner(survey.user.gradients, by_call=True))
        return UnitDesign.of(survey, Runner(self._policy_term))

    def _policy_term(self, trial: Trial) -> Floats:
        trial = replace(trial, scoring=self.survey.trials[0].scoring)
        output = self.survey.output(trial)
        if output.ndim == 1:
            return output
        output = output - sum(term.output(trial) for term in self.terms if term.kl is None)
        return output if self.survey.options.plain_logits else trial.on_score(output)

    def _take_mean(self, design: UnitDesign) -> Expectation:
        reading = self.reading
        terms = [term for term in self.terms if not math.isnan(term.size)]
        added = partial(regularisers.mean_gradients, terms, self._raw_scale)
        sound = reading and not reading.form.findings and not reading.form.is_given
        nearest = reading.form if reading and sound else None
        scales = named_scales(self.survey, design.size).values()
        self.mean = expectation(self.survey, design, added, scales, nearest)
        return self.mean


def _only_shrinks(reading: Reading) -> bool:
    own = reading.normalisation
    bare = Normalisation(own.baseline, discounted=own.discounted)
    return own.baseline in _SHRINKING and own == bare


def named_scales(survey: Survey, size: int) -> dict[str, float]:
    """The constants that code has a reason to be off by, for K = `size` episodes that it couples.

    T is a row's width, and B the number of rows or episodes in a call.
    """
    calls = survey.trials[0].calls
    factors = {"1/T": 1 / calls.width} if calls.width else {}
    if survey.options.level != "advantages" and calls.averaged > 1:
        factors["B"] = calls.averaged
        if calls.width:
            factors["B/T"] = calls.averaged / calls.width
    if size == 1:
        return factors
    shrunk = (size - 1) / size
    factors |= {f"(K-1)/K × {name}": shrunk * value for name, value in factors.items()}
    return {"(K-1)/K": shrunk, **factors, "K/(K-1)": 1 / shrunk, "1/K": 1 / size, "K": size}
