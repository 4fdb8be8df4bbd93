"""The private names of Lightning and torch that the gradient modes rely on."""

import inspect

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner.lr_finder import _LRCallback

from lightning_coll.engines.parallel.shardable import holders
from lightning_coll.engines.parallel.sharded_update import has_foreign_hooks


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_ddp_strategy_keeps_its_arguments_where_the_base_looks():
    hook, state, wrapper = object(), object(), object()
    strategy = DDPStrategy(ddp_comm_hook=hook, ddp_comm_state=state, ddp_comm_wrapper=wrapper, timeout=3, extra=1)
    assert (strategy._ddp_comm_hook, strategy._ddp_comm_state, strategy._ddp_comm_wrapper) == (hook, state, wrapper)
    assert (strategy._timeout, strategy._ddp_kwargs) == (3, {"extra": 1})
    assert parameters(_register_ddp_comm_hook) == ["model", "ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper"]


def test_the_loop_divides_the_loss_through_its_result_class():
    loop = Trainer(logger=False).fit_loop.epoch_loop.automatic_optimization
    assert loop.output_result_cls.from_training_step_output(torch.tensor(6.0), 3).closure_loss == 2


def test_the_finder_reads_the_batch_output():
    assert parameters(_LRCallback.on_train_batch_end)[:4] == ["self", "trainer", "pl_module", "outputs"]


def test_the_scaler_unscales_in_one_place():
    assert parameters(torch.amp.GradScaler._unscale_grads_)[:4] == ["self", "optimizer", "inv_scale", "found_inf"]


def test_a_view_of_a_weight_is_noticed():
    layer = torch.nn.Linear(2, 2)
    assert holders(layer.bias) == 1
    view = layer.bias.detach()[:1]
    assert holders(layer.bias) > 1
    del view
    assert holders(layer.bias) == 1


def test_step_hooks_are_noticed():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(print):
            assert has_foreign_hooks(optimizer)
        assert not has_foreign_hooks(optimizer)
