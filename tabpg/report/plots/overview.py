"""A row per estimator: where its estimates land, and what accuracy costs."""

import math

import numpy as np
from matplotlib.axes import Axes

from tabpg.arrays import whole
from tabpg.display import percent
from tabpg.exact_moments.figures import norm
from tabpg.report import style
from tabpg.report.assessments import Rows, bias_share, has_yardstick, total_variance, undersampled
from tabpg.report.plots.resampling import Resampler
from tabpg.report.series import Colours, pens
from tabpg.report.wording import readable, target_word
from tabpg.studies.assessment import Assessment

REPEATS = 100
_REMARK_INCHES, _NARROW_INCHES = 0.72, 1.2
_GOLDEN = (math.sqrt(5) - 1) / 2


def overview(
    ax: Axes,
    rows: Rows,
    batch: int | None = None,
    repeats: int | None = None,
    colours: Colours = None,
) -> None:
    """`spread` on the left and `cost` on the right, in the space that `ax` had."""
    longest = min(max(24, *(len(row.name) for row in rows)), 44)
    style.resize(ax, width=(7.2 + 0.12 * longest) * max(style.zoom(), 1))
    if spec := ax.get_subplotspec():
        halves = spec.subgridspec(1, 2, width_ratios=(3, 2), wspace=0.04)
        ax.set_subplotspec(halves[0])
        beside = ax.figure.add_subplot(halves[1])
    else:
        x, y, width, height = ax.get_position().bounds
        ax.set_position((x, y, 0.56 * width, height))
        beside = ax.figure.add_axes((x + 0.6 * width, y, 0.4 * width, height))
    left, right = style.preferences(ax), style.preferences(beside)
    left.has_neighbour = right.has_neighbour = True
    spread(ax, rows, batch, repeats, colours)
    # A title of the user's stands over the left panel, and leaves the right its own.
    right.short_title = left.short_title
    right.title = "" if left.title == "" else None
    beside.tick_params(labelleft=False)
    cost(beside, rows)
    beside.set_ylabel("")
    style.heading(beside, _cost_title(rows), "(less is better)")


def spread(
    ax: Axes,
    rows: Rows,
    batch: int | None = None,
    repeats: int | None = None,
    colours: Colours = None,
) -> None:
    """Fresh batch means, each reduced to its length along the target."""
    # Unless asked, the plot draws no more than the comparison did.
    fewest = min(row.n for row in rows)
    repeats = min(REPEATS, fewest) if repeats is None else whole(repeats, "repeats")
    affordable = 10 ** int(math.log10(max(fewest / repeats, 1)))
    batch = min(affordable, 100) if batch is None else whole(batch, "batch")
    problem, target = rows[0].sample.problem, target_word(row.target_name for row in rows)
    relative = has_yardstick(rows)
    noisiest = int(np.argmax(sum(row.variance for row in rows)))
    jitter = 0.56 * (np.arange(repeats) * _GOLDEN % 1 - 0.5)
    names = [row.name for row in rows]
    for index, (row, pen) in enumerate(zip(rows, pens(ax, names, colours), strict=True)):
        means = Resampler.after(row.sample).means(batch, repeats)
        if relative:
            size = norm(row.target)
            places = [np.vdot(mean / size, row.target / size) for mean in means]
        else:
            places = [(mean - row.target).flat[noisiest] for mean in means]
        ax.plot(places, index + jitter, **pen.points, markersize=3.6, alpha=0.6, mew=0)
    truth = float(relative)
    ax.axvline(truth, color=style.INK, linewidth=1.2)
    style.name_rows(ax, names, 0.42)
    ax.set_ylim(top=-1.0)
    left, right = ax.get_xlim()
    ax.set_xlim(left, max(right, truth + 0.75 * (truth - left)))  # Room for the remark.
    style.remark(
        ax, f"true {target} = 1" if relative else f"true {target}", (truth, -0.72), xytext=(4, 0)
    )
    if relative:
        along = f"component along the true {target}"
        _shade_wrong_way(ax)
    else:
        along = f"error in {style.shortened(problem.policy.parameter_name(noisiest))}"
    title = f"Each dot averages {batch:,} estimates" if batch > 1 else "Each dot is one estimate"
    if max(-left, right) > 1e5:  # Matplotlib's own multiplier would run into the label.
        ax.xaxis.set_major_formatter("{x:.3g}")
    style.label(ax, title, along, "estimator", problem.mdp, grid="x")
    ax.locator_params(
        axis="x",
        nbins=max(int(style.inches_across(ax) / (0.4 * style.zoom())), 4),
        steps=[1, 2, 5, 10],
    )


