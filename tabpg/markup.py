"""A result's table as LaTeX or Markdown, in which every name stays the text that it was."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from numbers import Integral, Real

from tabpg.arrays import whole
from tabpg.display import Figure, Summary, cell, plain
from tabpg.errors import TabpgError, suggest

_LATEX = {character: f"\\{character}" for character in "{}$&#%_"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be read as part of the \\ before it.
    "[": "{[}",
    "*": "{*}",
}
_MATHEMATICS = {
    "−": "-",
    "×": r"\times",
    "·": r"\cdot",
    "±": r"\pm",
    "≤": r"\le",
    "≥": r"\ge",
    "≠": r"\ne",
    "≈": r"\approx",
    "∝": r"\propto",
    "∈": r"\in",
    "∞": r"\infty",
    "∂": r"\partial",
    "∇": r"\nabla",
    "∑": r"\sum",
    "√": r"\surd",
    "‖": r"\|",
    "→": r"\to",
    "′": "{}'",
    "λ": r"\lambda",  # Unicode spells it "lamda".
    "Λ": r"\Lambda",
    "ϵ": r"\epsilon",
    "ϕ": r"\phi",
}
_GREEK = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
_SCRIPTS = {"<super>": "^", "<sub>": "_"}


def latex(
    summary: Summary,
    columns: Sequence[str] | None,
    digits: int,
    caption: str | None,
    label: str | None,
) -> str:
    if not summary.rows:
        raise TabpgError("This result has no table. Print it, or use to_markdown().")
    table, numeric = _chosen(summary, columns)

    def row(values: Sequence[object]) -> str:
        return " & ".join(_latex_cell(value, digits) for value in values) + r" \\"

    alignment = "".join("r" if is_number else "l" for is_number in numeric)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", row(table.columns), r"\midrule"]
    lines += map(row, table.rows)
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption is not None or label is not None:
        caption = table.title if caption is None else caption
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(caption)}}}"]
        if label is not None:
            opening.append(rf"\label{{{_latex_key(label)}}}")
        lines = [*opening, *lines, r"\end{table}"]
    comments = [f"% {_latex_text(text)}" for text in (table.title, *table.notes)]
    return "\n".join([*comments, *lines]) + "\n"


def markdown(summary: Summary, columns: Sequence[str] | None, digits: int, notes: bool) -> str:
    table, numeric = _chosen(summary, columns)
    texts = [
        [_markdown_cell(value, digits) for value in row] for row in (table.columns, *table.rows)
    ]
    widths = [max(3, *map(len, column)) for column in zip(*texts, strict=True)]

    def row(cells: Sequence[str]) -> str:
        padded = (
            text.rjust(width) if is_number else text.ljust(width)
            for text, width, is_number in zip(cells, widths, numeric, strict=True)
        )
        return f"| {' | '.join(padded)} |"

    rule = [
        "-" * (width - 1) + (":" if is_number else "-")
        for width, is_number in zip(widths, numeric, strict=True)
    ]
    parts = ["\n".join(map(row, [texts[0], rule, *texts[1:]]))] if table.rows else []
    if notes:
        parts = [_paragraph(table.title), *parts, *map(_paragraph, table.notes)]
    return "\n\n".join(parts) + "\n"


def _chosen(summary: Summary, columns: Sequence[str] | None) -> tuple[Summary, list[bool]]:
    """The table with these columns alone, and whether each holds numbers."""
    known = list(summary.columns)
    if columns is not None:
        names = [columns] if isinstance(columns, str) else list(columns)
        if not names:
            raise TabpgError("columns is empty. Name at least one, or leave it out for all.")
        for name in names:
            if name not in known:
                raise TabpgError(f"There is no column {name!r}. {suggest(str(name), known)}")
        rows = [[row[known.index(name)] for name in names] for row in summary.rows]
        summary = replace(summary, columns=names, rows=rows)
    return summary, [summary.is_numeric(index) for index in range(len(summary.columns))]


def _number(value: object, digits: int) -> str | None:
    if isinstance(value, bool) or not isinstance(value, Real | Figure):
        return None
    if isinstance(value, Integral | Figure):
        return cell(value)
    rounded = float(f"{float(value):.{whole(digits, 'digits')}g}") + 0.0
    # 3,920 reads better than 3.92e+03, and matches the counts beside it.
    return f"{rounded:,.15g}" if 1 <= abs(rounded) < 1e6 else f"{rounded:.{min(digits, 17)}g}"


def _latex_cell(value: object, digits: int) -> str:
    if value is None:
        return "--"
    number = _number(value, digits)
    if number is None or (isinstance(value, Real) and math.isnan(value)):
        return _latex_text(cell(value))
    if not re.fullmatch(r"-?(inf|[\d,.]+(e[+-]\d+)?)%?", number):
        return _latex_text(number)
    number = re.sub(r"e([+-]\d+)", lambda power: rf" \times 10^{{{int(power[1])}}}", number)
    number = re.sub(r"^(-?)1 \\times ", r"\1", number)
    number = number.replace(",", "{,}").replace("%", r"\%").replace("inf", r"\infty")
    return f"${number}$"


def _latex_key(label: object) -> str:
    """A key can't be escaped, as a reference to it would have to be escaped alike."""
    if not isinstance(label, str) or not re.fullmatch(r"[\w:./+-]+", label, re.ASCII):
        raise TabpgError(
            f"label is {label!r}. Use letters, digits and any of :./+-_, as in 'tab:variance'."
        )
    return label


def _latex_text(text: str) -> str:
    pieces = []
    for script, run in groupby(plain(str(text)), _script_of):
        characters = "".join(run)
        if script:
            level = unicodedata.normalize("NFKC", characters)
            pieces.append(f"${{}}{script}{{{' '.join(_symbol(c) or c for c in level)}}}$")
        else:
            pieces += [f"${s}$" if (s := _symbol(c)) else _LATEX.get(c, c) for c in characters]
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(pieces))  # TeX would join -- into one dash.


def _script_of(character: str) -> str | None:
    """^ for a superscript such as ² or ᵗ, and _ for a subscript."""
    return _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0])


def _symbol(character: str) -> str | None:
    """The mathematics that stands for a Greek letter or a sign."""
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1]
        return f"\\{name.title() if character.isupper() else name.lower()}"
    return _MATHEMATICS.get(character)


def _markdown_cell(value: object, digits: int) -> str:
    return _number(value, digits) or _markdown_text(cell(value))


def _markdown_text(text: str) -> str:
    # Entities, as not every dialect takes a backslash before these.
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|$~^]", r"\\\g<0>", text)


def _paragraph(text: str) -> str:
    """Text that starts a line could also open a heading or a list."""
    text = _markdown_text(plain(text).strip())
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[#+=-]))", r"\1\\", text)
