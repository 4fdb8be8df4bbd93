"""Checksums of tensors' bits, computed on the tensors' own device, so that a model need not be copied to the host."""

from collections.abc import Sequence

import torch

_CHUNK = 2**20
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksums(tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """Numbers that depend on each tensor's bits and their order, but not on its device or memory layout.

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
    flat = tensor.detach().to_dense().contiguous().reshape(-1)
    # A single element counts as contiguous with any stride, but can only be reinterpreted with a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
