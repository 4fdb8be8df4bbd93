"""Device, CPUs, threads, console and run folder of this rank's process."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.callbacks import RichProgressBar
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.errors import ConfigError
from lightning_coll.local import affinity, devices
from lightning_coll.local.logs import router
from lightning_coll.local.placement import MPI_LAUNCHERS, read_placement
from lightning_coll.strategy.parts.part import Part
from lightning_coll.strategy.run_folder import hydra_folder, trainer_folder

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class ProcessSetup(Part):
    """Device, CPUs, threads, console and run folder of this rank's process. Teardown puts back what it changed."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self.pinning = ""
        """How this rank came by its CPUs, in a few words."""
        self._undo = ExitStack()
        self._hydra_folder: Path | None = None
        self._folder: Path | None = None

    def root_device(self) -> torch.device:
        assert self.strategy.parallel_devices is not None
        return self.strategy.parallel_devices[self.strategy.local_rank]

    def run_folder(self) -> Path:
        """Rank 0's absolute, local folder for logs and reports. It may not exist yet. Safe on any thread, at any time.

        That is Hydra's output folder if there is one, else the Trainer's log folder.
        """
        return self._folder or self._own_folder()

    def at_teardown(self, action: Callable[[], object]) -> None:
        """Run ``action`` near the end of the strategy's teardown, when the later parts have had their say."""
        self._undo.callback(action)

    def adopt_own_gpu(self) -> None:
        """Where a launcher shows each task one GPU, every local rank's device is its own ``cuda:0``."""
        strategy, environment = self.strategy, self.strategy.cluster_environment
        assert strategy.parallel_devices is not None and environment is not None
        if strategy.parallel_devices != [torch.device("cuda", 0)] or torch.cuda.device_count() != 1:
            return
        placement = read_placement()
        from_outside = environment.creates_processes_externally or placement.launcher in ("srun", *MPI_LAUNCHERS)
        ranks = placement.local_size or placement.world_size // strategy.num_nodes
        if from_outside and self.options.start_method == "popen" and ranks * strategy.num_nodes == placement.world_size:
            strategy.parallel_devices = strategy.parallel_devices * ranks  # Lightning counts a node's ranks by this
            strategy.launcher.num_processes = ranks  # type: ignore[union-attr]
            strategy.set_world_ranks()

    @override
    def configure_launcher(self) -> None:
        self._hydra_folder = hydra_folder()  # a spawned rank is not inside Hydra
        self.adopt_own_gpu()
        lists, ranks = self.options.pin_cpus, self.strategy.num_processes
        if isinstance(lists, list) and (len(lists) != ranks or not all(lists)):
            raise ConfigError(
                f"CollStrategy(pin_cpus={lists}): give one list of at least one CPU for each of the {ranks} ranks "
                "of a node, or use 'auto'."
            )

    @override
    def before_process_group(self) -> None:
        self._prepare_console()
        devices.bind_for_trainer(self.root_device())
        if (threads := self._fixed_threads()) is not None:
            self._set_threads(threads)

    @override
    def after_process_group(self) -> None:
        folder = self._own_folder() if self.strategy.is_global_zero else None
        everyone = self.strategy.control.gather("process set-up", (folder, self._claim()))
        self._folder = everyone[0][0]
        cpus = self._choose_cpus({rank: everyone[rank][1] for rank in groups.host.ranks})
        if cpus is not None:
            self._undo.enter_context(affinity.pinned(cpus))
            if self._fixed_threads() is None and torch.get_num_threads() > len(cpus):
                self._set_threads(len(cpus))

    @override
    def teardown(self) -> None:
        self._undo.close()
        router.backlog.clear()  # it does not belong in the file of a later run

    def _own_folder(self) -> Path:
        known = hydra_folder() or self._hydra_folder
        return known or (trainer_folder(self.trainer) if self.strategy.lightning_module is not None else Path.cwd())

    def _prepare_console(self) -> None:
        bar = self.trainer.progress_bar_callback
        if bar is not None:
            router.progress_bar = "rich" if isinstance(bar, RichProgressBar) else "tqdm"
            self._undo.callback(setattr, router, "progress_bar", None)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            # Callback.setup would be too late for what connecting, prepare_data and the DataModule's setup say.
            if hasattr(callback, "on_rank_start"):
                callback.on_rank_start(self.trainer)

    def _fixed_threads(self) -> int | None:
        """The launchers' defaults depend on the number of ranks, and sums depend on the number of threads."""
        return self.options.num_threads or (1 if self.options.invariant else None)

    def _set_threads(self, count: int) -> None:
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)

    def _claim(self) -> affinity.Claim:
        device, allowed = self.root_device(), affinity.allowed_cpus()
        address = devices.pci_address(device)
        threads = torch.get_num_threads()
        # A count above the launchers' default of an even share is the user's own, and is never cut down.
        chosen = self._fixed_threads() is not None or threads > len(allowed) // self.strategy.num_processes
        # NCCL's proxy thread spins, so on a single CPU it would take turns with the training loop.
        least = max(threads if chosen else 1, 1 if device.type == "cpu" else 2)
        return affinity.Claim(allowed, affinity.cpus_near(address) if address else frozenset(), least)

    def _choose_cpus(self, neighbours: dict[int, affinity.Claim]) -> frozenset[int] | None:
        rank, option = self.strategy.global_rank, self.options.pin_cpus
        allowed = neighbours[rank].allowed
        if isinstance(option, list):
            cpus = frozenset(option[self.strategy.local_rank])
            if not cpus <= allowed:
                raise ConfigError(
                    f"Rank {rank}: pin_cpus asks for CPUs {affinity.format_cpus(cpus)}, but this process may only use "
                    f"{affinity.format_cpus(allowed) or 'what the system picks'}. Choose among those, or use 'auto'."
                )
            self.pinning = "as listed"
            return cpus
        if not option:
            self.pinning = "not pinned"
            return None
        plan = affinity.plan_shares(list(neighbours.values()), affinity.physical_cores(allowed))
        self.pinning = "pinned" if plan.shares else f"not pinned: {plan.reason}"
        return plan.shares[list(neighbours).index(rank)] if plan.shares else None
