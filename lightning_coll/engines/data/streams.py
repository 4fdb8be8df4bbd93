"""Random streams as a function of position: no generator state has to be saved, and none depends on the rank count."""

import hashlib
import os
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_coll.engines.data.generators import plain_state
from lightning_coll.process.devices import running_accelerators

Seeds = tuple[int, int, int]
"""One for each global generator: torch's, NumPy's and ``random``'s."""
Alike = tuple[bool, bool, bool]
"""For each global generator, whether the user seeded it alike on all ranks."""
Key = tuple[int | Seeds, str, int, int]
"""The arguments of ``seed_all``."""

_STRIDE = 0x9E3779B97F4A7C15  # odd, so even the 32 bits that the CPU generators read never repeat within an epoch
_TAG = 0x1C011F17
"""The upper half of a seed that we left. torch's CPU generator reads only the lower one."""


@lru_cache(maxsize=64)
def keys(seed: int, stream: str, epoch: int) -> tuple[int, ...]:
    """Unrelated 64-bit numbers for torch, NumPy and ``random``, which would draw alike from one seed."""
    return struct.unpack("<3Q", hashlib.blake2b(f"{seed}/{stream}/{epoch}".encode(), digest_size=24).digest())


def seed_all(seed: int | Seeds, stream: str, epoch: int, index: int = 0) -> None:
    """Seed the global generators of torch (CPU and the current device), NumPy and ``random``."""
    for_torch, for_numpy, for_python = _numbers(seed, stream, epoch, index)
    torch.default_generator.manual_seed(for_torch)
    for accelerator in running_accelerators():
        accelerator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def slowed_by_seeding(module: torch.nn.Module) -> list[str]:
    """The layers whose dropout state cuDNN rebuilds after every seeding, while the host waits."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.RNNBase)
        and layer.dropout
        and layer.num_layers > 1
        and torch.backends.cudnn.is_acceptable(next(layer.parameters()))
    ]


def _numbers(seed: int | Seeds, stream: str, epoch: int, index: int) -> Seeds:
    if isinstance(seed, tuple):
        for_torch, for_numpy, for_python = (keys(own, stream, epoch)[place] for place, own in enumerate(seed))
    else:
        for_torch, for_numpy, for_python = keys(seed, stream, epoch)
    step = index * _STRIDE
    return (for_torch + step) % 2**64, (for_numpy + step) % 2**32, (for_python + step) % 2**64


def seeds_of_rank(seed: int, rank: int, alike: Alike) -> Seeds:
    """``seed`` for the generators that the user seeded ``alike``, and one of the rank's own for the others."""
    for_torch, for_numpy, for_python = (seed if shared else seed + (rank << 32) for shared in alike)
    return for_torch, for_numpy, for_python


def peek_seeds() -> Seeds:
    """A number for each global generator. Two processes get the same one if their generators would draw alike."""
    with generators_kept():
        return int(torch.randint(2**62, (), device="cpu")), int(np.random.randint(2**62)), random.getrandbits(62)


def seeded_since(seed: int | Seeds, stream: str, epoch: int, index: int = 0, reach: int = 2**16) -> bool:
    """Whether other code has seeded a generator since ``seed_all`` was called with these arguments.

    NumPy and ``random`` do not tell their seed, so their next bytes are looked for within ``reach`` bytes of ours.
    """
    for_torch, for_numpy, for_python = _numbers(seed, stream, epoch, index)
    if torch.initial_seed() != for_torch:
        return True
    if not reach:
        return False
    with generators_kept():
        from_numpy, from_python = np.random.bytes(16), random.randbytes(16)
    return not any(
        from_numpy in np.random.RandomState(for_numpy).bytes(size)
        and from_python in random.Random(for_python).randbytes(size)
        for size in (2**12, reach)
    )


def chosen_seed(generator: torch.Generator) -> int | None:
    """The seed that someone gave ``generator``. torch's own defaults are far larger than the ones people pick."""
    seed = generator.initial_seed()
    return seed if seed < 2**32 else None


def remember_generators() -> Callable[[], None]:
    """Return a function that puts the global generators back as they are now."""
    cpu, numpy, python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_devices = [(accelerator, accelerator.get_rng_state()) for accelerator in running_accelerators()]

    def restore() -> None:
        torch.set_rng_state(cpu)
        np.random.set_state(numpy)
        random.setstate(python)
        for accelerator, state in on_devices:
            accelerator.set_rng_state(state)

    return restore


def global_states() -> list[Any]:
    """The states of the global generators on the host, in built-in types."""
    numpy: Any = np.random.get_state()
    return [plain_state(torch.default_generator)["state"], (numpy[0], numpy[1].tolist(), *numpy[2:]), random.getstate()]


@contextmanager
def generators_kept() -> Iterator[None]:
    """Whatever the block seeds or draws, the code after it draws as if it had not run."""
    restore = remember_generators()
    try:
        yield
    finally:
        restore()


def left_seed() -> int | None:
    """The seed that an earlier fit left so that the next draws other numbers.

    It is kept in torch's generator, where seeding anew overwrites it and a spawned process inherits it.
    """
    tag, seed = divmod(torch.initial_seed(), 2**32)
    return seed if tag == _TAG else None


def script_seed() -> int | None:
    """The seed for the next fit, if the script has set one. Ask before Lightning resets the generators."""
    if (left := left_seed()) is not None:
        return left
    exported = os.environ.get("PL_GLOBAL_SEED")
    return chosen_seed(torch.default_generator) if exported is None else int(exported)


def move_on(seed: int | None) -> None:
    """Leave the seed that follows ``seed``. A generator that differs between ranks goes on differing."""
    if seed is None:  # nothing resets these generators, and the next fit draws its seed
        return
    after = keys(seed, "next fit", torch.initial_seed())[0] % 2**32
    torch.manual_seed(_TAG << 32 | after)
    np.random.seed((int(np.random.randint(2**32)) + after) % 2**32)
    random.seed(random.getrandbits(64) + after)
