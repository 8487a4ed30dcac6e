"""Closing TransferQueue's sockets to whoever is not part of the run. They have no login, and they can unpickle.

ZeroMQ's CURVE lets a client in only if it knows the server's public key, which never travels over the socket. So that
key is the password. Ray hands it to the run's own processes.
"""

import functools
from typing import Any, NamedTuple

import zmq
from transfer_queue import controller
from transfer_queue.storage import simple_storage
from transfer_queue.storage.managers import base
from transfer_queue.utils import zmq_utils

_create_open_socket = zmq_utils.create_zmq_socket


class QueueKeys(NamedTuple):
    """A CURVE key pair."""

    public: bytes
    secret: bytes


@functools.cache
def queue_keys() -> QueueKeys:
    """The same for all the queues that this process starts, since it can hold only one pair."""
    return QueueKeys(*zmq.curve_keypair())


def require_keys(keys: QueueKeys) -> None:
    """For every socket that TransferQueue makes in this process from now on. It has no option for that."""

    def create_socket(ctx: zmq.Context, socket_type: int, *more: Any, **named: Any) -> zmq.Socket:
        socket = _create_open_socket(ctx, socket_type, *more, **named)
        socket.curve_publickey, socket.curve_secretkey = keys
        if socket_type == zmq.ROUTER:
            socket.curve_server = True
        else:
            socket.curve_serverkey = keys.public
        return socket

    for module in (controller, simple_storage, base, zmq_utils):
        module.create_zmq_socket = create_socket
