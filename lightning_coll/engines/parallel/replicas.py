"""Makes the ranks' models equal, and checks that they can be."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.buckets import real
from lightning_coll.engines.parallel.digest import checksums, tree_digest
from lightning_coll.engines.parallel.layout import split
from lightning_coll.engines.parallel.shardable import is_plain
from lightning_coll.errors import ConfigError, RankMismatchError
from lightning_coll.process.garbage import collector_paused
from lightning_coll.ranks import get_device

_CHUNK_BYTES = 2**23


def shared_parameters(module: nn.Module) -> dict[Tensor, str]:
    """The parameters that all ranks hold alike, with their names. Tied ones appear once."""
    ignored = _ignored(module)
    return {param: name for name, param in module.named_parameters() if name not in ignored}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def trained_parameters(module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[Tensor, str]:
    """The shared parameters, and those that only an optimizer knows of."""
    names = shared_parameters(module)
    known = set(map(id, module.parameters() if _ignored(module) else names))
    for number, optimizer in enumerate(optimizers):
        for position, param in enumerate(parameters_of(optimizer)):
            if id(param) not in known:
                names.setdefault(param, f"parameter {position} of optimizer {number}")
    return names


class SharedBuffers:
    """The buffers that all ranks hold alike, looked up at each use because forward may rebind them."""

    def __init__(self, module: nn.Module) -> None:
        ignored = _ignored(module)
        slots = {
            f"{prefix}.{key}" if prefix else key: (owner, key)
            for prefix, owner in module.named_modules()
            for key, _ in owner._buffers.items()  # a scripted module's table cannot be iterated
        }
        self._slots = {name: slot for name, slot in slots.items() if name not in ignored}

    def named(self) -> dict[str, Tensor]:
        found = {name: getattr(owner, key, None) for name, (owner, key) in self._slots.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.named().values()))


def check_same_shapes(module: nn.Module, control: ControlChannel, with_buffers: bool = True) -> None:
    """Refuse models whose tensors differ between ranks in name, order, shape or dtype."""
    tensors = {name: param for param, name in shared_parameters(module).items()}
    buffers = SharedBuffers(module).named()
    for name, tensor in (tensors | buffers).items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{name!r} has no shape yet. Run one forward pass before fit, to build lazy modules.")
        if type(tensor).__name__ == "DTensor":
            raise ConfigError(f"{name!r} is a DTensor, but every rank must hold it whole. Use ModelParallelStrategy.")
    tensors |= buffers if with_buffers else {}
    describe = cache(lambda dtype, shape: f"{dtype}{list(shape)}")
    check_same(control, "models", {name: describe(t.dtype, t.shape) for name, t in tensors.items()})


def check_same(control: ControlChannel, subject: str, facts: Mapping[str, str]) -> None:
    """Raise on every rank, naming the first entry that differs, unless all ranks hold the same ``facts``."""
    call = f"comparison of {subject}"
    key = int(tree_digest(["\0".join(facts), "\0".join(facts.values())])[:15], 16)
    largest, negated_smallest = control.all_max(call, [key, -key])
    if largest == -negated_smallest:
        return
    first, *others = control.gather(call, dict(facts))
    for rank, other in zip(control.ranks[1:], others, strict=True):
        names = [name for name in first | other if first.get(name) != other.get(name)]
        if names:
            here, there = (side.get(names[0], "missing") for side in (first, other))
            cause = f"{names[0]!r} is {here} on rank {control.ranks[0]} but {there} on rank {rank}"
        elif names := [name for name, twin in zip(first, other, strict=True) if name != twin]:
            cause = f"{names[0]!r} comes at another position on rank {rank}"
        else:
            continue
        raise RankMismatchError(f"The ranks' {subject} differ: {cause}. Build and freeze alike on every rank.")


def broadcast(tensors: Sequence[Tensor], comm: Communicator, label: str) -> None:
    """Give every rank the first rank's values."""
    if comm.size > 1 and tensors:
        _in_chunks(tensors, comm, lambda flat: comm.broadcast(flat.view(torch.uint8), 0, label).wait())


def average(tensors: Sequence[Tensor], comm: Communicator, label: str) -> None:
    """Replace each tensor with its mean over the ranks; integers take the first rank's values."""

    def mean(flat: Tensor) -> None:
        if flat.is_floating_point() or flat.is_complex():
            wide = flat.to(torch.promote_types(flat.dtype, torch.float32))
            comm.all_reduce(real(wide), label).wait()
            flat.copy_(wide.div_(comm.size))
        else:
            comm.broadcast(flat.view(torch.uint8), 0, label).wait()

    if comm.size > 1:
        _in_chunks(tensors, comm, mean)


def average_changes(tensors: Sequence[Tensor], comm: Communicator, label: str) -> None:
    """As ``average``, at twice the traffic, but an element that is equal on all ranks keeps its bits."""

    def mean(flat: Tensor) -> None:
        own = flat.clone()
        comm.broadcast(flat.view(torch.uint8), 0, label).wait()
        if flat.is_floating_point():
            change = torch.where(own == flat, 0, own - flat)
            average([change], comm, label)
            flat.add_(change)

    if comm.size > 1:
        _in_chunks(tensors, comm, mean)


def differing(tensors: Mapping[str, Tensor], comm: Communicator, device: torch.device, label: str) -> dict[str, Tensor]:
    """Those of ``tensors`` whose checksums are not the same on all ranks. If there are any to check, it waits."""
    plain = {name: t for name, t in tensors.items() if is_plain(t)}
    if not plain or comm.size == 1:
        return {}
    sums = torch.tensor([hash(words) // 2 for words in checksums(list(plain.values()))], device=device)
    bounds = torch.stack([sums, -sums])
    comm.all_reduce(bounds.view(-1), label, dist.ReduceOp.MAX).wait()
    return dict(compress(plain.items(), bounds.sum(0).tolist()))


def writable(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A view of ``tensor``'s distinct elements; of a copy, if given the tensor that it is ``like``."""
    # .data: a graph that is still alive may have saved the tensor, and would refuse a new version.
    data, strides = tensor.data, (tensor if like is None else like).stride()
    for dim, stride in enumerate(strides if 0 in strides else ()):
        if stride == 0 and data.shape[dim] > 1:  # an expanded tensor cannot be written as a whole
            data = data.narrow(dim, 0, 1)
    return data


def to_host(tree: Any) -> Any:
    """A copy of nested containers, with each tensor copied to host memory."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), tree)


@torch.no_grad()
@collector_paused()
def _in_chunks(tensors: Sequence[Tensor], comm: Communicator, change: Callable[[Tensor], None]) -> None:
    for chunk in _chunks(tensors):
        # Flattening a single tensor would not copy it.
        flat = _flatten_dense_tensors(chunk) if len(chunk) > 1 else torch.cat([chunk[0].reshape(-1)])
        flat = flat if comm.is_gloo else flat.to(get_device())  # NCCL takes nothing from host memory
        change(flat)
        torch._foreach_copy_(chunk, _unflatten_dense_tensors(flat, chunk))


def _chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    kinds = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() and tensor.layout == torch.strided:
            kinds[tensor.dtype, tensor.device].append(writable(tensor))
    for alike in kinds.values():
        for run in split([tensor.nbytes for tensor in alike], _CHUNK_BYTES):
            yield alike[run.start : run.stop]


def _ignored(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
