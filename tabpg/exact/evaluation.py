"""What evaluating a policy yields, whatever the objective."""

import numpy as np

from tabpg.arrays import Flags, Floats, frozen
from tabpg.errors import ConvergenceError, PolicyError
from tabpg.exact.one_step import action_values, step_rewards, tables
from tabpg.exact.shaping import is_blurred, shape_on_threads
from tabpg.lazy import cached_property
from tabpg.linalg.solve import System
from tabpg.policies.bound import BoundPolicy


class Evaluation:
    """A subclass for each objective sets the attributes below.

    `dJ_dpi` is (time_steps, S, A), and is known only up to a constant in each row.
    `rewards` is (time_steps or 1, S, A), and holds the entropy bonus.
    """

    J: float
    V: Floats
    rho: Floats
    dJ_dpi: Floats
    notes: tuple[str, ...] = ()

    def __init__(self, policy: BoundPolicy, entropy: float) -> None:
        self.policy, self.entropy, self.mdp, self.pi = policy, entropy, policy.mdp, policy.by_state
        self.rewards = step_rewards(self.mdp, self.pi, entropy)
        if entropy and not policy.is_softmax and self.untaken.any():
            raise PolicyError(
                "The entropy has no gradient at a probability of 0. Give every available action "
                "a positive probability, or use Softmax."
            )

    @cached_property
    def Q(self) -> Floats:
        return action_values(self.mdp, self.V)

    @cached_property
    def advantage(self) -> Floats:
        """Q − entropy·log π − V, whose mean under π is 0."""
        surprise = self.rewards - self.mdp.expected_reward
        if not self.mdp.horizon:
            surprise = surprise[0]
        return np.where(self.mdp.available, self.Q + surprise - self.V[..., None], 0.0)

    @property
    def weights(self) -> Floats:
        """(time_steps, S): rho, split by the time step of the policy that acts."""
        return self.rho[None]

    @property
    def visited_dJ_dpi(self) -> Floats:
        """The part of `dJ_dpi` that is rho times the advantage."""
        return self.dJ_dpi

    def dJ_dpi_change(self, change: Floats) -> Floats:
        """(k, time_steps, S, A): the derivatives of `dJ_dpi` along k changes in π."""
        raise NotImplementedError

    def reward_change(self, change: Floats) -> Floats | float:
        """The derivatives of `rewards` along the same changes."""
        return -self.entropy * change / np.where(self.pi > 0, self.pi, 1) if self.entropy else 0.0

    @property
    def untaken(self) -> Flags:
        """(S, A): the available actions whose probability is 0 at some step."""
        return (self.pi == 0).any(axis=0) & self.mdp.live_actions

    def mean_rewards(self) -> Floats:
        """(S,): the mean reward of a step of a stationary policy."""
        return np.einsum("sa,sa->s", self.pi[0], self.rewards[0])

    def shaped(
        self, rewards: Floats, V: Floats, system: System | None, counted: Flags | bool = True
    ) -> Floats:
        """(1, S, A): rewards + γPV − V. With the `system` that gave V, to twice the digits."""
        model, table = tables(self.mdp), np.empty(self.pi.shape)
        shape_on_threads(model, V, frozen(rewards), table)
        if system:
            rest = system.solve(np.einsum("sa,sa->s", self.pi[0], table[0]) * counted)
            shape_on_threads(model, rest, table, table)
        return table

    def require_sharp(self, dJ_dpi: Floats, rho: Floats, stakes: Floats) -> None:
        if is_blurred(self.pi, self.rewards, dJ_dpi, rho, stakes):
            raise ConvergenceError(
                "Some states are left so rarely that rounding swamps the gradient. Lower gamma, "
                "set a horizon, or make the policy less certain."
            )

    def mark_jumps(self, states: Flags) -> None:
        """Deal with `states` in which J would jump if an action of probability 0 had any chance.

        Under a softmax it has one, too small to store, so J itself is unknown.
        """
        if not states.any():
            return
        state = self.mdp.quote_state(int(states.argmax()))
        if self.policy.is_softmax:
            raise PolicyError(
                f"In state {state} an action's probability underflows to 0, yet J depends on it, "
                "since time is unlimited. Scale down theta, set a horizon, or use a gamma below 1."
            )
        self.dJ_dpi[0, states] = np.nan
        self.notes += (
            f"The gradient is nan where J need not be continuous, as in state {state}: an action "
            "of probability 0 there changes where episodes stay for ever.",
        )
