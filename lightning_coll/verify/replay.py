"""The oracle for gradients: one process of stock Lightning goes through one rank's batches, with no reducer.

It notes its own gradient and update at each point, and then takes over the run's. So a difference belongs to the step
in which it shows, and rounding does not add up. Each rank's batches get a module of their own, as they had in the run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_coll.engines.data.generators import set_plain_state
from lightning_coll.verify.job import Job, Place, Subject
from lightning_coll.verify.launch import Link
from lightning_coll.verify.probe import Key, Point, Probe, RandomState
from lightning_coll.verify.recording import Batch, Recording
from lightning_coll.verify.store import Store, sketch
from lightning_coll.verify.suspects import Attributes

Sketches = dict[str, np.ndarray]


@dataclass
class Replayed:
    own: dict[Key, Sketches] = field(default_factory=dict)
    run: dict[Key, Sketches] = field(default_factory=dict)
    """Gradients, or at ``"updated"`` the changes of the weights."""
    rounding: dict[Key, dict[str, float]] = field(default_factory=dict)
    """The length of one rounding error in each weight."""
    drew_otherwise: bool = False


class _Finished(Exception):
    pass


def replay(job: Job, ranks: Sequence[Recording], factors: list[float], device: int, link: Link) -> Replayed:
    """Each batch's loss is multiplied by its factor. The batches of several ``ranks`` are joined into larger ones."""
    subject, notes = Subject(job, Place(), link), ranks[0]
    torch.set_num_threads(notes.threads)
    follower = subject.make(Follower, "Callback", subject, notes, factors)
    batches = _Batches(Store(job.folder), ranks, len(factors), lambda: trainer.current_epoch)
    if subject.loader is None:
        owner = subject.data_owner
        owner.train_dataloader = partial(batches.standing_for, owner.train_dataloader)
    else:
        subject.loader = batches.standing_for(partial(getattr, subject, "loader"))
    changes: dict[str, Any] = {"devices": [device]} if subject.on_gpu else {}
    if notes.options["micro_batches_per_step"]:
        changes["accumulate_grad_batches"] = notes.batches[0].accumulation
    trainer = subject.trainer(callbacks=[follower, *subject.callbacks()], **changes)
    follower.attach(trainer)
    with suppress(_Finished):
        subject.fit(trainer)
    return follower.result


class _Batches:
    """Takes the place of the training loader, whose attributes stay within reach."""

    def __init__(self, store: Store, ranks: Sequence[Recording], count: int, epoch: Callable[[], int]) -> None:
        self._store, self._ranks, self._count, self._epoch = store, ranks, count, epoch
        self._loader: Any = None

    def standing_for(self, make_loader: Callable[[], Any]) -> "_Batches":
        self._loader = make_loader()
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return replayed_length(self._ranks[0])

    def __iter__(self) -> Iterator[Any]:
        for alike in zip(*(notes.batches[: self._count] for notes in self._ranks), strict=True):
            if alike[0].position[0] == self._epoch():
                first, *others = (self._store.unpack(batch.packed) for batch in alike)
                yield tree_map(_joined, first, *others) if others else first


def replayed_length(notes: Recording) -> int:
    """Of an epoch. Lightning steps at its last batch, so it is the true one, unless the run did not step there."""
    begun = [key for key in notes.seen if key.point == "batch" and key.epoch == 0]
    is_cut_short = notes.windows[-1][0] == 0 or begun[-1][:2] not in notes.windows
    return int(notes.epoch_length) if is_cut_short and notes.epoch_length >= len(begun) else len(begun)


def _joined(*parts: Any) -> Tensor:
    if len({part.shape for part in parts}) > 1:
        raise ValueError("the ranks' batches differ in shape")
    return torch.cat(parts)


