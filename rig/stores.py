"""A real TCP store in a process of its own, which a test can freeze, and ports for the stores that others start."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from . import ranks

# For its log, a TCP store asks a name server about each connection, which can take 5 s. This sends no query.
NO_LOOKUPS = {"RES_OPTIONS": "attempts:0"}

_SERVER = """
import resource, socket, sys, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""

_reservations = []


def reserve_port():
    """A port on which a store can listen, and which the kernel gives to no other socket while this process lives.

    A port that was only found free may have gone to another test's ranks by the time that a launcher has started.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return str(reservation.getsockname()[1])


class Host(NamedTuple):
    process: int
    port: int

    def connect(self):
        return dist.TCPStore("127.0.0.1", self.port, timeout=timedelta(seconds=ranks.SECONDS))

    def freeze(self):
        os.kill(self.process, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process, signal.SIGCONT)

    @property
    def joining(self):
        return functools.partial(_join, self)


def _join(host, rank, world, folder):
    os.environ.update(NO_LOOKUPS)
    ranks.join(rank, world, folder, store=host.connect())


@contextlib.contextmanager
def host():
    with subprocess.Popen(
        [sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | NO_LOOKUPS
    ) as server:
        try:
            yield Host(server.pid, int(server.stdout.readline()))
        finally:
            server.kill()


class Counting:
    """Counts the bytes of the keys and values that pass through a store's client."""

    def __init__(self, store):
        self._store, self.nbytes = store, 0

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self._store, name)(*args)
            self.nbytes += _size([*args, result])
            return result

        return call


def _size(value):
    return sum(map(_size, value)) if isinstance(value, list) else len(value) if isinstance(value, (str, bytes)) else 8
