"""The four kinds of random number generator, and their states in the forms that checkpoints hold."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
GLOBAL = {"torch": torch.default_generator, "numpy": np.random.mtrand._rand, "random": random._inst}


def is_generator(value: Any) -> bool:
    return isinstance(value, KINDS) and not isinstance(value, random.SystemRandom)


def is_private_generator(value: Any) -> bool:
    return is_generator(value) and not any(value is shared for shared in GLOBAL.values())


def plain_state(generator: Any) -> dict[str, Any]:
    """In built-in types, which compare with ``==`` and leave a worker without shared memory."""
    state: Any
    if isinstance(generator, torch.Generator):
        state = generator.get_state().numpy().tobytes().hex()
    elif isinstance(generator, random.Random):
        state = generator.getstate()
    else:
        state = _converted(_numpy_state(generator), (np.ndarray, np.generic), lambda array: array.tolist())
    return {"kind": _algorithm(generator), "state": state}


def set_plain_state(generator: Any, saved: dict[str, Any]) -> None:
    """Does nothing if the user's code has come to hold something else there."""
    if is_private_generator(generator) and _algorithm(generator) == saved["kind"]:
        set_state(generator, saved["state"])


def tensor_state(generator: Any) -> dict[str, Any]:
    """With its arrays as tensors, which are packed when the ranks' states are collected."""
    if isinstance(generator, torch.Generator):
        return {"kind": "torch", "device": generator.device.type, "state": generator.get_state()}
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return {"kind": "random", "state": [version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss]}
    kind = "legacy" if isinstance(generator, np.random.RandomState) else "numpy"
    return {"kind": kind, "state": _converted(_numpy_state(generator), np.ndarray, torch.from_numpy)}


def set_state(generator: Any, state: Any) -> None:
    """``state`` is in either form."""
    if isinstance(generator, torch.Generator):
        is_text = isinstance(state, str)
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8) if is_text else state)
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(map(int, state[1])), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_converted(state, torch.Tensor, torch.Tensor.numpy))
    else:
        generator.bit_generator.state = _converted(state, torch.Tensor, torch.Tensor.numpy)


def _numpy_state(generator: Any) -> Any:
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def _algorithm(generator: Any) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__


def _converted(state: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        return {name: _converted(item, kind, convert) for name, item in state.items()}
    return convert(state) if isinstance(state, kind) else state
