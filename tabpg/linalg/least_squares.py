"""Least squares of minimum norm, compiled so that workers can use it without BLAS."""

import math
from typing import NamedTuple

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers, frozen
from tabpg.errors import TooLargeError
from tabpg.jit import NO, ZERO, inner_kernel, kernel
from tabpg.limits import MAX_FIT_ENTRIES, MAX_FIT_WORK
from tabpg.linalg.csr import CSR

# A regressor is dropped once what is left of it is this share of itself, or of the longest.
DEPENDENT, ROUNDING = 1e-10, 1e-14
# Actions that together are this unlikely can't be told from absent ones by the others' advantages.
_ABSENT = 1e-12
# Pivots that are taken out of the other regressors in one pass, and the share of the longest
# regressor's squared length that a pivot must keep in order to join them.
_PANEL, _GOOD_PIVOT = 4, 1 / 16
_NONE = frozen(np.empty(0))


class Scores(NamedTuple):
    """∇log π as sparse rows, or for a policy with no features as its `centre` and `scale`."""

    matrix: CSR
    n_actions: int
    centre: Floats = _NONE
    scale: Floats = _NONE


def fit_work(equations: float, size: int) -> float:
    """About the multiplications in one fit."""
    return equations * size * min(equations, size)


def require_small_fit(equations: int, size: int, spec: str, instead: str) -> None:
    if equations * size > MAX_FIT_ENTRIES or fit_work(equations, size) > MAX_FIT_WORK:
        raise TooLargeError(
            f"{spec} would fit {size:,} parameters to {equations:,} equations for each estimate, "
            f"which is too large a regression. Use {instead}."
        )


@kernel
def fit_advantages(
    scores: Scores, rows: Integers, mass: Floats, score_weights: Floats, w: Floats
) -> None:
    """The shortest w that minimises Σ mass · (wᵀψ − score_weights / mass)² over `rows`.

    A row is a time step and an observation. With no features, only those rows of w are written.
    """
    matrix, n_actions = scores.matrix, scores.n_actions
    if len(scores.centre):
        for row in rows:
            _fit_row(
                scores.centre, scores.scale, row * n_actions, n_actions, mass, score_weights, w
            )
        return
    entries, count = np.empty(len(rows) * n_actions, np.int64), 0
    for row in rows:
        for entry in range(row * n_actions, (row + 1) * n_actions):
            entries[count] = entry
            count += mass[entry] > 0
    table = np.zeros((matrix.n_columns + 1, count))
    for i in range(count):
        entry = entries[i]
        root = math.sqrt(mass[entry])
        table[matrix.n_columns, i] = score_weights[entry] / root
        for at in range(matrix.indptr[entry], matrix.indptr[entry + 1]):
            table[matrix.indices[at], i] += root * matrix.data[at]
    shortest_fit(table, NO, w)


@inner_kernel()
def _fit_row(
    centre: Floats,
    scale: Floats,
    first: int,
    count: int,
    mass: Floats,
    score_weights: Floats,
    w: Floats,
) -> None:
    """In closed form: as ψ = scale · (eₐ − centre), each action gives a value for wₐ − centre·w."""
    begin, end = uint64(first), uint64(first + count)
    seen = total = blend = doubt = unseen = unseen_squares = 0.0
    for a in range(begin, end):
        if mass[a] > 0:
            w[a] = score_weights[a] / (mass[a] * scale[a])
            seen, total, blend = seen + 1, total + w[a], blend + centre[a] * w[a]
            doubt += (centre[a] / scale[a]) ** 2 / mass[a]
        else:
            unseen, unseen_squares = unseen + centre[a], unseen_squares + centre[a] ** 2
    if unseen > _ABSENT:
        # Every equation can be met, because the actions that were not seen take up the slack.
        ratio = unseen / unseen_squares
        level = (ratio * blend - total) / (seen + ratio * unseen)
        slack = -(seen * blend + unseen * total) / (seen * unseen_squares + unseen**2)
        for a in range(begin, end):
            w[a] = w[a] + level if mass[a] > 0 else centre[a] * slack
        return
    # The advantages must average 0, and the least certain give way most.
    total = 0.0
    for a in range(begin, end):
        if mass[a] > 0:
            w[a] -= blend / doubt * centre[a] / (mass[a] * scale[a] ** 2)
            total += w[a]
    for a in range(begin, end):
        w[a] = w[a] - total / seen if mass[a] > 0 else 0.0


