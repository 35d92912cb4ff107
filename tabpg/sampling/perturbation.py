"""The job that runs a perturbation estimator: lay out points, get their returns, fit slopes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers, frozen
from tabpg.estimators.least_squares import fit_work, shortest_fit
from tabpg.estimators.neighbourhood import Neighbourhood
from tabpg.estimators.perturbation import SPSA, Design
from tabpg.estimators.rule import Form, Weighing
from tabpg.estimators.setting import Setting
from tabpg.jit import kernel
from tabpg.sampling.accumulate import Sums, add_rows
from tabpg.sampling.alias import Words
from tabpg.sampling.inversion import LANES, STEP_COST, Runs, Tilt, make_course, run_episodes
from tabpg.sampling.jobs import CALL_COST, Job
from tabpg.sampling.sparse_rows import Matrix, apply_to_rows, as_matrix
from tabpg.sampling.streams import child_key, draw, uniform
from tabpg.sampling.walk import make_walker

# Of an estimate's child keys, the design takes the first and the episodes those that follow.
_DESIGN_STREAM = 0
_MAX_TABLE = 2**22
_EXCLUDED = -1e300
_TOP_BIT = uint64(2**63)
# Beyond this, cosh c − sinh c has too few digits.
_MAX_LINEAR_STEP = 3.0


class Simulator(NamedTuple):
    """`returns(runs)` gives each run's return, and the steps that they took in all."""

    returns: Callable[[Runs], tuple[Floats, int]]
    steps: float  # In about one episode.
    cost: float  # Of about one episode.
    swing: Floats | None = None  # What stands for +step in `pool`, if not the step itself.


Estimates = Callable[[uint64, int, int], tuple[Floats, int]]
"""From a key, the first estimate and their count: a row per estimate, and the steps taken."""


def perturbation_job(setting: Setting[Any, Any], estimator: Any) -> Job:
    design = estimator.design_on(setting)
    around, size, notes = design.around, design.around.size, design.notes
    signs = design.step if isinstance(estimator, SPSA) else None
    simulator = _tabular(around, signs) if around.tabular else _linear_quadratic(design)
    if design.corners is not None:
        episodes, work = 2 * (len(design.corners) + size), design.corners.size / 8
        estimates = _fixed(design, simulator, estimator.common)
    elif isinstance(estimator, SPSA):
        episodes, work = 2, size / 4
        estimates = _simultaneous(design, simulator, estimator.common)
    else:
        episodes, notes = estimator.count(size), notes + estimator.warnings(size)
        work = fit_work(episodes, size) / 16 + episodes * size / 4
        estimates = _regressed(design, simulator, estimator.common, episodes)
    centring = as_matrix(around.centring)

    def add(key: uint64, first: int, count: int, sums: Sums) -> int:
        rows, steps = estimates(key, first, count)
        add_rows(sums, rows if around.centring is None else apply_to_rows(centring, rows))
        return steps

    def finish(vector: Floats) -> Floats:
        return vector.reshape(setting.policy.shape)

    cost = episodes * simulator.cost + work
    return Job(add, size, finish, episodes * simulator.steps, cost, notes=notes)


def _simultaneous(design: Design, simulator: Simulator, common: bool) -> Estimates:
    size, inverse = len(design.step), frozen(1 / design.step)
    swing = design.step if simulator.swing is None else simulator.swing

    def estimates(key: uint64, first: int, count: int) -> tuple[Floats, int]:
        shifts = _random_signs(key, first, count, swing)
        offsets, amounts = np.repeat(np.arange(count) * size, 2), np.tile([1.0, -1.0], count)
        keys = _episode_keys(key, first, count, 2, common)
        returns, steps = simulator.returns(Runs(keys, frozen(shifts.ravel()), offsets, amounts))
        _signs_to_slopes(shifts, returns, inverse)
        return shifts, steps

    return estimates


