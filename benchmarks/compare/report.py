"""The run's files: Markdown, JSON and a chart."""

import importlib.util
import json
import os
import platform
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import lightning
import torch

from benchmarks.compare.chart import draw
from benchmarks.compare.sections import Section, counted, table
from benchmarks.compare.targets import judge

_TARGET_COLUMNS = ["Case", "Measure", "Target", "Measured", "Verdict"]


class Report:
    """Prints each section as it comes, and keeps the files current, so that an interrupted run loses nothing."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self.folder = folder
        self.sections: dict[str, Section] = {}
        self._heading = f"`{shlex.join(['python', '-m', 'benchmarks.compare', *arguments])}` on {_machine()}."
        folder.mkdir(parents=True, exist_ok=True)
        print(self._heading, flush=True)

    def add(self, section: Section) -> None:
        self.sections[section.name] = section
        print(f"\n{section.markdown()}", flush=True)
        blocks = [self._heading, *(each.markdown() for each in self.sections.values()), _targets(self.sections)]
        (self.folder / "results.md").write_text("\n\n".join(blocks).strip() + "\n")
        results = {
            "run": self._heading,
            "cases": {name: asdict(each) for name, each in self.sections.items()},
            "targets": [dict(zip(map(str.lower, _TARGET_COLUMNS), row, strict=True)) for row in judge(self.sections)],
        }
        (self.folder / "results.json").write_text(json.dumps(results, indent=1))

    def finish(self, with_targets: bool) -> None:
        if with_targets:
            print(f"\n{_targets(self.sections)}")
        charted = [section for section in self.sections.values() if section.bars]
        if importlib.util.find_spec("matplotlib") is None:
            print("\nThe chart needs matplotlib: pip install 'lightning-coll[bench]'")
        elif charted:
            draw(charted, self.folder / "chart.png")
        print(f"\nResults are in {self.folder}")


def _targets(sections: Mapping[str, Section]) -> str:
    rows = list(judge(sections))
    return f"### targets\n\n{table(_TARGET_COLUMNS, rows)}" if rows else ""


def _machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{len(os.sched_getaffinity(0))} CPUs ({names[0] if names else platform.machine()})"
    gpus = f" and {counted(torch.cuda.device_count(), 'GPU')}" * bool(torch.cuda.device_count())
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}"
    return f"{hardware}{gpus}; {software}; load average {os.getloadavg()[0]:.1f} at the start"
