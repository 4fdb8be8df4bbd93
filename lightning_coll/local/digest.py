"""Hashes of tensors that depend on their values alone, not on device or memory layout."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """16 bytes that change with any bit, the shape or the dtype."""
    values = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if values.numel():
        digest.update(values.as_strided(values.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.digest()[:16]


def tree_digest(tree: Any) -> str:
    """A hex digest of nested mappings and sequences of tensors and plain values."""
    return hashlib.sha256(b"".join(_leaves(tree))).hexdigest()[:32]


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
