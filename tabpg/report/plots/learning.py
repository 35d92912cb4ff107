"""Learning curves, of a training or of the user's own numbers, and where the seeds end."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from tabpg.arrays import Floats, flag, floats, fraction, one_of
from tabpg.errors import TabpgError
from tabpg.report import style
from tabpg.report.plots import overlays
from tabpg.report.plots.options import draw
from tabpg.report.plots.overlays import Entry, Seeds
from tabpg.report.series import Colours
from tabpg.training.result import Training

_Y_LABELS = {
    "J": "exact J",
    "gap": "gap to the best J with the state visible",
    "regularised_gap": "gap in J with its entropy bonus",
    "gradient_norm": "norm of the true gradient",
    "bias": "norm of the exact bias",
    "variance": "exact total variance of one estimate",
}
_X_LABELS = {"updates": "updates", "steps": "environment steps"}
_OPTIMUM = "best J with the state visible"
_SCALES = ("linear", "log", "symlog")
_MARKERS = 8


@dataclass(frozen=True)
class _Runs:
    """`x` and `y` are (seeds, records). A run that has diverged has nan for `y`."""

    x: Floats
    y: Floats
    entry: Entry
    x_label: str | None
    y_label: str | None
    first_seed: int = 0


def curve(
    attribute: str,
    ax: Axes,
    training: Training,
    x: str = "updates",
    label: str | None = None,
    band: float | None = None,
    seeds: Seeds = False,
    optimum: bool = False,
    xscale: str | None = None,
    yscale: str | None = None,
    colours: Colours = None,
) -> None:
    """The median over the seeds, with a band or with single seeds."""
    x, table = one_of(x, "x", _X_LABELS), _records(training, attribute)
    if flag(optimum, "optimum") and attribute != "J":
        raise TabpgError("optimum=True draws a line at the best J, so it needs kind='J'.")
    if x == "steps" and not training.steps.any():
        raise TabpgError(f"This run of {training.name} took no environment steps. Use x='updates'.")
    along = np.broadcast_to(getattr(training, x), table.shape).astype(float)
    entry = Entry.of(training, label, shows=f"{attribute} against {x}", subject="Learning")
    runs = _Runs(along, table, entry, _X_LABELS[x], _y_label(ax, attribute), training.seed)
    middle = _draw_runs(ax, runs, band, seeds, xscale, yscale, colours)
    if optimum:
        _mark_optimum(ax, training, upright=False)
    chosen = any(entry.chose_yscale for entry in overlays.entries(ax).values())
    wide = middle.size and middle.min() > 0 and middle.max() > 20 * middle.min()
    if attribute != "J" and wide and not chosen:
        ax.set_yscale("log")
    style.legend(ax, headroom=0)


def plot_curves(x: ArrayLike, y: ArrayLike, ax: Axes | None = None, **options: object) -> Axes:
    """Draw your own curves as `train`'s are drawn, alone or on the same axes as those.

    Args:
        x: (points,), or (runs, points) if each run has its own.
        y: (points,) for one curve, or (runs, points) for a median with a band. nan is left out.
        ax: the Matplotlib axes to draw on. By default they are new.
        **options: `label` names the curve, and `xlabel` and `ylabel` the axes. The others are a
            learning curve's: `band`, `seeds`, `xscale`, `yscale`, `colours`, `title`, `legend`.

    >>> t = np.arange(1, 101)
    >>> ax = tabpg.plot_curves(t, 1 / t, label="1 / t", xscale="log", yscale="log")
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['1 / t']
    """
    along, table = floats(x, "x"), np.atleast_2d(floats(y, "y", finite=False))
    if table.ndim > 2 or not table.size or along.shape not in (table.shape, table.shape[1:]):
        raise TabpgError(
            f"x has shape {along.shape} and y has {np.shape(y)}. Give y as (points,) or "
            "(runs, points), and x as (points,) or with the shape of y."
        )
    return draw(_own, "curves", (np.broadcast_to(along, table.shape), table), ax, options)


def _own(
    ax: Axes,
    points: tuple[Floats, Floats],
    label: str = "",
    xlabel: str | None = None,
    ylabel: str | None = None,
    band: float | None = None,
    seeds: Seeds = False,
    xscale: str | None = None,
    yscale: str | None = None,
    colours: Colours = None,
) -> None:
    x, y = points
    _draw_runs(
        ax, _Runs(x, y, Entry(str(label)), xlabel, ylabel), band, seeds, xscale, yscale, colours
    )
    style.legend(ax, headroom=0)


def _draw_runs(
    ax: Axes,
    runs: _Runs,
    band: float | None,
    seeds: Seeds,
    xscale: str | None,
    yscale: str | None,
    colours: Colours,
) -> Floats:
    """Returns the median that was drawn."""
    count = len(runs.y)
    single = overlays.chosen_rows(seeds, count, runs.first_seed)
    if band is None:
        band = 0.0 if single else 0.8
    band, pen = fraction(band, "band"), overlays.pen_for(ax, runs.entry, colours)
    _set_scale(ax, "x", xscale, runs.x)
    _set_scale(ax, "y", yscale, runs.y)

    # A logarithmic axis has no place for update 0, and a record with no run left is not drawn.
    missing = np.isnan(runs.y) | ((runs.x <= 0) & (ax.get_xscale() == "log"))
    kept = ~missing.all(axis=0)
    x, y = (np.where(missing, np.nan, table)[:, kept] for table in (runs.x, runs.y))
    if not kept.any():
        raise TabpgError("No point of this curve has a value, so there is nothing to draw.")
    along = np.nanmedian(x, axis=0)
    low, middle, high = _quantiles(y, [(1 - band) / 2, 0.5, (1 + band) / 2])
    marked = _marked(ax.xaxis.get_transform().transform(along), pen.index)
    (line,) = ax.plot(along, middle, **pen.marked_line, markersize=4, markevery=marked, zorder=3)

    shown = []
    if band and (low != high).any():
        ax.fill_between(along, low, high, color=pen.colour, alpha=0.16, linewidth=0)
        shown.append(f"middle {band:.0%} of {count:,} seeds")
    if single:
        paths = [np.column_stack([x[row], y[row]]) for row in single]
        opacity = overlays.faintness(len(single))
        ax.add_collection(LineCollection(paths, colors=pen.colour, linewidths=0.6, alpha=opacity))
        ax.autoscale_view()
        some = "each" if len(single) == count else f"{len(single):,}"
        shown.append(f"{some} of {count:,} seeds")
    method = " and ".join(["median", *shown]) if shown else ""
    style.label_axes(ax, runs.x_label, runs.y_label)
    entry = replace(runs.entry, method=method, chose_yscale=yscale is not None)
    if (is_infinite := np.isinf(middle)).any():
        where = "infinite" if is_infinite.all() else "infinite where not drawn"
        entry = replace(entry, remark=f"{entry.remark} ({where})")
    overlays.add(ax, line, entry)
    return middle


def final(
    ax: Axes,
    training: Training,
    of: str = "J",
    label: str | None = None,
    optimum: bool = False,
    xscale: str | None = None,
    colours: Colours = None,
) -> None:
    """A dot per seed: its last J or gap, and the share of the seeds that did at least as well.

    A run that diverged counts as worse than any other, so it keeps the curve below 100%.
    """
    ends = _records(training, one_of(of, "of", ("J", "gap")))[:, -1]
    if flag(optimum, "optimum") and of != "J":
        raise TabpgError("optimum=True draws a line at the best J, so it needs of='J'.")
    ends = np.sort(ends[np.isfinite(ends)])
    best_first = ends[::-1] if of == "J" else ends
    shares = np.arange(1, len(ends) + 1) / training.seeds
    entry = Entry.of(training, label, shows=f"the final {of}", subject="Final results")
    pen = overlays.pen_for(ax, entry, colours)
    _set_scale(ax, "x", xscale, ends)
    # The line rises from 0 at the best seed, where it has no dot.
    (line,) = ax.plot(
        np.append(best_first[:1], best_first),
        np.append(np.zeros_like(shares[:1]), shares),
        **pen.marked_line,
        drawstyle="steps-post",
        markevery=slice(1, None),
        markersize=4 if training.seeds <= 40 else 2.5,
    )
    if optimum:
        _mark_optimum(ax, training, upright=True)
    ax.set_ylim(-0.03, 1.03)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.label_axes(ax, f"final {_y_label(ax, of)}", "seeds at least this good")
    overlays.add(ax, line, replace(entry, method="a dot for each seed"))
    style.legend(ax, headroom=0)


def _y_label(ax: Axes, attribute: str) -> str:
    if attribute == "gap" and style.preferences(ax).short_title:
        return "optimality gap"
    return _Y_LABELS[attribute]


def _records(training: Training, attribute: str) -> Floats:
    table = getattr(training, attribute)
    if table is None:
        needed = "an entropy bonus" if attribute == "regularised_gap" else "moments=True"
        raise TabpgError(f"This run did not record the {attribute}. Train with {needed}.")
    if np.isnan(table).all():
        raise TabpgError(f"The {attribute} is unknown for this run, as its notes explain. Plot J.")
    return table


def _set_scale(ax: Axes, axis: str, scale: str | None, values: Floats) -> None:
    if scale is None:
        return
    one_of(scale, f"{axis}scale", _SCALES)
    if scale == "log" and values.size and not (values > 0).any():
        raise TabpgError(
            f"{axis}scale is 'log', but no value on that axis is positive. Use 'symlog', or plot "
            "the gap."
        )
    ax.set(**{f"{axis}scale": scale})


def _mark_optimum(ax: Axes, training: Training, upright: bool) -> None:
    if _OPTIMUM not in [line.get_label() for line in ax.lines]:
        rule = ax.axvline if upright else ax.axhline
        rule(training.optimum, color=style.INK, linewidth=0.9, label=_OPTIMUM)


def _quantiles(table: Floats, shares: list[float]) -> Floats:
    """Between finite figures they are interpolated, which an infinite one would spoil."""
    if np.isinf(table).any():
        return np.nanquantile(table, shares, axis=0, method="nearest")
    return np.nanquantile(table, shares, axis=0)


def _marked(places: Floats, index: int) -> list[int]:
    """A few evenly spaced markers, staggered so that curves which coincide can all be seen."""
    offset = index * 0.382 % 1
    wanted = places.min() + np.ptp(places) * (np.arange(_MARKERS) + offset) / _MARKERS
    return np.unique(abs(places - wanted[:, None]).argmin(axis=1)).tolist()
