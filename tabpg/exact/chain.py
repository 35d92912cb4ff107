"""The Markov chain that a policy induces, and what its graph says about episodes' ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from tabpg.arrays import Flags, Floats
from tabpg.models.mdp import MDP


@dataclass(frozen=True, eq=False)
class Chain:
    """`matrix[s, s′]` is the chance of going on in s′, and `exits[s]` that of ending the episode.

    Each row and its exit sum to 1. The exit is kept apart as 1 − Σ would lose a tiny one.
    """

    matrix: sp.csr_array
    exits: Floats

    def reached(self, sources: Flags) -> Flags:
        """The states that can be visited from `sources`, themselves included."""
        return _closure(self.matrix, sources)

    def reaching(self, targets: Flags) -> Flags:
        """The states from which one of `targets` can be visited."""
        return _closure(sp.csr_array(self.matrix.T), targets)

    @cached_property
    def may_not_end(self) -> Flags:
        """The states from which an episode has some chance of running for ever."""
        return self.reaching(~self.reaching(self.exits > 0))

    def within(self, states: Flags) -> "Chain":
        """The same chain, but that an episode ends at once in any state outside `states`."""
        matrix = sp.csr_array(sp.diags_array(states.astype(float)) @ self.matrix)
        matrix.eliminate_zeros()
        return Chain(matrix, np.where(states, self.exits, 1.0))


def induced_chain(mdp: MDP, probabilities: Floats) -> Chain:
    """The chain under (S, A) action probabilities, such as a layer of `BoundPolicy.by_state`."""
    starts = np.arange(0, probabilities.size + 1, mdp.n_actions)
    choice = sp.csr_array((probabilities.ravel(), np.arange(probabilities.size), starts))
    matrix = sp.csr_array(choice @ mdp.transitions)
    matrix.eliminate_zeros()
    exits = np.where(mdp.ends, 1.0, (probabilities * mdp.stop_probability).sum(axis=1))
    return Chain(matrix, exits)


def _closure(graph: sp.csr_array, sources: Flags) -> Flags:
    size = len(sources)
    indices = np.concatenate([graph.indices, np.flatnonzero(sources)])
    starts = np.append(graph.indptr, len(indices))
    rooted = sp.csr_array((np.ones(len(indices)), indices, starts), shape=(size + 1, size + 1))
    found = np.zeros(size + 1, bool)
    found[breadth_first_order(rooted, size, return_predecessors=False)] = True
    return found[:size]
