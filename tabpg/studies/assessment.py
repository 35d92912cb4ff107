"""One row of a comparison: an estimator's sample and exact moments, beside the truth."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tabpg.arrays import Floats, frozen
from tabpg.display import Plottable, Summary
from tabpg.errors import TabpgError, TooLargeError
from tabpg.estimators.base import NotExactError
from tabpg.estimators.options import NEGLIGIBLE_DISCOUNT, truncation_of
from tabpg.estimators.regression import Natural
from tabpg.exact_moments import figures
from tabpg.exact_moments.result import Moments
from tabpg.exact_moments.yardstick import NO_VERDICT, Yardstick, yardstick_for
from tabpg.lazy import cached_property
from tabpg.models.mdp import MDP
from tabpg.sampling.estimates import Sample
from tabpg.sampling.significance import BiasTest, bias_test, largest_event
from tabpg.verbs.large_batch import exact_limit
from tabpg.verbs.routing import exact_moments

# An exact variance that would take more seconds than this is left to `moments`.
EXACT_PATIENCE = 10.0
# So is an exact mean over more steps times outcomes than this, which takes about as long.
MOST_EXACT_STEPS = 1e8
NO_SHARES = "The target may be mostly rounding, so no figure is given as a share of it."
_SAME, _FAR = 1e-8, 5.0
_FIGURES = (
    "verdict",
    "sampled_verdict",
    "n",
    "steps",
    "error",
    "relative_bias",
    "detectable_bias",
    "total_variance",
    "exact_total_variance",
    "episodes_needed",
    "steps_needed",
)


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Plottable):
    """`mean`, `variance` and `stderr` are sampled. The `exact_` figures are None where unknown.

    `error`, `relative_bias` and `detectable_bias` are norms, as shares of the target's norm. They
    are None where the target is 0, or is lost in rounding.
    """

    name: str
    sample: Sample
    steps_each: float  # The mean steps of one estimate: exact for a likelihood ratio, else sampled.
    moments: Moments | None
    exact_variance: Floats | None
    notes: tuple[str, ...]
    limit: Floats | None = None

    json_keys = (
        "name",
        *_FIGURES,
        "mean",
        "variance",
        "stderr",
        "exact_mean",
        "bias",
        "exact_variance",
        "target_name",
        "notes",
    )

    @property
    def n(self) -> int:
        return self.sample.n

    @property
    def steps(self) -> int:
        return self.sample.steps

    @property
    def mean(self) -> Floats:
        return self.sample.mean

    @property
    def variance(self) -> Floats:
        assert self.sample.variance is not None
        return self.sample.variance

    @property
    def stderr(self) -> Floats | None:
        return self.sample.stderr

    @property
    def target_name(self) -> str:
        return self.sample.estimator.target_name

    @cached_property
    def target(self) -> Floats:
        return self.sample.estimator.target(self.sample.problem)

    @property
    def exact_mean(self) -> Floats | None:
        return None if self.moments is None else self.moments.mean

    @property
    def bias(self) -> Floats | None:
        """The exact bias."""
        return None if self.moments is None else self.moments.bias

    @property
    def total_variance(self) -> float:
        return float(self.variance.sum())

    @property
    def exact_total_variance(self) -> float | None:
        return None if self.exact_variance is None else float(self.exact_variance.sum())

    @property
    def error(self) -> float | None:
        """How far the sample's mean is from the target."""
        return self.yardstick.share(figures.norm(self.mean - self.target))

    @property
    def relative_bias(self) -> float | None:
        if self.moments is None or self.moments.biased is None:
            return None
        if not self.moments.biased:
            return 0.0
        return self.yardstick.share(figures.norm(self.moments.bias))

    @cached_property
    def verdict(self) -> str:
        """One of "biased", "unbiased" and "inconclusive": from the exact mean, or else the sample.

        A fit that divides by sampled quantities is biased at any batch, even if a sample can't
        show it. So it is at best "consistent": its limit with a large batch is the target.
        """
        if self.moments is not None:
            return self.moments.verdict
        if self.limit is None or not self.judged_by_limit:
            return self.sampled_verdict
        verdict = self.yardstick.verdict(self.limit, self._fit_error)
        return "consistent" if verdict == "unbiased" else verdict

    @property
    def judged_by_limit(self) -> bool:
        """Whether the verdict is that on the exact `limit`, as the sample shows no bias."""
        return self.limit is not None and self.sampled_verdict != "biased"

    @property
    def hidden_by_rounding(self) -> bool:
        """Whether rounding hides the target's size or the exact bias, which no n would change."""
        exact = self.moments is not None or self.limit is not None
        return self.yardstick.is_lost or (exact and self.verdict == "inconclusive")

    def _fit_error(self) -> float:
        """How far a fit can stray here, judged by the one whose true limit is the target."""
        stray = figures.norm(exact_limit(self.sample.problem, Natural()) - self.target)
        return 10 * stray + _SAME * figures.norm(self.target)

    @property
    def sampled_verdict(self) -> str:
        """What the sample shows, by a test that uses the exact variance where that is known."""
        return self._judgement.verdict

    @property
    def detectable_bias(self) -> float | None:
        """A bias below this might not have shown in the sample."""
        return self.yardstick.share(self._judgement.detectable)

    @cached_property
    def episodes_needed(self) -> float:
        """How many estimates give a root mean squared error of 10%; inf if no number does.

        It is nan where the sample has plainly missed the events that make up the variance, or
        where rounding hides the answer.
        """
        if self.moments is not None and self.exact_variance is not None:
            return self.moments.episodes_needed()
        if self.hidden_by_rounding or self.missed_events:
            return math.nan
        centre = self.limit if self.judged_by_limit else self.exact_mean
        bias = (self.mean if centre is None else centre) - self.target
        target = self.target * self.yardstick.is_clear
        return figures.episodes_needed(target, bias * (self.verdict == "biased"), self.variance)

    @property
    def missed_events(self) -> bool:
        """Whether the sample is far from where it should be, by its own standard errors alone."""
        if self.moments is None and self.verdict == "biased":
            return False
        centre = self.target if self.moments is None else self.moments.mean
        allowed = _FAR * math.sqrt(self.total_variance / self.n) + _SAME * figures.norm(centre)
        return figures.norm(self.mean - centre) > allowed + figures.norm(self.yardstick.error)

    @property
    def steps_needed(self) -> float:
        """The environment steps in `episodes_needed` estimates, by which any two compare fairly."""
        steps = self.episodes_needed * max(self.steps_each, 1)
        return round(steps) if steps < 2**53 else steps

    @cached_property
    def _judgement(self) -> BiasTest:
        return self.judged_against(self.target)

    def judged_against(self, expected: Floats) -> BiasTest:
        event = largest_event(self.sample.problem)
        # Sampled episodes stop once γᵗ is negligible, so each step lacks that part of its return.
        slack = self.yardstick.error + NEGLIGIBLE_DISCOUNT * max(self.steps_each, 1) * event
        return bias_test(
            self.mean,
            self.variance,
            self.n,
            expected,
            event,
            self.exact_variance,
            slack=slack,
            may_be_zero=self.yardstick.is_zero,
        )

    @cached_property
    def yardstick(self) -> Yardstick:
        return yardstick_for(self.sample.problem, self.sample.estimator)

    @property
    def figures(self) -> dict[str, Any]:
        """The attributes that are single numbers or words. In a table `error` is `sample_error`."""
        return {"sample_error" if key == "error" else key: getattr(self, key) for key in _FIGURES}

    def summary(self) -> Summary:
        rows = list(self.figures.items())
        title = f"{self.name} on {self.sample.problem.mdp.title}"
        return Summary(title, ("figure", "value"), rows, self.notes)


