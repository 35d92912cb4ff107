"""The look of every plot, for your own figures too. It follows Matplotlib's font sizes."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, LogLocator, SymmetricalLogLocator
from matplotlib.transforms import Transform, offset_copy

from tabpg.arrays import Floats
from tabpg.display import plain

# Six of Okabe and Ito's colours, a wine and a grey. Black is kept for the truth.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#777777")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
INK, MUTED, FAINT = "#1a1a1a", "#555555", "#e6e6e6"
SEQUENTIAL, DIVERGING = "viridis", "RdBu"
WIDTH, HEIGHT = 6.0, 4.2
MOST_VECTOR_POINTS = 2000
"""Beyond this many markers, a vector file should hold them as a picture."""
Look = dict[str, Any]
"""Keywords for Matplotlib."""
LITERAL: Look = {"parse_math": False, "usetex": False}
"""Keywords under which Matplotlib draws text as it was typed."""
KEY_INSIDE: Look = {"edgecolor": "none", "framealpha": 0.85, "borderpad": 0.2, "labelspacing": 0.3}
"""Keywords for a legend that lies over the plot."""
PLACES = ("below", *Legend.codes)
Grid = Literal["x", "y", "both"] | None

_LONGEST_NAME = 44
_CHARACTER_WIDTH = 0.57 / 72  # In inches, per point of font size.
_SUBPLOT_SHARE = 0.775  # Of a figure's width or height, before any layout.
# A key squeezes a caller's axes if it takes over this share of their height and leaves few inches.
_MOST_KEY_SHARE, _FEW_INCHES = 0.1, 2.6
# The setting that sizes each kind of text, and its share of font.size while that is left alone.
_FONTS: dict[str, tuple[Any, float]] = {
    "title": ("axes.titlesize", 1.1),
    "label": ("axes.labelsize", 1.0),
    "small": ("xtick.labelsize", 0.9),
    "ytick": ("ytick.labelsize", 0.9),
    "key": ("legend.fontsize", 0.9),
}
_UNLABELLED = re.compile(r"_(child|container)\d+|_nolegend_|")


class Sheet(Figure):
    """A figure that holds one plot, which may therefore choose its size."""


class Titled(Protocol):
    @property
    def title(self) -> str: ...


@dataclass
class Preferences:
    """What the user asked of some axes.

    `legend` is one of `PLACES`, False for none, or True to let the plot choose.
    """

    title: str | None = None
    short_title: bool = False
    legend: bool | str = True
    has_neighbour: bool = False  # Then its text may not reach into the margins.


_PREFERENCES: WeakKeyDictionary[Axes, Preferences] = WeakKeyDictionary()


def preferences(ax: Axes, fresh: bool = False) -> Preferences:
    if fresh or ax not in _PREFERENCES:
        _PREFERENCES[ax] = Preferences()
    return _PREFERENCES[ax]


def new_axes(width: float = WIDTH, height: float = HEIGHT) -> Axes:
    """Axes on a figure of their own, which needs no display and which pyplot does not track."""
    return Sheet((width, height), layout="constrained").add_subplot()


def resize(ax: Axes, width: float | None = None, height: float | None = None) -> None:
    """Set the figure's size in inches, unless the figure is the caller's own."""
    if isinstance(figure := ax.figure, Sheet):
        figure.set_size_inches(width or figure.get_figwidth(), height or figure.get_figheight())


def font(role: str = "small") -> float:
    """The size in points of a "title", a "label", a "key", or "small" text such as a tick's."""
    setting, share = _FONTS[role]
    if (size := matplotlib.rcParams[setting]) == matplotlib.rcParamsDefault[setting]:
        return share * matplotlib.rcParams["font.size"]
    return FontProperties(size=size).get_size_in_points()


def zoom() -> float:
    """How large small text is beside its usual 9 points. The room left for text follows this."""
    return font() / 9


def colour(index: int) -> str:
    """The colour of the series with this index."""
    return COLOURS[index % len(COLOURS)]


def points(index: int) -> Look:
    """Keywords of `ax.plot` for the markers of a series, with no line."""
    return line(index) | {"linestyle": "none", "marker": MARKERS[index % len(MARKERS)]}


