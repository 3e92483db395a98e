"""Loopback ports for programs that take a while to start listening."""

import socket
import sys

HOST = "127.0.0.1"


def reserve_port() -> int:
    """A free port that Linux gives to no other program, until this process ends.

    Connections to it are refused. A server that asks for it by number gets it if it sets SO_REUSEADDR, as
    Java, Go and asyncio do. Other systems allow no such sharing, so there the port is only free for now.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port: int = holder.getsockname()[1]
        if sys.platform == "linux":
            holder.detach()
        return port
