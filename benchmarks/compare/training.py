"""What a rank runs: the same model, optimizer and data, set up as each contender's own manual advises."""

import importlib
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from benchmarks.compare import bf16_kernels
from benchmarks.compare.cases import Case, Recipe
from benchmarks.compare.contenders import Contender
from benchmarks.compare.pacer import Pacer
from lightning_coll import CollStrategy
from lightning_coll.examples.gpt import GPT
from lightning_coll.examples.text import TextData

CHECKPOINT = "benchmark.ckpt"
_DISTINCT_BATCHES = 64
_BATCHES_PER_EPOCH = 2048


def train_paced(case: Case, contender: Contender, checkpoint: Path | None, pipe: Connection) -> None:
    """Train without end, as `Pacer` allows."""
    if contender.kind == "deepspeed":
        os.environ["DS_ACCELERATOR"] = case.device
        importlib.import_module("deepspeed")  # its code belongs to the memory baseline, as the others' does
    if case.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif contender.in_bf16 or case.muon:
        bf16_kernels.install()
    pacer = Pacer(pipe, case.device)
    pl.seed_everything(0)
    module = (_WithMuon if case.muon else _Synthetic)(case, contender)
    if contender.kind == "deepspeed":
        _train_deepspeed(module, contender, pacer, checkpoint)
    size = module.shape.batch_size
    loader = DataLoader(range(_BATCHES_PER_EPOCH * size * case.world), size, shuffle=True)
    validation = DataLoader(range(case.validation_batches * size * case.world), size)
    options = {"val_check_interval": case.accumulation} if case.validation_batches else {"limit_val_batches": 0}
    trainer = _trainer(case, contender, callbacks=[_Paced(pacer, contender)], max_epochs=-1, **options)
    trainer.fit(module, loader, validation, ckpt_path=checkpoint)


def train_and_validate(case: Case, contender: Contender, seed: int, pipe: Connection) -> None:
    """Answer with the recipe's validation loss after ``case.steps`` steps."""
    assert isinstance(case.model, Recipe)
    pl.seed_everything(seed)
    module, data = _recipe(case.model)
    trainer = _trainer(
        case, contender, max_steps=case.steps, val_check_interval=case.steps, check_val_every_n_epoch=None
    )
    trainer.fit(module, data)
    pipe.send(trainer.callback_metrics["val_loss"].item())
    pipe.recv()  # rank 0 holds the store, which the others may still need


