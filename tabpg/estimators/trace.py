"""A user's own likelihood-ratio estimator, defined by its recursion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tabpg.errors import EstimatorError
from tabpg.estimators.base import function_name
from tabpg.estimators.likelihood_ratio import LikelihoodRatio, Terms
from tabpg.estimators.options import Behaviour, Table
from tabpg.estimators.step import Step


@dataclass(frozen=True, eq=False, repr=False)
class Trace(LikelihoodRatio):
    """An estimator that a few lines of NumPy define, with exact moments at any horizon.

        Y = term + decay Y′
        ĝ = ψ (first_term + first_decay Y′) + Σₐ ∇π(a|s) all_actions(s, a) + discount ĝ′

    A prime marks the next step's value, which is 0 once the episode stops. The estimate is ĝ at an
    episode's first step.

    Args:
        function: Takes a `Step`, whose fields are flat arrays with an entry per transition. Returns
            a dictionary of numbers or such arrays. `term` and `decay` are required. `first_term`
            and `first_decay` default to them, and `discount` to γ. `all_actions` is an (S, A)
            table, or an entry per transition that is then averaged over the action's outcomes.
            Each transition's coefficients must depend on that transition alone.
        critic: The exact V if None. Otherwise a number, or an array (S,) or (H, S). It may have
            a value per observation in place of one per state.
        behaviour: The policy μ that draws the actions, "uniform", or None for π itself. Nothing is
            reweighted unless the function uses `step.ratio`.
        max_steps: Cut episodes after this many steps.

    >>> def cautious(step):
    ...     return dict(term=step.td_error, decay=step.gamma * (1 - step.probability / 2))
    >>> found = tabpg.moments(tabpg.load("short-corridor"), None, tabpg.Trace(cautious))
    >>> found.biased
    False
    """

    name, runs_user_code = "trace", True
    function: Callable[[Step], Mapping[str, Any]]
    critic: Table = None
    behaviour: Behaviour = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise EstimatorError(
                f"Trace was given a {type(self.function).__name__}. Give it a function from a step "
                "to a dictionary with the keys term and decay."
            )
        super().__post_init__()

    def recursion(self, step: Step) -> Terms:
        return self.function(step)

    @property
    def function_name(self) -> str:
        return function_name(self.function)
