"""V, ρ, the policy and the gradient of a tabular model: on its map, or else state by state."""

import numpy as np
from matplotlib.axes import Axes

from tabpg.arrays import Floats, whole
from tabpg.errors import TabpgError
from tabpg.exact.optimal.optimum import Optimum
from tabpg.exact.optimal.soft import SoftOptimum
from tabpg.exact.solution import Solution, largest
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.policies.rows import softmax
from tabpg.report import style
from tabpg.report.plots import maps, tables

Exact = Solution | Optimum
MOST_NAMED, MOST_ACTIONS = 24, 20


def value(ax: Axes, result: Exact, t: int = 0, top: int | None = None) -> None:
    mdp, t = result.mdp, step_of(result.mdp, t)
    name = "differential value V" if mdp.average else "value V"
    owner = "The best" if isinstance(result, Optimum) else "The policy's"
    title = f"{owner} {name}{at_step(mdp, t)}{bonus_of(result)}"
    _per_state(ax, result, result.V[t] if mdp.horizon else result.V, title, "V", top)


def rho(ax: Axes, solution: Solution, top: int | None = None) -> None:
    mdp = solution.mdp
    visits = "Expected visits" if mdp.gamma == 1 else "Discounted visits"
    title = f"{'Long-run share of time' if mdp.average else visits} ρ"
    _per_state(ax, solution, solution.rho, title, "ρ", top)


def policy(ax: Axes, result: Exact, t: int = 0, top: int | None = None) -> None:
    mdp, t = result.mdp, step_of(result.mdp, t)
    if isinstance(result, SoftOptimum):
        logits = result.policy.theta
        table = softmax(logits[t] if mdp.horizon else logits, mdp.live_actions)
        title = f"The best policy{at_step(mdp, t)}{bonus_of(result)}"
    elif isinstance(result, Optimum):
        actions = result.actions[t] if mdp.horizon else result.actions
        table = (actions[:, None] == np.arange(mdp.n_actions)) * 1.0
        title = f"A best policy{at_step(mdp, t)}"
    else:
        by_step = result.policy.by_state
        varies = len(by_step) > 1
        table = by_step[t if varies else 0]
        title = f"The policy{at_step(mdp, t) if varies else ''}"
    if top is None and maps.has_compass(mdp) and table.any():
        maps.arrows(ax, mdp, table, title)
        return
    states, which = _chosen_states(result, top)
    shown = largest(table[states].sum(axis=0), MOST_ACTIONS)
    chances = np.ma.masked_array(table[states], ~mdp.live_actions[states])[:, shown]
    rows, columns = list(map(mdp.state_name, states)), list(map(mdp.action_name, shown))
    tables.cells(ax, chances, rows, columns, "probability", cmap="Blues", vmin=0, vmax=1)
    x = "action"
    if len(shown) < mdp.n_actions:
        x += f" (the {len(shown)} likeliest of {mdp.n_actions:,})"
    style.label(ax, title, x, f"state{which}", mdp, grid=None)


def gradient(ax: Axes, solution: Solution, t: int = 0, top: int | None = None) -> None:
    mdp, t, table = solution.mdp, step_of(solution.mdp, t), solution.gradient
    # Wedges need a parameter for each observation and action.
    tabular = table.shape[-2:] == (mdp.n_observations, mdp.n_actions)
    if top is not None or not tabular or not maps.has_compass(mdp):
        tables.gradient_bars(ax, solution, tables.TOP if top is None else top)
        return
    when = ""
    if table.ndim == 3:
        when, table = at_step(mdp, t), table[t]
    title = f"The true gradient{when}, by action{bonus_of(solution)}"
    maps.wedges(ax, mdp, table[mdp.observation], title, "∂J/∂θ")


def step_of(mdp: MDP | LQ, t: int) -> int:
    t = whole(t, "t", least=0)
    if mdp.horizon and t >= mdp.horizon:
        raise TabpgError(f"t is {t}; the horizon's steps are 0 to {mdp.horizon - 1}.")
    return t


def at_step(mdp: MDP | LQ, t: int) -> str:
    return f" at t = {t}" if mdp.horizon else ""


def bonus_of(result: object) -> str:
    weight = getattr(result, "entropy", 0)
    return f", with an entropy bonus of {weight:g}" if weight else ""


def _per_state(
    ax: Axes, result: Exact, values: Floats, title: str, what: str, top: int | None
) -> None:
    mdp = result.mdp
    if top is None and maps.has_map(mdp):
        maps.paint(ax, mdp, values, title, what)
    elif top is None and mdp.n_states > MOST_NAMED:
        crowded = mdp.n_states > style.MOST_VECTOR_POINTS
        ax.plot(values, **style.points(0), markersize=1 if crowded else 3, rasterized=crowded)
        x = "index of the state"
        if missing := np.count_nonzero(~np.isfinite(values)):
            x += f" ({missing:,} have no finite {what})"
        style.label(ax, title, x, what, mdp)
    else:
        states, which = _chosen_states(result, top)
        tables.bars(ax, list(map(mdp.state_name, states)), values[states])
        style.label(ax, title, what, f"state{which}", mdp, grid="x")


def _chosen_states(result: Exact, top: int | None) -> tuple[list[int], str]:
    """The states to name, and some words on how they were chosen."""
    mdp = result.mdp
    top = None if top is None else whole(top, "top")
    if mdp.n_states <= (top or MOST_NAMED):
        return list(range(mdp.n_states)), ""
    top = top or tables.TOP
    if isinstance(result, Optimum):
        return largest(mdp.start - mdp.ends, top), f" ({top} of {mdp.n_states:,}, starts first)"
    return largest(result.rho, top), f" ({top} most visited of {mdp.n_states:,})"
