"""What ``verify`` found."""

import textwrap
from dataclasses import dataclass
from typing import Literal

NAMES = ("gradients", "replicas", "resume", "data", "world_size")


@dataclass(frozen=True)
class Check:
    """``finding`` is what was compared, the first difference, or why the check cannot apply."""

    status: Literal["passed", "failed", "skipped"]
    finding: str
    cause: str = ""
    fix: str = ""
    details: str = ""
    """A traceback or the like."""


def passed(finding: str) -> Check:
    return Check("passed", finding)


def skipped(reason: str) -> Check:
    return Check("skipped", reason)


def failed(finding: str, cause: str, fix: str, details: str = "") -> Check:
    return Check("failed", finding, cause, fix, details)


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of each check, by name. As text it explains them."""

    subject: str
    checks: dict[str, Check]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failed

    @property
    def failed(self) -> list[str]:
        return [name for name, check in self.checks.items() if check.status == "failed"]

    @property
    def skipped(self) -> list[str]:
        return [name for name, check in self.checks.items() if check.status == "skipped"]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{self.subject}: {'ok' if self.ok else 'FAILED ' + ', '.join(self.failed)}"]
        for name, check in self.checks.items():
            status = check.status.upper() if check.status == "failed" else check.status
            lines.append(f"  {name:<11} {status:<8} {check.finding}")
            if check.cause:
                lines += [f"    Likely cause: {check.cause}", f"    Fix: {check.fix}"]
            if check.details:
                lines.append(textwrap.indent(check.details.rstrip(), " " * 6))
        return "\n".join(lines)


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 'es' if thing.endswith('ch') else 's'}"


def listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
