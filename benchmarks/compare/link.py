"""A slow link on one host: two network namespaces joined by a shaped veth pair."""

import ctypes
import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_DEVICE = "wire"


class Unavailable(Exception):
    """This machine cannot run a case; the message says why."""


@dataclass(frozen=True)
class Link:
    """Rank ``i`` lives in ``namespaces[i]``, which reaches the other one and nothing else."""

    namespaces: tuple[str, str]
    addresses = ("10.77.0.1", "10.77.0.2")

    def enter(self, rank: int) -> None:
        """Move this process to its end of the link."""
        with Path("/run/netns", self.namespaces[rank]).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
        os.environ.update(MASTER_ADDR=self.addresses[0], GLOO_SOCKET_IFNAME=_DEVICE)


@contextmanager
def shaped_link(rate: str) -> Iterator[Link]:
    """Each end sends at most ``rate``, in tc's notation. The host's own interfaces are not touched."""
    stem = f"coll-bench-{uuid.uuid4().hex[:12]}"
    link = Link((f"{stem}-0", f"{stem}-1"))
    with ExitStack() as cleanup:
        for name in link.namespaces:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        first, second = link.namespaces
        _run(f"ip -n {first} link add {_DEVICE} type veth peer name {_DEVICE} netns {second}")
        for name, address in zip(link.namespaces, link.addresses, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set {_DEVICE} mtu 9000 up")
            _run(f"ip -n {name} link set lo up")
            _run(f"tc -n {name} qdisc add dev {_DEVICE} root tbf rate {rate} burst 1m latency 50ms")
        yield link


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        raise Unavailable(f"the shaped link needs root, iproute2 and tbf; `{command}` said: {cause}") from None
