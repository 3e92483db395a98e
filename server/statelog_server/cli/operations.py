"""Commands for whoever runs the pipeline."""

import base64
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

from statelog_schemas.errors import InvalidInput, UnreadableRecord
from statelog_schemas.messages.dead_letters import DeadLetter
from statelog_schemas.record import decode_record
from statelog_schemas.times import format_us
from statelog_server import terminal
from statelog_server.cli import common
from statelog_server.cli.services import ClickHouseOption, DatabaseOption

app = typer.Typer()


@app.command()
def doctor(
    url: Annotated[
        str | None, Option(help="The server. By default the local one, if nothing else is named.")
    ] = None,
    token: common.TokenOption = None,
    kafka: common.KafkaOption = None,
    kafka_prefix: common.KafkaPrefixOption = common.DEFAULT_PREFIX,
    kafka_option: common.KafkaConfigOption = None,
    clickhouse: ClickHouseOption = None,
    database: DatabaseOption = "statelog",
    lag_max: Annotated[int, Option(min=0, help="A lag of more records than this is a fault.")] = 10_000,
    as_json: common.JsonOption = False,
) -> None:
    """Check the server, Kafka, its topics, ClickHouse, its migrations and lag. Exits with 1 on a fault."""
    from statelog_server import doctor as checks

    findings: list[checks.Finding] = []
    if url or not (kafka or clickhouse):
        findings += checks.examine_server(url or common.DEFAULT_URL, token, lag_max, with_lag=not kafka)
    if kafka:
        findings += checks.examine_kafka(common.kafka_settings(kafka, kafka_prefix, kafka_option), lag_max)
    if clickhouse:
        with common.server_extra():
            findings += checks.examine_clickhouse(clickhouse, database)
    if as_json:
        terminal.print_json([each._asdict() for each in findings])
    else:
        rows = (
            (name, "WARNING" if warning else "ok" if ok else "FAULT", text)
            for name, ok, text, warning in findings
        )
        terminal.print_table(["check", "", "detail"], rows)
    raise typer.Exit(0 if all(each.ok for each in findings) else 1)


@app.command("dead-letters")
def list_dead_letters(
    kafka: common.KafkaOption = None,
    kafka_prefix: common.KafkaPrefixOption = common.DEFAULT_PREFIX,
    kafka_option: common.KafkaConfigOption = None,
    replay: Annotated[bool, Option("--replay", help="Send again those that this release can read.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """List the messages that were not records. With --json, each comes with its bytes in base64."""
    from statelog_infra import dead_letters

    settings = common.kafka_settings(kafka, kafka_prefix, kafka_option)
    letters, unreadable = dead_letters.dead_letters(settings), list[str]()
    if replay:
        sent = dead_letters.replay(settings, _readable(letters, unreadable))
        terminal.print_json({"replayed": sent, "unreadable": unreadable}) if as_json else print(
            f"Replayed {sent:,}."
        )
        if unreadable:
            raise InvalidInput(f"{len(unreadable):,} still cannot be read, such as {unreadable[0]}")
    elif as_json:
        terminal.print_json(
            [each._asdict() | {"key": _text(each.key), "value": _text(each.value)} for each in letters]
        )
    else:
        terminal.print_table(
            ["arrived", "origin", "key", "bytes", "reason"],
            (
                (
                    format_us(each.time_us),
                    _origin(each),
                    each.key[:80].decode(errors="replace"),
                    len(each.value),
                    each.reason,
                )
                for each in letters
            ),
        )


def _readable(letters: Iterator[DeadLetter], unreadable: list[str]) -> Iterator[tuple[str, bytes]]:
    for letter in letters:
        try:
            yield decode_record(letter.value).agent_id, letter.value
        except UnreadableRecord as error:
            unreadable.append(f"{_origin(letter)}: {error}")


def _origin(letter: DeadLetter) -> str:
    return f"{letter.topic}[{letter.partition}]@{letter.offset}"


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
