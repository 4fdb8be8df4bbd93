"""The checks that ask for equal bits: ``"replicas"``, ``"resume"`` and ``"world_size"``."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import NamedTuple

from lightning_coll.verify.gradients import lossy_mode
from lightning_coll.verify.launch import Failure
from lightning_coll.verify.probe import Key
from lightning_coll.verify.recording import Recording
from lightning_coll.verify.report import Check, counted, failed, listed, passed, skipped
from lightning_coll.verify.suspects import COLLECTIVES, GRADIENT_HOOKS, RANK, WORLD_SIZE, readers

_WEIGHTS = ("weights", "updated", "final")
_GRADIENTS = ("gradient", "clipped")
_SAVE_IT = "Save it in on_save_checkpoint and restore it in on_load_checkpoint"


class Difference(NamedTuple):
    key: Key
    name: str
    values: tuple[str | None, str | None]


def _differences(some: Recording, other: Recording, points: Collection[str]) -> Iterator[Difference]:
    """In the order in which they came, at the moments that both runs have."""
    for key, values in some.seen.items():
        if key.point in points and (others := other.seen.get(key)) is not None:
            for name in values | others:
                if values.get(name) != others.get(name):
                    yield Difference(key, name, (values.get(name), others.get(name)))


def _describe(notes: Recording, difference: Difference) -> str:
    step, name = notes.steps[difference.key], difference.name
    if difference.key.point == "settings":
        return f"at step {step}, {name}"
    if difference.key.point in _GRADIENTS:
        return f"at step {step}, the gradient of {name}"
    moment = {"weights": "at the start of step", "updated": "after step", "final": "at the end of fit, after step"}
    return f"{moment[difference.key.point]} {step}, {name}"


def _earliest(notes: Recording, differences: list[Difference | None]) -> tuple[int, Difference] | None:
    order = {key: number for number, key in enumerate(notes.seen)}
    found = [(rank, each) for rank, each in enumerate(differences) if each]
    return min(found, key=lambda pair: order.get(pair[1].key, len(order)), default=None)


def _changing(notes: Recording) -> set[str]:
    """The attributes that training has changed."""
    first, *later = (values for key, values in notes.seen.items() if key.point == "attributes")
    return {name for values in later for name in values | first if values.get(name) != first.get(name)}


def _with_values(differences: list[Difference], pattern: str) -> str:
    return listed(
        [pattern.format(each.name, *(value or "its default" for value in each.values)) for each in differences], 3
    )


def check_replicas(ranks: list[Recording]) -> Check:
    notes = ranks[0]
    if len(ranks) == 1:
        return skipped("there is only one rank")
    if lossy_mode(notes) == "local SGD":
        return skipped("under local SGD the ranks' weights differ by design")
    has_one_model = notes.options["broadcast_buffers"]

    def counts(each: Difference) -> bool:
        """Buffers are rank 0's only at times, as at the end."""
        if each.key.point == "settings" or each.name in notes.shared:
            return True
        return each.key.point == "final" and has_one_model and each.name not in notes.own

    points = (*_WEIGHTS, "clipped", "settings")
    found = _earliest(notes, [next(filter(counts, _differences(notes, other, points)), None) for other in ranks])
    if found is None:
        return passed(f"{len(ranks)} ranks hold the same weights after each of {counted(len(notes.windows), 'step')}")
    rank, first = found
    finding = f"{_describe(notes, first)} differs between rank 0 and rank {rank}"
    if first.key.point == "settings":
        return failed(
            f"{finding}: {first.values[0]} and {first.values[1]}",
            "A scheduler or a hook sets the learning rate from the rank, or from a value of the rank's own batches.",
            "Set it from global_step, or from a metric that is logged with sync_dist=True.",
        )
    if first.key.point == "clipped":
        hooks = [name for name in notes.words if name.rpartition(".")[2] in GRADIENT_HOOKS]
        return failed(
            finding,
            f"{listed(hooks) or 'A hook'} edits the averaged gradient by the rank, or by the rank's own data.",
            "Edit gradients in the same way on every rank, or change the loss instead.",
        )
    writers = readers(notes.words, {"data", "no_grad", "copy_", "add_", "mul_", "sub_", "lerp_", "clamp_", "fill_"})
    return failed(
        finding,
        f"{listed(writers) or 'Something'} changes that weight outside the optimizer, on some ranks only or from a "
        "rank's own batch or random numbers. Only gradients are averaged.",
        "Make the same change on every rank: reduce what it is computed from, or draw it in on_train_batch_end.",
    )


def crashed_on_several(failure: Failure, world: int) -> Check:
    """For a module that trains on one rank, or one that hangs."""
    if failure.is_hang:
        return failed(
            f"the run on {counted(world, 'rank')} hangs: {failure.summary}",
            "Some ranks wait in a collective or barrier that the others never call, or a call does not return.",
            "Call every collective on every rank. If a call is only slow, raise hang_timeout_s.",
            failure.details,
        )
    return failed(
        f"the module trains on one rank, but not on {world}. Rank {failure.rank}: {failure.summary}",
        "The ranks do not build the same model, or do not run the same code.",
        "Keep the model and each collective independent of the rank.",
        failure.details,
    )


