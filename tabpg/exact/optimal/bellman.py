"""Sweeps of the Bellman optimality operator. A choice is an action per state, or −1 for none."""

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.exact.one_step import Tables, tables
from tabpg.jit import kernel
from tabpg.linalg.csr import CSR, empty_csr, row_product
from tabpg.models.mdp import MDP
from tabpg.threads import Team, thread_count

# A gain this small, beside the terms that it comes from, is rounding.
TIE = 1e-14
# The error allowed in each value, relative to that value, if iteration alone is to settle it.
ACCURACY = 1e-10
ROUNDS, SWEEPS_PER_ROUND = 60, 80
# An iteration that shrinks the error by less than this per sweep is left to exact solves,
# once fewer than this part of the choices change in a round.
SLOW, SETTLED = 0.9, 3e-4
OUTCOMES_PER_THREAD = 250_000


def iterate_values(mdp: MDP, allowed: Flags, gamma: float) -> tuple[Floats, Integers, bool]:
    """Modified policy iteration for γ < 1: values, a choice, and whether they are verified.

    If one sweep changes every value by between l and h, the optimum lies between l and h times
    γ/(1 − γ) above the new values (after MacQueen). That settles a model that mixes quickly in
    fewer sweeps than one exact evaluation would take.
    """
    threads = min(thread_count(), mdp.transitions.nnz // OUTCOMES_PER_THREAD)
    with Team(mdp.n_states, threads) as team:
        return _iterate(team, mdp, allowed, gamma)


def _iterate(team: Team, mdp: MDP, allowed: Flags, gamma: float) -> tuple[Floats, Integers, bool]:
    model, size = tables(mdp)._replace(gamma=gamma), mdp.n_states
    V, swept, choice = np.zeros(size), np.empty(size), np.empty(size, np.int32)
    ending, reach, acting = bool(mdp.stop_probability.any()), gamma / (1 - gamma), ~mdp.ends
    # γP and the rewards, under the present choice.
    rows, rewards = empty_csr(size, mdp.transitions.nnz), np.zeros(size)
    previous = np.full(size, -1, np.int32)
    for _ in range(ROUNDS):
        low, high = _range_of(team.run(best_step, model, allowed, V, swept, choice))
        if ending:
            low, high = min(low, 0.0), max(high, 0.0)
        V, swept = swept, V
        estimate = V + reach * (low + high) / 2
        allowance = ACCURACY * abs(estimate[acting] if ending else estimate).min(initial=np.inf)
        if reach * (high - low + 4 * np.spacing(abs(V).max())) <= allowance:
            return estimate * acting, choice, True
        # The more choices have just changed, the less it pays to evaluate them closely.
        changed = np.count_nonzero(choice != previous) / size
        goal = max((high - low) * changed / 4, allowance / (4 * reach))
        _choose_rows(model, choice, previous, rows, rewards)
        if not _follow(team, rows, rewards, goal, V, swept) and changed < SETTLED:
            break
        choice, previous = previous, choice
    team.run(best_step, model, allowed, V, swept, choice)
    return V, choice, False


def _follow(team: Team, rows: CSR, reward: Floats, goal: float, V: Floats, spare: Floats) -> bool:
    """Sweep V under `rows` until the changes span at most `goal`. False if that is slow."""
    before = np.inf
    for sweep in range(0, SWEEPS_PER_ROUND, 2):
        team.run(_sweep, rows, reward, V, spare)
        low, high = _range_of(team.run(_sweep, rows, reward, spare, V))
        if high - low <= goal:
            return True
        if sweep >= 24 and high - low > SLOW**2 * before:
            return False
        before = high - low
    return True


def _range_of(parts: list[tuple[float, float]]) -> tuple[float, float]:
    lows, highs = zip(*parts, strict=True)
    return min(lows), max(highs)


@kernel(_nrt=False, fastmath={"contract"})
def best_step(
    model: Tables, allowed: Flags, V: Floats, out: Floats, choice: Integers, begin: int, end: int
) -> tuple[float, float]:
    """out = max Q, with the first best action. Returns the least and greatest of out − V."""
    n_actions = allowed.shape[1]
    low, high = np.inf, -np.inf
    # Knowing that s is not negative, the compiler leaves out the checks for wraparound.
    for s in range(max(begin, 0), end):
        best, chosen = -np.inf, -1
        for a in range(n_actions):
            later = row_product(model.transitions, s * n_actions + a, V)
            value = model.reward[s, a] + model.gamma * later if allowed[s, a] else -np.inf
            # Written as a choice, this compiles to a branch that is often mispredicted.
            chosen = max(chosen, (value > best) * (a + 1) - 1)
            best = max(best, value)
        out[s], choice[s] = best if chosen >= 0 else 0.0, chosen
        low, high = min(low, out[s] - V[s]), max(high, out[s] - V[s])
    return low, high


@kernel(_nrt=False)
def best_steps(
    model: Tables, allowed: Flags, span: tuple[int, int], V: Floats, choices: Integers
) -> None:
    """Backward induction over the steps in `span`."""
    for t in range(span[1] - 1, span[0] - 1, -1):
        best_step(model, allowed, V[t + 1], V[t], choices[t], 0, len(allowed))


@kernel(_nrt=False)
def _choose_rows(
    model: Tables, choice: Integers, previous: Integers, rows: CSR, reward: Floats
) -> None:
    """Change `rows` from those of `previous`, skipping any that keeps its action and its place."""
    P = model.transitions
    size, n_actions = model.reward.shape
    count, moved = np.uint64(0), False
    for s in range(size):
        if not moved and choice[s] == previous[s]:
            count = np.uint64(rows.indptr[s + 1])
            continue
        reward[s] = 0.0
        if choice[s] >= 0:
            pair, reward[s] = s * n_actions + choice[s], model.reward[s, choice[s]]
            for k in range(np.uint64(P.indptr[pair]), np.uint64(P.indptr[pair + 1])):
                rows.indices[count] = P.indices[k]
                rows.data[count] = model.gamma * P.data[k]
                count += np.uint64(1)
        moved, rows.indptr[s + 1] = count != np.uint64(rows.indptr[s + 1]), count


@kernel(_nrt=False, fastmath={"contract"})
def _sweep(
    rows: CSR, reward: Floats, V: Floats, out: Floats, begin: int, end: int
) -> tuple[float, float]:
    """out = reward + rows @ V. Returns the least and greatest of out − V."""
    low, high = np.inf, -np.inf
    for s in range(max(begin, 0), end):
        out[s] = reward[s] + row_product(rows, s, V)
        low, high = min(low, out[s] - V[s]), max(high, out[s] - V[s])
    return low, high


@kernel(_nrt=False)
def improve(
    model: Tables, allowed: Flags, V: Floats, choice: Integers, descending: bool, noise: float
) -> int:
    """Switch actions that gain more than rounding and `noise`, and count the switches.

    V starts as the choice's values and rises in place, so news crosses a long chain in one sweep.
    """
    n_states, n_actions = allowed.shape
    switches = 0
    for step in range(n_states):
        s = n_states - 1 - step if descending else step
        best, current, size, chosen = -np.inf, V[s], abs(V[s]), -1
        for a in range(n_actions):
            if allowed[s, a]:
                pair = s * n_actions + a
                later = row_product(model.transitions, pair, V)
                value = model.reward[s, a] + model.gamma * later
                if a == choice[s]:
                    current = max(current, value)
                if value > best:
                    best, chosen, size = value, a, abs(model.reward[s, a]) + abs(later)
        margin = TIE * size + noise
        if best > current + margin:
            choice[s], current = chosen, best
            switches += 1
        if current > V[s] + margin:
            V[s] = current
    return switches