@kernel
def shortest_fit(table: Floats, intercept: bool, w: Floats) -> None:
    """Regress `table`'s last row on the others, which it overwrites. The intercept is not in w.

    This is modified Gram-Schmidt with pivoting. Normal equations would square the condition number,
    which weights of γᵗ make large already. Rank is judged in each regressor's own units.
    """
    size = len(w)
    least, longest = np.empty(size), 0.0
    for j in range(size):
        least[j], w[j] = _inner(table, j, j), 0.0
        longest = max(longest, least[j])
    for j in range(size):
        least[j] = DEPENDENT**2 * least[j] + ROUNDING**2 * longest
    if intercept:
        _centre_rows(table)
    upper, pivots = _orthogonalise(table, least)
    if len(pivots) < size:
        _shortest_solution(upper, w)
        return
    for k in range(size - 1, -1, -1):
        total = upper[k, size]
        for j in range(size):
            total -= upper[k, j] * w[j]
        w[pivots[k]] = total


@inner_kernel(allocates=True)
def _shortest_solution(system: Floats, w: Floats) -> None:
    """Of independent equations, each a row that ends in its right side. `w` comes as zeros."""
    size, right = len(w), np.empty(len(system))
    for k in range(len(system)):
        right[k], system[k, size] = system[k, size], 0.0
    upper, pivots = _orthogonalise(system, np.zeros(len(system)))
    for k in range(len(pivots)):
        own = right[pivots[k]]
        for j in range(len(right)):
            right[j] -= upper[k, j] * own
        share = own / _inner(system, pivots[k], pivots[k])
        for j in range(size):
            w[j] += share * system[pivots[k], j]


@inner_kernel(allocates=True)
def _orthogonalise(table: Floats, least: Floats) -> tuple[Floats, Integers]:
    """Gives `upper` and `pivots`: row j was the sum over k of upper[k, j] times row pivots[k].

    A row is dropped once its squared length is down to its `least`. Rows beyond those are targets,
    which are never pivots and never dropped.
    """
    n_rows, most = len(table), min(len(least), table.shape[1])
    upper, pivots = np.zeros((most, n_rows)), np.empty(most, np.int64)
    left, remaining = np.empty(n_rows), np.empty(n_rows, np.int64)
    for j in range(n_rows):
        left[j] = _inner(table, j, j)
    panel, rank = np.empty((_PANEL + 1, _PANEL)), ZERO
    while True:
        taken = _choose_panel(table, left, least, pivots[rank:], upper[rank:], panel)
        if not taken:
            return upper[:rank], pivots[:rank]
        # With no list, LLVM checks all the rows at once for overlap, and so never vectorises.
        count = 0
        for j in range(n_rows):
            remaining[count] = j
            count += left[j] > 0
        own = pivots[rank : rank + taken]
        _take_out_panel(table, remaining[:count], left, own, upper[rank:], panel)
        rank += taken


@inner_kernel(fastmath={"reassoc"})
def _centre_rows(table: Floats) -> None:
    for row in table:
        total = 0.0
        for i in range(len(row)):
            total += row[i]
        for i in range(len(row)):
            row[i] -= total / len(row)


