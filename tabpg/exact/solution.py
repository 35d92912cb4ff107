"""The true objective, values, visitation and gradient of a policy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tabpg.arrays import Floats, frozen
from tabpg.display import SHOWN_ROWS, Printable, Summary
from tabpg.errors import NeverEndsError
from tabpg.exact.chain import induced_chain
from tabpg.exact.linear import System
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Printable):
    """Under a horizon V is (H, S), and Q and the advantage are (H, S, A); else they lack H.

    `rho` is (S,) and is not normalised. Q and the advantage are 0 for an unavailable action.
    """

    mdp: MDP
    policy: BoundPolicy
    J: float
    V: Floats
    Q: Floats
    rho: Floats
    gradient: Floats

    json_keys = ("objective", "J", "gradient", "V", "Q", "advantage", "rho")

    @property
    def objective(self) -> str:
        return self.mdp.objective

    @cached_property
    def advantage(self) -> Floats:
        return frozen((self.Q - self.V[..., None]) * self.mdp.available)

    def summary(self) -> Summary:
        gradient = self.gradient.ravel()
        shown = np.sort(np.argsort(-abs(gradient), kind="stable")[:SHOWN_ROWS])
        rows = [(self.policy.parameter_name(int(index)), gradient[index]) for index in shown]
        return Summary(f"{self.mdp.title}: J = {self.J:.8g}", ("parameter", "gradient"), rows)


def solve_tabular(policy: BoundPolicy) -> Solution:
    mdp = policy.mdp
    if mdp.horizon:
        return _solve_finite(policy, mdp.horizon)
    pi = policy.by_state[0]
    chain = induced_chain(mdp, pi)
    if mdp.gamma == 1 and chain.may_not_end.any():
        raise NeverEndsError(
            f"This policy may never end an episode from state "
            f"{mdp.quote_state(int(chain.may_not_end.argmax()))}, so with gamma = 1 its return is "
            "undefined. Set a horizon, lower gamma, or use average=True."
        )
    system = System(chain, mdp.gamma)
    V = system.solve((pi * mdp.expected_reward).sum(axis=1))
    rho = system.solve_transposed(mdp.live_start)
    Q = action_values(mdp, V)
    gradient = policy.pull_back(policy.pool(rho[:, None] * Q))
    return Solution(mdp, policy, float(mdp.start @ V), V, Q, rho, gradient)


def action_values(mdp: MDP, next_values: Floats) -> Floats:
    """(S, A): R + γ P V."""
    ahead = (mdp.transitions @ next_values).reshape(mdp.n_states, -1)
    return mdp.expected_reward + mdp.gamma * ahead


def _solve_finite(policy: BoundPolicy, horizon: int) -> Solution:
    mdp = policy.mdp
    pi = np.broadcast_to(policy.by_state, (horizon, *mdp.available.shape))
    V, Q = np.zeros((horizon + 1, mdp.n_states)), np.zeros(pi.shape)
    for t in reversed(range(horizon)):
        Q[t] = action_values(mdp, V[t + 1])
        V[t] = (pi[t] * Q[t]).sum(axis=1)
    visits = np.zeros((horizon + 1, mdp.n_states))
    visits[0] = mdp.live_start
    for t in range(horizon):
        visits[t + 1] = mdp.gamma * ((visits[t, :, None] * pi[t]).ravel() @ mdp.transitions)
    worth = visits[:-1, :, None] * Q
    gradient = policy.pull_back(policy.pool(worth if policy.layers > 1 else worth.sum(axis=0)))
    return Solution(mdp, policy, float(mdp.start @ V[0]), V[:-1], Q, visits[:-1].sum(0), gradient)