def _first_in_bits(some: list[Recording], others: list[Recording]) -> tuple[int, Difference] | None:
    def first(one: Recording, other: Recording) -> Difference | None:
        found = _differences(one, other, (*_WEIGHTS, *_GRADIENTS, "settings"))
        return next((each for each in found if each.name not in one.unsaved), None)

    return _earliest(some[0], list(map(first, some, others)))


def _up_to(last: Key, differences: Iterator[Difference]) -> list[Difference]:
    """Those of the first moment that has any, if that is not after ``last``."""
    found = [each for each in differences if each.key[:2] <= last[:2]]
    return [each for each in found if each.key == found[0].key]


def _lost(unbroken: Recording, resumed: Recording) -> list[Difference]:
    """The attributes that change in training, and with which the resumed run does not begin."""
    changing = _changing(unbroken)
    start = next((key for key in resumed.seen if key.point == "attributes"), None)
    found = _differences(unbroken, resumed, ["attributes"])
    return [each for each in found if each.key == start and each.name in changing]


def _lost_averages(unbroken: Recording, resumed: Recording, lost: list[Difference]) -> list[Difference]:
    """Those with the shape of a weight that never find back, as a copy of the last step's weights would."""
    end = next((key for key in reversed(resumed.seen) if key.point == "attributes"), None)
    return [
        each
        for each in lost
        if end is not None
        and end != each.key
        and (each.values[0] or "").rpartition(" ")[0] in unbroken.matrices
        and resumed.seen[end].get(each.name) != unbroken.seen.get(end, resumed.seen[end]).get(each.name)
    ]


def check_resume(unbroken: list[Recording], resume: Callable[[], list[Recording]]) -> Check:
    notes = unbroken[0]
    if notes.saved_at in (None, notes.windows[-1]):
        return skipped(f"the run ended after {counted(len(notes.windows), 'step')}, too soon to stop and go on")
    place = "in mid-epoch" if notes.is_mid_epoch else "at an epoch's end (an epoch has no more steps)"
    stop = f"a resume from step {notes.saved_step}"
    try:
        resumed = resume()
    except Failure as failure:
        return failed(
            f"{stop} fails on rank {failure.rank}: {failure.summary}",
            "The code counts on something that only a run from the start has set up, or the checkpoint does not load.",
            "Create it in __init__ or setup, and restore its value in on_load_checkpoint.",
            failure.details,
        )
    expected = [window for window in notes.windows if window > notes.saved_at]
    made = [window for window in resumed[0].windows if window > notes.saved_at]
    found = _first_in_bits(unbroken, resumed)
    rank, last = (found[0], found[1].key) if found else (0, next(reversed(notes.seen)))
    one, other = unbroken[rank], resumed[rank]
    # What one rank has lost shows in the gradient of all.
    by_name: dict[str, Difference] = {}
    for each in chain.from_iterable(map(_lost, unbroken, resumed)):
        by_name.setdefault(each.name, each)
    lost = list(by_name.values())
    averages = _lost_averages(notes, resumed[0], lost)
    lost = [each for each in lost if each.name.rpartition(".")[0] not in by_name]  # a list, and not also its items
    lost_text = _with_values(lost, "{} ({} unbroken, {} resumed)")
    if found is None and made == expected:
        if averages:
            return failed(
                f"at step {notes.steps[averages[0].key]}, {averages[0].name} differs from the unbroken run's, "
                f"after {stop}",
                "Tensors with the shapes of the weights, such as a moving average, change in training and are not "
                f"saved: {listed([each.name for each in averages], 3)}.",
                "Make them a submodule or buffers, return them from the callback's state_dict, or use ShardedEMA.",
            )
        note = f". Not restored, with no effect on these steps: {listed([each.name for each in lost])}" if lost else ""
        return passed(f"{stop}, {place}, has the unbroken run's bits for {counted(len(expected), 'step')}{note}")
    finding = f"after {stop}, the run makes {counted(len(made), 'step')} where the unbroken one made {len(expected)}"
    if found is not None:
        finding = f"{_describe(one, found[1])} differs from the unbroken run's, after {stop}"
    if made != expected or any(
        _up_to(last, _differences(*pair, ["batch"])) for pair in zip(unbroken, resumed, strict=True)
    ):
        return failed(
            finding,
            "The resumed run gets other batches. The dataset, sampler or loader keeps state that is not saved, or uses "
            "a source of randomness that no seed reaches.",
            "Draw from the global generators or a seeded one, and give a loader that keeps a place state_dict and "
            "load_state_dict.",
        )
    assert found is not None
    if found[1].key.point == "weights" and found[1].key[:2] == made[0] and not found[1].key.repeat:
        return failed(
            finding,
            f"The checkpoint does not hold {found[1].name}, or a hook like on_train_start overwrites it later.",
            "Register it with the module, and initialise it only in __init__ or where global_step is 0.",
        )
    if not _is_repeatable(resumed, resume):
        return failed(
            finding,
            "Two resumes from one checkpoint differ too. The step uses a source of randomness that no seed reaches, "
            "such as the clock or an unseeded generator, or a kernel that is not deterministic.",
            "Draw from the global generators, or one that the module holds. deterministic=True names such kernels.",
        )
    if buffers := [each.name for each in lost if any(each.name.endswith(f".{name}") for name in one.unsaved)]:
        return failed(
            finding,
            f"A buffer with persistent=False changes in training and is not saved: {listed(buffers)}.",
            "Register it with persistent=True.",
        )
    if own := [each.name for each in lost if each.values[1] == notes.seen.get(each.key, {}).get(each.name, "")]:
        return failed(
            finding,
            f"Each rank has its own {listed(own)}, but the checkpoint holds only rank 0's.",
            "Reduce what it is computed from over the ranks, so that all have the same value.",
        )
    if lost:
        return failed(
            finding,
            f"A plain attribute changes in training and is not saved: {lost_text}.",
            f"{_SAVE_IT} (in a callback or optimizer: state_dict), make it a buffer, or compute it from global_step.",
        )
    if found[1].key.point == "settings":
        return failed(
            f"{finding}: {found[1].values[1]} for {found[1].values[0]}",
            "A scheduler that Lightning does not know of, or one whose state_dict is incomplete, starts again.",
            "Return the scheduler from configure_optimizers, and keep its state in its own attributes.",
        )
    if stale := [each.name for each in _up_to(last, _differences(one, other, ["backward"])) if not each.values[1]]:
        return failed(
            finding,
            f"The step uses gradients that an earlier step has left, which no checkpoint holds: {listed(stale)}.",
            "Call zero_grad() after each optimizer's step, and clip only the parameters of the one that steps.",
        )
    holder = "The optimizer" if found[1].key.point == "updated" else "An object of yours, a closure or a global"
    return failed(finding, f"{holder} has state that changes in training and is not saved.", f"{_SAVE_IT}.")


