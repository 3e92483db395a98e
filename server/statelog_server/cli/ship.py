"""`statelog ship`: deliver what a journal still holds."""

import time
from pathlib import Path
from typing import Annotated

import typer

from statelog._delivery.database import FILE_NAME
from statelog.log import Log, Status
from statelog_schemas.errors import InvalidInput, Unavailable
from statelog_server.cli import common

app = typer.Typer()


@app.command()
def ship(
    journal: Annotated[Path, typer.Argument(help="The folder that was given to Log(journal=...).")],
    url: common.UrlOption = common.DEFAULT_URL,
    token: common.TokenOption = None,
    kafka: common.KafkaOption = None,
    kafka_prefix: common.KafkaPrefixOption = common.DEFAULT_PREFIX,
    kafka_option: common.KafkaConfigOption = None,
    schema_registry: Annotated[
        str | None, typer.Option(metavar="URL", help="With --kafka, write Confluent's framing.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, help="Give up after this many seconds without progress.")
    ] = 15,
    as_json: common.JsonOption = False,
) -> None:
    """Deliver the records that an agent left in its journal. It is safe while the agent runs."""
    folder = journal.parent if journal.name == FILE_NAME else journal
    if not (folder / FILE_NAME).is_file():
        raise InvalidInput(f"There is no journal in {folder}.")
    settings = common.kafka_settings(kafka, kafka_prefix, kafka_option) if kafka else None
    with Log(
        None if settings else url,
        journal=folder,
        token=token,
        kafka=kafka,
        kafka_prefix=kafka_prefix,
        kafka_options=settings.options if settings else None,
        schema_registry=schema_registry,
        close_timeout_seconds=0,
        crash_records=False,
    ) as log:
        status = _drain(log, timeout)
    if as_json:
        rejected = [each._asdict() for each in status.rejected]
        common.print_json({"shipped": status.shipped_total, "pending": status.pending, "rejected": rejected})
    else:
        print(f"Shipped {status.shipped_total:,} records.")
        if status.rejected:
            common.print_table(["agent", "version", "reason"], status.rejected)
    if status.rejected:
        raise InvalidInput(f"{len(status.rejected):,} records were refused, and stay in the journal.")
    if status.pending:
        raise Unavailable(f"{status.pending:,} records stay in the journal. {status.error or ''}".strip())


def _drain(log: Log, timeout_seconds: float) -> Status:
    """Ship the records that are there now. A running agent may add more for ever."""
    _, last = log._journal.progress()
    assert log._shipper is not None
    reached, progressed_at = 0, time.monotonic()
    with common.progress() as bar:
        task = bar.add_task("Shipping", total=log.status().pending)
        while not log._shipper.wait(last, 0.5):
            delivered, _ = log._journal.progress()
            bar.update(task, completed=log.status().shipped_total)
            if delivered > reached:
                reached, progressed_at = delivered, time.monotonic()
            elif time.monotonic() - progressed_at > timeout_seconds:
                break
    return log.status()._replace(pending=max(0, last - log._journal.progress()[0]))
