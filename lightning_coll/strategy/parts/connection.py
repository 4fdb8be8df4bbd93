"""The process group and the named groups."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_coll.comm.backend import Wire
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.group import definition_problem
from lightning_coll.comm.groups import groups
from lightning_coll.comm.startup import close_world, open_world
from lightning_coll.errors import ConfigError
from lightning_coll.local.logs import get_logger
from lightning_coll.local.placement import export_layout, joined
from lightning_coll.strategy.cluster import choose_environment
from lightning_coll.strategy.internals.cluster import replace_environment
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class Connection(Part):
    """The process group and the named groups. They belong to the process, so they outlast a run and serve the next."""

    @property
    def control(self) -> ControlChannel:
        """The world's control channel."""
        return groups.world.control

    @property
    def wire(self) -> Wire:
        """The world's data channel."""
        return groups.world.wire

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._environment_was_given = strategy.cluster_environment is not None

    def configure_launcher(self) -> None:
        strategy, forks = self.strategy, self.options.start_method != "popen"
        strategy.process.adopt_own_gpu()  # it can change the number of ranks on this host
        picked = strategy.cluster_environment
        assert picked is not None
        if not self._environment_was_given:
            environment = choose_environment(picked, strategy.num_nodes, strategy.num_processes, forks)
            if environment is not picked:
                replace_environment(strategy, environment)
        size = strategy.num_nodes * strategy.num_processes
        for name, ranks in (self.options.groups or {}).items():
            if problem := definition_problem(name, ranks, size):
                raise ConfigError(f"CollStrategy(groups={{{name!r}: {ranks}}}): {problem}")
        if not forks:  # otherwise this process is no rank, only their parent
            self._refuse_another_world()  # now, before Lightning starts ranks that would wait for this one
            self._export_layout()
            joined.trainer_devices = strategy.parallel_devices or ()

    def before_process_group(self) -> None:
        self._export_layout()

    def connect(self, setup_environment: Callable[[], None]) -> None:
        """Run Lightning's ``setup_environment``, with the process group made here, and create the groups."""
        if groups.inherited:
            close_world()
        self.strategy.patches.wrap(self.strategy, "setup_distributed", self._setup_distributed)
        setup_environment()
        joined.device, joined.local_rank = self.strategy.root_device, self.strategy.local_rank
        joined.federated = self.options.grad_sync == "local_sgd"
        groups.attach(self.strategy.supervision.group_timeout())
        self.control.vote(f"CollStrategy(groups={self.options.groups})")
        groups.create_groups(self.options.groups or {})

    def teardown(self) -> None:
        joined.federated = False

    def _setup_distributed(self, setup_distributed: Callable[[], None]) -> None:
        strategy, environment = self.strategy, self.strategy.cluster_environment
        assert environment is not None
        rank, size, device = strategy.global_rank, strategy.world_size, strategy.root_device
        if not dist.is_initialized():
            backend = strategy.process_group_backend or dist.get_default_backend_for_device(device)
            meeting = (environment.main_address, environment.main_port) if size > 1 else None
            open_world(backend, rank, size, meeting, device, strategy.supervision.group_timeout())
            if rank == 0:
                get_logger(__name__).info("Connected %d rank(s) over %s", size, backend)
        self._refuse_another_world()
        setup_distributed()

    def _refuse_another_world(self) -> None:
        rank, size = self.strategy.global_rank, self.strategy.world_size
        if dist.is_initialized() and not groups.inherited and (dist.get_rank(), dist.get_world_size()) != (rank, size):
            raise ConfigError(
                f"This process is already rank {dist.get_rank()} of {dist.get_world_size()}, but the Trainer would "
                f"make it rank {rank} of {size}. Use the same devices and num_nodes throughout one script, and leave "
                "out collectives.init() if Lightning starts the ranks."
            )

    def _export_layout(self) -> None:
        if isinstance(self.strategy.cluster_environment, LightningEnvironment):
            export_layout(self.strategy.num_nodes, self.strategy.num_processes)