def _is_repeatable(resumed: list[Recording], resume: Callable[[], list[Recording]]) -> bool:
    try:
        return _first_in_bits(resumed, resume()) is None
    except Failure:
        return True


def check_world_size(several: list[Recording], alone: Recording) -> Check:
    notes, world = several[0], len(several)
    found = _first_in_bits([notes], [alone])
    if found is None and notes.windows == alone.windows:
        return passed(f"1 rank and {world} have the same bits for {counted(len(notes.windows), 'step')}")
    if found is None:
        return failed(
            f"1 rank makes {counted(len(alone.windows), 'step')} where {world} make {len(notes.windows)}",
            "The length of the data, or a stop, depends on the world size.",
            "Give every rank the whole dataset, and count in global_step.",
        )
    first = found[1]
    finding = f"{_describe(notes, first)} differs between 1 rank and {world}"
    if first.key.point == "settings":
        return failed(
            f"{finding}: {first.values[1]} and {first.values[0]}",
            "The learning rate depends on the world size, or on a count of one rank's batches.",
            "Compute it from micro_batches_per_step and global_step.",
        )
    if _batches(several, first.key) != _batches([alone], first.key):
        return failed(
            finding,
            "The step has other batches. The batch size or the dataset depends on the ranks, or the dataset has a "
            "generator or counter of its own.",
            "Build the same loader on every rank, and draw from the global generators.",
        )
    changing = _changing(notes)
    stateful = _up_to(first.key._replace(window=first.key.window + 1), _differences(notes, alone, ["attributes"]))
    if stateful := [each for each in stateful if each.name in changing]:
        return failed(
            finding,
            "An attribute or generator changes with each batch, and each rank sees only its own batches: "
            f"{_with_values(stateful, '{0} ({2} on 1 rank, {1} on several)')}.",
            "Compute it from global_step or trainer.strategy.micro_batch_index, and draw from the global generators.",
        )
    for words, cause, fix in (
        ({"batch_idx"}, "reads batch_idx, which counts one rank's batches", "Use trainer.strategy.micro_batch_index"),
        (COLLECTIVES, "takes values from other ranks, whose number varies", "Compute the loss from one batch alone"),
        (WORLD_SIZE | RANK, "reads the rank or the world size", "Use micro_batch_index and micro_batches_per_step"),
    ):
        if places := readers(notes.words, words):
            return failed(finding, f"{listed(places)} {cause}.", f"{fix}.")
    return failed(
        finding,
        "The step uses state that depends on the batches that this rank has seen, or randomness that no seed reaches.",
        "Let the loss depend on the weights, the batch, global_step and the global generators alone.",
    )


def _batches(ranks: list[Recording], moment: Key) -> set[str]:
    """Those of that step, without stand-ins."""
    found = (values for notes in ranks for key, values in notes.seen.items() if key[:3] == (*moment[:2], "batch"))
    return {values["batch"] for values in found if "batch" in values}
