"""The result of a check."""

import html
import textwrap
from dataclasses import dataclass

from tabpg.arrays import Floats
from tabpg.checks.examples import FailingEpisode
from tabpg.checks.faults import CAUSES, UNEXPLAINED
from tabpg.display import Printable, Summary, plain

_UNEXPLAINED = "No known fault, alone or in a pair, reproduces its numbers."


@dataclass(frozen=True, eq=False, repr=False)
class Verdict(Printable):
    """`status` is correct, scaled, variant, wrong, invalid or inconclusive.

    `mean` is the function's expectation on `model` under an exact critic, and `gradient` is the
    true gradient there. `bias` is the distance between them, after `scale`, as a share of the
    gradient. docs/checking.md describes the rest.
    """

    name: str
    status: str
    target: str
    exact: bool = True
    method: str = ""
    scale: float | None = None
    scale_name: str | None = None
    causes: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    episode: FailingEpisode | None = None
    model: str | None = None
    mean: Floats | None = None
    gradient: Floats | None = None
    bias: float | None = None
    mutated: tuple[str, ...] = ()
    error: BaseException | None = None
    traceback: str | None = None
    notes: tuple[str, ...] = ()
    not_exercised: tuple[str, ...] = ()

    json_keys = (
        *("name", "status", "ok", "target", "exact", "method", "scale", "scale_name", "causes"),
        *("variants", "episode", "model", "mean", "gradient", "bias", "mutated", "traceback"),
        *("notes", "not_exercised"),
    )

    @property
    def ok(self) -> bool:
        return self.status in ("correct", "scaled", "variant")

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        """Raise an AssertionError that holds the whole verdict, unless it is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(repr(self)) from self.error

    def summary(self) -> Summary:
        """The headline and the notes. The failing episode has a table of its own."""
        title = f"{self.name}: {self.status}"
        if self.ok and self.scale not in (None, 1):
            title += f"{' by' if self.status == 'scaled' else ', scaled by'} {self.scale:.6g}"
            title += f" = {self.scale_name}" if self.scale_name else ""
        if self.causes or self.variants:
            title += f" ({', '.join(self.causes or self.variants)})"
        notes = [f"{c}: {_UNEXPLAINED if c == UNEXPLAINED else CAUSES[c]}" for c in self.causes]
        notes += [*self.notes, f"Target: {self.target}.", *filter(None, [self.method])]
        if self.mutated:
            notes.append(
                f"It mutates its input: it modified {', '.join(self.mutated)} in place. Each call "
                "here gets fresh arrays, so see that its real caller doesn't use them again."
            )
        if self.not_exercised:
            notes.append(f"Not exercised: {'; '.join(self.not_exercised)}.")
        return Summary(title, notes=notes)

    def __repr__(self) -> str:
        summary = self.summary()
        lines = [plain(summary.title)]
        for note in summary.notes:
            lines += textwrap.wrap(
                plain(note),
                100,
                initial_indent="- ",
                subsequent_indent="  ",
                break_on_hyphens=False,
            )
        lines += map(plain, (self.traceback or "").splitlines())
        return "\n".join([*lines, *(["", repr(self.episode)] if self.episode else [])]).rstrip()

    def _repr_html_(self) -> str:
        trace = f"<pre>{html.escape(self.traceback)}</pre>" if self.traceback else ""
        return self.summary().html() + trace + (self.episode._repr_html_() if self.episode else "")
