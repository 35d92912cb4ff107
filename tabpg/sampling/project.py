"""Stage 3, project: turn weighted steps into estimates, and hand them to the accumulator."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers, frozen
from tabpg.estimators.enumeration import Episodes
from tabpg.jit import kernel
from tabpg.models.settings import Features
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.accumulate import Sums, add_entries, add_rows

# CREDIT sums the weights by row, and leaves the projection to the end: enough for a mean.
# TABLE is a tabular policy's shortcut. DENSE and SPARSE add up stored rows of scores.
CREDIT, TABLE, DENSE, SPARSE = range(4)
_BUFFER = 2048
_NONE = frozen(np.empty(0))
_NO_INDICES = frozen(np.empty(0), np.int64)


class Projector(NamedTuple):
    """Step t with outcome o takes the score in row `rows[o] + t * layer_size`."""

    method: int
    size: int  # The length of an estimate as it is accumulated.
    whole: bool  # Whether estimates are formed whole, or only where they are not 0.
    rows: NDArray[np.uint32]
    layer_size: int
    n_actions: int = 0
    centre: Floats = _NONE
    scale: Floats = _NONE
    starts: Integers = _NO_INDICES
    columns: Integers = _NO_INDICES
    scores: Floats = _NONE
    baseline: Floats = _NONE  # Per parameter; it multiplies a second channel of weights.


Finish = Callable[[Floats], Floats]
"""Takes an accumulated vector to theta's shape."""


def policy_projector(
    policy: BoundPolicy, steps: float, variance: bool, baseline: Floats | None = None
) -> tuple[Projector, Finish]:
    """For the policy's own scores. `steps` is about how many steps make up one estimate."""
    mdp, layers, n_actions = policy.mdp, policy.layers, policy.mdp.n_actions
    scale = policy.scale
    observations = mdp.n_observations
    whole = policy.size <= 256 + 24 * steps
    tabular = policy.features is None and baseline is None
    # Whole tables lie action by action, so that their passes run over contiguous observations.
    by_action = variance and tabular and whole
    seen, action = mdp.observation[:, None], np.arange(n_actions, dtype=np.int32)
    pair_rows = seen + action * layers * observations if by_action else seen * n_actions + action
    rows = frozen(pair_rows.astype(uint32).ravel()[mdp.pairs], uint32)
    layer_size = (layers > 1) * observations * (1 if by_action else n_actions)
    if not variance and baseline is None:
        return Projector(CREDIT, policy.probabilities.size, True, rows, layer_size), policy.project
    if not tabular:
        return score_projector(policy.scores, rows, layer_size, policy.shape, steps, baseline)

    def stored(table: Floats) -> Floats:
        return frozen(table.reshape(-1, n_actions).ravel("F" if by_action else "C"))

    def finish(vector: Floats) -> Floats:
        return vector.reshape(-1, n_actions, order="F" if by_action else "C").reshape(policy.shape)

    tables = stored(policy.centre), _NONE if scale is None else stored(scale)
    return Projector(TABLE, policy.size, whole, rows, layer_size, n_actions, *tables), finish


def score_projector(
    scores: Features,
    rows: NDArray[np.uint32],
    layer_size: int,
    shape: tuple[int, ...],
    steps: float,
    baseline: Floats | None = None,
) -> tuple[Projector, Finish]:
    """For any matrix of scores, with a column per parameter."""
    size = scores.shape[1]
    projector = Projector(DENSE, size, True, rows, layer_size)
    if isinstance(scores, sp.csr_array) and scores.nnz > 0.2 * scores.shape[0] * size:
        scores = scores.toarray()
    if isinstance(scores, np.ndarray) and baseline is None:
        projector = projector._replace(scores=frozen(scores.ravel()))
    else:
        matrix = sp.csr_array(scores)
        projector = projector._replace(
            method=SPARSE,
            whole=bool(size <= 256 + 8 * steps * matrix.nnz / matrix.shape[0]),
            starts=frozen(matrix.indptr, np.int64),
            columns=frozen(matrix.indices, np.int64),
            scores=frozen(matrix.data),
            baseline=_NONE if baseline is None else frozen(baseline.ravel()),
        )
    return projector, lambda vector: vector.reshape(shape)


def cost_of(projector: Projector, steps: float) -> float:
    """The work of one estimate, in about the time that one step takes."""
    if projector.method == CREDIT:
        return steps
    width = len(projector.scores) / max(len(projector.starts) - 1, 1) / 4
    width = projector.size / 32 if projector.method == DENSE else width
    return steps * (1 + width) + projector.whole * projector.size / 32


@kernel
def new_scratch(projector: Projector) -> Floats:
    """Zeros for `project` to work in, which it leaves as zeros."""
    return np.zeros(projector.size if projector.method in (TABLE, SPARSE) else 0)


