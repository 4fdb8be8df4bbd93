"""The points in a step at which runs are compared. They are the same under our strategy and under stock Lightning."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_coll.verify.job import Subject

Point = Literal["batch", "attributes", "weights", "backward", "gradient", "clipped", "settings", "updated", "final"]
"""In the order of a step: what it starts from; the gradients after a backward pass, before the hooks of the update and
after them; the optimizer's settings and the weights that it leaves. The last is the state after ``fit``."""
_USERS_HOOKS = ("[LightningModule]", "[LightningDataModule]", "[Callback]")


class Key(NamedTuple):
    """A moment in a run, whatever its start and world size. A window is the batches of one optimizer step."""

    epoch: int
    window: int
    point: Point
    repeat: int


class Probe:
    """The base of two callbacks, which come before all others."""

    reads_gradients = False  # so that the strategy keeps them as it would without us

    def __init__(self, subject: Subject) -> None:
        self.subject, self.module = subject, subject.module
        self.batches = 0
        """Begun in this run."""
        self.position = 0, 0
        """The epoch and the window."""
        self._repeats: Counter[Any] = Counter()
        self._optimizer: Any = None

    def attach(self, trainer: Any) -> None:
        self.trainer, strategy, plugin = trainer, trainer.strategy, trainer.precision_plugin
        # The profiler is told of each hook, after the strategy has chosen that hook's random stream.
        trainer.profiler.start, trainer.profiler.stop = self._hook_starts, self._hook_stops
        plugin.convert_input = partial(self._convert_input, plugin.convert_input)
        strategy.training_step = partial(self._strategy_step, strategy.training_step)
        strategy.optimizer_step = partial(self._optimizer_step, strategy.optimizer_step)

    def key(self, point: Point) -> Key:
        self._repeats[self.position, point] += 1
        return Key(*self.position, point, self._repeats[self.position, point] - 1)

    # What the subclasses do

    def enter_hook(self, call: tuple[str, int]) -> None:
        """``call`` is the hook's name, and how often it has come before."""

    def take_batch(self, batch: Any) -> None:
        """As the loader gave it."""

    def begin_step(self) -> None:
        """Also where the strategy leaves out the module's ``training_step``."""

    def module_step(self, step: Callable[[], Any]) -> Any:
        return step()

    def see_gradients(self, point: Point, parameters: dict[str, Tensor]) -> None:
        pass

    def update(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        return step()

    # The module's tensors

    def parameters(self, optimizer: Any = None) -> dict[str, Tensor]:
        """All, or those that ``optimizer`` trains."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        for number, each in enumerate(self.trainer.optimizers):
            for place, parameter in enumerate(_trained_by(each)):
                names.setdefault(parameter, f"parameter {place} of optimizer {number}")
        chosen = names if optimizer is None else _trained_by(optimizer)
        return {names[one]: one for one in chosen if one in names and not nn.parameter.is_lazy(one)}

    def weights(self) -> dict[str, Tensor]:
        buffers = {name: buffer for name, buffer in self.module.named_buffers() if not nn.parameter.is_lazy(buffer)}
        return self.parameters() | buffers

    # Lightning's calls

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self.batches += 1
        # Not `batch_idx`, which lags where training_step takes a dataloader_iter.
        window, self.place_in_window = divmod(trainer.fit_loop.epoch_loop.batch_idx, trainer.accumulate_grad_batches)
        self.position = trainer.current_epoch, window

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self.see_gradients("backward", self.parameters())

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.see_gradients("gradient", self.parameters(optimizer))

    def _hook_starts(self, name: str) -> None:
        self.subject.link.note_progress()
        if name.startswith(_USERS_HOOKS):
            self.count_hook(name)

    def count_hook(self, name: str) -> None:
        self._repeats[name] += 1
        self.enter_hook((name, self._repeats[name] - 1))

    def _hook_stops(self, name: str) -> None:
        last = "configure_gradient_clipping" if self.module.automatic_optimization else "on_before_optimizer_step"
        if name.startswith("[LightningModule]") and name.endswith(last) and self._optimizer is not None:
            self.see_gradients("clipped", self.parameters(self._optimizer))

    def _convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self.trainer.training:
            self.take_batch(batch)
        return convert(batch)

    def _strategy_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, strategy = self.module.training_step, self.trainer.strategy
        self.begin_step()
        with (  # for now only, and so outside the strategy's own patches
            replaced(
                self.module, "training_step", wraps(step)(lambda *a, **k: self.module_step(partial(step, *a, **k)))
            ),
            replaced(strategy, "backward", partial(self._then_count, "after backward", strategy.backward)),
            replaced(
                strategy, "optimizer_step", partial(self._then_count, "after the update", strategy.optimizer_step)
            ),
        ):
            return run(*args, **kwargs)

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return self.update(optimizer, partial(step, optimizer, *args, **kwargs))

    def _then_count(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A manual step goes on with its own random stream, which the hooks in between have left."""
        result = call(*args, **kwargs)
        self.count_hook(name)
        return result


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)


def _trained_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """The numbers in its groups, which schedulers set."""

    def is_numeric(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_numeric, value))
        return isinstance(value, float | np.floating) or (isinstance(value, Tensor) and value.numel() == 1)

    return [
        {
            name: float(value) if isinstance(value, Tensor) else value
            for name, value in group.items()
            if is_numeric(value)
        }
        for group in optimizer.param_groups
    ]


class RandomState(NamedTuple):
    """Of the global generators, in forms that compare with ``==``."""

    cpu: bytes
    device: bytes | None
    numpy: tuple
    python: tuple

    @classmethod
    def now(cls) -> "RandomState":
        device = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
        numpy: Any = np.random.get_state()
        cpu = torch.get_rng_state().numpy().tobytes()
        return cls(cpu, device, (numpy[0], numpy[1].tobytes(), *numpy[2:]), random.getstate())

    def restore(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self.cpu), dtype=torch.uint8))
        if self.device is not None:
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(self.device), dtype=torch.uint8))
        kind, words, place, has_gauss, gauss = self.numpy
        np.random.set_state((kind, np.frombuffer(words, np.uint32), place, has_gauss, gauss))
        random.setstate(self.python)
