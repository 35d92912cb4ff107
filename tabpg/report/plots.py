"""The one way in to every result's plots."""

from typing import Any

from matplotlib.axes import Axes

from tabpg.errors import TabpgError
from tabpg.report.comparison_plots import plot_comparison
from tabpg.studies.comparison import Comparison

_PLOTTERS: dict[type, Any] = {Comparison: plot_comparison}


def plot(result: Any, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw a result on `ax`, or on a new figure. `kind=` chooses among its plots."""
    for kind, plotter in _PLOTTERS.items():
        if isinstance(result, kind):
            return plotter(result, ax, **options)
    raise TabpgError(
        f"There is nothing to draw for a {type(result).__name__}. Plot the result of compare, "
        "train, solve, optimal, landscape, moments, sample or best_lambda."
    )
