"""Measuring the coefficients of a backward recursion from its inputs and outputs alone.

Nearly all advantage code is Aₜ = (some rewards and values near step t) + carry × Aₜ₊₁, where the
coefficients depend on the flags around t. They are fitted here for each kind of step. A shift and
a scale in each batch are projected out, so whitening hides nothing.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Floats, Integers
from tabpg.checks.diagnosis.numbers import Blocks
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero
from tabpg.episodes.steps import discounted_sums
from tabpg.lazy import cached_property

_ITERATIONS = 30
_NEAR = 0.1


class Input(IntEnum):
    """The rows of a table of coefficients, whose columns are steps. Later ones are rarer."""

    CARRY = 0
    REWARD = 1
    VALUE = 2
    NEXT_VALUE = 3
    FOLLOWING_VALUE = 4
    PREVIOUS_REWARD = 5
    PREVIOUS_VALUE = 6
    FIRST_VALUE = 7
    NEXT_REWARD = 8
    SECOND_VALUE = 9


class Nuisance(NamedTuple):
    """weights = factors × (scale × A + shift), with a scale and perhaps a shift in each block."""

    factors: Floats
    blocks: Integers
    shifts: bool = False


class Fit(NamedTuple):
    """`table` is known up to one factor, which its carry doesn't share. `scale` is the typical
    block's. `errors` are the coefficients' standard errors, and infinite for those not measured."""

    table: Floats
    errors: Floats
    scale: float


def textbook(
    rollout: Rollout,
    gamma: float | Floats,
    lam: float | Floats,
    critic: float,
    at_limit: bool,
    at_edge: bool,
) -> Floats:
    """The table of the λ-return less `critic` × V(s). With `critic=1` that is GAE."""
    table, inside = np.zeros((len(Input), len(rollout.rewards))), ~rollout.ends
    table[Input.REWARD], table[Input.VALUE] = 1, -critic
    table[Input.CARRY] = gamma * lam * inside
    bootstraps = (rollout.cut & at_limit) | (rollout.edge & at_edge)
    table[Input.NEXT_VALUE] = gamma * np.where(inside, 1 - lam + critic * lam, bootstraps)
    return table


@dataclass(frozen=True, eq=False)
class BackwardSum:
    """A rollout as the recursion sees it. `before_hole` marks steps whose successor was removed."""

    rollout: Rollout
    before_hole: Flags

    @cached_property
    def inputs(self) -> Floats:
        """Each step's inputs. One that would repeat another of the same step is 0."""
        r = self.rollout
        index, first = np.arange(len(r.row)), np.flatnonzero(np.roll(r.last, 1))[r.row]
        # Rolled code wraps around a row, where there is no padding in the way.
        wraps = (index > first) | ~r.last
        final = np.flatnonzero(r.last)[r.row]
        wraps &= r.padding[final] == 0
        inputs = np.zeros((len(Input), len(index)))
        inputs[Input.CARRY] = ~r.last
        inputs[Input.REWARD], inputs[Input.VALUE] = r.rewards, r.values
        inputs[Input.NEXT_VALUE] = r.next_values
        following = r.following(r.values, r.padding_values)
        inputs[Input.FOLLOWING_VALUE] = following * (r.ends | self.before_hole)
        earlier = np.where(index > first, np.roll(r.rewards, 1), r.rewards[final] * wraps)
        inputs[Input.PREVIOUS_REWARD] = earlier
        inputs[Input.PREVIOUS_VALUE] = np.roll(r.values, 1) * (index > first)
        inputs[Input.FIRST_VALUE] = r.values[first] * (r.ends & (index > first + 1))
        inputs[Input.NEXT_REWARD] = r.following(r.rewards, r.rewards[first] * wraps)
        inputs[Input.NEXT_REWARD] *= (inputs[Input.NEXT_REWARD] != earlier) | ~r.last
        inputs[Input.SECOND_VALUE] = r.following(r.next_values) * ~r.ends
        return inputs

    def evaluate(self, table: Floats) -> Floats:
        terms = table * self.inputs
        return discounted_sums(terms[1:].sum(axis=0), terms[Input.CARRY])

    def fit(
        self, weights: Floats, start: Floats, nuisance: Nuisance, tolerance: float
    ) -> Fit | None:
        """The plainest table that reproduces the weights, searched from the table `start`."""
        coarse, fine = self._kinds()

        def attempt(kinds: Integers, used: int) -> Fit | None:
            return _Problem(self, kinds, used, weights, nuisance).solve(start, tolerance)

        if found := attempt(coarse, Input.PREVIOUS_REWARD):
            return found
        if not (fullest := attempt(fine, len(Input))):
            return None
        plainer = attempt(fine, Input.PREVIOUS_REWARD) or attempt(fine, Input.NEXT_REWARD)
        return plainer or attempt(coarse, len(Input)) or fullest

    def _kinds(self) -> tuple[Integers, Integers]:
        r = self.rollout
        coarse = [r.terminated, r.truncated, r.edge, self.before_hole]
        fine = [*coarse, r.last, r.starts, r.padding > 0, r.following(r.last) & r.packed]
        fine += [np.roll(r.last, 1), r.following(r.terminated), r.following(r.truncated) & ~r.done]

        def numbered(flags: list[Flags]) -> Integers:
            codes = 2 ** np.arange(len(flags)) @ np.array(flags, int)
            return np.unique(codes, return_inverse=True)[1]

        return numbered(coarse), numbered(fine)