def _require_quick_mean(sample: Sample) -> None:
    mdp = sample.mdp
    if isinstance(mdp, MDP):
        steps = truncation_of(mdp.horizon, sample.estimator.option("max_steps")) or 1
        if steps > 1 and steps * len(mdp.pairs) > MOST_EXACT_STEPS:
            raise TooLargeError("The exact mean is left to moments().")


def assess(
    sample: Sample, exact: bool, name: str = "", steps_each: float | None = None
) -> Assessment:
    """Add to a sample whichever exact figures exist and are quick to find."""
    moments, variance, notes = None, None, list(sample.notes)
    try:
        if exact:
            _require_quick_mean(sample)
            moments = exact_moments(sample.problem, sample.estimator)
            if moments.variance_cost > EXACT_PATIENCE:
                notes.append("The model is too large for a quick exact variance, so it is sampled.")
            else:
                variance = frozen(moments.variance)
    except (NotExactError, TooLargeError) as reason:
        known = "Only the mean is exact." if moments else "All figures are sampled."
        if isinstance(reason, TooLargeError):
            known += " The model is too large for more."
        notes.append(known)
    row = Assessment(
        name or sample.name, sample, steps_each or sample.steps / sample.n, moments, variance, ()
    )
    if moments is not None:
        notes += moments.notes
        finite = variance is None or np.isfinite(variance).all()
        if finite and row.judged_against(moments.mean).verdict == "biased":
            notes.append("The sample is far from the exact mean. Try another seed, or a larger n.")
    limit = None
    if exact and moments is None:
        with suppress(TabpgError):
            limit = exact_limit(sample.problem, sample.estimator)
    row = replace(row, limit=limit)
    if row.yardstick.is_lost:
        notes.append(NO_SHARES)
    if row.hidden_by_rounding:
        if row.verdict == "inconclusive":
            notes.append(NO_VERDICT)
    elif variance is None and (row.missed_events or row.sampled_verdict == "inconclusive"):
        notes.append("The sample is small for this estimator, so its variance may be far too low.")
    return replace(row, notes=tuple(dict.fromkeys(notes)))
