"""Calling a user's function on many estimates at once, wherever that changes none of them.

A unit is the episodes of one estimate, and its weights are defined by a call on it alone. Many
units go into one call for speed, so some are then weighed again in other company. A function that
gives them other weights there couples its episodes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tabpg.arrays import Floats, Integers, frozen
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.backends import converted, converter, detached
from tabpg.estimators.batch import FIELDS, Batch, weigh
from tabpg.estimators.custom import Custom
from tabpg.estimators.drawing import batch_critic, batch_cut
from tabpg.estimators.enumeration import Episodes, take
from tabpg.estimators.setting import TabularSetting
from tabpg.models.expansion import ranges

# Weights agree within this share of the largest, which allows for single precision.
TOLERANCE = 1e-5
# A padded call may have this many cells beyond twice its steps, and this many in all.
SPARE_CELLS, MAX_CALL_CELLS = 2**14, 2**22
AUDITED_UNITS = 8


class Caller:
    """`together` says whether units may share a call. `audit` withdraws that, or raises."""

    def __init__(self, estimator: Custom, setting: TabularSetting) -> None:
        options.require_episodes(setting.mdp, estimator.spec)
        self.estimator, self.policy, self.size = estimator, setting.policy, estimator.episodes
        self.alpha = setting.mdp.gamma if estimator.discount_states else 1.0
        discounted = estimator.discount_states and not estimator.group
        self.cut = batch_cut(setting, estimator.max_steps, discounted, estimator.spec)
        self.critic = batch_critic(setting, estimator.critic)
        self.together = estimator.batch is None and estimator.layout != "episode"
        self._convert = converter(estimator.backend)

    def audit(self, episodes: Episodes) -> None:
        """Look for coupling in every one of these units, before any weights are relied on."""
        if not (self.together and len(episodes.outcomes)):
            return
        weights = self._checked_together(episodes)
        if weights is not None:
            used = np.flatnonzero(np.diff(episodes.offsets[:: self.size]))
            pairs = [np.array([unit, unit]) for unit in used[:: 1 + len(used) // AUDITED_UNITS]]
            trials = [used[::-1], *pairs]
            if all(self._agrees(self._at_once, episodes, weights, units) for units in trials):
                return
            self._note_coupling(episodes, weights)
        self.together = False

    def weights(self, episodes: Episodes) -> Floats:
        """The function's own weight for each step, without γᵗ."""
        if not len(episodes.outcomes):
            return np.empty(0)
        if self.together and (weights := self._checked_together(episodes)) is not None:
            return weights
        weights = self._one_by_one(episodes)
        suspects, _ = self._suspects(episodes, weights)
        self._require_repeatable(self._one_by_one, episodes, weights, np.unique(suspects))
        return weights

    def differ(self, episodes: Episodes, weights: Floats, others: Floats, peak: float) -> bool:
        """Whether two sets of weights differ by more than rounding, where `peak` is the largest."""
        inputs = abs(episodes.rewards).max(initial=0) + abs(self.critic).max()
        return bool(abs(weights - others).max(initial=0) > TOLERANCE * peak + 1e-13 * inputs)

    def _checked_together(self, episodes: Episodes) -> Floats | None:
        """The weights from shared calls, or None if a declared group must have its own."""
        try:
            weights = self._at_once(episodes)
        except EstimatorError:
            if self.estimator.group:  # It may be written for one group at a time.
                return None
            raise
        suspects = self._suspects(episodes, weights)
        if all(self._agrees(self._call, episodes, weights, units) for units in suspects):
            return weights
        self._note_coupling(episodes, weights)
        return None

    def _suspects(self, episodes: Episodes, weights: Floats) -> tuple[Integers, Integers]:
        """Two sets of units that differ from the whole, and from each other, in size and width.

        They favour units that have weight, as a rare reward may be all that shows a coupling.
        """
        bounds = episodes.offsets[:: self.size]
        used = np.flatnonzero(np.diff(bounds))
        lengths, sizes = np.diff(bounds)[used], np.add.reduceat(abs(weights), bounds[used])
        shortest = np.where(sizes > 0, lengths, lengths.max() + 1).argmin()
        heaviest = sizes.argmax()
        return used[[0, shortest, heaviest, heaviest, lengths.argmax()]], used[[shortest] * 2]

    def _agrees(
        self, call: Callable[..., Floats], episodes: Episodes, weights: Floats, units: Integers
    ) -> bool:
        chosen, steps = self._select(episodes, units)
        try:
            again = call(chosen, watched=True)
        except _EditError:
            raise
        except EstimatorError:
            return False
        peak = max(weights.max(), -weights.min())
        return not self.differ(chosen, weights[steps], again, peak)

    def _note_coupling(self, episodes: Episodes, weights: Floats) -> None:
        if self.estimator.group:
            return
        everyone = np.arange(len(episodes.offsets) - 1)
        self._require_repeatable(self._at_once, episodes, weights, everyone)
        raise EstimatorError(
            f"The weights that {self.estimator.function_name} gives an episode depend on the rest "
            "of the batch, so its size matters. Use tabpg.Custom(function, batch=N) with your "
            "real number of episodes, or group=N where they share a start state."
        )

    def _require_repeatable(
        self, call: Callable[..., Floats], episodes: Episodes, weights: Floats, units: Integers
    ) -> None:
        if not self._agrees(call, episodes, weights, units):
            raise EstimatorError(
                f"{self.estimator.function_name} gave other weights when it was called again on "
                "the same batch. Estimates must be independent and repeatable, so freeze any "
                "running average and take out any random numbers."
            )

    def _select(self, episodes: Episodes, units: Integers) -> tuple[Episodes, Integers]:
        """These units' episodes, and where their steps lie in the whole."""
        bounds = episodes.offsets[:: self.size]
        _, steps = ranges(bounds[units], bounds[units + 1] - bounds[units])
        return take(episodes, (units[:, None] * self.size + np.arange(self.size)).ravel()), steps

    def _at_once(self, episodes: Episodes, watched: bool = False) -> Floats:
        parts = list(self._alike(episodes)) if self.estimator.layout == "padded" else []
        if len(parts) < 2:
            return self._call(episodes, watched)
        weights = np.empty(len(episodes.outcomes))
        for units in parts:
            chosen, steps = self._select(episodes, units)
            weights[steps] = self._call(chosen, watched)
        return weights

    def _alike(self, episodes: Episodes) -> Iterator[Integers]:
        """Sets of units of like length, so that one long episode doesn't pad out all the others."""
        lengths = np.diff(episodes.offsets).reshape(-1, self.size)
        longest, totals, left = lengths.max(axis=1), lengths.sum(axis=1), np.arange(len(lengths))
        while len(left):
            width = max(longest[left].max(), 1)
            snug = width * self.size * len(left) <= 2 * totals[left].sum() + SPARE_CELLS
            taken = (2 * longest[left] > width) | snug | (width == 1)
            units, left = left[taken], left[~taken]
            fitting = max(MAX_CALL_CELLS // (width * self.size), 1)
            yield from np.split(units, range(fitting, len(units), fitting))

    def _one_by_one(self, episodes: Episodes, watched: bool = False) -> Floats:
        offsets, outcomes, rewards = episodes
        weights = np.empty(len(outcomes))
        for first in range(0, len(offsets) - 1, self.size):
            bounds = offsets[first : first + self.size + 1]
            span = slice(bounds[0], bounds[-1])
            unit = Episodes(bounds - bounds[0], outcomes[span], rewards[span])
            weights[span] = self._call(unit, watched)
        return weights

    def _call(self, episodes: Episodes, watched: bool = False) -> Floats:
        estimator = self.estimator
        return weigh(
            self._watch if watched and not estimator.in_place else self._run,
            self.policy,
            episodes,
            values=self.critic,
            lam=estimator.lam,
            group=estimator.group,
            layout=estimator.layout,
            time_major=estimator.time_major,
        )

    def _run(self, batch: Batch) -> Any:
        estimator = self.estimator
        given = batch if estimator.backend == "numpy" else converted(batch, self._convert)
        try:
            return detached(estimator.function(given))
        except Exception as cause:
            raise EstimatorError(
                f"{estimator.function_name} raised {type(cause).__name__}: {cause} (on a "
                f"{estimator.layout} {estimator.backend} batch of shape {batch.mask.shape})."
            ) from cause

    def _watch(self, batch: Batch) -> Any:
        output = self._run(batch)
        for name in FIELDS:
            if name in vars(batch) and not np.array_equal(batch[name], batch.source(name)):
                raise _EditError(
                    f"{self.estimator.function_name} changed batch.{name}. Work on a copy, or use "
                    "tabpg.Custom(function, in_place=True) if that is meant."
                ) from self._blocked_edit(batch)
        return output

    def _blocked_edit(self, batch: Batch) -> BaseException | None:
        """The error that read-only arrays provoke, whose traceback shows the line of the edit."""

        def locked(name: str) -> Any:
            return frozen(field := batch.source(name), field.dtype)

        if self.estimator.backend == "numpy":
            try:
                self._run(Batch(locked, batch.gamma, batch.lam))
            except EstimatorError as error:
                return error.__cause__
        return None


class _EditError(EstimatorError):
    """The function changed its batch."""
