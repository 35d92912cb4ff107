"""What stands behind the estimators' methods `limit`, `weights` and `critic_table`."""

from typing import Any

from tabpg.arrays import Floats
from tabpg.estimators.base import Estimator, NotExactError
from tabpg.estimators.perturbation import FiniteDifference
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.estimators.regression import Compatible, Regression
from tabpg.exact_moments.perturbation import finite_difference_limit
from tabpg.exact_moments.regression import compatible_critic, population_weights, regression_limit
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.verbs.problems import AnyPolicy, TabularPolicy, problem_for, tabular_problem


def exact_limit(problem: Problem[Any, Any], estimator: Estimator) -> Floats:
    """What an estimate tends to as it is made from ever more episodes."""
    if isinstance(estimator, FiniteDifference):
        return finite_difference_limit(problem, estimator)
    if isinstance(estimator, Regression) and isinstance(problem, TabularProblem):
        return regression_limit(problem, estimator)
    raise NotExactError(f"{estimator.spec} has no known limit on this model.")


def limit(estimator: Estimator, mdp: MDP | LQ, policy: AnyPolicy) -> Floats:
    if isinstance(estimator, Regression):
        return regression_limit(_tabular(estimator, mdp, policy), estimator)
    return exact_limit(problem_for(mdp, policy), estimator)


def weights(estimator: Regression, mdp: MDP, policy: TabularPolicy) -> Floats:
    return population_weights(_tabular(estimator, mdp, policy), estimator)


def critic_table(estimator: Compatible, mdp: MDP, policy: TabularPolicy) -> Floats:
    return compatible_critic(_tabular(estimator, mdp, policy), estimator)


def _tabular(estimator: Regression, mdp: MDP | LQ, policy: AnyPolicy) -> TabularProblem:
    return tabular_problem(mdp, policy, estimator.name, "reinforce or gae")
