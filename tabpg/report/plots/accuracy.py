"""Estimates against the truth, and how their error falls as the sample grows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogFormatter

from tabpg.arrays import Floats, one_of, whole
from tabpg.errors import TabpgError
from tabpg.estimators.problem import Problem
from tabpg.exact.solution import largest
from tabpg.exact_moments.figures import norm
from tabpg.exact_moments.result import Moments
from tabpg.report import style
from tabpg.report.assessments import Rows, bias_norm, has_yardstick, total_variance, undersampled
from tabpg.report.plots.resampling import Resampler
from tabpg.report.series import Colours, Pen, pens
from tabpg.report.wording import target_word
from tabpg.studies.assessment import Assessment

MOST_NAMED, MOST_DRAWN = 8, 5000
REPEATS = 40


class _Plotted(NamedTuple):
    name: str
    pen: Pen
    target: Floats
    mean: Floats
    reach: Floats | None = None


class _MinorPercent(LogFormatter):
    """Labels the minor ticks that Matplotlib would, on an axis of less than a decade."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:,g}%"


def estimates(ax: Axes, rows: Rows, colours: Colours = None) -> None:
    """Each sample's mean, with two standard errors."""
    series = []
    for row, pen in zip(rows, pens(ax, [row.name for row in rows], colours), strict=True):
        name = f"{row.name} (sample too small)" if row.missed_events else row.name
        reach = None if row.stderr is None else 2 * row.stderr
        series.append(_Plotted(name, pen, row.target, row.mean, reach))
    fewest, most = min(row.n for row in rows), max(row.n for row in rows)
    n = f"{fewest:,} to {most:,}" if fewest < most else f"{most:,}"
    target = target_word(row.target_name for row in rows)
    _against_truth(ax, rows[0].sample.problem, series, f"mean of {n} estimates", target)


def expected(ax: Axes, moments: Moments, colours: Colours = None) -> None:
    """The exact mean, so that any distance from the truth is bias."""
    (pen,) = pens(ax, [moments.name], colours)
    series = [_Plotted(moments.name, pen, moments.target, moments.mean)]
    target = target_word([moments.estimator.target_name])
    _against_truth(ax, moments.problem, series, "exact mean", target)


def _against_truth(
    ax: Axes, problem: Problem, series: Sequence[_Plotted], what: str, target: str
) -> None:
    title = f"Estimates against the true {target}"
    if (size := problem.policy.size) > MOST_NAMED:
        shown = largest(np.max([abs(each.mean).ravel() for each in series], axis=0), MOST_DRAWN)
        _on_the_diagonal(ax, series, shown, target)
        each = "per parameter" if len(shown) == size else f"for the {len(shown):,} largest"
        style.label(ax, title, f"true {target} (a point {each})", what, problem.mdp)
    else:
        _by_parameter(ax, problem, series, target)
        what += "" if series[0].reach is None else " ± 2 standard errors"
        style.label(ax, title, what, "parameter", problem.mdp, grid="x")
    style.legend(ax, headroom=1 if size > MOST_NAMED else None)


def _by_parameter(ax: Axes, problem: Problem, series: Sequence[_Plotted], target: str) -> None:
    size, gap = problem.policy.size, 0.8 / len(series)
    for index, (name, pen, truth, mean, reach) in enumerate(series):
        y = np.arange(size) + gap * (index - (len(series) - 1) / 2)
        key = "" if index else f"true {target}"
        ax.vlines(truth.ravel(), y - gap / 2, y + gap / 2, color=style.INK, label=key, zorder=3)
        if reach is not None:
            ax.hlines(y, (mean - reach).ravel(), (mean + reach).ravel(), color=pen.colour)
        ax.plot(mean.ravel(), y, **pen.points, markersize=5, label=name)
    names = [problem.policy.parameter_name(index) for index in range(size)]
    style.name_rows(ax, names, min(0.25 + 0.1 * len(series), 5 / size))


def _on_the_diagonal(ax: Axes, series: Sequence[_Plotted], shown: list[int], target: str) -> None:
    crowded = len(shown) * len(series) > style.MOST_VECTOR_POINTS
    errors = [norm(each.mean - each.target) for each in series]
    # The noisiest go at the back, where they hide nothing.
    depths = 2 - np.argsort(np.argsort(errors)) / (2 * len(series))
    for index, (name, pen, truth, mean, _) in enumerate(series):
        ax.plot(
            truth.flat[shown],
            mean.flat[shown],
            **pen.points,
            markersize=3 if crowded else 4.5,
            markeredgewidth=0,
            alpha=0.75,
            rasterized=crowded,
            zorder=depths[index],
            label=name,
        )
    ends = [min(each.target.min() for each in series), max(each.target.max() for each in series)]
    ax.plot(ends, ends, color=style.INK, linewidth=0.9, zorder=3, label=f"true {target}")


