"""Peak memory, one contender at a time."""

from benchmarks.compare.cases import Case
from benchmarks.compare.launching import entrants, launch, surviving
from benchmarks.compare.pacer import Steps
from benchmarks.compare.sections import Section
from benchmarks.compare.stats import estimate, paired_ratio

_COLUMNS = {
    "whole_bytes": "Whole process",
    "above_baseline_bytes": "Above its baseline",
    "steady_bytes": "Above its baseline, steady steps only",
}
_GPU_COLUMNS = {"whole_bytes": "Whole run", "steady_bytes": "Steady steps only"}


def measure_memory(case: Case) -> Section:
    counted = "tensors allocated on the GPU" if case.device == "cuda" else "resident memory"
    section = Section(case.name, f"{case}. Peak {counted} of the largest rank, in MiB (and against the first row).")
    samples: dict[str, dict[str, list[int]]] = {quantity: {} for quantity in _COLUMNS}
    for name in entrants(case, section):
        with surviving(name, section):
            peaks = [_peaks(case, name) for _ in range(case.launches)]
            for quantity, values in zip(_COLUMNS, zip(*peaks, strict=True), strict=True):
                samples[quantity][name] = list(values)
    columns = _GPU_COLUMNS if case.device == "cuda" else _COLUMNS
    section.samples, section.header = samples, ["Contender", *columns.values()]
    names = list(samples["whole_bytes"])
    for name in names:
        cells = [f"`{name}`"]
        for peaks_of in map(samples.get, columns):
            share = paired_ratio(peaks_of[name], peaks_of[names[0]])
            cells.append(f"{estimate(peaks_of[name]).median / 2**20:,.0f} ({share.median:.2f})")
        section.rows.append(cells)
        section.axis = f"peak memory against {names[0]}"
        section.bars[name] = paired_ratio(samples["whole_bytes"][name], samples["whole_bytes"][names[0]])
    return section


def _peaks(case: Case, name: str) -> tuple[int, int, int]:
    with launch(case, name) as job:
        early = job.answers() + job.ask(Steps(case.warm_up))
        steady = job.ask(Steps(case.steps))
    return (
        max(reading.peak_bytes for reading in early + steady),
        max(reading.peak_bytes - reading.baseline_bytes for reading in early + steady),
        max(reading.peak_bytes - reading.baseline_bytes for reading in steady),
    )
