"""Device, CPUs, threads and determinism of this rank's process."""

import torch

from lightning_coll.strategy.parts.part import Part


class ProcessSetup(Part):
    """Device, CPUs, threads and determinism of this rank's process."""

    def root_device(self) -> torch.device:
        assert self.strategy.parallel_devices is not None
        return self.strategy.parallel_devices[self.strategy.local_rank]
