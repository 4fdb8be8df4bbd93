"""A step's time, calculated by replaying a trace against clocks for the host, each stream and each communicator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.cost.trace import Event, HostWait, Kernel, Message, Record, Wait


@dataclass(frozen=True)
class Cluster:
    """Assumptions, in seconds and bytes. None is measured."""

    flops: float = 400e12
    memory_rate: float = 2.5e12
    kernel_launch: float = 5e-6
    collective_launch: float = 20e-6
    nvlink_rate: float = 400e9
    nvlink_hop: float = 2.5e-6
    network_rate: float = 50e9
    """Of each GPU's own adapter."""
    network_hop: float = 7e-6
    gloo_round: float = 60e-6

    def __str__(self) -> str:
        return (
            f"- A GPU sustains {self.flops / 1e12:g} TFLOP/s and {self.memory_rate / 1e12:g} TB/s. A kernel takes as "
            "long as the slower of the two needs.\n"
            f"- The host needs {self.kernel_launch * 1e6:g} µs to launch an operation, "
            f"{self.collective_launch * 1e6:g} µs for a collective and {self.gloo_round * 1e6:g} µs for a control "
            "round.\n"
            f"- Within a host, a GPU sends {self.nvlink_rate / 1e9:g} GB/s, with {self.nvlink_hop * 1e6:g} µs a hop. "
            f"Between hosts, each sends {self.network_rate / 1e9:g} GB/s, with {self.network_hop * 1e6:g} µs a hop."
        )

    def duration(self, message: Message) -> float:
        """Of a message on the device's channel."""
        hosts, local = message.hosts, message.size // message.hosts
        if message.kind in ("all_to_all", "gather", "scatter"):  # each part goes straight to its rank
            part = message.moved / max(message.size - 1, 1)
            near = self.nvlink_hop + part * (local - 1) / self.nvlink_rate
            return max(near, (hosts > 1) * self.network_hop + part * (message.size - local) / self.network_rate)
        # Each ring leaves a host once, and the rings share out that host's adapters.
        rate = min(self.nvlink_rate, local * self.network_rate) if hosts > 1 else self.nvlink_rate
        if message.kind in ("all_reduce", "barrier"):  # up and down a chain in each host, and a tree among the hosts
            latency = 2 * ((local - 1) * self.nvlink_hop + (hosts - 1).bit_length() * self.network_hop)
        else:
            latency = (message.size - hosts) * self.nvlink_hop + (hosts - 1) * self.network_hop
        return latency + message.moved / rate

    def elapsed(self, events: Sequence[Event], span: range) -> float:
        """How long ``span`` takes the host or the default stream, whichever is slower, after all that came before."""
        host, started = 0.0, (0.0, 0.0)
        free: dict[int | str, float] = defaultdict(float)  # when each stream and each communicator is
        ends: dict[int, float] = {}
        for i, event in enumerate(events[: span.stop]):
            if i == span.start:
                started = host, free[0]
            if isinstance(event, Kernel):
                host += self.kernel_launch
                work = max(event.flops / self.flops, event.nbytes / self.memory_rate)
                free[event.stream] = max(free[event.stream], host) + work
            elif isinstance(event, Message) and event.on_host:
                ends[i] = host + event.gloo_rounds * self.gloo_round
            elif isinstance(event, Message):
                host += self.collective_launch
                ends[i] = free[event.group] = max(free[event.group], free[event.stream], host) + self.duration(event)
            elif isinstance(event, Record):
                ends[i] = free[event.stream]
            elif isinstance(event, HostWait):
                host = max(host, free[event.stream])
            elif isinstance(event, Wait) and getattr(events[event.handle], "on_host", False):
                host = max(host, ends[event.handle])
            else:
                free[event.stream] = max(free[event.stream], ends[event.handle])
        return max(host - started[0], free[0] - started[1])
