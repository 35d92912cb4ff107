"""What the graph of a model says about ending episodes, when any allowed action may be taken."""

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Integers
from tabpg.exact.chain import leaving, possible_moves
from tabpg.exact.one_step import Tables, tables
from tabpg.jit import inner_kernel, kernel
from tabpg.models.mdp import MDP


class Routes:
    """Sets of actions are (S, A) flags."""

    def __init__(self, mdp: MDP) -> None:
        self._mdp, reverse = mdp, sp.csr_array(mdp.transitions.T)
        self._into = reverse.indptr, reverse.indices
        self._queue = np.empty(mdp.n_states, np.int32)

    def sustainable(self, allowed: Flags) -> Flags:
        """The allowed actions after which there is always another, until the episode ends."""
        kept = allowed.copy()
        _prune(*self._into, kept, kept.sum(axis=1), self._queue)
        return kept

    def homeward(self, allowed: Flags, home: Flags) -> tuple[Flags, Integers]:
        """The actions that keep it possible to end or to reach `home` for certain, and a choice
        among them that does so. The choice is −1 at home, and where there is none.
        """
        while True:
            allowed, settled = self.sustainable(allowed), home.copy()
            choice = np.full(len(home), -1, np.int32)
            _attract(tables(self._mdp), *self._into, allowed, settled, choice, self._queue)
            if not allowed[~settled].any():
                return allowed, choice
            allowed[~settled] = False

    def recurring(self, allowed: Flags) -> Flags:
        """The states that allowed actions can return to for ever."""
        while (allowed := self.sustainable(allowed)).any():
            escapes = allowed & leaving(self._mdp, possible_moves(self._mdp, allowed).components)
            if not escapes.any():
                break
            allowed &= ~escapes
        return np.asarray(allowed.any(axis=1))


@kernel(_nrt=False)
def _prune(
    first: Integers, pairs: Integers, allowed: Flags, counts: Integers, queue: Integers
) -> None:
    n_states, n_actions = allowed.shape
    done = found = 0
    for s in range(n_states):
        if counts[s] == 0:
            queue[found] = s
            found += 1
    while done < found:
        for k in range(first[queue[done]], first[queue[done] + 1]):
            s, a = divmod(pairs[k], n_actions)
            if allowed[s, a]:
                allowed[s, a] = False
                counts[s] -= 1
                if counts[s] == 0:
                    queue[found] = s
                    found += 1
        done += 1


@kernel(_nrt=False)
def _attract(
    model: Tables,
    first: Integers,
    pairs: Integers,
    allowed: Flags,
    settled: Flags,
    choice: Integers,
    queue: Integers,
) -> None:
    n_states, n_actions = allowed.shape
    done = found = 0
    for s in range(n_states):
        if settled[s] or _settle(model, allowed, settled, choice, s):
            queue[found] = s
            found += 1
    while done < found:
        for k in range(first[queue[done]], first[queue[done] + 1]):
            s, a = divmod(pairs[k], n_actions)
            if allowed[s, a] and not settled[s] and _settle(model, allowed, settled, choice, s):
                queue[found] = s
                found += 1
        done += 1


@inner_kernel()
def _settle(model: Tables, allowed: Flags, settled: Flags, choice: Integers, s: int) -> bool:
    """Choose the action most likely to end or to enter a settled state, if any can."""
    P = model.transitions
    best, n_actions = 0.0, allowed.shape[1]
    for a in range(n_actions):
        chance = model.stop[s, a]
        for k in range(P.indptr[s * n_actions + a], P.indptr[s * n_actions + a + 1]):
            chance += P.data[k] * settled[P.indices[k]]
        if allowed[s, a] and chance > best:
            best, choice[s] = chance, a
    settled[s] = best > 0
    return best > 0