def error(
    ax: Axes,
    rows: Rows,
    x: str = "estimates",
    sizes: Sequence[int] | None = None,
    repeats: int | None = None,
    colours: Colours = None,
) -> None:
    """Root mean squared error: a line from the moments, and markers from fresh samples."""
    by_steps = one_of(x, "x", ("estimates", "steps")) == "steps"
    affordable = min(max(min(row.n for row in rows) // 14, 4), REPEATS)
    repeats = affordable if repeats is None else whole(repeats, "repeats")
    relative = has_yardstick(rows)
    errors, headroom = [], 0.8  # Lines fall away from the key, and markers alone may not.
    for row, pen in zip(rows, pens(ax, [row.name for row in rows], colours), strict=True):
        counts = _default_sizes(row.n // repeats) if sizes is None else _given_sizes(sizes)
        unit = norm(row.target) / 100 if relative else 1.0
        each = max(row.steps, 1) / row.n if by_steps else 1.0
        resampler = Resampler.after(row.sample)
        sampled = [
            norm(np.array([norm(mean - row.target) for mean in resampler.means(count, repeats)]))
            for count in counts
        ]
        errors.append(np.array(sampled) / math.sqrt(repeats) / unit)
        ax.plot(each * np.array(counts), errors[-1], **pen.points, markersize=4.5)
        smooth = np.geomspace(counts[0], counts[-1], 100)
        # The line's own marker shows only in a key.
        look: style.Look = {"markersize": 4.5, "markevery": [], "label": _line_name(row)}
        line = _predicted_error(row, smooth) / unit
        if not np.isfinite(line).any():
            look["linestyle"], headroom = "none", 1.0
        ax.plot(each * smooth, line, **(pen.marked_line | look))
    ax.set_xscale("log")
    if any(sampled.any() for sampled in errors):
        ax.set_yscale("log", nonpositive="mask")
        # An error that is the same at every size, but for rounding, would leave the axis no height.
        low, high = ax.dataLim.minposy, ax.dataLim.ymax
        if high < 1.01 * low:
            ax.set_ylim(low / 3, high * 3)
    if relative:
        ax.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:,.9g}%"))
        ax.yaxis.set_minor_formatter(_MinorPercent())
    exact = "exact" if all(row.exact_variance is not None for row in rows) else "predicted"
    share = f" / |{target_word(row.target_name for row in rows)}|" if relative else ""
    style.label(
        ax,
        f"Gradient error: sampled (markers) and {exact} (lines)",
        "environment steps" if by_steps else "estimates in the sample",
        f"root mean squared error{share}",
        rows[0].sample.problem.mdp,
    )
    style.legend(ax, headroom=headroom)


def _line_name(row: Assessment) -> str:
    if math.isnan(bias_norm(row)):
        return f"{row.name} (no line: lost in rounding)"
    if row.exact_total_variance == math.inf:
        return f"{row.name} (no line: infinite variance)"
    if undersampled(row):
        return f"{row.name} (no line: sample too small)"
    if row.verdict == "consistent":
        return f"{row.name} (sampled line, with no batch bias)"
    return f"{row.name} (line from the sample)" if row.exact_variance is None else row.name


def _predicted_error(row: Assessment, counts: Floats) -> Floats:
    bias = bias_norm(row) if row.verdict == "biased" or row.hidden_by_rounding else 0.0
    return np.hypot(bias, np.sqrt(total_variance(row) / counts))


def _default_sizes(largest: int) -> list[int]:
    """Two to a decade, and in all about as many estimates as the first sample took."""
    halves = max(int(2 * math.log10(max(largest, 1))), 2)
    return [round(10 ** (half / 2)) for half in range(halves + 1)]


def _given_sizes(sizes: Sequence[int]) -> list[int]:
    if not np.iterable(sizes) or not (listed := list(sizes)):
        raise TabpgError(f"sizes is {sizes!r}; it must be a list, such as [10, 100, 1000].")
    return sorted(whole(size, "An entry of sizes") for size in listed)
