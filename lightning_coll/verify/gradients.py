"""The check ``"gradients"``: each step of the run against its replays."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lightning_coll.verify.job import Job
from lightning_coll.verify.launch import Failure, Launcher
from lightning_coll.verify.probe import Key
from lightning_coll.verify.recording import Batch, Recording
from lightning_coll.verify.replay import Replayed, replay
from lightning_coll.verify.report import Check, counted, failed, listed, passed, skipped
from lightning_coll.verify.suspects import COLLECTIVES, GRADIENT_HOOKS, RANK, WORLD_SIZE, readers


class Tolerance(NamedTuple):
    gradient: float
    floor: float
    """The share of the whole gradient that adds to each tensor's size. A bias before a norm gets only noise."""
    update: float


_FINE, _COARSE = Tolerance(1e-3, 0.01, 1e-2), Tolerance(0.05, 0.2, 0.1)


class Mismatch(NamedTuple):
    key: Key
    name: str
    run: np.ndarray
    plain: np.ndarray


def lossy_mode(notes: Recording) -> str | None:
    options = notes.options
    if options["grad_sync"] == "local_sgd" or options["model_averaging_period"]:
        return "local SGD"
    return "PowerSGD" if options["compression"] == "powersgd" else "ddp_comm_hook" if options["ddp_comm_hook"] else None


def check_gradients(launcher: Launcher, job: Job, ranks: list[Recording]) -> Check:
    notes = ranks[0]
    if mode := lossy_mode(notes):
        return skipped(f"{mode} does not promise the gradient of a plain loop")
    if unkept := next((each.unkept for each in ranks if each.unkept), None):
        return skipped(f"{unkept}, so no other loop can take the same ones")
    factors = _factors(ranks)
    works = [partial(replay, job, [each], factors[rank], rank) for rank, each in enumerate(ranks)]
    try:
        replays = launcher.run(works)
        if mismatch := next(_mismatches(notes, replays), None):
            if any(each.communicates for each in ranks):
                return _against_joined_batches(launcher, job, ranks, factors, mismatch)
            if reason := _doubt(notes, mismatch, replays, launcher.run(works[:1])[0]):
                return skipped(reason)
            return failed(_finding(notes, mismatch), *_explain(notes, mismatch, replays[0]))
    except Failure as failure:
        return Check(
            "skipped", f"the module does not run in one plain process: {failure.summary}", details=failure.details
        )
    has_own = notes.carried and len(ranks) > 1
    own = f", given each rank's own {listed(notes.carried)}, which training_step changes" if has_own else ""
    return _success(notes, replays, f"a plain one-process loop{own}")


def _factors(ranks: list[Recording]) -> list[list[float]]:
    """For each rank's batches, what turns the mean over all ranks and rounds into the mean that is promised."""
    options, windows = ranks[0].options, defaultdict(list)
    count = _replayable(ranks[0])
    for notes in ranks:
        for batch in notes.batches[:count]:
            windows[batch.position].append(batch)

    def weight(batch: Batch) -> float:
        return 0 if batch.is_stand_in else (batch.weight or 0) if options["loss_weight_key"] else 1

    def factor(batch: Batch) -> float:
        window, places = windows[batch.position], batch.accumulation * len(ranks)
        is_mean = options["loss_weight_key"] or window[-1].is_uneven
        total = sum(map(weight, window)) if is_mean else options["micro_batches_per_step"] or places
        return weight(batch) and weight(batch) * places / total

    return [list(map(factor, notes.batches[:count])) for notes in ranks]


def _replayable(notes: Recording) -> int:
    """How many batches: whole steps, of epochs that are as long as the first."""
    lengths: dict[int, int] = defaultdict(int)
    for key in notes.seen:
        lengths[key.epoch] += key.point == "batch"
    count = 0
    for number, batch in enumerate(notes.batches, 1):
        if lengths[batch.position[0]] != lengths[0]:
            break
        count = number if batch.position in notes.windows else count
    return count


