"""Hashes and checksums of tensors that depend on their values alone, not on device or memory layout."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_CHUNK = 2**20
_WORDS = {1: torch.uint8, 2: torch.int16}


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """16 bytes that change with any bit, the shape or the dtype."""
    values = _flat(tensor.detach().to_dense().cpu())
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if values.numel():
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.digest()[:16]


def tree_digest(tree: Any) -> str:
    """A hex digest of nested mappings and sequences of tensors and plain values."""
    return hashlib.sha256(b"".join(_leaves(tree))).hexdigest()[:32]


def without_empty_entries(saved: Any) -> Any:
    """Merely looking up a parameter's state leaves an empty entry. A wrapper's layout may be anything."""
    state = saved.get("state", {}) if isinstance(saved, Mapping) else None
    if not isinstance(state, Mapping):
        return saved
    return {**saved, "state": {key: entry for key, entry in state.items() if not isinstance(entry, dict) or entry}}


def _leaves(node: Any) -> Iterator[bytes]:
    if isinstance(node, torch.Tensor):
        yield tensor_digest(node)
    elif isinstance(node, Mapping | list | tuple):
        items = sorted(node.items(), key=lambda item: str(item[0])) if isinstance(node, Mapping) else enumerate(node)
        for key, child in items:
            yield f"({key}:".encode()
            yield from _leaves(child)
            yield b")"
    else:
        # The text of any other object may hold its address.
        yield (repr(node) if isinstance(node, int | float | str | bytes | None) else type(node).__name__).encode()


def checksums(tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """Numbers that depend on each tensor's bits and their order, computed on its own device.

    Each is a sum of words times fixed random odd factors, modulo 2**64. It changes with any one word, and misses a
    change of several about once in 2**32.
    """
    if not tensors:
        return []
    home = tensors[0].device
    drawn = torch.empty(_CHUNK, dtype=torch.int64, device="cpu")
    drawn.random_(-(2**63), None, generator=torch.Generator().manual_seed(0))
    factors = {device: drawn.to(device) | 1 for device in {tensor.device for tensor in tensors}}
    scratch = {device: torch.empty_like(factor) for device, factor in factors.items()}

    def checksum(chunk: torch.Tensor) -> torch.Tensor:
        wide = scratch[chunk.device][: len(chunk)].copy_(chunk)
        return wide.mul_(factors[chunk.device][: len(chunk)]).sum().to(home)

    sums = [[checksum(chunk) for chunk in _words(tensor).split(_CHUNK)] for tensor in tensors]
    values = iter(torch.stack([value for chunks in sums for value in chunks]).tolist())  # the one wait for the device
    return [tuple(next(values) for _ in chunks) for chunks in sums]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return _flat(tensor.detach().to_dense()).view(_WORDS.get(tensor.element_size(), torch.int32))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # A single element counts as contiguous with any stride, but can only be reinterpreted with a stride of 1.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))
