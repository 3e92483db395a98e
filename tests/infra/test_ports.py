import socket
import sys

import pytest

from statelog_infra.ports import HOST, reserve_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reserve a port")


def test_a_reserved_port_is_given_to_nobody_else():
    reserved = {reserve_port() for _ in range(5)}
    assert len(reserved) == 5
    # Linux draws from some 7,000 ports, so these would meet one that is merely free about 20 times.
    for _ in range(30_000):
        with socket.socket() as neighbour:
            neighbour.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            neighbour.bind((HOST, 0))
            assert neighbour.getsockname()[1] not in reserved


def test_a_reserved_port_refuses_connections_except_while_its_server_runs():
    address = HOST, reserve_port()
    for _ in range(2):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address) as server, socket.create_connection(address) as client:
            assert client.getpeername() == server.getsockname()
