"""The best choice for each objective without a horizon. A choice of −1 means no action."""

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.errors import ConvergenceError, NeverEndsError
from tabpg.exact.average import LongRun
from tabpg.exact.chain import possible_moves
from tabpg.exact.one_step import action_values, ahead, paying
from tabpg.exact.optimal.bellman import iterate_values
from tabpg.exact.optimal.policy_iteration import (
    EQUAL,
    MAX_ITERATIONS,
    Control,
    Unbounded,
    chain_under,
    chosen,
    iterate_policies,
    unsettled,
)
from tabpg.exact.optimal.routes import Routes
from tabpg.exact.optimal.ties import NEAR_TIE, ROUNDING, best_policy, rival_in_gain
from tabpg.models.mdp import MDP


def best_discounted(mdp: MDP) -> tuple[Floats, Integers]:
    control = Control(mdp, mdp.live_actions.copy(), mdp.expected_reward, mdp.gamma)
    V, choice, verified = iterate_values(mdp, control.allowed, mdp.gamma)
    return (V, choice) if verified else best_policy(control, choice, V)


def best_episodic(mdp: MDP) -> tuple[Floats, Integers]:
    """γ = 1: the best of the policies that end, or stop paying, for certain.

    V is nan where there is no such policy, or where going on for ever would do better.
    """
    routes, actions = Routes(mdp), mdp.live_actions.copy()
    moves, nowhere = possible_moves(mdp, actions), np.zeros(mdp.n_states, bool)
    unpaid = routes.sustainable(actions & ~paying(mdp))
    resting = np.asarray(unpaid.any(axis=1))
    allowed, choice = routes.homeward(actions, resting)
    # A state that can avoid all further reward starts by doing so, and by ending if it can.
    ending = routes.homeward(unpaid, nowhere)[1]
    choice[resting] = np.where(ending >= 0, ending, unpaid.argmax(axis=1))[resting]
    trapped, unbounded, swinging = (choice < 0) & ~mdp.ends, nowhere, nowhere
    if trapped.any():
        gain, margin = best_average(mdp)[0], 1e-10 * abs(mdp.expected_reward).max()
        unbounded = moves.reaching(gain > margin)
        swinging = moves.reaching(trapped & (gain >= -margin))
    while True:
        allowed[unbounded], choice[unbounded] = False, -1
        try:
            V, choice = best_policy(Control(mdp, allowed, mdp.expected_reward, 1.0), choice)
            break
        except Unbounded as cycle:
            unbounded = unbounded | moves.reaching(cycle.args[0])
    # Best actions that can go on for ever collect V(start) − V(now), which beats V where V < 0.
    margin = 1e-10 * (abs(V) + abs(mdp.expected_reward).max(axis=1))
    tight = allowed & (action_values(mdp, V) >= (V - margin)[:, None]) & (mdp.stop_probability == 0)
    swinging = swinging | moves.reaching(routes.recurring(tight) & (-margin > V))
    faults = [
        (unbounded, "a policy can collect reward for ever, so the best return is unbounded"),
        (swinging, "a policy can gain and lose for ever, so the best return is undefined"),
        (trapped, "every policy may go on losing for ever, so the best return is -inf"),
    ]
    for states, fault in faults:
        if (fatal := states & (mdp.start > 0)).any():
            raise NeverEndsError(
                f"From state {mdp.quote_state(int(fatal.argmax()))} {fault} with gamma = 1. "
                "Set a horizon, lower gamma, or use average=True."
            )
        V[states] = np.nan
    return V, choice


def best_average(mdp: MDP) -> tuple[Floats, Floats, Integers]:
    """Gain, differential values and choice."""
    allowed, size = mdp.live_actions.copy(), float(abs(mdp.expected_reward).max())
    gain, V, choice = _howard(mdp, allowed, size)
    if _is_certain(mdp, allowed, gain, V, size):
        return gain, V, choice
    for _ in range(MAX_ITERATIONS):
        rival = rival_in_gain(mdp, allowed, choice)
        better = _long_run(mdp, rival)[0]
        if not (better > gain + NEAR_TIE * size).any():
            _require_no_sure_route(mdp, allowed, gain, choice, NEAR_TIE * size)
            return gain, V, choice
        # Each state follows whichever is better from there, so that no gain can fall.
        choice = np.where(better < gain - NEAR_TIE * size, choice, rival)
        gain, V, _ = _long_run(mdp, choice)
    raise unsettled()