class Follower(Probe):
    def __init__(self, subject: Subject, notes: Recording, factors: list[float]) -> None:
        super().__init__(subject)
        self.result, self._notes, self._factors = Replayed(), notes, factors
        self._store = Store(subject.job.folder)
        self._known: dict[str, np.ndarray] = {}
        self._start: dict[str, str] = {}

    def attach(self, trainer: Any) -> None:
        super().attach(trainer)
        plugin = trainer.precision_plugin
        plugin.backward = partial(self._backward, plugin.backward)
        self._attributes = Attributes(trainer, self.module, self.subject.pl)
        if not getattr(plugin, "scaler", None):  # only with one is clipping a problem for a fused optimizer
            plugin.clip_gradients = partial(self.subject.pl.plugins.Precision.clip_gradients, plugin)

    @property
    def _batch(self) -> Batch:
        return self._notes.batches[self.batches - 1]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.batches == len(self._factors):
            raise _Finished

    def enter_hook(self, call: tuple[str, int]) -> None:
        if call in self._notes.random:
            self._notes.random[call].restore()

    def begin_step(self) -> None:
        self._take_over(self._notes.seen.get(self.key("weights"), {}))

    def _take_over(self, digests: dict[str, str]) -> None:
        self._start |= digests
        for name, tensor in self.weights().items():
            if name in digests:
                values = self._store.load(digests[name])
                if values.shape == tensor.shape:
                    tensor.data.copy_(values)
                else:
                    tensor.data = values.to(tensor.device)

    def module_step(self, step: Callable[[], Any]) -> Any:
        batch, output = self._batch, None
        if batch.has_run:
            for path, generator in self._attributes.generators().items():
                if path in batch.generators:
                    set_plain_state(generator, batch.generators[path])
            self.count_hook("training_step")
            output = step()
            self.result.drew_otherwise |= RandomState.now() != batch.random_after
        if output is None and self.module.automatic_optimization:  # the other ranks' hooks run all the same
            return torch.zeros((), device=self.module.device, requires_grad=True)
        return output

    def _backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if factor := self._factors[self.batches - 1]:
            backward(loss if factor == 1 else loss.double() * factor, *args, **kwargs)

    def see_gradients(self, point: Point, parameters: dict[str, Tensor]) -> None:
        if (digests := self._notes.seen.get(key := self.key(point))) is None:
            return
        self.result.own[key] = {name: sketch(each.grad) for name, each in parameters.items() if each.grad is not None}
        self.result.run[key] = {name: self._sketch(digest) for name, digest in digests.items()}
        for name, parameter in parameters.items():
            parameter.grad = self._store.load(digests[name]).to(parameter) if name in digests else None
        if point != "backward":
            self._follow_settings(key)

    def _follow_settings(self, key: Key) -> None:
        """A learning rate may well depend on the number of ranks, or on a metric over them."""
        groups = self._notes.settings.get(key._replace(point="settings"), [])
        for group, settings in zip(self._optimizer.param_groups, groups, strict=False):
            for name, value in settings.items():
                group[name] = group[name].fill_(value) if isinstance(group.get(name), Tensor) else value

    def _sketch(self, digest: str) -> np.ndarray:
        if digest not in self._known:
            self._known[digest] = sketch(self._store.load(digest))
        return self._known[digest]

    def update(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        result, key, parameters = step(), self.key("updated"), self.parameters(optimizer)
        digests = self._notes.seen.get(key, {})
        names = [name for name in digests if name in parameters and name in self._start]
        # One that evaluates the loss again steers by that of all ranks.
        if names and not isinstance(optimizer, torch.optim.LBFGS):
            before = {name: self._sketch(self._start[name]) for name in names}
            self.result.own[key] = {name: sketch(parameters[name]) - before[name] for name in names}
            self.result.run[key] = {name: self._sketch(digests[name]) - before[name] for name in names}
            self.result.rounding[key] = {
                name: torch.finfo(parameters[name].dtype).eps * float(np.linalg.norm(before[name])) for name in names
            }
        self._take_over(digests)
        return result
