"""The main job: estimators side by side, against the true gradient."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabpg.arrays import Floats, flag, whole
from tabpg.display import Plottable, Summary, percent, rounded
from tabpg.errors import EstimatorError, NeverEndsError, PolicyError, TooLargeError, suggest
from tabpg.estimators.base import Estimator
from tabpg.estimators.problem import Problem
from tabpg.estimators.specs import EstimatorLike, alternatives, as_estimator
from tabpg.exact_moments import figures
from tabpg.files import write_csv
from tabpg.formats.loading import ModelLike
from tabpg.limits import require_memory, within_memory
from tabpg.lq.policies import Deterministic
from tabpg.models.mdp import MDP
from tabpg.sampling.job import ESTIMATE_COST
from tabpg.sampling.stages.random import seed_key
from tabpg.studies.assessment import Assessment, assess
from tabpg.threads import thread_count
from tabpg.verbs.estimates import Sampler
from tabpg.verbs.problems import AnyPolicy, problem_for
from tabpg.verbs.routing import job_for

# The work of a comparison with no n, in steps: about a second. It is a count, so that it repeats.
BUDGET = 2.5e8
LEAST_N = 32
EPISODIC = (
    "total-return",
    "reinforce",
    "reinforce:baseline=value",
    "gae",
    "actor-critic",
    "q-critic",
    "all-actions",
)
AVERAGE = (
    "gpomdp",
    "gpomdp:beta=0.5,baseline=value",
    "gpomdp:baseline=value",
    "gpomdp:beta=0.99,baseline=value",
)
DETERMINISTIC = ("model-based", "spsa", "finite-difference")

Estimators = EstimatorLike | Iterable[EstimatorLike] | Mapping[str, EstimatorLike] | None
Progress = Callable[[str, float], object]
"""Called with what is being done, and the share of the whole that is finished."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Plottable):
    """A row per estimator, reached by position or by name: `comparison["reinforce"]`.

    `skipped` gives the reason why each missing member of the default set does not exist here.
    """

    problem: Problem[Any, Any]
    estimators: tuple[Assessment, ...]
    skipped: Mapping[str, str]
    seed: int

    json_keys = ("model", "objective", "J", "gradient", "seed", "estimators", "skipped", "notes")

    @property
    def mdp(self) -> Any:
        return self.problem.mdp

    @property
    def model(self) -> str:
        return self.mdp.name

    @property
    def objective(self) -> str:
        return self.mdp.objective

    @property
    def J(self) -> float:
        return self.problem.truth.J

    @property
    def gradient(self) -> Floats:
        return self.problem.truth.gradient

    @property
    def notes(self) -> list[str]:
        """What was assumed of the model, and each remark once, with the estimators it concerns."""
        concerned: dict[str, list[str]] = {}
        for row in self:
            for note in row.notes:
                if note not in self.mdp.notes:
                    concerned.setdefault(note, []).append(row.name)
        remarks = [
            note if len(names) == len(self) > 1 else f"{', '.join(names)}: {note}"
            for note, names in concerned.items()
        ]
        return [*self.mdp.notes, *remarks]

    def __iter__(self) -> Iterator[Assessment]:
        return iter(self.estimators)

    def __len__(self) -> int:
        return len(self.estimators)

    def __getitem__(self, key: int | str) -> Assessment:
        if not isinstance(key, str):
            return self.estimators[key]
        rows = {row.name: row for row in reversed(self.estimators)}
        name = key
        with suppress(EstimatorError):
            name = key if key in rows else as_estimator(key).spec
        if name not in rows:
            raise EstimatorError(f"{key!r} was not compared. {suggest(key, rows)}")
        return rows[name]

    @property
    def records(self) -> list[dict[str, Any]]:
        """A flat dictionary per estimator, as `pandas.DataFrame` takes them."""
        shared = {"model": self.model, "objective": self.objective, "J": self.J}
        return [shared | {"estimator": row.name} | row.figures for row in self]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_csv(path, self.records)

    def summary(self) -> Summary:
        columns = (
            "estimator",
            "verdict",
            "exact bias",
            "sample error",
            "exact variance",
            "sample variance",
            "n for 10%",
            "steps for 10%",
        )
        rows = [
            (
                row.name,
                row.verdict,
                percent(row.relative_bias),
                percent(row.error),
                rounded(row.exact_total_variance, 4),
                rounded(row.total_variance, 4),
                _count(row.episodes_needed),
                _count(row.steps_needed),
            )
            for row in self
        ]
        size, sizes = self.gradient.size, sorted({row.n for row in self})
        title = (
            f"{self.mdp.title}: J = {self.J:.6g}, |gradient| = {figures.norm(self.gradient):.6g}, "
            f"{size:,} parameter{'s' if size > 1 else ''}"
        )
        drawn = f"{sizes[0]:,}" + (f" to {sizes[-1]:,}" if len(sizes) > 1 else "")
        notes = [
            f"Each sample has n = {drawn} estimates (seed {self.seed}). Bias and error are shares "
            "of the target's norm.",
            "Variance is that of one estimate, summed over the parameters. The last two columns "
            "give what a 10% error needs.",
            *(_sampled_note(row) for row in self if row.moments is None),
            *self.notes,
            *(f"Left out: {reason}" for reason in dict.fromkeys(self.skipped.values())),
        ]
        return Summary(title, columns, rows, notes)