@inner_kernel()
def _choose_panel(
    table: Floats, left: Floats, least: Floats, pivots: Integers, upper: Floats, panel: Floats
) -> int:
    """Find the next pivots, make them orthogonal to one another, and say how many there are.

    Row k of `panel` gets pivot k's products with those before it, which are rounding errors. Its
    last row gets the inverses of their squared lengths, and 0 where there is no pivot.
    """
    for k in range(_PANEL):
        panel[_PANEL, k] = 0.0
        for earlier in range(k):
            panel[k, earlier] = 0.0
    for k in range(min(_PANEL, len(upper))):
        pivot, best = -1, 0.0
        for j in range(len(least)):
            if left[j] <= least[j]:
                left[j] = 0.0
            elif left[j] > best:
                pivot, best = j, left[j]
        if pivot < 0:
            return k
        for earlier in range(k):
            share = _inner(table, pivots[earlier], pivot) * panel[_PANEL, earlier]
            upper[earlier, pivot] = share
            left[pivot] = _subtract(table, pivot, share, pivots[earlier])
        if left[pivot] <= max(_GOOD_PIVOT * best, least[pivot]):
            return k
        for earlier in range(k):
            panel[k, earlier] = _inner(table, pivots[earlier], pivot)
        panel[_PANEL, k] = 1 / left[pivot]
        upper[k, pivot], pivots[k], left[pivot] = 1.0, pivot, 0.0
    return min(_PANEL, len(upper))


@inner_kernel(fastmath={"reassoc", "contract"})
def _take_out_panel(
    table: Floats, rows: Integers, left: Floats, pivots: Integers, upper: Floats, panel: Floats
) -> None:
    """From `rows`, two at a time, so that one read of the pivots serves both.

    An odd one out is paired with itself.
    """
    last = len(pivots) - 1
    a, b = table[pivots[0]], table[pivots[min(1, last)]]
    c, d = table[pivots[min(2, last)]], table[pivots[last]]
    for pair in range(0, len(rows), 2):
        one, other = rows[pair], rows[min(pair + 1, len(rows) - 1)]
        x, y = table[one], table[other]
        xa = xb = xc = xd = ya = yb = yc = yd = xx = yy = 0.0
        for i in range(len(x)):
            xa, xb, xc, xd = xa + x[i] * a[i], xb + x[i] * b[i], xc + x[i] * c[i], xd + x[i] * d[i]
            ya, yb, yc, yd = ya + y[i] * a[i], yb + y[i] * b[i], yc + y[i] * c[i], yd + y[i] * d[i]
        xa, xb, xc, xd = x_shares = _shares(panel, xa, xb, xc, xd)
        ya, yb, yc, yd = y_shares = _shares(panel, ya, yb, yc, yd)
        for i in range(len(x)):
            new_x = x[i] - xa * a[i] - xb * b[i] - xc * c[i] - xd * d[i]
            new_y = y[i] - ya * a[i] - yb * b[i] - yc * c[i] - yd * d[i]
            x[i], y[i] = new_x, new_y
            xx, yy = xx + new_x * new_x, yy + new_y * new_y
        left[one], left[other] = xx, yy
        for k in range(len(pivots)):
            upper[k, one] += x_shares[k]
            if other != one:
                upper[k, other] += y_shares[k]


@inner_kernel()
def _shares(
    panel: Floats, a: float, b: float, c: float, d: float
) -> tuple[float, float, float, float]:
    """From a row's products with the pivots: how much of each it would lose, one at a time."""
    inverse = panel[_PANEL]
    a *= inverse[0]
    b = (b - panel[1, 0] * a) * inverse[1]
    c = (c - panel[2, 0] * a - panel[2, 1] * b) * inverse[2]
    d = (d - panel[3, 0] * a - panel[3, 1] * b - panel[3, 2] * c) * inverse[3]
    return a, b, c, d


@inner_kernel(fastmath={"reassoc", "contract"})
def _inner(table: Floats, one: int, other: int) -> float:
    total = 0.0
    for i in range(table.shape[1]):
        total += table[uint64(one), i] * table[uint64(other), i]
    return total


@inner_kernel(fastmath={"reassoc", "contract"})
def _subtract(table: Floats, row: int, share: float, other: int) -> float:
    """Take a multiple of one row from another, and give the squared length of what is left."""
    total = 0.0
    for i in range(table.shape[1]):
        value = table[uint64(row), i] - share * table[uint64(other), i]
        table[uint64(row), i] = value
        total += value * value
    return total
