"""The plots of estimators, alone or side by side."""

from typing import Any

from matplotlib.axes import Axes

from tabpg.report import overview_plots
from tabpg.report.kinds import Kinds, draw
from tabpg.studies.comparison import Comparison

_OF_ROWS: Kinds = {
    "overview": overview_plots.overview,
    "spread": overview_plots.spread,
    "cost": overview_plots.cost,
}


def plot_comparison(comparison: Comparison, ax: Axes | None = None, **options: Any) -> Axes:
    return draw(_OF_ROWS, comparison.estimators, ax, options)