def _count(count: float) -> float | None:
    return None if math.isnan(count) else math.ceil(count) if count < 1e10 else rounded(count)


def _sampled_note(row: Assessment) -> str:
    if row.judged_by_limit:
        return f"{row.name}: the verdict is that on its exact limit with a large batch."
    if row.verdict == "biased" or row.detectable_bias is None:
        return f"{row.name}: the verdict comes from the sample."
    return f"{row.name}: the sample could have missed a bias below {percent(row.detectable_bias)}."


@within_memory
def compare(
    mdp: ModelLike,
    policy: AnyPolicy = None,
    estimators: Estimators = None,
    n: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    *,
    exact: bool = True,
    progress: Progress | None = None,
) -> Comparison:
    """Sample each estimator, find its exact moments where they exist, and judge it.

    Args:
        mdp, policy: As for `moments`.
        estimators: A list of specs, objects or functions; a mapping from labels to such; or None
            for a default set. A spec may list choices in braces, as in "gae:lam={0,0.9}".
        n: The estimates of each. With None, all get the same number of environment steps, chosen so
            that sampling takes about a second.
        seed: All share it, and so share their episodes.
        threads: How many to use, or None for every core.
        exact: False judges by the samples alone.
        progress: Called with the label of the estimator under way, and the share of the work done.

    Returns:
        A table with a row per estimator, which may be looked up by its label or position.

    >>> table = tabpg.compare("short-corridor", None, ["gae", "gae:critic=0"], n=1000)
    >>> [row.verdict for row in table]
    ['unbiased', 'biased']
    """
    n, exact = None if n is None else whole(n, "n", least=2), flag(exact, "exact")
    seed_key(seed)  # Bad values are refused before any long work.
    thread_count(threads)
    report = progress or (lambda label, share: None)
    problem = problem_for(mdp, policy)
    declared = _labelled(_defaults(problem) if estimators is None else estimators)
    if not declared:
        raise EstimatorError("The list of estimators is empty. Name one, or pass None for a set.")
    if isinstance(problem.mdp, MDP) and problem.mdp.horizon:
        # V at every step is held throughout, and critics and verdicts work on copies of it.
        size = 4 * 8 * problem.mdp.horizon * problem.mdp.n_states
        require_memory(size, "A comparison", "Shorten or lift the horizon, or use sample().")
    report("solving", 0.0)
    _ = problem.truth
    # Jobs are made twice, as together they could hold many copies of a large model.
    planned: list[_Planned] = []
    skipped = {}
    for label, estimator in declared:
        try:
            job = job_for(problem, estimator)
        except (EstimatorError, NeverEndsError, PolicyError, TooLargeError) as reason:
            if estimators is not None or (not planned and estimator is declared[-1][1]):
                raise
            skipped[estimator.spec] = str(reason)
            continue
        steps = max(job.exact_steps() if job.exact_steps else job.steps, 1.0)
        step_cost = job.cost / max(job.steps, 1.0) + ESTIMATE_COST / steps
        planned.append(_Planned(label, estimator, steps, step_cost))
    steps_each = BUDGET / sum(each.step_cost for each in planned)

    rows: list[Assessment] = []
    for label, estimator, steps, _ in planned:
        count = n or max(int(rounded(steps_each / steps, 2) or 0), LEAST_N)
        meter = _Meter(report, label, len(rows) / len(planned), 1 / len(planned) / count)
        run = Sampler(problem, estimator)
        sample = run.sample(count, seed, threads, progress=meter)
        rows.append(assess(sample, exact, label, steps if run.job.exact_steps else None))
    return Comparison(problem, tuple(rows), skipped, seed)


class _Planned(NamedTuple):
    """An estimator to sample: the steps in one estimate, and the work that each step takes."""

    label: str
    estimator: Estimator
    steps: float
    step_cost: float


def _labelled(estimators: Any) -> list[tuple[str, Estimator]]:
    if isinstance(estimators, Mapping):
        return [(str(label), as_estimator(item)) for label, item in estimators.items()]
    listed = isinstance(estimators, Iterable) and not isinstance(estimators, str)
    items = [
        item for given in (estimators if listed else [estimators]) for item in alternatives(given)
    ]
    labelled, seen = [], Counter[str]()
    for estimator in map(as_estimator, items):  # Arrays and functions may look alike in a spec.
        spec = estimator.spec
        seen[spec] += 1
        labelled.append((spec if seen[spec] == 1 else f"{spec} ({seen[spec]})", estimator))
    return labelled


def _defaults(problem: Problem[Any, Any]) -> tuple[str, ...]:
    if isinstance(problem.mdp, MDP):
        return AVERAGE if problem.mdp.average else EPISODIC
    return DETERMINISTIC if isinstance(problem.policy.source, Deterministic) else EPISODIC[:-1]


@dataclass
class _Meter:
    report: Progress
    label: str
    share: float
    share_per_estimate: float

    def __call__(self, finished: int) -> None:
        self.share += finished * self.share_per_estimate
        self.report(self.label, self.share)
