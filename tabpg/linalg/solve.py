"""Verified solves with I − cP, where P is a chain's matrix, and the choice of a method."""

from threading import Event

import numpy as np

from tabpg.arrays import Floats
from tabpg.errors import ConvergenceError, NeverEndsError
from tabpg.lazy import cached_property
from tabpg.linalg.bicgstab import ACCEPTED, Krylov
from tabpg.linalg.gth_dense import DenseFactors
from tabpg.linalg.gth_sparse import SparseFactors, eliminate, envelope_work, good_order
from tabpg.linalg.markov import Chain
from tabpg.linalg.series import Series
from tabpg.threads import Team, map_in_order, thread_count

ALWAYS_DENSE, QUICK_DENSE, MOST_DENSE = 128, 1500, 8000
# Operations allowed to a sparse elimination that is merely better, and to one that is needed.
OPTIONAL_WORK, NEEDED_WORK = 2e9, 4e10
# Below this, starting a second thread takes longer than it saves.
THREADED_ENTRIES = 60_000
# The series does about twice the work of the preconditioned iteration, which can use two threads
# and no more.
SERIES_THREADS, ENTRIES_PER_THREAD = 6, 1_000_000


class System:
    """I − discount·P. Right-hand sides are (S,) or (S, k). Every solve is verified or raises.

    Elimination is free of subtraction and so accurate in every entry. Where it would be slow, an
    iteration is used instead, and its error is bounded: `value_error` in any entry of the latest
    `solve`, and `visit_error` in the sum over a column of the latest `solve_transposed`.

    `extra_leak` is added to the diagonal, which makes a chain with closed classes solvable.
    `complement` is 1 − discount, where the caller knows it to more digits than the subtraction.
    """

    def __init__(
        self,
        chain: Chain,
        discount: float,
        extra_leak: Floats | None = None,
        complement: float | None = None,
    ) -> None:
        self._chain, self._discount = chain, float(discount)
        self._size, self._entries = len(chain.exits), len(chain.rows.data)
        self.leak = (complement or 1 - self._discount) + self._discount * chain.exits
        self.value_error = self.visit_error = 0.0
        self._factors: DenseFactors | SparseFactors | None = None
        self._anchored = extra_leak is not None
        if extra_leak is not None:
            self.leak += extra_leak
        elif discount == 1 and (chain.classes >= 0).any():
            raise NeverEndsError(
                f"An episode never ends from state {chain.classes.argmax()}, so an undiscounted "
                "sum over it does not exist. Set a horizon, or lower gamma."
            )
        if self._size <= ALWAYS_DENSE:
            self._factors = self._dense()
        elif self._work <= 10 * (self._entries + self._size):
            order = np.arange(self._size)
            self._factors = eliminate(
                self._chain.rows, self._discount, self.leak, order, NEEDED_WORK
            )

    def solve(self, rewards: Floats, guess: Floats | None = None) -> Floats:
        """x = rewards + discount·P x. An iteration starts from `guess`, which is (S,)."""
        return self._solve(rewards, False, guess)

    def solve_transposed(self, start: Floats) -> Floats:
        """x = start + discount·Pᵀ x."""
        return self._solve(start, True)

    def solve_both(self, rewards: Floats, start: Floats) -> tuple[Floats, Floats]:
        """`solve` and `solve_transposed` for a vector each, on as many threads as pay."""
        if self._factors or self._entries < THREADED_ENTRIES:
            values, iterated = self.solve(rewards), self._factors is None
            visits = self.solve_transposed(start)
            # Elimination clears both bounds, so no iterated answer may outlive it.
            return self.solve(rewards) if iterated and self._factors else values, visits
        if (summed := self._sum_both(rewards, start)) is not None:
            return summed

        def iterate(transposed: bool, _: Event) -> Floats | None:
            return self._iterate(start if transposed else rewards, transposed)

        if self._krylov.longest_time < np.inf:
            forward, backward = map_in_order(iterate, [False, True], min(thread_count(), 2))
            if forward is not None and backward is not None:
                return forward, backward
        self._require_factors()
        return self.solve_both(rewards, start)

    def sharpen(self) -> bool:
        """Change from iteration to elimination if that is affordable, and say whether it was."""
        return self._factors is None and self._eliminate(OPTIONAL_WORK, 3 * QUICK_DENSE)

    def _solve(self, right: Floats, transposed: bool, guess: Floats | None = None) -> Floats:
        right = np.asarray(right, float)
        count = right.size // self._size
        # Measured: with this many columns, dense factors beat a sparse solve for each.
        many = count > 1 and 5000 * count * (self._entries + self._size) > self._size**3
        if many and self._size <= MOST_DENSE and not isinstance(self._factors, DenseFactors):
            self._factors = self._dense()
        if self._factors is None and (x := self._iterate(right, transposed, guess)) is not None:
            return x
        factors = self._require_factors()
        x = factors.solve(right, transposed)
        if factors.singular or not np.isfinite(x).all():
            raise ConvergenceError(
                "Some states are left so rarely that their values overflow. Lower gamma, set a "
                "horizon, or make the policy less certain."
            )
        # Rounding keeps a number that should have underflowed from ever reaching 0.
        x[abs(x) < np.finfo(float).tiny] = 0
        return x

    @cached_property
    def _work(self) -> float:
        return envelope_work(self._chain.rows)

    @property
    def _is_mesh(self) -> bool:
        return self._work <= 6 * self._size**2

    @cached_property
    def _krylov(self) -> Krylov:
        return Krylov(self._chain.rows, self._discount, self.leak, self._is_mesh)

    def _sum_both(self, rewards: Floats, start: Floats) -> tuple[Floats, Floats] | None:
        """By the series, where there are cores enough for it to beat the preconditioner."""
        threads = min(thread_count(), self._entries // ENTRIES_PER_THREAD)
        least_leak = float(self.leak.min())
        if threads < SERIES_THREADS or self._is_mesh or self._anchored or least_leak < 1e-4:
            return None
        with Team(self._size, threads) as team:
            series = Series(self._chain.matrix, self._discount, 1 / least_leak, team)
            if (values := series.solve(rewards, False)) and (visits := series.solve(start, True)):
                self.value_error, self.visit_error = values[1], visits[1]
                return values[0], visits[0]
        return None

    def _iterate(
        self, right: Floats, transposed: bool, guess: Floats | None = None
    ) -> Floats | None:
        answers, error = [], 0.0
        for column in [right] if right.ndim == 1 else right.T:
            if (found := self._krylov.solve(column, transposed, guess)) is None:
                return None
            answers.append(found[0])
            error = max(error, found[1])
        if transposed:
            self.visit_error = error
        else:
            self.value_error = error
        return answers[0] if right.ndim == 1 else np.array(answers).T.reshape(right.shape)

    def _dense(self) -> DenseFactors:
        matrix = self._chain.matrix.toarray()
        matrix *= -self._discount
        return DenseFactors(matrix, self.leak)

    def _eliminate(self, budget: float, most_dense: int) -> bool:
        if self._size > QUICK_DENSE and (order := good_order(self._chain.matrix)) is not None:
            self._factors = eliminate(self._chain.rows, self._discount, self.leak, order, budget)
        if self._factors is None and self._size <= most_dense:
            self._factors = self._dense()
        if self._factors:
            self.value_error = self.visit_error = 0.0
        return self._factors is not None

    def _require_factors(self) -> DenseFactors | SparseFactors:
        if self._factors is None:
            self._eliminate(NEEDED_WORK, MOST_DENSE)
        if self._factors is None:
            raise ConvergenceError(
                f"A solve over {self._size:,} states could not be verified to {ACCEPTED:g}, as "
                "some are left too rarely, and they are too many to eliminate. Lower gamma, or "
                "set a horizon."
            )
        return self._factors
