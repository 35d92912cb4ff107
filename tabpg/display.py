"""How models and results show themselves: a short table in a terminal, a notebook or JSON."""

import html
import io
import math
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from tabpg.limits import require_memory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHOWN_ROWS = 12
_WIDEST_WORD = 48


@dataclass(frozen=True)
class Summary:
    """A title, a table and some notes. Cells are numbers or plain text, never markup.

    A terminal or a notebook shows at most `most_rows` rows, and LaTeX and Markdown get them all.
    """

    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    notes: Sequence[str] = ()
    most_rows: int | None = None

    def is_numeric(self, column: int) -> bool:
        given = [row[column] for row in self.rows if row[column] is not None]
        return not given or any(isinstance(value, Real | Figure) for value in given)

    def abridged(self) -> "Summary":
        if self.most_rows is None or len(self.rows) <= self.most_rows:
            return self
        note = f"These are the first {self.most_rows} of {len(self.rows):,} rows."
        return replace(self, rows=self.rows[: self.most_rows], notes=[note, *self.notes])

    def text(self) -> str:
        parts = [plain(self.title)]
        if self.rows:
            parts.append(f"\n{self._table()}\n")
        parts.extend(map(plain, self.notes))
        return "\n".join(parts).rstrip()

    def html(self) -> str:
        def tag(name: str, value: object) -> str:
            return f"<{name}>{html.escape(cell(value))}</{name}>"

        head = "".join(tag("th", column) for column in self.columns)
        body = "".join(
            f"<tr>{''.join(tag('td', value) for value in row)}</tr>" for row in self.rows
        )
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        notes = "".join(tag("p", note) for note in self.notes)
        # The class keeps a notebook from reading dollar signs in names as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}{tag('p', self.title)}{table if self.rows else ''}{notes}</div>"

    def _table(self) -> str:
        import_rich()
        from rich import box
        from rich.cells import cell_len
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        texts = [[cell(value) for value in row] for row in self.rows]
        least = 0
        for index, column in enumerate(self.columns):
            # Headings and sentences wrap, but a number or a name stays in one piece.
            words = [
                word for text in (column, *(row[index] for row in texts)) for word in text.split()
            ]
            widest = min(max(map(cell_len, words), default=1), _WIDEST_WORD)
            least += widest + 2
            numeric = self.is_numeric(index)
            fixed = numeric and all(" " not in row[index] for row in texts)
            table.add_column(
                Text(plain(column)),
                justify="right" if numeric else "left",
                overflow="fold",
                min_width=widest,
                width=widest if fixed and len(self.columns) > 5 else None,
            )
        for row in texts:
            table.add_row(*map(Text, row))
        output = io.StringIO()
        width = max(shutil.get_terminal_size((110, 24)).columns, least)
        Console(file=output, width=width, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


class Figure(str):
    """A number that is already formatted. It lines up on the right, as numbers do."""


class Printable:
    """A model or result. A subclass gives `summary`, and lists the attributes for its JSON."""

    json_keys: ClassVar[tuple[str, ...]] = ()

    def summary(self) -> Summary:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The main attributes under their own names, as lists, numbers and text."""
        return {key: builtin(getattr(self, key)) for key in self.json_keys}

    def to_latex(
        self,
        columns: Sequence[str] | None = None,
        digits: int = 6,
        caption: str | None = None,
        label: str | None = None,
    ) -> str:
        r"""The printed table as a LaTeX `tabular`, which needs the package booktabs.

        Numbers are set as mathematics. Names are escaped, and their Greek letters, signs,
        superscripts and subscripts are converted. The title and the notes come first, as comments.

        Args:
            columns: the headings to keep, in order. By default, all.
            digits: the most significant digits in a number. Counts are given in full.
            caption: plain text, with which the `tabular` is put in a `table`.
            label: the key for `\ref`, such as "tab:variance". The caption is then by default the
                result's title.

        >>> compared = tabpg.compare(tabpg.load("short-corridor"), None, {"R&D": "reinforce"}, n=99)
        >>> print(compared.to_latex(["estimator", "exact bias"]).splitlines()[-3])
        R\&D & $0\%$ \\
        """
        from tabpg.markup import latex

        return latex(self._shown(), columns, digits, caption, label)

    def to_markdown(
        self, columns: Sequence[str] | None = None, digits: int = 6, notes: bool = True
    ) -> str:
        """The printed table in Markdown, with names escaped.

        Args:
            columns, digits: as in `to_latex`.
            notes: whether the title stands above the table, and the notes below it.

        >>> compared = tabpg.compare(tabpg.load("short-corridor"), None, "gae", n=99)
        >>> print(compared.to_markdown(["estimator", "verdict"], notes=False), end="")
        | estimator | verdict  |
        | --------- | -------- |
        | gae       | unbiased |
        """
        from tabpg.markup import markdown

        return markdown(self._shown(), columns, digits, notes)

    def _shown(self) -> Summary:
        return self.summary()

    def __repr__(self) -> str:
        return self._shown().abridged().text()

    def _repr_html_(self) -> str:
        return self._shown().abridged().html()


class _Model(Protocol):
    @property
    def objective(self) -> str: ...

    @property
    def notes(self) -> Sequence[str]: ...


class Result(Printable):
    """A dataclass of figures about the model `mdp`, which are no better than what that assumes.

    So its `notes` open with the model's, and are always printed and always in its JSON. A subclass
    with remarks of its own has them in a field `notes`.
    """

    if TYPE_CHECKING:

        @property
        def mdp(self) -> _Model: ...

        @property
        def notes(self) -> Sequence[str]: ...

    def __post_init__(self) -> None:
        own = vars(self).get("notes", ())
        vars(self)["notes"] = tuple(dict.fromkeys([*self.mdp.notes, *own]))

    @property
    def objective(self) -> str:
        return self.mdp.objective

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"notes": builtin(self.notes)}

    def _shown(self) -> Summary:
        summary = self.summary()
        return replace(summary, notes=list(dict.fromkeys([*summary.notes, *self.notes])))


class Plottable(Printable):
    """A result that can be drawn."""

    def plot(
        self, ax: "Axes | None" = None, *, kind: str | None = None, **options: object
    ) -> "Axes":
        """Draw this result, and return the Matplotlib axes.

        Args:
            ax: the axes to draw on. By default they are those of a new pyplot figure.
            kind: one of this result's plots, which docs/plots.md lists. Each result has a default.
            **options: the kind's own options, and three that all take. `title` is text, or False
                for none. `short_title=True` keeps a few words. `legend` is a place, or False.

        >>> solution = tabpg.solve(tabpg.load("frozen-lake"))
        >>> solution.plot(kind="policy", short_title=True).get_title()
        'The policy'
        """
        from tabpg.report.plots.kinds import plot

        return plot(self, ax, kind, **options)


@cache
def import_rich() -> None:
    """Importing Rich draws from Python's global generator, which the user may have seeded."""
    state = random.getstate()
    import_module("rich.style")
    random.setstate(state)


def builtin(value: object) -> Any:
    """`value` with its arrays and results turned into lists and dictionaries, ready for JSON."""
    if isinstance(value, str):
        # A file name that is not valid Unicode arrives with lone surrogates.
        return value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, Printable):
        return value.to_dict()
    if isinstance(value, dict):
        return {builtin(key): builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [builtin(item) for item in value]
    # A float in a list takes four times the bytes that it does in an array.
    require_memory(4 * getattr(value, "nbytes", 0), "This result as lists", "Use its arrays.")
    return value.tolist() if hasattr(value, "tolist") else value


def plain(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: object) -> str:
    """One table cell: a missing value is a dash, and a float has six digits."""
    if value is None:
        return "-"
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"{int(value):,}"
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{float(value) + 0.0:.6g}"
    return plain(str(value))


def rounded(value: float | None, digits: int = 3) -> float | None:
    """A figure cut to the digits that are worth reading."""
    return value if value is None or not math.isfinite(value) else float(f"{value:.{digits}g}")


def percent(share: float | None) -> Figure | None:
    return None if share is None else Figure(f"{rounded(100 * share):g}%")
