"""What `check` found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "WRONG", "overridden", "unchecked"]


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

    @property
    def ok(self) -> bool:
        return all(finding.status != "WRONG" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(len(finding.subject) for finding in self.findings)
        status = max(len(finding.status) for finding in self.findings)
        lines = [f"{self.title}: {'passed' if self.ok else 'FAILED'}"]
        lines += [f"  {f.subject:{width}}  {f.status:{status}}  {f.detail}" for f in self.findings]
        return "\n".join(lines if self.ok else [*lines, f"To reproduce: {self.replay}"])
