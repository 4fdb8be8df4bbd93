"""The runs that ``verify`` makes, in order."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from lightning_coll.comm.ports import ReservedPort
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.verify import same_run
from lightning_coll.verify.data import check_data
from lightning_coll.verify.gradients import check_gradients
from lightning_coll.verify.job import Job, Place
from lightning_coll.verify.launch import Failure, Launcher
from lightning_coll.verify.recording import Recording, record
from lightning_coll.verify.report import NAMES, Check, Report, counted, failed, skipped
from lightning_coll.verify.samples import read_samples

_INVARIANCE_REFUSED = "deterministic='invariant' cannot hold with"
_NO_EXACT_KERNEL = re.compile(r": (.*) does not have a deterministic implementation")


def run_checks(launcher: Launcher, load: Callable[[], Any], devices: int) -> Report:
    job, ranks = Job(load, devices, launcher.folder), None
    settled: dict[str, Check] = {}
    while ranks is None:  # what stands in the way of one check should not prevent the others
        try:
            ranks = _train(launcher, job, devices)
        except Failure as failure:
            if failure.has_started and _INVARIANCE_REFUSED in failure.summary and not job.changes:
                cause, _, fix = failure.summary.rpartition(". ")
                settled["world_size"] = failed("the strategy refuses to train it invariantly", f"{cause}.", fix)
                job = replace(job, changes={"deterministic": True})
            elif (kernel := _NO_EXACT_KERNEL.search(failure.summary)) and job.has_exact_kernels:
                settled["resume"] = skipped(f"{kernel[1]} has no deterministic form, so no two runs have equal bits")
                job = replace(job, has_exact_kernels=False)
            else:
                return _report_crash(launcher, job, failure)
    if not ranks[0].windows:
        raise ConfigError("The run made no optimizer step, so there is nothing to verify. Is the training data empty?")
    for name in ranks[0].libraries:  # once, for all the runs to come
        with suppress(Exception):
            import_module(name)
    replicas = same_run.check_replicas(ranks)
    blocked = skipped("the ranks' models differ, so there is no one run to compare") if replicas.cause else None
    resume = partial(_train, launcher, job, devices, ranks[0], resumes=True)
    checks = {
        "gradients": check_gradients(launcher, job, ranks),
        "replicas": replicas,
        "resume": settled.get("resume") or blocked or same_run.check_resume(ranks, resume),
        "data": _check_data(launcher, job, ranks[0]),
        "world_size": settled.get("world_size") or blocked or _check_world_size(launcher, job, ranks),
    }
    if flaw := _idle_weights(ranks[0]):
        for name in ("replicas", "resume", "world_size"):
            if checks[name].status == "passed":
                checks[name] = skipped(f"the weights {flaw}, so their equality proves nothing")
    return Report(ranks[0].subject, checks)


def _idle_weights(notes: Recording) -> str | None:
    if notes.not_finite:
        return "are not finite"
    first, *later = (values for key, values in notes.seen.items() if key.point in ("weights", "final"))
    return (
        None
        if any(values.get(name) != first.get(name) for values in later for name in notes.shared)
        else "never change"
    )


def _train(
    launcher: Launcher, job: Job, world: int, first: Recording | None = None, resumes: bool = False
) -> list[Recording]:
    port = ReservedPort()
    return launcher.run(
        [partial(record, job, first, resumes, Place(rank, world, port.number)) for rank in range(world)]
    )


def _report_crash(launcher: Launcher, job: Job, failure: Failure) -> Report:
    """Raises unless the ranks are to blame."""
    if not failure.is_hang:
        if job.devices == 1 or not failure.has_started or failure.is_refusal:
            raise _as_error(failure)
        try:
            _train(launcher, job, 1)
        except Failure as alone:
            raise _as_error(alone) from None
    checks = dict.fromkeys(NAMES, skipped("the run did not finish"))
    checks["replicas"] = same_run.crashed_on_several(failure, job.devices)
    return Report(f"The module on {counted(job.devices, 'rank')}", checks)


def _as_error(failure: Failure) -> CollError:
    if failure.is_refusal:
        return ConfigError(failure.summary)
    what = "The module does not train" if failure.has_started else "The module, its data or the Trainer cannot be built"
    return CollError(f"{what}. Rank {failure.rank}: {failure.summary}\n{failure.details}".rstrip())


def _check_data(launcher: Launcher, job: Job, notes: Recording) -> Check:
    def read(without_workers: bool) -> list[Any]:
        port = ReservedPort()
        works = [
            partial(read_samples, job, Place(rank, job.devices, port.number), False) for rank in range(job.devices)
        ]
        return launcher.run([*works, partial(read_samples, job, Place(), without_workers)])

    try:
        try:
            *ranks, plain = read(without_workers=True)
        except Failure as failure:  # the dataset may insist on workers
            if failure.rank != job.devices:
                raise
            *ranks, plain = read(without_workers=False)
    except Failure as failure:
        return Check("skipped", f"the data cannot be read without training: {failure.summary}", details=failure.details)
    return check_data(plain, ranks, notes.options)


def _check_world_size(launcher: Launcher, job: Job, ranks: list[Recording]) -> Check:
    if ranks[0].options["deterministic"] != "invariant":
        return skipped("only deterministic='invariant' promises the same bits on any number of ranks")
    if len(ranks) == 1:
        return skipped("there is only one rank")
    try:
        (alone,) = _train(launcher, job, 1, ranks[0])
    except Failure as failure:
        return failed(
            f"the module trains on {len(ranks)} ranks, but not on one: {failure.summary}",
            "The code counts on a certain number of ranks.",
            "Keep the model, the loss and the data independent of the world size.",
            failure.details,
        )
    return same_run.check_world_size(ranks, alone)
