"""The doctor's measurements, in the convention of nccl-tests, on the channel that carries the gradients."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_coll import collectives
from lightning_coll.collectives import groups
from lightning_coll.comm.backend import Transfer

_WARM_UPS = 3


def measure(sizes: Sequence[int], iterations: int) -> list[dict[str, Any]]:
    """Time each collective on float32. A size is that of the whole buffer, rounded up so that the ranks divide it."""
    world, comm = groups.world, groups.world.comm
    world.control.all_max(f"lightning-coll-doctor --sizes {' '.join(map(str, sizes))} --iterations {iterations}")
    share = (world.size - 1) / world.size
    # The factor turns bytes per second into the load on a link, which compares across collectives and job sizes.
    kinds: dict[str, tuple[float, Callable[[Tensor, str], Transfer]]] = {
        "all_reduce": (2 * share, comm.all_reduce),
        "reduce_scatter": (share, comm.reduce_scatter),
        "all_gather": (share, comm.all_gather),
        "broadcast": (1.0, lambda flat, label: comm.broadcast(flat, 0, label)),
    }
    rows = []
    for name, (bus_factor, start) in kinds.items():
        for size in sizes:
            flat = torch.zeros(-(-size // (4 * world.size)) * world.size, dtype=torch.float32, device=world.device)
            seconds = _seconds_per_call(partial(_finish, start, flat, name), iterations)
            algbw = flat.nbytes / seconds / 1e9
            row = {"collective": name, "bytes": flat.nbytes, "time_us": seconds * 1e6}
            rows.append(row | {"algbw_gb_s": algbw, "busbw_gb_s": algbw * bus_factor})
    return rows


def control_latency(iterations: int) -> float:
    """Microseconds for one exchange on the control channel, which each public collective and optimizer step pays."""
    return _seconds_per_call(collectives.barrier, iterations) * 1e6


def _finish(start: Callable[[Tensor, str], Transfer], flat: Tensor, label: str) -> None:
    start(flat, label).wait()


def _seconds_per_call(call: Callable[[], object], iterations: int) -> float:
    """The mean over the calls and the ranks."""
    _repeat(call, _WARM_UPS)
    collectives.barrier()
    started = time.perf_counter()
    _repeat(call, iterations)
    seconds = torch.tensor((time.perf_counter() - started) / iterations, dtype=torch.float64)
    return collectives.all_reduce(seconds, "mean").item()


def _repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()
    if groups.world.device.type == "cuda":
        torch.cuda.synchronize(groups.world.device)
