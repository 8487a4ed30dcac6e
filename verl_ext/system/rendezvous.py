"""Where processes meet before they exchange tensors."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist


def open_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """On a free port of this one address. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=_family(host))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def address_towards(host: str) -> str:
    """This machine's own, on the route to another."""
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # sends nothing
        return probe.getsockname()[0]


def keep_to_loopback(host: str) -> None:
    if host.startswith("127."):
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
