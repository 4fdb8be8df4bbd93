"""Tensors that one run leaves for another, filed by their digests, and small summaries by which to compare them."""

import io
import pickle
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from lightning_coll.engines.parallel.digest import tensor_digest

_SKETCH, _BLOCK = 2**11, 2**20


class Store:
    """Equal tensors, as those of several ranks, are written once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensors"
        self._folder.mkdir(exist_ok=True)

    def digests(self, tensors: Mapping[str, Tensor], keep: bool) -> dict[str, str]:
        return {name: self._digest(tensor, keep) for name, tensor in tensors.items()}

    def _digest(self, tensor: Tensor, keep: bool) -> str:
        values = tensor.detach().cpu()
        digest = tensor_digest(values.resolve_conj()).hex()
        if keep:
            with suppress(FileExistsError), (self._folder / digest).open("xb") as file:
                is_view = values.layout == torch.strided and values.untyped_storage().nbytes() > values.nbytes
                torch.save(values.clone() if is_view else values, file)
        return digest

    def load(self, digest: str) -> Tensor:
        return torch.load(self._folder / digest, weights_only=False, mmap=True)

    def pack(self, batch: Any) -> bytes:
        def file_away(value: Any) -> Any:
            return (self._digest(value, True), value.requires_grad) if type(value) is Tensor else None

        packed = io.BytesIO()
        type("Packer", (cloudpickle.Pickler,), {"persistent_id": staticmethod(file_away)})(packed).dump(batch)
        return packed.getvalue()

    def unpack(self, packed: bytes) -> Any:
        def fetch(key: tuple[str, bool]) -> Tensor:
            return self.load(key[0]).requires_grad_(key[1])

        return type("Unpacker", (pickle.Unpickler,), {"persistent_load": staticmethod(fetch)})(
            io.BytesIO(packed)
        ).load()


def sketch(tensor: Tensor) -> np.ndarray:
    """A linear map to a few thousand numbers that keeps lengths to a few percent: a count sketch."""
    values = tensor.detach().to_dense().cpu()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    if len(values) <= _SKETCH:
        return values.double().numpy().copy()
    total, generator = torch.zeros(_SKETCH, dtype=torch.float64), torch.Generator().manual_seed(0)
    for block in values.split(_BLOCK):
        signed = torch.nn.functional.pad(block * _signs()[: len(block)], (0, -len(block) % _SKETCH))
        total += signed.view(-1, _SKETCH).sum(0, dtype=torch.float64) * (
            torch.randint(2, (_SKETCH,), generator=generator) * 2 - 1
        )
    return total.numpy()


@cache
def _signs() -> Tensor:
    return (torch.randint(2, (_BLOCK,), generator=torch.Generator().manual_seed(1)) * 2 - 1).float()