def _fixed(design: Design, simulator: Simulator, common: bool) -> Estimates:
    assert design.corners is not None
    size, corners = len(design.step), len(design.corners)
    # Every axis is a window on one vector with a single 1, so d axes take no more room than two.
    window = np.eye(1, 2 * size - 1, size - 1)[0]
    pool = frozen(np.append(design.corners * design.step, window))
    offsets = np.append(np.arange(corners) * size, (corners + 1) * size - 1 - np.arange(size))
    reach = np.append(np.ones(corners), design.axial * design.step)
    offsets, amounts = np.repeat(offsets, 2), np.outer(reach, [1, -1]).ravel()
    # One estimate can have any number of episodes, so they are run a bounded number at a time.
    most = max(LANES, int(8 * CALL_COST / simulator.cost))

    def estimates(key: uint64, first: int, count: int) -> tuple[Floats, int]:
        keys = _episode_keys(key, first, count, len(offsets), common)
        columns = np.tile(offsets, count), np.tile(amounts, count)
        returns, steps = np.empty(len(keys)), 0
        for begin in range(0, len(keys), most):
            part = slice(begin, begin + most)
            runs = Runs(keys[part], pool, columns[0][part], columns[1][part])
            returns[part], taken = simulator.returns(runs)
            steps += taken
        with np.errstate(over="ignore", invalid="ignore"):
            return design.slopes((returns[::2] - returns[1::2]).reshape(count, -1)), steps

    return estimates


def _regressed(design: Design, simulator: Simulator, common: bool, points: int) -> Estimates:
    size = len(design.step)

    def estimates(key: uint64, first: int, count: int) -> tuple[Floats, int]:
        shifts = _random_points(key, first, count, points, design.step)
        keys = _episode_keys(key, first, count, points, common)
        runs = Runs(keys, frozen(shifts.ravel()), np.arange(len(keys)) * size, np.ones(len(keys)))
        returns, steps = simulator.returns(runs)
        return _regress(shifts, returns, design.step), steps

    return estimates


def _tabular(around: Neighbourhood, signs: Floats | None) -> Simulator:
    """`signs` is the step if every shift will be ±step, which saves a table all exponentials."""
    mdp, policy, features = around.setting.mdp, around.setting.policy, around.features
    cut = Weighing(int(Form.RETURN), mdp.gamma, alpha=mdp.gamma).sampled_steps(around.cut)
    steps = make_walker(policy, cut).mean_steps
    course = make_course(mdp, cut, steps)
    base, logits = around.source.theta.ravel(), around.centring is None
    if logits:
        base = (base if features is None else features @ base).reshape(policy.probabilities.shape)
        base = np.where(mdp.offered, base, _EXCLUDED)
    matrix, swing = as_matrix(features), None
    if signs is not None and features is None and signs.max() <= _MAX_LINEAR_STEP:
        # exp(±c) = cosh c ± sinh c.
        pi, logits = policy.probabilities.ravel(), False
        base, swing = pi * np.cosh(signs), frozen(pi * np.sinh(signs))
    tilt = Tilt(frozen(base.ravel()), logits, (policy.layers > 1) * mdp.n_observations, matrix)
    rows, widest = base.size // mdp.n_actions, max(base.size, around.size)

    def returns(runs: Runs) -> tuple[Floats, int]:
        found, own = np.empty(len(runs.keys)), tilt
        if features is not None:
            offsets, which = np.unique(runs.offsets, return_inverse=True)
            # Where the episodes take more steps than there are rows, work out each row once.
            if len(offsets) * rows < len(found) * steps and len(offsets) * widest <= _MAX_TABLE:
                table = apply_to_rows(matrix, _windows(runs.pool, offsets, around.size))
                runs = runs._replace(pool=frozen(table.ravel()), offsets=which * base.size)
                own = tilt._replace(features=Matrix())
        return found, run_episodes(course, own, runs, found)

    lookups = min(steps, rows) * len(matrix.values) / rows / 16
    cost = 4 + steps * STEP_COST * (1 + mdp.n_actions / 16) + lookups
    return Simulator(returns, steps, cost, swing)


