"""The delayed outer step of local SGD, against a plain torch loop."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_coll import collectives
from lightning_coll.comm.backend import has_transfers
from lightning_coll.engines.parallel import rank_copies
from tests.checkpoints import toy
from tests.data.kit import Validated, check_resumes, shuffled
from tests.harness import launch, run_ranks
from tests.parallel import core
from tests.parallel.models import Net, adamw, assert_close, batch, fit, weights
from tests.preemption.test_stop import POINTS, anywhere, send, stopped
from tests.watchdog.drill import hurry

DELAYED = {"grad_sync": "local_sgd", "sync_every": 3, "outer_delay": 2}
DILOCO = DELAYED | {"outer_lr": 0.7, "outer_momentum": 0.9}
APART = [[0], [1], [2]]


def plain_delayed(options, sites, steps):
    """Each site's weights after ``steps``, and the average, which includes an outer step that is not yet due."""
    agreed, world, beta = Net(), sum(map(len, sites)), options.get("outer_momentum", 0)
    outer = torch.optim.SGD(agreed.parameters(), lr=options.get("outer_lr", 1), momentum=beta, nesterov=beta > 0)
    models = [copy.deepcopy(agreed) for _ in sites]
    optimizers = [adamw(model.parameters()) for model in models]
    sent = due = None

    def mean(states):
        return {n: sum(state[n] * len(s) for state, s in zip(states, sites, strict=True)) / world for n in states[0]}

    def apply():
        for name, param in agreed.named_parameters():
            param.grad = param.detach() - mean(sent)[name]
        outer.step()
        for model, then in zip(models, sent, strict=True):
            model.load_state_dict({n: weights(agreed)[n] + now - then[n] for n, now in weights(model).items()})

    for step in range(1, steps + 1):
        for site, model, optimizer in zip(sites, models, optimizers, strict=True):
            optimizer.zero_grad()
            (sum(model.loss(batch((step - 1) * world + rank)) for rank in site) / len(site)).backward()
            optimizer.step()
        if step == due:
            apply()
            sent = None
        if step % options["sync_every"] == 0:
            sent, due = list(map(weights, models)), step + options["outer_delay"]
    own = list(map(weights, models))
    if sent:
        apply()
    return own, mean(list(map(weights, models)))


CASES = [(DELAYED, APART), (DILOCO | {"outer_delay": 3}, APART), (DILOCO | {"sites": ["pair"]}, [[0, 2], [1]])]


def test_the_average_travels_during_the_next_steps_and_local_progress_is_kept(backend):
    def train(options):
        travels = []
        with core.build(Net(), options) as parallel:
            for step in range(10):
                core.take_steps(parallel, step + 1, first=step)
                travels.append(has_transfers())
            own = weights(parallel.module)
        return travels, own, weights(parallel.module)

    def run():
        collectives.groups.create("pair", [0, 2])
        return [train(options) for options, _ in CASES]

    results = core.on_ranks(run, 3, backend=backend)
    for number, (options, sites) in enumerate(CASES):
        expected, average = plain_delayed(options, sites, 10)
        for site, site_weights in zip(sites, expected, strict=True):
            for rank in site:
                travels, own, final = results[rank][number]
                assert travels == [step >= 3 and step % 3 < options["outer_delay"] for step in range(1, 11)]
                assert_close([own, final], [site_weights, average], case=options)


def test_a_layer_that_thaws_while_an_average_is_in_flight_joins_the_next_one():
    def train():
        with core.build(Net(torch.optim.SGD), DELAYED) as parallel:
            core.take_steps(parallel, 4)
            frozen = parallel.module.frozen.requires_grad_().weight
            core.take_steps(parallel, 6, first=4)
            sent = frozen.detach().clone()
            parallel.vetoes.append(lambda _: True)  # no progress in the meantime
            core.take_steps(parallel, 8, first=6)
            return sent, frozen.detach().clone()

    (first, first_after), (second, second_after) = core.on_ranks(train, 2)
    assert not first.equal(second)
    assert_close([first_after, second_after], [(first + second) / 2] * 2)