class _Synthetic(pl.LightningModule):
    def __init__(self, case: Case, contender: Contender) -> None:
        super().__init__()
        assert not isinstance(case.model, Recipe)
        self.case, self.shape, self.kind = case, case.model, contender.kind
        self.net = case.model.build()
        self.batches = case.model.batches(_DISTINCT_BATCHES, torch.Generator().manual_seed(int(os.environ["RANK"])))
        self.batches_taken = 0

    def configure_model(self) -> None:
        if self.kind == "fsdp2":  # keeping the gathered weights until backward is its fastest form, and ZeRO-2
            for part in (*self.net.sharding_units, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)

    def on_fit_start(self) -> None:
        self.batches = self.batches.to(self.device)

    def next_batch(self) -> Tensor:
        self.batches_taken += 1
        return self.batches[self.batches_taken % _DISTINCT_BATCHES]

    def training_step(self, _: Tensor) -> Tensor:
        # Every contender pays for its own sampler, but they shuffle differently, so the data comes from a table.
        loss = self.net(self.next_batch())
        self.last_loss = loss.detach()  # what Lightning hands to callbacks is divided by the accumulation
        return loss

    def validation_step(self, _: Tensor, index: int) -> None:
        loss = self.net(self.batches[index % _DISTINCT_BATCHES])
        self.log("val_loss", loss, batch_size=self.shape.batch_size, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options: dict[str, Any] = {"lr": 3e-4, "fused": self.case.fused or None}
        if self.kind == "zero":
            return ZeroRedundancyOptimizer(
                self.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **options
            )
        return torch.optim.AdamW(self.parameters(), **options)


class _WithMuon(_Synthetic):
    def __init__(self, case: Case, contender: Contender) -> None:
        super().__init__(case, contender)
        self.automatic_optimization = False

    def training_step(self, batch: Tensor) -> None:
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        matrices = dict.fromkeys(param for param in self.net.blocks.parameters() if param.dim() == 2)
        rest = [param for param in self.parameters() if param not in matrices]
        return [torch.optim.Muon(list(matrices)), torch.optim.AdamW(rest, lr=3e-4, fused=self.case.fused or None)]


def _recipe(recipe: Recipe) -> tuple[GPT, TextData]:
    if recipe.small:
        return GPT(context=8, width=16, layers=1, prompt=""), TextData(context=8, batch_size=4, val_windows=8)
    return GPT(prompt=""), TextData()


class _Paced(pl.Callback):
    def __init__(self, pacer: Pacer, contender: Contender) -> None:
        self.pacer, self.contender, self.step = pacer, contender, 0

    def setup(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        drain = trainer.strategy.parallel.finish_weights if self.contender.overlaps else lambda: None
        self.pacer.start(lambda: trainer.save_checkpoint(CHECKPOINT), drain)

    def on_train_batch_end(self, trainer: pl.Trainer, module: _Synthetic, *_: Any) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            self.pacer.step_done(module.last_loss)


class _Hooked(DDPStrategy):
    """Lightning registers a hook on CUDA only."""

    def __init__(self, hook: str, **options: Any) -> None:
        super().__init__(**options)
        self.compress = getattr(default_hooks, f"{hook}_compress_hook")

    def configure_ddp(self) -> None:
        super().configure_ddp()
        # By its own name the bf16 hook asks for a recent NCCL, though gloo sums that type too.
        self.model.register_comm_hook(None, lambda group, bucket: self.compress(group, bucket))


def _trainer(case: Case, contender: Contender, **options: Any) -> pl.Trainer:
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    options |= {"devices": devices, "num_nodes": case.world // devices, "accumulate_grad_batches": case.accumulation}
    strategy: Strategy | str = "auto"
    if contender.kind == "coll":
        ours = {"pin_cpus": False, "num_threads": 1, **contender.options}  # as the peers run
        if ours.get("deterministic"):
            ours["micro_batches_per_step"] = options.pop("accumulate_grad_batches") * case.world
        strategy = CollStrategy(**ours)
    elif contender.kind == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=case.world, tensor_parallel_size=1)
    elif contender.kind in ("apart", "alone"):
        options |= {"devices": [int(os.environ["LOCAL_RANK"])] if case.device == "cuda" else 1, "num_nodes": 1}
    elif contender.hook:
        strategy = _Hooked(contender.hook, **contender.options)
    else:
        strategy = DDPStrategy(**contender.options)
    return pl.Trainer(
        strategy=strategy,
        accelerator=case.device,
        precision="bf16-true" if contender.in_bf16 else "32-true",
        plugins=[LightningEnvironment()],  # or Lightning would look for SLURM and start MPI
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


def _train_deepspeed(module: _Synthetic, contender: Contender, pacer: Pacer, checkpoint: Path | None) -> None:
    """ZeRO-2 in a plain loop, since Lightning offers DeepSpeed on GPUs only."""
    import deepspeed

    case = module.case
    deepspeed.init_distributed("nccl" if case.device == "cuda" else "gloo")
    pacer.start(lambda: engine.save_checkpoint(CHECKPOINT), lambda: None)
    config = {
        "train_micro_batch_size_per_gpu": module.shape.batch_size,
        "gradient_accumulation_steps": case.accumulation,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": contender.in_bf16},
        # Its default buckets, of 500M elements, would hold these models whole and leave nothing to overlap.
        "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 25 * 2**20 // 4},
    }
    engine, *_ = deepspeed.initialize(model=module.net, optimizer=module.configure_optimizers(), config=config)
    if checkpoint:
        engine.load_checkpoint(str(checkpoint))
    module.batches = module.batches.to(engine.device)
    while True:
        for _ in range(case.accumulation):
            loss = engine(module.next_batch())
            engine.backward(loss)
            engine.step()
        pacer.step_done(loss)
