"""The report's plain sentences, each computed from the results."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tabpg.display import Summary, percent, rounded
from tabpg.errors import TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.estimators.figures import norm
from tabpg.estimators.likelihood import GPOMDP, LikelihoodRatio, Reinforce
from tabpg.estimators.setting import Setting
from tabpg.models.mdp import MDP
from tabpg.report.overview_plots import bias_share, has_yardstick, total_variance
from tabpg.report.wording import amount, listed
from tabpg.sampling.estimates import sample
from tabpg.studies.assessment import Assessment
from tabpg.studies.comparison import Comparison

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


def about_the_policy(solution: Any, optimum: Any) -> str:
    size = norm(solution.gradient)
    sentence = f"This policy has J = {solution.J:.6g}, and its true gradient has norm {size:.4g}."
    if optimum is None:
        return sentence
    return f"{sentence} The best policy that sees the state has J = {optimum.J:.6g}."


def about_the_estimators(comparison: Comparison) -> Iterator[str]:
    rows = comparison.estimators
    yield from _by_cost(rows) if has_yardstick(rows) else _by_variance(rows)
    biased = [row for row in rows if row.verdict == "biased"]
    if biased:
        names = listed([row.name + _size_of_bias(row) for row in biased], "and")
        yield f"{names} {'are' if len(biased) > 1 else 'is'} biased."
    if all(row.moments is not None and row.verdict == "unbiased" for row in rows):
        yield f"{'Every estimator here' if len(rows) > 1 else rows[0].name} is exactly unbiased."
    elif not biased:
        yield "No bias was found, but a small one could hide in the samples."


def _size_of_bias(row: Assessment) -> str:
    share = bias_share(row)
    return "" if share is None else f" (by {percent(share)}{', sampled' * (row.moments is None)})"


def _by_cost(rows: Sequence[Assessment]) -> Iterator[str]:
    able = sorted((row for row in rows if row.steps_needed < math.inf), key=_cost)
    if not able:
        yield "No estimator here reaches a 10% error, however large its sample."
        return
    best = [row for row in able if _cost(row) <= (1 + TIE) * _cost(able[0])]
    sentence = f"a 10% error takes about {_steps(able[0], 'environment step')}"
    if able[-1] not in best:
        sentence += f", against {_steps(able[-1])} for {able[-1].name}"
    names = listed([row.name for row in best], "or")
    yield f"Use {names}: {sentence}." if len(rows) > 1 else f"With {names}, {sentence}."
    if all(_is_given_the_truth(row.sample.estimator) for row in best):
        sentence = "That figure relies on exact knowledge of the model, which a learner lacks."
        for row in able:
            estimator = row.sample.estimator
            if isinstance(estimator, LikelihoodRatio) and not _is_given_the_truth(estimator):
                sentence += f" The best that needs none is {row.name}, at {_steps(row)}."
                break
        yield sentence


def _by_variance(rows: Sequence[Assessment]) -> Iterator[str]:
    sentence = "The truth is 0 here, so no error is small beside it."
    if fair := [row for row in rows if row.verdict != "biased"]:
        best = min(fair, key=total_variance)
        sentence += (
            f" Of the estimators that show no bias, {best.name} has the least variance, "
            f"{amount(total_variance(best))}."
        )
    yield sentence


def _cost(row: Assessment) -> float:
    return row.steps_needed


def _steps(row: Assessment, unit: str = "step") -> str:
    count = math.ceil(row.steps_needed)
    return f"{amount(count)} {unit}{'s' * (count != 1)}"


def _is_given_the_truth(estimator: Estimator) -> bool:
    """A critic is exact unless one is given, and a baseline that has a name is worked out."""
    exact_critic = getattr(estimator, "critic", ...) is None
    named_baseline = isinstance(getattr(estimator, "baseline", None), str)
    return exact_critic or named_baseline or estimator.name == "model-based"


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
            f"{amount(plain)} to {amount(best)}. The state's value as a baseline gives "
            f"{amount(value)}."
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


def compare_baselines(setting: Setting[Any, Any], seed: int, threads: int | None) -> Baselines:
    mdp = setting.mdp
    family: Any = GPOMDP if mdp.average else Reinforce
    if not isinstance(mdp, MDP):
        steps = sample(mdp, setting.policy, family(), 1, seed, threads).steps
        n = max(int(rounded(SAMPLED_STEPS / steps, 1) or 0), 32)
        drawn: dict[str, Any] = {
            key: sample(mdp, setting.policy, family(baseline=key), n, seed, threads).variance
            for key in ("none", "value")
        }
        return Baselines(family.name, {key: float(np.sum(v)) for key, v in drawn.items()}, n)
    if family().moments(setting).variance_cost > BASELINE_PATIENCE:
        raise TooLargeError("The model is too large to find the best one quickly.")
    variances = {key: family(baseline=key).moments(setting).total_variance for key in BASELINES}
    return Baselines(family.name, variances, None)


def _change(after: float, before: float) -> str:
    if after > before:
        return f"adds {percent(after / before - 1)} to the variance"
    saved = 1 - after / before
    # Three digits would round a saving of 99.99% to all of it.
    share = "over 99.9%" if 0.999 < saved < 1 else percent(round(saved, 6))
    return f"removes {share} of the variance"
