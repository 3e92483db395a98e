"""The commands that keep running: serve, process and sink."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from statelog_schemas.times import may_mean_months, parse_duration, refuse_unclear_period
from statelog_server.auth.callers import Role
from statelog_server.auth.proxy import PERSON_HEADER_DEFAULT, TrustedProxy
from statelog_server.cli import masking
from statelog_server.cli.common import (
    DEFAULT_PREFIX,
    KafkaConfigOption,
    KafkaOption,
    KafkaPrefixOption,
    PricesOption,
    kafka_settings,
    server_extra,
)
from statelog_server.runtime.logs import configure_logging

app = typer.Typer()

DEFAULT_DATA = Path("var/statelog")
DEFAULT_PORT = 8470
LOOPBACK = "127.0.0.1"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


DataOption = Annotated[Path, Option("--data", help="The folder for this process's data.")]
RulesOption = Annotated[Path | None, Option("--rules", help="A rules file. It is reloaded when it changes.")]
LogFormatOption = Annotated[LogFormat, Option("--log-format", help="How log lines are written.")]
ClickHouseOption = Annotated[
    str | None,
    Option("--clickhouse", metavar="URL", help="A ClickHouse server: http://user:password@host:8123."),
]
DatabaseOption = Annotated[str, Option("--database", help="The ClickHouse database.")]
ReplicatedOption = Annotated[bool, Option("--replicated", help="Create replicated ClickHouse tables.")]
PartitionsOption = Annotated[int | None, Option("--partitions", min=1, help="Partitions of new topics.")]
ReplicationOption = Annotated[int | None, Option("--replication", min=1, help="Replicas of new topics.")]
MetricsPortOption = Annotated[
    int | None, Option("--metrics-port", min=1, max=65535, help="Serve /metrics, /healthz and /livez here.")
]
MetricsHostOption = Annotated[str, Option("--metrics-host", help="The address for --metrics-port.")]


@app.command()
def serve(
    data: DataOption = DEFAULT_DATA,
    host: Annotated[
        str, Option(help="The address to listen on. Beyond loopback it needs tokens.")
    ] = LOOPBACK,
    port: Annotated[
        int, Option(min=1, max=65535, help="The port of the API and the console.")
    ] = DEFAULT_PORT,
    public_url: Annotated[
        str | None, Option(help="Where people reach the console, for links in alerts.")
    ] = None,
    rules: RulesOption = None,
    prices: PricesOption = None,
    kafka: Annotated[
        str | None, Option(metavar="HOST:PORT|local", help="Go through Kafka. `local` starts a broker here.")
    ] = None,
    kafka_port: Annotated[int, Option(min=1, max=65535, help="The port of the local broker.")] = 9092,
    kafka_prefix: KafkaPrefixOption = DEFAULT_PREFIX,
    kafka_option: KafkaConfigOption = None,
    partitions: PartitionsOption = None,
    replication: ReplicationOption = None,
    worker: Annotated[bool, Option(help="With Kafka: run and supervise one Faust worker.")] = True,
    sink: Annotated[bool, Option(help="With Kafka: run one sink.")] = True,
    clickhouse: ClickHouseOption = None,
    clickhouse_reader: Annotated[
        str | None, Option(metavar="URL", help="The same server as a SELECT-only user, for clients' SQL.")
    ] = None,
    database: DatabaseOption = "statelog",
    replicated: ReplicatedOption = False,
    write_token: Annotated[list[str] | None, Option(help="A token for agents. Repeatable.")] = None,
    read_token: Annotated[list[str] | None, Option(help="A token for readers. Repeatable.")] = None,
    admin_token: Annotated[list[str] | None, Option(help="A token that may do anything. Repeatable.")] = None,
    trusted_proxy: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help="The address or network of a proxy that signs people in. Repeatable."),
    ] = None,
    person_header: Annotated[
        str | None, Option(help=f"Where that proxy names the person. By default, {PERSON_HEADER_DEFAULT}.")
    ] = None,
    groups_header: Annotated[str | None, Option(help="Where that proxy lists the person's groups.")] = None,
    alertmanager: Annotated[
        list[str] | None, Option(metavar="URL", help="Send alerts there. Repeatable.")
    ] = None,
    webhook: Annotated[list[str] | None, Option(metavar="URL", help="Post alerts there. Repeatable.")] = None,
    webhook_secret: Annotated[str | None, Option(help="The key that signs webhooks.")] = None,
    slack: Annotated[list[str] | None, Option(metavar="URL", help="A Slack webhook. Repeatable.")] = None,
    seal_every: Annotated[str, Option(help="How often to seal the log. 0s seals on demand only.")] = "10m",
    retention: Annotated[str | None, Option(help="Drop records older than this, such as 90d.")] = None,
    retention_policies: Annotated[
        Path | None, Option(help="A file that says which agents to keep for how long.")
    ] = None,
    access_retention: Annotated[str, Option(help="Drop older rows of the access log, or `never`.")] = "400d",
    read_timeout: Annotated[str, Option(help="End a read that runs longer than this.")] = "5m",
    span_wait: Annotated[str, Option(help="How long an OpenTelemetry span waits for its parents.")] = "6s",
    secret: masking.SecretOption = None,
    not_secret: masking.NotSecretOption = None,
    mask: masking.MaskOption = None,
    pseudonyms: masking.PseudonymOption = None,
    pseudonym_key: masking.KeyOption = None,
    wide_masking: masking.WideOption = True,
    log_format: LogFormatOption = LogFormat.text,
) -> None:
    """Run the API, the console and the pipeline."""
    configure_logging("server", log_format)
    with server_extra():
        from statelog_processors.rules.loader import RulesFile
        from statelog_processors.rules.prices_file import load_prices
        from statelog_server import serving
        from statelog_server.runtime.retention import StandingRetention
        from statelog_server.runtime.settings import Settings, StoreSettings
        from statelog_sinks.notify import Receivers
    if rules:
        RulesFile(rules)  # A mistake in it should stop the start, not just the worker.
    refuse_unclear_period(access_retention, "--access-retention")
    if retention and may_mean_months(retention):  # Release 0.1 took it, so it cannot be refused.
        typer.echo(f"In --retention {retention}, m means minutes. For six months, write 180d.", err=True)
    standing = StandingRetention(parse_duration(retention) if retention else None, retention_policies)
    standing.policies()  # So should one in these.
    tokens: dict[Role, list[str] | None] = {"write": write_token, "read": read_token, "admin": admin_token}
    settings = Settings(
        data=data.resolve(),
        host=host,
        port=port,
        public_url=public_url,
        tokens=[(role, token) for role, given in tokens.items() for token in given or ()],
        proxy=TrustedProxy.of(trusted_proxy or (), person_header, groups_header),
        rules=rules,
        prices=load_prices(prices),
        prices_file=prices,
        receivers=Receivers(alertmanager or [], webhook or [], webhook_secret, slack or []),
        store=StoreSettings(
            url=clickhouse, reader_url=clickhouse_reader, database=database, replicated=replicated
        ),
        kafka=kafka_settings(kafka, kafka_prefix, kafka_option) if kafka else None,
        kafka_port=kafka_port,
        partitions=partitions,
        replication=replication,
        worker=worker,
        sink=sink,
        seal_every_us=parse_duration(seal_every),
        retention=standing,
        access_retention_us=None if access_retention.lower() == "never" else parse_duration(access_retention),
        log_format=log_format,
        read_seconds=parse_duration(read_timeout) / 1e6,
        span_wait_us=parse_duration(span_wait),
        secrets=masking.secrets_from(secret, not_secret, mask, pseudonyms, pseudonym_key, wide_masking),
    )
    raise typer.Exit(serving.serve(settings))


@app.command()
def process(
    kafka: KafkaOption = None,
    kafka_prefix: KafkaPrefixOption = DEFAULT_PREFIX,
    kafka_option: KafkaConfigOption = None,
    partitions: PartitionsOption = None,
    replication: ReplicationOption = None,
    rules: RulesOption = None,
    prices: PricesOption = None,
    data: DataOption = DEFAULT_DATA,
    metrics_port: MetricsPortOption = None,
    metrics_host: MetricsHostOption = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
    supervisor_fd: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run a Faust worker: the snapshot table and the rules. Run as many as there are partitions."""
    configure_logging("worker", log_format)
    with server_extra():
        from statelog_server.runtime.standalone import Service, run_process
    settings = kafka_settings(kafka, kafka_prefix, kafka_option)
    service = Service(settings, partitions, replication, data.resolve(), metrics_host, metrics_port)
    raise typer.Exit(run_process(service, rules, supervisor_fd, prices))


@app.command()
def sink(
    kafka: KafkaOption = None,
    kafka_prefix: KafkaPrefixOption = DEFAULT_PREFIX,
    kafka_option: KafkaConfigOption = None,
    partitions: PartitionsOption = None,
    replication: ReplicationOption = None,
    clickhouse: ClickHouseOption = None,
    database: DatabaseOption = "statelog",
    replicated: ReplicatedOption = False,
    data: DataOption = DEFAULT_DATA,
    metrics_port: MetricsPortOption = None,
    metrics_host: MetricsHostOption = LOOPBACK,
    log_format: LogFormatOption = LogFormat.text,
) -> None:
    """Copy records and alerts from Kafka into ClickHouse. Without --clickhouse, into the data folder."""
    configure_logging("sink", log_format)
    with server_extra():
        from statelog_server.runtime.settings import StoreSettings
        from statelog_server.runtime.standalone import Service, run_sink
    settings = kafka_settings(kafka, kafka_prefix, kafka_option)
    service = Service(settings, partitions, replication, data.resolve(), metrics_host, metrics_port)
    run_sink(service, StoreSettings(url=clickhouse, database=database, replicated=replicated))
