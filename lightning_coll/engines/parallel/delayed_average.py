"""An average of the ranks' weights that travels while they go on training."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_coll.comm.backend import Communicator, Transfer
from lightning_coll.engines.parallel.buckets import real
from lightning_coll.engines.parallel.layout import split
from lightning_coll.ranks import get_device

_CHUNK_BYTES = 2**28


class _Chunk:
    """Room for weights of one dtype and device, and for their sum."""

    def __init__(self, weights: Mapping[str, Tensor], comm: Communicator) -> None:
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.sent = next(iter(weights.values())).new_empty(sum(shape.numel() for shape in self.shapes.values()))
        device = self.sent.device if comm.is_gloo else get_device()  # NCCL takes nothing from host memory
        self.total = torch.empty_like(self.sent, device=device, dtype=torch.promote_types(self.sent.dtype, torch.float))

    def views(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([shape.numel() for shape in self.shapes.values()])
        return list(map(Tensor.view, pieces, self.shapes.values()))


class DelayedAverage:
    """Keeps its memory from one average to the next: on a CPU, fresh memory costs more than the transfer does."""

    def __init__(self) -> None:
        self._outline: list[tuple] = []
        self._chunks: list[_Chunk] = []
        self._transfers: list[Transfer] = []
        self._ranks = 1

    @property
    def is_in_flight(self) -> bool:
        return bool(self._transfers)

    @torch.no_grad()
    def send(self, weights: Mapping[str, Tensor], comm: Communicator, label: str) -> None:
        """Copy ``weights``, which may then change, and start their sum."""
        outline = [(name, weight.shape, weight.dtype, weight.device) for name, weight in weights.items()]
        if outline != self._outline:
            self._outline, self._chunks = outline, []
            self._chunks += [_Chunk(some, comm) for some in _alike(weights)]
        self._ranks = comm.size
        for chunk in self._chunks:
            torch._foreach_copy_(chunk.views(chunk.sent), [weights[name] for name in chunk.shapes])
            self._transfers.append(comm.all_reduce(real(chunk.total.copy_(chunk.sent)), label))

    def wait(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight in flight: its name, what this rank has sent, and the mean. Both are free until the next send."""
        transfers, self._transfers = self._transfers, []
        for transfer, chunk in zip(transfers, self._chunks, strict=False):
            transfer.wait()
            mean = chunk.total.div_(self._ranks).to(chunk.sent.device)
            yield from zip(chunk.shapes, chunk.views(chunk.sent), chunk.views(mean), strict=True)


def _alike(weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    kinds = defaultdict(list)
    for name, weight in weights.items():
        kinds[weight.dtype, weight.device].append((name, weight))
    for alike in kinds.values():
        for run in split([weight.nbytes for _, weight in alike], _CHUNK_BYTES):
            yield dict(alike[run.start : run.stop])
