"""The baseline and the λ that serve an estimator best, from its exact moments."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats, frozen, whole
from tabpg.display import Plottable, Result, Summary
from tabpg.errors import EstimatorError, TooLargeError
from tabpg.estimators.gpomdp import GPOMDP
from tabpg.estimators.likelihood_ratio import GAE, QCritic, Reinforce, TotalReturn
from tabpg.estimators.options import TUNED_BASELINES, Table
from tabpg.estimators.specs import EstimatorLike, as_estimator
from tabpg.exact_moments import figures
from tabpg.exact_moments.baselines import tuned_baseline
from tabpg.formats.loading import ModelLike
from tabpg.limits import MAX_VARIANCE_SECONDS, within_memory
from tabpg.models.mdp import MDP
from tabpg.verbs.problems import TabularPolicy, tabular_problem
from tabpg.verbs.routing import exact_moments

# Over long episodes most of the change comes close to 1.
LAMBDAS = (*(step / 10 for step in range(10)), 0.95, 0.98, 0.99, 0.997, 0.999, 1.0)
LAMBDA_TOLERANCE = 1e-6
# About how many more values the search tries between those.
REFINEMENTS = 10


@within_memory
def best_baseline(
    mdp: ModelLike, policy: TabularPolicy = None, estimator: EstimatorLike = "reinforce"
) -> Floats | float:
    """The numbers behind the estimator's `baseline`, or behind "optimal" if it has none.

    Args:
        mdp: A tabular model.
        policy: Any policy for it, or None for theta = 0.
        estimator: reinforce, q-critic, total-return or gpomdp, as a spec or an object. Its baseline
            is "weighted", "optimal", "constant", "per-parameter" or left out.

    Returns:
        For "weighted" and "optimal" an array (S,), or (H, S) under a horizon. For "constant" a
        number, as for those two with total-return. For "per-parameter" an array of theta's shape.
        An entry that cannot affect the estimate, as for a state that is never visited, is 0.

    >>> mdp = tabpg.load("short-corridor")
    >>> tuned = tabpg.Reinforce(baseline=tabpg.best_baseline(mdp))
    >>> found = [tabpg.moments(mdp, None, each) for each in (tuned, "reinforce:baseline=value")]
    >>> found[0].total_variance < found[1].total_variance
    True
    """
    problem, chosen = (
        tabular_problem(mdp, policy, "best_baseline", "compare()"),
        as_estimator(estimator),
    )
    if not isinstance(chosen, Reinforce | QCritic | TotalReturn | GPOMDP):
        raise EstimatorError(
            f"{chosen.spec} has no baseline to tune. Use reinforce, q-critic, total-return or "
            "gpomdp, or best_lambda for gae."
        )
    if chosen.baseline is None:
        chosen = dataclasses.replace(chosen, baseline="optimal")
    if not (isinstance(chosen.baseline, str) and chosen.baseline in TUNED_BASELINES):
        raise EstimatorError(
            f"{chosen.spec} already has a baseline. Leave it out, or name one of "
            f"{', '.join(TUNED_BASELINES)}. For the value baseline, use solve(mdp, policy).V."
        )
    baseline = tuned_baseline(chosen.on(problem), chosen, problem)
    return baseline if baseline.ndim else float(baseline)


@dataclass(frozen=True, eq=False, repr=False)
class BestLambda(Result, Plottable):
    """`lam` has the least mean squared error, `mse`, for the mean of `batch` episodes.

    The curve is `errors` against `lams`, which include `lam`. It is the sum of `squared_bias` and
    of `variance`, one episode's total, over `batch`.
    """

    mdp: MDP
    batch: int
    lam: float
    mse: float
    lams: Floats
    errors: Floats
    squared_bias: Floats
    variance: Floats

    json_keys = ("objective", "batch", "lam", "mse", "lams", "errors", "squared_bias", "variance")

    def summary(self) -> Summary:
        rows = list(zip(self.lams, self.squared_bias, self.variance, self.errors, strict=True))
        return Summary(
            f"{self.mdp.title}: lam = {self.lam:.4g} is best for a batch of {self.batch:,}",
            ("lam", "squared bias", "total variance", "mean squared error"),
            rows,
        )


def best_lambda(
    mdp: ModelLike, policy: TabularPolicy = None, critic: Table | GAE = None, batch: int = 1
) -> BestLambda:
    """The λ at which `gae` has the least mean squared error.

    The search refines each dip in a grid of 16 values.

    Args:
        mdp: A tabular model.
        policy: Any policy for it, or None for theta = 0.
        critic: The exact V if None. Otherwise a number, an array (S,) or (H, S), or a `GAE`, whose
            other options are then kept.
        batch: How many episodes are averaged. More of them favour a larger λ.

    Returns:
        A result with the best `lam`, its `mse`, and the curve of `errors` against `lams`.

    >>> mdp = tabpg.load("short-corridor")
    >>> tabpg.best_lambda(mdp, critic=0).lam < tabpg.best_lambda(mdp, critic=0, batch=1000).lam
    True
    """
    problem, batch = tabular_problem(mdp, policy, "best_lambda", "compare()"), whole(batch, "batch")
    estimator = GAE(**vars(critic)) if isinstance(critic, GAE) else GAE(critic=critic)

    @cache
    def parts(lam: float) -> _ErrorParts:
        moments = exact_moments(problem, dataclasses.replace(estimator, lam=lam))
        cost = moments.variance_cost * (len(LAMBDAS) + REFINEMENTS)
        if lam == 1 and MAX_VARIANCE_SECONDS < cost < math.inf:
            raise TooLargeError(
                f"The search for the best lam would need about {cost:,.0f} s. Use a smaller model, "
                "or compare a few values of lam."
            )
        if math.isnan(moments.mse(batch)):
            raise EstimatorError(
                f"Rounding hides the error of gae at lam = {lam:g}, so no lam can be called best. "
                "Use a less certain policy, or rewards nearer to 0."
            )
        squared_bias = figures.norm(moments.bias) ** 2 if moments.biased else 0.0
        return _ErrorParts(moments.mse(batch), squared_bias, moments.total_variance)

    best = _minimiser(lambda lam: parts(float(lam)).mse)
    lams = sorted({*LAMBDAS, best})
    errors, squared_bias, variance = map(frozen, zip(*map(parts, lams), strict=True))
    return BestLambda(
        problem.mdp, batch, best, parts(best).mse, frozen(lams), errors, squared_bias, variance
    )


class _ErrorParts(NamedTuple):
    mse: float
    squared_bias: float
    variance: float


def _minimiser(mse: Callable[[float], float]) -> float:
    """The best λ of the grid, or of a search round each of its dips."""
    from scipy.optimize import minimize_scalar

    # λ = 1 comes first, as it is where a search that would take too long is refused.
    errors = [mse(lam) for lam in reversed(LAMBDAS)][::-1]
    if math.isinf(min(errors)):
        raise EstimatorError(
            "The variance is infinite at every lam. Bring the behaviour closer to the policy, or "
            "set max_steps."
        )
    candidates = list(LAMBDAS)
    for index, error in enumerate(errors):
        low, high = max(index - 1, 0), min(index + 1, len(errors) - 1)
        nearby = errors[low : high + 1]
        if not error == min(nearby) < (1 - 1e-12) * max(nearby):
            continue
        with np.errstate(invalid="ignore"):  # The search steps round an infinite error.
            found = minimize_scalar(
                mse,
                bounds=(LAMBDAS[low], LAMBDAS[high]),
                method="bounded",
                options={"xatol": LAMBDA_TOLERANCE},
            )
        if found.fun < (1 - 1e-12) * error:
            candidates.append(float(found.x))
    # Rounding must not settle a tie, which goes to the first value of the grid.
    least = min(map(mse, candidates))
    return next(lam for lam in candidates if mse(lam) <= (1 + 1e-12) * least)
