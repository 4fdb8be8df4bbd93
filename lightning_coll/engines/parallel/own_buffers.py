"""Carries buffers that are not broadcast over a resume. The module's ``state_dict`` holds only the first rank's."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.digest import checksums
from lightning_coll.engines.parallel.options import LoopTraits
from lightning_coll.engines.parallel.replicas import SharedBuffers, to_host, writable
from lightning_coll.engines.parallel.shardable import is_plain

_CALL = "save of each rank's buffers"


def gather(module: nn.Module, loop: LoopTraits) -> list[dict[str, Tensor]]:
    """On the first rank: those of each rank's buffers that differ from its own. Collective."""
    control, buffers = groups.world.control, _buffers(module, loop)
    sums = dict(zip(buffers, checksums(list(buffers.values())), strict=True))
    first = control.broadcast(_CALL, sums, control.ranks[0])
    own = {name: buffer for name, buffer in buffers.items() if sums[name] != first.get(name)}
    return control.gather_to_first(_CALL, to_host(own))


def restore(module: nn.Module, loop: LoopTraits, saved: Sequence[Mapping[str, Tensor]]) -> None:
    """On another number of ranks, all keep the first rank's."""
    world, buffers = groups.world, _buffers(module, loop)
    for name, value in saved[world.rank].items() if len(saved) == world.size else ():
        if name in buffers and buffers[name].shape == value.shape:
            writable(buffers[name]).copy_(writable(value, like=buffers[name]))


def _buffers(module: nn.Module, loop: LoopTraits) -> dict[str, Tensor]:
    found = SharedBuffers(module).named() | {f"average {name}": t for name, t in loop.moving_averages().items()}
    return {name: t for name, t in found.items() if is_plain(t) and not isinstance(t, nn.Parameter)}
