"""The paths that a training takes over the probabilities of three actions."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Polygon

from tabpg.arrays import Floats, Integers, whole
from tabpg.display import percent, rounded
from tabpg.errors import TabpgError, suggest
from tabpg.models.mdp import MDP
from tabpg.report import style
from tabpg.report.plots import overlays
from tabpg.report.plots.overlays import Entry, Seeds
from tabpg.report.plots.solutions import at_step, step_of
from tabpg.report.series import Colours, Pen
from tabpg.training.result import Training
from tabpg.verbs.problems import problem_for

# Where each of the three actions is certain: at the top, on the left and on the right.
CORNERS = np.array([[0.5, np.sqrt(0.75)], [0.0, 0.0], [1.0, 0.0]])
PATHS, MOST_POINTS = 16, 1000
AT_A_CORNER = 0.9


def paths(
    ax: Axes,
    training: Training,
    state: int | str | None = None,
    t: int = 0,
    seeds: Seeds = PATHS,
    label: str | None = None,
    colours: Colours = None,
) -> None:
    """A line for each of some seeds, and a marker where every seed ends."""
    mdp, thetas = training.mdp, training.thetas
    if not isinstance(mdp, MDP):
        raise TabpgError("A simplex shows the probabilities of actions. Use a tabular model.")
    state, t = _chosen_state(mdp, state), step_of(mdp, t)
    if thetas is None:
        raise TabpgError("This run did not record its parameters. Train with thetas=True.")
    actions = np.flatnonzero(mdp.available[state]).tolist()
    policy = problem_for(mdp, training.policy).policy
    varies = len(policy.probabilities) > 1
    where = f"in state {mdp.quote_state(state)}{at_step(mdp, t) if varies else ''}"
    entry = Entry.of(training, label, shows=f"the policy {where}", subject=f"The policy {where}")
    earlier = len(overlays.entries(ax))
    pen = overlays.pen_for(ax, entry, colours)

    def chances(parameters: Floats) -> Floats:
        pi = policy.stack(parameters).probabilities
        return pi[:, t if varies else 0, mdp.observation[state], actions]

    # A run that diverged is followed as far as it has a J.
    reached = [np.flatnonzero(~np.isnan(J)) for J in training.J]
    followed = overlays.chosen_rows(seeds, training.seeds, training.seed)
    lines = [chances(thetas[row, _thinned(reached[row])]) @ CORNERS for row in followed]
    ends = chances(thetas[np.arange(training.seeds), [records[-1] for records in reached]])
    distinct = list({line.tobytes(): line for line in lines}.values())
    if len(distinct) == 1:  # As when nothing is sampled.
        look: style.Look = style.line(pen.index) | {"color": pen.colour, "zorder": 3}
    else:
        look = {"color": pen.colour, "linewidth": 0.7, "alpha": overlays.faintness(len(lines))}
    ax.add_collection(LineCollection(distinct, **look))
    ax.plot(*(ends @ CORNERS).T, **pen.points, markersize=4.5, mec="white", mew=0.4, zorder=4)
    (key,) = ax.plot([], [], **pen.marked_line, markersize=4.5)
    ax.plot(
        *(chances(thetas[0, :1]) @ CORNERS).T,
        marker="*",
        markersize=9,
        color=style.INK,
        linestyle="none",
        zorder=5,
        label="" if earlier else "start",
    )
    if not earlier:
        _triangle(ax, [mdp.action_name(action) for action in actions])
    if len(np.unique(ends, axis=0)) > 1:
        _count_corners(ax, ends, pen, earlier)
    overlays.add(ax, key, replace(entry, method="paths, and where the seeds end"))
    style.legend(ax)


def _chosen_state(mdp: MDP, state: int | str | None) -> int:
    """By default, the likeliest start among the states that have three actions."""
    counts = mdp.live_actions.sum(axis=1)
    if state is None:
        if 3 not in counts:
            raise TabpgError(
                f"A simplex needs a state with three actions, and {mdp.title} has none."
            )
        return int(np.where(counts == 3, mdp.start, -1).argmax())
    if isinstance(state, str):
        names = [mdp.state_name(index) for index in range(mdp.n_states)]
        if state not in names:
            raise TabpgError(f"There is no state {state!r}. {suggest(state, names)}")
        state = names.index(state)
    state = whole(state, "state", least=0)
    if state >= mdp.n_states:
        raise TabpgError(f"state is {state}; the states are 0 to {mdp.n_states - 1}.")
    if counts[state] != 3:
        raise TabpgError(
            f"State {mdp.quote_state(state)} has {counts[state]} actions, and a simplex needs "
            "three. Choose another state."
        )
    return state


def _thinned(records: Integers) -> Integers:
    """Of very many records, more of the early ones, as a policy moves fastest then."""
    if len(records) <= MOST_POINTS:
        return records
    shares = np.linspace(0, 1, MOST_POINTS) ** 2
    return records[np.unique((shares * (len(records) - 1)).round().astype(int))]


def _count_corners(ax: Axes, ends: Floats, pen: Pen, place: int) -> None:
    """Markers that coincide hide how many they are, so each corner gets its share of the seeds."""
    height = 1.2 * style.font() * place
    sides: list[style.Look] = [
        {"xytext": (12 + 0.6 * height, -2 - height), "ha": "left"},
        {"xytext": (-7, 4 + height), "ha": "right"},
        {"xytext": (7, 4 + height), "ha": "left"},
    ]
    shares = (ends > AT_A_CORNER).mean(axis=0)
    for share, corner, side in zip(shares, CORNERS, sides, strict=True):
        if share:
            text = str(percent(rounded(share, 2)))
            style.remark(ax, text, tuple(corner), color=pen.colour, **side)


def _triangle(ax: Axes, names: list[str]) -> None:
    """The outline, the corners' names, and lines where a probability is ¼, ½ or ¾."""
    ax.add_patch(Polygon(CORNERS, fill=False, edgecolor=style.MUTED, linewidth=0.9, zorder=1))
    grid = [
        share * corner + (1 - share) * np.delete(CORNERS, index, axis=0)
        for index, corner in enumerate(CORNERS)
        for share in (0.25, 0.5, 0.75)
    ]
    ax.add_collection(LineCollection(grid, colors=style.FAINT, linewidths=0.7, zorder=0))
    above = {"xytext": (0, 5), "ha": "center", "va": "bottom"}
    below = {"xytext": (0, -6), "va": "top"}
    sides = [above, below | {"ha": "left"}, below | {"ha": "right"}]
    for name, corner, side in zip(names, CORNERS, sides, strict=True):
        text = style.shortened(name, 20)
        style.remark(ax, text, tuple(corner), fontsize=style.font("label"), **side)
    ax.set(xlim=(-0.1, 1.1), ylim=(-0.04, 0.98), aspect="equal")
    ax.set_axis_off()
    style.resize(ax, width=5.6, height=4.8)
