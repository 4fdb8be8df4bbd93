"""Many small tensors as one. Each tensor costs a pickle, a copy from the device and a record in the checkpoint."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.control import ControlChannel

Packed = tuple[Any, Tensor]
"""A tree's layout, in which a tuple stands for each tensor, and the tensors' bytes."""
Changes = list[tuple[tuple[Any, ...], Any]]
"""Paths of keys in a layout, and what stands there."""

_CALL = "save_checkpoint (each rank's state)"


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

    def place(spot: tuple) -> tuple:
        dtype, shape, device, offset = spot
        return dtype, shape, device.type == "cpu", starts[device] + offset

    layout = outline(tree)
    starts = {device: sum(list(sizes.values())[:number]) for number, device in enumerate(sizes)}
    return _map_tensors(layout, place), _joined([torch.cat(flats).cpu() for flats in pieces.values()])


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


def collect(trees: Mapping[str, Any], item: Any, control: ControlChannel | None) -> tuple[dict[str, Any], list[Any]]:
    """On the first rank: for each name, all ranks' trees as one table; and each rank's ``item``.

    A rank sends only what it does not have in common with the others, which may be a value for each layer of a model.
    """
    own = {name: pack(tree) for name, tree in trees.items()}
    if control is None or len(control.ranks) == 1:
        return {name: table([packed]) for name, packed in own.items()}, [item]
    own, common = _without_common(own, control)
    first = control.broadcast(_CALL, {name: layout for name, (layout, _) in own.items()}, control.ranks[0])
    sent = {name: (list(_changes(layout, first[name])), data) for name, (layout, data) in own.items()}
    ranks = control.gather_to_first(_CALL, (sent, item))
    tables = {}
    for name in trees if ranks else ():
        tables[name] = table([(_changed(first[name], rank[name][0]), rank[name][1]) for rank, _ in ranks])
        tables[name]["data"] = _joined([tables[name]["data"], *common[name]])
    return tables, [item for _, item in ranks]


def _without_common(
    own: Mapping[str, Packed], control: ControlChannel
) -> tuple[dict[str, Packed], dict[str, list[Tensor]]]:
    """Take out the tensors whose bytes every rank has. They go to the table's end, from which their starts count."""
    contents: dict[str, dict[bytes, Tensor]] = {name: {} for name in own}

    def note(name: str, spot: tuple) -> tuple:
        dtype, shape, on_cpu, start = spot
        content = own[name][1][start : start + math.prod(shape) * getattr(torch, dtype).itemsize]
        contents[name][digest := hashlib.sha256(content.numpy().data).digest()[:16]] = content
        return dtype, shape, on_cpu, digest

    layouts = {name: _map_tensors(layout, partial(note, name)) for name, (layout, _) in own.items()}
    offered = control.broadcast(_CALL, [(name, one) for name in own for one in contents[name]], control.ranks[0])
    lacking = control.any_of(_CALL, [digest not in contents[name] for name, digest in offered])
    shared = [pair for pair, is_lacking in zip(offered, lacking, strict=True) if not is_lacking]
    rest, common = {}, {}
    for name, layout in layouts.items():
        ours = {digest: contents[name][digest] for owner, digest in shared if owner == name}
        # One byte follows, since a slice cannot end at -0.
        common[name] = [*ours.values(), torch.zeros(1, dtype=torch.uint8, device="cpu")] if ours else []
        starts = accumulate(map(len, ours.values()), initial=-sum(map(len, common[name])))
        rest[name] = _laid_out(layout, contents[name], dict(zip(ours, starts, strict=False)))
    return rest, common


def _laid_out(layout: Any, contents: Mapping[bytes, Tensor], starts: Mapping[bytes, int]) -> Packed:
    """``layout`` has digests in place of starts. Those that are not in ``starts`` make up the data."""
    blocks: list[Tensor] = []
    size = 0

    def place(spot: tuple) -> tuple:
        nonlocal size
        if (digest := spot[-1]) in starts:
            return *spot[:-1], starts[digest]
        blocks.append(contents[digest])
        size += len(blocks[-1])
        return *spot[:-1], size - len(blocks[-1])

    return _map_tensors(layout, place), _joined(blocks)


def _map_tensors(layout: Any, change: Callable[[tuple], tuple]) -> Any:
    if isinstance(layout, tuple):
        return change(layout)
    if isinstance(layout, dict):
        return {key: _map_tensors(item, change) for key, item in layout.items()}
    return [_map_tensors(item, change) for item in layout] if isinstance(layout, list) else layout


def _changes(layout: Any, base: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(layout, dict) and isinstance(base, dict) and list(layout) == list(base):
        for key, item in layout.items():
            yield from _changes(item, base[key], (*path, key))
    elif type(layout) is not type(base) or layout != base:
        yield path, layout


def _changed(base: Any, changes: Changes) -> Any:
    """What has not changed is ``base``'s own object."""
    if not changes or not changes[0][0]:
        return changes[0][1] if changes else base
    below: dict[Any, Changes] = defaultdict(list)
    for (key, *path), value in changes:
        below[key].append((tuple(path), value))
    return base | {key: _changed(base[key], inner) for key, inner in below.items()}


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
