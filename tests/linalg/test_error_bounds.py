"""An iterated solve never claims more accuracy than it has."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import tabpg
from tabpg.linalg import bicgstab, series, solve
from tabpg.linalg.csr import from_scipy
from tabpg.linalg.markov import Chain
from tabpg.linalg.solve import System
from tabpg.threads import Team

SIZE = 600


def mixing_chain(exits):
    """Two halves that never meet, each with random links, which no elimination suits."""
    rng, states = np.random.default_rng(0), np.arange(SIZE)[:, None]
    matrix, half = np.zeros((SIZE, SIZE)), SIZE // 2
    targets = rng.integers(half, size=(SIZE, 4)) + states // half * half
    np.add.at(matrix, (states, targets), (1 - exits[:, None]) / 4)
    return Chain(from_scipy(sp.csr_array(matrix)), exits), np.eye(SIZE) - matrix


@pytest.mark.parametrize("scales", [[1e9], [1e-9], [1, 1e-9], [1e-9, 1]], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_bound_covers_every_column_at_any_scale(scales, transposed, monkeypatch):
    monkeypatch.setattr(bicgstab, "AIM", 1e-3)
    monkeypatch.setattr(bicgstab, "ACCEPTED", 1e-2)
    chain, matrix = mixing_chain(np.full(SIZE, 0.01))
    system, right = System(chain, 1.0), np.random.default_rng(1).random((SIZE, 1)) * scales
    if transposed:
        missed = abs(system.solve_transposed(right) - np.linalg.solve(matrix.T, right)).sum(axis=0)
    else:
        missed = abs(system.solve(right) - np.linalg.solve(matrix, right))
    bound = system.visit_error if transposed else system.value_error
    assert 1e-9 * max(scales) < missed.max() <= bound < 1e3 * max(scales)


def test_the_longest_time_is_that_of_the_slowest_state():
    states = np.arange(SIZE)
    chain, matrix = mixing_chain(np.where(states < SIZE // 2, 0.5, 0.01 * (states % 20 == 0)))
    longest = np.linalg.solve(matrix, np.ones(SIZE)).max()
    bound = bicgstab.Krylov(chain.rows, 1.0, chain.exits, False).longest_time
    assert longest <= bound < 1.2 * longest


def test_an_iteration_that_stops_short_gives_way_to_elimination(monkeypatch):
    monkeypatch.setattr(bicgstab, "AIM", 1e-3)
    chain, matrix = mixing_chain(np.full(SIZE, 0.01))
    right = np.random.default_rng(1).random(SIZE)
    assert_allclose(System(chain, 1.0).solve(right), np.linalg.solve(matrix, right), rtol=1e-10)
    visits = System(chain, 1.0).solve_transposed(right)
    assert_allclose(visits, np.linalg.solve(matrix.T, right), rtol=1e-9)


def test_values_are_solved_again_when_the_visits_need_elimination(monkeypatch):
    monkeypatch.setattr(bicgstab, "AIM", 1e-3)
    monkeypatch.setattr(bicgstab, "ACCEPTED", 1e-2)
    solve = bicgstab.Krylov.solve
    monkeypatch.setattr(
        bicgstab.Krylov, "solve", lambda k, x, back, guess: None if back else solve(k, x, back)
    )
    chain, matrix = mixing_chain(np.full(SIZE, 0.01))
    system, right = System(chain, 1.0), np.random.default_rng(1).random(SIZE)
    values, _ = system.solve_both(right, right)
    assert abs(values - np.linalg.solve(matrix, right)).max() <= system.value_error + 1e-10


@pytest.mark.parametrize("offset", [0, 1e-12, 1e-3, 1e6, 1e30])
@pytest.mark.parametrize("scale", [0, 1e-9, 1])
def test_a_guess_changes_neither_the_answer_nor_its_bound(offset, scale):
    chain, matrix = mixing_chain(np.full(SIZE, 0.01))
    right, noise = np.random.default_rng(1).random((2, SIZE))
    truth, system = np.linalg.solve(matrix, scale * right), System(chain, 1.0)
    missed = abs(system.solve(scale * right, truth + offset * noise) - truth).max()
    assert missed <= system.value_error + 1e-13 * truth.max() <= 1e-8 * truth.max()
    assert system.sharpen(), "it gave way to elimination"


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("aim", [1e-4, 1e-11])
def test_the_series_is_within_its_bound(transposed, aim, monkeypatch):
    monkeypatch.setattr(series, "AIM", aim)
    monkeypatch.setattr(series, "ACCEPTED", 10 * aim)
    rng = np.random.default_rng(0)
    matrix = rng.random((SIZE, SIZE)) * (rng.random((SIZE, SIZE)) < 0.03)
    matrix *= rng.uniform(0.97, 1, (SIZE, 1)) / matrix.sum(axis=1, keepdims=True)
    right = np.eye(SIZE)[0] if transposed else 1e9 * rng.normal(size=SIZE)
    with Team(len(right), 7) as team:
        x, bound = series.Series(sp.csr_array(matrix), 0.99, 100.0, team).solve(right, transposed)
    exact = np.linalg.solve(np.eye(SIZE) - 0.99 * (matrix.T if transposed else matrix), right)
    order = 1 if transposed else np.inf
    assert np.linalg.norm(x - exact, order) <= bound <= 10 * aim * np.linalg.norm(exact, order)


def test_the_series_leaves_a_chain_that_mixes_slowly():
    chain, _ = mixing_chain(np.where(np.arange(SIZE) < SIZE // 2, 0.01, 0.05))
    with Team(SIZE, 2) as team:
        assert series.Series(chain.matrix, 1.0, 100.0, team).solve(np.ones(SIZE), False) is None


def test_many_cores_give_the_answer_that_two_do(monkeypatch):
    mdp = tabpg.garnet(1500, 4, 5, gamma=0.99, terminal=[0, 1])
    expected = tabpg.solve(mdp)
    monkeypatch.setattr(solve, "thread_count", lambda: 8)
    monkeypatch.setattr(solve, "THREADED_ENTRIES", 0)
    monkeypatch.setattr(solve, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(solve, "Krylov", None)
    found = tabpg.solve(mdp)
    for name in ("V", "rho", "gradient"):
        exact = getattr(expected, name)
        assert_allclose(getattr(found, name), exact, atol=1e-9 * abs(exact).max())
