"""The formulas that may give a token its weight, and the search for the one that does.

A weight is scale × advantage × factor. `Advantage` has the groups and the statistics, and
`Aggregation` has each token's factor in the loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.optimize import minimize_scalar

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.language.scores import Sampled, Trained
from tabpg.checks.formulas.advantages import episode_returns
from tabpg.checks.formulas.normalisation import Divisor, Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero, total

_REFINED = 5
_LEAST_ANSWERS = 12
_SCOPES = (Scope.GROUP, Scope.NONE, Scope.BATCH, Scope.GROUP_STEPS, Scope.STEPS)
_STAGES = [
    *(Normalisation(mean, spread) for mean, spread in product(_SCOPES[:3], repeat=2)),
    *(Normalisation(scope, spread) for scope in _SCOPES[3:] for spread in (Scope.NONE, scope)),
    *(
        Normalisation(Scope.GROUP, spread, mean, scope)
        for spread in (Scope.NONE, Scope.GROUP)
        for mean, scope in [(Scope.STEPS,) * 2, (Scope.NONE, Scope.STEPS), (Scope.BATCH,) * 2]
    ),
]


@dataclass(frozen=True, eq=False)
class Advantage:
    """`rollout` has the sampled tokens with their groups, which may be `mixed` across prompts.

    `is_known` marks the tokens that a shuffle can't confuse with others of another advantage.
    `greedy` is the reward of each token's prompt under greedy decoding, if that is the baseline.
    """

    rollout: Rollout
    normalisation: Normalisation
    mixed: bool
    is_known: Flags
    greedy: Floats | None = None

    def values(self, penalty: Floats | float = 0.0) -> Floats:
        raw = episode_returns(self.rollout) - penalty - (0 if self.greedy is None else self.greedy)
        return self.normalisation.advantages(self.rollout, raw)[0]

    @property
    def groups(self) -> Integers:
        return np.asarray(self.rollout.group)

    @property
    def group_size(self) -> int:
        return int(np.median(self.rollout.group_size))

    @property
    def is_tied(self) -> Flags:
        centred = replace(self, normalisation=Normalisation(Scope.GROUP)).values()
        return (total(self.groups, abs(centred)) < 1e-9) & (self.rollout.group_size > 1)


@dataclass(frozen=True, eq=False)
class Aggregation:
    """`factors` are those of a mean, so that a faithful loss has the scale 1."""

    divisor: Divisor
    factors: Floats
    counts_dropped: bool = False
    uneven: str | None = None  # how it depends on the split, if its divisor doesn't say so


@dataclass(frozen=True, eq=False)
class Weighting:
    """weights = factors × (scale × advantage + offset), with a scale and an offset per token."""

    advantage: Advantage
    aggregation: Aggregation
    scales: Floats
    offsets: Floats
    misfit: float
    used: Flags


def advantages(sampled: Sampled, trained: Trained, mixed: bool) -> list[Advantage]:
    """Under every way to group the answers that keeps prompts apart, or else every other way."""
    found = []
    partitions: set[tuple[bytes, bytes]] = set()
    for batch, group in _groupings(sampled, trained):
        groups = _ids(batch, group)
        rollout = replace(sampled.rollout, batch=_ids(batch), group=groups)
        is_mixed = not _is_shared(groups, sampled.prompt).all()
        key = (_canonical(rollout.batch), _canonical(groups))
        if is_mixed != mixed or key in partitions or (key[0] == key[1] and mixed):
            continue
        is_first = all(key[0] != earlier[0] for earlier in partitions) and not mixed
        partitions.add(key)
        is_known = _is_shared(sampled.twins, _ids(groups, sampled.rollout.batch))
        for stage in _STAGES:
            is_grouped = {stage.baseline, stage.deviation} & {Scope.GROUP, Scope.GROUP_STEPS}
            if is_grouped or is_first:
                found.append(Advantage(rollout, stage, mixed, is_known))
    return found


def aggregations(sampled: Sampled, trained: Trained, kept: Flags) -> list[Aggregation]:
    """`kept` marks the sampled tokens that stay in the loss. The plainest come first."""
    steps, whole, at = trained.rollout, sampled.rollout, trained.index
    rows = total(steps.batch, steps.starts)
    by_prompt = _ids(whole.batch, sampled.prompt)
    is_per_prompt = _is_shared(whole.batch, sampled.prompt).all()
    found = [Aggregation(Divisor.NONE, 1 / rows)]
    found.append(Aggregation(Divisor.NONE, np.full(len(at), 1 / rows.max())))
    for counts_dropped, counted in enumerate([kept, np.ones_like(kept)]):

        def mean_over(ids: Integers, counted: Flags = counted) -> Floats:
            return ratio_or_zero(total(ids, whole.starts), total(ids, counted))[at] / rows

        each = [(Divisor.LENGTH, mean_over(whole.episode))]
        each.append((Divisor.LENGTH, each[0][1] * rows / rows.max()))
        each.append((Divisor.BATCH, ratio_or_zero(1, total(steps.batch, counted[at]))))
        if is_per_prompt:
            each.append((Divisor.GROUP, mean_over(whole.batch)))
        for part in (trained.forward, trained.backward):
            parts = count_within(steps.batch, part)
            each.append((Divisor.MICRO_BATCH, ratio_or_zero(1, parts * total(part, counted[at]))))
        each += [(Divisor.BATCH, mean_over(whole.batch)), (Divisor.GROUP, mean_over(by_prompt))]
        found += [Aggregation(divisor, factors, bool(counts_dropped)) for divisor, factors in each]
    part = trained.forward
    means = 1 / (count_within(steps.batch, part) * total(part, steps.starts))
    unequal = "Micro-batches of different sizes are averaged as equals"
    found.append(Aggregation(Divisor.NONE, means, uneven=unequal))
    found.append(Aggregation(Divisor.LENGTH, means * rows * found[2].factors, uneven=unequal))
    padded = "Each micro-batch is divided by its own padded width"
    found.append(Aggregation(Divisor.NONE, means / np.maximum(trained.width, 1), uneven=padded))
    distinct: dict[bytes, Aggregation] = {}
    for aggregation in found:
        factors = aggregation.factors * kept[at]
        distinct.setdefault((factors / factors.max()).round(9).tobytes(), aggregation)
    return list(distinct.values())


@dataclass(frozen=True, eq=False)
class Search:
    """A fit of the `used` tokens' weights. Tokens with the same id in `scaled` share a scale, and
    those in `shifted` an offset. The second is the finer."""

    index: Integers
    weights: Floats
    used: Flags
    scaled: Integers
    shifted: Integers

    def best(self, shapes: list[Advantage], means: list[Aggregation]) -> list[Weighting]:
        """The nearest formulas with their ε and ddof fitted: the plainest of the best first."""
        if not shapes:
            return []
        values = np.array([shape.values()[self.index[self.used]] for shape in shapes])
        known = {
            shape.rollout: self._known(shape) for shape in {s.rollout: s for s in shapes}.values()
        }
        masks = np.array([known[shape.rollout][self.used] for shape in shapes])
        misfits = np.array([self._fit(values, masks, mean)[0] for mean in means]).T
        ranks = np.argsort(np.maximum(misfits, 1e-6), axis=None, kind="stable")[:_REFINED]
        pairs = zip(*np.unravel_index(np.sort(ranks), misfits.shape), strict=True)
        found = [
            each
            for i, j in pairs
            if misfits[i, j] < 3 * misfits.min() + 0.02
            for each in self._refined(shapes[i], means[j], known[shapes[i].rollout])
        ]
        enough = 1.5 * min((each.misfit for each in found), default=0) + 2e-6
        return sorted(found, key=lambda each: max(each.misfit, enough))

    def _known(self, shape: Advantage) -> Flags:
        """A tied group's advantage may be rounding over ε."""
        return self.used & (shape.is_known & ~shape.is_tied)[self.index]

    def _refined(self, shape: Advantage, mean: Aggregation, known: Flags) -> Iterator[Weighting]:
        def fitted(**changes: float) -> Weighting:
            changed = replace(shape, normalisation=replace(shape.normalisation, **changes))  # type: ignore[arg-type]
            values = changed.values()[self.index[self.used]]
            misfit, scales, offsets = self._fit(values[None], known[self.used][None], mean)
            scales, offsets = scales[0, self.scaled], offsets[0, self.shifted]
            return Weighting(changed, mean, scales, offsets, float(misfit[0]), known)

        for ddof in (0, 1) if shape.normalisation.standardises else (0,):
            yield (plain := fitted(ddof=ddof))
            if not (shape.normalisation.standardises and 1e-6 < plain.misfit < 0.2):
                continue
            for power in (1, 2):
                search = minimize_scalar(
                    lambda e, d=ddof, p=power: (
                        fitted(ddof=d, epsilon=e, epsilon_power=p).misfit ** 2
                    ),
                    bounds=(0, 1),
                    options={"xatol": 1e-8, "maxiter": 40},
                )
                yield (found := fitted(ddof=ddof, epsilon=float(search.x), epsilon_power=power))
                if found.misfit < 1e-6:
                    break

    def _fit(self, values: Floats, masks: Flags, mean: Aggregation) -> tuple[Floats, ...]:
        """For each row of `values`: the relative misfit, the scales and the offsets."""
        scaled, shifted = self.scaled[self.used], self.shifted[self.used]
        by_scale = scaled[:, None] == np.arange(self.scaled.max() + 1)
        by_shift = shifted[:, None] == np.arange(self.shifted.max() + 1)
        factors = mean.factors[self.used] * masks
        x, y = values * factors, self.weights[self.used] * masks
        means = ratio_or_zero((np.array([x, y]) * factors) @ by_shift, factors**2 @ by_shift)
        x, left = np.array([x, y]) - means[..., shifted] * factors
        x *= abs(x) > 1e-12
        scales = ratio_or_zero((x * left) @ by_scale, x**2 @ by_scale)
        errors = ((left - scales[:, scaled] * x) ** 2).sum(axis=1)
        offsets = means[1] - scales[:, (by_shift.T @ by_scale).argmax(axis=1)] * means[0]
        # Each free number may explain an answer's tokens away, and a fit must leave many over.
        free = ((masks @ by_shift) > 0).sum(axis=1) + ((masks @ by_scale) > 0).sum(axis=1)
        is_tested = masks.sum(axis=1) / 2.5 > 1.2 * free + _LEAST_ANSWERS
        misfits = np.sqrt(ratio_or_zero(errors, (left**2).sum(axis=1)))
        return np.where(is_tested & left.any(axis=1), misfits, np.inf), scales, offsets


