"""Stage 3, project: turn weighted steps into estimates, and hand them to the accumulator.

Here are the projectors for a mean alone and for a table of parameters. Those for any matrix of
scores are in `project_scores.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers, aligned, frozen
from tabpg.jit import inner_kernel, kernel
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.stages.accumulate import (
    BUFFER,
    COUNT,
    SHIFT,
    SPARE,
    SQUARES,
    TOTAL,
    Accumulator,
    Part,
    Sums,
    add_entry,
    add_rows,
    with_zeros,
)
from tabpg.sampling.stages.walk import Trajectories
from tabpg.sampling.stages.weigh import NOTHING


class ScoreIndex(NamedTuple):
    """Step t with outcome o takes the score in row `rows[o] + t * time_stride`."""

    rows: NDArray[np.uint32]
    time_stride: int

    def on(self, trajectories: Trajectories, weights: Floats) -> "WeightedSteps":
        outcomes, begins, ends, _ = trajectories
        return WeightedSteps(outcomes, begins, ends, weights, self.rows, self.time_stride)


class WeightedSteps(NamedTuple):
    """`Trajectories`, their steps' weights, and the `ScoreIndex` of the scores that those weigh."""

    outcomes: NDArray[np.uint32]
    begins: Integers
    ends: Integers
    weights: Floats
    rows: NDArray[np.uint32]
    time_stride: int


def policy_index(policy: BoundPolicy, by_action: bool = False) -> ScoreIndex:
    """A row per (time step, observation, action), or with `by_action` the action first."""
    mdp = policy.mdp
    time_steps, n_observations, n_actions = policy.probabilities.shape
    observation, action = mdp.observation[:, None], np.arange(n_actions, dtype=np.int32)
    if by_action:
        rows, stride = observation + action * time_steps * n_observations, n_observations
    else:
        rows, stride = observation * n_actions + action, n_observations * n_actions
    return ScoreIndex(frozen(rows.ravel().take(mdp.pairs), uint32), stride if time_steps > 1 else 0)


class Projector(Accumulator):
    """An accumulator that is given weighted steps."""

    index: ScoreIndex

    def add(
        self,
        sums: Sums,
        trajectories: Trajectories,
        weights: Floats,
        group: int = 1,
        second: Floats = NOTHING,
    ) -> None:
        """Add one estimate, Σ weight · score, for each `group` episodes in a row.

        `second` weighs the projector's second scores, if it has any. The weights and the
        outcomes may be overwritten.
        """
        self._add(sums, self.index.on(trajectories, weights), group)

    def cost(self, steps: float) -> float:
        """The work of drawing and adding an estimate of so many steps, in steps of `reinforce`."""
        raise NotImplementedError

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        raise NotImplementedError


class MeanProjector(Projector):
    """Sums each row's weights. A mean is linear in them, so it is projected once, at the end."""

    def __init__(self, index: ScoreIndex, n_rows: int, project: Callable[[Floats], Floats]) -> None:
        super().__init__((n_rows,))
        self.index, self._project = index, project

    def empty(self) -> Sums:
        return np.zeros(self.size)

    def moments(self, sums: Sums, n: int) -> tuple[Floats, None]:
        return sums / n, None

    def finish(self, vector: Floats) -> Floats:
        return self._project(vector)

    def cost(self, steps: float) -> float:
        return steps

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        pool_steps(steps, 0, len(steps.begins), sums)


class WholeTable(Projector):
    """For a small table, where the score is scale · (eₐ − centre). Estimates are formed whole."""

    def __init__(self, policy: BoundPolicy) -> None:
        n_actions = policy.mdp.n_actions
        super().__init__(policy.shape, n_actions)
        self.index = policy_index(policy, by_action=True)
        self.centre = frozen(policy.centre.reshape(-1, n_actions).T)
        self.scale = None if policy.scale is None else policy.scale.reshape(-1, n_actions).T.ravel()

    def cost(self, steps: float) -> float:
        return steps + len(self.centre) + self.size / 32

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        if self.scale is not None:
            _rescale(steps, frozen(self.scale))
        _add_whole_tables(steps, group, self.centre, sums)


# The columns of a `VisitedTable` record after the first four. An observation's has the first two.
_WEIGHT, _SEEN = 4, 5
_TAKEN_TOTAL, _TAKEN_SQUARES, _CENTRE = 5, 6, 7


class VisitedTable(Projector):
    """For a large table. A step's work doesn't grow with the observations or with the actions.

    Let W be an estimate's total weight in an observation. An action that it did not take there gets
    −centre · W, so the sums of W serve all such actions at once. An action's record sums its
    values in the estimates that did take it, and their W too, which is taken back out at the end.
    """

    def __init__(self, policy: BoundPolicy) -> None:
        super().__init__(policy.shape)
        self.index, self.scale = policy_index(policy), policy.scale
        self.centre = policy.centre.reshape(-1, policy.mdp.n_actions)

    def empty(self) -> Sums:
        """A record for each entry of the table, then for each observation: one cache line each."""
        sums = aligned(self.size + len(self.centre), 8)
        sums[: self.size, _CENTRE] = self.centre.ravel()
        return sums

    def moments(self, sums: Sums, n: int) -> tuple[Floats, Floats]:
        centre, n_actions = self.centre.ravel(), self.centre.shape[1]
        taken = np.ascontiguousarray(sums[: self.size, :_CENTRE].T)
        visited = np.repeat(sums[self.size :, :_WEIGHT].T, n_actions, axis=1)
        weight = Part.of(
            count=visited[COUNT] - taken[COUNT],
            shift=visited[SHIFT],
            total=visited[TOTAL] - taken[_TAKEN_TOTAL],
            squares=visited[SQUARES] - taken[_TAKEN_SQUARES],
        )
        untaken = Part(weight.n, -centre * weight.mean, centre**2 * weight.deviations)
        own = Part.of(taken[COUNT], taken[SHIFT], taken[TOTAL], taken[SQUARES])
        return with_zeros(n, own, untaken)

    def cost(self, steps: float) -> float:
        return 3 * steps

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        if self.scale is not None:
            _rescale(steps, frozen(self.scale.ravel()))
        _add_visited(steps, group, self.centre.shape[1], sums[: self.size], sums[self.size :])


