"""What a rank did, in order, and the counts that follow from it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

GPUS_PER_HOST = 8


class Kernel(NamedTuple):
    """A dispatched operation on the device, other than a view or an allocation."""

    name: str
    stream: int
    nbytes: int
    """Read and written."""
    flops: int


class Message(NamedTuple):
    """A collective, a send or a receive. Its place in the trace is its handle."""

    kind: str
    group: str
    size: int
    """Ranks that take part."""
    hosts: int
    """Hosts that they are on."""
    on_host: bool
    """Whether the group is gloo's, and not NCCL's."""
    nbytes: int
    """Of the whole buffer: an all-gather's output, or a reduce-scatter's input."""
    peer: int | None
    """The other end, or the root. None if that is this rank, or there is none."""
    stream: int

    @property
    def moved(self) -> float:
        """The bytes that this rank sends or, if they are more, receives. A ring is assumed."""
        if self.kind in ("send", "recv", "broadcast", "reduce") or self.peer is not None:
            return self.nbytes
        return (2 if self.kind == "all_reduce" else 1) * self.nbytes * (self.size - 1) / self.size

    @property
    def gloo_rounds(self) -> int:
        """The serial hops that gloo's algorithm for this collective takes."""
        ring, tree = self.size - 1, (self.size - 1).bit_length()
        hops = {"all_reduce": 2 * ring, "reduce_scatter": 2 * ring, "all_gather": ring, "reduce": ring + 1}
        return (hops | {"broadcast": tree, "barrier": tree}).get(self.kind, 1)


class Record(NamedTuple):
    """A point on a stream. Its place in the trace is its handle."""

    stream: int


class Wait(NamedTuple):
    """A stream waits for a `Record` or for a `Message` on the device; the host waits for a `Message` over gloo."""

    handle: int
    stream: int


class HostWait(NamedTuple):
    """The host needs a value from the device."""

    place: str
    stream: int


Event = Kernel | Message | Record | Wait | HostWait


@dataclass(frozen=True)
class Counts:
    collectives: float
    """On the device's channel."""
    collective_bytes: float
    control_messages: float
    """Calls on gloo, where a root's gather or scatter counts once for each peer."""
    control_rounds: float
    """Hops over gloo, of which each starts only when the last has ended."""
    control_bytes: float
    operations: float
    host_waits: float

    @classmethod
    def of(cls, events: Sequence[Event], span: range, repeats: int = 1) -> "Counts":
        part = [events[i] for i in span]
        data = [event for event in part if isinstance(event, Message) and not event.on_host]
        control = [event for event in part if isinstance(event, Message) and event.on_host]
        totals = cls(
            collectives=len(data),
            collective_bytes=sum(message.moved for message in data),
            control_messages=sum(map(_messages, control)),
            control_rounds=_rounds(events, span),
            control_bytes=sum(message.moved for message in control),
            operations=sum(isinstance(event, Kernel) for event in part),
            host_waits=sum(isinstance(event, HostWait) for event in part),
        )
        return cls(*(total / repeats for total in astuple(totals)))


def _messages(message: Message) -> int:
    return message.size - 1 if message.kind in ("gather", "scatter") and message.peer is None else 1


def _rounds(events: Sequence[Event], span: range) -> int:
    """The longest chain of hops. A message starts after all that the host has waited for so far."""
    now, ends = 0, {}
    for i in span:
        event = events[i]
        if isinstance(event, Message) and event.on_host:
            ends[i] = now + event.gloo_rounds
        elif isinstance(event, Wait):
            now = max(now, ends.get(event.handle, 0))
    return max(ends.values(), default=0)
