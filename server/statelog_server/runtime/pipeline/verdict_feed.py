"""Kafka mode: every server reads all verdicts from their topic, so that an agent may ask any of them."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from statelog_infra.admin import KafkaAdmin
from statelog_infra.tail_reader import TailReader
from statelog_schemas.errors import SetupError, Unavailable, UnreadableRecord
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.verdicts import Verdict, decode_verdict
from statelog_schemas.topics import KafkaSettings
from statelog_server.control.verdicts import VerdictBoard
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

POLL_SECONDS, RETRY_SECONDS, CHECK_SECONDS = 0.25, 5.0, 30.0
# A server that starts reads this many earlier verdicts, for the agents that were waiting on another.
EARLIER_VERDICTS = 20_000

logger = logging.getLogger(__name__)


def feed_verdicts(
    kafka: KafkaSettings,
    board: VerdictBoard,
    store: Store,
    publish: Callable[[Sequence[Alert]], None],
    stopping: threading.Event,
) -> None:
    """Without the topic, or the right to read it, the board refuses until that is put right."""
    admin, told = KafkaAdmin(kafka), ""
    while not stopping.is_set():
        try:
            # The server has a right to this group, whatever release its ACLs were written for.
            with closing(TailReader(admin, kafka.verdicts, "notifiers", EARLIER_VERDICTS)) as reader:
                checked_at = time.monotonic()
                while not stopping.is_set():
                    verdicts = list(_decoded(reader.read(POLL_SECONDS)))
                    board.refusal = ""
                    kept = store.first_kept({each.agent_id for each in verdicts}, refresh=False)
                    publish(board.post([each for each in verdicts if kept.get(each.agent_id) != ERASED]))
                    if not verdicts and time.monotonic() - checked_at > CHECK_SECONDS:
                        checked_at, found = time.monotonic(), admin.topics().get(kafka.verdicts.name)
                        if found is None or set(found.partitions) != reader.partitions:
                            break
        except SetupError as refusal:
            board.refusal = f"This server can give no verdicts, so guarded calls are refused. {refusal}"
            if told != (told := board.refusal):
                logger.warning("%s All else works. docs/operate/kafka.md says how to add it.", told)
            stopping.wait(RETRY_SECONDS)
        except Unavailable:  # The pipeline reports an outage.
            stopping.wait(POLL_SECONDS)


def _decoded(messages: Iterable[bytes]) -> Iterator[Verdict]:
    for message in messages:
        try:
            yield decode_verdict(message)
        except UnreadableRecord as error:
            logger.warning("A message on the topic of verdicts is not one: %s", error)
