"""J and dJ/dπ for a stack of policies at once, from their probabilities alone.

A row goes to the quickest method that suits the model, and one that a method can't verify goes on
to the next: `lanes`, then `small`, then the evaluation behind `solve`. Which method settles a row
depends on that row alone, and so do its bits.
"""

from dataclasses import dataclass

import numpy as np

from tabpg.arrays import Floats, all_finite, frozen
from tabpg.errors import ConvergenceError, NeverEndsError, PolicyError, TabpgError
from tabpg.exact import lanes, small
from tabpg.exact.finite import WORK_PER_CALL, backward, empty_values, forward
from tabpg.exact.one_step import Tables, step_rewards, tables
from tabpg.exact.solution import evaluate
from tabpg.jit import kernel
from tabpg.linalg.solve import ALWAYS_DENSE
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy, by_state, pool
from tabpg.policies.stack import PolicyStack

# Under a horizon, dense steps beat sparse ones up to this many matrix entries per outcome.
DENSE_RATIO = 6
# They keep a padded row for each step, which over more steps than this would waste memory.
MOST_DENSE_STEPS = 100_000


@dataclass(frozen=True, eq=False)
class StackedEvaluation:
    """Each array has a row per policy, which is nan where there is no J.

    An array that was not asked for has no entries.
    """

    J: Floats
    dJ_dpi: Floats
    """(k, time_steps, observations, A), up to a constant among each observation's actions."""
    visits: Floats
    """(k, time_steps, S): rho, split by the time step of the policy that acts."""
    V: Floats
    """(k, S), or (k, H, S) under a horizon."""
    failures: dict[int, TabpgError]
    """What `solve` raises for each row that is a valid policy and yet has no J."""


def evaluate_stack(
    stack: PolicyStack, entropy: float = 0.0, gradient: bool = True, values: bool = False
) -> StackedEvaluation:
    """`gradient` asks for `dJ_dpi` and `visits`, and `values` for `V`."""
    mdp, pi = stack.mdp, by_state(stack.mdp, stack.probabilities)
    count, time_steps, n_states, _ = pi.shape
    # The differential values are found on the way to the gradient.
    kept_steps = time_steps if gradient or (values and mdp.average) else 0
    found = small.Results(
        J=np.full(count, np.nan),
        dJ_dpi=np.empty((count, kept_steps, *pi.shape[2:])),
        visits=np.empty((count, kept_steps, n_states)),
        V=np.empty((count, (mdp.horizon or 1) if values else 0, n_states)),
    )
    _evaluate_quickly(mdp, pi, entropy, found)
    if entropy and stack.source.theta_is_pi:
        untaken = (pi == 0) & mdp.live_actions
        found.J[untaken.any(axis=(1, 2, 3))] = np.nan
    failures = _evaluate_carefully(stack, entropy, found)
    V = found.V[:, 0] if values and not mdp.horizon else found.V
    return StackedEvaluation(found.J, pool(mdp, found.dJ_dpi), found.visits, V, failures)


def work_per_policy(mdp: MDP) -> int:
    """About the operations in one row."""
    steps = 4 * (mdp.horizon or 1) * (mdp.transitions.nnz + 4 * mdp.available.size)
    return steps if mdp.horizon else steps + min(mdp.n_states**3 // 3, 100 * steps + 10**6)


def _evaluate_quickly(mdp: MDP, pi: Floats, entropy: float, found: small.Results) -> None:
    """Fill the rows that compiled code can verify, and leave J as nan in the others."""
    model, (_, time_steps, size, n_actions) = tables(mdp), pi.shape
    if work_per_policy(mdp) > WORK_PER_CALL or (size > ALWAYS_DENSE and not mdp.horizon):
        return
    if mdp.average and found.V.size and (mdp.ends.any() or mdp.stops.any()):
        return
    if not entropy and lanes.suits(mdp):
        lanes.evaluate_lanes(model, mdp.ends, pi, found)
        if all_finite(found.J):
            return
    rewards = step_rewards(mdp, pi.reshape(-1, size, n_actions), entropy)
    rewards = frozen(rewards.reshape(pi.shape) if entropy else rewards[None])
    if not mdp.horizon:
        each = small.each_average if mdp.average else small.each_discounted
        each(model, pi, rewards, small.dense_work(size, n_actions), found)
        return
    sparse = size**2 > DENSE_RATIO * mdp.transitions.nnz
    if sparse or time_steps > 1 or mdp.horizon > MOST_DENSE_STEPS:
        _each_sparse(model, pi, rewards, empty_values(mdp), np.empty((2, size)), found)
    else:
        work, timed = small.dense_work(size, n_actions), small.horizon_work(size, mdp.horizon)
        small.each_finite(model, pi, rewards, work, timed, found)


def _evaluate_carefully(
    stack: PolicyStack, entropy: float, found: small.Results
) -> dict[int, TabpgError]:
    failures: dict[int, TabpgError] = {}
    for row in (~np.isfinite(found.J)).nonzero()[0].tolist():
        for array in found:
            array[row] = np.nan
        if not stack.valid[row]:
            continue
        try:
            # An evaluation reads the probabilities, and never the theta of its `source`.
            exact = evaluate(
                BoundPolicy(stack.mdp, stack.source, stack.probabilities[row]), entropy
            )
        except (NeverEndsError, ConvergenceError, PolicyError) as error:
            # Its traceback would keep every row's solver alive.
            failures[row] = error.with_traceback(None)
            continue
        found.J[row] = exact.J
        if found.dJ_dpi.size:
            found.dJ_dpi[row], found.visits[row] = exact.dJ_dpi, exact.weights
        if found.V.size:
            found.V[row] = exact.V
    return failures


@kernel(_nrt=False)
def _each_sparse(
    model: Tables, pi: Floats, rewards: Floats, V: Floats, spare: Floats, found: small.Results
) -> None:
    """The recursions of `finite`, for each policy in turn."""
    span, now = (0, model.horizon), spare[0]
    for row in range(len(pi)):
        paid, dJ_dpi, visits = rewards[row % len(rewards)], found.dJ_dpi[row], found.visits[row]
        backward(model, pi[row], paid, span, V)
        found.J[row] = 0.0
        for s in range(len(now)):
            found.J[row] += model.start[s] * V[0, s]
            now[s] = model.start[s]
        small.keep_values(V, found.V[row])
        if len(dJ_dpi):
            dJ_dpi.fill(0.0)
            visits.fill(0.0)
            forward(model, pi[row], span, now, spare[1], visits, (paid, V, dJ_dpi))
