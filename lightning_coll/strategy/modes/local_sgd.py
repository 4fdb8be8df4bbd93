"""Ranks, or sites of ranks, train alone and average their weights now and then."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.backend import Wire
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import Group, groups
from lightning_coll.engines.gradients import replicas
from lightning_coll.engines.gradients.outer_step import OuterStep
from lightning_coll.errors import ConfigError
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.modes.all_reduce import AllReduce
from lightning_coll.strategy.parts.part import STATE_KEY

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)

_CALL = "average of local_sgd"


class LocalSGD(AllReduce):
    """Between averages, validation and checkpoints borrow the average and then put each rank's own weights back."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._outer: OuterStep | None = None
        self._trained: dict[str, Tensor] = {}
        self._moved: dict[str, Tensor] = {}
        """Frozen weights that user code has moved apart, such as those of a teacher that follows the trained ones."""
        self._own: dict[str, Tensor] | None = None
        """This rank's weights, in host memory, while the module holds the average."""

    @property
    @override
    def wire(self) -> Wire:
        site = self._site()
        return Wire(None) if site is None else site.wire

    @property
    @override
    def control(self) -> ControlChannel:
        site = self._site()
        return ControlChannel([self.strategy.global_rank], None) if site is None else site.control

    def _site(self) -> Group | None:
        return next((groups[name] for name in self.options.sites or () if groups[name].is_member), None)

    # Start and end

    @override
    def prepare_training(self) -> None:
        members = [rank for name in self.options.sites or () for rank in groups[name].ranks]
        if len(set(members)) < len(members):
            raise ConfigError(f"CollStrategy(sites={self.options.sites}): these groups overlap. A rank has one site.")
        super().prepare_training()
        self._outer, self._trained, self._own, self.replicas_agree = None, {}, None, True
        self._moved = {}
        loop, patches = self.trainer.fit_loop, self.strategy.patches
        patches.wrap(loop.epoch_loop.automatic_optimization, "run", self._run_batch)
        patches.wrap(loop.epoch_loop.manual_optimization, "run", self._run_batch)
        patches.wrap(loop, "on_run_end", self._end_training)

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        self._restore_own()
        self._outer = self._outer or self._new_outer()
        if (averager := self._averager()) and self.strategy.is_global_zero and groups.world.size > 1:
            log.warning(
                "With local_sgd and %s, each rank keeps a moving average of its own. Validation uses those, and "
                "checkpoints hold rank 0's. The module after fit holds their mean.",
                averager,
            )

    def _averager(self) -> str | None:
        kinds = WeightAveraging, StochasticWeightAveraging
        return next((type(c).__name__ for c in self.trainer.callbacks if isinstance(c, kinds)), None)  # type: ignore[attr-defined]

    def _new_outer(self) -> OuterStep:
        return OuterStep(self.options.outer_lr, self.options.outer_momentum)

    def _end_training(self, run_hooks: Callable[[], None]) -> None:
        self._borrow_average()
        run_hooks()
        if self._averager():  # it has put this rank's moving average into the module
            tensors = [*replicas.shared_parameters(self.module), *replicas.SharedBuffers(self.module).tensors()]
            replicas.average_changes(tensors, groups.world.wire, _CALL)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._own, self.replicas_agree = None, True

    # Training

    def _run_batch(self, run: Callable[..., Any], *args: Any) -> Any:
        every = self.options.sync_every
        period = self.trainer.global_step // every
        self.replicas_agree = False
        output = run(*args)
        if self.trainer.global_step // every != period:
            assert self._outer is not None
            self._find_moved()
            self._average()
            self._outer.step(self._trained)
            self.replicas_agree = True
        return output

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        super().before_update(optimizer)
        # A weight that has been trained travels from then on, even if it is frozen again.
        for param, name in self.sync.names.items():
            if param.requires_grad and name not in self._trained:
                assert self._outer is not None
                self._trained[name] = param
                self._outer.anchor(name, param)

    def _find_moved(self) -> None:
        world = groups.world
        replicas.check_same(world.control, "trainable parameters", dict.fromkeys(self._trained, "trainable"))
        frozen = {name: p for p, name in replicas.shared_parameters(self.module).items() if name not in self._trained}
        self._moved = replicas.differing(frozen, world.wire, self.strategy.root_device, _CALL)

    def _average(self) -> None:
        wire = groups.world.wire
        replicas.average(list(self._trained.values()), wire, _CALL)
        replicas.average_changes([*self._moved.values(), *replicas.SharedBuffers(self.module).tensors()], wire, _CALL)

    # Borrowing the average

    def _weights(self) -> dict[str, Tensor]:
        return self._trained | self._moved | replicas.SharedBuffers(self.module).named()

    def _borrow_average(self) -> None:
        if not self.replicas_agree and self._own is None:
            self._find_moved()
            self._own = _to_host(self._weights())
            self._average()

    def _restore_own(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            self._set_weights(own)

    def _set_weights(self, values: Mapping[str, Tensor]) -> None:
        params = {name: param for param, name in replicas.shared_parameters(self.module).items()}
        for name, tensor in (params | self._weights()).items():
            if name in values:
                replicas.writable(tensor).copy_(replicas.writable(values[name], like=tensor))

    @override
    def on_evaluation_start(self) -> None:
        if self.fitting:
            self._borrow_average()

    @override
    def on_evaluation_end(self) -> None:
        if self.fitting:
            self._restore_own()

    # Checkpoints

    @override
    def module_state(self) -> dict[str, Any]:
        if self.replicas_agree or self._own is not None or self.strategy.failing:
            return super().module_state()
        self._borrow_average()
        state = super().module_state()
        state.update(_to_host(dict(state)))
        self._restore_own()
        return state

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "optimizer_states" not in checkpoint or self.strategy.failing or self._outer is None:
            return
        site = list(self.control.ranks)
        replica: dict[str, Any] = {"site": site}
        if site[0] == self.strategy.global_rank:  # the rest of the site holds the same
            own = {
                "weights": {} if self.replicas_agree else self._own or self._weights(),
                "optimizers": checkpoint["optimizer_states"],
                "precision": self.strategy.precision_plugin.state_dict(),
            }
            replica |= _to_host(own)
        checkpoint[STATE_KEY]["local_sgd"] = {
            "replicas": groups.world.control.gather_to_first("state of local_sgd", replica),
            "trained": list(self._trained),
            "outer": self._outer.state(),
        }

    @override
    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        saved, world = checkpoint.get(STATE_KEY, {}).get("local_sgd"), groups.world
        self._outer, self._trained = self._new_outer(), {}
        if saved is None:
            return super().load_optimizers(checkpoint)
        sites = world.control.gather("sites of local_sgd", list(self.control.ranks))
        exact = sites == [replica["site"] for replica in saved["replicas"]]
        own = saved["replicas"][sites[world.rank][0] if exact else 0]
        super().load_optimizers({**checkpoint, "optimizer_states": own["optimizers"]})
        by_name = {name: param for param, name in self.sync.names.items()}
        self._trained = {name: by_name[name] for name in saved["trained"] if name in by_name}
        self._outer.load(saved["outer"], self._trained)
        if exact:
            self.strategy.precision_plugin.load_state_dict(own["precision"])
            self._set_weights(own["weights"])
            self.replicas_agree = not own["weights"]
        elif self.strategy.is_global_zero:
            log.info("The ranks or sites have changed: all go on from the average weights and rank 0's optimizer.")


def _to_host(tree: Any) -> Any:
    with torch.no_grad():
        return apply_to_collection(tree, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
