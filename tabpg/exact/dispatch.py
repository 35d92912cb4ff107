"""The public exact functions, for either kind of model."""

from typing import Any

from tabpg.exact.solution import solve_tabular
from tabpg.policies.tabular import bind


def solve(mdp: Any, policy: Any = None) -> Any:
    """The true J, V, Q, advantage, rho and gradient of `policy`, which is theta = 0 if None."""
    return solve_tabular(bind(mdp, policy))
