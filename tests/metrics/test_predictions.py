"""``gather_predictions`` gives what one process would predict, in the dataset's order."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_coll import CollStrategy, ranks
from lightning_coll.engines.metrics.predictions import Share, join
from lightning_coll.errors import CollError
from tests.harness import make_trainer, run_ranks


@dataclass(frozen=True)
class Scored:
    score: torch.Tensor
    absent: None = None


class Pair(NamedTuple):
    name: list
    array: np.ndarray


def joined(step, by_rank=(([4, 0], [2]), (), ([3, 1], [0]))):
    return join([Share([step(torch.tensor(batch)) for batch in own], list(own)) for own in by_rank])


def test_fields_keep_their_structure():
    def step(x):
        pair = Pair([f"#{i}" for i in x], x.numpy())
        return {"scored": Scored(x * 2), "both": (pair, [x, -x]), "boxes": [{"n": int(i)} for i in x]}

    whole = joined(step)
    pair, (plus, minus) = whole["both"]
    assert whole["scored"].score.tolist() == [0, 2, 4, 6, 8] and whole["scored"].absent is None
    assert pair.name == ["#0", "#1", "#2", "#3", "#4"]
    assert pair.array.tolist() == plus.tolist() == (-minus).tolist() == [box["n"] for box in whole["boxes"]]
    assert plus.tolist() == [0, 1, 2, 3, 4]


def test_batches_padded_to_different_lengths_give_a_list_of_rows():
    rows = joined(lambda x: x[:, None].expand(-1, int(x.max()) + 1))
    assert [row.tolist() for row in rows] == [[0] * 5, [1] * 4, [2] * 3, [3] * 4, [4] * 5]


def test_entries_that_number_as_many_as_the_samples():
    even = ([0, 2],), ([1, 3],)
    assert joined(lambda x: tuple(map(str, x.tolist())), even) == ["0", "1", "2", "3"]
    assert [part.tolist() for part in joined(lambda x: (x, -x), even)] == [[0, 1, 2, 3], [0, -1, -2, -3]]
    with pytest.raises(CollError, match="fields or samples"):
        joined(lambda x: [x, -x], even)


@pytest.mark.parametrize("step", [lambda x: (x, x.sum()), lambda x: [x, 0.5], lambda x: (x, x.repeat(2))])
def test_two_fields_are_not_taken_for_the_two_samples_of_a_batch(step):
    with pytest.raises(CollError, match=r"output\[1\]"):
        joined(step, (([0, 2],), ([1, 3],)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: {"loss": x.sum()}, r"rank 0, output\['loss'\] is a single Tensor for a batch of 2"),
        (lambda x: (x, x.repeat(2)), r"output\[1\] has 4 rows"),
        (lambda x: {int(x[0]): x}, "the same fields"),
    ],
)
def test_outputs_without_a_row_for_each_sample_are_refused(step, message):
    with pytest.raises(CollError, match=message):
        joined(step)


class Echo(pl.LightningModule):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch


class Stream(IterableDataset):
    def __iter__(self):
        return iter([*range(dist.get_rank(), 7, 3), 0])


def gathered(loaders, strategy=None, index=None, **options):
    trainer = make_trainer(strategy, **options)
    outputs = trainer.predict(Echo(), loaders)
    try:
        whole = trainer.strategy.gather_predictions(outputs, index=index, all_ranks=True)
    except CollError as error:
        return str(error)
    return [torch.as_tensor(part).tolist() for part in whole]


def test_every_kind_of_loader():
    def run():
        data, rank = range(11), ranks.get_global_rank()
        own = {"use_distributed_sampler": False}

        def loaders():
            return [
                DataLoader(data, 2),
                DataLoader(data, 3, shuffle=True),
                DataLoader(data, batch_sampler=[[10, 3], [0], [9, 8, 7, 1], [2, 4], [6, 5]]),
                DataLoader(data, 2, sampler=DistributedSampler(data, 3, rank)),
                DataLoader(data, None),
                DataLoader(range(2), 2),
            ]

        assert gathered(loaders()) == [list(data)] * 5 + [[0, 1]]
        assert gathered([loaders()[0], loaders()[3]], {"exact_eval": False}) == [list(data)] * 2
        assert gathered(DataLoader(range(1))) == [0]
        assert gathered(DataLoader(data, 2), limit_predict_batches=1) == list(range(6))
        assert gathered(DataLoader(data, 2, sampler=data[rank::3]), **own) == list(data)
        assert gathered(DataLoader(Stream(), 2), index=lambda output: output) == list(range(7))
        assert "index=" in gathered(DataLoader(Stream(), 2))
        assert "both predicted index 0" in gathered(DataLoader(range(rank, 9, 3), 2), **own)
        assert "4 samples on rank 0 and 3 on rank 2" in gathered(DataLoader(data[rank::3], 2))
        assert "On rank 1, ZeroDivisionError" in gathered(DataLoader(data), index=lambda x: [1 / (rank - 1)])

        trainer = make_trainer()
        outputs = trainer.predict(Echo(), DataLoader(data, 2))
        with pytest.raises(CollError, match=r"On rank 2.*unchanged"):
            trainer.strategy.gather_predictions(outputs[rank == 2 :])
        return trainer.strategy.gather_predictions(outputs)

    first, *others = run_ranks(run, 3)
    assert first.tolist() == list(range(11)) and others == [None, None]


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        whole = trainer.strategy.gather_predictions(predictions)
        if trainer.is_global_zero:
            torch.save(whole, Path(trainer.default_root_dir, "whole.pt"))


def test_forked_ranks_gather_in_a_writer(tmp_path, monkeypatch):
    def run():
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_PORT"):
            monkeypatch.delenv(name)
        strategy = CollStrategy(start_method="fork", pin_cpus=False)
        trainer = make_trainer(strategy, devices=2, callbacks=[Writer("epoch")], default_root_dir=tmp_path)
        outputs = trainer.predict(Echo(), DataLoader(range(5), 2))
        with pytest.raises(CollError, match="write_on_epoch_end"):
            strategy.gather_predictions(outputs)

    run_ranks(run, 1)
    assert torch.load(tmp_path / "whole.pt").tolist() == list(range(5))