def count_within(outer: Integers, inner: Integers) -> Floats:
    """For each entry, the number of different `inner` ids among those with its `outer` id."""
    firsts = np.zeros(len(outer))
    firsts[np.unique(_ids(outer, inner), return_index=True)[1]] = 1
    return total(outer, firsts)


def _groupings(sampled: Sampled, trained: Trained) -> Iterator[tuple[Integers, Integers]]:
    """A batch is a call of the reward, or all those before a step. It is cut into groups in the
    order of the reward, or of the loss."""
    whole = sampled.rollout
    first_use = np.full(len(whole.starts), len(trained.index))
    np.minimum.at(first_use, trained.index, np.arange(len(trained.index)))
    for batch in (whole.batch, sampled.era):
        yield batch, sampled.prompt
        size = int(np.median(total(batch, whole.starts)))
        orders = [_places(whole, _ids(batch, sampled.prompt)), _places(whole, batch)]
        orders.append(_places(whole, batch, first_use))
        for n in (n for n in range(2, size) if size % n == 0):
            yield batch, _ids(sampled.prompt, orders[0] // n)
            for place in orders[1:]:
                yield batch, place // n
                yield batch, place % n


def _places(whole: Rollout, ids: Integers, order: Integers | None = None) -> Integers:
    """Each token's answer's rank among the answers that share its id."""
    own = ids[whole.starts]
    keys = np.arange(len(own)) if order is None else order[whole.starts]
    ranks = np.lexsort((keys, own)).argsort()
    return (ranks - np.searchsorted(np.sort(own), own))[whole.episode]


def _ids(first: Integers, second: Integers | int = 0) -> Integers:
    return np.unique(first * (np.max(second) + 1) + second, return_inverse=True)[1]


def _canonical(ids: Integers) -> bytes:
    return np.unique(ids, return_index=True)[1][ids].tobytes()


def _is_shared(ids: Integers, values: Integers) -> Flags:
    """Whether all entries with the same id have the same value."""
    return count_within(ids, values) == 1