def line(index: int) -> Look:
    """Keywords of `ax.plot` for the line of a series. It differs from others even in grey."""
    return {"color": colour(index), "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.6}


def label(
    ax: Axes, title: str, x: str, y: str, model: Titled | None = None, grid: Grid = "both"
) -> None:
    """Title and label the axes, with the name and objective of `model` under the title."""
    heading(ax, title, "" if model is None else model.title)
    label_axes(ax, x, y, grid)


def label_axes(ax: Axes, x: str | None, y: str | None, grid: Grid = "both") -> None:
    """Label and style the axes. A label of None stays as it is."""
    if x is not None:
        size = font("label")
        ax.set_xlabel(_wrapped(x, _characters(ax, size)), fontsize=size, **LITERAL)
    if y is not None:
        ax.set_ylabel(_upright_lines(ax, y), **_vertical_label(y))
    ax.tick_params(axis="x", which="both", labelsize=font())
    ax.tick_params(axis="y", which="both", labelsize=font("ytick"))
    ax.tick_params(color=MUTED)
    ax.xaxis.get_offset_text().set_fontsize(font())
    ax.yaxis.get_offset_text().set_fontsize(font("ytick"))
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(MUTED)
    ax.set_axisbelow(True)
    # Matplotlib spaces ticks for short numbers, and before a layout has narrowed the axes.
    count = max(int(inches_across(ax) / (0.8 * zoom())), 3)
    locator = ax.xaxis.get_major_locator()
    if isinstance(locator, AutoLocator):
        locator.set_params(nbins=count)
    elif isinstance(locator, LogLocator | SymmetricalLogLocator):
        locator.set_params(numticks=2 * count)
    if grid:
        ax.grid(True, axis=grid, color=FAINT, linewidth=0.7)


def heading(ax: Axes, subject: str, *details: str) -> None:
    """Set the title. Its short form is the `subject` up to any colon, comma or bracket."""
    preferred, size = preferences(ax), font("title")
    if preferred.title is not None:
        lines = preferred.title.splitlines()
    elif preferred.short_title:
        lines = re.split(r": |, | \(", subject)[:1]
    else:
        lines = [subject, *details]
    text = "\n".join(_wrapped(part, _characters(ax, size)) for part in lines if part)
    ax.set_title(text, fontsize=size, **LITERAL)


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
    resize(ax, width, max(1.7 + inches_each * len(names), 2.6) * max(zoom(), 1))


def legend(ax: Axes, extra: Sequence[Artist] = (), headroom: float | None = None) -> None:
    """A key to all that has a label, even one that begins with an underscore.

    It goes under the axes. Given `headroom`, it goes inside where it would squeeze a figure that
    cannot grow, and that share of its height is cleared above the data.
    """
    drawn: list[Any] = [*ax.lines, *ax.patches, *ax.collections, *ax.containers, *extra]
    handles = [item for item in drawn if not _UNLABELLED.fullmatch(item.get_label() or "")]
    # Lines of reference are drawn in ink, and come after the series.
    handles.sort(key=lambda item: isinstance(item, Line2D) and item.get_color() is INK)
    where, previous = preferences(ax).legend, ax.get_legend()
    if previous is not None and not where:
        previous.remove()
    if not handles or not where:
        return
    names = [shortened(handle.get_label(), 2 * _LONGEST_NAME) for handle in handles]
    # A key that is wider than its axes and their margins would squeeze them.
    room = _characters(ax, font("key")) + (12 if ax.child_axes else 1)
    counts = [count for count in (2, 3, 4) if count <= len(names)]
    columns = max((count for count in counts if _key_width(names, count) <= room), default=1)
    texts = [_wrapped(name, room - 6) for name in names]
    row_inches = 0.19 * font("key") / 9
    inches = row_inches * np.ceil(sum(text.count("\n") + 1 for text in texts) / columns)

    if where is True and (headroom is None or _has_room_below(ax, inches)):
        where = "below"
    elif where is True and headroom:
        where = "upper right"
        _clear_the_top(ax, headroom * inches * columns)
    elif where is True:
        where = "best"

    if where == "below":
        look = _key_below(ax, columns)
        rows_added = (len(names) if previous is None else 1) / columns
        resize(ax, height=ax.figure.figure.get_figheight() + row_inches * rows_added)
        ax.yaxis.label.set_text(_upright_lines(ax, ax.get_ylabel().replace("\n", " "), inches))
    else:
        # The frame keeps the key's markers from being read as data.
        look = KEY_INSIDE | {"loc": where, "edgecolor": "#cccccc", "handletextpad": 0.4}
        texts = [_wrapped(name, room - 12) for name in names]
    key = ax.legend(handles, ["?"] * len(handles), fontsize=font("key"), handlelength=2.6, **look)
    key.set_in_layout(where == "below")
    for text, words in zip(key.get_texts(), texts, strict=True):
        text.set(text=words, **LITERAL)
    for handle in key.get_lines():  # A crowded plot's markers are too faint to serve as a key.
        handle.set(markersize=max(handle.get_markersize(), 5), alpha=1)


def _has_room_below(ax: Axes, inches: float) -> bool:
    height = _cell(ax)[1]
    spare = max(_MOST_KEY_SHARE * height, height - _FEW_INCHES)
    return isinstance(ax.figure, Sheet) or inches <= spare


def _key_below(ax: Axes, columns: int) -> Look:
    ticks = 12 + 12 * zoom()
    x_label = 1.2 * font("label") * (1 + ax.get_xlabel().count("\n"))
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": _shifted(ax, y=-ticks - x_label if ax.axison else -ticks / 2),
        "borderaxespad": 0,
        "frameon": False,
        "ncols": columns,
        "columnspacing": 1.2,
    }


