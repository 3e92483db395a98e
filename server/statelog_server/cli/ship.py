"""`statelog ship`: deliver what a journal still holds."""

from pathlib import Path
from typing import Annotated

import typer

from statelog.log import JOURNAL_FILE, Log
from statelog_schemas.errors import InvalidInput, NotFound, Unavailable
from statelog_server import terminal
from statelog_server.cli import common

app = typer.Typer()


@app.command()
def ship(
    context: typer.Context,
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
    """Deliver the records that an agent left in its journal. It is safe while the agent runs.

    It also sends again what the server has lost, as after a restore. With --kafka, that needs --url too.
    """
    folder = journal.parent if journal.name == JOURNAL_FILE else journal
    if not (folder / JOURNAL_FILE).is_file():
        raise InvalidInput(f"There is no journal in {folder}.")
    settings = common.kafka_settings(kafka, kafka_prefix, kafka_option) if kafka else None
    url_source = context.get_parameter_source("url")
    has_server = not kafka or (url_source is not None and url_source.name != "DEFAULT")
    with (
        Log(
            url if has_server else None,
            journal=folder,
            token=token,
            kafka=kafka,
            kafka_prefix=kafka_prefix,
            kafka_options=settings.options if settings else None,
            schema_registry=schema_registry,
            close_timeout_seconds=0,
            crash_records=False,
        ) as log,
        terminal.progress() as bar,
    ):
        task = bar.add_task("Shipping", total=log.status().pending)
        status = log.ship(timeout, lambda now: bar.update(task, completed=now.shipped_total))
    if as_json:
        rejected = [each._asdict() for each in status.rejected]
        counts = {"shipped": status.shipped_total, "pending": status.pending}
        terminal.print_json(
            {**counts, "rejected": rejected, "lost": [each._asdict() for each in status.lost]}
        )
    else:
        print(f"Shipped {status.shipped_total:,} records.")
        if status.rejected:
            terminal.print_table(["agent", "version", "reason"], status.rejected)
        if status.lost:
            print("These records are lost:")
            terminal.print_table(["kind", "agent", "first", "last", "reason"], status.lost)
    if status.rejected:
        raise InvalidInput(f"{len(status.rejected):,} records were refused, and stay in the journal.")
    if status.pending:
        raise Unavailable(f"{status.pending:,} records stay in the journal. {status.error or ''}".strip())
    if status.newly_lost:
        raise NotFound(str(status.newly_lost[-1]))
