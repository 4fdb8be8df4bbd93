import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll import ConfigError, RankMismatchError
from lightning_coll.callbacks import ReplicaCheck
from lightning_coll.engines.parallel.digest import checksums
from tests.harness import make_trainer, run_ranks
from tests.process.models import MODES, Tiny


class Tamper(Callback):
    """Runs ``action(module)`` on some ranks after one step, before the check sees that step."""

    def __init__(self, action, ranks, step):
        self.action, self.ranks, self.step = action, ranks, step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_rank in self.ranks and trainer.global_step == self.step:
            self.action(module)
            self.ranks = ()  # the step count stands still while gradients accumulate


def flip_a_bit(module):
    module.unused.data.view(torch.int32)[3] ^= 1


def shift_the_last_layer(module):
    for parameter in module.last.parameters():
        parameter.data += 1


def halve_the_rate(module):
    module.trainer.optimizers[0].param_groups[0]["lr"] /= 2


def verdict(strategy, action=None, ranks=(), step=0, every=2, steps=9, **options):
    module = Tiny()
    module.unused = torch.nn.Parameter(torch.ones(8), requires_grad=False)  # no mode would overwrite a change to it
    callbacks = [Tamper(action, ranks, step), ReplicaCheck(every_n_steps=every)]
    try:
        make_trainer(strategy, max_steps=steps, callbacks=callbacks, **options).fit(module)
    except RankMismatchError as error:
        return str(error)
    return None


SAMPLE = {"overlap", "local_sgd"}


@pytest.mark.parametrize("names", [SAMPLE, pytest.param(MODES.keys() - SAMPLE, marks=pytest.mark.slow)])
def test_every_mode_passes_when_healthy_and_names_the_odd_rank(names, backend):
    def run():
        return {
            name: (
                verdict(mode, steps=4),
                verdict(mode, flip_a_bit, [1], step=6 if name == "local_sgd" else 4),  # an average would mend it
                verdict(mode, halve_the_rate, [0], step=1),
            )
            for name, mode in MODES.items()
            if name in names
        }

    first, *others = run_ranks(run, 3, backend=backend)
    assert others == [first, first]
    for name, (healthy, bit, rate) in first.items():
        assert healthy is None, name
        # Local SGD averages at steps 3, 6 and 9, and a check that is due waits for the next of them.
        found, agreed = (6, 3) if name == "local_sgd" else (4, 2)
        assert f"differ at step {found}. They last agreed at step {agreed}." in bit, name
        assert "Parameter 'unused' differs on rank 1 from ranks 0,2." in bit, name
        assert "optimizer 0, group 0 differs on rank 0 from ranks 1-2 (0.05 against 0.1)" in rate, name
        assert "sync_dist=True" in rate and "sync_dist" not in bit


def test_a_delayed_average_is_checked_as_it_leaves_and_at_the_end():
    delayed = {"grad_sync": "local_sgd", "sync_every": 3, "outer_delay": 2}
    outer = delayed | {"outer_momentum": 0.9}

    def shift_the_outer_step(module):
        module.trainer.strategy.parallel.core.local_sgd._outer["last.bias"][0].add_(1)

    def run():
        return [
            verdict(outer, steps=7),
            verdict(delayed, halve_the_rate, [0], step=4),
            verdict(delayed, flip_a_bit, [1], step=6),
            verdict(outer, shift_the_outer_step, [1], step=4),
            verdict(delayed, halve_the_rate, [0], step=4, steps=5),
        ]

    healthy, rate, bit, agreed, last = run_ranks(run, 2)[0]
    assert healthy is None
    assert all("differ at step 6. They last agreed at step 3." in text for text in (rate, bit, agreed))
    assert "learning rate" in rate and "'unused'" in bit and "'last.bias'" in agreed
    assert "differ at step 5." in last


def test_the_first_parameter_the_last_step_accumulation_and_stock_ddp():
    def run():
        return [
            verdict({}, shift_the_last_layer, [1], step=2),
            verdict({}, flip_a_bit, [1], step=3, every=100, steps=3),
            verdict({}, flip_a_bit, [1], step=4, accumulate_grad_batches=3),
            verdict(DDPStrategy(), flip_a_bit, [1], step=1),
        ]

    layer, last_step, accumulated, stock = run_ranks(run, 2)[0]
    assert "Parameter 'last.weight' differs on rank 1 from rank 0, as do 1 more." in layer
    assert "differ at step 3.\n" in last_step
    assert "differ at step 4. They last agreed at step 2." in accumulated
    assert "differ at step 2.\n" in stock


def test_parameters_that_are_meant_to_be_local_are_left_out():
    def run():
        module = Tiny()
        module._ddp_params_and_buffers_to_ignore = ["last.weight", "last.bias"]
        make_trainer(max_steps=2, callbacks=[ReplicaCheck(every_n_steps=1)]).fit(module)
        return module.last.bias.tolist()

    first, second = run_ranks(run, 2)
    assert first != second


@pytest.mark.parametrize("value", [0, -1, 1.5, "often", True])
def test_bad_interval(value):
    with pytest.raises(ConfigError, match=r"ReplicaCheck\(every_n_steps=.*integer of at least 1"):
        ReplicaCheck(every_n_steps=value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.int8])
def test_checksums_see_every_bit_and_the_order(dtype):
    values = torch.arange(1, 7).to(dtype)
    variants = [values, values.flip(0), -values]
    for bit in range(8 * values.nbytes):
        variants.append(values.clone())
        variants[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len(set(checksums(variants))) == len(variants)


def test_checksums_ignore_layout_and_cover_large_tensors():
    state = torch.get_rng_state()
    image = torch.arange(120.0).view(2, 3, 4, 5)
    large = torch.zeros(2**21 + 5)
    changed = large.clone()
    changed[-1] = -0.0
    same = [image, image.to(memory_format=torch.channels_last), image[0, 0, :1, 1], torch.tensor(1.0)]
    sums = checksums([*same, large, changed, torch.zeros(0), torch.tensor([torch.nan]), torch.tensor([torch.nan])])
    assert sums[0] == sums[1] and sums[2] == sums[3] and sums[4] != sums[5] and sums[7] == sums[8]
    assert torch.equal(state, torch.get_rng_state())
