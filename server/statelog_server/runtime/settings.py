"""How a server was asked to run."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from statelog_schemas.errors import SetupError
from statelog_schemas.prices import Prices
from statelog_schemas.record.masking import WideSecrets
from statelog_schemas.topics import KafkaSettings
from statelog_server.auth.callers import Role
from statelog_server.auth.proxy import TrustedProxy

if TYPE_CHECKING:
    from statelog_server.runtime.retention import StandingRetention
    from statelog_sinks.clickhouse.store import Store
    from statelog_sinks.notify import Receivers

LOCAL_KAFKA = "local"


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """A ClickHouse server, or the embedded engine if there is no URL."""

    url: str | None = field(default=None, repr=False)
    reader_url: str | None = field(default=None, repr=False)
    database: str = "statelog"
    replicated: bool = False

    def open(self, data: Path) -> "Store":
        from statelog_sinks.clickhouse.store import Store

        location = self.url or data / "clickhouse"
        return Store.open(
            location, database=self.database, reader_url=self.reader_url, replicated=self.replicated
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: Path
    host: str
    port: int
    public_url: str | None
    tokens: list[tuple[Role, str]] = field(repr=False)
    proxy: TrustedProxy | None = None
    rules: Path | None
    prices: Prices = field(default_factory=Prices)
    prices_file: Path | None = None
    receivers: "Receivers" = field(repr=False)
    store: StoreSettings
    # None is embedded mode. A bootstrap of LOCAL_KAFKA asks for a broker on kafka_port.
    kafka: KafkaSettings | None
    kafka_port: int
    partitions: int | None
    replication: int | None
    worker: bool
    sink: bool
    seal_every_us: int
    retention: "StandingRetention"
    # How long the access log keeps a row. None is for ever.
    access_retention_us: int | None = None
    log_format: str
    read_seconds: float
    # How long a span that was posted waits for its ancestors.
    span_wait_us: int
    # What is masked in spans and on the JSON route. An SDK's records arrive masked, and stay as they are.
    secrets: WideSecrets = field(repr=False)

    def __post_init__(self) -> None:
        if any(not token.strip() for _, token in self.tokens):
            raise SetupError("A token may not be empty.")
        if self.access_retention_us == 0:
            raise SetupError("--access-retention must be longer than 0s. To keep every row, write `never`.")
        if self.read_seconds <= 0:
            raise SetupError("--read-timeout must be longer than 0s.")
        if self.kafka and not self.sink and not self.store.url:
            raise SetupError(
                "Only this process can write to embedded ClickHouse: --no-sink needs --clickhouse."
            )

    @property
    def needs_others(self) -> bool:
        """Whether it uses a Kafka or a ClickHouse that it does not run itself."""
        return bool(self.store.url or (self.kafka and self.kafka.bootstrap != LOCAL_KAFKA))

    @property
    def console_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return self.public_url or f"http://{f'[{host}]' if ':' in host else host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
