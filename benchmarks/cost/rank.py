"""Runs one rank of a large job under a real Trainer, in a process of its own, and returns its trace."""

import gc
import mmap
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch._dynamo  # every optimizer imports it, which would cost each forked rank a second
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from benchmarks.compare.contenders import Contender, contender
from benchmarks.compare.models import Transformer
from benchmarks.cost.device import Device
from benchmarks.cost.peers import Peers
from benchmarks.cost.trace import GPUS_PER_HOST, Counts, Event
from lightning_coll import CollStrategy
from lightning_coll.callbacks import default_callbacks

GPT = Transformer(layers=24, width=2048, vocabulary=32000, length=2048)
SMALL = Transformer(layers=2, width=256, vocabulary=512, length=32)
PHASES = ("step", "validation", "save")
VALIDATION_BATCHES = 2
_WARM_UP_STEPS = 4  # ddp lays out its buckets anew in the second, and the rescue compares the ranks in the fourth
_TIMEOUT_S = 1200
_MEMORY_BYTES = 3 * 2**30

MODES = {
    **{name: contender(name) for name in ("ddp", "fsdp2", "all_reduce", "reduce_scatter", "overlap", "bf16", "fp16")},
    **{name: contender(name) for name in ("overlap_bf16", "masters", "powersgd", "local_sgd", "invariant")},
    "torch_ddp": Contender("coll", {"grad_sync": "torch_ddp"}),
}
ALONE = contender("one_rank")


@dataclass(frozen=True)
class Run:
    events: list[Event]
    spans: dict[str, range]
    """Where each of the `PHASES` lies in ``events``."""
    steps: int
    """Steady steps in that span: one, or a whole period of local SGD."""
    peak_bytes: int
    """The most that tensors on the device held during those."""
    broadcasts: list[bytes | None]

    def counts(self, phase: str) -> Counts:
        return Counts.of(self.events, self.spans[phase], self.steps if phase == "step" else 1)

    def during(self, phase: str, kind: type) -> list[Any]:
        return [self.events[i] for i in self.spans[phase] if isinstance(self.events[i], kind)]


def run_rank(
    mode: Contender,
    world: int,
    shape: Transformer = GPT,
    rank: int = 0,
    first: Run | None = None,
    until: str = PHASES[-1],
) -> Run:
    """Go through the `PHASES` as ``rank`` of ``world``. A rank other than 0 needs the run of the ``first``."""
    context = multiprocessing.get_context("fork")
    answers, pipe = context.Pipe(duplex=False)
    broadcasts = first.broadcasts if first else []
    with tempfile.TemporaryDirectory() as folder:
        job = lambda: _train(mode, world, shape, rank, broadcasts, until, pipe)  # noqa: E731
        process = context.Process(target=_be_rank, args=(job, folder, pipe))
        process.start()
        pipe.close()
        try:
            answer = _answer(answers, process.pid)
        finally:
            process.kill()
            process.join()
    if not isinstance(answer, Run):
        raise RuntimeError(f"Rank {rank} of {world} failed as {mode}:\n{answer}")
    return answer


def _answer(answers: Connection, pid: int | None) -> Run | str:
    deadline = time.monotonic() + _TIMEOUT_S
    while not answers.poll(0.1):
        if time.monotonic() > deadline:
            return f"It was still running after {_TIMEOUT_S} s."
        if int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE > _MEMORY_BYTES:
            return "It began to fill the machine's memory: code touches large tensors in a way that hollow.py misses."
    try:
        return answers.recv()
    except EOFError:
        return "Its process died."


def _be_rank(job: Callable[[], None], folder: str, pipe: Connection) -> None:
    gc.freeze()
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    try:
        job()
    except BaseException:
        pipe.send(traceback.format_exc())


def _train(
    mode: Contender,
    world: int,
    shape: Transformer,
    rank: int,
    broadcasts: list[bytes | None],
    until: str,
    pipe: Connection,
) -> None:
    devices = min(world, GPUS_PER_HOST)
    layout = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank % devices, "NODE_RANK": rank // devices}
    os.environ.update({name: str(value) for name, value in layout.items()})
    device = Device()
    peers = Peers(device, broadcasts)
    peers.connect(rank, world)
    device.install()
    pl.seed_everything(0)
    steps = mode.options.get("sync_every", 1)
    phases = _Phases(device, peers, steps, until, pipe)
    trainer = pl.Trainer(
        strategy=_strategy(mode, world),
        accelerator="cpu",
        devices=devices,
        num_nodes=world // devices,
        precision="bf16-true" if mode.in_bf16 else "bf16-mixed",
        plugins=[LightningEnvironment(), _Discard()],
        callbacks=[phases, *(default_callbacks() if mode.kind == "coll" else [])],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    loaders = [DataLoader(range(count * world)) for count in (_WARM_UP_STEPS + steps + 2, VALIDATION_BATCHES)]
    trainer.fit(_Module(shape, device, mode.kind == "fsdp2"), *loaders)


def _strategy(mode: Contender, world: int) -> Any:
    if mode.kind == "coll":
        # The watchdog's thread would miss the peers' heartbeats. It sends nothing through a process group.
        options = {"pin_cpus": False, "hang_timeout_s": None, **mode.options}
        return CollStrategy(**options, micro_batches_per_step=world if options.get("deterministic") else None)
    if mode.kind == "fsdp2":  # with one whole checkpoint file, as the others
        return ModelParallelStrategy(world, tensor_parallel_size=1, save_distributed_checkpoint=False)
    return DDPStrategy(**mode.options) if mode.kind == "ddp" else "auto"


class _Module(pl.LightningModule):
    def __init__(self, shape: Transformer, device: Device, fully_sharded: bool) -> None:
        super().__init__()
        self.net, self.fully_sharded = shape.build(), fully_sharded
        (self.tokens,) = shape.batches(1, torch.Generator())
        device.place([*self.net.parameters(), self.tokens])

    def configure_model(self) -> None:
        for part in (*self.net.sharding_units, self.net) if self.fully_sharded else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)

    def training_step(self, _: Tensor) -> Tensor:
        loss = self.net(self.tokens)
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, _: Tensor) -> None:
        self.log("val_loss", self.net(self.tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class _Discard(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
        tree_map_only(Tensor, Tensor.cpu, checkpoint)  # as torch.save would, before it writes


class _Phases(pl.Callback):
    """Marks the phases in the trace, and ends the process after the last."""

    def __init__(self, device: Device, peers: Peers, steps: int, until: str, pipe: Connection) -> None:
        self.device, self.peers, self.steps, self.until, self.pipe = device, peers, steps, until, pipe
        self.spans: dict[str, range] = {}
        self.start = self.peak_bytes = 0

    def begin(self) -> None:
        self.start = len(self.device.events)

    def end(self, phase: str) -> None:
        self.spans[phase] = range(self.start, len(self.device.events))
        if phase == self.until:
            broadcasts = list(self.peers.broadcasts)
            self.pipe.send(Run(self.device.events, self.spans, self.steps, self.peak_bytes, broadcasts))
            os._exit(0)  # the teardown would wait for the peers

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == _WARM_UP_STEPS:
            self.begin()
            self.device.reset_peak()
        elif trainer.global_step == _WARM_UP_STEPS + self.steps:
            self.peak_bytes = self.device.peak_bytes
            self.end("step")
            trainer.val_check_batch = 1  # two steps remain, and the first validation also sets up its loader

    def on_validation_start(self, *_: Any) -> None:
        self.begin()

    def on_train_epoch_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self.end("validation")
        self.begin()
        trainer.save_checkpoint("cost.ckpt")
        self.end("save")
