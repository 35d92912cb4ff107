"""The report's plain sentences, each computed from the results."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tabpg.display import Summary, percent, rounded
from tabpg.errors import TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.estimators.custom import Custom
from tabpg.estimators.gpomdp import GPOMDP
from tabpg.estimators.likelihood_ratio import Reinforce
from tabpg.estimators.model_based import ModelBased
from tabpg.estimators.problem import Problem
from tabpg.estimators.weak_derivative import WeakDerivative
from tabpg.exact.optimal.optimum import Optimum
from tabpg.exact.solution import Solution
from tabpg.exact_moments.figures import norm
from tabpg.lq.solution import LQOptimum, LQSolution
from tabpg.models.mdp import MDP
from tabpg.report.assessments import (
    bias_share,
    has_yardstick,
    total_variance,
    undersampled,
)
from tabpg.report.wording import listed, readable, target_word
from tabpg.studies.assessment import Assessment
from tabpg.studies.comparison import Comparison
from tabpg.verbs.estimates import sample
from tabpg.verbs.routing import exact_moments

# Costs that differ by less than this share are a tie, since an episode's length is sampled.
TIE = 0.01
# The baselines are compared only if one exact variance takes fewer seconds than this.
BASELINE_PATIENCE = 3.0
BASELINES = {
    "none": "no baseline",
    "constant": "the best single number",
    "value": "the state's value",
    "optimal": "the best number per state",
}
SAMPLED_STEPS = 5e6


def about_the_policy(solution: Solution | LQSolution, optimum: Optimum | LQOptimum | None) -> str:
    size = norm(solution.gradient)
    sentence = f"This policy has J = {solution.J:.6g}, and its true gradient has norm {size:.4g}."
    if optimum is None:
        return sentence
    return f"{sentence} The best policy that sees the state has J = {optimum.J:.6g}."


def about_the_estimators(comparison: Comparison) -> Iterator[str]:
    rows = comparison.estimators
    resolved = [row for row in rows if not row.hidden_by_rounding]
    if known := [row for row in resolved if not undersampled(row)]:
        yield from _by_cost(known, len(rows)) if has_yardstick(known) else _by_variance(known)
    if hidden := [row.name for row in rows if row.hidden_by_rounding]:
        yield f"What {_are(hidden, 'costs', 'cost')} is unknown, as rounding hides the error."
    if unknown := [row.name for row in resolved if undersampled(row)]:
        yield (
            f"What {_are(unknown, 'costs', 'cost')} is unknown, as the sample missed the rare "
            "events that make up the variance. Use a larger n."
        )
    yield from _by_bias(rows)


def _by_bias(rows: Sequence[Assessment]) -> Iterator[str]:
    if biased := [row.name + _size_of_bias(row) for row in rows if row.verdict == "biased"]:
        yield f"{_are(biased)} biased."
    if consistent := [row.name for row in rows if row.verdict == "consistent"]:
        yield (
            f"{_are(consistent)} consistent: a finite batch has a bias, which a large one removes. "
            "The cost of a 10% error leaves that bias out."
        )
    undecided = [
        row.name for row in rows if row.hidden_by_rounding and row.verdict == "inconclusive"
    ]
    if undecided:
        yield f"{_are(undecided, 'gets', 'get')} no verdict, as rounding could hide a bias."
    if biased or consistent or undecided:
        return
    if all(row.moments is not None for row in rows):
        yield f"{'Every estimator here' if len(rows) > 1 else rows[0].name} is exactly unbiased."
    else:
        size = "even a large" if any(map(undersampled, rows)) else "a small"
        yield f"No bias was found, but {size} one could hide in the samples."


def _are(names: Sequence[str], singular: str = "is", plural: str = "are") -> str:
    return f"{listed(names, 'and')} {plural if len(names) > 1 else singular}"


def _size_of_bias(row: Assessment) -> str:
    share = bias_share(row)
    if share is None:
        return ""
    if row.judged_by_limit:
        return f" (by {percent(share)} in the limit)"
    return f" (by {percent(share)}, sampled)" if row.moments is None else f" (by {percent(share)})"


def _by_cost(rows: Sequence[Assessment], compared: int) -> Iterator[str]:
    """The best that a learner can run, and then the best with each thing that a learner lacks."""
    by_need: dict[str, list[Assessment]] = {}
    for row in sorted((row for row in rows if row.steps_needed < math.inf), key=_cost):
        by_need.setdefault(_need(row.sample.estimator), []).append(row)
    which = "here" if len(rows) == compared else "of known cost"
    if not by_need:
        yield f"No estimator {which} reaches a 10% error, however large its sample."
        return
    if usable := by_need.pop("", []):
        sentence = f"a 10% error takes about {_steps(usable[0], 'environment step')}"
        if usable[-1] not in _cheapest(usable):
            sentence += f", against {_steps(usable[-1])} for {_name(usable[-1])}"
        names = _cheapest_names(usable)
        if by_need:
            yield f"Use {names}, the best {which} that a learner can run: {sentence}."
        else:
            yield f"Use {names}: {sentence}." if len(rows) > 1 else f"With {names}, {sentence}."
    else:
        yield f"No estimator {which} is sure to reach a 10% error with only what a learner has."
    for need, able in by_need.items():
        sentence = f"Given {need}, {_cheapest_names(able)} would take "
        if not usable:
            yield f"{sentence}about {_steps(able[0], 'environment step')}."
        elif (share := _cost(able[0]) / _cost(usable[0])) < 1 - TIE:
            yield f"{sentence}{_steps(able[0])}, or {readable(1 / share)} times fewer."
        else:
            yield f"{sentence}{_steps(able[0])}, which is no better."


def _cheapest(ranked: Sequence[Assessment]) -> list[Assessment]:
    return [row for row in ranked if _cost(row) <= (1 + TIE) * _cost(ranked[0])]


def _cheapest_names(ranked: Sequence[Assessment]) -> str:
    return listed([_name(row) for row in _cheapest(ranked)], "or")


def _name(row: Assessment) -> str:
    """With its target, where that is not the gradient."""
    target = target_word([row.target_name])
    return row.name if target == "gradient" else f"{row.name} (for the {target})"


def _by_variance(rows: Sequence[Assessment]) -> Iterator[str]:
    sentence = "The truth is 0 here, so no error is small beside it."
    if fair := [row for row in rows if row.verdict not in ("biased", "consistent")]:
        best = min(fair, key=total_variance)
        sentence += (
            f" Of the estimators that show no bias, {best.name} has the least variance, "
            f"{readable(total_variance(best))}."
        )
    yield sentence


def _cost(row: Assessment) -> float:
    return row.steps_needed


def _steps(row: Assessment, unit: str = "step") -> str:
    count = math.ceil(row.steps_needed)
    return f"1 {unit}" if count == 1 else f"{readable(count)} {unit}s"


def _need(estimator: Estimator) -> str:
    """What the estimator is given besides episodes, if anything."""
    if isinstance(estimator, ModelBased):
        return "the model's derivatives, which a learner lacks"
    if getattr(estimator, "critic", ...) is None:  # A critic is exact unless one is given.
        if isinstance(estimator, Custom):
            return "an exact critic (which matters only if the function reads it)"
        return "an exact critic, which a learner lacks"
    if isinstance(getattr(estimator, "baseline", None), str):
        return "an exact baseline, which a learner must estimate"
    if isinstance(estimator, WeakDerivative):
        return "a simulator that can branch from any state"
    if getattr(estimator, "common", False):
        return "a simulator that can repeat its random numbers"
    return ""


@dataclasses.dataclass(frozen=True)
class Baselines:
    """The total variance of the plain estimator under each baseline. `n` is None if it is exact."""

    name: str
    variances: dict[str, float]
    n: int | None

    def sentence(self) -> str:
        plain, value = self.variances["none"], self.variances["value"]
        if not 0 < plain < math.inf:
            return f"With no baseline, {self.name} has a variance of {plain:g}."
        if self.n:
            return (
                f"In a sample, the state's value as a baseline {_change(value, plain)} of "
                f"{self.name}. The best baseline is found for tabular models only."
            )
        best = self.variances["optimal"]
        return (
            f"The best baseline per state {_change(best, plain)} of {self.name}, from "
            f"{readable(plain)} to {readable(best)}. The state's value as a baseline gives "
            f"{readable(value)}."
        )

    def summary(self) -> Summary:
        plain = self.variances["none"]
        rows = [
            (key, BASELINES[key], rounded(each, 4), percent(each / plain) if plain else None)
            for key, each in self.variances.items()
        ]
        how = f"from {self.n:,} estimates" if self.n else "exactly"
        title = f"The variance of {self.name} under each baseline, {how}"
        return Summary(title, ("baseline", "meaning", "total variance", "share left"), rows)


def compare_baselines(problem: Problem, seed: int, threads: int | None) -> Baselines:
    mdp = problem.mdp
    family = GPOMDP if mdp.average else Reinforce
    if not isinstance(mdp, MDP):
        steps = sample(mdp, problem.policy, family(), 1, seed, threads).steps
        n = max(int(rounded(SAMPLED_STEPS / steps, 1) or 0), 32)
        variances = {}
        for key in ("none", "value"):
            drawn = sample(mdp, problem.policy, family(baseline=key), n, seed, threads)
            variances[key] = float(np.sum(np.asarray(drawn.variance)))
        return Baselines(family.name, variances, n)
    if exact_moments(problem, family()).variance_cost > BASELINE_PATIENCE:
        raise TooLargeError("The model is too large to find the best one quickly.")
    variances = {
        key: exact_moments(problem, family(baseline=key)).total_variance for key in BASELINES
    }
    return Baselines(family.name, variances, None)


def _change(after: float, before: float) -> str:
    if after > before:
        return f"adds {percent(after / before - 1)} to the variance"
    saved = 1 - after / before
    # Three digits would round a saving of 99.99% to all of it.
    share = "over 99.9%" if 0.999 < saved < 1 else percent(round(saved, 6))
    return f"removes {share} of the variance"
