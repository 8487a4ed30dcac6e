"""Closing TransferQueue's sockets to anyone outside the run. They have no login, and they unpickle what they get.

ZeroMQ's CURVE encryption lets a client in only if it knows the server's public key, which never travels over the
socket. So that key serves as a password, and Ray hands it to the run's own processes.
"""

import functools
from typing import NamedTuple

import zmq

from verl_ext.runtime.ray.internals import on_each_queue_socket


class QueueKeys(NamedTuple):
    """A CURVE key pair."""

    public: bytes
    secret: bytes


@functools.cache
def queue_keys() -> QueueKeys:
    """Return this process's key pair. All queues that it starts share it, since `require_keys` is process-wide."""
    return QueueKeys(*zmq.curve_keypair())


def require_keys(keys: QueueKeys) -> None:
    """Make every socket that TransferQueue creates in this process from now on use the keys."""

    def configure(socket: zmq.Socket) -> None:
        socket.curve_publickey, socket.curve_secretkey = keys
        if socket.type == zmq.ROUTER:
            socket.curve_server = True
        else:
            socket.curve_serverkey = keys.public

    on_each_queue_socket(configure)
