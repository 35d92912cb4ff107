"""The policies of many runs on a tabular model."""

import dataclasses
from typing import Self

import numpy as np

from tabpg.arrays import Floats, all_finite, finite_or_zero
from tabpg.errors import TooLargeError
from tabpg.exact.stacked import StackedEvaluation, evaluate_stack
from tabpg.lazy import cached_property
from tabpg.limits import MAX_FISHER_SIZE
from tabpg.linalg.semidefinite import damped_solution
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy, acting, by_state, pool
from tabpg.training.iterates import Iterates, Objective

ENTRIES_PER_SOLVE = 2**22
# A smaller Fisher entry has no digits left, and its inverse would overflow.
_LEAST_INFORMATION = 1e-300


class TabularIterates(Iterates):
    """`floor` is the least probability that a constrained policy leaves to an action."""

    def __init__(self, start: BoundPolicy, floor: float, thetas: Floats) -> None:
        self.start, self.mdp, self.floor, self.thetas = start, start.mdp, floor, thetas
        self.stack = start.stack(thetas)
        self._evaluation: StackedEvaluation | None = None
        self._objectives: dict[float, Objective] = {}
        # Once V has been needed it is found along with J, at every later update.
        self._valued = False

    def at(self, thetas: Floats) -> Self:
        other = type(self)(self.start, self.floor, thetas)
        other._valued = self._valued
        return other

    def project(self, thetas: Floats) -> Floats:
        if not self.start.source.is_constrained:
            return thetas
        shaped = thetas.reshape(len(thetas), *self.start.shape)
        return self.start.source.constrain(self.mdp, shaped, self.floor).reshape(thetas.shape)

    def invalid(self) -> list[int]:
        if all_finite(self.thetas) and all_finite(self.stack.probabilities):
            return []
        return np.flatnonzero(~(self.stack.valid & np.isfinite(self.thetas).all(axis=1))).tolist()

    def unsolved(self) -> dict[int, str]:
        failures = self._evaluation.failures if self._evaluation else {}
        return {run: str(error) for run, error in failures.items()}

    @cached_property
    def by_state(self) -> Floats:
        """(runs, time_steps, S, A)."""
        return by_state(self.mdp, self.stack.probabilities)

    @cached_property
    def divisors(self) -> Floats:
        """The probabilities, with infinity for 0 so that a ratio to one is 0."""
        return np.where(self.stack.probabilities > 0, self.stack.probabilities, np.inf)

    def _evaluated(self, gradient: bool = False, values: bool = False) -> StackedEvaluation:
        known = self._evaluation
        if known is None or (gradient and not known.dJ_dpi.size) or (values and not known.V.size):
            self._valued |= values
            known = evaluate_stack(self.stack, gradient=gradient, values=self._valued)
        self._evaluation = known
        return known

    def objective(self, entropy: float = 0.0) -> Objective:
        if entropy not in self._objectives:
            found = (
                evaluate_stack(self.stack, entropy) if entropy else self._evaluated(gradient=True)
            )
            gradient = self.stack.pull_back(found.dJ_dpi).reshape(self.thetas.shape)
            self._objectives[entropy] = Objective(found.J, gradient)
        return self._objectives[entropy]

    def barrier_gradient(self) -> Floats:
        """The gradient of the mean of log π, over the actions among which the policy chooses."""
        chosen = self.mdp.offered & acting(self.mdp)[:, None]
        weights = chosen / (chosen.sum() * self.start.time_steps)
        return self.sum_scores(np.broadcast_to(weights, self.stack.probabilities.shape))

    def pull_back(self, dJ_dpi: Floats) -> Floats:
        """Σ dJ_dpi · ∇π, for tables by state."""
        return self.stack.pull_back(pool(self.mdp, dJ_dpi)).reshape(self.thetas.shape)

    def sum_scores(self, weights: Floats) -> Floats:
        """Σ weights · ∇log π, for tables by observation."""
        return self.stack.sum_scores(weights).reshape(self.thetas.shape)

    @property
    def J(self) -> Floats:
        return self._evaluated().J

    @cached_property
    def values(self) -> Floats:
        V = self._evaluated(values=True).V.reshape(len(self.thetas), -1, self.mdp.n_states)
        return finite_or_zero(V)

    def values_on(self, mdp: MDP) -> Floats:
        """(runs, S): V under another objective."""
        stack = dataclasses.replace(self.stack, mdp=mdp)
        return evaluate_stack(stack, gradient=False, values=True).V

    def constant_values(self, numbers: Floats) -> Floats:
        return np.repeat(numbers[:, None, None], self.mdp.n_states, axis=2)

    @cached_property
    def rho(self) -> Floats:
        """(runs, time_steps, S), and 0 where the episode is over."""
        return np.where(self.mdp.ends, 0.0, self._evaluated(gradient=True).visits)

    @cached_property
    def visits(self) -> Floats:
        """(runs, time_steps, observations, 1): ρ, beside the probabilities."""
        return pool(self.mdp, self.rho[..., None])

    @cached_property
    def total_visits(self) -> Floats:
        return self.visits.reshape(len(self.thetas), -1).sum(axis=1)

    def kl(self, thetas: Floats) -> Floats:
        old, new = self.stack.probabilities, self.start.stack(thetas).probabilities
        mass = self.visits * old
        terms = mass * np.log(np.divide(old, new, out=np.ones(old.shape), where=mass > 0))
        return terms.reshape(len(old), -1).sum(axis=1) / self.total_visits

    def log_change(self, thetas: Floats) -> Floats:
        """Actions count alike, or a policy that is nearly certain would seem hard to move."""
        old, new = self.stack.probabilities, self.start.stack(thetas).probabilities
        counted = (old > 0) & (new != 0)
        counts = counted.sum(axis=-1, keepdims=True)
        changes = np.log(np.divide(new, old, out=np.ones(old.shape), where=counted))
        changes -= changes.sum(axis=-1, keepdims=True) / np.maximum(counts, 1)
        weights = self.visits * counted * (counts > 1) / np.maximum(counts, 1)
        return np.sqrt((weights * changes**2).sum(axis=(1, 2, 3)) / weights.sum(axis=(1, 2, 3)))

    def natural(self, gradients: Floats, damping: float = 0.0) -> Floats:
        if self.start.features is None:
            return self._natural_of_table(gradients, damping).reshape(gradients.shape)
        size = self.start.size
        if size > MAX_FISHER_SIZE:
            raise TooLargeError(
                f"The natural gradient takes up to {MAX_FISHER_SIZE:,} parameters, and this policy "
                f"has {size:,}. Use a table of logits, which has no such limit, or adam."
            )
        solutions = np.empty(gradients.shape)
        step = max(ENTRIES_PER_SOLVE // (size * max(size, self.start.probabilities.size)), 1)
        for first in range(0, len(gradients), step):
            runs = slice(first, first + step)
            stack = self.start.stack(self.thetas[runs])
            roots = np.sqrt(self.visits[runs] * stack.probabilities)
            scores = (roots[..., None] * stack.scores()).reshape(len(roots), -1, size)
            fisher = scores.mT @ scores
            solutions[runs] = damped_solution(fisher, gradients[runs, :, None], damping)[..., 0]
        return solutions

    def _natural_of_table(self, gradients: Floats, damping: float) -> Floats:
        """A table's Fisher matrix is a diagonal less a term of rank one in each row.

        So x = (g + c · lever) / diagonal, with the c for which x sums to 0.
        """
        pi, rho, offered = self.stack.probabilities, self.visits, self.mdp.offered

        def row_sums(table: Floats) -> Floats:
            return (table * offered).sum(axis=-1, keepdims=True)

        # A perturbation's estimate may shift a whole row, which changes no probability.
        g = gradients.reshape(pi.shape)
        is_shifted = abs(row_sums(g)) > 1e-9 * row_sums(abs(g))
        g = g - np.where(is_shifted, row_sums(g) / row_sums(np.ones(1)), 0.0)
        if self.start.is_softmax:
            top, diagonal, lever = np.ones(1), rho * pi + damping, rho * pi
        else:
            top, diagonal, lever = pi, rho + damping * pi, np.ones(1)
        inverse = top / np.where(offered & ~(diagonal <= _LEAST_INFORMATION), diagonal, np.inf)
        leverage = row_sums(lever * inverse)
        c = -row_sums(g * inverse) / np.where(leverage == 0, np.inf, leverage)
        return (g + c * lever) * inverse