def _require_no_sure_route(
    mdp: MDP, allowed: Flags, gain: Floats, choice: Integers, tolerance: float
) -> None:
    """The graph alone shows a route to a higher gain that is certain, but rarer than the leak."""
    routes, closed = Routes(mdp), chain_under(mdp, choice).classes >= 0
    for level in np.unique(np.append(gain[closed], 0)):
        # An episode that ends has gain 0.
        usable = allowed & (mdp.stop_probability == 0) if level > 0 else allowed
        route = routes.homeward(usable, gain >= level - tolerance)[1]
        if (missed := (route >= 0) & (gain < level - 2 * tolerance)).any():
            raise ConvergenceError(
                f"From state {mdp.quote_state(int(missed.argmax()))} a route to a gain of "
                f"{level:g} is too rare for a float to hold. Use a gamma below 1, or a horizon."
            )


def _howard(mdp: MDP, allowed: Flags, size: float) -> tuple[Floats, Floats, Integers]:
    """Howard's method for several closed classes, from the best choice for a gamma near 1."""
    nearly = Control(mdp, allowed, mdp.expected_reward, 1 - 1e-6)
    V, choice, verified = iterate_values(mdp, allowed, nearly.gamma)
    if not verified:
        choice = iterate_policies(nearly, choice, V)[1]
    top_gain = top_V = np.full(mdp.n_states, -np.inf)
    for _ in range(MAX_ITERATIONS):
        gain, V, error = _long_run(mdp, choice)
        noise = EQUAL * size + min(error, 1e-10 * size)
        margin = noise + EQUAL * abs(V)
        if (gain > top_gain + noise).any():
            top_gain, top_V = np.maximum(top_gain, gain), V
        elif not (top_V + margin < V).any():
            return gain, V, choice
        top_V = np.maximum(top_V, V)
        fate = np.where(allowed, ahead(mdp, gain), -np.inf)
        safe = allowed & (fate >= fate.max(axis=1, keepdims=True) - noise)
        Q = np.where(safe, action_values(mdp, V), -np.inf)
        better = (choice >= 0) & (Q.max(axis=1) > Q[np.arange(len(Q)), choice] + margin)
        if not better.any():
            return gain, V, choice
        choice = np.where(better, Q.argmax(axis=1), choice).astype(np.int32)
    raise unsettled()


def _is_certain(mdp: MDP, allowed: Flags, gain: Floats, V: Floats, size: float) -> bool:
    """Whether no action that keeps the gain has an advantage, or a chance to raise it later."""
    tolerance = NEAR_TIE * size
    safe = allowed & (ahead(mdp, gain) >= gain[:, None] - tolerance)
    tied = safe.sum(axis=1) > 1
    advantage = action_values(mdp, V) - (gain + V)[:, None] + ROUNDING * abs(V)[:, None]
    if (advantage[safe & tied[:, None]] > tolerance).any():
        return False
    later = np.where(mdp.stops, 0, gain[mdp.outcomes.next_state])
    rising = mdp.expectation(later > gain[mdp.pairs // mdp.n_actions] + tolerance) > 0
    chances = np.asarray((safe & rising).any(axis=1))
    return not (chances.any() and (tied & possible_moves(mdp, safe).reaching(chances)).any())


def _long_run(mdp: MDP, choice: Integers) -> tuple[Floats, Floats, float]:
    """The gain and differential values of `choice`, and a bound on what iteration left in them."""
    run, rewards = LongRun(chain_under(mdp, choice)), chosen(mdp.expected_reward, choice)
    gain = run.limit(rewards)
    return gain, run.deviation(rewards, gain), run.system.value_error
