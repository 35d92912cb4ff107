"""Bias against variance, and where variance comes from."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, PercentFormatter

from tabpg.errors import TooLargeError
from tabpg.estimators.base import NotExactError
from tabpg.exact_moments.figures import norm
from tabpg.exact_moments.result import Moments
from tabpg.exact_moments.sources import Sources
from tabpg.report import style
from tabpg.report.assessments import Rows, bias_norm, has_yardstick, total_variance, undersampled
from tabpg.report.series import Colours, pens
from tabpg.report.wording import readable, target_word
from tabpg.studies.assessment import Assessment
from tabpg.studies.tuning import BestLambda

_SOURCES = {"start": "start state", "actions": "actions", "transitions": "transitions and rewards"}
_HATCHES = ("..", "", "///")


def bias_variance(ax: Axes, rows: Rows, colours: Colours = None) -> None:
    """A point per estimator. Where the bias is not exact, a hollow marker shows the sample's."""
    relative = has_yardstick(rows)
    variances = [total_variance(row) for row in rows]
    biases = []
    names = [row.name for row in rows]
    for row, variance, pen in zip(rows, variances, pens(ax, names, colours), strict=True):
        unit = norm(row.target) / 100 if relative else 1.0
        biases.append(bias_norm(row) / unit)
        look: style.Look = pen.points | {"markersize": 8, "alpha": 0.85, "zorder": 3}
        if row.bias is None:
            look["markerfacecolor"] = "none"
        ax.plot(variance, biases[-1], **look, label=row.name + _qualifier(row))
    # A variance that is all rounding is drawn at 0, and must not stretch the axis.
    finite = [variance for variance in variances if variance < math.inf]
    shown = [variance for variance in finite if variance > 1e-20 * max(finite)] or [1.0]
    zeros = any(variance < min(shown) for variance in finite)
    least, most = min(shown) / 4, max(shown) * 4
    if zeros:
        least = 10.0 ** math.floor(math.log10(least))
        ax.set_xscale("symlog", linthresh=least, linscale=max(math.log10(most / least) / 6, 1))
    else:
        ax.set_xscale("log")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    top = 1.15 * np.nanmax([*biases, 11 if relative else 0]) or 1.0
    ax.set(xlim=(-0.3 * least if zeros else least, most), ylim=(-0.06 * top, top))
    target = target_word(row.target_name for row in rows)
    if relative:
        ax.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:,g}%"))
        if target != "target" and top < 40:
            _reach_of_batches(ax, norm(rows[0].target), least, most)
    y = f"|bias| / |{target}|" if relative else "|bias|"
    model = rows[0].sample.problem.mdp
    style.label(ax, "Bias against variance", "total variance of one estimate", y, model)
    style.legend(ax, headroom=1)


def _qualifier(row: Assessment) -> str:
    if math.isnan(bias_norm(row)):
        return " (not drawn: lost in rounding)"
    if undersampled(row):
        return " (not drawn: sample too small)"
    if row.verdict == "consistent":
        return " (consistent; at its sample's error)"
    if row.moments is None:
        return " (sampled)"
    if row.exact_variance is None:
        return " (variance sampled)"
    return " (infinite variance)" if math.isinf(total_variance(row)) else ""


def _reach_of_batches(ax: Axes, size: float, least: float, most: float) -> None:
    """Under each curve, the mean of n estimates has an error of at most 10%."""
    allowed = 2 * math.log10(0.1 * size)
    first, last = (math.log10(end) - allowed for end in (least * 2, most / 2))
    powers = range(max(math.ceil(first), 0), math.floor(last) + 1)
    angles = np.linspace(0.002, np.pi / 2, 300)
    for power in powers[:: len(powers) // 5 + 1]:
        edge = 10 ** (allowed + power)
        key = "10% error with n estimates" if power == powers[0] else ""
        ax.plot(edge * np.sin(angles) ** 2, 10 * np.cos(angles), color="#aaaaaa", lw=0.8, label=key)
        text = f"n = {10**power:,}" if power < 5 else f"n = 1e{power}"
        look: style.Look = {"rotation": 90, "ha": "left", "va": "bottom", "color": style.MUTED}
        style.remark(ax, text, (edge, 1.0), xytext=(2, 0), **look)


def sources(ax: Axes, rows: Rows) -> None:
    """Each estimator's variance, as shares due to the start, the actions and the transitions."""
    splits = [_split(row) for row in rows]
    if not any(splits):
        raise NotExactError(
            "No estimator's variance has an exact split here. That needs a tabular model that is "
            "not too large, and an estimator such as reinforce or gae."
        )
    _stack(ax, [row.name for row in rows], splits)
    style.heading(ax, "Sources of variance", rows[0].sample.problem.mdp.title)


def sources_of_one(ax: Axes, subject: Moments | Sources) -> None:
    split = subject if isinstance(subject, Sources) else subject.sources
    _stack(ax, [""], [split])
    ax.set_ylabel("")
    style.heading(ax, "Sources of variance", split.title)


def _split(row: Assessment) -> Sources | None:
    if row.moments is None or row.exact_variance is None:
        return None
    try:
        return row.moments.sources
    except (NotExactError, TooLargeError):
        return None


def _stack(ax: Axes, names: Sequence[str], splits: Sequence[Sources | None]) -> None:
    looks: list[style.Look] = [
        {"facecolor": style.colour(index), "hatch": hatch, "edgecolor": "white", "linewidth": 0}
        for index, hatch in zip((2, 0, 4), _HATCHES, strict=True)
    ]
    for index, split in enumerate(splits):
        parts = np.array([getattr(split, key).sum() if split else 0.0 for key in _SOURCES])
        total = float(parts.sum())
        if not 0 < total < math.inf:
            why = "infinite variance" if total else "no variance"
            style.remark(ax, why if split else "no exact split", (0, index), color=style.MUTED)
            continue
        for look, end, share in zip(looks, parts.cumsum() / total, parts / total, strict=True):
            ax.barh(index, share, 0.62, end - share, **look)
        style.remark(ax, readable(total), (1, index), xytext=(5, 0))
    style.name_rows(ax, names)
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    style.label_axes(ax, "share of the total variance (at right)", "estimator", grid=None)
    keys = zip(looks, _SOURCES.values(), strict=True)
    style.legend(ax, [Patch(**look, label=name) for look, name in keys])


def against_lambda(ax: Axes, best: BestLambda) -> None:
    curves = {
        "mean squared error": best.errors,
        "squared bias": best.squared_bias,
        "variance of the mean": best.variance / best.batch,
    }
    for index, (name, curve) in enumerate(curves.items()):
        ax.plot(best.lams, curve, **style.points(index) | style.line(index), ms=3.5, label=name)
    ax.axvline(best.lam, color=style.INK, linewidth=0.9, label=f"best λ = {best.lam:.3g}")
    finite = best.errors[np.isfinite(best.errors)]
    if finite.max() > 30 * best.mse > 0:
        ax.set(yscale="log", ylim=(best.mse / 30, 2 * finite.max()))
    title = f"GAE's error in a batch of {best.batch:,}"
    style.label(ax, title, "λ", "exact squared error", best.mdp)
    style.legend(ax)
