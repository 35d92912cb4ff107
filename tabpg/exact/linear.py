"""Verified solves with I − cP, where P is a chain's matrix."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from tabpg.arrays import Floats
from tabpg.errors import ConvergenceError
from tabpg.exact.chain import Chain


class System:
    """I − discount·P. Right-hand sides are (S,) or (S, k). Every solve is verified or raises."""

    def __init__(self, chain: Chain, discount: float) -> None:
        self._matrix = sp.csc_array(sp.eye_array(len(chain.exits)) - discount * chain.matrix)
        self._factors = splu(self._matrix)

    def solve(self, rewards: Floats) -> Floats:
        """x = rewards + discount·P x."""
        return _verified(self._matrix, self._factors.solve(rewards), rewards)

    def solve_transposed(self, start: Floats) -> Floats:
        """x = start + discount·Pᵀ x."""
        return _verified(self._matrix.T, self._factors.solve(start, "T"), start)


def _verified(matrix: sp.sparray, x: Floats, right: Floats) -> Floats:
    if not np.abs(matrix @ x - right).max() <= 1e-12 * (np.abs(x).max() + np.abs(right).max()):
        raise ConvergenceError("A linear solve failed its residual check. Lower gamma.")
    return x
