"""Estimators that fit returns on scores over a batch of episodes.

A softmax's scores in a state sum to 0 under the policy, so every fit is rank-deficient. Each takes
the solution of minimum norm, as the true natural gradient does.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tabpg.arrays import Floats, whole
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.base import Estimator
from tabpg.estimators.likelihood_ratio import QCritic, Reinforce
from tabpg.estimators.neighbourhood import TabularNeighbourhood
from tabpg.estimators.options import Table
from tabpg.estimators.problem import TabularProblem
from tabpg.estimators.recursion import Recursion
from tabpg.linalg.least_squares import require_small_fit
from tabpg.models.mdp import MDP

if TYPE_CHECKING:
    from tabpg.verbs.problems import TabularPolicy

DEFAULT_BATCH = 32


@dataclass(frozen=True, eq=False, repr=False)
class Regression(Estimator):
    """One estimate is one fit, on `batch` episodes."""

    batch: Any = DEFAULT_BATCH

    def terms_on(self, problem: TabularProblem) -> Reinforce | QCritic:
        """The likelihood-ratio estimator whose weights are the fit's targets."""
        options.require_episodes(problem.mdp, self.spec)
        if problem.mdp.gamma == 1 and not (problem.mdp.horizon or self._terms().max_steps):
            options.require_ending(problem.policy, self.spec)
        return self._terms()

    def population(self, problem: TabularProblem) -> Recursion:
        """The recursion that weighs states as the fit does."""
        return self.terms_on(problem).on(problem)

    def weights(self, mdp: MDP, policy: "TabularPolicy" = None) -> Floats:
        """The fit's w on infinitely many episodes, in theta's shape."""
        from tabpg.verbs.large_batch import weights

        return weights(self, mdp, policy)

    def limit(self, mdp: MDP, policy: "TabularPolicy" = None) -> Floats:
        """What an estimate tends to as its batch grows, in theta's shape.

        Only for `Compatible` is it also the mean at any one batch.
        """
        from tabpg.verbs.large_batch import limit

        return limit(self, mdp, policy)

    def _terms(self) -> Reinforce | QCritic:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class AdvantageFit(Regression):
    """Fits Q − b by wᵀψ, with steps weighed by γᵗ, after Sutton et al. (2000)."""

    critic_is_q: ClassVar[bool] = True
    baseline: Table = None
    critic: Table = None
    discount_states: bool = True
    max_steps: int | None = None

    def __post_init__(self) -> None:
        baseline = options.table_option(
            self.baseline, "baseline", ("none", "value", "weighted"), "none"
        )
        words = ("exact", "returns", "learned")
        critic = options.table_option(self.critic, "critic", words, "exact")
        self._store(batch=whole(self.batch, "batch", error=EstimatorError))
        self._store(baseline=baseline, critic=critic)
        self._check_shared("discount_states", "max_steps")

    def _terms(self) -> Reinforce | QCritic:
        shared = {key: vars(self)[key] for key in ("baseline", "discount_states", "max_steps")}
        if isinstance(self.critic, str) and self.critic == "returns":
            return Reinforce(**shared)
        return QCritic(critic=self.critic, **shared)


@dataclass(frozen=True, eq=False, repr=False)
class Natural(AdvantageFit):
    """The compatible critic's w, which estimates the natural gradient (Kakade, 2001).

    Args:
        batch: The episodes in one fit of Q − b by wᵀψ.
        baseline: None, "value", "weighted", a number, or an array (S,) or (H, S).
        critic: The exact Q if None, "returns" for sampled ones, or a table as for `QCritic`.
        discount_states, max_steps: As for `Reinforce`.

    >>> mdp = tabpg.load("short-corridor")
    >>> np.allclose(tabpg.Natural().limit(mdp), tabpg.solve(mdp).natural_gradient)
    True
    """

    name, target_name = "natural", "natural_gradient"


@dataclass(frozen=True, eq=False, repr=False)
class Compatible(AdvantageFit):
    """The batch's mean of Σ γᵗ ψ (wᵀψ), with the fitted critic wᵀψ in the place of Q − b.

    The fit's normal equations say that this equals the batch's mean of Σ γᵗ ψ (Q − b). So its
    moments are exact, and sampling it needs no solve.

    Args:
        batch, baseline, critic, discount_states, max_steps: As for `Natural`.

    >>> tabpg.moments(tabpg.load("short-corridor"), None, tabpg.Compatible(batch=8)).verdict
    'unbiased'
    """

    name = "compatible"

    def critic_table(self, mdp: MDP, policy: "TabularPolicy" = None) -> Floats:
        """The exact compatible critic wᵀψ: (observations, A), or one such table per step."""
        from tabpg.verbs.large_batch import critic_table

        return critic_table(self, mdp, policy)


@dataclass(frozen=True, eq=False, repr=False)
class ENAC(Regression):
    """The regression of G₀ on (Σ γᵗψ, 1), after Peters and Schaal's episodic natural actor-critic.

    It weighs states by γ²ᵗ, so even its limit is biased unless γ = 1 or the scores span the
    advantage.

    Args:
        batch: The episodes in one fit: by default four times the unknowns, and at least 32.
        max_steps: Cut episodes after this many steps.

    >>> mdp = tabpg.load("short-corridor")
    >>> np.allclose(tabpg.ENAC().limit(mdp), tabpg.solve(mdp).natural_gradient)
    True
    """

    name, target_name = "enac", "natural_gradient"
    batch: int | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if self.batch is not None:
            self._store(batch=whole(self.batch, "batch", error=EstimatorError))
        self._check_shared("max_steps")

    def batch_on(self, problem: TabularProblem) -> int:
        """The episodes in one estimate, once it is certain that they are enough."""
        acting = TabularNeighbourhood(problem, self.max_steps).acting.reshape(
            -1, problem.mdp.n_actions
        )
        unknowns = 1 + min(int(acting.sum() - acting.any(axis=1).sum()), problem.policy.size)
        batch = self.batch or max(DEFAULT_BATCH, 4 * unknowns)
        if batch < unknowns:
            raise EstimatorError(
                f"A batch of {batch:,} is too few for enac's {unknowns:,} unknowns, so its design "
                f"is singular. Use batch={4 * unknowns}, or natural, which fits every step."
            )
        require_small_fit(batch, problem.policy.size, self.spec, "natural")
        return batch

    def _terms(self) -> Reinforce:
        return Reinforce(max_steps=self.max_steps)

    def population(self, problem: TabularProblem) -> Recursion:
        return super().population(problem).with_discount(problem.mdp.gamma**2)
