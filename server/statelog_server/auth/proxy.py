"""A proxy that signs people in, and names them to the server in a header."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from statelog_schemas.errors import SetupError

PERSON_HEADER_DEFAULT = "X-Forwarded-Email"
NAME_BYTES_MAX = 254
GROUPS_MAX = 1000

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class TrustedProxy:
    networks: tuple[Network, ...]
    person_header: str
    groups_header: str | None

    @classmethod
    def of(
        cls, addresses: Sequence[str], person_header: str | None, groups_header: str | None
    ) -> Self | None:
        """From the server's flags. None if they name no proxy."""
        if not addresses:
            if person_header or groups_header:
                raise SetupError("Anyone can send a header. Say where the proxy is, with --trusted-proxy.")
            return None
        for header in (person_header, groups_header):
            if header is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", header):
                raise SetupError(f"{header!r} is not a header's name, such as {PERSON_HEADER_DEFAULT}.")
        networks = tuple(_network(part.strip()) for each in addresses for part in each.split(","))
        return cls(networks, person_header or PERSON_HEADER_DEFAULT, groups_header)

    def is_at(self, peer: str) -> bool:
        """`peer` is the other end of the connection itself, and not what any header says."""
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self.networks)

    def client_behind(self, forwarded_for: Sequence[str]) -> str:
        """For the access log: the last address in X-Forwarded-For that is no proxy's, if there is one."""
        hops = [hop.strip() for line in forwarded_for for hop in line.split(",")]
        try:
            return str(ipaddress.ip_address(next(hop for hop in reversed(hops) if not self.is_at(hop))))[:60]
        except (StopIteration, ValueError):
            return ""


def person_in(values: Sequence[str]) -> str:
    """The name in the person's header, or "" if it is not plain who is meant.

    A proxy that adds its header to the client's, in place of replacing it, leaves two lines or a list.
    """
    name = _text(values[0]).strip() if len(values) == 1 else ""
    return name if name.isprintable() and "," not in name and len(name.encode()) <= NAME_BYTES_MAX else ""


def groups_in(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in _text(value).split(","))[:GROUPS_MAX]


def _text(value: str) -> str:
    """Headers are read as Latin-1, and proxies write UTF-8."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value


def _network(text: str) -> Network:
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise SetupError(
            f"--trusted-proxy takes an IP address or a network such as 10.0.8.0/24, and not {text!r}."
        ) from None
    if network.prefixlen == 0:
        raise SetupError(
            f"With --trusted-proxy {text}, anyone could sign in as anyone. Name the proxy alone."
        )
    return network
