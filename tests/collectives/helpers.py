"""What the tests of collectives, groups and launchers share."""

import os

import lightning.pytorch as pl
import torch

from lightning_coll import collectives, ranks
from tests.harness import current_backend, run_ranks

LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
LAUNCH_PREFIXES = ("MASTER_", "SLURM_", "OMPI_", "PMI_", "MV2_", "MPI_LOCAL", "TORCHELASTIC_", "LIGHTNING_COLL_LAYOUT")
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def run_connected(function, world, *args, **options):
    """As `run_ranks`, inside ``collectives.init``."""

    def connected():
        with collectives.init(current_backend(), timeout_s=120):
            return function(*args)

    return run_ranks(connected, world, **options)


def error_of(action):
    """The exception's type and message, so that one launch can collect many."""
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def set_launch_variables(**variables):
    """Replace everything that a launcher has set."""
    for name in list(os.environ):
        if name in LAUNCH_VARIABLES or name.startswith(LAUNCH_PREFIXES):
            del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})


def place():
    return ranks.get_global_rank(), ranks.get_local_rank(), ranks.get_world_size()


class Probe(pl.LightningModule):
    """One step of SGD leaves the weight at minus the mean of rank + 1, if the ranks really train together."""

    def __init__(self, observe=place):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.observe = observe

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(12))

    def training_step(self, batch):
        self.observed = self.observe()
        return self.weight.sum() * (self.global_rank + 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)
