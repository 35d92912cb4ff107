"""Benchmark models as plain arrays, so that tabpg and its peers start from the same input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

import tabpg


@dataclass(frozen=True)
class Workload:
    """`successor` and `probability` are (S, A, branches). Episodes start uniformly."""

    successor: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    theta: np.ndarray

    @property
    def start(self) -> np.ndarray:
        return np.full(len(self.reward), 1 / len(self.reward))

    def matrix(self) -> sp.csr_array:
        """P as (S*A, S)."""
        starts = np.arange(0, self.successor.size + 1, self.successor.shape[-1])
        entries = self.probability.ravel(), self.successor.ravel(), starts
        return sp.csr_array(entries, shape=(self.reward.size, len(self.reward)), copy=True)

    def model(self, **options: Any) -> Any:
        return tabpg.MDP(self.matrix(), self.reward, **options)


def garnet(states: int, actions: int = 4, branches: int = 5, seed: int = 0) -> Workload:
    """Random links: quick to mix, and the worst case for a sparse LU."""
    rng = np.random.default_rng(seed)
    pairs = states, actions
    successor = rng.integers(states, size=(*pairs, branches))
    probability = rng.dirichlet(np.ones(branches), pairs)
    return Workload(successor, probability, rng.normal(1, 1, pairs), rng.normal(0, 1, pairs))


def grid(side: int, seed: int = 0) -> Workload:
    """A square on which a fifth of moves slip sideways: slow to mix, and kind to a sparse LU."""
    rng = np.random.default_rng(seed)
    cells = np.pad(np.arange(side**2).reshape(side, side), 1, mode="edge")
    compass = [cells[:-2, 1:-1], cells[1:-1, 2:], cells[2:, 1:-1], cells[1:-1, :-2]]
    neighbours = np.stack(compass, axis=-1).reshape(-1, 4)
    successor = np.stack([np.roll(neighbours, turn, axis=1) for turn in (0, -1, 1)], axis=-1)
    probability = np.tile([0.8, 0.1, 0.1], (side**2, 4, 1))
    pairs = side**2, 4
    return Workload(successor, probability, rng.normal(1, 1, pairs), rng.normal(0, 0.3, pairs))
