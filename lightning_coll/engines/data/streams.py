"""Random streams as a function of position: no generator state has to be saved, and none depends on the rank count."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch

_STRIDE = 0x9E3779B97F4A7C15  # odd, so even the 32 bits that the CPU generators read never repeat within an epoch


@lru_cache(maxsize=64)
def keys(seed: int, stream: str, epoch: int) -> tuple[int, ...]:
    """Unrelated 64-bit numbers for torch, NumPy and ``random``, which would draw alike from one seed."""
    return struct.unpack("<3Q", hashlib.blake2b(f"{seed}/{stream}/{epoch}".encode(), digest_size=24).digest())


def seed_all(seed: int, stream: str, epoch: int, index: int = 0) -> None:
    """Seed the global generators of torch (CPU and the current GPU), NumPy and ``random``."""
    for_torch, for_numpy, for_python = keys(seed, stream, epoch)
    step = index * _STRIDE
    for_torch = (for_torch + step) % 2**64
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # never true in a forked loader worker
        torch.cuda.manual_seed(for_torch)
    np.random.seed((for_numpy + step) % 2**32)
    random.seed((for_python + step) % 2**64)


def chosen_seed(generator: torch.Generator) -> int | None:
    """The seed that someone gave ``generator``. torch's own defaults are far larger than the ones people pick."""
    seed = generator.initial_seed()
    return seed if seed < 2**32 else None


def remember_generators() -> Callable[[], None]:
    """Return a function that puts the global generators back as they are now."""
    cpu, numpy, python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore() -> None:
        torch.set_rng_state(cpu)
        np.random.set_state(numpy)
        random.setstate(python)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu)

    return restore


@contextmanager
def generators_kept() -> Iterator[None]:
    """Whatever the block seeds or draws, the code after it draws as if it had not run."""
    restore = remember_generators()
    try:
        yield
    finally:
        restore()