def _mismatches(notes: Recording, replays: list[Replayed]) -> Iterator[Mismatch]:
    tolerance = _COARSE if notes.is_coarse else _FINE
    for key in _compared(replays):
        if key.point == "updated":
            for each in replays:
                for name, plain in each.own[key].items():
                    allowed = tolerance.update * _norm(plain) + 2 * each.rounding[key][name]
                    if _differs(each.run[key][name], plain, allowed):
                        yield Mismatch(key, name, each.run[key][name], plain)
            continue
        sides = [side for each in replays for side in (each.own[key], each.run[key])]
        blanks = {
            name: np.zeros_like(values) for side in sides for name, values in side.items() if name in notes.shared
        }
        own = {name: [each.own[key].get(name, blank) for each in replays] for name, blank in blanks.items()}
        sizes = {name: float(np.mean(list(map(_norm, parts)))) for name, parts in own.items()}
        floor = tolerance.floor * _norm(np.array(list(sizes.values())))
        if not np.isfinite(floor):  # a GradScaler's overflow
            continue
        for name, blank in blanks.items():
            runs, plain = [each.run[key].get(name, blank) for each in replays], np.mean(own[name], 0)
            # After a pass under no_sync, the ranks still hold their own.
            for run in [np.mean(runs, 0)] if key.point == "backward" else runs:
                if _differs(run, plain, tolerance.gradient * (sizes[name] + floor)):
                    yield Mismatch(key, name, run, plain)


def _compared(replays: list[Replayed]) -> list[Key]:
    return [key for key in replays[0].own if all(key in each.own for each in replays)]


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))


def _differs(run: np.ndarray, plain: np.ndarray, allowed: float) -> bool:
    return bool(np.isfinite(plain).all()) and not _norm(run - plain) <= allowed


def _success(notes: Recording, replays: list[Replayed], oracle: str) -> Check:
    if notes.not_finite:
        return failed(
            f"{notes.not_finite} is not finite after {counted(len(notes.windows), 'step')}",
            "The loss or its gradient is NaN or infinite, so there is nothing to compare.",
            "Lower the learning rate, or find the operation with Trainer(detect_anomaly=True).",
        )
    sizes = {key: sum(_norm(one) for each in replays for one in each.own[key].values()) for key in _compared(replays)}
    real = [key for key, size in sizes.items() if 0 < size < np.inf]
    if not (steps := {key[:2] for key in real if key.point != "updated"}.intersection(notes.windows)):
        return skipped("no step had a gradient that was finite and not zero")
    what = "gradients and updates" if any(key.point == "updated" for key in real) else "gradients"
    return passed(f"the {what} of {counted(len(steps), 'step')} are those of {oracle}")


def _doubt(notes: Recording, mismatch: Mismatch, replays: list[Replayed], again: Replayed) -> str | None:
    """Why a difference proves nothing."""
    first, second = (each.own.get(mismatch.key, {}).get(mismatch.name, np.zeros(1)) for each in (replays[0], again))
    if _differs(first, second, _FINE.gradient * _norm(second)):
        return "two plain loops over the same batches differ, so the step uses a source that no seed reaches"
    if any(each.drew_otherwise for each in replays):
        return "training_step draws other random numbers in one process than on several ranks"
    if mismatch.key.point == "backward" and (own := [name for name in notes.words if name.endswith(".backward")]):
        return f"{own[0]} gets averaged gradients in the run, and may edit them, which a plain loop cannot follow"
    return None


