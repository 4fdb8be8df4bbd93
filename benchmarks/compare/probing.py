"""A look inside steady steps: the host's waits for the GPU, or a profile."""

from collections import Counter
from contextlib import nullcontext

from benchmarks.compare.cases import Case
from benchmarks.compare.launching import entrants, launch, surviving, turn
from benchmarks.compare.link import shaped_link
from benchmarks.compare.pacer import Steps
from benchmarks.compare.sections import Section


def count_host_waits(case: Case) -> Section:
    section = Section(case.name, f"{case}. Calls that make the host wait for the GPU, on the rank with the most.")
    section.header = ["Contender", "Waits per step", "Where"]
    counts = section.samples["host_waits"] = {}
    for name in entrants(case, section):
        with surviving(name, section):
            places = max(_probe(case, name, "host_waits"), key=len)
            counts[name] = [len(places) / case.steps]
            where = ", ".join(f"`{place}`" for place, _ in Counter(places).most_common(3))
            section.rows.append([f"`{name}`", f"{counts[name][0]:g}", where])
    return section


def profile(case: Case, profiler: str) -> Section:
    section = Section(case.name, f"{case}. Profiles of rank 0 over {case.steps} steady steps.")
    for name in entrants(case, section):
        with surviving(name, section):
            section.notes.append(f"`{name}`:\n\n```\n{_probe(case, name, profiler)[0][0].strip()}\n```")
    return section


def _probe(case: Case, name: str, probe: str) -> list[list[str]]:
    """Each rank's findings."""
    with shaped_link(case.rate) if case.rate else nullcontext() as link, launch(case, name, link) as job:
        job.answers()
        job.ask(Steps(case.warm_up))
        return [reading.findings for reading in job.ask(turn(case, probe))]
