"""Arrows for the true gradient and for an estimator's mean, with ellipses for its noise."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse, Patch

from tabpg.arrays import Floats, whole
from tabpg.errors import TooLargeError
from tabpg.estimators.base import Estimator, NotExactError
from tabpg.estimators.problem import Problem
from tabpg.estimators.specs import as_estimator
from tabpg.report import style
from tabpg.report.plots.resampling import Resampler
from tabpg.report.wording import readable
from tabpg.verbs.routing import exact_moments

# Moments are found at every arrow, so exact ones must be small and quick.
MOST_EXACT_PARAMETERS, EXACT_SECONDS = 200, 0.2
SAMPLED_BATCH, SAMPLED_REPEATS = 64, 48


class Arrows(NamedTuple):
    """Whose updates to draw, under what name, and how many estimates an ellipse stands for."""

    estimator: Estimator
    name: str
    batch: int | None

    @classmethod
    def of(cls, given: object, name: str | None, batch: int | None) -> Self | None:
        batch = None if batch is None else whole(batch, "batch")
        if given is None:
            return None
        estimator = as_estimator(given)
        return cls(estimator, name or estimator.spec, batch)


class ArrowGrid(NamedTuple):
    """The (k, 2) places of the arrows, the true gradient at each, and the size of a cell."""

    places: Floats
    gradients: Floats
    cell: Floats


class StepMoments(NamedTuple):
    """The mean and covariance of one estimate, in the two parameters that are drawn."""

    mean: Floats
    covariance: Floats
    exact_mean: bool
    exact_covariance: bool


def update_at(problem: Problem, estimator: Estimator, pair: list[int], seed: int) -> StepMoments:
    mean = None
    with suppress(NotExactError, TooLargeError):
        exact = exact_moments(problem, estimator)
        mean = exact.mean.ravel()[pair]
        if problem.policy.size <= MOST_EXACT_PARAMETERS and exact.variance_cost <= EXACT_SECONDS:
            covariance = exact.covariance[np.ix_(pair, pair)]
            return StepMoments(mean, covariance, exact_mean=True, exact_covariance=True)
    means = Resampler(problem, estimator, seed * SAMPLED_REPEATS)
    draws = np.array([each.ravel()[pair] for each in means.means(SAMPLED_BATCH, SAMPLED_REPEATS)])
    return StepMoments(
        draws.mean(axis=0) if mean is None else mean,
        SAMPLED_BATCH * np.cov(draws.T),
        exact_mean=mean is not None,
        exact_covariance=False,
    )


def draw_gradients(ax: Axes, field: ArrowGrid) -> list[Artist]:
    """Each arrow fills its `cell` of the plane, so it shows a direction only."""
    places, gradients, cell = field
    _arrows(ax, places, gradients * _scales(cell, gradients)[:, None], style.INK, 0.005)
    return [_arrow_key(style.INK, "direction of the true gradient", 1.2)]


def draw_updates(
    ax: Axes, field: ArrowGrid, updates: Sequence[StepMoments], arrows: Arrows
) -> list[Artist]:
    """At each place, both arrows and the ellipse share a scale, so they compare truly."""
    places, gradients, cell = field
    means = np.array([update.mean for update in updates])
    scales = np.minimum(_scales(cell, gradients, math.inf), _scales(cell, means, math.inf))
    scales[np.isinf(scales)] = 0
    spreads = {
        index: scale * scale * update.covariance
        for index, (scale, update) in enumerate(zip(scales, updates, strict=True))
        if scale and np.isfinite(update.covariance).all()
    }
    batch = arrows.batch or _fitting_batch(list(spreads.values()), cell)
    tips, colour = means * scales[:, None], style.colour(1)
    look: style.Look = {"facecolor": (colour, 0.18), "edgecolor": colour, "linewidth": 0.9}
    for index, spread in spreads.items():
        variances, axes = np.linalg.eigh(spread / batch)
        width, height = 2 * np.sqrt(np.maximum(variances, 0))
        angle = math.degrees(math.atan2(axes[1, 0], axes[0, 0]))
        centre = places[index] + tips[index]
        ax.add_artist(Ellipse(tuple(centre), width, height, angle=angle, zorder=3, **look))
    _arrows(ax, places, tips, colour, 0.009)
    _arrows(ax, places, gradients * scales[:, None], style.INK, 0.0035)
    mean, noise = f"mean of {arrows.name}", f"1 standard deviation in a batch of {readable(batch)}"
    if not all(update.exact_mean for update in updates):
        mean += " (sampled)"
    if not all(update.exact_covariance for update in updates):
        noise += " (sampled)"
    return [
        _arrow_key(style.INK, "true gradient", 1.0),
        _arrow_key(colour, mean, 2.6),
        Patch(**look, label=noise),
    ]


def _scales(cell: Floats, vectors: Floats, of_zero: float = 0.0) -> Floats:
    """The factors that make each vector half a cell long."""
    lengths = np.hypot(*(vectors / cell).T)
    return np.divide(0.5, lengths, out=np.full(len(lengths), of_zero), where=lengths > 1e-300)


def _fitting_batch(spreads: Sequence[Floats], cell: Floats) -> int:
    """The least power of ten at which nine in ten ellipses stay within their cells."""
    sizes = [(np.diag(spread) / (0.5 * cell) ** 2).sum() for spread in spreads] or [1.0]
    return int(10 ** math.ceil(math.log10(max(np.quantile(sizes, 0.9), 1.0))))


def _arrows(ax: Axes, places: Floats, vectors: Floats, colour: str, width: float) -> None:
    look: style.Look = {"angles": "xy", "scale_units": "xy", "scale": 1, "zorder": 4}
    look |= {"headwidth": 3.4, "headlength": 3.6, "headaxislength": 3.2}
    ax.quiver(*places.T, *vectors.T, color=colour, width=width, **look)


def _arrow_key(colour: str, name: str, width: float) -> Line2D:
    return Line2D([], [], color=colour, linewidth=width, label=name)
