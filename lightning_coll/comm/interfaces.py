"""Picks the backends' network interface: loopback on one host, and otherwise one that other hosts can reach.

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


def keep_to_loopback() -> list[str]:
    """Make gloo and NCCL listen on loopback, unless told otherwise. Returns the variables that this has set."""
    name = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    unset = [variable for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if variable not in os.environ]
    if name is None:
        return []
    os.environ.update(dict.fromkeys(unset, name))
    return unset


def loopback_address(host: str) -> str | None:
    """The IPv4 address of ``host``, if that is loopback."""
    with suppress(OSError):
        address = socket.gethostbyname(host)
        return address if _is_loopback(address) else None
    return None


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
