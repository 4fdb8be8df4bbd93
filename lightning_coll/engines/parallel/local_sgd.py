"""Ranks, or sites of ranks, train alone and average their weights now and then."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import replicas
from lightning_coll.engines.parallel.delayed_average import DelayedAverage
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.pinned import to_pinned
from lightning_coll.engines.parallel.rank_copies import RankCopies
from lightning_coll.engines.parallel.replicas import to_host
from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_CALL = "average of local_sgd"


def site_channels(sites: Sequence[str]) -> tuple[Communicator, ControlChannel]:
    """Those of the ranks with which this one still averages gradients."""
    members = [rank for name in sites for rank in groups[name].ranks]
    if len(set(members)) < len(members):
        raise ConfigError(f"CollStrategy(sites={sites}): these groups overlap. A rank has one site.")
    site = next((groups[name] for name in sites if groups[name].is_member), None)
    return (site.comm, site.control) if site else (Communicator(None), ControlChannel([groups.world.rank], None))


class LocalSGD:
    """Between averages, evaluation and checkpoints borrow the average and then put each rank's own weights back.

    With ``outer_delay``, an average is sent, lands, and is applied when it is due. Landing takes the outer step and
    leaves the weights alone, so evaluation and checkpoints may ask for it early without changing the run.
    """

    def __init__(
        self, module: nn.Module, options: ParallelOptions, device: torch.device, loop: LoopTraits, site: Sequence[int]
    ) -> None:
        self._module, self._options, self._device, self._loop, self._site = module, options, device, loop, list(site)
        self.has_begun = False
        self._replicas_agree = True
        self._has_just_sent = False
        self._trained: dict[str, Tensor] = {}
        self._outer: dict[str, list[Tensor]] = {}
        """For the outer step: each trained weight's last agreed value, and its velocity."""
        self._moved: dict[str, Tensor] = {}
        """Frozen weights that user code has moved apart, such as those of a teacher that follows the trained ones."""
        self._own: dict[str, Tensor] | None = None
        """This rank's weights, in host memory, while the module holds the average."""
        self._own_moving: dict[str, Tensor] | None = None
        """The same for moving averages. They are linear, so their mean is that of the average weights."""
        self._delayed = DelayedAverage()
        self._corrections: dict[str, Tensor] = {}
        """Once a delayed average has landed: the way from the weights that this rank sent to the agreed ones."""
        self._due = 0
        """The count of steps at which they are added."""
        self._copies = RankCopies(
            "the replicas of local_sgd", "All ranks would go on from the average weights and rank 0's optimizer."
        )

    # Training

    @contextmanager
    def local_steps(self, count: Callable[[], int]) -> Iterator[None]:
        every = self._options.sync_every
        period, self._replicas_agree, self._has_just_sent = count() // every, False, False
        yield
        ends_period = count() // every != period
        if ends_period or count() >= self._due:
            self._land()
            self._correct()
            self._corrections = {}
        if not ends_period:
            return
        self._find_moved()
        self._average_untrained()
        if self._options.outer_delay:
            self._delayed.send(self._trained, groups.side("local_sgd").comm, _CALL)
            self._due, self._has_just_sent = count() + self._options.outer_delay, True
        else:
            replicas.average(list(self._trained.values()), groups.world.comm, _CALL)
            for name in self._outer:
                self._outer_step(name, self._trained[name])
            self._replicas_agree = True

    def before_update(self, names: Mapping[Tensor, str]) -> None:
        """A weight that has been trained travels from then on, even if it is frozen again."""
        for param, name in names.items():
            if param.requires_grad and name not in self._trained:
                self._take_on(name, param)

    def _take_on(self, name: str, param: Tensor) -> None:
        self._trained[name] = param
        if self._options.outer_lr != 1 or self._options.outer_momentum != 0:  # else the average is the next weights
            self._outer[name] = [param.detach().clone(), torch.zeros_like(param)]

    @torch.no_grad()
    def _outer_step(self, name: str, mean: Tensor) -> None:
        """DiLoCo (Douillard et al., 2023): the way from the agreed weight to ``mean`` is a gradient for SGD.

        ``mean`` becomes the newly agreed weight.
        """
        lr, momentum = self._options.outer_lr, self._options.outer_momentum
        agreed, velocity = self._outer[name]
        gradient = agreed - mean
        velocity.mul_(momentum).add_(gradient)
        mean.copy_(agreed.sub_(gradient.add_(velocity, alpha=momentum), alpha=lr))

    def _land(self) -> None:
        for name, sent, mean in self._delayed.wait():
            if name in self._outer:
                self._outer_step(name, mean)
            self._corrections[name] = torch.sub(mean, sent, out=sent)

    def _correct(self) -> None:
        """Adding, where a plain average overwrites, keeps the progress that was made in the meantime."""
        for name, correction in self._corrections.items():
            weight = self._trained[name]
            weight.data.add_(correction.to(weight.device))

    def close(self) -> None:
        """After a failure an average in flight may never come, or hold anything. It is then left out."""
        if self._delayed.is_in_flight and not self._loop.is_failing():
            self._land()
        self._delayed, self._corrections = DelayedAverage(), to_host(self._corrections)

    def common_weights(self) -> dict[str, Tensor] | None:
        """What all ranks now hold alike, by parameter. None between averages."""
        if not self.holds_own_weights:
            return self._parameters()
        if not self._has_just_sent:
            return None
        untrained = {name: param for name, param in self._parameters().items() if name not in self._trained}
        return untrained | {name: agreed for name, (agreed, _) in self._outer.items()}

    def _find_moved(self) -> None:
        world = groups.world
        replicas.check_same(world.control, "trainable parameters", dict.fromkeys(self._trained, "trainable"))
        frozen = {name: param for name, param in self._parameters().items() if name not in self._trained}
        self._moved = replicas.differing(frozen, world.comm, self._device, _CALL)

    def _average_untrained(self) -> None:
        buffers = replicas.SharedBuffers(self._module).tensors() if self._options.broadcast_buffers else []
        replicas.average_changes([*self._moved.values(), *buffers], groups.world.comm, _CALL)

    def _parameters(self) -> dict[str, Tensor]:
        return {name: param for param, name in replicas.shared_parameters(self._module).items()}

    def _weights(self) -> dict[str, Tensor]:
        return self._trained | self._moved | replicas.SharedBuffers(self._module).named()

    # Borrowing the average

    def borrow_average(self) -> None:
        if self.holds_own_weights:
            self._borrow_weights()
        if self._own_moving is None:
            self._borrow_moving()

    def restore_own(self) -> None:
        self._restore_weights()
        self._restore_moving()

    def forget_own(self) -> None:
        """The same weights are about to be loaded on all ranks."""
        self._land()
        self._own, self._own_moving, self._corrections, self._replicas_agree = None, None, {}, True

    @property
    def holds_own_weights(self) -> bool:
        return not self._replicas_agree and self._own is None

    def _borrow_weights(self) -> None:
        self._find_moved()
        self._own = to_pinned(self._weights())
        self._land()
        self._correct()
        replicas.average(list(self._trained.values()), groups.world.comm, _CALL)
        self._average_untrained()

    def _restore_weights(self) -> None:
        own, self._own = self._own, None
        _copy_into(self._parameters() | self._weights(), own or {})

    def _borrow_moving(self) -> None:
        tensors = self._loop.moving_averages()
        self._own_moving = to_pinned(tensors)
        replicas.average_changes(list(tensors.values()), groups.world.comm, _CALL)

    def _restore_moving(self) -> None:
        own, self._own_moving = self._own_moving, None
        _copy_into(self._loop.moving_averages(), own or {})

    # State

    def average_state(self) -> dict[str, Any]:
        """The module's ``state_dict`` with the ranks' average, while it ``holds_own_weights``."""
        self._borrow_weights()
        state = self._module.state_dict()
        state.update(to_pinned(dict(state)))
        self._restore_weights()
        return state

    def state_dict(self, optimizers: Sequence[Any], precision: Any, saved: Iterable[dict[str, Any]]) -> dict[str, Any]:
        own_moving = self._save_mean_of_moving(saved) if self._own_moving is None else self._own_moving
        self._land()
        replica: dict[str, Any] = {"site": list(self._site)}
        if self._site[0] == groups.world.rank:  # the rest of the site holds the same
            replica |= {
                "weights": {} if self._replicas_agree else self._own or self._weights(),
                "corrections": self._corrections,
                "moving_averages": own_moving,
                "optimizers": optimizers,
                "precision": precision.state_dict() if precision else {},
            }
        return {
            "replicas": self._copies.gather(replica, groups.world.control) or [],
            "due": self._due,
            "trained": list(self._trained),
            "outer": {name: list(pair) for name, pair in self._outer.items()},
        }

    def _save_mean_of_moving(self, saved: Iterable[dict[str, Any]]) -> dict[str, Tensor]:
        """Replace the live tensors of the moving averages in ``saved``. Returns this rank's own values."""
        self._borrow_moving()
        live = {tensor.data_ptr() for tensor in self._loop.moving_averages().values()}
        for state in saved:
            state |= to_pinned({k: v for k, v in state.items() if isinstance(v, Tensor) and v.data_ptr() in live})
        own = self._own_moving or {}
        self._restore_moving()
        return own

    def load_state_dict(
        self, saved: Any, names: Mapping[Tensor, str], precision: Any, load_optimizers: Callable[..., None]
    ) -> None:
        """``saved`` is None if another mode has written the checkpoint."""
        self._land()
        self._trained, self._outer, self._corrections, self.has_begun = {}, {}, {}, True
        if saved is None:
            return load_optimizers()
        world = groups.world
        sites = world.control.gather("sites of local_sgd", self._site)
        exact = sites == [replica["site"] for replica in saved["replicas"]]
        own = saved["replicas"][self._site[0]] if exact else {}
        load_optimizers(own["optimizers"]) if exact else load_optimizers()
        by_name = {name: param for param, name in names.items()}
        for name in filter(by_name.__contains__, saved["trained"]):
            self._take_on(name, by_name[name])
            for tensor, value in zip(self._outer.get(name, ()), saved["outer"].get(name, ()), strict=False):
                tensor.copy_(value)
        if exact:
            if precision:
                precision.load_state_dict(own["precision"])
            _copy_into(self._parameters() | self._weights(), own["weights"])
            _copy_into(self._loop.moving_averages(), own.get("moving_averages", {}))  # format 1 has none
            self._corrections = to_host({k: v for k, v in own.get("corrections", {}).items() if k in self._trained})
            self._due, self._replicas_agree = saved.get("due", 0), not own["weights"]
        elif world.rank == 0:
            cause = "The ranks or sites have changed" if saved["replicas"] else "The replicas were too large to save"
            log.info("%s: all go on from the average weights and rank 0's optimizer.", cause)


def _copy_into(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name in tensors.keys() & values.keys():
        value = replicas.writable(values[name], like=tensors[name])
        replicas.writable(tensors[name]).copy_(value, non_blocking=value.is_cpu)
