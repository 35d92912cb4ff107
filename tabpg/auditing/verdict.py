"""The options and the verdict that both kinds of audit share."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tabpg.arrays import amount, one_of, whole
from tabpg.auditing.report import Report
from tabpg.auditing.running import Ending, Outcome
from tabpg.checks.verdict import Verdict
from tabpg.display import Summary
from tabpg.errors import TabpgError
from tabpg.estimators.base import Estimator

_ADAPTER = re.compile(r" The fault may equally be the adapter.*")  # An audit has none.


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Verdict):
    """A check's verdict, with the constants that were `found` and the program's `estimator`.

    `remarks` say what kept a part of it from being judged. docs/auditing.md describes the rest.
    """

    found: dict[str, Any] = field(default_factory=dict)
    estimator: Estimator | None = None

    json_keys = (*Verdict.json_keys, "found")  # type: ignore[assignment]

    @classmethod
    def concluded(cls, name: str, report: Report, outcome: Outcome, allow: Collection[str]) -> Self:
        """The verdict on a program that ended so, and of which the judges had this to say."""
        if outcome.ending == Ending.CRASHED:
            error = outcome.error
            reason = f"It raised {type(error).__name__}: {error}".rstrip(": .")
            reason += (
                ". If it runs outside an audit, it may rely on something that the probe or the "
                "guard changes."
            )
            return cls(
                name, "invalid", "", error=error, traceback=outcome.traceback, remarks=(reason,)
            )
        verdict = cls.of(
            name,
            report.description,
            report.findings,
            allow,
            found=report.found,
            remarks=tuple(report.doubts),
            notes=tuple(report.notes),
            not_exercised=tuple(report.not_exercised),
            **report.fields,
        )
        if verdict.ok and (report.doubts or not report.description):
            reasons = verdict.remarks or ("The faults that are allowed hide its advantages.",)
            return replace(verdict, status="inconclusive", variants=(), scale=None, remarks=reasons)
        return verdict

    def summary(self) -> Summary:
        plain = super().summary()
        notes = [_ADAPTER.sub("", note) for note in plain.notes if not note.startswith("Target:")]
        if self.target:
            notes.insert(0, f"It runs {self.target}.")
        return replace(plain, notes=notes)


def checked_options(
    expect: str | None, known: list[str], seconds: float, seed: int
) -> tuple[float, int]:
    """Refuse bad options, and give the time limit and the seed as plain numbers."""
    if expect is not None:
        one_of(expect, "expect", known)
    if not 0 < amount(seconds, "seconds") < 1e6:
        raise TabpgError(f"seconds is {seconds!r}. Give a positive time limit, such as 120.")
    if whole(seed, "seed", 0) >= 2**32:
        raise TabpgError(f"seed is {seed!r}. Give a whole number from 0 to 2**32 - 1.")
    return float(seconds), int(seed)
