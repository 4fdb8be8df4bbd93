"""Products of bf16 matrices for a CPU that has no instructions for them, where torch's own take up to 70 times as long.

They go through float32 in small tiles, which add about 1 MiB to a rank's memory. Every contender of a case gets them.
"""

import warnings
from functools import cache
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

_TILE = 256


@cache
def install() -> torch.library.Library | None:
    """For the rest of this process."""
    if "bf16" in Path("/proc/cpuinfo").read_text():
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        library.impl("mm", mm, "CPU")
        library.impl("addmm", addmm, "CPU")
    return library


def mm(left: Tensor, right: Tensor) -> Tensor:
    return addmm(left.new_zeros(()), left, right, beta=0)


def addmm(base: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    result = left.new_empty(len(left), right.shape[1])
    if left.dtype != torch.bfloat16:
        return torch.addmm(base, left, right, beta=beta, alpha=alpha, out=result)  # that overload is still torch's
    base = base.expand_as(result)
    rows, inner, columns = ([slice(i, i + _TILE) for i in range(0, n, _TILE)] for n in (*left.shape, right.shape[1]))
    for i, j in product(rows, columns):
        tile = base[i, j].float().mul_(beta)
        for k in inner:
            tile.addmm_(left[i, k].float(), right[k, j].float(), alpha=alpha)
        result[i, j] = tile
    return result
