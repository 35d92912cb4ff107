import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose

import tabpg
from tabpg.report.style import new_axes
from tests.report.legibility import faults

ROOM = tabpg.grid(["S.G", ".#."], gamma=0.9)
CELLS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2)]
SKEWED = tabpg.Softmax(np.random.default_rng(0).normal(size=(5, 4)))


def only(ax, kind):
    (found,) = (each for each in ax.collections if type(each) is kind)
    return found


@pytest.mark.parametrize("kind", ["value", "rho", "policy", "gradient"])
@pytest.mark.parametrize(
    "name", ["frozen-lake-8x8", "baxter-three-state", "taxi", "lq-double-integrator"]
)
def test_each_kind_is_labelled_and_legible(name, kind):
    mdp = tabpg.load(name)
    ax = tabpg.solve(mdp).plot(new_axes(), kind=kind)
    assert mdp.objective in ax.get_title()
    assert ax.get_xlabel() and ax.get_ylabel()
    assert faults(ax) == []


@pytest.mark.parametrize(("kind", "attribute"), [("value", "V"), ("rho", "rho")])
def test_a_map_puts_each_number_in_its_cell_and_none_in_a_wall(kind, attribute):
    solution = tabpg.solve(ROOM, SKEWED)
    table = solution.plot(new_axes(), kind=kind).images[-1].get_array()
    assert_allclose([table[cell] for cell in CELLS], getattr(solution, attribute))
    assert np.argwhere(table.mask).tolist() == [[1, 1]]


def test_the_best_policys_arrows_lead_to_the_goal():
    ax = tabpg.optimal(ROOM).plot(new_axes(), kind="policy")
    arrows = only(ax, Quiver)
    moves = zip(arrows.Y, arrows.X, np.sign(arrows.V), np.sign(arrows.U), strict=True)
    assert set(moves) == {(0, 0, 0, 1), (0, 1, 0, 1), (1, 0, -1, 0), (1, 2, -1, 0)}
    assert ax.yaxis_inverted()


def test_the_gradient_of_each_action_lies_on_its_side_of_the_cell():
    solution = tabpg.solve(ROOM, SKEWED)
    wedges = only(solution.plot(new_axes(), kind="gradient"), PolyCollection)
    for action, (down, right) in enumerate([(-1, 0), (0, 1), (1, 0), (0, -1)]):
        inside = [path.contains_point((0.3 * right, 1 + 0.3 * down)) for path in wedges.get_paths()]
        assert wedges.get_array()[inside].tolist() == [solution.gradient[3, action]]


def test_t_chooses_the_step_under_a_horizon():
    solution = tabpg.solve(ROOM.replace(horizon=3))
    ax = solution.plot(new_axes(), t=2)
    assert ax.images[-1].get_array()[0, 0] == -1
    assert "t = 2" in ax.get_title()
    with pytest.raises(tabpg.TabpgError, match="0 to 2"):
        solution.plot(new_axes(), t=3)


def test_without_a_map_states_are_bars_or_points():
    ax = tabpg.solve(tabpg.load("short-corridor")).plot(new_axes())
    assert_allclose([bar.get_width() for bar in ax.patches], [-12, -10, -6, 0])
    taxi = tabpg.solve(tabpg.load("taxi"))
    assert_allclose(taxi.plot(new_axes(), kind="rho").lines[0].get_ydata(), taxi.rho)
    bars = taxi.plot(new_axes(), kind="rho", top=3).patches
    assert_allclose(sorted(bar.get_width() for bar in bars), np.sort(taxi.rho)[-3:])


def test_a_scalar_linear_quadratic_problem_shows_its_parabola_and_its_gain():
    lq = tabpg.LQ(0.5, 1, 1, 0, gamma=1)
    solution = tabpg.solve(lq, tabpg.Deterministic(0.25))
    x, V = solution.plot(new_axes()).lines[0].get_data()
    assert_allclose(V, -(x**2) / (1 - 0.25**2), atol=1e-12)
    x, u = solution.plot(new_axes(), kind="policy").lines[0].get_data()
    assert_allclose(u, -0.25 * x)
    gain, J = solution.plot(new_axes(), kind="landscape", limits=(0, 1)).lines[-1].get_data()
    assert_allclose(J, -1 / (1 - (0.5 - gain) ** 2))


def test_a_computed_landscape_is_drawn_whatever_the_order_of_its_points():
    mdp, line = tabpg.load("dropped-discount"), np.linspace(-1, 2, 7)
    grid = np.stack(np.meshgrid(line, 2 * line), axis=-1)
    shuffled = np.random.default_rng(0).permutation(grid.reshape(-1, 2))
    for thetas in (grid, shuffled):
        arrows = only(tabpg.landscape(mdp, None, thetas).plot(new_axes()), Quiver)
        truth = tabpg.landscape(mdp, None, arrows.XY).gradient
        assert_allclose(np.arctan2(arrows.V, arrows.U), np.arctan2(truth[:, 1], truth[:, 0]))
    path = tabpg.landscape(mdp, None, np.transpose([line, line]))
    assert_allclose(path.plot(new_axes()).lines[0].get_ydata(), path.J)


def test_an_estimator_is_not_drawn_on_another_policys_landscape():
    mdp, line = tabpg.load("dropped-discount"), np.linspace(-1, 1, 3)
    policy = tabpg.Gibbs(3 * mdp.features, [0, 0])
    landscape = tabpg.landscape(mdp, policy, np.stack(np.meshgrid(line, line), axis=-1))
    with pytest.raises(tabpg.PolicyError, match="another policy"):
        landscape.plot(new_axes(), estimator="reinforce")
    assert len(landscape.plot(new_axes(), estimator="reinforce", policy=policy).patches) == 9


@pytest.mark.parametrize(
    "options",
    [{"parameters": (0, 0)}, {"parameters": (0, 99)}, {"limits": (1, -1)}, {"batch": 0}],
    ids=str,
)
def test_a_bad_landscape_option_is_named(options):
    with pytest.raises(tabpg.TabpgError, match=next(iter(options))):
        tabpg.solve(ROOM).plot(new_axes(), kind="landscape", **options)


@pytest.mark.parametrize("horizon", [None, 3])
def test_the_best_policy_under_a_bonus_is_drawn_as_a_softmax(horizon):
    best = tabpg.optimal(tabpg.garnet(3, actions=2, gamma=0.9, horizon=horizon), entropy=0.5)
    weights = np.exp((best.Q[0] if horizon else best.Q) / 0.5)
    ax = best.plot(new_axes(), kind="policy")
    assert np.allclose(ax.images[0].get_array(), weights / weights.sum(axis=1, keepdims=True))
    assert "bonus of 0.5" in " ".join(best.plot(new_axes()).get_title().split())
