"""Advantages that keep their digits when V is huge and nearly constant.

R + γPV − V is formed from differences of V. What is left of its mean is the rounding in V, so
solving for that and shaping once more gives the differences to twice a float's digits.
"""

import numpy as np

from tabpg.arrays import Floats
from tabpg.exact.one_step import Tables
from tabpg.jit import ZERO, inner_kernel, kernel
from tabpg.linalg.solve import ENTRIES_PER_THREAD
from tabpg.threads import Team, thread_count

# Over more steps than this, V dwarfs its own differences, and the second round is needed.
LONG_EPISODE = 1e4
# The largest error that passes, as a part of J or of the gradient's terms.
RESOLUTION = 1e-6
TWICE_THE_DIGITS = 4e-31


def shape_on_threads(model: Tables, V: Floats, rewards: Floats, out: Floats) -> None:
    """`shape`, on as many threads as pay."""
    threads = min(thread_count(), len(model.transitions.data) // ENTRIES_PER_THREAD)
    with Team(len(V), threads) as team:
        team.run(shape_states, model, V, rewards, out)


@inner_kernel()
def shape(model: Tables, V: Floats, rewards: Floats, out: Floats) -> None:
    """out = rewards + γPV − V, for (1, S, A) tables that may be the same one."""
    shape_states(model, V, rewards, out, ZERO, len(V))


@kernel(_nrt=False)
def shape_states(
    model: Tables, V: Floats, rewards: Floats, out: Floats, begin: int, end: int
) -> None:
    P = model.transitions
    n_actions = out.shape[2]
    # Knowing that s is not negative, the compiler leaves out the checks for wraparound.
    for s in range(max(begin, 0), end):
        here = V[s]
        for a in range(n_actions):
            pair, rise = s * n_actions + a, 0.0
            for k in range(np.uint64(P.indptr[pair]), np.uint64(P.indptr[pair + 1])):
                rise += P.data[k] * (V[np.uint32(P.indices[k])] - here)
            lost = here * (1 - model.gamma + model.gamma * model.stop[s, a])
            out[0, s, a] = rewards[0, s, a] + (model.gamma * rise - lost)


@kernel(_nrt=False)
def is_blurred(pi: Floats, rewards: Floats, dJ_dpi: Floats, rho: Floats, stakes: Floats) -> bool:
    """Whether even twice the digits leave the gradient in doubt. `stakes` is rho·|V|."""
    error = size = 0.0
    for s in range(len(rho)):
        peak = 0.0
        for a in range(pi.shape[2]):
            p = pi[0, s, a]
            error += min(p, peak) * TWICE_THE_DIGITS * stakes[s]
            size += p * (rho[s] * abs(rewards[0, s, a]) + abs(dJ_dpi[0, s, a]))
            peak = max(p, peak)
    return not error <= RESOLUTION * size + TWICE_THE_DIGITS < np.inf
