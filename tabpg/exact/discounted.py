"""Evaluation without a horizon: discounted, or episodic with γ = 1."""

import math

import numpy as np

from tabpg.arrays import Flags, Floats, frozen
from tabpg.errors import NeverEndsError
from tabpg.exact import small
from tabpg.exact.chain import induced_chain
from tabpg.exact.evaluation import Evaluation
from tabpg.exact.one_step import ahead, arrivals, paying, tables
from tabpg.exact.shaping import LONG_EPISODE, RESOLUTION
from tabpg.jit import kernel
from tabpg.lazy import cached_property
from tabpg.linalg.markov import Chain
from tabpg.linalg.solve import ALWAYS_DENSE, System
from tabpg.policies.bound import BoundPolicy


class Discounted(Evaluation):
    """With γ = 1 a closed class that pays nothing has V = 0, and one that pays has no V.

    A small model goes to one kernel first. An iteration in doubt gives way to elimination.
    """

    def __init__(self, policy: BoundPolicy, entropy: float) -> None:
        super().__init__(policy, entropy)
        if self.mdp.n_states <= ALWAYS_DENSE and self._solve_small():
            return
        self.V, self.rho, advantage, doubt = self._solve()
        if doubt and self._system.sharpen():
            self.V, self.rho, advantage, doubt = self._solve()
        if doubt:
            self.notes += (
                f"J or the gradient is so near 0 that it is known only to ±{doubt:.1g}.",
            )
        self.J = float(np.einsum("s,s", self.mdp.start, self.V))
        self.dJ_dpi = self.rho[:, None] * advantage
        if self._endless is not None:
            self._mark_endless(advantage[0], *self._endless)
        # Only the Hessian needs these again, and they outweigh all the results.
        del self._chain, self._system

    def _solve_small(self) -> bool:
        work = small.dense_work(*self.pi.shape[1:])
        self.dJ_dpi = np.empty(self.pi.shape)
        model = tables(self.mdp)
        self.J, closed, length = small.discounted(model, self.pi, self.rewards, work, self.dJ_dpi)
        self.V, self.rho = work.vectors[0], work.vectors[1]
        if closed or math.isnan(self.J):
            return False
        if length > LONG_EPISODE:
            return small.refine(model, self.pi, self.rewards, work, self.dJ_dpi)
        return True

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

    def _solve(self) -> tuple[Floats, Floats, Floats, float]:
        """V, rho, the (1, S, A) advantage, and any doubt about them.

        The doubt is the error that iteration may have left in the gradient or in J, if that is too
        large a part of either, and otherwise 0.
        """
        mdp, system, rewards = self.mdp, self._system, self.mean_rewards() * self._counted
        V, rho = system.solve_both(rewards, mdp.live_start)
        rho, in_V = np.maximum(rho, 0) * self._counted, system.value_error
        long = rho.sum() > LONG_EPISODE
        advantage = self.shaped(self.rewards, V, system if long else None, self._counted)
        if long:
            with np.errstate(over="ignore", invalid="ignore"):  # An overflow counts as blurred.
                self.require_sharp(rho[:, None] * advantage, rho, rho * abs(V))
        if not (in_V or system.visit_error):
            return V, rho, advantage, 0.0
        slope = self.pi[0] if self.policy.is_softmax else frozen(mdp.available)
        size, error = _gradient_error(
            slope, advantage[0], rho, system.value_error, system.visit_error
        )
        if error > RESOLUTION * size:
            return V, rho, advantage, error
        if in_V > RESOLUTION * np.einsum("s,s", mdp.start, abs(V)):
            return V, rho, advantage, in_V
        return V, rho, advantage, 0.0

    def _mark_endless(self, advantage: Floats, closed: Flags, undefined: Flags) -> None:
        reached = self._chain.reached(self.mdp.start > 0)
        risky = ahead(self.mdp, undefined.astype(float)) > 0
        tempting = closed[:, None] & (advantage != 0)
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
        _, rho, advantage, _ = self._solve()
        return rho, advantage[0]

    def dJ_dpi_change(self, change: Floats) -> Floats:
        mdp, system, (rho, advantage) = self.mdp, self._system, self._solved
        d_V = system.solve(((change[:, 0] * advantage).sum(axis=-1) * self._counted).T).T
        inflow = mdp.gamma * arrivals(mdp, rho[:, None] * change[:, 0])
        d_rho = system.solve_transposed(inflow.T).T * self._counted
        d_Q = self.reward_change(change) + mdp.gamma * ahead(mdp, d_V)[:, None]
        return d_rho[:, None, :, None] * advantage + rho[:, None] * d_Q


@kernel(_nrt=False)
def _gradient_error(
    slope: Floats, Q: Floats, rho: Floats, in_V: float, in_rho: float
) -> tuple[float, float]:
    """The summed size of the gradient's terms, and a bound on their summed error."""
    size = error = widest = 0.0
    for s in range(len(rho)):
        peak = level = others = spread = 0.0
        for a in range(Q.shape[1]):
            others += min(slope[s, a], peak)
            level = Q[s, a] if slope[s, a] > peak else level
            peak = max(peak, slope[s, a])
        for a in range(Q.shape[1]):
            spread += slope[s, a] * abs(Q[s, a] - level)
        size, widest = size + rho[s] * spread, max(widest, spread)
        error += 2 * in_V * rho[s] * others
    return size, error + in_rho * widest
