"""What the doctor has found."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Finding:
    cause: str
    severity: Literal["error", "warning"]
    evidence: str
    fix: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    #: What was seen and is not a fault, for a bug report.
    facts: list[str] = field(default_factory=list)

    def add(self, cause: str, evidence: str, fix: str, *, error: bool) -> None:
        finding = Finding(cause, "error" if error else "warning", evidence, fix)
        if finding not in self.findings:
            self.findings.append(finding)