def _against_joined_batches(
    launcher: Launcher, job: Job, ranks: list[Recording], factors: list[list[float]], mismatch: Mismatch
) -> Check:
    """A loss that takes from other ranks stands for that of one large batch."""
    notes, reason = ranks[0], "training_step communicates, and the ranks' batches cannot be joined into one"
    if any(batch.has_drawn for batch in notes.batches) or notes.has_batch_norm:
        return skipped(f"{reason}, which would have other random numbers or BatchNorm statistics")
    if any(factor != 1 for own in factors for factor in own):
        return skipped(f"{reason}, since their weights differ")
    try:
        replays = launcher.run([partial(replay, job, ranks, factors[0], 0)])
    except Failure as failure:
        return skipped(f"{reason}: {failure.summary}")
    if not (joined := next(_mismatches(notes, replays), None)):
        return _success(notes, replays, "a plain one-process loop over the ranks' batches joined")
    places = listed(readers(notes.words, COLLECTIVES)) or "training_step"
    return failed(
        _finding(notes, joined),
        f"{places} takes values from other ranks, and the gradient is neither that of each rank's batch alone nor that "
        "of all batches joined. A gather or reduction passes no gradient back unless it is asked to.",
        "Use self.all_gather(..., sync_grads=True), and do not scale the loss or reduce gradients yourself.",
    )


def _finding(notes: Recording, mismatch: Mismatch) -> str:
    run, plain = mismatch.run, mismatch.plain
    what = "update" if mismatch.key.point == "updated" else "gradient"
    start = f"at step {notes.steps[mismatch.key]}, the {what} of {mismatch.name}"
    if not np.isfinite(run).all() or not _norm(plain):
        return f"{start} is not {'finite' if _norm(plain) else 'zero'}, as it is in a plain one-process loop"
    ratio = float(run @ plain / (plain @ plain))
    if _norm(run - ratio * plain) <= 0.02 * _norm(run - plain):
        return f"{start} is {ratio:.3g} times that of a plain one-process loop"
    return f"{start} differs from that of a plain one-process loop by {100 * _norm(run - plain) / _norm(plain):.3g}%"


def _explain(notes: Recording, mismatch: Mismatch, replayed: Replayed) -> tuple[str, str]:
    key, options, words = mismatch.key, notes.options, notes.words
    if key.point == "updated":
        for option, promise in ("elementwise_optimizers", "element"), ("whole_tensor_optimizers", "tensor"):
            if named := [name for name in options[option] or () if name.rpartition(".")[2] in notes.optimizers]:
                return (
                    f"{option} names {named[0].rpartition('.')[2]}, but that does not update each {promise} by itself, "
                    "so sharding makes it another algorithm.",
                    f"Remove it from {option}."
                    + (" If it takes norms of single tensors, use whole_tensor_optimizers." * (promise == "element")),
                )
        return (
            f"The gradients agree, so {listed(notes.optimizers)} or optimizer_step depends on the ranks.",
            "Compute the update from the weights, the gradients and the optimizer's state alone.",
        )
    hooks = {name: used for name, used in words.items() if name.rpartition(".")[2] in GRADIENT_HOOKS}
    if key.point == "clipped" or (key.point == "gradient" and key._replace(point="backward") in replayed.own):
        words = hooks if readers(hooks, COLLECTIVES | RANK | WORLD_SIZE) else words
        if places := readers(words, COLLECTIVES):
            return (
                f"{listed(places)} reduces gradients that the strategy has already averaged.",
                "Remove that collective. Hooks see the whole, averaged gradient.",
            )
        if hooks:
            return (
                f"{listed(list(hooks))} edits the averaged gradient by the rank, their number, or the rank's own data.",
                "Edit gradients in the same way on every rank, or change the loss instead.",
            )
    if places := readers(words, WORLD_SIZE):
        return (
            f"{listed(places)} reads the world size, and may scale the loss or the gradient by it.",
            "Return the mean loss of the batch. The strategy averages over the ranks.",
        )
    if places := readers(words, RANK):
        return (
            f"{listed(places)} reads the rank, so the ranks may not compute the same function.",
            "Compute the loss, and edit gradients, in the same way on every rank.",
        )
    return (
        "Something that the loss or a gradient hook reads differs between one process and several ranks.",
        "Look for state that is set from the rank or by a collective. If grad_sync='torch_ddp' passes, the fault is "
        "lightning_coll's: please report it.",
    )
