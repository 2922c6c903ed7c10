"""Tests run side by side, so one that starts a launcher must be sure of its port."""

import socket

from rig import stores


def test_a_reserved_port_goes_to_no_other_socket_and_can_be_listened_on():
    reserved = {int(stores.reserve_port()) for _ in range(50)}
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved
    with socket.create_server(("127.0.0.1", port := reserved.pop())), socket.create_connection(("127.0.0.1", port)):
        pass