class _Problem:
    """One coefficient for each kind of step and each input that it has."""

    def __init__(
        self,
        recursion: BackwardSum,
        kinds: Integers,
        used: int,
        weights: Floats,
        nuisance: Nuisance,
    ) -> None:
        self.recursion, self.kinds, self.blocks = recursion, kinds, Blocks(nuisance.blocks)
        self.factors, self.shifts = nuisance.factors, nuisance.shifts
        self.seen, self.inputs = nuisance.factors != 0, recursion.inputs.copy()
        self.inputs[used:] = 0
        self.members = sp.csr_array((np.ones(len(kinds)), (kinds, np.arange(len(kinds)))))
        self.active: Flags = np.asarray(self.members @ abs(self.inputs.T)) > 0
        self.target = self._centred(weights * self.seen)
        self.size = float(np.linalg.norm(self.target))
        counts = np.bincount(nuisance.blocks[self.seen])
        self.n_blocks = np.count_nonzero(counts)
        self.freedom = (counts - 1 - self.shifts).clip(0).sum() - self.active.sum()

    def solve(self, start: Floats, tolerance: float) -> Fit | None:
        """`theta` is (kinds, inputs) throughout, and 0 where a kind lacks the input."""
        if self.freedom < 8 or not self.size:
            return None
        theta = start.T[np.unique(self.kinds, return_index=True)[1]] * self.active
        # A kind too rare to be measured keeps its start, which must be of the others' size.
        column = self._centred(self.factors * self.recursion.evaluate(self._table(theta)))
        unit = self.size / float(np.linalg.norm(column) or self.size)
        self.target, self.size = self.target / unit, self.size / unit
        misfit, small_blocks = self._misfit(theta), self.seen.sum() < 8 * self.n_blocks
        for turn in range(0 if small_blocks else _ITERATIONS):
            trial = self._regressed(theta, first=turn == 0)
            before, after = misfit, self._misfit(trial)
            if after < before:
                theta, misfit = trial, after
            if misfit < 1e-9 or (turn and after > 0.8 * before):
                break
        # Regression is exact if there is one block and every step is seen. Otherwise it comes near.
        rough = small_blocks or not self.seen.all() or (self.n_blocks > 1 and misfit < _NEAR)
        if rough and misfit > 0.01 * tolerance:
            theta, misfit = self._polished(theta, misfit)
        if not misfit <= 2 * tolerance:
            return None
        jacobian, _, scales = self._linearised(theta)
        errors = np.full(theta.shape, np.inf)
        errors[self.active] = self._errors(theta, jacobian.T @ jacobian, misfit * self.size)
        # A kind with no more steps than coefficients would fit any numbers at all.
        errors[self.members @ self.seen <= self.active.sum(axis=1)] = np.inf
        errors = np.where(self.inputs != 0, errors[self.kinds].T, np.inf)
        return Fit(self._table(theta), errors, unit * float(np.median(scales[self.seen])))

    def _regressed(self, theta: Floats, first: bool) -> Floats:
        """Least squares of each step's A on its inputs and on the next step's A, by kind."""
        modelled = self.recursion.evaluate(self._table(theta))
        column = self._centred(self.factors * modelled)
        scales = 1.0 if first else self.blocks.slopes(self.target, column)
        # The measured A, in the model's units. Where it was not seen, the model stands in.
        advantages = modelled + ratio_or_zero(self.target - scales * column, scales * self.factors)
        design = np.vstack([self.inputs, np.full(len(column), float(self.shifts))]).T
        design[:, Input.CARRY] *= np.roll(advantages, -1)
        width = design.shape[1]
        products = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)
        grams = (self.members @ products).reshape(-1, width, width)
        errors = advantages - (design[:, :-1] * theta[self.kinds]).sum(axis=1)
        slopes = self.members @ (design * errors[:, None])
        ridge = np.eye(width) * (1e-11 * grams.max(axis=(1, 2), keepdims=True) + 1e-300)
        return theta + np.linalg.solve(grams + ridge, slopes[..., None])[:, :-1, 0]

    def _polished(self, theta: Floats, misfit: float) -> tuple[Floats, float]:
        """Levenberg–Marquardt on the weights themselves."""
        damping, stalls = 1e-6, 0
        while misfit > 1e-9 and stalls < 2 and damping < 1e3:
            jacobian, residual, _ = self._linearised(theta)
            gram, slope, before = jacobian.T @ jacobian, residual @ jacobian, misfit
            ridge = np.eye(len(gram)) * (np.trace(gram) / len(gram) + 1e-300)
            while damping < 1e3:
                trial = theta.copy()
                trial[self.active] += np.linalg.solve(gram + damping * ridge, slope)
                if (after := self._misfit(trial)) < misfit:
                    theta, misfit, damping = trial, after, max(damping / 100, 1e-12)
                    break
                damping *= 30
            stalls += misfit > 0.9 * before
        return theta, misfit

    def _errors(self, theta: Floats, gram: Floats, misfit: float) -> Floats:
        def spectrum() -> tuple[Floats, Floats, Flags]:
            strengths, directions = np.linalg.eigh(gram)
            return strengths, directions, strengths > 1e-9 * strengths.mean()

        # A factor on all but the carry changes nothing, so a coefficient that is free in no other
        # way is held still.
        _, directions, firm = spectrum()
        sizes = theta[self.active] ** 2 * (np.nonzero(self.active)[1] != Input.CARRY)
        pure = sizes / ((directions[:, ~firm] ** 2).sum(axis=1) + 1e-6)
        firmness = gram.diagonal() + gram.diagonal().mean()
        held = (firmness * sizes * (pure > 0.98 * pure.max())).argmax()
        gram[held, held] += firmness[held]
        strengths, directions, firm = spectrum()
        variances = directions[:, firm] ** 2 @ (misfit**2 / self.freedom / strengths[firm])
        loose = (directions[:, ~firm] ** 2).sum(axis=1) > 1e-8
        return np.where(loose, np.inf, np.sqrt(variances))

    def _table(self, theta: Floats) -> Floats:
        return theta[self.kinds].T * (self.inputs != 0)

    def _centred(self, rows: Floats) -> Floats:
        return self.blocks.without(rows, self.factors) if self.shifts else rows

    def _misfit(self, theta: Floats) -> float:
        with np.errstate(all="ignore"):  # A carry above 1 can overflow.
            column = self._centred(self.factors * self.recursion.evaluate(self._table(theta)))
            misfit = np.linalg.norm(self.blocks.without(self.target, column)) / self.size
        return float(np.nan_to_num(misfit, nan=np.inf))

    def _linearised(self, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """The (steps, coefficients) Jacobian, the residual, and each step's scale."""
        table, inputs = self._table(theta), self.inputs.copy()
        advantages, carry = self.recursion.evaluate(table), table[Input.CARRY]
        inputs[Input.CARRY] *= np.roll(advantages, -1)
        kinds, rows = np.nonzero(self.active)
        slopes = inputs.T[:, rows] * (self.kinds[:, None] == kinds)
        # Steps that are equally far from the end of their row take their carry together.
        row, index = self.recursion.rollout.row, np.arange(len(carry))
        remaining = np.flatnonzero(self.recursion.rollout.last)[row] - index
        order = np.argsort(remaining, kind="stable")
        for steps in np.split(order, np.flatnonzero(np.diff(remaining[order])) + 1)[1:]:
            slopes[steps] += carry[steps, None] * slopes[steps + 1]
        column = self._centred(self.factors * advantages)
        scales = self.blocks.slopes(self.target, column)
        slopes = self.blocks.without(self._centred(self.factors[:, None] * slopes), column)
        return scales[:, None] * slopes, self.target - scales * column, scales
