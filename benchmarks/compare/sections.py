"""What one case found, in the form that is printed, charted and stored."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.compare.stats import Estimate


@dataclass
class Section:
    name: str
    caption: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """A contender that crashed, or an exact one with the wrong loss. Any error fails the command."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Raw values, by quantity and then by contender."""
    axis: str = ""
    bars: dict[str, Estimate] = field(default_factory=dict)
    judged: bool = True
    """False if the case was changed from the one that its targets were set for."""

    def markdown(self) -> str:
        blocks = [f"### {self.name}", self.caption, table(self.header, self.rows) if self.rows else ""]
        blocks += [*self.notes, *(f"**Error:** {error}" for error in self.errors)]
        return "\n\n".join(block for block in blocks if block)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
