"""The findings of `check`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "WRONG", "overridden", "unchecked"]
Verdict = Literal["passed", "FAILED", "INCONCLUSIVE"]


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`: `ok` says whether it passed, and `str()` gives the findings."""

    title: str
    findings: tuple[Finding, ...]
    replay: str
    outputs: int = 1  # how many of the first findings are on the outputs

    @property
    def verdict(self) -> Verdict:
        """The overall result. It is INCONCLUSIVE if no output could be checked."""
        statuses = [finding.status for finding in self.findings]
        if "WRONG" in statuses:
            return "FAILED"
        return "passed" if "ok" in statuses[: self.outputs] else "INCONCLUSIVE"

    @property
    def ok(self) -> bool:
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(len(finding.subject) for finding in self.findings)
        status = max(len(finding.status) for finding in self.findings)
        lines = [f"{self.title}: {self.verdict}"]
        lines += [f"  {f.subject:{width}}  {f.status:{status}}  {f.detail}" for f in self.findings]
        return "\n".join(lines if self.ok else [*lines, f"To reproduce: {self.replay}"])
