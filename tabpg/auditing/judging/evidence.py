"""A recording as tables: the steps, how the policy acted at them, and what the loss scored."""

import numpy as np
from scipy.special import betaln, xlog1py, xlogy

from tabpg.arrays import Flags, Floats
from tabpg.auditing.judging.matching import UNKNOWN, Matching
from tabpg.auditing.judging.scoring import (
    ScoredRows,
    by_call,
    gradient_moment,
    merge_passes,
    padded,
    tabulate,
    weigh_softmaxes,
)
from tabpg.auditing.recording import Family, Recording, SeenHead
from tabpg.checks.formulas import heads as formulas


class Evidence:
    """`trained` are the heads that were scored, of which there must be one at least.

    Tables that are indexed by observation say what followed it, and are UNKNOWN or nan if nothing
    did. `step` is the event and `taken` its action. `acted` are the policy's parameters, `version`
    is that policy's, and `draws` are its samples. Each has a spare last entry, for UNKNOWN.
    """

    def __init__(self, recording: Recording, trained: list[SeenHead]) -> None:
        self.recording, self.events = recording, recording.events
        self.matching = matching = Matching(recording)
        self.family, self.dimensions = trained[0].family, len(recording.action_sizes)
        self.width = max(head.parameters.shape[2] for head in trained)
        self.is_recurrent = any(head.recurrent for head in trained)
        self.ended = np.array([e.terminated or e.truncated for e in self.events] + [False])
        self.step, self.version = np.full((2, len(self.ended)), UNKNOWN)
        self.taken, self.draws = np.full((2, len(self.ended), self.dimensions), np.nan)
        self.acted = np.full((*self.taken.shape, self.width), np.nan)
        for number, event in enumerate(self.events):
            if event.action is not None and (before := matching.previous[number]) != UNKNOWN:
                self.step[before], self.version[before] = number, event.version
                if len(event.action) == self.dimensions:
                    self.taken[before] = event.action
        self._read_acting([head for head in recording.heads if head.family == self.family])
        heads = [h for h in recording.heads if h.family == self.family and gradient_moment(h)]
        rows = tabulate(heads, self.dimensions, self.width)
        rows = rows[rows.rollout >= recording.first]
        if self.family != Family.CATEGORICAL:
            scored = rows[~rows.is_unscored]
            matching.name_by_actions(scored.input, scored.actions, self.draws)
        rows.observation = matching.observation[rows.input]
        rows = merge_passes(rows)
        self.scored = rows = rows if self.family == Family.CATEGORICAL else rows[~rows.is_unscored]
        if self.family == Family.CATEGORICAL:
            weigh_softmaxes(rows, self.taken[rows.observation])
        elif self.family == Family.NORMAL:
            self._complete_gaussian(trained[0].maybe_doubled)

    def log_density(self, parameters: Floats, actions: Floats) -> Floats:
        """Of each dimension's action."""
        if self.family == Family.CATEGORICAL:
            index = np.nan_to_num(actions).astype(int).clip(0, self.width - 1)
            return np.take_along_axis(parameters, index[..., None], axis=2)[..., 0]
        first, second = parameters[..., 0], parameters[..., 1]
        if self.family == Family.BETA:
            return xlogy(first - 1, actions) + xlog1py(second - 1, -actions) - betaln(first, second)
        mean, log_std, raw = (array.reshape(-1, 1) for array in (first, np.log(second), actions))
        return formulas.normal(mean, log_std, raw).logp.reshape(actions.shape)

    def ratios(self, rows: ScoredRows) -> Floats:
        """π over the policy that acted, at the actions that were scored."""
        old = self.log_density(self.acted[rows.observation], rows.actions)
        change = (self.log_density(rows.parameters, rows.actions) - old).sum(axis=1)
        return np.exp(change.clip(-30, 30))

    def is_fresh(self, rows: ScoredRows) -> Flags:
        """The rows of steps that were taken by the very parameters that score them."""
        return rows.version == self.version[rows.observation]

    def is_rounded(self, rows: ScoredRows) -> Flags:
        """A draw that is recovered from its tanh has lost digits, and so has its ratio."""
        error = abs(rows.actions - self.draws[rows.observation]).max(axis=1)
        return (error > 1e-5) & (abs(self.draws[rows.observation]).max(axis=1) > 2)

    def _read_acting(self, heads: list[SeenHead]) -> None:
        times = np.array([event.time for event in self.events] + [UNKNOWN])[self.step]
        ranks = np.zeros(len(self.step))
        for call in by_call([head for head in heads if not head.maybe_doubled]):
            seen = self.matching.observation[call[0].rows]
            if not (early := times[seen] > call[-1].time).any():
                continue
            drawn = [head for head in call if head.draws is not None]
            chosen = drawn or [head for head in call if not head.by_hand] or call
            chosen = chosen[-self.dimensions // chosen[-1].parameters.shape[1] :]
            parameters = np.hstack([padded(head.parameters, self.width) for head in chosen])
            if parameters.shape[1:] != self.acted.shape[1:]:
                continue
            draws, rank = np.full(parameters.shape[:2], np.nan), np.ones(len(seen))
            if drawn:  # Of several passes, the one that acted is the one whose draw was taken.
                draws = np.hstack([head.draws for head in chosen if head.draws is not None])
                rank += 1 + (abs(draws - self.taken[seen]) < 1e-6).all(axis=1)
            kept = early & (rank >= ranks[seen])
            seen = seen[kept]
            self.acted[seen], self.draws[seen] = parameters[kept], draws[kept]
            self.version[seen], ranks[seen] = call[0].version, rank[kept]

    def _complete_gaussian(self, maybe_doubled: bool) -> None:
        """A Gaussian may be seen only when it is scored, and its divisor may be σ² or 2σ²."""
        rows = self.scored
        fresh = rows[self.is_fresh(rows)]
        z = (fresh.actions - fresh.parameters[..., 0]) / fresh.parameters[..., 1]
        if maybe_doubled and len(z) and (z**2).mean() < 0.7:
            rows.parameters[..., 1] /= np.sqrt(2)
            rows.weights /= 2
        fresh = rows[self.is_fresh(rows) & np.isnan(self.acted[rows.observation, 0, 0])]
        self.acted[fresh.observation[::-1]] = fresh.parameters[::-1]
