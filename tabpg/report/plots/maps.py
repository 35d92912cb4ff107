"""Values, policies and gradients on the map of a grid."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tabpg.arrays import Floats
from tabpg.display import plain
from tabpg.models.layout import COMPASS, Layout
from tabpg.models.mdp import MDP
from tabpg.report import style
from tabpg.report.plots import tables

WALL = "#9a9a9a"
# The longest side, in cells, at which text and arrows can still be read.
MOST_SYMBOLS, MOST_ARROWS = 24, 40


def has_map(mdp: MDP) -> bool:
    """Whether each state has a cell to itself."""
    return mdp.layout is not None and len(set(mdp.layout.cells)) == mdp.n_states


def has_compass(mdp: MDP) -> bool:
    """Whether each action also has a side of the cell to itself, large enough to see."""
    if mdp.layout is None or not has_map(mdp):
        return False
    distinct = len(set(mdp.layout.moves) & set(COMPASS.values())) == mdp.n_actions
    return distinct and max(_shape(mdp.layout)) <= MOST_ARROWS


def paint(ax: Axes, mdp: MDP, values: Floats, title: str, what: str) -> None:
    """A colour per state, and its number where that fits."""
    layout = _board(ax, mdp, title)
    table = np.ma.masked_all(_shape(layout))
    table.data[:] = 0
    table[tuple(np.transpose(layout.cells))] = values
    image = ax.imshow(table, cmap=style.SEQUENTIAL, interpolation="nearest", aspect=ax.get_aspect())
    style.colour_bar(ax, image, what)
    tables.write_values(ax, image, table, style.inches_across(ax) / max(table.shape))
    _symbols(ax, layout, image, values)


def arrows(ax: Axes, mdp: MDP, probabilities: Floats, title: str) -> None:
    """An arrow per action, as long as it is likely. Staying put is a disc."""
    layout = _board(ax, mdp, title)
    state, action = np.nonzero(probabilities > 0.005)
    row, column = np.array(layout.cells)[state].T
    down, right = np.array(layout.moves)[action].T
    chance, moving = probabilities[state, action], (down != 0) | (right != 0)
    length = 0.46 * chance / chance.max()
    ax.quiver(
        column[moving],
        row[moving],
        (length * right)[moving],
        (length * down)[moving],
        angles="xy",
        scale_units="xy",
        scale=1,
        units="x",
        width=0.04 * min(float(ax.get_aspect()), 1),
        headwidth=4,
        headlength=4,
        headaxislength=3.6,
        color=style.colour(0),
        zorder=3,
    )
    area = (length[~moving] * 130 / max(_shape(layout))) ** 2
    ax.scatter(column[~moving], row[~moving], area, color=style.colour(1), zorder=4)
    ax.set_xlabel(f"column (the longest arrow is a probability of {chance.max():.2g})")
    _symbols(ax, layout)


def wedges(ax: Axes, mdp: MDP, table: Floats, title: str, what: str) -> None:
    """A number per state and action, as the colour of that side of the cell."""
    layout = _board(ax, mdp, title)
    pairs = np.argwhere(mdp.live_actions)
    staying = np.array([move == (0, 0) for move in layout.moves])
    state, action = pairs[np.argsort(staying[pairs[:, 1]], kind="stable")].T
    shapes = np.array([_wedge(*move) for move in layout.moves])
    scale = tables.signed_scale(table[state, action])
    pieces = PolyCollection(
        list(np.array(layout.cells)[state, None, ::-1] + shapes[action]),
        array=table[state, action],
        cmap=scale["cmap"],
        norm=Normalize(scale["vmin"], scale["vmax"]),
        edgecolors="#cccccc",
        linewidths=0.3,
    )
    ax.add_collection(pieces, autolim=False)
    _symbols(ax, layout)
    style.colour_bar(ax, pieces, what)


def _wedge(down: int, right: int) -> list[tuple[float, float]]:
    if not down and not right:
        return [(-0.18, -0.18), (0.18, -0.18), (0.18, 0.18), (-0.18, 0.18)]
    return [
        (0, 0),
        ((right - down) / 2, (down + right) / 2),
        ((right + down) / 2, (down - right) / 2),
        (0, 0),
    ]


def _board(ax: Axes, mdp: MDP, title: str) -> Layout:
    """The walls, the lines between cells and the labels."""
    layout = mdp.layout
    assert layout is not None
    height, width = _shape(layout)
    walls = np.ones((height, width))
    walls[tuple(np.transpose(layout.cells))] = 0
    ax.imshow(walls, cmap=ListedColormap(["white", WALL]), vmin=0, vmax=1, interpolation="nearest")
    if max(height, width) <= MOST_ARROWS:
        look: style.Look = {"color": WALL, "linewidth": 0.6, "zorder": 2, "clip_on": False}
        ax.hlines(np.arange(height + 1) - 0.5, -0.5, width - 0.5, **look)
        ax.vlines(np.arange(width + 1) - 0.5, -0.5, height - 0.5, **look)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    # Cells are square, unless that would make a sliver of the map.
    proportion = min(max(height / width, 0.25), 2.0)
    ax.set_aspect(proportion * width / height)
    style.resize(ax, height=1.2 + (style.inches_across(ax) - 0.9) * min(proportion, 1.2))
    if isinstance(ax.figure, style.Sheet):  # The plain layout misjudges axes of a fixed shape.
        ax.figure.set_layout_engine("compressed")
    style.label(ax, title, "column", "row", mdp, grid=None)
    ax.spines[:].set_visible(False)
    return layout


def _symbols(
    ax: Axes, layout: Layout, image: AxesImage | None = None, values: Floats | None = None
) -> None:
    """The map's own letters, such as S and G, in the corners of their cells."""
    if (side := max(_shape(layout))) > MOST_SYMBOLS:
        return
    ((commonest, count),) = Counter("".join(layout.rows)).most_common(1)
    floor = [".", " ", commonest] if 2 * count > len(layout.cells) else [".", " "]
    look: style.Look = {"fontsize": min(30 / side + 4, style.font()), "weight": "bold", "va": "top"}
    look |= style.LITERAL
    for state, (row, column) in enumerate(layout.cells):
        symbol = layout.rows[row][column]
        if symbol in floor:
            continue
        ink = style.INK if image is None or values is None else tables.ink_on(image, values[state])
        ax.text(column - 0.45, row - 0.44, plain(symbol), color=ink, zorder=5, **look)


def _shape(layout: Layout) -> tuple[int, int]:
    return len(layout.rows), len(layout.rows[0])
