"""Provoke a fault on purpose, and see what CollStrategy says about it.

    python examples/faults.py save_on_rank_zero
    python examples/faults.py stuck --hang-timeout 90
    python examples/faults.py rank_zero_killed --rescue
    python examples/faults.py --help

`none`, `log_on_rank_zero` and `long_work` run to the end. The others end with a non-zero exit code.
"""

import argparse
import ctypes
import os
import signal
import time

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from lightning_coll import CollStrategy, collectives, ranks
from lightning_coll.callbacks import RankZeroCheckpoint

FAULTS = {
    "none": "a healthy run",
    "save_on_rank_zero": "only rank 0 calls trainer.save_checkpoint",
    "log_on_rank_zero": "only rank 0 calls self.log(sync_dist=True); this completes correctly",
    "barrier_on_rank_zero": "only rank 0 calls a barrier",
    "gather_on_rank_zero": "only rank 0 calls self.all_gather",
    "deadlock": "only rank 0 calls a barrier of a named group",
    "shapes": "ranks reduce tensors of different shapes",
    "stuck": "rank 1 never returns from training_step",
    "stuck_loader": "rank 1's dataset never returns a sample",
    "raw_barrier": "only rank 1 calls torch.distributed.barrier",
    "frozen": "rank 1 is stopped with SIGSTOP",
    "gil": "rank 1 holds the GIL",
    "killed": "rank 1 is killed, as by the out-of-memory killer",
    "rank_zero_killed": "rank 0 is killed, and its store with it",
    "exception": "rank 1 raises",
    "learning_rate": "rank 1 has another learning rate",
    "long_work": "rank 0 announces work that outlasts the timeout; not a fault",
}
FAULTY_STEP = 3


class Samples(Dataset):
    def __init__(self, fault: str) -> None:
        self.fault = fault
        self.served = 0

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> torch.Tensor:
        self.served += 1
        if self.fault == "stuck_loader" and ranks.get_global_rank() == 1 and self.served > 4 * FAULTY_STEP:
            time.sleep(1e6)
        return torch.full((8,), index / 256)


class Faulty(pl.LightningModule):
    def __init__(self, fault: str) -> None:
        super().__init__()
        self.fault = fault
        self.layer = torch.nn.Linear(8, 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        odd = self.fault == "learning_rate" and self.global_rank == 1
        return torch.optim.SGD(self.parameters(), lr=0.02 if odd else 0.01)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self.layer(batch).square().mean()
        if self.global_step == FAULTY_STEP:
            self.provoke(loss.detach())
        return loss

    def provoke(self, loss: torch.Tensor) -> None:
        time.sleep(self.pause_s())
        match self.fault, self.global_rank:
            case "save_on_rank_zero", 0:
                self.trainer.save_checkpoint(os.path.join(self.trainer.default_root_dir, "faulty.ckpt"))
            case "log_on_rank_zero", 0:
                self.log("loss", loss, sync_dist=True, prog_bar=True)
            case "barrier_on_rank_zero", 0:
                self.trainer.strategy.barrier()
            case "gather_on_rank_zero", 0:
                self.all_gather(loss)
            case "deadlock", 0:
                collectives.barrier(group="pair")
            case "shapes", rank:
                collectives.all_reduce(torch.ones(4 + rank, device=self.device))
            case "stuck", 1:
                time.sleep(1e6)
            case "raw_barrier", 1:
                dist.barrier(self.spare_group)
            case "frozen", 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            case "gil", 1:
                while True:
                    ctypes.PyDLL(None).sleep(10**6)  # a PyDLL call keeps the GIL, as some extensions do
            case ("killed", 1) | ("rank_zero_killed", 0):
                os.kill(os.getpid(), signal.SIGKILL)
            case "exception", 1:
                raise ValueError("this batch is malformed")
            case "long_work", 0:
                seconds = 1.5 * self.trainer.strategy.options.hang_timeout_s
                with self.trainer.strategy.long_work(2 * seconds):
                    time.sleep(seconds)

    def pause_s(self) -> float:
        """Steps this small all fit between two heartbeats. A pause lets one record the place."""
        return 1.0 if self.fault in ("frozen", "gil", "killed", "rank_zero_killed") else 0.0

    def setup(self, stage: str) -> None:
        if self.fault == "raw_barrier":
            self.spare_group = dist.new_group(backend="gloo")
        if self.fault == "deadlock":
            collectives.groups.create("pair", [0, 1])


def main() -> None:
    listing = "\n".join(f"  {name:22}{text}" for name, text in FAULTS.items())
    parser = argparse.ArgumentParser(epilog=f"faults:\n{listing}", formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fault", choices=FAULTS, metavar="fault")
    parser.add_argument("--devices", type=int, default=3, help="ranks to start, at least 2 (default: 3)")
    parser.add_argument("--accelerator", default="cpu", help="cpu or cuda (default: cpu)")
    parser.add_argument("--hang-timeout", type=float, default=10, help="hang_timeout_s (default here: 10)")
    parser.add_argument("--folder", default="outputs/faults", help="where the report goes (default: outputs/faults)")
    parser.add_argument("--rescue", action="store_true", help="add RankZeroCheckpoint, to save the last finished step")
    arguments = parser.parse_args()
    if arguments.devices < 2:
        parser.error("a fault between ranks needs --devices 2 or more")
    trainer = pl.Trainer(
        strategy=CollStrategy(hang_timeout_s=arguments.hang_timeout, seed=0),
        accelerator=arguments.accelerator,
        devices=arguments.devices,
        default_root_dir=arguments.folder,
        max_steps=2 * FAULTY_STEP,
        logger=False,
        enable_checkpointing=arguments.rescue,
        callbacks=[RankZeroCheckpoint(arguments.folder)] if arguments.rescue else [],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Faulty(arguments.fault), DataLoader(Samples(arguments.fault), batch_size=4))


if __name__ == "__main__":
    main()
