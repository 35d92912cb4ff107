"""Stages 2 and 3 in one pass, for discounted sums such as `reinforce`'s under a table of logits.

It is a second form of `weigh` and of `pool_steps`, which together take a third to a half longer.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64

from tabpg.arrays import Floats, Integers, frozen
from tabpg.jit import kernel
from tabpg.sampling.stages.accumulate import BUFFER, Sums
from tabpg.sampling.stages.project import MeanProjector, Projector, WholeTable, add_centred
from tabpg.sampling.stages.tables import TableWeigher
from tabpg.sampling.stages.walk import Trajectories, walk
from tabpg.sampling.stages.weigh import powers_for


def suits_one_pass(weigher: TableWeigher, projector: Projector) -> bool:
    """Whether each weight is a sum of later discounted terms, and goes to one entry of a table."""
    weighing = weigher.weighing
    factors = weighing.decay, weighing.discount, weighing.baseline_weight
    if not all(isinstance(factor, float) for factor in factors):
        return False
    if weighing.decay != weighing.discount or weighing.baseline_weight != 1:
        return False
    if weighing.first_differs or weighing.whole_return or np.ndim(weighing.term) > 1:
        return False
    if weigher.field or weigher.has_noise or weigher.has_second or projector.index.time_stride:
        return False
    if isinstance(projector, WholeTable):
        return projector.scale is None
    return isinstance(projector, MeanProjector)


class _Tables(NamedTuple):
    """All but the baseline have an entry per outcome."""

    term: Floats
    row: Integers
    state: Integers
    baseline: Floats  # (time_steps, S), or empty for none.


class OnePass:
    """The `add` of a job, for a weigher and a projector that suit."""

    def __init__(self, weigher: TableWeigher, projector: Projector) -> None:
        self.weigher, self.projector = weigher, projector
        baseline = weigher.recursion.baseline
        self.tables = _Tables(
            term=frozen(np.broadcast_to(weigher.weighing.term, weigher.states.shape)),
            row=projector.index.rows,
            state=weigher.states,
            baseline=frozen(np.empty((0, 0)) if baseline is None else baseline),
        )

    def __call__(self, key: uint64, first: int, count: int, sums: Sums) -> int:
        weighing, projector = self.weigher.weighing, self.projector
        walked = walk(self.weigher.walker, key, first, count)
        powers = powers_for(weighing.scale, float(weighing.discount), walked.begins, walked.ends)
        tails = self.weigher.tails(walked)
        if isinstance(projector, WholeTable):
            _add_tables(self.tables, walked, powers, tails, projector.centre, sums)
        else:
            _pool_returns(self.tables, walked, powers, tails, 0, count, sums)
        return walked.steps


@kernel(_nrt=False)
def _add_tables(
    tables: _Tables,
    walked: Trajectories,
    powers: Floats,
    tails: Floats,
    centre: Floats,
    sums: Sums,
) -> None:
    count, buffer = len(walked.begins), sums[BUFFER:]
    for first in range(0, count, len(buffer)):
        filled = min(len(buffer), count - first)
        for i in range(filled):
            _pool_returns(tables, walked, powers, tails, first + i, first + i + 1, buffer[i])
        add_centred(centre, buffer[:filled], sums)


@kernel(_nrt=False)
def _pool_returns(
    tables: _Tables,
    walked: Trajectories,
    powers: Floats,
    tails: Floats,
    first: int,
    stop: int,
    pooled: Floats,
) -> None:
    """Add the weights of some episodes' steps to their rows."""
    term, row, state, baseline = tables
    timed = uint64(len(baseline) > 1)
    for episode in range(first, stop):
        begin, length = (
            uint64(walked.begins[episode]),
            walked.ends[episode] - walked.begins[episode],
        )
        total = powers[length] * tails[episode] if len(tails) else 0.0
        for back in range(length):
            t = uint64(length - 1 - back)
            outcome = walked.outcomes[begin + t]
            weight = total = total + powers[t] * term[outcome]
            if len(baseline):
                weight -= powers[t] * baseline[t * timed, uint32(state[outcome])]
            pooled[row[outcome]] += weight
