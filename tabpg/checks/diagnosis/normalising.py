"""Finding the normalisation that takes raw advantages to measured weights, and judging it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import TOLERANCE, Blocks, agree, multiple
from tabpg.checks.formulas.algorithms import Algorithm
from tabpg.checks.formulas.normalisation import Divisor, Drop, Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero, total

MAX_EPSILON = 0.011
# A wrong ε or ddof leaves a misfit below this, so a candidate within it is worth refining.
_NEAR = 0.05
_REFINED = 8
_DROPS = {
    Drop.ROW_END: "last-step-dropped",
    Drop.CUT_EPISODE: "cut-answers-dropped",
    Drop.FULL_EPISODE: "cut-answers-dropped",
    Drop.CUT: "truncated-step-dropped",
    Drop.BOTH_FLAGS: "truncated-step-dropped",
}


def dropped_steps(rollout: Rollout, weights: Floats) -> tuple[Drop, ...]:
    """The kinds of step whose weights are all exactly 0."""
    found, left = [], rollout.mask.copy()
    for drop in Drop:
        steps = drop.steps(rollout) & left
        if steps.sum() > 1 and not weights[steps].any() and weights[left].any():
            found.append(drop)
            left &= ~steps
    return tuple(found)


class NormalisationSearch:
    """Finds what was done to raw advantages to give these weights.

    >>> rollout = Rollout.of([1, 2, 6, 5, 9, 2], [True] * 6, group=[0, 0, 0, 1, 1, 1])
    >>> centred = np.array([-2, -1, 3, -1 / 3, 11 / 3, -10 / 3])
    >>> found, scale = NormalisationSearch(rollout, 2 * centred).find(rollout.rewards)
    >>> found.baseline.name, round(scale, 9)
    ('GROUP', 2.0)
    """

    def __init__(self, rollout: Rollout, weights: Floats, tolerance: float = TOLERANCE) -> None:
        self.rollout, self.weights, self.tolerance = rollout, weights * rollout.mask, tolerance
        self._dropped = {drop: drop.steps(rollout) for drop in dropped_steps(rollout, weights)}
        pairs = rollout.episode * (rollout.batch.max() + 1) + rollout.batch
        self._episodes = Blocks(np.unique(pairs, return_inverse=True)[1])
        # These are the same for most of the raw advantages that are tried.
        self._factors = cache(lambda normalisation: normalisation.factors(rollout))
        self._stages = cache(lambda affine: list(_stages(rollout, affine)))
        self._aggregations = cache(self._with_factors)

    def find(self, raw: Floats) -> tuple[Normalisation, float] | None:
        """The plainest normalisation, and the constant, that give the weights, if any do."""
        rollout, weights, tolerance = self.rollout, self.weights, self.tolerance
        sizeable = abs(raw) > 1e-3 * abs(raw).max()
        dropped = tuple(drop for drop, steps in self._dropped.items() if sizeable[steps].any())
        plain = Normalisation(dropped=dropped)
        if scale := multiple(weights, raw * self._factors(plain), tolerance):
            return plain, scale
        stages = self._stages(self._is_affine_in_episodes(raw, plain)) if weights.any() else []
        if not stages:
            return None
        means, factors, squares = self._aggregations(plain)
        shapes = np.array([each.advantages(rollout, raw)[0] for each in stages])
        overlap = ratio_or_zero(((shapes * weights) @ factors.T) ** 2, shapes**2 @ squares.T)
        misfits = np.sqrt(np.maximum(1 - overlap / (weights @ weights), 0))
        # Among those that fit within rounding, a stable sort keeps the plainest first.
        ranks = np.argsort(np.maximum(misfits, max(tolerance, 1e-7)), axis=None, kind="stable")
        for i, j in zip(*np.unravel_index(ranks[:_REFINED], misfits.shape), strict=True):
            if misfits[i, j] < _NEAR:
                candidate = stages[i].aggregated_like(means[j])
                if found := _refined(rollout, raw, weights, candidate, tolerance):
                    return found
        return None

    def _with_factors(self, plain: Normalisation) -> tuple[list[Normalisation], Floats, Floats]:
        means = list(aggregations(self.rollout, plain))
        factors = np.array([each.factors(self.rollout) for each in means])
        return means, factors, factors**2

    def _is_affine_in_episodes(self, raw: Floats, plain: Normalisation) -> bool:
        """Most normalisations shift and scale each episode as a whole: that is quick to test."""
        blocks, weights = self._episodes, self.weights
        for discounted in (False, True):
            factors = self._factors(replace(plain, discounted=discounted))
            column = blocks.without(raw * factors, factors)
            column *= abs(column) > 1e-12 * abs(raw).max()
            left = blocks.without(blocks.without(weights, factors), column)
            if agree(weights - left, weights, self.tolerance):
                return True
        return False


def judge_normalisation(
    rollout: Rollout, found: Normalisation, algorithm: Algorithm, given: bool = False
) -> list[Finding]:
    """How `found` departs from the algorithm. Advantages that are `given` are centred already."""
    findings = [*_statistics(found, algorithm, given), *_aggregation(found, algorithm)]
    for drop in found.dropped:
        if drop in _DROPS:
            findings.append(Finding(_DROPS[drop], f"It gives weight 0 to {drop}.", practice=True))
        else:
            text = f"It gives weight 0 to {drop}, which should have its advantage like any other."
            findings.append(Finding("end-token-masked", text))
    if found.counts_dropped and Drop.CUT_EPISODE in found.dropped and not rollout.packed:
        text = f"Cut episodes have weight 0, but it divides by {found.divisor} with them included."
        findings.append(Finding("cut-answers-in-divisor", text))
    return findings


def _statistics(found: Normalisation, algorithm: Algorithm, given: bool) -> Iterator[Finding]:
    batchwide = (Scope.BATCH, Scope.STEPS, Scope.CELLS)
    own_group = algorithm.grouped and not given
    means = [scope for scope in (found.baseline, found.whitened_mean) if scope != Scope.NONE]
    spreads = [s for s in (found.deviation, found.whitened_deviation) if s != Scope.NONE]
    acts = [(scope, f"subtracts the mean over {scope}") for scope in means]
    acts += [(scope, f"divides by the standard deviation over {scope}") for scope in spreads]
    lacks_mean = own_group and Scope.GROUP not in means
    lacks_spread = own_group and algorithm.standardised and Scope.GROUP not in spreads
    for index, (scope, act) in enumerate(acts):
        is_mean = index < len(means)
        if scope in (Scope.EPISODE, Scope.ROW_CELLS):
            yield Finding("normalised-within-episode", f"It {act}, and should not.")
        elif scope in batchwide and (lacks_mean if is_mean else lacks_spread):
            yield Finding("groups-pooled", f"It {act}, and should use each group's.")
        elif scope in batchwide:
            if not algorithm.whitened:
                yield Finding("whitened-advantages", f"It {act}.", practice=True)
        elif not is_mean:
            if not (algorithm.standardised and scope == Scope.GROUP):
                yield Finding("divided-by-group-deviation", f"It {act}, and should not.")
        elif scope != Scope.GROUP or (len(algorithm.sums) == 1 and not algorithm.grouped):
            yield Finding("same-batch-baseline", f"It {act}, the step's own included.")
    if (lacks_mean or algorithm.whitened) and not means and not given:
        yield Finding("baseline-missing", f"No mean is subtracted, and {algorithm.title} has one.")
    if (lacks_spread or algorithm.whitened) and not spreads and not given:
        text = f"Nothing is divided by a deviation, and in {algorithm.title} the weights are."
        yield Finding("deviation-missing", text)


def _aggregation(found: Normalisation, algorithm: Algorithm) -> Iterator[Finding]:
    if found.divisor in algorithm.divisors:
        return
    text = f"Each weight is divided by {found.divisor}"
    match found.divisor:
        case Divisor.NONE:
            text = (
                f"No weight is divided by its episode's length, and in {algorithm.title} each is."
            )
            yield Finding("wrong-scale", text)
        case Divisor.BATCH:
            yield Finding("token-mean", f"{text}.", practice=True)
        case Divisor.GROUP:
            yield Finding("token-mean", f"{text}, and the divisor should be the same for all.")
        case Divisor.MICRO_BATCH:
            size = f" of {found.split} episodes" if found.split > 0 else ""
            text += f"{size}, and the divisor should be the same for the whole batch."
            yield Finding("micro-batch-token-mean", text)
        case _:
            text += ", and the divisor should be the same for all episodes."
            yield Finding("divided-by-episode-length", text)


def _stages(rollout: Rollout, affine: bool) -> Iterator[Normalisation]:
    none, together = Scope.NONE, rollout.has_batches
    if not affine:
        scopes = [Scope.TIME, Scope.TIME_CELLS]
        if rollout.states is not None:
            scopes.append(Scope.STATE)
        yield from (Normalisation(scope) for scope in scopes if together)
        return
    scopes, batch_scopes = [none, Scope.EPISODE], [Scope.STEPS]
    if rollout.padding.any():
        scopes.append(Scope.ROW_CELLS)
        batch_scopes.append(Scope.CELLS)
    firsts = [(mean, spread) for mean in scopes for spread in scopes if none in (mean, spread)]
    firsts += [(scope, scope) for scope in scopes[1:]]
    seconds = [(none, none)]
    if together:
        groups = [Scope.GROUP, Scope.GROUP_STEPS] if rollout.group is not None else []
        wider = [none, *groups, Scope.BATCH]
        firsts[1:1] = list(product(wider, wider))[1:]
        for scope in batch_scopes:
            seconds += [(scope, scope), (scope, none), (none, scope)]
        seconds.append((none, Scope.BATCH))
    for second, first in product(seconds, firsts):
        if second == (none, none) or set(first) <= {none, Scope.GROUP}:
            divides = (first[1], second[1]) != (none, none)
            for ddof in (0, 1) if divides else (0,):
                yield Normalisation(first[0], first[1], second[0], second[1], ddof)


def aggregations(rollout: Rollout, plain: Normalisation) -> Iterator[Normalisation]:
    """`plain` with each divisor, and with and without γᵗ."""
    divisors = [(Divisor.NONE, 0), (Divisor.LENGTH, 0)]
    if rollout.holes.any():
        divisors.append((Divisor.SPAN, 0))
    if rollout.has_batches:
        divisors.append((Divisor.BATCH, 0))
        if rollout.group is not None:
            divisors.append((Divisor.GROUP, 0))
        divisors += [(Divisor.MICRO_BATCH, split) for split in _splits(rollout)]
    discounts = (False, True) if (rollout.gamma != 1).any() else (False,)
    counts = (False, True) if plain.dropped else (False,)
    for (divisor, split), discounted, counted in product(divisors, discounts, counts):
        if divisor != Divisor.NONE or not counted:
            yield replace(
                plain, discounted=discounted, divisor=divisor, split=split, counts_dropped=counted
            )


def _splits(rollout: Rollout) -> list[int]:
    if rollout.micro_batch is not None:
        return [0]
    if rollout.packed:
        return []
    size = int(total(rollout.batch, rollout.starts).max())
    splits = {-(-size // parts) for parts in (2, 3, 4, 8)} | {2, 3, 4, 6, 8, 16, 32}
    return [*sorted(split for split in splits if 1 < split < size), -2]


def _refined(
    rollout: Rollout, raw: Floats, weights: Floats, candidate: Normalisation, tolerance: float
) -> tuple[Normalisation, float] | None:
    """The candidate with the ddof and ε that fit. A scale of 1 decides between equals."""
    options = [candidate]
    if candidate.standardises:
        options = [replace(candidate, ddof=ddof) for ddof in (0, 1)]
        options += [
            replace(each, epsilon=_fitted_epsilon(rollout, raw, weights, each, p), epsilon_power=p)
            for p, each in product((1, 2), tuple(options))
        ]
    fits = [(each, multiple(weights, each.apply(rollout, raw), tolerance)) for each in options]
    found = [(each, scale) for each, scale in fits if scale]
    return min(found, key=lambda fit: abs(fit[1]) != 1, default=None)


def _fitted_epsilon(
    rollout: Rollout, raw: Floats, weights: Floats, candidate: Normalisation, power: int
) -> float:
    """With σ the deviation, (weights without ε / weights)ᵖ is a line in 1/σᵖ, whose slope is ε."""
    bare = replace(candidate, epsilon=0.0)
    advantages, spread = bare.advantages(rollout, raw)
    used = (abs(weights) > 0.02 * abs(weights).max()) & (spread > 0)
    line = abs((advantages * bare.factors(rollout))[used] / weights[used]) ** power
    design = np.column_stack([np.ones(len(line)), spread[used] ** -power])
    level, slope = np.linalg.lstsq(design, line, rcond=None)[0]
    return float(np.clip(ratio_or_zero(slope, level), 0, MAX_EPSILON))
