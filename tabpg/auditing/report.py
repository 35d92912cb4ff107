"""What the judges of either kind of audit have to say."""

from dataclasses import dataclass, field
from typing import Any

from tabpg.checks.diagnosis.findings import Finding


class Unseen(Exception):
    """Nothing more can be judged. The message gives the reason and the next step."""


@dataclass
class Report:
    """`description` says what the program runs, and `fields` are further attributes of the verdict.

    It passes only if it has a description and no `doubts`.
    """

    findings: list[Finding] = field(default_factory=list)
    description: str = ""
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    found: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)

    def fault(self, name: str, text: str) -> None:
        self.findings.append(Finding(name, text))

    def practice(self, name: str, text: str) -> None:
        self.findings.append(Finding(name, text, practice=True))

    def withdraw(self, name: str) -> None:
        self.findings = [finding for finding in self.findings if finding.name != name]

    def hidden(self, part: str) -> None:
        """Say that a fault kept this part from being judged, as the fault may be allowed."""
        self.not_exercised.append(f"{part}, which these faults hide")

    @property
    def faults(self) -> set[str]:
        return {finding.name for finding in self.findings if not finding.practice}
