"""J over one or two parameters."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import FuncFormatter
from numpy.typing import ArrayLike

from tabpg.arrays import Floats, Integers, floats, whole
from tabpg.errors import PolicyError, TabpgError
from tabpg.estimators.problem import Problem
from tabpg.exact.landscapes import Landscape
from tabpg.exact.solution import Solution
from tabpg.exact_moments.result import Moments
from tabpg.limits import require_room
from tabpg.lq.solution import LQSolution
from tabpg.models.lq import LQ
from tabpg.report import style
from tabpg.report.assessments import Rows
from tabpg.report.plots import tables, update_field
from tabpg.report.plots.update_field import Arrows
from tabpg.verbs.problems import problem_for
from tabpg.verbs.truth import landscape, optimal

POINTS, ARROWS, BANDS = 43, 7, 10
REACH = 2.0


def of_solution(
    ax: Axes,
    solution: Solution | LQSolution,
    estimator: object = None,
    batch: int | None = None,
    parameters: ArrayLike | None = None,
    limits: ArrayLike | None = None,
    label: str | None = None,
) -> None:
    if solution.entropy:
        raise TabpgError("A landscape has no entropy bonus. Draw it from a solution without one.")
    problem = problem_for(solution.mdp, solution.policy.source)
    _around(ax, problem, parameters, limits, Arrows.of(estimator, label, batch))


def of_rows(
    ax: Axes,
    rows: Rows,
    estimator: object = None,
    batch: int | None = None,
    parameters: ArrayLike | None = None,
    limits: ArrayLike | None = None,
) -> None:
    """With the first estimator, unless another is named."""
    problem = rows[0].sample.problem
    compared = {row.name: row.sample.estimator for row in rows}
    if estimator is None and problem.policy.size > 1:
        estimator = rows[0].name
    if isinstance(estimator, str) and estimator in compared:
        arrows = Arrows.of(compared[estimator], estimator, batch)
    else:
        arrows = Arrows.of(estimator, None, batch)
    _around(ax, problem, parameters, limits, arrows)


def of_moments(
    ax: Axes,
    moments: Moments,
    batch: int | None = None,
    parameters: ArrayLike | None = None,
    limits: ArrayLike | None = None,
) -> None:
    _around(ax, moments.problem, parameters, limits, Arrows.of(moments.estimator, None, batch))


def of_result(
    ax: Axes,
    found: Landscape,
    estimator: object = None,
    batch: int | None = None,
    policy: object = None,
) -> None:
    """A landscape that is already computed. `policy` is the one that it was computed for."""
    if found.J.size < 2:
        raise TabpgError("A landscape needs at least two points to be drawn. Give more thetas.")
    thetas = found.thetas.reshape(found.J.size, -1)
    varying = np.flatnonzero(np.ptp(thetas, axis=0)).tolist()
    problem = None if estimator is None and policy is None else _problem_of(found, policy)
    _draw(ax, found, varying, problem, Arrows.of(estimator, None, batch))


def _around(
    ax: Axes,
    problem: Problem,
    parameters: ArrayLike | None,
    limits: ArrayLike | None,
    arrows: Arrows | None,
) -> None:
    """The landscape near a policy, with its other parameters held still."""
    policy = problem.policy
    pair = _steepest(problem) if parameters is None else _given_parameters(parameters, policy.size)
    _require_free(problem, pair[0])
    ranges = _default_limits(problem, pair) if limits is None else _given_limits(limits, len(pair))
    require_room(POINTS ** len(pair) * policy.size, "The landscape", "Use fewer parameters.")
    mesh = np.meshgrid(*(np.linspace(low, high, POINTS) for low, high in ranges))
    here = policy.source.theta.ravel()
    thetas = np.tile(here, (mesh[0].size, 1))
    thetas[:, pair] = np.reshape(mesh, (len(pair), -1)).T
    found = landscape(problem.mdp, policy.source, thetas.reshape(-1, *policy.shape))
    x, y = here[pair] if len(pair) == 2 else (here[pair[0]], problem.truth.J)
    star: style.Look = {"markersize": 13, "mec": "white", "mew": 0.6, "color": style.colour(2)}
    ax.plot(x, y, "*", **star, zorder=6, label="the policy")
    _draw(ax, found, pair, problem, arrows)


def _require_free(problem: Problem, parameter: int) -> None:
    theta = problem.policy.source.theta.flatten()
    theta[parameter] += 0.01
    try:
        _moved(problem, theta)
    except PolicyError:
        name = type(problem.policy.source).__name__
        raise PolicyError(
            f"A {name} policy's parameters cannot move one by one. Use Softmax."
        ) from None


def _draw(
    ax: Axes, found: Landscape, varying: list[int], problem: Problem | None, arrows: Arrows | None
) -> None:
    J, thetas = found.J.ravel(), found.thetas.reshape(found.J.size, -1)
    if not np.isfinite(J).any():
        raise TabpgError("J is not finite anywhere in this landscape. Choose other limits.")
    name_of = problem.policy.parameter_name if problem else "theta[{}]".format
    names = [style.shortened(name_of(index)) for index in varying[:2]]
    names = [f"theta[{name}]" if name[:1].isdigit() else name for name in names]
    places = thetas[:, varying]
    grid = _as_grid(places) if len(varying) == 2 else None
    if grid is None:
        if arrows is not None:
            raise TabpgError("An estimator's arrows need a grid over two parameters. Leave it out.")
        _curve(ax, found, places, names)
        return
    _contours(ax, places[grid], J[grid])
    gradients = found.gradient.reshape(len(J), -1)[:, varying]
    chosen, cell = _arrow_places(grid, places)
    chosen = chosen[np.isfinite(J[chosen]) & np.isfinite(gradients[chosen]).all(axis=1)]
    field = update_field.ArrowGrid(places[chosen], gradients[chosen], cell)
    if arrows is None or problem is None or not len(chosen):
        keys = update_field.draw_gradients(ax, field)
    else:
        updates = [
            update_field.update_at(_moved(problem, thetas[point]), arrows.estimator, varying, seed)
            for seed, point in enumerate(chosen)
        ]
        keys = update_field.draw_updates(ax, field, updates, arrows)
    ax.set(xlim=places[grid[0, [0, -1]], 0], ylim=places[grid[[0, -1], 0], 1])
    style.resize(ax, height=style.inches_across(ax) + 1.1)
    title = "The objective J, with arrows scaled point by point"
    style.label(ax, title, names[0], names[1], found.mdp, grid=None)
    style.legend(ax, keys)


def _curve(ax: Axes, found: Landscape, places: Floats, names: list[str]) -> None:
    """J against the one parameter that varies, or else along a path."""
    J, count = found.J.ravel(), places.shape[1]
    if count == 1:
        x, along = places[:, 0], names[0]
    elif found.J.ndim == 1:
        x, along = np.arange(len(J), dtype=float), "point along the path"
    else:
        raise TabpgError(
            f"These thetas vary in {count} parameters. Give a path, or a full grid over two "
            "of them."
        )
    ax.plot(np.sort(x), J[np.argsort(x)], **style.line(0))
    style.label(ax, "The exact objective", along, "J", found.mdp)
    style.legend(ax)


def _contours(ax: Axes, places: Floats, J: Floats) -> None:
    """Bands of equal area, since J may fall without bound at an edge. Where it has none is grey."""
    levels = np.unique(np.quantile(J[np.isfinite(J)], np.linspace(0, 1, BANDS + 1)))
    if np.ptp(levels) <= 1e-12 * abs(levels).max():
        levels = levels[0] + np.array([-0.5, 0.5]) * (abs(levels[0]) or 1)
    colours = list(map(to_hex, colormaps["Blues"](np.linspace(0.55, 0.02, len(levels) - 1))))
    bands = ax.contourf(
        places[..., 0], places[..., 1], np.ma.masked_invalid(J), levels, colors=colours
    )
    ax.set_facecolor("#cfcfcf")
    digits = 3
    while digits < 12 and len({f"{level:.{digits}g}" for level in levels}) < len(levels):
        digits += 1
    text = "J" if np.isfinite(J).all() else "J (grey where it is not finite)"
    formatter = FuncFormatter(lambda level, _: tables.number(level, digits))
    style.colour_bar(ax, bands, text, ticks=levels, format=formatter)


def _as_grid(places: Floats) -> Integers | None:
    """(rows, columns): the index of each point, if the points fill a grid."""
    (xs, column), (ys, row) = (np.unique(values, return_inverse=True) for values in places.T)
    if len(xs) * len(ys) != len(places):
        return None
    grid = np.full((len(ys), len(xs)), -1)
    grid[row, column] = np.arange(len(places))
    return grid if grid.min() >= 0 else None


def _arrow_places(grid: Integers, places: Floats) -> tuple[Integers, Floats]:
    """The points nearest to the middles of even cells, and the size of a cell."""
    xs, ys = places[grid[0], 0], places[grid[:, 0], 1]
    shares = (np.arange(ARROWS) + 0.5) / ARROWS
    columns, rows = (
        np.unique(abs(line[:, None] - line[0] - shares * np.ptp(line)).argmin(axis=0))
        for line in (xs, ys)
    )
    return grid[np.ix_(rows, columns)].ravel(), np.array([np.ptp(xs), np.ptp(ys)]) / ARROWS


def _moved(problem: Problem, theta: Floats) -> Problem:
    policy = problem.policy
    return problem_for(problem.mdp, policy.source.with_theta(theta.reshape(policy.shape)))


def _problem_of(found: Landscape, policy: object) -> Problem:
    """A landscape does not keep its policy, so the one that is offered must reproduce its J."""
    problem = problem_for(found.mdp, policy)
    thetas = found.thetas.reshape(found.J.size, -1)
    finite = np.flatnonzero(np.isfinite(found.J))
    tried = finite[:: len(finite) // 5 + 1]
    if thetas.shape[1] == problem.policy.size:
        J = [_moved(problem, thetas[point]).truth.J for point in tried]
        if np.allclose(J, found.J.flat[tried], rtol=1e-6, atol=0):
            return problem
    raise PolicyError("This landscape was computed for another policy. Pass that as policy=.")


def _steepest(problem: Problem) -> list[int]:
    """The two largest entries of the gradient, but not two logits that only trade off."""
    gradient = problem.truth.gradient
    order = np.argsort(-abs(gradient).ravel(), kind="stable")
    rows = order // (gradient.shape[-1] if gradient.ndim > 1 else 1)
    mirrored = np.isclose(gradient.flat[order], -gradient.flat[order[0]], rtol=1e-9, atol=0)
    unrelated = order[(rows != rows[0]) & ~mirrored]
    second = unrelated[:1] if len(unrelated) else order[1:2]
    return sorted([int(order[0]), *second.tolist()])


def _default_limits(problem: Problem, pair: Sequence[int]) -> Floats:
    policy = problem.policy.source
    here = policy.theta.ravel()
    if not isinstance(problem.mdp, LQ):
        return here[pair, None] + [-REACH, REACH]
    # A gain's range takes in the best gain, and a std's stays positive.
    gains = best = policy.gain.ravel()
    with suppress(TabpgError):
        if policy.features is None:
            best = optimal(problem.mdp).gain.ravel()[: len(gains)]
    margin = np.maximum(0.6 * abs(best - gains), 0.25 * abs(gains))
    margin[margin == 0] = 0.5
    low = np.append(np.minimum(gains, best) - margin / 4, 0.2 * here[len(gains) :])
    high = np.append(np.maximum(gains, best) + margin, 1.6 * here[len(gains) :])
    return np.transpose([low, high])[pair]


def _given_parameters(parameters: ArrayLike, size: int) -> list[int]:
    given = floats(parameters, "parameters").ravel()
    pair = [whole(index, "An entry of parameters", least=0) for index in given.tolist()]
    if len(pair) not in (1, 2) or len(set(pair)) < len(pair) or max(pair) >= size:
        raise TabpgError(
            f"parameters is {parameters!r}; give one or two different places in the flat theta, "
            f"from 0 to {size - 1}."
        )
    return pair


def _given_limits(limits: ArrayLike, count: int) -> Floats:
    given = floats(limits, "limits")
    if given.shape not in ((2,), (count, 2)) or (np.diff(given) <= 0).any():
        raise TabpgError(f"limits is {limits!r}; give (low, high), or one such pair per parameter.")
    return np.broadcast_to(given, (count, 2))
