"""Putting one function through the probes: its survey, its habits and its expectation."""

import copy
import dataclasses
from collections.abc import Iterator

import numpy as np

from tabpg.checks import survey
from tabpg.checks.bench import Bench
from tabpg.checks.designs import Design, common_width, sample_size
from tabpg.checks.expectation import Finding, Measurement, judge_exactly, judge_sample, measure
from tabpg.checks.formula import Formula
from tabpg.checks.levels import express
from tabpg.checks.matching import band
from tabpg.checks.options import Options
from tabpg.checks.probes import Probe, cut_row_probe, rich_probes, small_probes
from tabpg.checks.readings import targets
from tabpg.checks.reference import Reference
from tabpg.checks.subject import TOLERANCE, InvalidError, Run, Subject
from tabpg.checks.trials import Trial
from tabpg.checks.wording import named_scales
from tabpg.lazy import cached_property

# Of these, a function that couples episodes is given the first that it does not raise on.
COUPLED_BATCHES = (4, 8, 24)
_MEASURED_CELLS, _COMPARED_CELLS = 200_000, 20_000


class _Twin(Subject):
    """A formula, in full precision, standing in for a function that it matches."""

    def __init__(self, formula: Formula, options: Options) -> None:
        self.formula, self.options, self.tolerance = formula, options, TOLERANCE

    def run(self, trial: Trial) -> Run:
        weights = Reference(trial, self.options).weights(self.formula)
        return Run(trial, express(self.options.level, trial, *weights))


