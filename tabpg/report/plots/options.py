"""What all plots share: checking their options, and finding axes to draw on."""

import inspect
from collections.abc import Callable, Mapping

from matplotlib.axes import Axes

from tabpg.arrays import flag, one_of
from tabpg.errors import TabpgError, suggest
from tabpg.report import style
from tabpg.report.plots import overlays

Plot = Callable[..., None]
"""A function of the axes, a subject and keyword options."""

_COMMON = ("title", "short_title", "legend")


def draw(
    plot: Plot, kind: str, subject: object, ax: Axes | None, options: Mapping[str, object]
) -> Axes:
    """Draw `subject`. New axes come from pyplot, so that they can be shown."""
    own = list(inspect.signature(plot).parameters)[2:]
    for key in options.keys() - {*own, *_COMMON}:
        remedy = suggest(key, [*own, "kind", *_COMMON])
        raise TabpgError(f"The {kind} plot has no option {key!r}. {remedy}")
    if ax is None:
        from matplotlib import pyplot

        size = style.WIDTH, style.HEIGHT
        figure = pyplot.figure(figsize=size, layout="constrained", FigureClass=style.Sheet)
        try:
            return draw(plot, kind, subject, figure.add_subplot(), options)
        except BaseException:
            pyplot.close(figure)
            raise
    if not isinstance(ax, Axes):
        raise TabpgError(f"ax is {ax!r}; it must be Matplotlib axes. Choose a plot with kind=.")
    _keep_preferences(ax, options)
    plot(ax, subject, **{key: options[key] for key in own if key in options})
    return ax


def _keep_preferences(ax: Axes, options: Mapping[str, object]) -> None:
    """Those given with one run still hold when more are drawn over it."""
    preferred = style.preferences(ax, fresh=not overlays.entries(ax))
    if (title := options.get("title")) is not None:
        preferred.title = "" if title is False else str(title)
    if "short_title" in options:
        preferred.short_title = flag(options["short_title"], "short_title")
    if "legend" in options:
        where = options["legend"]
        preferred.legend = (
            where if isinstance(where, bool) else one_of(where, "legend", style.PLACES)
        )
