"""Read a drawn figure as a person would: which text is there, and whether any collides."""

from itertools import combinations

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import tabpg

AWKWARD = ["<script>", "$x_{", "[red]", "=1+1", "_hidden", "$a$ & $\\b$"]


def awkward_model():
    """A ring whose states, actions and name would each be mangled by something."""
    rows = [
        (state, action, AWKWARD[(index + step) % len(AWKWARD)], 1.0, float(index * step % 3))
        for index, state in enumerate(AWKWARD)
        for step, action in enumerate(["$u^{$", "_<b>"], 1)
    ]
    return tabpg.MDP.from_outcomes(rows, gamma=0.5, name="</title>$m_{$")


def drawn_texts(ax):
    """Each text that a real draw paints, with its box in pixels."""
    figure, painted, draw = ax.figure, {}, Text.draw

    def spy(text, renderer):
        if text.get_visible() and text.get_text():
            painted[text] = Text.get_window_extent(text, renderer)
        draw(text, renderer)

    Text.draw = spy
    try:
        FigureCanvasAgg(figure).draw()
    finally:
        Text.draw = draw
    return painted


def faults(ax):
    """The texts that leave the figure or overlap another, and axes that were squeezed away."""
    texts, page = drawn_texts(ax), ax.figure.bbox.padded(2)
    found = [
        f"clipped: {text.get_text()}"
        for text, box in texts.items()
        if not (page.contains(*box.min) and page.contains(*box.max))
    ]
    upright = [(text, box) for text, box in texts.items() if text.get_rotation() % 90 == 0]
    found += [
        f"overlap: {one.get_text()} / {other.get_text()}"
        for (one, first), (other, second) in combinations(upright, 2)
        if first.padded(-1).overlaps(second.padded(-1))
    ]
    return found + ["squeezed"] * bool(ax.bbox.width < 1.5 * ax.figure.dpi)
