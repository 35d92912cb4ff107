"""What an estimator is measured on: a model, a policy, and the truth about them."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tabpg.errors import ModelError
from tabpg.exact.dispatch import solve
from tabpg.lazy import cached_property
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy
from tabpg.policies.tabular import bind

Model = TypeVar("Model")
Bound = TypeVar("Bound")


@dataclass(frozen=True, eq=False)
class Setting(Generic[Model, Bound]):
    """`policy` is bound to `mdp`, so it has `source`, `shape`, `size` and `parameter_name`."""

    mdp: Model
    policy: Bound

    @cached_property
    def truth(self) -> Any:
        """The exact solution. It is found on first use, as plain sampling does not need it."""
        return solve(self.mdp, self.policy)


TabularSetting = Setting[MDP, BoundPolicy]


def setting_for(mdp: Any, policy: Any) -> Setting[Any, Any]:
    """From the model and the policy that a user passed."""
    if isinstance(mdp, MDP):
        return Setting(mdp, bind(mdp, policy))
    from tabpg.models.lq import LQ
    from tabpg.policies.linear import bind_linear

    if isinstance(mdp, LQ):
        return Setting(mdp, bind_linear(mdp, policy))
    raise ModelError(f"The model is a {type(mdp).__name__}. Use tabpg.load, MDP or LQ to make one.")
