"""A function's first runs, under a wrong critic, which the experiments then vary."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats, Integers
from tabpg.checks.calling import CheckedFunction
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import TOLERANCE, agree
from tabpg.checks.failing_episode import SideBySide
from tabpg.checks.formulas.rollout import Rollout, joined
from tabpg.checks.options import DEFAULT_GROUP
from tabpg.checks.probes.calls import EPISODES_PER_CALL, Arranger
from tabpg.checks.probes.models import Probe, common_width, rich_probes
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.enumeration import Episodes
from tabpg.episodes.user_function import FunctionError
from tabpg.lazy import cached_property
from tabpg.policies.tabular import Softmax

MAX_SURVEYED_KINDS = 100
_LEAST_GROUPS = 6
# Ten or so steps of each kind tell its coefficients apart.
_DRAWS = 9
_LARGE = 1e7


class Plan(NamedTuple):
    """Episodes, and a row of indices into them for each group, or else for each episode."""

    probe: Probe
    episodes: Episodes
    units: Integers

    @classmethod
    def of(cls, probe: Probe, arranger: Arranger, seed: int) -> "Plan":
        """Every kind of episode if they are few, in an order that varies from call to call."""
        group, rng = arranger.options.group or 1, np.random.default_rng(seed)
        count = max(arranger.per_call, _LEAST_GROUPS, 48 // group if group > 1 else 0)
        if probe.pool is None or len(probe.pool.chances) > MAX_SURVEYED_KINDS:
            return cls(probe, *probe.draw(max(count, 48 // group), group, arranger.options.seed))
        episodes, _, starts = probe.pool
        kinds = rng.permutation(len(starts))
        count = max(count, len(kinds) + (group > 1)) + (arranger.options.mdp is not None) * count
        count += -count % arranger.per_call
        leaders = np.concatenate([kinds, rng.choice(kinds, count - len(kinds))])
        units = np.array([rng.choice(np.flatnonzero(starts == starts[k]), group) for k in leaders])
        units[:, 0] = leaders
        units[-1] = units[-1, 0]  # A group whose rewards all tie.
        return cls(probe, episodes, units)

    def without_single_steps(self) -> "Plan":
        return self._replace(units=self.units[np.diff(self.episodes.offsets)[self.units[:, 0]] > 1])

    def trial(
        self, arranger: Arranger, units: Integers | None = None, whole_calls: bool = False
    ) -> Trial:
        units = self.units if units is None else units
        calls = arranger.arrange(self.probe, self.episodes, units, whole_calls=whole_calls)
        return Trial.of(calls, self.probe.wrong_critic)


class Survey:
    """Building one calls the function, and so raises `FunctionError` if that fails.

    `findings` are departures whatever the function's mean is. `provisional` ones are departures
    from the formula, which the default check forgives if the mean is right. `shown` are comparisons
    from which a failing episode can be taken, and `missed` is what no experiment reached.
    """

    def __init__(self, user: CheckedFunction, quick: bool = False) -> None:
        """A `quick` one runs on the first probe alone."""
        self.user, self.quick = user, quick
        self.findings: list[Finding] = []
        self.provisional: list[Finding] = []
        self.notes: list[str] = []
        self.missed: list[str] = []
        self.shown: list[SideBySide] = []
        self._results: dict[Trial, dict[str, Floats]] = {}
        self._offsets: dict[tuple[object, ...], Floats] = {}
        self.plans: list[Plan] = []
        self.trials: list[Trial] = []
        self._draws: list[Trial] = []
        self._start()
        if self._uses_group_ids():
            user.options = replace(user.options, group=DEFAULT_GROUP)
            self.notes.append(
                f"It uses group_ids, so it was given groups of {DEFAULT_GROUP}. Pass group= for "
                "your size."
            )
            self._start()
        self.repeatable = bool(user.repeatable)
        self.measurable = self.options.level != "gradient" or self._takes_any_states()
        self.has_offset = self.measurable and self.repeatable and self._shows_offset()

    @property
    def tolerance(self) -> float:
        return self.user.tolerance

    @property
    def rollout(self) -> Rollout:
        return joined([trial.rollout for trial in self.trials])

    @property
    def advantages(self) -> Floats:
        """Those that the batches hold, at each step of `rollout`."""
        return np.concatenate([trial.advantages for trial in self.trials])

    def fault(self, name: str, text: str) -> None:
        self.findings.append(Finding(name, text))

    def show(self, trial: Trial, expected: Floats, actual: Floats, what: str = "weight") -> None:
        self.shown.append(SideBySide(trial, expected, actual, what))

    def results(self, trial: Trial) -> dict[str, Floats]:
        """All that the function gives, by cell."""
        if trial not in self._results:
            self._results[trial] = self.user.run(trial)
        return self._results[trial]

    def output(self, trial: Trial, only: int | None = None) -> Floats:
        """By step: an advantage function's weights, or else the slopes in the policy's outputs."""
        results = self.results(trial) if only is None else self.user.run(trial, only)
        if "weights" in results:
            return results["weights"][trial.calls.cell]
        return results["slopes"][trial.outputs.sources(trial.scoring)] * trial.calls.mask[:, None]

    def offset(self, trial: Trial) -> Floats:
        """The output when every reward, value and advantage is 0: a regulariser, or a baseline."""
        return self.unrewarded(
            trial if trial.log_ratios.any() else replace(trial, k1=np.zeros(len(trial.k1)))
        )

    def unrewarded(self, trial: Trial) -> Floats:
        """As `offset`, with the trial's own reference policy even at a ratio of 1."""
        policies = trial.log_ratios.tobytes(), trial.k1.tobytes()
        key = trial.calls, trial.chosen, trial.scoring, policies
        if key not in self._offsets:
            self._offsets[key] = self._without_rewards(trial)
        return self._offsets[key]

    def _without_rewards(self, trial: Trial) -> Floats:
        noted = self.user.nan_on_one_step
        try:
            return self.output(trial.times(0))
        except FunctionError:
            # Whitening without an ε gives 0/0 there. It is odd in its input, so this cancels it.
            both = self.output(trial), self.output(trial.times(-1))
            return np.where(agree(both[0], -both[1], self.tolerance), 0, sum(both) / 2)
        finally:
            self.user.nan_on_one_step = noted

    def signal(self, trial: Trial, only: int | None = None) -> Floats:
        """The output less its offset."""
        if self.has_offset and self._whitens:
            # Whitening mixes the offset in, but loses it beside large enough rewards and values.
            return self.output(trial.times(_LARGE), only)
        output = self.output(trial, only)
        if not self.has_offset and not (trial.log_ratios.any() and "ref_logp" in self.user.read):
            return output
        return output - (self.offset(trial).T * (only is None or trial.calls.call == only)).T

    def weights(self, trial: Trial, only: int | None = None) -> Floats:
        """Each step's weight on its score."""
        return trial.on_score(self.signal(trial, only))

    def raw_weights(self, trial: Trial, only: int | None = None) -> Floats:
        """The same with the offset left in."""
        return trial.on_score(self.output(trial, only))

    def all_weights(self, trials: list[Trial] | None = None) -> Floats:
        return np.concatenate([self.weights(trial) for trial in trials or self.trials])

    def draws(self) -> list[Trial]:
        """The same calls with random rewards and values, all under the first probe's γ and λ."""
        if not self._draws:
            rng, first = np.random.default_rng(1), self.trials[0]
            trials = [t for t in self.trials if t is first or t.calls.probe.mdp.name != "ladder"]
            count = min(_DRAWS, -(-_DRAWS * EPISODES_PER_CALL // self.arranger.per_call))
            self._draws = [t.redrawn(rng, first.gamma, first.lam) for t in trials * count]
        return self._draws

    def _shows_offset(self) -> bool:
        offset, output = self.offset(self.trials[0]), self.output(self.trials[0])
        return bool(abs(offset).max() > 0.05 * TOLERANCE * abs(output).max() + 1e-12)

    @property
    def is_imprecise(self) -> bool:
        """Whether the tolerance is too wide for the trials that turn on small differences."""
        return self.tolerance > 10 * TOLERANCE

    @cached_property
    def _whitens(self) -> bool:
        if self.options.level != "advantages":
            return False
        usual, large = (abs(self.output(self.trials[0].times(c))).max() for c in (1, _LARGE))
        return bool(0 < large < 100 * usual)

    def _start(self) -> None:
        self.options = options = self.user.options
        self.probes = rich_probes(options)
        self.arranger = Arranger(options, common_width(self.probes, options), options.cuts)
        if not self._runs_on_several_groups():
            self._run(one_group=True)
            self.notes.append(
                "It fails on several groups at once, so it was called with one at a time. The "
                "verdict does not hold for a batch of several."
            )
        if self.user.nan_on_one_step and not options.group:
            self.plans = [plan.without_single_steps() for plan in self.plans]
            self.trials = [plan.trial(self.arranger) for plan in self.plans]
        elif self.arranger.fills_rows and not options.cuts and self._bootstraps_cut_rows():
            self._run(cut_rows=True)

    def _runs_on_several_groups(self) -> bool:
        """Run it as usual. A failure is raised, unless one group to a call might avoid it."""
        try:
            self._run()
        except FunctionError:
            is_one = not self.options.group or self.arranger.per_call == 1
            if is_one or "group_ids" in self.user.read:
                raise
            return False
        return True

    def _run(self, one_group: bool = False, cut_rows: bool = False) -> None:
        arranger = self.arranger
        self.arranger = replace(
            arranger, one_group=one_group, cut_rows=cut_rows or arranger.cut_rows
        )
        probes = self.probes[:1] if self.quick else self.probes
        self.plans = [Plan.of(probe, self.arranger, seed) for seed, probe in enumerate(probes)]
        self.trials = [plan.trial(self.arranger) for plan in self.plans]
        for trial in self.trials:
            if self.options.level == "gradient":
                self.user.gradients(trial)
            else:
                self.results(trial)

    def _first_call(self, **fields: Integers) -> Floats:
        trial = self.trials[0]
        theta = {"theta": trial.calls.probe.policy.source.theta}
        given = theta | fields if self.options.level == "gradient" else fields
        return next(iter(self.user.call(trial, 0, **given).values()))

    def _uses_group_ids(self) -> bool:
        options = self.options
        if options.group or options.layout not in ("padded", "flat") or options.max_steps:
            return False
        if "group_ids" not in self.user.read or (options.batch or DEFAULT_GROUP) % DEFAULT_GROUP:
            return False
        ids = np.arange(self.trials[0].calls.rows_per_call) // 2
        try:
            plain, regrouped = self._first_call(), self._first_call(group_ids=ids)
        except FunctionError:
            return True
        return bool(self.user.repeatable) and not agree(plain, regrouped, self.tolerance)

    def _bootstraps_cut_rows(self) -> bool:
        """GAE that knows nothing of time limits usually still has to handle the end of a row."""
        if self.options.expect != "gae" or self.options.level != "advantages":
            return False
        trial = self.plans[0].trial(replace(self.arranger, cut_rows=True))
        try:
            ends = self.output(trial)[trial.rollout.edge]
        except FunctionError:
            return False
        unbooted = (trial.rewards - trial.values)[trial.rollout.edge]
        return bool(ends.any()) and not agree(ends, unbooted, self.tolerance)

    def _takes_any_states(self) -> bool:
        """Whether a gradient can be read step by step, by giving each step a state of its own."""
        policy, mdp = self.probes[0].policy, self.probes[0].mdp
        if type(policy.source) is not Softmax or policy.shape != mdp.offered.shape:
            return False
        try:
            self.results(self.trials[0])
        except FunctionError:
            return False
        return policy.features is None
