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
    if "GLOO_SOCKET_IFNAME" not in os.environ and _is_loopback(_own_address()) and (name := _interface_with(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def gloo_interface() -> str:
    """The interface on which gloo listens, or its address if no interface is known to have it."""
    return os.environ.get("GLOO_SOCKET_IFNAME") or _interface_with(address := _own_address()) or address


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


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _own_address() -> str:
    """gloo takes the first address of the host's name that it can bind, or else loopback."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
