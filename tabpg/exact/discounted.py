"""Evaluation without a horizon: discounted, or episodic with γ = 1."""

from functools import cached_property

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.errors import NeverEndsError
from tabpg.exact import small
from tabpg.exact.chain import Chain, induced_chain
from tabpg.exact.evaluation import Evaluation
from tabpg.exact.linear import ALWAYS_DENSE, System
from tabpg.exact.tables import ahead, arrivals, paying, tables
from tabpg.policies.bound import BoundPolicy

# An iterated solve is done again by elimination if it vouches for less of J or the gradient.
RESOLUTION = 1e-6


class Discounted(Evaluation):
    """With γ = 1 a closed class that pays nothing has V = 0, and one that pays has no V."""

    def __init__(self, policy: BoundPolicy, entropy: float) -> None:
        super().__init__(policy, entropy)
        if self.mdp.n_states <= ALWAYS_DENSE and self._solve_small():
            return
        self.V, self.rho, self._relative_Q = self._solve()
        if self._doubt() and self._system.sharpen():
            self.V, self.rho, self._relative_Q = self._solve()
        if doubt := self._doubt():
            self.notes += (
                f"J or the gradient is so near 0 that it is known only to ±{doubt:.1g}.",
            )
        self.J = float(self.mdp.start @ self.V)
        self.worth = (self.rho[:, None] * self._relative_Q)[None]
        if self._endless is not None:
            self._mark_endless(*self._endless)

    def _solve_small(self) -> bool:
        work = small.dense_work(self.mdp.n_states)
        self.worth = np.empty(self.pi.shape)
        self.J, closed = small.discounted(tables(self.mdp), self.pi, self.rewards, work, self.worth)
        self.V, self.rho = work.vectors[0], work.vectors[1]
        return not closed and self.J == self.J

    @cached_property
    def _chain(self) -> Chain:
        return induced_chain(self.mdp, self.pi[0])

    @cached_property
    def _endless(self) -> tuple[Flags, Flags] | None:
        """The states in closed classes, and those that have no V."""
        if self.mdp.gamma < 1 or not (closed := self._chain.classes >= 0).any():
            return None
        pays = (paying(self.mdp) & (self.pi[0] > 0)).any(axis=1) | (self.mean_rewards() != 0)
        if self.policy.is_softmax:
            pays |= self.untaken.any(axis=1)
        undefined = self._chain.reaching(closed & pays)
        if (fatal := undefined & (self.mdp.start > 0)).any():
            underflow = self.policy.is_softmax and self.untaken.any()
            raise NeverEndsError(
                "This policy may never end an episode from state "
                f"{self.mdp.quote_state(int(fatal.argmax()))}, so with gamma = 1 its return is "
                "undefined. Set a horizon, lower gamma, or use average=True."
                + (" Or scale down theta: some probabilities underflow to 0." if underflow else "")
            )
        return closed, undefined

    @cached_property
    def _counted(self) -> Flags | bool:
        return True if self._endless is None else ~(self._endless[0] | self._endless[1])

    @cached_property
    def _system(self) -> System:
        chain = self._chain
        if isinstance(self._counted, np.ndarray):
            chain = chain.within(self._counted)
        return System(chain, self.mdp.gamma)

    def _solve(self) -> tuple[Floats, Floats, Floats]:
        """V, rho, and Q with its bonus, up to a constant in each state."""
        mdp, system, rewards = self.mdp, self._system, self.mean_rewards() * self._counted
        V, rho = system.solve_both(rewards, mdp.live_start)
        rho = np.maximum(rho, 0) * self._counted
        Q = self.rewards[0] + mdp.gamma * ahead(mdp, V)
        if rho.sum() > small.LONG_EPISODE:
            level = V[rho.argmax()]
            rest = system.solve(rewards - level * system.leak)
            leaks = 1 - mdp.gamma + mdp.gamma * mdp.stop_probability
            near = abs(rest) < abs(V) / 2
            Q[near] = (self.rewards[0] - level * leaks + mdp.gamma * ahead(mdp, rest))[near]
        return V, rho, Q

    def _doubt(self) -> float:
        """The error that iteration may have left in J or the gradient, if it is too large a part."""
        in_V, in_rho = self._system.error["solve"], self._system.error["solve_transposed"]
        if not in_V and not in_rho:
            return 0.0
        pi, Q = self.pi[0], self._relative_Q
        spread = np.einsum("sa,sa->s", pi, abs(Q - np.einsum("sa,sa->s", pi, Q)[:, None]))
        in_gradient = 2 * in_V * self.rho.sum() + in_rho * spread.max()
        if in_gradient > RESOLUTION * np.einsum("s,s", self.rho, spread) * max(
            self.rho.sum() / small.LONG_EPISODE, 1
        ):
            return float(in_gradient)
        return in_V if in_V > RESOLUTION * np.einsum("s,s", self.mdp.start, abs(self.V)) else 0.0

    def _mark_endless(self, closed: Flags, undefined: Flags) -> None:
        reached = self._chain.reached(self.mdp.start > 0)
        risky = ahead(self.mdp, undefined.astype(float)) > 0
        tempting = closed[:, None] & (self._relative_Q != 0)
        self.mark_jumps(reached & ((risky | tempting) & self.untaken).any(axis=1))
        self.V[undefined], self.rho[closed & reached] = np.nan, np.inf
        if undefined.any():
            self.notes += (
                f"V is nan in {undefined.sum():,} states from which an episode may run and pay "
                "for ever. The start does not lead to them.",
            )
        if (closed & reached).any():
            self.notes += ("Some episodes never end, but stop paying: rho is infinite there.",)

    @cached_property
    def _solved(self) -> tuple[Floats, Floats]:
        _, rho, Q = self._solve()
        return rho, Q - np.einsum("sa,sa->s", self.pi[0], Q)[:, None]

    def worth_change(self, change: Floats) -> Floats:
        mdp, system, (rho, advantage) = self.mdp, self._system, self._solved
        d_V = system.solve(((change[:, 0] * advantage).sum(axis=-1) * self._counted).T).T
        inflow = mdp.gamma * arrivals(mdp, rho[:, None] * change[:, 0])
        d_rho = system.solve_transposed(inflow.T).T * self._counted
        d_Q = self.reward_change(change) + mdp.gamma * ahead(mdp, d_V)[:, None]
        return d_rho[:, None, :, None] * advantage + rho[:, None] * d_Q