def cost(ax: Axes, rows: Rows, colours: Colours = None) -> None:
    """The environment steps that a 10% error needs, or the variance where the target is 0."""
    relative = has_yardstick(rows)
    values = [np.ceil(row.steps_needed) if relative else total_variance(row) for row in rows]
    shown = [value for value in values if 0 < value < math.inf] or [1.0, 100.0]
    low, high = math.log10(min(shown)), math.log10(max(shown))
    left = 10.0 ** math.floor(low - 0.3)
    names, zoom, decades = [row.name for row in rows], style.zoom(), high - math.log10(left)
    style.name_rows(ax, names, 0.42)
    inches = style.inches_across(ax) / zoom
    for_remarks = _REMARK_INCHES / max(inches, 1.25 * _REMARK_INCHES)
    spare = max(0.45 * decades + 0.4, decades * for_remarks / (1 - for_remarks))
    ax.set(xscale="log", xlim=(left, 10 ** (high + spare)))
    for index, pen in enumerate(pens(ax, names, colours)):
        row, value = rows[index], values[index]
        drawn = 0 < value < math.inf
        if drawn:
            ax.hlines(index, left, value, color=pen.colour, linewidth=2)
            ax.plot(value, index, **pen.points, markersize=7)
        if value == math.inf:
            text = "never" if relative else "infinite"
        else:
            text = "unknown" if math.isnan(value) else readable(value)
        place = (value if drawn else left, index)
        if flaw := _caveat(row):
            flaw = flaw.replace("infinite", "∞") if inches < _NARROW_INCHES else flaw
            style.remark(
                ax, flaw, place, xytext=(7, -6 * zoom), color=style.MUTED, fontsize=8 * zoom
            )
        style.remark(ax, text, place, xytext=(7, 4 * zoom if flaw else 0))
    ax.set_ylim(top=-1.0)
    ax.minorticks_off()
    x = "environment steps" if relative else "total variance of one estimate"
    style.label(ax, _cost_title(rows), x, "estimator", rows[0].sample.problem.mdp, grid="x")
    if inches < _NARROW_INCHES:
        ax.locator_params(axis="x", numticks=2)


def _shade_wrong_way(ax: Axes) -> None:
    left, right = ax.get_xlim()
    if left < 0:
        ax.axvspan(left, 0, color="#f3f3f3", linewidth=0, zorder=0)
        ax.set_xlim(left, right)
    if -left > 0.25 * (right - left):
        style.remark(ax, "wrong way", (0, -0.72), xytext=(-4, 0), ha="right", color=style.MUTED)


def _cost_title(rows: Rows) -> str:
    if any(row.yardstick.is_lost for row in rows):
        return "Variance, since the truth is lost"
    return "What a 10% error costs" if has_yardstick(rows) else "Variance, since the truth is 0"


def _caveat(row: Assessment) -> str:
    if row.exact_total_variance == math.inf:
        return "infinite variance"
    if row.verdict == "biased":
        share = bias_share(row)
        return "biased" if share is None else f"{percent(share)} bias"
    if row.hidden_by_rounding:
        return "lost in rounding"
    if undersampled(row):
        return "sample too small"
    if row.verdict == "consistent":
        return "if its batch is large"
    return "sampled" if row.exact_variance is None else ""
