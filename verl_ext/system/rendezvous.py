"""The rendezvous store and the network interface that torch.distributed's process groups use."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist


def open_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """Start a store on a free port of `host`. We make its socket, because torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=_family(host))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _address_towards(host: str) -> str:
    """Return the address of this machine from which `host` is reached."""
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This only picks the route, and sends nothing.
        return probe.getsockname()[0]


def choose_interface(host: str) -> None:
    """Make gloo use the network interface that leads to `host`. If that is loopback, keep NCCL on it too.

    By default gloo takes the interface that this machine's name resolves to, which often cannot reach other nodes.
    """
    local_address = _address_towards(host)
    [name, *_] = (
        name for name, addresses in psutil.net_if_addrs().items() for each in addresses if each.address == local_address
    )
    if ipaddress.ip_address(local_address).is_loopback:
        os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
