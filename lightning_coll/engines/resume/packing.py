"""Many small tensors as one. Each tensor costs a pickle, a copy from the device and a record in the checkpoint."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.control import ControlChannel

Packed = tuple[Any, Tensor]
"""A tree's layout, in which a tuple stands for each tensor, and the tensors' bytes."""


def pack(tree: Any) -> Packed:
    """``tree`` holds dicts, lists, tensors and plain values. Tuples become lists."""
    pieces: dict[torch.device, list[Tensor]] = defaultdict(list)
    sizes: dict[torch.device, int] = defaultdict(int)

    def outline(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: outline(item) for key, item in node.items()}
        if isinstance(node, list | tuple):
            return [outline(item) for item in node]
        if not isinstance(node, Tensor):
            return node
        flat = node.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        pieces[node.device].append(flat)
        sizes[node.device] += len(flat)
        return str(node.dtype).removeprefix("torch."), list(node.shape), node.device, sizes[node.device] - len(flat)

    def place(node: Any) -> Any:
        if isinstance(node, tuple):
            dtype, shape, device, offset = node
            return dtype, shape, device.type == "cpu", starts[device] + offset
        if isinstance(node, dict):
            return {key: place(item) for key, item in node.items()}
        return [place(item) for item in node] if isinstance(node, list) else node

    layout = outline(tree)
    starts = {device: sum(list(sizes.values())[:number]) for number, device in enumerate(sizes)}
    return place(layout), _joined([torch.cat(flats).cpu() for flats in pieces.values()])


def unpack(layout: Any, data: Tensor, device: torch.device) -> Any:
    """Tensors that were not on the CPU go to ``device``."""
    if isinstance(layout, dict):
        return {key: unpack(item, data, device) for key, item in layout.items()}
    if isinstance(layout, list):
        return [unpack(item, data, device) for item in layout]
    if not isinstance(layout, tuple):
        return layout
    name, shape, on_cpu, start = layout
    tensor = torch.empty(math.prod(shape), dtype=getattr(torch, name), device="cpu")
    if tensor.numel():
        tensor.view(torch.uint8).copy_(data[start : start + tensor.nbytes])
    return tensor.view(shape).to("cpu" if on_cpu else device)


def collect(trees: Mapping[str, Any], control: ControlChannel | None) -> dict[str, Any]:
    """On the first rank: for each name, all ranks' trees as one table, with what they have in common stored once."""
    own = {name: pack(tree) for name, tree in trees.items()}
    if control is None:
        return {name: table([packed]) for name, packed in own.items()}
    call = "save_checkpoint (each rank's state)"
    first = control.broadcast(call, {name: layout for name, (layout, _) in own.items()}, control.ranks[0])
    sent = {name: (None if layout == first[name] else [layout], data) for name, (layout, data) in own.items()}
    ranks = control.gather_to_first(call, sent)
    return {
        name: table([((rank[name][0] or [first[name]])[0], rank[name][1]) for rank in ranks]) for name in trees if ranks
    }


def table(ranks: Sequence[Packed]) -> dict[str, Any]:
    layouts: list[Any] = []
    blocks: list[Tensor] = []
    rows, size = [], 0
    for layout, data in ranks:
        if not layouts or layout is not layouts[0]:
            layouts.append(layout)
        if blocks and torch.equal(data, blocks[0]):
            start = 0
        else:
            start, size = size, size + len(data)
            blocks.append(data)
        rows.append([0 if layout is layouts[0] else len(layouts) - 1, start])
    return {"layouts": layouts, "rows": rows, "data": _joined(blocks)}


def row(saved: Mapping[str, Any], rank: int, device: torch.device) -> Any:
    """One rank's tree from a table."""
    layout, start = saved["rows"][rank]
    return unpack(saved["layouts"][layout], saved["data"][start:], device)


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(blocks)) if blocks else torch.empty(0, dtype=torch.uint8, device="cpu")
