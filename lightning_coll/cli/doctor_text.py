"""The doctor's report as text. After an error, the report holds only its first sections."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_coll.process.affinity import format_cpus as format_ranges

_COLUMNS = ("rank", "host", "local_rank", "pid", "device", "visible_devices", "gloo_interface", "cpus", "threads")
_FAILURES_SHOWN = 3


def render(report: dict[str, Any]) -> str:
    """The sections that ``report`` has, and last the verdict."""
    sections = []
    if "ranks" in report:
        sections += [_ranks(report), _settings(report, "versions"), _settings(report, "variables")]
    if "checks" in report:
        sections.append(_checks(report["checks"]))
    if "speed" in report:
        sections.append(_speed(report))
    return "\n\n".join("\n".join(lines) for lines in (*sections, _verdict(report)))


def _ranks(report: dict[str, Any]) -> Iterator[str]:
    everyone = report["ranks"]
    hosts = round(sum(1 / facts["ranks_on_host"] for facts in everyone))
    yield f"{len(everyone)} rank(s) on {hosts} host(s), launcher: {report['launcher']}, backend: {report['backend']}"
    columns = [name for name in _COLUMNS if any(facts[name] is not None for facts in everyone)]
    rows = [["-" if facts[name] is None else facts[name] for name in columns] for facts in everyone]
    yield from _table([[name.replace("_", " ") for name in columns], *rows])


def _settings(report: dict[str, Any], section: str) -> Iterator[str]:
    values = {name: value for facts in report["ranks"] for name, value in facts[section].items()}
    for name in values.keys() & report["differences"].keys():
        held = [("unset" if part["value"] is None else part["value"], part) for part in report["differences"][name]]
        values[name] = "DIFFERS: " + "; ".join(f"{value} on {_named(part['ranks'])}" for value, part in held)
    yield section.capitalize()
    yield from _table(list(values.items()) or [["none set"]])


def _checks(checks: list[dict[str, Any]]) -> Iterator[str]:
    rows = []
    for check in checks:
        failures = check["failures"]
        results = [f"WRONG on {_named(failure['ranks'])}: {failure['case']}" for failure in failures[:_FAILURES_SHOWN]]
        if len(failures) > _FAILURES_SHOWN:
            results.append(f"and {len(failures) - _FAILURES_SHOWN} more, which --json lists")
        rows += [["" if i else check["name"], result] for i, result in enumerate(results or ["ok"])]
    yield "Results"
    yield from _table(rows)


def _speed(report: dict[str, Any]) -> Iterator[str]:
    formats = {"collective": "", "bytes": "d", "time_us": ".1f", "algbw_gb_s": ".3f", "busbw_gb_s": ".3f"}
    rows = [[format(row[name], spec) for name, spec in formats.items()] for row in report["speed"]]
    yield "Speed"
    yield from _table([["collective", "bytes", "time (us)", "algbw (GB/s)", "busbw (GB/s)"], *rows], numbers=True)
    if "control_us" in report:
        yield f"  One exchange on the control channel takes {report['control_us']:.0f} us."


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    if report.get("differences"):
        yield f"Ranks differ in: {', '.join(report['differences'])}."
    if report.get("world_size") == 1:
        yield "This was one process alone. To test communication, start it with torchrun, srun or mpirun."
    if "error" in report:
        yield "FAILED: the examination did not finish. The cause is on stderr."
    elif report["ok"]:
        yield "OK: every collective gave the right result."
    else:
        yield f"FAILED: wrong results from {', '.join(c['name'] for c in report['checks'] if c['failures'])}."


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {format_ranges(ranks)}"


def _table(rows: Sequence[Sequence[object]], numbers: bool = False) -> Iterator[str]:
    """``numbers`` aligns every column but the first to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [f"{cell!s:{'>' if numbers and i else '<'}{widths[i]}}" for i, cell in enumerate(row)]
        yield f"  {'  '.join(cells)}".rstrip()
