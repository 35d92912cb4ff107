"""The report: a model, its solution, a comparison and their plots, as one HTML file."""

import base64
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from tabpg import __version__
from tabpg.display import Figure, Result, Summary, cell, plain
from tabpg.errors import ConvergenceError, NeverEndsError, TabpgError, TooLargeError
from tabpg.estimators.problem import Problem
from tabpg.exact.solution import Solution
from tabpg.files import atomic_write
from tabpg.formats.loading import ModelLike, as_model
from tabpg.lq.solution import LQSolution
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.report import findings, style
from tabpg.report.plots.kinds import plot
from tabpg.report.plots.update_field import MOST_EXACT_PARAMETERS
from tabpg.report.saving import render
from tabpg.studies.comparison import Comparison, Estimators, Progress, compare
from tabpg.verbs.problems import AnyPolicy, problem_for
from tabpg.verbs.truth import optimal

# Narrow enough that a phone need not shrink the text much.
PICTURE_SIZE = 4.8, 3.8
MOST_LANDSCAPE_STATES, MOST_LANDSCAPE_STEPS = 300, 1000
# What follows from the model itself, as against a mistake in the call.
_UNAVAILABLE = (NeverEndsError, TooLargeError, ConvergenceError)
_SOLUTION_CAPTIONS = {
    "value": "What the policy expects to earn from each state.",
    "rho": "Where the policy spends its time, which weighs each state's part in the gradient.",
    "policy": "What the policy does in each state.",
    "gradient": "How J changes with each parameter. Every estimate is measured against this.",
}
_COMPARISON_CAPTIONS = {
    "spread": "Fresh samples. The tighter the cloud around the line, the better the estimator.",
    "cost": "The environment steps after which the root mean squared error is 10% of the truth.",
    "estimates": "The mean of each sample in the table, parameter by parameter.",
    "error": "Noise falls as 1/√n. A line that levels off shows bias, which no sample removes.",
    "bias-variance": "The lower left is best.",
    "sources": "Which random draws the variance comes from.",
    "landscape": "J over two parameters, with any others held still. Where the two arrows part, "
    "the estimator is biased.",
}
_OPTIMUM_CAPTIONS = {
    "value": "The most that can be earned from each state.",
    "policy": "A policy that earns it. Others may do as well.",
}
_MOST_PICTURES = len(_SOLUTION_CAPTIONS) + len(_OPTIMUM_CAPTIONS) + len(_COMPARISON_CAPTIONS)


@dataclass(frozen=True, eq=False, repr=False)
class WrittenReport(Result):
    """What a written page says. `left_out` gives the reason for each part that it lacks."""

    mdp: MDP | LQ
    path: str
    findings: tuple[str, ...]
    left_out: Mapping[str, str]
    comparison: Comparison | None

    json_keys = ("path", "objective", "findings", "left_out", "comparison")

    def summary(self) -> Summary:
        missing = [f"Left out: {part}. {reason}" for part, reason in self.left_out.items()]
        return Summary(self.mdp.title, notes=[*self.findings, *missing])