class Observed(Net):
    def validation_step(self, *_):
        self.validated = weights(self)

    def on_train_batch_end(self, *_):
        if self.global_step == 6:
            self.trainer.save_checkpoint("6.ckpt")


def test_validation_checkpoints_and_the_end_hold_the_average_and_leave_the_run_alone():
    def train():
        module = Observed()
        fit(module, DILOCO, batches=7, validate=True, val_check_interval=4)
        return module.validated, weights(module)

    expected = {steps: plain_delayed(DILOCO, APART[:2], steps)[1] for steps in (4, 6, 7)}
    assert_close(run_ranks(train, 2), [(expected[4], expected[7])] * 2)
    assert_close(torch.load("6.ckpt")["state_dict"], expected[6])


def test_a_resume_is_exact_while_an_average_is_in_flight():
    def digests(options):
        unsaved = core.train(Net(), options, 10)
        with core.build(Net(), options) as first:
            core.take_steps(first, 6)
            assert has_transfers()
            core.save(first, "6.ckpt")
        with core.build(Net(seed=1), options) as resumed:
            core.load(resumed, "6.ckpt")
            core.take_steps(resumed, 10, first=6)
        return unsaved.state_digest(), resumed.state_digest()

    def run():
        collectives.groups.create("pair", [0, 2])
        return [digests(options) for options, _ in CASES]

    for unsaved, resumed in core.on_ranks(run, 3)[0]:
        assert unsaved == resumed


def test_an_inexact_resume_keeps_the_outer_step_that_was_in_flight():
    def run():
        rank_copies.LIMIT_BYTES = 0
        with core.build(Net(), DILOCO) as first:
            core.take_steps(first, 3)
            core.save(first, "3.ckpt")
        with core.build(Net(seed=1), DILOCO) as resumed:
            core.load(resumed, "3.ckpt")
        return weights(resumed.module), resumed.state_dict([])["local_sgd"]["outer"]["last.weight"][0]

    expected = plain_delayed(DILOCO, APART[:2], 3)[1]
    assert_close(core.on_ranks(run, 2), [(expected, expected["last.weight"])] * 2)


@pytest.mark.slow
def test_a_rank_that_fails_alone_does_not_hang_the_job():
    def run():
        hurry()
        toy.fit(toy.At("on_train_batch_start", 3, lambda _: 1 / 0, [1]), strategy=DILOCO, max_steps=6)

    first, second = launch(run, 2, timeout=60)
    assert first.code and second.code
    assert "ZeroDivisionError" in second.output


@pytest.mark.slow
def test_a_trainer_resumes_exactly_from_any_batch_and_validation():
    def run():
        hooks = "on_train_batch_end", "on_validation_end"
        options = {"strategy": DILOCO, "val_check_interval": 3}
        check_resumes("run", lambda: Validated(lambda: shuffled(16)), hooks, pick=slice(2, 9), **options)

    run_ranks(run, 2)


@pytest.mark.slow
def test_a_stop_or_an_exception_while_an_average_is_in_flight(backend):
    def run():
        anywhere(DILOCO, [POINTS[1], POINTS[3]])
        trainer = stopped(toy.At("on_train_batch_start", 2, send(), [0, 1]), strategy=DILOCO, max_epochs=1)
        assert trainer.global_step in (3, 4) and not has_transfers()  # with no checkpoint to wait for it

        expected = toy.weights(toy.fit(strategy=DILOCO, max_steps=4))
        callbacks = (
            toy.At("on_train_batch_start", 4, lambda _: 1 / 0, [0, 1]),
            ModelCheckpoint(".", "rescue", save_on_exception=True),
        )
        with pytest.raises(ZeroDivisionError):
            toy.fit(*callbacks, strategy=DILOCO, max_steps=6)
        collectives.barrier()
        toy.assert_same(dict(toy.read("rescue.ckpt")["state_dict"]), dict(expected))

    run_ranks(run, 2, backend=backend)
