"""The process group and the named groups."""

import os
from collections.abc import Callable

import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment

from lightning_coll.comm.group import definition_problem
from lightning_coll.comm.groups import groups
from lightning_coll.comm.startup import close_world, open_world
from lightning_coll.engines.options import Options
from lightning_coll.errors import ConfigError
from lightning_coll.fabric.common.cluster import DDPStrategy, LauncherEnvironment, adopt_own_gpu, choose_environment
from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import export_layout, joined


class Connection:
    """The process group and the named groups. They belong to the process, so they outlast a run and serve the next."""

    def __init__(self, options: Options, environment_was_given: bool) -> None:
        self.options = options
        self._environment_was_given = environment_was_given

    def choose_environment(self, ddp: DDPStrategy, replace: Callable[[DDPStrategy, ClusterEnvironment], None]) -> None:
        forks = self.options.start_method != "popen"
        adopt_own_gpu(ddp, forks)  # it can change the number of ranks on this host
        picked = ddp.cluster_environment
        assert picked is not None
        if not self._environment_was_given:
            environment = choose_environment(picked, ddp.num_nodes, ddp.num_processes, forks)
            if environment is not picked:
                replace(ddp, environment)
        used = ddp.cluster_environment
        size = used.world_size() if isinstance(used, LauncherEnvironment) else ddp.num_nodes * ddp.num_processes
        for name, ranks in (self.options.groups or {}).items():
            if problem := definition_problem(name, ranks, size):
                raise ConfigError(f"CollStrategy(groups={{{name!r}: {ranks}}}): {problem}")
        starts_all = type(used) is LightningEnvironment and (forks or not used.creates_processes_externally)
        if starts_all and ddp.num_nodes == 1 < size and "MASTER_ADDR" in os.environ:
            os.environ["MASTER_ADDR"] = "127.0.0.1"  # schedulers export the host's name even for one node
        if not forks:  # otherwise this process is no rank, only their parent
            self._refuse_another_world(ddp)  # now, before Lightning starts ranks that would wait for this one
            export_own_layout(ddp)
            joined.trainer_devices = ddp.parallel_devices or ()

    def connect(self, ddp: DDPStrategy, setup_environment: Callable[[], None]) -> None:
        """Run Lightning's ``setup_environment``, with the process group made here, and create the groups."""
        if groups.inherited:
            close_world()
        is_given = dist.is_initialized() and self.options.timeout is None  # such a group keeps its own timeout
        setup_environment()
        joined.device, joined.local_rank = ddp.root_device, ddp.local_rank
        joined.federated = self.options.grad_sync == "local_sgd"
        groups.attach(None if is_given else self.options.group_timeout)
        groups.world.control.all_max(f"CollStrategy(groups={self.options.groups})")
        groups.create_groups(self.options.groups or {})

    def open_world(self, ddp: DDPStrategy) -> None:
        environment = ddp.cluster_environment
        assert environment is not None
        rank, size, device = ddp.global_rank, ddp.world_size, ddp.root_device
        if not dist.is_initialized():
            backend = ddp.process_group_backend or dist.get_default_backend_for_device(device)
            meeting = (environment.main_address, environment.main_port) if size > 1 else None
            one_host = size == ddp.num_processes  # some environments do not check num_nodes
            open_world(backend, rank, size, meeting, device, self.options.group_timeout, one_host)
            if rank == 0:
                get_logger(__name__).info("Connected %d rank(s) over %s", size, backend)
        self._refuse_another_world(ddp)

    def _refuse_another_world(self, ddp: DDPStrategy) -> None:
        rank, size = ddp.global_rank, ddp.world_size
        if dist.is_initialized() and not groups.inherited and (dist.get_rank(), dist.get_world_size()) != (rank, size):
            raise ConfigError(
                f"This process is already rank {dist.get_rank()} of {dist.get_world_size()}, but the Trainer would "
                f"make it rank {rank} of {size}. Use the same devices and num_nodes throughout one script, and leave "
                "out collectives.init() if Lightning starts the ranks."
            )


def export_own_layout(ddp: DDPStrategy) -> None:
    if isinstance(ddp.cluster_environment, LightningEnvironment):
        export_layout(ddp.num_nodes, ddp.num_processes)
