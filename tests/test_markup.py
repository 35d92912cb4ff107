"""Tables for papers: a Markdown parser and LaTeX itself read back what was typed."""

import math
import shutil
import subprocess

import pytest
from hypothesis import given, settings, strategies as st
from markdown_it import MarkdownIt

import tabpg
from tabpg.display import Printable, Summary, percent

NAMES = ["a_b & c", "100% #1", r"\input{x}", "$x^2$ ~", "[1] *", "<b>|</b>", "a--b", '"q" `t`']


class Table(Printable):
    def __init__(self, *rows, title="Title", notes=()):
        self.table = Summary(title, ["name", "value"], rows, notes)

    def summary(self):
        return self.table


def parsed(markdown):
    """The text of each paragraph and cell. Any other markup fails."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    assert {token.tag for token in tokens} <= {"", "p", "table", "thead", "tbody", "tr", "th", "td"}
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} <= {"text"}
    return ["".join(child.content for child in children) for children in inlines]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("\\`*_{}[]()<>#+-=.!|&~$^:;1a ", min_size=1, max_size=8).map(str.strip).filter(bool))
def test_any_name_survives_markdown(name):
    markdown = Table((name, 1), title=name, notes=[name]).to_markdown()
    assert parsed(markdown) == [name, "name", "value", name, "1", name]


def test_numbers_are_set_as_mathematics():
    values = [-12.0, 1.23456e-7, 3918.4, 587_700, math.inf, math.nan, None, percent(0.707), True]
    latex = Table(*(("x", value) for value in values)).to_latex(["value"], digits=3)
    assert latex.splitlines()[1] == r"\begin{tabular}{r}"
    assert [line.removesuffix(r" \\") for line in latex.splitlines()[5:-2]] == [
        "$-12$",
        r"$1.23 \times 10^{-7}$",
        "$3{,}920$",
        "$587{,}700$",
        r"$\infty$",
        "nan",
        "--",
        r"$70.7\%$",
        "True",
    ]


def test_latex_escapes_names_and_keeps_notes_in_comments():
    latex = Table((r"[a_b] \x & γ", 1), notes=["one\ntwo"]).to_latex(caption="50%")
    assert r"{[}a\_b] \textbackslash{}x \& $\gamma$ & $1$ \\" in latex
    assert latex.splitlines()[1:3] == [r"% one\textbackslash{}ntwo", r"\begin{table}"]
    assert r"\caption{50\%}" in latex


def test_a_label_follows_a_caption_and_names_get_their_mathematics():
    latex = Table(("G₀ at 10⁻³, $λ$", 1e-5), title="γᵗ").to_latex(label="tab:a_1")
    assert latex.splitlines()[3:5] == [r"\caption{$\gamma$${}^{t}$}", r"\label{tab:a_1}"]
    assert r"G${}_{0}$ at 10${}^{- 3}$, \$$\lambda$\$ & $10^{-5}$ \\" in latex
    with pytest.raises(tabpg.TabpgError, match="label is"):
        Table(("a", 1)).to_latex(label=r"a}\input{x")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no LaTeX")
def test_latex_prints_each_name_as_it_was_typed(tmp_path):
    signs = Table(
        ("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ−×·±≤≥≈∞∂∇√‖→²ᵗᵀ≠∝∈∑ϵϕ G₀ s′² 10⁻³ Q²₁³ ĝ", 1e-9)
    )
    body = Table(*((name, 1) for name in NAMES)).to_latex() + signs.to_latex(
        caption=NAMES[2], label="a_b"
    )
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{body}\\ref{{a_b}}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "t.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "t.pdf", "-"], text=True)
    # The default font draws _ as a rule, and has accents for ^, ~ and the backtick.
    for name in ("b & c", "100% #1", r"\input{x}", "[1] *", "<b>|</b>", "a--b", '"q"'):
        assert name.replace(" ", "") in text.replace(" ", "")


def test_every_kind_of_result_gives_the_rows_that_it_prints():
    mdp = tabpg.load("short-corridor")
    results = [mdp, tabpg.solve(mdp), tabpg.optimal(mdp), tabpg.moments(mdp)]
    results += [tabpg.sample(mdp, n=9), tabpg.compare(mdp, None, "gae", n=9)]
    results.append(tabpg.train(mdp, updates=2, rate=0.001, seeds=2))
    for result in results:
        table = result.summary()
        cells = parsed(result.to_markdown(notes=False))
        assert len(cells) == len(table.columns) * (len(table.rows) + 1)
        assert result.to_latex().count("\\\\\n") == len(table.rows) + 1


def test_a_sweep_gives_more_rows_than_it_prints():
    result = tabpg.sweep("three-responses", n=9, seeds=35, exact=False)
    assert "first 30 of 35" in repr(result) and "first 30" not in result.to_markdown()
    assert parsed(result.to_markdown("seed", notes=False)) == ["seed", *map(str, range(35))]


def test_mistakes_are_named():
    with pytest.raises(tabpg.TabpgError, match="Did you mean 'value'"):
        Table(("a", 1)).to_latex(["valeu"])
    with pytest.raises(tabpg.TabpgError, match="digits is 0"):
        Table(("a", 1.5)).to_markdown(digits=0)
    with pytest.raises(tabpg.TabpgError, match="no table"):
        Table().to_latex()