def write_report(
    mdp: ModelLike,
    path: str | os.PathLike[str],
    policy: AnyPolicy = None,
    estimators: Estimators = None,
    n: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    *,
    progress: Progress | None = None,
) -> WrittenReport:
    """Write one HTML page with a model's solution, a comparison of estimators and their plots.

    The page has no scripts and needs no network.

    Args:
        mdp: a tabular or linear-quadratic model.
        path: a name that ends in .html or .htm.
        policy, estimators, n, seed, threads, progress: as in `compare`.

    >>> report = tabpg.write_report(tabpg.load("three-responses"), "r.html", estimators="gae", n=99)
    >>> report.findings[-2]
    'gae is exactly unbiased.'
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise TabpgError(
            f"Cannot write the report to {os.fspath(path)!r}, as it is a web page. End it in .html "
            "or .htm. For a PDF, print that from a browser."
        )
    mdp = as_model(mdp)
    problem = problem_for(mdp, policy)
    tell = progress or (lambda label, share: None)
    page = _Page(tell)
    page.begin("The model", mdp.summary())
    solution = comparison = None
    with page.optional("the exact solution, and all that rests on it", _UNAVAILABLE):
        solution = problem.truth
    if solution is not None:
        with page.optional("the comparison", _UNAVAILABLE):
            comparison = compare(
                mdp,
                policy,
                estimators,
                n,
                seed,
                threads,
                progress=lambda label, share: tell(label, share / 2),
            )
        _add_solution(page, solution)
        if comparison is not None:
            _add_comparison(page, comparison)
        _add_baselines(page, problem, seed, threads)
    with atomic_write(path) as file:
        file.write(page.html(mdp).encode("utf-8", "backslashreplace"))
    return WrittenReport(mdp, os.fspath(path), tuple(page.findings), page.left_out, comparison)


class _Picture(NamedTuple):
    svg: str
    title: str
    caption: str


class _Section(NamedTuple):
    heading: str
    table: Summary
    pictures: list[_Picture]


@dataclass
class _Page:
    tell: Progress
    findings: list[str] = field(default_factory=list)
    sections: list[_Section] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)

    def begin(self, heading: str, table: Summary) -> None:
        self.sections.append(_Section(heading, table, []))

    @contextmanager
    def optional(
        self, part: str, reasons: tuple[type[TabpgError], ...] = (TabpgError,)
    ) -> Iterator[None]:
        try:
            yield
        except reasons as reason:
            self.left_out[part] = str(reason)

    def draw(self, result: object, kind: str, caption: str) -> None:
        drawn = sum(len(section.pictures) for section in self.sections)
        self.tell("drawing", 0.5 + 0.5 * drawn / _MOST_PICTURES)
        with self.optional(f"the {kind} plot"):
            ax = plot(result, style.new_axes(*PICTURE_SIZE), kind=kind)
            file = io.BytesIO()
            # Text stays text, so the browser supplies any letter that Matplotlib's font lacks.
            with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
                render(ax, file, "svg", crop=True)
            svg, title = base64.b64encode(file.getvalue()).decode(), ax.get_title()
            self.sections[-1].pictures.append(_Picture(svg, " ".join(title.split()), caption))

    def html(self, mdp: MDP | LQ) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("tabpg.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(cell=cell, plain=plain)
        environment.tests["numeric"] = lambda value: isinstance(value, Real | Figure)
        return environment.get_template("page.html").render(page=self, mdp=mdp, version=__version__)


def _add_solution(page: _Page, solution: Solution | LQSolution) -> None:
    page.begin("The exact solution", solution.summary())
    for kind, caption in _SOLUTION_CAPTIONS.items():
        page.draw(solution, kind, caption)
    optimum = None
    with page.optional("the best policy"):
        optimum = optimal(solution.mdp)
        page.begin("The best policy", optimum.summary())
        for kind, caption in _OPTIMUM_CAPTIONS.items():
            page.draw(optimum, kind, caption)
    page.findings.append(findings.about_the_policy(solution, optimum))


def _add_comparison(page: _Page, comparison: Comparison) -> None:
    page.begin("The estimators", comparison.summary())
    page.findings += findings.about_the_estimators(comparison)
    shown = next((row for row in comparison if row.verdict == "biased"), comparison[0])
    for kind, caption in _COMPARISON_CAPTIONS.items():
        if kind != "landscape":
            page.draw(comparison, kind, caption)
        elif (
            comparison.gradient.size > MOST_EXACT_PARAMETERS
            or getattr(comparison.mdp, "n_states", 0) > MOST_LANDSCAPE_STATES
            or shown.steps > MOST_LANDSCAPE_STEPS * shown.n
        ):
            page.left_out["the landscape plot"] = (
                "It is slow with a model this large or episodes this long. To draw it anyway, use "
                'the comparison\'s .plot(kind="landscape").'
            )
        else:
            page.draw(shown, kind, caption)


def _add_baselines(page: _Page, problem: Problem, seed: int, threads: int | None) -> None:
    with page.optional("the baselines"):
        baselines = findings.compare_baselines(problem, seed, threads)
        page.begin("Baselines", baselines.summary())
        page.findings.append(baselines.sentence())
