"""From the model and the policy that a user passed, to the problem for that kind of model."""

from typing import TYPE_CHECKING, Any, TypeAlias

from tabpg.errors import EstimatorError
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.formats.loading import ModelLike, as_model
from tabpg.limits import within_memory
from tabpg.models.mdp import MDP
from tabpg.policies.base import Policy
from tabpg.policies.bound import BoundPolicy
from tabpg.policies.tabular import bind

if TYPE_CHECKING:
    from tabpg.lq.policies import BoundLinear, LinearPolicy

TabularPolicy: TypeAlias = Policy | BoundPolicy | None
LQPolicy: TypeAlias = "LinearPolicy | BoundLinear | None"
AnyPolicy: TypeAlias = "TabularPolicy | LQPolicy"


@within_memory
def problem_for(mdp: ModelLike, policy: Any) -> Problem[Any, Any]:
    mdp = as_model(mdp)
    if isinstance(mdp, MDP):
        return TabularProblem(mdp, bind(mdp, policy))
    from tabpg.lq.policies import bind_linear
    from tabpg.lq.problem import LQProblem

    return LQProblem(mdp, bind_linear(mdp, policy))


def tabular_problem(mdp: ModelLike, policy: AnyPolicy, who: str, instead: str) -> TabularProblem:
    """For something that other models lack. `instead` is what to use on those."""
    problem = problem_for(mdp, policy)
    if not isinstance(problem, TabularProblem):
        raise EstimatorError(f"{who} needs a tabular model. Use {instead} on this one.")
    return problem
