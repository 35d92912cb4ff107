"""The weak derivative, also called the measure-valued derivative."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from tabpg.arrays import flag, one_of
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.base import Estimator
from tabpg.estimators.neighbourhood import TabularNeighbourhood
from tabpg.estimators.problem import TabularProblem
from tabpg.exact.chain import induced_chain
from tabpg.policies.bound import BoundPolicy

SPLITS = ("one", "all")


@dataclass(frozen=True, eq=False, repr=False)
class WeakDerivative(Estimator):
    """∇π split into c(π⁺ − π⁻), and the difference between the returns of two branches.

    For logit b of a softmax, π⁺ takes b, π⁻ follows π among the other actions, and c is
    π(b)(1 − π(b)). The logit is drawn in proportion to c, so one pair serves every parameter.

    A trunk episode ends with probability 1 − γ after each step. Branches stop when they meet.

    Args:
        splits: Whether the trunk splits at "one" of its steps, or at "all".
        common: Whether the two branches share their random numbers.
        max_steps: Cut episodes after this many steps.

    >>> tabpg.moments(tabpg.load("short-corridor"), None, tabpg.WeakDerivative()).verdict
    'unbiased'
    """

    name = "weak-derivative"
    splits: str = "one"
    common: bool = True
    max_steps: int | None = None

    def __post_init__(self) -> None:
        one_of(self.splits, "splits", SPLITS, EstimatorError)
        self._store(common=flag(self.common, "common", EstimatorError))
        self._check_shared("max_steps")

    def around(self, problem: TabularProblem) -> TabularNeighbourhood:
        """The problem with its truncation, once it is certain that the estimator exists there."""
        around = TabularNeighbourhood(problem, self.max_steps)
        around.require_returns(self.spec)
        if around.truncation is None and problem.mdp.gamma == 1:
            self._require_branches_to_end(problem.policy)
        return around

    def _require_branches_to_end(self, policy: BoundPolicy) -> None:
        """A branch may begin with an action that the policy itself never takes."""
        mdp = policy.mdp
        visited = induced_chain(mdp, policy.by_state[0]).reached(mdp.live_start > 0)
        entered = np.repeat(visited, mdp.n_actions) @ mdp.transitions
        if entered.any():
            branches = dataclasses.replace(policy, mdp=mdp.replace(start=entered / entered.sum()))
            options.require_ending(branches, self.spec)
