"""The kinds of plot that each result has, and the one way in to them."""

from collections.abc import Mapping
from functools import partial, wraps

from matplotlib.axes import Axes

from tabpg.arrays import one_of
from tabpg.errors import TabpgError
from tabpg.exact.landscapes import Landscape
from tabpg.exact.optimal.optimum import Optimum
from tabpg.exact.optimal.soft import SoftOptimum
from tabpg.exact.solution import Solution
from tabpg.exact_moments.result import Moments
from tabpg.exact_moments.sources import Sources
from tabpg.limits import within_memory
from tabpg.lq.solution import LQOptimum, LQSolution
from tabpg.report.plots import (
    accuracy,
    landscapes,
    learning,
    lq_solutions,
    overview,
    simplex,
    solutions,
    tables,
    variances,
)
from tabpg.report.plots.options import Plot, draw
from tabpg.sampling.estimates import Sample
from tabpg.studies.assessment import Assessment, assess
from tabpg.studies.comparison import Comparison
from tabpg.studies.tuning import BestLambda
from tabpg.training.result import Training
from tabpg.verbs.estimates import sample

# How many estimates stand behind a plot of exact moments that also shows real draws.
DRAWS_FOR_MOMENTS = 20_000


@within_memory
def plot(
    result: object, ax: Axes | None = None, kind: str | None = None, **options: object
) -> Axes:
    """Draw a result. Each result's `.plot` calls this, and its docstring gives the arguments."""
    if type(result) not in _KINDS:
        raise TabpgError(
            f"There is nothing to draw for a {type(result).__name__}. Plot the result of compare, "
            "train, solve, optimal, landscape, moments, sample or best_lambda."
        )
    kinds = _KINDS[type(result)]
    kind = next(iter(kinds)) if kind is None else one_of(kind, "kind", kinds)
    return draw(kinds[kind], kind, _subject(result, kind), ax, options)


def _subject(result: object, kind: str) -> object:
    """The plots of estimators all take a list of a comparison's rows."""
    if isinstance(result, Comparison):
        return result.estimators
    if isinstance(result, Assessment):
        return [result]
    if isinstance(result, Sample):
        if result.variance is None:
            raise TabpgError(
                "A sample is drawn with its noise. Use variance=True and n of 2 or more."
            )
        return [assess(result, exact=kind != "estimates")]
    return result


@wraps(accuracy.error)
def _error_of_moments(ax: Axes, moments: Moments, **options: object) -> None:
    problem = moments.problem
    drawn = sample(problem.mdp, problem.policy, moments.estimator, DRAWS_FOR_MOMENTS)
    _OF_ROWS["error"](ax, [assess(drawn, exact=True)], **options)


# The first kind of each result is its default.
_OF_ROWS: dict[str, Plot] = {
    "overview": overview.overview,
    "spread": overview.spread,
    "cost": overview.cost,
    "estimates": accuracy.estimates,
    "error": accuracy.error,
    "bias-variance": variances.bias_variance,
    "sources": variances.sources,
    "landscape": landscapes.of_rows,
}
_OF_ONE_ROW: dict[str, Plot] = {"estimates": accuracy.estimates} | _OF_ROWS
_OF_OPTIMUM: dict[str, Plot] = {"value": solutions.value, "policy": solutions.policy}
_KINDS: dict[type, Mapping[str, Plot]] = {
    Comparison: _OF_ROWS,
    Assessment: _OF_ONE_ROW,
    Sample: _OF_ONE_ROW,
    Moments: {
        "estimates": accuracy.expected,
        "error": _error_of_moments,
        "sources": variances.sources_of_one,
        "landscape": landscapes.of_moments,
    },
    Training: {
        "J": partial(learning.curve, "J"),
        "gap": partial(learning.curve, "gap"),
        "regularised-gap": partial(learning.curve, "regularised_gap"),
        "gradient-norm": partial(learning.curve, "gradient_norm"),
        "bias": partial(learning.curve, "bias"),
        "variance": partial(learning.curve, "variance"),
        "final": learning.final,
        "simplex": simplex.paths,
    },
    Solution: {
        "value": solutions.value,
        "rho": solutions.rho,
        "policy": solutions.policy,
        "gradient": solutions.gradient,
        "landscape": landscapes.of_solution,
    },
    LQSolution: {
        "value": lq_solutions.value,
        "rho": lq_solutions.rho,
        "policy": lq_solutions.policy,
        "gradient": tables.gradient_bars,
        "landscape": landscapes.of_solution,
    },
    Optimum: _OF_OPTIMUM,
    SoftOptimum: _OF_OPTIMUM,
    LQOptimum: {"value": lq_solutions.value, "policy": lq_solutions.policy},
    Landscape: {"landscape": landscapes.of_result},
    Sources: {"sources": variances.sources_of_one},
    BestLambda: {"error": variances.against_lambda},
}
