"""Carries a caller's tensor or NumPy array to the flat buffer that a backend needs, and the result back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_KINDS = "biufc"


def summarize(data: object) -> str:
    """What all ranks must have in common, such as ``float32[2, 3]``. Tensors and arrays may be mixed."""
    if isinstance(data, Tensor):
        layout = "" if data.layout == torch.strided else f"{data.layout} "
        return f"{layout}{str(data.dtype).removeprefix('torch.')}{list(data.shape)}"
    if isinstance(data, np.ndarray):
        return f"{data.dtype.name}{list(data.shape)}"
    return f"{type(data).__name__} {'scalar' if np.isscalar(data) else 'object'}"


def is_read_only(data: object) -> bool:
    """Whether ``data`` cannot take a result. An expanded tensor has one place for several elements."""
    if isinstance(data, Tensor) and data.layout == torch.strided and data.numel() > 0:
        return any(length > 1 and stride == 0 for length, stride in zip(data.shape, data.stride(), strict=True))
    return isinstance(data, np.ndarray) and not data.flags.writeable


class Operand:
    """The argument of a collective, seen as a tensor."""

    def __init__(self, data: Any, name: str) -> None:
        self._data = data
        self._is_copy = False
        if isinstance(data, Tensor) and data.layout == torch.strided and not data.is_quantized:
            self.tensor = data.detach()
        elif isinstance(data, np.ndarray) and data.dtype.kind in _NUMPY_KINDS:
            # torch cannot share an array that is reversed, byte-swapped, read-only or a field of packed records.
            odd_stride = any(stride < 0 or stride % data.itemsize for stride in data.strides)
            self._is_copy = odd_stride or not (data.flags.carray and data.dtype.isnative)
            dtype = np.dtype(data.dtype.name)  # uint64 has two spellings, and torch knows one
            self.tensor = torch.from_numpy(np.array(data, dtype, order="C") if self._is_copy else data.view(dtype))
        else:
            raise TypeError(
                f"{name} takes a dense tensor or a numeric NumPy array, but got: {summarize(data)}. "
                "Convert it with torch.tensor, or use broadcast_object or all_gather_object."
            )

    def flat(self, device: torch.device) -> Tensor:
        """The elements in row-major order. This is the caller's own memory wherever that is possible."""
        dense = self.tensor.resolve_conj().resolve_neg().to(device).contiguous()
        return dense.as_strided((dense.numel(),), (1,))  # view(-1) can keep an odd stride on a single element

    def overwrite(self, flat: Tensor) -> Any:
        """Store ``flat`` in the caller's data, and return that."""
        # The backends write behind autograd's back, which would then use the new values in a pending backward pass.
        torch.autograd.graph.increment_version(self.tensor)
        if flat.data_ptr() != self.tensor.data_ptr() or flat.device != self.tensor.device:
            self.tensor.copy_(flat.view(self.tensor.shape))
        if self._is_copy:
            self._data[...] = self.tensor.numpy()
        return self._data

    def new(self, values: Tensor) -> Any:
        """``values`` as the caller's kind of data, on the caller's device."""
        values = values.to(self.tensor.device)
        return values.numpy() if isinstance(self._data, np.ndarray) else values
