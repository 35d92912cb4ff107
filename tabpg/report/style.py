"""The look of every plot, for your own figures too. Nothing here touches Matplotlib's settings."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator, SymmetricalLogLocator
from matplotlib.transforms import Transform, offset_copy

from tabpg.display import plain

# Six of Okabe and Ito's colours, a wine and a grey. Black is kept for the truth.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#777777")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
INK, MUTED, FAINT = "#1a1a1a", "#555555", "#e6e6e6"
SEQUENTIAL, DIVERGING = "viridis", "RdBu"
SMALL, NORMAL, LARGE = 9, 10, 11
WIDTH, HEIGHT = 6.0, 4.2
MOST_VECTOR_POINTS = 2000
"""Beyond this many markers, a vector file should hold them as a picture."""
Look = dict[str, Any]
"""Keywords for Matplotlib."""
LITERAL: Look = {"parse_math": False, "usetex": False}
"""Keywords under which Matplotlib draws text as it was typed."""

_LONGEST_NAME = 44
_CHARACTER_WIDTH = 0.57 / 72  # In inches, per point of font size.
_SUBPLOT_SHARE = 0.775  # Of a figure's width, before any layout.
_UNLABELLED = re.compile(r"_(child|container)\d+|_nolegend_|")


class Sheet(Figure):
    """A figure that holds one plot, which may therefore choose its size."""


def new_axes(width: float = WIDTH, height: float = HEIGHT) -> Axes:
    """Axes on a figure of their own, which needs no display and which pyplot does not track."""
    return Sheet((width, height), layout="constrained").add_subplot()


def resize(ax: Axes, width: float | None = None, height: float | None = None) -> None:
    """Set the figure's size in inches, unless the figure is the caller's own."""
    if isinstance(figure := ax.figure, Sheet):
        figure.set_size_inches(width or figure.get_figwidth(), height or figure.get_figheight())


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def points(index: int) -> Look:
    """Keywords of `ax.plot` for the markers of a series, with no line."""
    return line(index) | {"linestyle": "none", "marker": MARKERS[index % len(MARKERS)]}


def line(index: int) -> Look:
    """Keywords of `ax.plot` for the line of a series. It differs from others even in grey."""
    return {"color": colour(index), "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.6}


def label(ax: Axes, title: str, x: str, y: str, model: Any = None, grid: Any = "both") -> None:
    """Title and label the axes, with the name and objective of `model` under the title.

    `grid` is "x", "y", "both" or None.
    """
    heading(ax, title, *([] if model is None else [model.title]))
    ax.set_xlabel(_wrapped(ax, x, NORMAL), fontsize=NORMAL, **LITERAL)
    ax.set_ylabel(plain(y), **_vertical_label(y))
    ax.tick_params(labelsize=SMALL, color=MUTED)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(MUTED)
    ax.set_axisbelow(True)
    # Matplotlib spaces ticks for short numbers, and before a layout has narrowed the axes.
    count, locator = max(int(inches_across(ax) / 0.8), 3), ax.xaxis.get_major_locator()
    if isinstance(locator, AutoLocator):
        locator.set_params(nbins=count)
    elif isinstance(locator, LogLocator | SymmetricalLogLocator):
        locator.set_params(numticks=2 * count)
    if grid:
        ax.grid(True, axis=grid, color=FAINT, linewidth=0.7)


def heading(ax: Axes, *lines: str) -> None:
    text = "\n".join(_wrapped(ax, part, LARGE) for part in lines if part)
    ax.set_title(text, fontsize=LARGE, **LITERAL)


def name_ticks(ax: Axes, axis: str, names: Sequence[str], **text: Any) -> None:
    """Put names at 0, 1, 2, ... along the axis "x" or "y"."""
    chosen = ax.xaxis if axis == "x" else ax.yaxis
    chosen.set_ticks(range(len(names)), list(map(shortened, names)), **LITERAL, **text)


def name_rows(ax: Axes, names: Sequence[str], inches_each: float = 0.36) -> None:
    """Make the y axis a list that reads downwards, and the figure tall enough for it."""
    name_ticks(ax, "y", names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    width = max(ax.figure.figure.get_figwidth(), 3.7 + _width_of_names(ax))
    resize(ax, width, max(1.7 + inches_each * len(names), 2.6))


def legend(ax: Axes, extra: Sequence[Artist] = ()) -> None:
    """A key under the axes, to all that has a label, even one that begins with an underscore."""
    drawn: list[Any] = [*ax.lines, *ax.patches, *ax.collections, *ax.containers, *extra]
    handles = [item for item in drawn if not _UNLABELLED.fullmatch(item.get_label() or "")]
    if not handles:
        return
    names = [shortened(handle.get_label(), 2 * _LONGEST_NAME) for handle in handles]
    # A key that is wider than its axes and their margins would squeeze them.
    room = _characters(ax, SMALL) + (12 if ax.child_axes else 1)
    columns = max(
        (count for count in (2, 3, 4) if _key_width(names, count) <= room and count <= len(names)),
        default=1,
    )
    below = _shifted(ax, y=-36 - 12 * ax.get_xlabel().count("\n"))
    previous = ax.get_legend()
    key = ax.legend(
        handles,
        ["?"] * len(handles),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=columns,
        fontsize=SMALL,
        frameon=False,
        handlelength=2.6,
        columnspacing=1.2,
        borderaxespad=0,
    )
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(text=textwrap.fill(name, room - 6, break_on_hyphens=False), **LITERAL)
    for handle in key.get_lines():  # A crowded plot's markers are too faint to serve as a key.
        handle.set(markersize=max(handle.get_markersize(), 5), alpha=1)
    added = len(names) / columns if previous is None else 1 / columns
    resize(ax, height=ax.figure.figure.get_figheight() + 0.19 * added)


def remark(ax: Axes, text: str, at: tuple[float, float], **keywords: Any) -> None:
    """Small text just to the right of a point."""
    defaults: Look = {"xytext": (7, 0), "va": "center", "color": INK, "fontsize": SMALL} | LITERAL
    ax.annotate(plain(text), at, textcoords="offset points", **(defaults | keywords))


def colour_bar(ax: Axes, image: Any, text: str, **keywords: Any) -> None:
    """A scale beside the axes, as tall as they are."""
    beside = ax.inset_axes((1, 0, 0.04, 1), transform=_shifted(ax, x=8))
    bar = ax.figure.colorbar(image, cax=beside, **keywords)
    bar.set_label(plain(text), **_vertical_label(text))
    beside.tick_params(labelsize=SMALL)
    beside.spines[:].set_visible(False)


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """A name that would crowd out the plot loses its middle."""
    name = plain(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def inches_across(ax: Axes) -> float:
    """About how wide the axes will be, once their labels and any colour bar have made room."""
    whole = ax.figure.bbox.width / ax.figure.dpi
    if (spec := ax.get_subplotspec()) is None:
        return ax.get_position().width * whole
    cell = spec.get_position(ax.figure.figure).width * whole / _SUBPLOT_SHARE
    return cell - 0.6 - _width_of_names(ax) - 0.9 * bool(ax.child_axes)


def _vertical_label(text: str) -> Look:
    """A single letter stays upright, since a V on its side reads as an arrowhead."""
    upright = {"rotation": 0, "labelpad": 8} if len(text) == 1 else {}
    return {"fontsize": NORMAL} | upright | LITERAL


def _shifted(ax: Axes, x: float = 0, y: float = 0) -> Transform:
    return offset_copy(ax.transAxes, ax.figure.figure, x, y, units="points")


def _key_width(names: list[str], columns: int) -> int:
    parts = np.array_split(list(map(len, names)), columns)
    return sum(part.max(initial=0) + 8 for part in parts)


def _width_of_names(ax: Axes) -> float:
    """About how many inches the names along the y axis take."""
    names = [text.get_text() for text in ax.get_yticklabels() if not text.get_parse_math()]
    return max(map(len, names), default=0) * SMALL * _CHARACTER_WIDTH


def _characters(ax: Axes, size: float) -> int:
    """About how many characters fit in a line that is centred on the axes."""
    return max(int(inches_across(ax) / (size * _CHARACTER_WIDTH)), 30)


def _wrapped(ax: Axes, text: str, size: float) -> str:
    text, room = plain(text), _characters(ax, size)
    before, bracket, after = text.rpartition(" (")
    if len(text) > room and bracket and max(len(before), len(after) + 1) <= room:
        return f"{before}\n({after}"
    return textwrap.fill(text, room, break_on_hyphens=False)