def _linear_quadratic(design: Design) -> Simulator:
    from tabpg.estimators.linear_cuts import safe_steps
    from tabpg.sampling.linear_quadratic_walk import make_linear_walker, walk_returns

    around, policy = design.around, design.around.setting.policy
    theta, walker = policy.theta, make_linear_walker(policy)
    steps = around.cut or safe_steps(policy, theta + design.extremes.toarray())

    def returns(runs: Runs) -> tuple[Floats, int]:
        thetas = theta + runs.amounts[:, None] * _windows(runs.pool, runs.offsets, len(theta))
        found = np.empty(len(thetas))
        walk_returns(walker, thetas, runs.keys, steps, found)
        return found, len(found) * steps

    return Simulator(returns, steps, len(theta) + steps * (1 + walker.dynamics.size / 32))


def _windows(pool: Floats, offsets: Integers, size: int) -> Floats:
    return np.lib.stride_tricks.sliding_window_view(pool, size)[offsets]


@kernel
def _episode_keys(key: uint64, first: int, count: int, episodes: int, common: bool) -> Words:
    keys = np.empty(count * episodes, uint64)
    for i in range(count):
        own = child_key(key, first + i)
        for k in range(episodes):
            keys[i * episodes + k] = child_key(own, _DESIGN_STREAM + 1 + (0 if common else k))
    return keys


@kernel
def _random_signs(key: uint64, first: int, count: int, step: Floats) -> Floats:
    """±step, a row per estimate. One draw gives 64 signs."""
    size = len(step)
    # Only whole words vectorise, so a row spills into the next, which then overwrites it.
    words = np.empty(count * size + 64, uint64)
    for i in range(count):
        own = child_key(child_key(key, first + i), _DESIGN_STREAM)
        for index in range((size + 63) // 64):
            _spread_bits(draw(own, index), words, uint64(i * size + 64 * index))
        _take_signs(words, uint64(i * size), step.view(uint64))
    return words[: count * size].view(np.float64).reshape(count, size)


@kernel(_nrt=False)
def _spread_bits(bits: uint64, words: Words, at: uint64) -> None:
    for j in range(64):
        words[at + uint64(j)] = bits << uint64(j)


@kernel(_nrt=False)
def _take_signs(words: Words, at: uint64, sizes: Words) -> None:
    """A float's sign is its top bit."""
    for j in range(len(sizes)):
        words[at + uint64(j)] = (words[at + uint64(j)] & _TOP_BIT) | sizes[j]


@kernel
def _signs_to_slopes(signs: Floats, returns: Floats, inverse_step: Floats) -> None:
    for i in range(len(signs)):
        half = (returns[2 * i] - returns[2 * i + 1]) / 2
        for j in range(len(inverse_step)):
            signs[i, j] = half * math.copysign(inverse_step[j], signs[i, j])


@kernel
def _random_points(key: uint64, first: int, count: int, points: int, step: Floats) -> Floats:
    """(count, points, d), uniform within ±step."""
    size = len(step)
    shifts = np.empty((count, points, size))
    for i in range(count):
        own = child_key(child_key(key, first + i), _DESIGN_STREAM)
        for k in range(points):
            for j in range(size):
                shifts[i, k, j] = step[j] * (2 * uniform(draw(own, k * size + j)) - 1)
    return shifts


@kernel
def _regress(shifts: Floats, returns: Floats, step: Floats) -> Floats:
    """Each estimate's slopes. The fit is in units of the step, which may differ greatly."""
    count, points, size = shifts.shape
    slopes, table = np.empty((count, size)), np.empty((size + 1, points))
    for i in range(count):
        for k in range(points):
            table[size, k] = returns[i * points + k] - returns[i * points]
            for j in range(size):
                table[j, k] = shifts[i, k, j] / step[j]
        shortest_fit(table, np.bool_(True), slopes[i])
        for j in range(size):
            slopes[i, j] /= step[j]
    return slopes