@kernel
def project(
    projector: Projector,
    episodes: Episodes,
    group: int,
    weights: Floats,
    second: Floats,
    scratch: Floats,
    sums: Sums,
) -> None:
    """Add to `sums` one estimate, Σ weight · score, for each `group` episodes in a row.

    `second` holds the weights of the per-parameter baseline, if there is one. The episodes'
    outcomes are overwritten by their rows, and `weights` may be overwritten too.
    """
    offsets, rows = episodes.offsets, episodes.outcomes
    steps = offsets[-1]
    if projector.method == CREDIT and not projector.layer_size:
        for step in range(steps):
            sums.total[projector.rows[rows[step]]] += weights[step]
        return
    for step in range(steps):
        rows[step] = projector.rows[rows[step]]
    if projector.layer_size:
        for episode in range(len(offsets) - 1):
            for t in range(offsets[episode + 1] - offsets[episode]):
                rows[offsets[episode] + t] += t * projector.layer_size
    if len(projector.scale):
        for step in range(steps):
            weights[step] *= projector.scale[rows[step]]
    if projector.method == CREDIT:
        for step in range(steps):
            sums.total[rows[step]] += weights[step]
        return
    work = _Steps(offsets[::group].copy(), rows, weights, second)
    if projector.whole:
        _project_whole(projector, work, scratch, sums)
    else:
        _project_visited(projector, work, scratch, sums)


class _Steps(NamedTuple):
    """Estimate i is made of the steps from `bounds[i]` up to `bounds[i + 1]`."""

    bounds: Integers
    rows: NDArray[np.uint32]
    weights: Floats
    second: Floats


@kernel(inline="always")
def _scatter(projector: Projector, work: _Steps, index: int, scratch: Floats) -> None:
    """Sum one estimate's steps: as credit for a table, and as scores otherwise."""
    for signed in range(work.bounds[index], work.bounds[index + 1]):
        step = uint64(signed)
        row, weight = work.rows[step], work.weights[step]
        if projector.method == TABLE:
            scratch[row] += weight
            continue
        for entry in range(projector.starts[row], projector.starts[row + uint32(1)]):
            j, own = uint64(projector.columns[uint64(entry)]), weight
            if len(projector.baseline):
                own -= work.second[step] * projector.baseline[j]
            scratch[j] += own * projector.scores[uint64(entry)]


@kernel(fastmath={"contract"})
def _project_whole(projector: Projector, work: _Steps, scratch: Floats, sums: Sums) -> None:
    size, count, centre = projector.size, len(work.bounds) - 1, projector.centre
    estimates = np.empty((max(2, min(count, _BUFFER // size // 2 * 2)), size))
    width = size // max(projector.n_actions, 1)
    totals = np.empty(width)
    for first in range(0, count, len(estimates)):
        filled = min(len(estimates), count - first)
        for i in range(filled):
            if projector.method == DENSE:
                _sum_dense_rows(projector.scores, work, first + i, estimates, i)
                continue
            _scatter(projector, work, first + i, scratch)
            if projector.method == SPARSE:
                for j in range(size):
                    estimates[i, j], scratch[j] = scratch[j], 0.0
                continue
            for o in range(width):
                totals[o] = scratch[o]
            for action in range(1, projector.n_actions):
                for o in range(width):
                    totals[o] += scratch[uint64(action * width + o)]
            for action in range(projector.n_actions):
                for o in range(width):
                    at = uint64(action * width + o)
                    estimates[i, at], scratch[at] = scratch[at] - centre[at] * totals[o], 0.0
        add_rows(sums, estimates[:filled])


@kernel(inline="always")
def _sum_dense_rows(scores: Floats, work: _Steps, index: int, estimates: Floats, i: int) -> None:
    size, rows, weights = estimates.shape[1], work.rows, work.weights
    begin, end = work.bounds[index], work.bounds[index + 1]
    fours = begin + (end - begin) // 4 * 4
    for j in range(size):
        estimates[i, j] = 0.0
    for step in range(begin, fours, 4):  # Four steps a pass: the estimate's store is the limit.
        a, b = uint64(rows[step] * size), uint64(rows[step + 1] * size)
        c, d = uint64(rows[step + 2] * size), uint64(rows[step + 3] * size)
        wa, wb, wc, wd = weights[step], weights[step + 1], weights[step + 2], weights[step + 3]
        for j in range(size):
            k = uint64(j)
            estimates[i, j] += (
                wa * scores[a + k] + wb * scores[b + k] + wc * scores[c + k] + wd * scores[d + k]
            )
    for step in range(fours, end):
        a, wa = uint64(rows[step] * size), weights[step]
        for j in range(size):
            estimates[i, j] += wa * scores[a + uint64(j)]


@kernel
def _project_visited(projector: Projector, work: _Steps, scratch: Floats, sums: Sums) -> None:
    """Pass on only what is not 0. A second visit finds its entries cleared, and adds nothing."""
    n_actions, starts = uint32(projector.n_actions), projector.starts
    room = _BUFFER + projector.size
    parameters, values, filled = np.empty(room, np.int64), np.empty(room), uint64(0)
    for index in range(len(work.bounds) - 1):
        _scatter(projector, work, index, scratch)
        for step in range(work.bounds[index], work.bounds[index + 1]):
            row = work.rows[uint64(step)]
            if projector.method == TABLE:
                begin, total = uint64(row - row % n_actions), 0.0
                for action in range(n_actions):
                    total += scratch[begin + uint64(action)]
                for action in range(n_actions):
                    j = begin + uint64(action)
                    value = scratch[j] - projector.centre[j] * total
                    parameters[filled], values[filled], scratch[j] = j, value, 0.0
                    filled += uint64(value != 0)
            else:
                for entry in range(starts[row], starts[row + uint32(1)]):
                    j = uint64(projector.columns[uint64(entry)])
                    value = scratch[j]
                    parameters[filled], values[filled], scratch[j] = j, value, 0.0
                    filled += uint64(value != 0)
        if filled >= _BUFFER or index == len(work.bounds) - 2:
            add_entries(sums, parameters, values[:filled])
            filled = uint64(0)
