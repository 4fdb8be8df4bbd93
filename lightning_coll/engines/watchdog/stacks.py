"""Reads this process's stacks: what a thread is doing in a word, and everything for the report file."""

import gc
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import torch

from lightning_coll.comm import calls
from lightning_coll.process.call_site import FrameCopy, Stack, outwards, user_line_among
from lightning_coll.process.packages import source_name

COMPILING = "torch.compile"
CHECKPOINT = "a checkpoint"
PREPARING = "prepare_data"
LOADING = "its data loader"
BACKWARD = "backward"
RAW = "torch.distributed."
KNOWN_SLOW = (COMPILING, CHECKPOINT, PREPARING)

_BY_FUNCTION = {
    "_compile": ("torch._dynamo.", COMPILING),
    "compile_fx_inner": ("torch._inductor.", COMPILING),
    "autotune_to_one_config": ("torch._inductor.", COMPILING),
    "save_checkpoint": ("lightning", CHECKPOINT),
    "remove_checkpoint": ("lightning", CHECKPOINT),
    "on_rank_zero": ("lightning_coll.engines.checkpoints.", CHECKPOINT),
    "_work": ("lightning_coll.engines.checkpoints.", CHECKPOINT),
    "load_checkpoint": ("lightning", CHECKPOINT),
    "prepare_data": ("lightning", PREPARING),
    "__next__": (("torch.utils.data.", "lightning.pytorch.loops.fetchers"), LOADING),
    "_distributed_broadcast_coalesced": ("torch.nn.parallel.", f"{RAW}broadcast"),
    "_engine_run_backward": ("torch.autograd.", BACKWARD),
}
_FLIGHT_RECORDS = 8

_paused_thresholds: list[int] = []


def by_thread() -> dict[int, list[tuple[FrameCopy, int]]]:
    """Each thread's stack, innermost first.

    No real frame leaves here. If its function returned meanwhile, the caller's thread would finalise the locals, and
    an abandoned generator would leave its ``torch.no_grad()`` on the wrong thread.
    """
    with _without_collections():
        return {
            thread: [(FrameCopy(frame.f_code, frame.f_globals), line) for frame, line in outwards(innermost)]
            for thread, innermost in sys._current_frames().items()
        }


@contextmanager
def _without_collections() -> Iterator[None]:
    """Python 3.11 may collect garbage while it builds a frame object, and freeing a tensor gives up the GIL.

    If the frame's thread then returns from it, the process crashes. The threshold is used because programs turn the
    collector itself on and off.
    """
    if sys.version_info < (3, 12):
        _paused_thresholds.append(gc.get_threshold()[0])
        gc.set_threshold(0)
    try:
        yield
    finally:
        _resume_collections()


def _resume_collections() -> None:
    if _paused_thresholds:
        gc.set_threshold(gc.get_threshold()[0] or _paused_thresholds[0])
        _paused_thresholds.clear()


os.register_at_fork(after_in_child=_resume_collections)


def activity(stack: Stack) -> str:
    """The innermost thing we recognise on a stack that is given innermost first, or an empty string."""
    raw, stack = "", list(stack)
    if any(frame.f_code.co_name == "rank_zero_first" for frame, _ in stack):  # Fabric's place to prepare data
        return PREPARING
    for frame, _ in stack:
        module, function = source_name(str(frame.f_globals.get("__name__"))), frame.f_code.co_name
        if module == "torch.distributed.distributed_c10d":
            raw = RAW + function  # the outermost of these is the one that was called
        elif raw and not module.startswith(RAW):
            break
        elif function in _BY_FUNCTION and module.startswith(_BY_FUNCTION[function][0]):  # type: ignore[arg-type]
            return _BY_FUNCTION[function][1]
    return raw


def writing_checkpoint() -> bool:
    """Whether any thread is in the middle of writing one, and is not just waiting for other ranks."""
    waits = calls.in_flight()
    return any(thread not in waits and activity(stack) == CHECKPOINT for thread, stack in by_thread().items())


def raised_at(exception: BaseException) -> list[tuple[FrameType, int]]:
    """The stack of an exception, innermost first."""
    inside = list(traceback.walk_tb(exception.__traceback__))  # it ends at the frame that has caught it
    return [*reversed(inside), *outwards(inside[0][0].f_back if inside else None)]


def short_traceback(exception: BaseException) -> str:
    """The frames from the innermost user line on, and the message."""
    stack = raised_at(exception)
    line = user_line_among(stack)
    depth = next((i for i in range(len(stack)) if user_line_among(stack[i : i + 1]) == line), 0)
    kept = stack[: depth + 1] if depth < 5 else [*stack[:3], stack[depth]]
    frames = traceback.StackSummary.extract(reversed(kept)).format()
    if depth >= 5:
        frames.insert(1, "  ...\n")
    message = "".join(traceback.format_exception_only(exception))[:2000]
    return f"Traceback (most recent call last):\n{''.join(frames)}{message}".rstrip()


def everything(exception: BaseException | None) -> str:
    """The exception, if any, and the stack of each thread but the watchdog's."""
    parts = traceback.format_exception(exception) if exception else []
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, stack in sorted(by_thread().items(), key=lambda item: item[0] != threading.main_thread().ident):
        name = names.get(ident, "not started by Python")
        if not name.startswith("watchdog"):
            summary = traceback.StackSummary.extract(reversed(stack))  # type: ignore[arg-type]
            parts += [f"Thread {name}:\n", *summary.format()]
    return "".join(parts)


def flight_records() -> str:
    """The unfinished collectives in torch's flight recorder, one per line. It has no public interface."""
    lines = []
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            dump = json.loads(getattr(torch._C._distributed_c10d, name)(includeCollectives=True, onlyActive=False))
            unfinished = [entry for entry in dump["entries"] if not entry["retired"]]
            lines += [
                f"  {entry['profiling_name']} #{entry['collective_seq_id']} in group {entry['process_group'][0]}: "
                f"{entry['input_sizes']} {entry['input_dtypes']}, {entry['state']}\n"
                for entry in unfinished[:_FLIGHT_RECORDS]
            ]
    return "".join(["Flight recorder, unfinished collectives:\n", *lines]) if lines else ""
