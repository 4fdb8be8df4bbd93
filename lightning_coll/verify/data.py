"""The check ``"data"``: the ranks' samples of one epoch against those that one plain process reads."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from lightning_coll.verify.report import Check, counted, failed, passed, skipped
from lightning_coll.verify.samples import Samples

_DISTINCT = 0.9
"""The share of a field's values that must differ for it to tell samples apart. Real data has some duplicates."""


class Identity(NamedTuple):
    """One way to tell samples apart: the values of one process, and those of each rank."""

    plain: list[Any]
    ranks: list[list[Any]]
    is_index: bool = False

    @property
    def counts(self) -> Counter[Hashable]:
        return Counter(value for values in self.ranks for value in values)


def check_data(plain: Samples, ranks: list[Samples], options: dict[str, Any]) -> Check:
    first, world = ranks[0], len(ranks)
    total, is_whole = sum(sum(each.sizes) for each in ranks), plain.is_whole and all(each.is_whole for each in ranks)
    if world > 1 and len(set(first.batches)) > 1 and any(each.batches == first.batches for each in ranks[1:]):
        return failed(
            f"each of {counted(len(first.batches), 'batch')} goes to several ranks", *_why_repeated(first, True)
        )
    if first.has_replacement:
        return skipped("the sampler draws with replacement, so repeats are meant")
    size = max(size for each in (plain, *ranks) for size in (each.most_indices, *each.sizes))
    padding, dropped = _allowances(first, world, size, options)
    if plain.indices and (repeats := len(plain.indices) - len(set(plain.indices))) > padding:
        index, times = Counter(plain.indices).most_common(1)[0]
        return failed(
            f"{repeats:,} of {counted(len(plain.indices), 'sample')} are repeats; sample {index} comes {times} times",
            f"{plain.sampler} gives some indices more than once in an epoch, in one process too.",
            "Let it give each index once. If the repeats are meant, set replacement = True on the sampler.",
        )
    identities = list(_identities(plain, ranks))
    # Where the ranks' values are all among the plain ones, they are the samples' own and not an augmentation's.
    known = [each for each in identities if plain.is_whole and _unknown(each) <= dropped and _is_lasting(each)]
    for identity in known or identities:
        counts, expected = identity.counts, Counter(identity.plain)
        if identity in known:
            repeats, allowed = _repeats(identity), padding
        else:  # so some may be equal by chance
            is_unique = len(expected) == len(identity.plain) and not first.is_stream and first.loaders == 1
            repeats, allowed = counts.total() - len(counts), max(padding, 0 if is_unique else counts.total() // 4)
        if repeats > allowed:
            return failed(*_repeated(identity, repeats, first))
    # An index hides that the ranks have different datasets of one size, as from a split by the rank's own seed.
    contents = [each for each in identities if not each.is_index and _is_lasting(each)]
    if known and is_whole and contents and all(_repeats(each) > padding + _by_chance(each) for each in contents):
        return failed(*_repeated(contents[0], _repeats(contents[0]), first))
    if not is_whole:
        missing, read = 0, total
    elif known:
        missing, read = (Counter(known[0].plain) - known[0].counts).total(), len(known[0].plain)
    else:  # by count alone, which packing and padding blur
        missing, read = sum(plain.sizes) - total, sum(plain.sizes)
        dropped = max(dropped, read // 4)
    if missing > dropped:
        return failed(f"{missing:,} of {counted(read, 'sample')} reach no rank", *_why_missing(plain, ranks, options))
    if known and is_whole:
        extra = _repeats(known[0])
        short = read + extra - known[0].counts.total()
        notes = [f"{extra} more to fill the last round"] * (extra > 0) + [f"{short} dropped at its end"] * (short > 0)
        return passed(", with ".join([f"each of an epoch's {counted(read, 'sample')} comes once", *notes]))
    if (lasting := next(filter(_is_lasting, identities), None)) is None:
        totals = f". The ranks read {total:,}, and one process {read:,}" * (is_whole and total != read)
        return skipped(f"nothing in a batch tells the samples apart and stays the same at each read{totals}")
    count = lasting.counts.total()
    if is_whole:
        return passed(f"no sample repeats among the epoch's {count:,}")
    return passed(f"no sample repeats among the first {count:,}; the rest of the epoch was not read")


def _allowances(loader: Samples, world: int, batch_size: int, options: dict[str, Any]) -> tuple[int, int]:
    """How many samples the end of an epoch may repeat, and how many it may drop."""
    if loader.loaders > 1:
        return world * batch_size, world * batch_size
    padding = 0 if loader.is_stream else (world - 1) * (batch_size if loader.has_own_batches else 1)
    if options["deterministic"] == "invariant":
        return padding, options["micro_batches_per_step"] * batch_size - 1
    readers = world * (max(loader.workers, 1) if loader.is_stream else 1)
    return padding, readers * (batch_size if loader.drops_last else 1) - 1


def _is_lasting(identity: Identity) -> bool:
    """Whether a sample has the same value each time that it is read, so that a repeat would show."""
    counts = identity.counts
    return identity.is_index or 4 * (len(counts) - _unknown(identity)) >= min(len(counts), len(set(identity.plain)))


def _identities(plain: Samples, ranks: list[Samples]) -> Iterator[Identity]:
    # An index means one sample only in one dataset. A rank may have been given a share of it.
    is_one_dataset = all(each.dataset_size == plain.dataset_size and each.indices for each in ranks)
    if plain.indices and is_one_dataset and (plain.is_dealt or plain.is_sharded):
        yield Identity(plain.indices, [each.indices for each in ranks], is_index=True)
    for name, values in plain.fields.items():
        is_per_sample = all(len(each.fields.get(name, ())) == sum(each.sizes) for each in (plain, *ranks))
        if is_per_sample and len(set(values)) >= max(_DISTINCT * len(values), 2):
            yield Identity(values, [each.fields.get(name, []) for each in ranks])


def _repeats(identity: Identity) -> int:
    """Beyond the duplicates that the data has in one process."""
    expected = Counter(identity.plain)
    return sum(max(count - (expected[value] or 1), 0) for value, count in identity.counts.items())


def _by_chance(identity: Identity) -> int:
    """How many repeats to allow among values that may be drawn anew at each read."""
    return 2 + 3 * (len(identity.plain) - len(set(identity.plain)))


def _unknown(identity: Identity) -> int:
    return len(identity.counts.keys() - set(identity.plain))


def _repeated(identity: Identity, repeats: int, loader: Samples) -> tuple[str, str, str]:
    counts, expected = identity.counts, Counter(identity.plain)
    value = next(value for value, count in counts.items() if count > (expected[value] or 1))
    holders = [rank for rank, values in enumerate(identity.ranks) if value in values]
    name = (
        f"sample {value}"
        if identity.is_index
        else f"rank {holders[0]}'s sample {identity.ranks[holders[0]].index(value)}"
    )
    where = f"goes to ranks {' and '.join(map(str, holders))}" if len(holders) > 1 else f"comes {counts[value]} times"
    finding = f"{repeats:,} of {counted(counts.total(), 'sample')} are repeats; {name} {where}"
    return finding, *_why_repeated(loader, len(holders) > 1)


def _why_repeated(loader: Samples, across_ranks: bool) -> tuple[str, str]:
    if loader.is_stream and across_ranks:
        return (
            "The iterable data is not sharded by rank, or its shares overlap. The strategy cannot deal out a stream.",
            "In __iter__, take every world_size-th item from the rank on, and likewise for the loader's workers.",
        )
    if loader.is_stream:
        return (
            f"Each of the loader's {loader.workers} workers reads the same part of the iterable dataset.",
            "In __iter__, take the worker's share, with torch.utils.data.get_worker_info().",
        )
    if not loader.is_dealt and not loader.is_sharded:
        return (
            "With use_distributed_sampler=False, nothing shares the dataset among the ranks.",
            "Remove that argument, or give the loader a DistributedSampler.",
        )
    if loader.is_sharded:
        return (
            f"{loader.sampler} shards by itself, and the shares overlap: its rank is wrong, or its seed differs.",
            "Remove the sampler and let the strategy deal out the data, or give it the true rank and one seed.",
        )
    return (
        f"The order of {loader.sampler}, or the dataset, differs by rank, so the ranks' shares overlap.",
        "Seed the generator that shuffles or splits alike on every rank, or draw from the global ones.",
    )


def _why_missing(plain: Samples, ranks: list[Samples], options: dict[str, Any]) -> tuple[str, str]:
    first = ranks[0]
    if not first.is_stream and first.is_dealt and not first.is_sharded and first.dataset_size != plain.dataset_size:
        return (
            "The data is sharded twice: each rank builds its own share, and the strategy deals that out again.",
            "Give every rank the whole dataset, or pass use_distributed_sampler=False to the Trainer.",
        )
    if options["uneven_data"] == "stop":
        return (
            "With uneven_data='stop', all ranks stop when the first has run out.",
            "Use uneven_data='use_all', or make the ranks' shares equal.",
        )
    return (
        "The ranks' shares do not cover the data.",
        "Let rank r take items r, r + world_size and so on, with the true world size.",
    )
