"""The best policy when each step also earns a multiple τ of the policy's entropy.

Its values solve V = T V, where T V = τ log Σₐ exp(Q / τ). Without a horizon they are found by
Newton's method, which here is policy iteration, and their error is bounded from the residual.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial

import numpy as np

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.display import Summary
from tabpg.errors import ConvergenceError
from tabpg.exact.average import LongRun
from tabpg.exact.chain import induced_chain
from tabpg.exact.one_step import Tables, action_values, step_rewards, tables
from tabpg.exact.optimal.optimum import Optimum, backward_induction, optimal_tabular
from tabpg.jit import kernel
from tabpg.lazy import cached_property
from tabpg.linalg.bicgstab import ACCEPTED, EPSILON
from tabpg.linalg.csr import row_product
from tabpg.linalg.solve import System
from tabpg.models.mdp import MDP
from tabpg.policies.rows import softmax
from tabpg.policies.tabular import Softmax

MAX_ROUNDS = 300
# While iterating, no logit falls further below its state's best. Every action then keeps a chance
# too small to matter, so the chain keeps its closed classes and its solves don't overflow.
LEAST_LOGIT = -60.0


@dataclass(frozen=True, eq=False, repr=False)
class SoftOptimum(Optimum):
    """J and V include the bonus, Q includes it from the next step on, and `actions` are the
    likeliest ones."""

    entropy: float

    @cached_property
    def policy(self) -> Softmax:  # type: ignore[override]
        """The softmax of Q / entropy, which attains J on `mdp`."""
        return Softmax(_logits(self.mdp, self.Q, self.entropy, -1e300))

    def summary(self) -> Summary:
        bonus = f" and an entropy bonus of {self.entropy:g}"
        title = f"{self.mdp.title}: with the state visible{bonus}, the best J = {self.J:.8g}"
        header = ("state", "likeliest action", "V")
        return dataclasses.replace(super().summary(), title=title, columns=header)


def optimal_soft(mdp: MDP, entropy: float) -> SoftOptimum:
    mdp = mdp if mdp.fully_observed else mdp.replace(observation=None)
    gain = None
    if mdp.horizon:
        steps = partial(_soft_steps, tables(mdp), mdp.live_actions, entropy)
        V, actions = backward_induction(mdp, mdp.horizon, steps)
        first = V[0]
    else:
        V, gains = _SoftIteration(mdp, entropy).run()
        actions = _soft_step(mdp, entropy, V)[1]
        first = V
        if mdp.average:
            first = gain = frozen(gains)
    J = float(np.einsum("s,s", mdp.start, first))
    return SoftOptimum(mdp, J, frozen(actions, np.int32), gain, frozen(V), entropy)


class _SoftIteration:
    def __init__(self, mdp: MDP, entropy: float) -> None:
        self.mdp, self.entropy, self.acting = mdp, entropy, ~mdp.ends

    def run(self) -> tuple[Floats, Floats]:
        """V, and the gain from each state, which is 0 but under average reward."""
        # With a small bonus the plain optimum is close, and with a large one any start will do.
        Q, previous = np.nan_to_num(optimal_tabular(self.mdp).Q), np.inf
        for _ in range(MAX_ROUNDS):
            try:
                V, gain = self._evaluate(self._improved(Q))
            except ConvergenceError as error:
                raise self._unverified() from error
            Q = action_values(self.mdp, V)
            residual = float(abs(self._residual(V) - gain)[self.acting].max(initial=0))
            size = max(float(abs(V).max()), float(abs(gain).max()), self.entropy)
            # Newton's method has done what it can once it stops halving a tiny residual.
            settled = residual <= 4 * EPSILON * size or previous / 2 <= residual <= ACCEPTED * size
            if settled and self._error(V, gain, residual + 8 * EPSILON * size) <= ACCEPTED * size:
                return V, gain
            if settled and residual >= previous:
                break
            previous = residual
        raise self._unverified()

    def _improved(self, Q: Floats) -> Floats:
        return softmax(_logits(self.mdp, Q, self.entropy, LEAST_LOGIT), self.mdp.live_actions)

    def _evaluate(self, pi: Floats) -> tuple[Floats, Floats]:
        mdp, chain = self.mdp, induced_chain(self.mdp, pi)
        rewards = np.einsum("sa,sa->s", pi, step_rewards(mdp, frozen(pi[None]), self.entropy)[0])
        if not mdp.average:
            return System(chain, mdp.gamma).solve(rewards), np.zeros(len(pi))
        run = LongRun(chain)
        gain = run.limit(rewards)
        return run.deviation(rewards, gain), gain

    def _residual(self, V: Floats) -> Floats:
        return _soft_step(self.mdp, self.entropy, V)[0] - V

    def _error(self, V: Floats, gain: Floats, residual: float) -> float:
        """A bound on the error in V, or in the gain, given one on |T V − V − gain|."""
        mdp = self.mdp
        if mdp.average:
            # No policy can beat T V − V at its largest, nor the gain of 0 that ending brings.
            gains = gain[self.acting]
            if mdp.stops.any():
                gains = np.append(gains, 0.0)
            return residual + float(np.ptp(gains))
        if mdp.gamma <= 1 - 1e-5:
            return residual / (1 - mdp.gamma)
        # The improved policy earns at least V − margin. No policy earns more than V + margin, if
        # T lowers that in every state.
        chain = induced_chain(mdp, self._improved(action_values(mdp, V)))
        margin = 4 * residual * System(chain, mdp.gamma).solve(self.acting.astype(float))
        is_ceiling = (self._residual(V + margin)[self.acting] <= -residual).all()
        return float(margin.max()) if is_ceiling else np.inf

    def _unverified(self) -> ConvergenceError:
        if self.mdp.average:
            reason = "It is found only where the best gain is the same from every state."
        else:
            reason = "Episodes are too long, or the bonus pays for never ending one."
        return ConvergenceError(
            f"The optimum with entropy = {self.entropy:g} could not be verified to {ACCEPTED:g}. "
            f"{reason} Set a horizon, or use a lower gamma."
        )


def _logits(mdp: MDP, Q: Floats, entropy: float, least: float) -> Floats:
    best = Q.max(axis=-1, keepdims=True, where=mdp.available, initial=-np.inf)
    with np.errstate(over="ignore"):
        return np.maximum(np.where(mdp.available, Q - best, 0.0) / entropy, least)


def _soft_step(mdp: MDP, entropy: float, V: Floats) -> tuple[Floats, Integers]:
    """T V, and the likeliest action in each state."""
    both, actions = np.stack([V, V]), np.empty((1, len(V)), np.int32)
    _soft_steps(tables(mdp), mdp.live_actions, entropy, (0, 1), both, actions)
    return both[0], actions[0]


@kernel
def _soft_steps(
    model: Tables, allowed: Flags, tau: float, span: tuple[int, int], V: Floats, actions: Integers
) -> None:
    """Backward induction over the steps in `span`."""
    n_states, n_actions = allowed.shape
    Q = np.empty(n_actions)
    for t in range(span[1] - 1, span[0] - 1, -1):
        ahead = V[t + 1]
        for s in range(n_states):
            best = -1
            for a in range(n_actions):
                pair = s * n_actions + a
                later = row_product(model.transitions, pair, ahead)
                Q[a] = model.reward[s, a] + model.gamma * later
                if allowed[s, a] and (best < 0 or Q[a] > Q[best]):
                    best = a
            others = 0.0
            for a in range(n_actions):
                if allowed[s, a] and a != best:
                    others += np.exp((Q[a] - Q[best]) / tau)
            V[t, s] = Q[best] + tau * np.log1p(others) if best >= 0 else 0.0
            actions[t, s] = best
