"""Where processes meet before they exchange tensors."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist


def open_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """On a free port of this one address. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=_family(host))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def _address_towards(host: str) -> str:
    """This machine's own, on the route to another."""
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # sends nothing
        return probe.getsockname()[0]


def choose_interface(host: str) -> None:
    """gloo would take the one that this machine's name resolves to, which is often loopback. NCCL finds its own."""
    own = _address_towards(host)
    [name, *_] = (
        name for name, addresses in psutil.net_if_addrs().items() for each in addresses if each.address == own
    )
    if ipaddress.ip_address(own).is_loopback:
        os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
