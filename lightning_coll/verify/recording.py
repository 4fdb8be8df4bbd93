"""One rank of a run under our strategy, and what it notes."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_coll.engines.data.generators import plain_state
from lightning_coll.engines.parallel.digest import tree_digest
from lightning_coll.engines.parallel.replicas import SharedBuffers, shared_parameters
from lightning_coll.verify.job import Job, Place, Subject
from lightning_coll.verify.launch import Link
from lightning_coll.verify.probe import Key, Point, Probe, RandomState, settings_of
from lightning_coll.verify.store import Store
from lightning_coll.verify.suspects import Attributes, noticing_collectives, shape_text, user_owners, words_by_method

_KEPT_STEPS, _KEPT_BYTES = 6, 2**30
_STEPS_AFTER_SAVE = 4
_SAVE_AFTER_S, _STOP_AFTER_S = 8, 4
"""Slow steps are fewer: the seconds from the first step to the save, and from there to the end."""


@dataclass
class Batch:
    """What a replay needs of one."""

    position: tuple[int, int]
    packed: bytes
    is_stand_in: bool = False
    has_run: bool = False
    weight: float | None = None
    """Under ``loss_weight_key``."""
    generators: dict[str, Any] = field(default_factory=dict)
    random_after: RandomState | None = None
    has_drawn: bool = False
    accumulation: int = 1
    is_uneven: bool = False


@dataclass
class Recording:
    subject: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    seen: dict[Key, dict[str, str]] = field(default_factory=dict)
    """Digests, or short texts, by name."""
    steps: dict[Key, int] = field(default_factory=dict)
    """The number of the optimizer step under way, from 1."""
    windows: list[tuple[int, int]] = field(default_factory=list)
    """Those that ended in a step."""
    saved_at: tuple[int, int] | None = None
    saved_step: int = 0
    is_mid_epoch: bool = False
    shared: set[str] = field(default_factory=set)
    """The parameters that the ranks have in common."""
    own: set[str] = field(default_factory=set)
    """The tensors that each rank keeps to itself."""
    not_finite: str = ""
    """The first such parameter at the end."""
    unsaved: set[str] = field(default_factory=set)
    """The buffers that no checkpoint holds."""
    matrices: set[str] = field(default_factory=set)
    """The shapes of the trained ones, as they begin an attribute's text."""
    carried: list[str] = field(default_factory=list)
    """The attributes and buffers that the first ``training_step`` has changed."""
    words: dict[str, set[str]] = field(default_factory=dict)
    optimizers: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    """Installed modules that a run on the CPU has imported."""
    # For a replay
    batches: list[Batch] = field(default_factory=list)
    epoch_length: float = 0
    random: dict[tuple[str, int], RandomState] = field(default_factory=dict)
    settings: dict[Key, list[dict[str, Any]]] = field(default_factory=dict)
    threads: int = 1
    unkept: str = ""
    """Why the batches could not be kept."""
    communicates: bool = False
    """Whether ``training_step`` calls a collective."""
    has_batch_norm: bool = False
    is_coarse: bool = False
    """Whether it computes in fewer bits than float32's."""


def record(job: Job, first: Recording | None, resumes: bool, place: Place, link: Link) -> Recording:
    """The ``first`` run saves a checkpoint, keeps tensors for a replay, and decides where all runs end."""
    loaded = set(sys.modules)
    subject = Subject(job, place, link)
    recorder = subject.make(Recorder, "Callback", subject, first, resumes)
    pacer = subject.make(Pacer, "callbacks.Checkpoint", recorder, first)
    callbacks = [recorder, *subject.callbacks(), pacer]
    strategy = subject.strategy()
    trainer = subject.trainer(strategy=strategy, callbacks=callbacks, limit_train_batches=subject.epoch_limit())
    recorder.attach(trainer)
    subject.fit(trainer, job.folder / "middle.ckpt" if resumes else None)
    if not torch.cuda.device_count():  # an import may start CUDA
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        recorder.notes.libraries = [name for name in files if name not in loaded and "-packages/" in str(files[name])]
    return recorder.finish()


