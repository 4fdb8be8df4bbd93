"""This rank's CPUs and threads."""

from contextlib import ExitStack

import torch

from lightning_coll.comm.groups import groups
from lightning_coll.engines.options import Options
from lightning_coll.errors import ConfigError
from lightning_coll.process import affinity, devices


class Cpus:
    """Closing ``undo`` puts back what this has changed."""

    def __init__(self, options: Options, undo: ExitStack) -> None:
        self.options, self._undo = options, undo
        self.pinning = ""
        """How this rank came by its CPUs, in a few words."""

    def check(self, ranks: int) -> None:
        """Before the ``ranks`` of a node start."""
        lists = self.options.pin_cpus
        if isinstance(lists, list) and (len(lists) != ranks or not all(lists)):
            raise ConfigError(
                f"CollStrategy(pin_cpus={lists}): give one list of at least one CPU for each of the {ranks} ranks "
                "of a node, or use 'auto'."
            )

    def fix_threads(self) -> None:
        if (threads := self._fixed_threads()) is not None:
            self._set_threads(threads)

    def pin(self, device: torch.device, local_rank: int, local_size: int) -> None:
        """Collective."""
        claims = groups.world.control.gather("sharing out the CPUs", self._claim(device, local_size))
        cpus = self._choose_cpus({rank: claims[rank] for rank in groups.host.ranks}, local_rank)
        if cpus is not None:
            self._undo.enter_context(affinity.pinned(cpus))
            if self._fixed_threads() is None and torch.get_num_threads() > len(cpus):
                self._set_threads(len(cpus))

    def _fixed_threads(self) -> int | None:
        """The launchers' defaults depend on the number of ranks, and sums depend on the number of threads."""
        return self.options.num_threads or (1 if self.options.invariant else None)

    def _set_threads(self, count: int) -> None:
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)

    def _claim(self, device: torch.device, local_size: int) -> affinity.Claim:
        allowed = affinity.allowed_cpus()
        address = devices.pci_address(device)
        threads = torch.get_num_threads()
        # A count above the launchers' default of an even share is the user's own, and is never cut down.
        chosen = self._fixed_threads() is not None or threads > len(allowed) // local_size
        # NCCL's proxy thread spins, so on a single CPU it would take turns with the training loop.
        least = max(threads if chosen else 1, 1 if device.type == "cpu" else 2)
        return affinity.Claim(allowed, affinity.cpus_near(address) if address else frozenset(), least)

    def _choose_cpus(self, neighbours: dict[int, affinity.Claim], local_rank: int) -> frozenset[int] | None:
        rank, option = groups.world.rank, self.options.pin_cpus
        allowed = neighbours[rank].allowed
        if isinstance(option, list):
            cpus = frozenset(option[local_rank])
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
