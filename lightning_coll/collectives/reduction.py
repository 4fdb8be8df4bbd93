"""Turns each op and dtype into a reduction that NCCL and gloo both get right. No communication happens here.

=============================  =====================================  ==========================================
Input                          Travels as                             Because
=============================  =====================================  ==========================================
bool                           uint8, under min, max or a parity sum  gloo adds the bytes, NCCL ORs them
16-bit integers                int32                                  neither backend has them
uint32, uint64                 their signed twins                     neither has them; sums wrap the same way
16-bit floats                  float32                                partial sums would round, or overflow
floats under min and max       integers that sort the same way        both can lose a NaN
=============================  =====================================  ==========================================
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_NATIVE = {"sum": ReduceOp.SUM, "product": ReduceOp.PRODUCT, "min": ReduceOp.MIN, "max": ReduceOp.MAX}
_ON_BOOL = {"sum": "max", "product": "min", "min": "min", "max": "max", "band": "min", "bor": "max", "bxor": "sum"}
_SIGNED = {torch.uint32: torch.int32, torch.uint64: torch.int64, torch.float32: torch.int32, torch.float64: torch.int64}
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.float16: torch.float32}
_WIDER[torch.bfloat16] = torch.float32

OPS = ("sum", "mean", "product", "min", "max", "band", "bor", "bxor")
DTYPES = (
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Reduction:
    """One op on one dtype over ``size`` ranks: ``encode``, reduce with ``native`` or ``fold``, then ``decode``."""

    def __init__(self, op: str, dtype: torch.dtype, size: int) -> None:
        if op not in OPS:
            raise ValueError(f"op={op!r}: expected one of {', '.join(map(repr, OPS))}.")
        if dtype not in DTYPES:
            raise TypeError(f"{dtype} cannot be reduced. Use bool, an integer type, or a float type of 16 to 64 bits.")
        if dtype.is_floating_point and op in ("band", "bor", "bxor"):
            raise TypeError(f"op={op!r} is bitwise, so it needs integers or bool, not {dtype}.")
        if op == "mean" and not dtype.is_floating_point:
            raise TypeError(f"op='mean' would be truncated in {dtype}. Convert to a float type, or use op='sum'.")
        self._dtype = dtype
        self._wide = _WIDER.get(dtype, dtype)
        # bfloat16 has float32's range, so its sum can overflow where its mean would not. A power of two scales exactly.
        self._scale = 0.5 ** (size - 1).bit_length() if op == "mean" and dtype == torch.bfloat16 else 1
        self._divisor = size * self._scale if op == "mean" else 1
        self._op = _ON_BOOL[op] if dtype == torch.bool else "sum" if op == "mean" else op
        self._compares = self._op in ("min", "max")
        self.native = _NATIVE.get(self._op)
        """The backend's op for the encoded values. None for bitwise ops, which NCCL lacks."""

    def encode(self, flat: Tensor) -> Tensor:
        """What to reduce: ``flat`` itself, or a view of it, where no value has to change."""
        if self._dtype == torch.bool:
            return flat.to(torch.uint8)
        wide = flat.to(self._wide)
        if wide.is_floating_point():
            if not self._compares:
                return wide if self._scale == 1 else wide.mul_(self._scale)
            keys = _flip_negatives(wide.view(_SIGNED[self._wide]))
            limits = torch.iinfo(keys.dtype)  # each limit is itself the key of a NaN
            return keys.masked_fill_(wide.isnan(), limits.max if self._op == "max" else limits.min)
        return self._flip_sign(wide.view(_SIGNED[self._wide])) if self._wide in _SIGNED else wide

    def fold(self, rows: Tensor) -> Tensor:
        """Reduce one encoded row per rank, in rank order, into a new tensor."""
        result = rows[0].clone()
        for row in rows[1:]:
            _COMBINE[self._op](result, row, out=result)
        return result

    def decode(self, reduced: Tensor) -> Tensor:
        """The result, in the caller's dtype. ``reduced`` may be changed."""
        if self._dtype == torch.bool:
            return (reduced & 1).bool()
        if self._dtype.is_floating_point:
            if self._compares:
                reduced = _flip_negatives(reduced).view(self._wide)
            elif self._divisor != 1:
                reduced.div_(self._divisor)
        elif self._wide in _SIGNED:
            reduced = self._flip_sign(reduced).view(self._wide)
        return reduced.to(self._dtype)

    def _flip_sign(self, signed: Tensor) -> Tensor:
        """Maps the unsigned order to the signed one, and back."""
        return signed ^ torch.iinfo(signed.dtype).min if self._compares else signed


def _flip_negatives(bits: Tensor) -> Tensor:
    """Maps the bits of floats to integers in the same order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