class Recorder(Probe):
    def __init__(self, subject: Subject, first: Recording | None, resumes: bool) -> None:
        super().__init__(subject)
        self.notes, self.keeps = Recording(), first is None
        self._start = {} if first is None or resumes else next(v for k, v in first.seen.items() if k.point == "weights")
        self._store = Store(subject.job.folder)
        self._random = RandomState.now()
        self._packed, self._digest = b"", ""

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.subject.link.fail(exception)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        notes, options = self.notes, trainer.strategy.options
        self._attributes = Attributes(trainer, module, self.subject.pl)
        where = "GPU" if self.subject.on_gpu else "CPU rank"
        notes.subject = f"{type(module).__name__} on {trainer.world_size} {where}{'s' * (trainer.world_size > 1)}"
        notes.options = {name: value for name, value in vars(options).items() if name != "ddp_kwargs"}
        notes.options["ddp_comm_hook"] = self.subject.options.get("ddp_comm_hook") is not None
        notes.words = words_by_method([*user_owners(trainer, module), *module.modules()])
        notes.optimizers = [type(optimizer).__name__ for optimizer in trainer.optimizers]
        notes.threads, notes.epoch_length = torch.get_num_threads(), trainer.num_training_batches
        notes.has_batch_norm = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
            for layer in module.modules()
        )
        is_small = any(parameter.element_size() < 4 for parameter in module.parameters())
        notes.is_coarse = is_small or "16" in str(trainer.precision) or options.compression is not None
        notes.is_coarse |= self.subject.on_gpu and _may_use_tf32(module)
        for name, tensor in self.weights().items():  # build() may draw them from a source that no seed reaches
            if name in self._start:
                tensor.data.copy_(self._store.load(self._start[name]))

    def _note(self, point: Point, values: dict[str, str]) -> Key:
        key = self.key(point)
        self.notes.seen[key] = values
        self.notes.steps[key] = self.trainer.global_step + (point != "final")
        self.subject.link.note_progress()
        return key

    def enter_hook(self, call: tuple[str, int]) -> None:
        if self.keeps:
            self.notes.random[call] = self._random_state()

    def _random_state(self) -> RandomState:
        if (now := RandomState.now()) != self._random:  # equal ones are pickled once
            self._random = now
        return self._random

    def take_batch(self, batch: Any) -> None:
        self._digest = tree_digest(batch)
        try:
            self._packed = self._store.pack(batch) if self.keeps else b""
        except Exception as error:  # a batch can be anything
            self.notes.unkept = f"a batch cannot be pickled ({error})"

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, module, batch, batch_idx)
        self._batch_key = self._note("batch", {"batch": self._digest})
        if not self.place_in_window:
            self._note("attributes", self._attributes.values())
        if self.keeps:
            self.notes.batches.append(Batch(self.position, self._packed, accumulation=trainer.accumulate_grad_batches))
            if not self._digest:
                self.notes.unkept = "training_step fetches its own batches"

    def begin_step(self) -> None:
        self._note("weights", self._store.digests(self.weights(), self.keeps))
        if stands_in(self.trainer):
            self.notes.seen[self._batch_key] = {}
        if self.keeps:
            batch = self.notes.batches[-1]
            batch.is_stand_in, batch.is_uneven = stands_in(self.trainer), self.trainer.strategy.data.batches.is_uneven

    def module_step(self, step: Callable[[], Any]) -> Any:
        if not self.keeps:
            return step()
        batch = self.notes.batches[-1]
        batch.generators = {path: plain_state(each) for path, each in self._attributes.generators().items()}
        state = self._step_state() if self.batches == 1 else None
        self.count_hook("training_step")
        before = self._random
        with noticing_collectives(partial(setattr, self.notes, "communicates", True)):
            output = step()
        batch.has_run, batch.random_after = True, self._random_state()
        batch.has_drawn = batch.random_after is not before
        if (name := self.notes.options["loss_weight_key"]) and isinstance(output, Mapping) and name in output:
            batch.weight = float(output[name])
        if state is not None:
            changed = dict.fromkeys(name for name, text in self._step_state().items() if state.get(name) != text)
            self.notes.carried = [name for name in changed if name.rpartition(".")[0] not in changed]
        return output

    def _step_state(self) -> dict[str, str]:
        """Without generators, and the statistics of norm layers, which a training step does not read."""
        norms = [layer for layer in self.module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase)]
        left_out = {*self.parameters().values(), *(buffer for layer in norms for buffer in layer.buffers())}
        buffers = {name: each for name, each in self.weights().items() if each not in left_out}
        plain = {name: text for name, text in self._attributes.values().items() if not text.startswith("generator")}
        return plain | self._store.digests(buffers, False)

    def see_gradients(self, point: Point, parameters: dict[str, Tensor]) -> None:
        # Only where user code sees averaged gradients after each pass, and may edit them.
        if point != "backward" or not self.module.automatic_optimization or self._core.loop.reads_each_pass:
            gradients = {name: each.grad for name, each in parameters.items() if each.grad is not None}
            self._note(point, self._store.digests(gradients, self.keeps))

    @property
    def _core(self) -> Any:
        return self.trainer.strategy.parallel.core

    def update(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        result, groups = step(), settings_of(optimizer)
        kind = type(optimizer).__name__
        texts = {
            f"{name} of {kind}'s group {i}": repr(v) for i, group in enumerate(groups) for name, v in group.items()
        }
        self.notes.settings[self._note("settings", texts)] = groups
        self._note("updated", self._store.digests(self.parameters(optimizer), self.keeps))
        return result

    def close_window(self, is_slow: bool) -> None:
        """Decide whether the next one is kept too. What validation leaves in the module cannot be replayed."""
        windows, trainer = self.notes.windows, self.trainer
        windows.append(self.position)
        size = 3 * len(windows) * sum(tensor.nbytes for tensor in self.parameters().values())
        self.keeps &= len(windows) < _KEPT_STEPS and (len(windows) < 2 or (size < _KEPT_BYTES and not is_slow))
        self.keeps &= not (trainer.is_last_batch and trainer.enable_validation)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.keeps = False

    def finish(self) -> Recording:
        notes, module = self.notes, self.module
        notes.own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        notes.own -= {*shared_parameters(module).values(), *SharedBuffers(module).named()}
        notes.shared = set(self.parameters()) - notes.own
        trained = self.parameters().items()
        notes.not_finite = next((name for name, one in trained if one.requires_grad and one.isnan().any()), "")
        notes.matrices = {shape_text(one) for _, one in trained if one.requires_grad and one.ndim > 1}
        notes.unsaved = {name for name, _ in module.named_buffers()} - set(module.state_dict())
        self.position = sys.maxsize, 0
        self._note("final", self._store.digests(self.weights(), False))
        return notes


class Pacer:
    """Saves in the middle of the second epoch, and stops in the third. It runs where a checkpoint callback does."""

    def __init__(self, recorder: Recorder, first: Recording | None) -> None:
        self._recorder, self._notes = recorder, recorder.notes
        self._end = None if first is None else first.windows[-1]
        self._step, self._epochs_ended, self._since = 0, 0, 0.0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        # Optimizers that are stepped behind Lightning's back leave its count at 0.
        is_uncounted = not module.automatic_optimization and not trainer.global_step
        if trainer.global_step == self._step and not is_uncounted:
            return
        notes, position, self._step = self._notes, self._recorder.position, trainer.global_step
        self._since = self._since or time.monotonic()
        patience = _STOP_AFTER_S if notes.saved_at else _SAVE_AFTER_S
        is_slow = self._end is None and trainer.strategy.broadcast(time.monotonic() - self._since > patience)
        self._recorder.close_window(is_slow)
        if self._end is not None:
            trainer.should_stop |= position >= self._end
        elif notes.saved_at:
            trainer.should_stop |= (
                is_slow or len(notes.windows) > notes.windows.index(notes.saved_at) + _STEPS_AFTER_SAVE
            )
        elif self._is_time_to_save(trainer, is_slow):
            trainer.save_checkpoint(self._recorder.subject.job.folder / "middle.ckpt")
            notes.saved_at, notes.saved_step, notes.is_mid_epoch = position, self._step, not trainer.is_last_batch
            self._since = time.monotonic()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        latest = self._notes.windows[-1][0] if self._notes.windows else None
        has_idled = latest != trainer.current_epoch and self._epochs_ended
        trainer.should_stop |= bool(has_idled)  # the data has run out for good
        self._epochs_ended += 1

    def _is_time_to_save(self, trainer: Any, is_slow: bool) -> bool:
        windows, epoch = self._notes.windows, trainer.current_epoch
        per_epoch, done = (sum(window[0] == number for window in windows) for number in (0, epoch))
        if epoch and len(windows) > 2 and done >= per_epoch // 2:
            return True
        ends_soon = 0 <= trainer.max_steps <= 2 * trainer.global_step or trainer.max_epochs == epoch + 1
        return ends_soon or (is_slow and not trainer.is_last_batch)


def _may_use_tf32(module: nn.Module) -> bool:
    has_cudnn = any(isinstance(layer, nn.modules.conv._ConvNd | nn.RNNBase) for layer in module.modules())
    return has_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"


def stands_in(trainer: Any) -> bool:
    """Whether this rank's present batch counts for nothing."""
    return trainer.world_size > 1 and trainer.strategy.data.round.is_stand_in
