"""An average of the ranks' weights that travels while they go on training."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.buckets import real
from lightning_coll.engines.parallel.layout import split
from lightning_coll.ranks import get_device

_CHUNK_BYTES = 2**28


class DelayedAverage:
    """Building it copies ``weights`` and starts their sum. They may change at once."""

    def __init__(self, weights: Mapping[str, Tensor], comm: Communicator, label: str) -> None:
        self._size, self._chunks = comm.size, []
        for chunk in _chunks(weights):
            own = torch.cat([weight.detach().reshape(-1) for weight in chunk.values()])
            device = own.device if comm.is_gloo else get_device()  # NCCL takes nothing from host memory
            total = own.to(device, torch.promote_types(own.dtype, torch.float32), copy=True)
            shapes = {name: weight.shape for name, weight in chunk.items()}
            self._chunks.append((shapes, own, total, comm.all_reduce(real(total), label)))

    def wait(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight's name, the value that this rank has sent, and the ranks' mean. The caller may overwrite both."""
        for shapes, own, total, transfer in self._chunks:
            transfer.wait()
            means, sizes = total.div_(self._size).to(own.device), [shape.numel() for shape in shapes.values()]
            for (name, shape), sent, mean in zip(shapes.items(), own.split(sizes), means.split(sizes), strict=True):
                yield name, sent.view(shape), mean.view(shape)


def _chunks(weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    kinds = defaultdict(list)
    for name, weight in weights.items():
        kinds[weight.dtype, weight.device].append((name, weight))
    for alike in kinds.values():
        for run in split([weight.nbytes for _, weight in alike], _CHUNK_BYTES):
            yield dict(alike[run.start : run.stop])