def remark(ax: Axes, text: str, at: tuple[float, float], **keywords: Any) -> None:
    """Small text just to the right of a point."""
    defaults: Look = {"xytext": (7, 0), "va": "center", "color": INK, "fontsize": font()} | LITERAL
    ax.annotate(plain(text), at, textcoords="offset points", **(defaults | keywords))


def colour_bar(ax: Axes, image: ScalarMappable, text: str, **keywords: Any) -> None:
    """A scale beside the axes, as tall as they are."""
    beside = ax.inset_axes((1, 0, 0.04, 1), transform=_shifted(ax, x=8))
    bar = ax.figure.colorbar(image, cax=beside, **keywords)
    bar.set_label(plain(text), **_vertical_label(text))
    beside.tick_params(labelsize=font("ytick"))
    beside.spines[:].set_visible(False)


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """A name that would crowd out the plot loses its middle."""
    name = plain(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def inches_across(ax: Axes) -> float:
    """About how wide the axes will be, once their labels and any colour bar have made room."""
    if ax.get_subplotspec() is None:
        return _cell(ax)[0]
    margins = 1.5 if ax.child_axes else 0.6
    return _cell(ax)[0] - _width_of_names(ax) - zoom() * margins


def _cell(ax: Axes) -> Floats:
    """The width and height in inches that the axes and their labels may fill."""
    whole = np.array(ax.figure.bbox.size) / ax.figure.dpi
    if (spec := ax.get_subplotspec()) is None:
        return ax.get_position().size * whole
    return spec.get_position(ax.figure.figure).size * whole / _SUBPLOT_SHARE


def _clear_the_top(ax: Axes, inches: float) -> None:
    margins = zoom() * (0.8 + 0.18 * ax.get_title().count("\n"))
    share = min((inches + 0.1) / max(_cell(ax)[1] - margins, inches), 0.55)
    scale = ax.yaxis.get_transform()
    low, high = scale.transform(np.array(ax.get_ylim()))
    ax.set_ylim(*scale.inverted().transform(np.array([low, low + (high - low) / (1 - share)])))


def _upright_lines(ax: Axes, text: str, key_inches: float = 0) -> str:
    """A y label, in as many lines as the height of the axes asks for."""
    inches = _cell(ax)[1] - 0.5 * zoom() - key_inches
    return _wrapped(text, max(int(inches / (font("label") * _CHARACTER_WIDTH)), 14))


def _vertical_label(text: str) -> Look:
    """A single letter stays upright, since a V on its side reads as an arrowhead."""
    upright = {"rotation": 0, "labelpad": 8} if len(text) == 1 else {}
    return {"fontsize": font("label")} | upright | LITERAL


def _shifted(ax: Axes, x: float = 0, y: float = 0) -> Transform:
    return offset_copy(ax.transAxes, ax.figure.figure, x, y, units="points")


def _key_width(names: list[str], columns: int) -> int:
    parts = np.array_split(list(map(len, names)), columns)
    return sum(part.max(initial=0) + 8 for part in parts)


def _width_of_names(ax: Axes) -> float:
    """About how many inches the names along the y axis take."""
    names = [text.get_text() for text in ax.get_yticklabels() if not text.get_parse_math()]
    return max(map(len, names), default=0) * font("ytick") * _CHARACTER_WIDTH


def _characters(ax: Axes, size: float) -> int:
    """About how many characters fit in a line that is centred on the axes."""
    fewest = 13 if preferences(ax).has_neighbour else 30
    return max(int(inches_across(ax) / (size * _CHARACTER_WIDTH)), fewest)


def _wrapped(text: str, room: int) -> str:
    text = plain(text)
    for mark in "(/":
        before, found, after = text.rpartition(f" {mark}")
        if len(text) > room and found and max(len(before), len(after) + 1) <= room:
            return f"{before}\n{mark}{after}"
    return textwrap.fill(text, room, break_on_hyphens=False)
