"""Notes which samples each of a rank's predictions is for, and gathers the predictions by that."""

from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_coll.engines.metrics.predictions import Share, join
from lightning_coll.engines.metrics.samplers import EvaluationSampler, sharding_sampler
from lightning_coll.errors import CollError
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext

Index = Callable[[Any], Any]
_CALL = "gather_predictions"


class Predictions:
    """Of the latest ``predict``, which it outlasts."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._shares: list[Share] | None = None
        """One for each loader, without the outputs."""

    def forget(self) -> None:
        self._shares = []

    def begin(self, loaders: list[Any], samplers: list[EvaluationSampler | None]) -> None:
        self._shares = []
        for loader, ours in zip(loaders, samplers, strict=True):
            is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
            is_dealt = is_indexed and (ours is not None or sharding_sampler(loader) is not None)
            self._shares.append(Share([], [], sized_len(loader.dataset) if is_indexed else None, is_dealt))

    def note_batch(self, number: int, batch: int | None, ours: EvaluationSampler | None) -> None:
        """Loader ``number`` has given a batch whose output is kept. ``batch`` is its place, if that is known."""
        assert self._shares is not None
        loader = names.combined_loader(self._context.trainer.predict_loop).flattened[number]
        recorder, index = getattr(loader, "batch_sampler", None), None
        if batch is not None and getattr(loader, "in_order", True) and self._shares[number].dataset_size is not None:
            if ours is not None:
                index = ours.shard().batches[batch]
            elif isinstance(recorder, names.IndexRecorder):
                index = recorder.seen_batch_indices[batch]
        self._shares[number].indices.append(_plain(index if recorder is None or index is None else list(index)))

    def gather(self, outputs: Any, index: Index | None, all_ranks: bool) -> Any:
        if self._shares is None:
            raise CollError(
                f"{_CALL} follows trainer.predict, which has not run in this process. If the ranks are spawned or "
                "forked, call it in write_on_epoch_end of a BasePredictionWriter, which runs on them."
            )
        control = self._context.control
        own: list[Share] | str
        try:
            own = self._own_shares(self._shares, outputs, index)
        except Exception as error:  # the other ranks are about to wait for this one
            own = f"On rank {self._context.rank}, {error if isinstance(error, CollError) else repr(error)}"
        by_rank = control.gather_to_first(f"{_CALL}(all_ranks={all_ranks})", own)
        problem, joined = next((one for one in by_rank if isinstance(one, str)), None), []
        if problem is None:
            try:
                joined = [join(shares) for shares in zip(*by_rank, strict=True)]
            except Exception as error:
                problem = str(error) if isinstance(error, CollError) else repr(error)
        whole = joined[0] if len(joined) == 1 else joined or None
        problem, shared = control.broadcast(f"the result of {_CALL}", (problem, whole if all_ranks else None))
        if problem is not None:
            raise CollError(f"{_CALL}: {problem}")
        return shared if all_ranks else whole

    @staticmethod
    def _own_shares(noted: list[Share], outputs: Any, index: Index | None) -> list[Share]:
        by_loader = [outputs or []] if len(noted) == 1 else outputs or [[] for _ in noted]
        given, made = list(map(sized_len, by_loader)), [len(share.indices) for share in noted]
        if given != made:
            raise CollError(
                f"the latest predict made {made} batches for its loaders, and the outputs hold {given}. Pass what "
                "trainer.predict returned or write_on_epoch_end was given, unchanged."
            )
        shares = []
        for share, batches in zip(noted, by_loader, strict=True):
            compact = apply_to_collection(list(batches), Tensor, _compact, allow_frozen=True)
            if index is None:
                shares.append(share._replace(outputs=compact))
            else:
                ids = [_plain(index(output)) for output in batches]
                shares.append(Share(compact, [list(one) if isinstance(one, tuple) else one for one in ids]))
        return shares


def _plain(index: Any) -> Any:
    if isinstance(index, list):
        return list(map(_plain, index))
    return index.tolist() if hasattr(index, "tolist") else index


def _compact(tensor: Tensor) -> Tensor:
    """A view, such as ``hidden[:, 0]``, would be pickled with all that it is a view of."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.is_sparse or tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
