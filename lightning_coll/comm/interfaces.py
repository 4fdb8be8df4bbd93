"""Picks gloo's network interface where gloo would pick one that other hosts cannot reach.

gloo listens on whatever the host's name resolves to. On many machines that is a loopback address, which NCCL alone
never minds, but the control channel always runs over gloo.
"""

import fcntl
import os
import socket
import struct
from contextlib import suppress

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def address_towards(host: str) -> str | None:
    """This host's IPv4 address on the route to ``host``, unless that is loopback. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        address = probe.getsockname()[0]
        return None if _is_loopback(address) else address
    return None


def steer_gloo(address: str) -> None:
    """Make gloo use the interface that has ``address``, if it would otherwise listen on loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ or _name_is_reachable():
        return
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    os.environ["GLOO_SOCKET_IFNAME"] = name
                    return


def _name_is_reachable() -> bool:
    """gloo takes the first address of the host's name that it can bind."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not _is_loopback(str(address[0]))
    return False


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
