"""The likelihood-ratio estimators that use one episode each.

Each is a recursion over an episode's steps, and says no more than what its coefficients are.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tabpg.arrays import Floats, frozen
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.base import Estimator
from tabpg.estimators.options import Behaviour, Table
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.estimators.recursion import Recursion
from tabpg.estimators.step import Agent, Coefficient, Coefficients, Step
from tabpg.estimators.user_recursion import UserRecursion

Terms = Mapping[str, Coefficient]
"""`term` and `decay`, and optionally `first_term`, `first_decay`, `discount` and `all_actions`."""


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodRatio(Estimator):
    """An estimator that is a recursion. A subclass has a `name`, its options, and `recursion`.

    Options named `baseline`, `critic`, `behaviour`, `lam`, `max_steps` and `discount_states` are
    checked and resolved here, whichever class has them.

    >>> class Myopic(tabpg.LikelihoodRatio):
    ...     name = "myopic"
    ...     def recursion(self, step):
    ...         return dict(term=step.reward, decay=step.gamma / 2)
    >>> tabpg.moments(tabpg.load("short-corridor"), None, Myopic()).verdict
    'biased'
    """

    whole_return: ClassVar[bool] = False
    """Whether every score of an episode is weighed by the first step's Y."""
    critic_is_q: ClassVar[bool] = False
    """Whether a critic with two or more axes is Q, and not V by time step and state."""

    def __init_subclass__(cls) -> None:
        if "recursion" in vars(cls) and not cls.__module__.startswith("tabpg."):
            cls.runs_user_code = True

    def __post_init__(self) -> None:
        if "behavior" in vars(self):
            raise EstimatorError("A field named behavior would draw no action. Spell it behaviour.")
        self._check_shared(*vars(self))

    def recursion(self, step: Step) -> Terms:
        """The coefficients of these transitions, as numbers or arrays. See `tabpg.Trace`."""
        raise NotImplementedError

    @property
    def function_name(self) -> str:
        """What errors call a user's recursion."""
        return f"{type(self).__name__}.recursion"

    @property
    def _checked(self) -> UserRecursion:
        return UserRecursion(self.recursion, self.function_name)

    def coefficients(self, step: Step) -> Coefficients:
        """`recursion`, with the defaults filled in and the shared options applied."""
        given = self._checked(step) if self.runs_user_code else self.recursion(step)
        table = given.get("all_actions")
        usual_discount = 1.0 if self.option("discount_states") is False else step.gamma
        return Coefficients(
            term=given["term"],
            decay=given["decay"],
            first_term=given.get("first_term", given["term"]),
            first_decay=given.get("first_decay", given["decay"]),
            discount=given.get("discount", usual_discount),
            all_actions=None if table is None else np.array(table, float, copy=None, ndmin=3),
        )

    def on(self, problem: TabularProblem) -> Recursion:
        """The estimator as numbers, with no baseline in place of one that minimises a variance."""
        options.require_episodes(problem.mdp, self.spec)
        policy = problem.policy
        if self.option("stop"):
            policy = options.stopped_geometrically(policy)
        behaviour = options.behaviour_policy(policy, self.option("behaviour"))
        critic = self.option("critic")
        agent = Agent(
            mdp=policy.mdp,
            pi=policy.by_state,
            mu=behaviour.by_state if behaviour else None,
            find_values=partial(options.critic_values, problem, critic),
            given_action_values=options.q_table(problem.mdp, critic) if self.critic_is_q else None,
        )
        if critic is not None and agent.given_action_values is None:
            _ = agent.values  # A critic of the wrong shape is refused, even if it goes unread.
        recursion = Recursion(
            name=self.spec,
            coefficients=self.coefficients,
            policy=policy,
            agent=agent,
            truncation=options.truncation_of(problem.mdp.horizon, self.option("max_steps")),
            behaviour=behaviour,
            baseline=self.baseline_table(problem),
            whole_return=self.whole_return,
        )
        if self.runs_user_code:
            self._checked.require_fixed(recursion)
        self.require_suitable(recursion)
        recursion.require_mean()
        return recursion

    def require_suitable(self, recursion: Recursion) -> None:
        """Raise if the estimator makes no sense on this model and policy."""

    def baseline_table(self, problem: TabularProblem) -> Floats | None:
        """(time_steps, S), or None for no baseline or one that is yet to be tuned."""
        baseline = self.option("baseline")
        if baseline is None or isinstance(baseline, str):
            return options.true_values(problem) if baseline == "value" else None
        return options.state_table(problem.mdp, baseline, "baseline")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodic(LikelihoodRatio):
    """`max_steps` cuts episodes. `stop="geometric"` ends them by chance in place of discounting."""

    max_steps: int | None = None
    stop: str | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PerStep(Episodic):
    """`discount_states=False` drops the factor γᵗ, as most deep RL code does."""

    discount_states: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop and not self.discount_states:
            raise EstimatorError(
                "stop=geometric already takes the place of the factor gamma^t. "
                "Drop either it or discount_states=false."
            )

    def coefficients(self, step: Step) -> Coefficients:
        coefficients = super().coefficients(step)
        return coefficients if self.discount_states else coefficients._replace(discount=1.0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reweighable(PerStep):
    """`behaviour` is another policy, or "uniform", whose episodes are reweighted per decision."""

    behaviour: Behaviour = None

    def coefficients(self, step: Step) -> Coefficients:
        coefficients = super().coefficients(step)
        return coefficients if self.behaviour is None else importance_weighted(coefficients, step)

    def require_suitable(self, recursion: Recursion) -> None:
        if recursion.behaviour:
            options.require_coverage(recursion.policy, recursion.behaviour)


def importance_weighted(coefficients: Coefficients, step: Step) -> Coefficients:
    """Per-decision importance sampling multiplies all of a step's coefficients by its ratio."""
    *per_step, all_actions = coefficients
    scaled = {id(part): step.ratio * part for part in per_step}  # Equal parts stay one object.
    return Coefficients._make([*(scaled[id(part)] for part in per_step), all_actions])


@dataclass(frozen=True, eq=False, repr=False)
class TotalReturn(Episodic):
    """(Σ ψ)(G₀ − b): every score of an episode is weighed by the episode's whole return.

    Args:
        baseline: One number, "value" for J, or a tuned baseline such as "optimal".
        max_steps, stop: As for `Reinforce`.

    >>> tabpg.moments(tabpg.load("short-corridor"), None, tabpg.TotalReturn()).biased
    False
    """

    name, whole_return = "total-return", True
    baseline: Table = None

    def recursion(self, step: Step) -> Terms:
        return {"term": step.reward, "decay": step.gamma}

    def offset(self, problem: Problem[Any, Any]) -> float:
        """The number that is taken from the return."""
        if isinstance(self.baseline, np.ndarray):
            raise EstimatorError(
                "total-return takes one number as its baseline. For one per state, use reinforce."
            )
        if self.baseline == "value":
            return float(problem.truth.J)
        return self.baseline if isinstance(self.baseline, float) else 0.0

    def baseline_table(self, problem: TabularProblem) -> Floats | None:
        offset = self.offset(problem)
        return frozen(np.full((1, problem.mdp.n_states), offset)) if offset else None


@dataclass(frozen=True, eq=False, repr=False)
class Reinforce(Reweighable):
    """Σ γᵗ ψ (G − b(s)), where G is the discounted reward from step t on.

    Args:
        baseline: None, "value", a number, an array (S,) or (H, S), or one that minimises a
            variance: "weighted", "optimal", "constant" or "per-parameter".
        max_steps: Cut episodes after this many steps.
        stop: "geometric" ends episodes with probability 1 − γ a step, in place of discounting.
        discount_states: False drops the factor γᵗ.
        behaviour: A policy, or "uniform", that draws the actions. They are reweighted per decision.

    >>> mdp = tabpg.load("short-corridor")
    >>> round(tabpg.moments(mdp, None, tabpg.Reinforce(baseline="value")).total_variance)
    590
    """

    name = "reinforce"
    baseline: Table = None

    def recursion(self, step: Step) -> Terms:
        return {"term": step.reward, "decay": step.gamma}


@dataclass(frozen=True, eq=False, repr=False)
class QCritic(Reweighable):
    """Σ γᵗ ψ (Q(s,a) − b(s)), the policy gradient theorem.

    Args:
        baseline, max_steps, stop, discount_states, behaviour: As for `Reinforce`.
        critic: The exact Q if None. Otherwise Q as (S, A) or (H, S, A), or a number or (S,) of
            state values to look one step ahead on.

    >>> round(tabpg.moments(tabpg.load("short-corridor"), None, tabpg.QCritic()).total_variance)
    798
    """

    name, critic_is_q = "q-critic", True
    baseline: Table = None
    critic: Table = None

    def recursion(self, step: Step) -> Terms:
        return {"term": step.q, "decay": 0.0}


@dataclass(frozen=True, eq=False, repr=False)
class AllActions(PerStep):
    """Σ γᵗ Σₐ ∇π(a|s) Q(s,a), with every action counted and not only the one that was drawn.

    Args:
        critic: As for `QCritic`.
        baseline: It cancels from the inner sum, so it changes nothing.
        max_steps, stop, discount_states: As for `Reinforce`.

    >>> round(tabpg.moments(tabpg.load("short-corridor"), None, tabpg.AllActions()).total_variance)
    6
    """

    name, critic_is_q = "all-actions", True
    critic: Table = None
    baseline: Table = None

    def recursion(self, step: Step) -> Terms:
        return {"term": 0.0, "decay": 0.0, "all_actions": step.agent.action_values}

    def option(self, name: str) -> Any:
        return None if name == "baseline" else super().option(name)


@dataclass(frozen=True, eq=False, repr=False)
class GAE(Reweighable):
    """Σ γᵗ ψ Σₖ (γλ)ᵏ δₜ₊ₖ: generalised advantage estimation, after Schulman et al. (2016).

    Args:
        lam: λ, from 0 to 1.
        critic: The exact V if None. Otherwise a number, or an array (S,) or (H, S).
        max_steps, stop, discount_states, behaviour: As for `Reinforce`.

    >>> tabpg.moments(tabpg.load("short-corridor"), None, tabpg.GAE(lam=0.5, critic=0)).biased
    True
    """

    name = "gae"
    lam: float = 0.95
    critic: Table = None

    def recursion(self, step: Step) -> Terms:
        return {"term": step.td_error, "decay": step.gamma * self.lam}


@dataclass(frozen=True, eq=False, repr=False)
class ActorCritic(GAE):
    """Σ γᵗ ψ δ, which is `GAE` at λ = 0 and takes its other arguments.

    >>> round(tabpg.moments(tabpg.load("short-corridor"), None, tabpg.ActorCritic()).total_variance)
    6
    """

    name = "actor-critic"
    lam: float = dataclasses.field(default=0.0, init=False)