class Examination:
    """Building one runs the survey, and so raises `InvalidError` if the function does."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.options = subject, subject.options
        options = self.options
        self.probes = rich_probes(options)
        self.bench = Bench(options, common_width(self.probes, options), options.cuts)
        try:
            self._survey()
        except InvalidError:
            if not options.group or self.bench.per_call == 1 or "group_ids" in subject.read:
                raise
            self._survey(one_group=True)
        if not self.habits.separable and self.habits.repeatable and options.group:
            if survey.takes_one_group(subject, self.bench, self.plans[0]):
                self._survey(one_group=True)
        elif self.bench.fills_rows and not options.cuts and self._bootstraps_cut_rows():
            self._survey(cut_rows=True)

    def _survey(self, **changes: bool) -> None:
        self.bench = bench = dataclasses.replace(self.bench, **changes)  # type: ignore[arg-type]
        self.plans = [survey.plan(probe, bench) for probe in self.probes]
        self.runs = [self.subject.run(plan.trial(bench)) for plan in self.plans]
        self.habits = survey.observe(self.subject, bench, self.plans, self.runs)

    def _bootstraps_cut_rows(self) -> bool:
        """GAE that knows nothing of time limits usually still has to handle the end of a row."""
        if self.options.expect != "gae" or self.options.level != "advantages":
            return False
        try:
            trial, output, _ = self.subject.run(
                self.plans[0].trial(dataclasses.replace(self.bench, cut_rows=True))
            )
        except InvalidError:
            return False
        ends, limits = trial.cut_rows, band(output, self.subject.tolerance)[trial.cut_rows]
        unbooted = (trial["rewards"] - trial["values"])[ends]
        return not any((abs(output[ends] - form) <= limits).all() for form in (0, unbooted))

    @property
    def coupled(self) -> bool:
        """Whether one episode's output can depend on another."""
        return bool(self.options.group) or (self.habits.repeatable and not self.habits.separable)

    @cached_property
    def design(self) -> Design:
        options, bench, group = self.options, self.bench, self.options.group or 1
        if not self.habits.repeatable:
            return Design(bench, bench.per_call * group, True)
        size = (
            group
            if self.habits.separable
            else options.batch or options.group or self._least_batch()
        )
        if size == 1:
            return Design(bench, 1, not self.habits.separable)
        ordered = size == group or not options.group
        ordered = ordered and not survey.ignores_order(self.subject, bench, self.plans[0], size)
        return Design(bench, size, not self.habits.separable, ordered)

    def _least_batch(self) -> int:
        plan = self.plans[0]
        for size in COUPLED_BATCHES[:-1]:
            try:
                self.subject.run(plan.trial(self.bench, np.resize(plan.units, (1, size)), True))
            except InvalidError as failure:
                if failure.error:
                    continue
            return size
        return COUPLED_BATCHES[-1]

    def scales(self, design: Design | None = None) -> dict[str, float]:
        """The named scales in the survey, or under a design."""
        trial, size = self.runs[0].trial, self.options.group or 1
        width, averaged = trial.shape(0)[-1], trial.averaged
        if design and design.whole_calls:
            size = averaged = design.size
        return named_scales(self.options, width, averaged, size)

    def expectation(self) -> Finding:
        """The function's mean under an exact critic, against each gradient that it might be."""
        options, design = self.options, self.design
        own, alone = options.mdp is not None, design.size == 1
        if own or not alone:
            probes = design.affordable(self.probes if own else small_probes(options), 2 - own)
        else:
            probes = self.probes + [cut_row_probe(options)] * (
                self.bench.fills_rows and options.cuts
            )
        exact = bool(probes) and self.habits.repeatable
        if not exact:
            probes = self.probes[:2] + self.probes[-1:] * options.holes
        measurements = [self._measure(probe, exact, len(probes)) for probe in probes]
        finding = self._judge(measurements, exact)
        if own and finding.scale != 1 and finding.outcome != "biased":
            # On one model and policy, a bias along the gradient looks like a scale.
            measurements.append(self._measure(self.probes[0].nudged, exact, 1))
            finding = self._judge(measurements, exact)
        return finding

    def _measure(self, probe: Probe, exact: bool, share: int) -> Measurement:
        design, critic = self.design, probe.exact_critic
        if exact:
            trials = design.enumerated(probe, critic, _MEASURED_CELLS)
        else:
            if self.options.level == "gradient" and not design.whole_calls:
                design = Design(self.bench, design.size * self.bench.per_call, True)
            count = -(-sample_size(self.options, self.bench.width) // (design.size * share))
            trials = design.sampled(probe, critic, count, _MEASURED_CELLS)
        formulas = targets(self.options, paired=not exact)
        return measure(self.subject, probe, trials, formulas, design.size)

    def _judge(self, measurements: list[Measurement], exact: bool) -> Finding:
        if exact:
            return judge_exactly(measurements, self.subject.tolerance)
        scales = list(self.scales(self.design).values())
        return judge_sample(measurements, self.options, self.subject.tolerance, scales)

    def hides_bias(self, formula: Formula) -> bool:
        """Whether the function's low precision is all that lets this faulty formula pass."""
        if self.subject.tolerance <= TOLERANCE or not self.habits.repeatable:
            return False
        twin = copy.copy(self)
        twin.subject = _Twin(formula, self.options)
        return twin.expectation().outcome == "biased"

    def further_trials(self) -> tuple[Iterator[Trial], bool]:
        """The rest of the user's own model, for a formula; and whether they are the whole of it."""
        probe, bench, group = self.probes[0], self.bench, self.options.group or 1
        design = Design(bench, group, False)
        if design.affordable([probe], 1):
            return design.enumerated(probe, probe.wrong_critic, _COMPARED_CELLS), True
        if self.options.level == "gradient":
            design = Design(bench, group * bench.per_call, True)
        count = -(-sample_size(self.options, bench.width) // design.size)
        return design.sampled(probe, probe.wrong_critic, count, _COMPARED_CELLS), False

    def single_episode_runs(self) -> list[Run]:
        """For a gradient that is a mean over episodes, calls that hold only one kind each."""
        if self.options.level != "gradient" or not self.habits.separable:
            return []
        firsts = (np.unique(plan.units, axis=0, return_index=True)[1] for plan in self.plans)
        pairs = zip(self.plans, firsts, strict=True)
        return [self.subject.run(survey.copies(plan, self.bench, first)) for plan, first in pairs]
