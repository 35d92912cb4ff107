"""Which evaluator and which job serve an estimator, by its class and the kind of model.

Each is imported on demand, to keep start-up short.
"""

from typing import Any

from tabpg.errors import EstimatorError
from tabpg.estimators.base import Estimator
from tabpg.estimators.custom import Custom
from tabpg.estimators.groups import GroupEstimator
from tabpg.estimators.likelihood_ratio import LikelihoodRatio
from tabpg.estimators.perturbation import Perturbation
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.estimators.regression import Regression
from tabpg.estimators.weak_derivative import WeakDerivative
from tabpg.exact_moments.baselines import tuned
from tabpg.exact_moments.result import Moments
from tabpg.exact_moments.variance import recursion_moments
from tabpg.limits import within_memory
from tabpg.sampling.job import Job
from tabpg.sampling.jobs.likelihood_ratio import recursion_job

FAMILIES = (LikelihoodRatio, GroupEstimator, Custom, Regression, Perturbation, WeakDerivative)


@within_memory
def exact_moments(problem: Problem[Any, Any], estimator: Estimator) -> Moments:
    """Raises `NotExactError` where the moments can only be sampled."""
    _require_family(estimator)
    if isinstance(estimator, Perturbation):
        from tabpg.exact_moments.perturbation import perturbation_moments

        return perturbation_moments(problem, estimator)
    if isinstance(problem, TabularProblem):
        return _tabular_moments(problem, estimator)
    from tabpg.lq.estimators import lq_moments

    return lq_moments(problem, estimator)


@within_memory
def job_for(problem: Problem[Any, Any], estimator: Estimator, variance: bool = True) -> Job:
    """With `variance=False` a job may take a shortcut that gives the mean alone."""
    _require_family(estimator)
    if isinstance(problem, TabularProblem):
        return _tabular_job(problem, estimator, variance)
    from tabpg.lq.job import lq_job

    return lq_job(problem, estimator)


def _tabular_moments(problem: TabularProblem, estimator: Estimator) -> Moments:
    match estimator:
        case GroupEstimator() if estimator.deviation or estimator.length:
            from tabpg.exact_moments.enumerated.groups import multiset_moments

            return multiset_moments(estimator, problem)
        case GroupEstimator():
            from tabpg.exact_moments.groups import formula_moments

            return formula_moments(estimator, problem)
        case Custom():
            from tabpg.exact_moments.enumerated.custom import custom_moments

            return custom_moments(estimator, problem)
        case Regression():
            from tabpg.exact_moments.regression import regression_moments

            return regression_moments(problem, estimator)
        case WeakDerivative():
            from tabpg.exact_moments.perturbation import weak_derivative_moments

            return weak_derivative_moments(problem, estimator)
    assert isinstance(estimator, LikelihoodRatio)
    return recursion_moments(tuned(estimator, problem), estimator, problem)


def _tabular_job(problem: TabularProblem, estimator: Estimator, variance: bool) -> Job:
    match estimator:
        case GroupEstimator():
            from tabpg.sampling.jobs.groups import group_job

            return group_job(problem, estimator, variance)
        case Custom():
            from tabpg.sampling.jobs.custom import custom_job

            return custom_job(problem, estimator, variance)
        case Regression():
            from tabpg.sampling.jobs.regression import regression_job

            return regression_job(problem, estimator)
        case WeakDerivative():
            from tabpg.sampling.jobs.weak_derivative import weak_job

            return weak_job(problem, estimator, variance)
        case Perturbation():
            from tabpg.sampling.jobs.perturbation import tabular_perturbation_job

            return tabular_perturbation_job(problem, estimator)
    assert isinstance(estimator, LikelihoodRatio)
    return recursion_job(tuned(estimator, problem), variance, estimator.runs_user_code)


def _require_family(estimator: Estimator) -> None:
    if not isinstance(estimator, FAMILIES):
        raise EstimatorError(
            f"{estimator.spec} is not a kind of estimator that can be sampled or evaluated. A way "
            "to learn is for train(). To define your own, use tabpg.Trace or tabpg.Custom, or "
            "subclass tabpg.LikelihoodRatio."
        )