def table_projector(policy: BoundPolicy, steps: float) -> Projector:
    """For a policy with no features. `steps` is about how many steps make up one estimate."""
    is_small = policy.mdp.n_actions + policy.size / 24 <= steps + 8
    return WholeTable(policy) if is_small else VisitedTable(policy)


@inner_kernel()
def row_at(rows: NDArray[np.uint32], time_stride: int, outcome: uint32, t: uint64) -> uint64:
    return rows[outcome] + t * uint64(time_stride)


@kernel(_nrt=False)
def pool_steps(steps: WeightedSteps, first: int, stop: int, pooled: Floats) -> None:
    """Add the weights of some episodes' steps to their rows."""
    outcomes, begins, ends, weights, rows, stride = steps
    for episode in range(first, stop):
        begin = uint64(begins[episode])
        for at in range(begin, uint64(ends[episode])):
            pooled[row_at(rows, stride, outcomes[at], at - begin)] += weights[at]


@kernel(_nrt=False)
def _rescale(steps: WeightedSteps, scale: Floats) -> None:
    outcomes, begins, ends, weights, rows, stride = steps
    for episode in range(len(begins)):
        begin = uint64(begins[episode])
        for at in range(begin, uint64(ends[episode])):
            weights[at] *= scale[row_at(rows, stride, outcomes[at], at - begin)]


@kernel(_nrt=False)
def _add_whole_tables(steps: WeightedSteps, group: int, centre: Floats, sums: Sums) -> None:
    count, buffer = len(steps.begins) // group, sums[BUFFER:]
    for first in range(0, count, len(buffer)):
        filled = min(len(buffer), count - first)
        for i in range(filled):
            pool_steps(steps, (first + i) * group, (first + i + 1) * group, buffer[i])
        add_centred(centre, buffer[:filled], sums)


@inner_kernel(fastmath={"contract"}, forceinline=True)
def centre_table(centre: Floats, pooled: Floats, totals: Floats) -> None:
    """Turn weights, pooled action by action, into a table's estimate. `centre` is (A, rows)."""
    n_actions, width = centre.shape
    for o in range(width):
        totals[o] = pooled[o]
    for action in range(1, n_actions):
        for o in range(width):
            totals[o] += pooled[uint64(action * width + o)]
    for action in range(n_actions):
        for o in range(width):
            pooled[uint64(action * width + o)] -= centre[action, o] * totals[o]


@inner_kernel()
def add_centred(centre: Floats, pooled: Floats, sums: Sums) -> None:
    """Turn rows of pooled weights into estimates, add those, and clear the rows."""
    for i in range(len(pooled)):
        centre_table(centre, pooled[i], sums[SPARE])
    add_rows(sums, pooled)
    for i in range(len(pooled)):
        for j in range(pooled.shape[1]):
            pooled[i, j] = 0.0


@kernel(_nrt=False)
def _add_visited(
    steps: WeightedSteps, group: int, n_actions: int, taken: Floats, visited: Floats
) -> None:
    """A second visit finds its marks cleared. Short loops let more cache misses overlap."""
    places, begins, ends, weights, rows, stride = steps
    for first in range(0, len(begins), group):
        for episode in range(first, first + group):
            begin, end = uint64(begins[episode]), uint64(ends[episode])
            for at in range(begin, end):
                places[at] = row_at(rows, stride, places[at], at - begin)
            for at in range(begin, end):
                taken[places[at], _WEIGHT] += weights[at]
            for at in range(begin, end):
                seen = uint64(places[at] // uint32(n_actions))
                visited[seen, _WEIGHT] = visited[seen, _WEIGHT] * visited[seen, _SEEN] + weights[at]
                visited[seen, _SEEN] = 1.0
        for episode in range(first, first + group):
            for at in range(uint64(begins[episode]), uint64(ends[episode])):
                row, seen = uint64(places[at]), uint64(places[at] // uint32(n_actions))
                own, total = taken[row, _WEIGHT], visited[seen, _WEIGHT]
                add_entry(visited, seen, total, visited[seen, _SEEN] != 0)
                add_entry(taken, row, own - taken[row, _CENTRE] * total, own != 0)
                distance = (total - visited[seen, SHIFT]) * (own != 0)
                taken[row, _TAKEN_TOTAL] += distance
                taken[row, _TAKEN_SQUARES] += distance * distance
                taken[row, _WEIGHT] = visited[seen, _SEEN] = 0.0
