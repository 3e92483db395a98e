"""Reading the dead-letter topic, and sending its messages back to where they came from."""

from collections.abc import Iterator
from itertools import islice

from statelog_infra.reading import read_whole
from statelog_infra.sender import Sender
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.dead_letters import DeadLetter, decode_dead_letter
from statelog_schemas.topics import KafkaSettings

REPLAY_BATCH_MESSAGES = 100


def dead_letters(settings: KafkaSettings) -> Iterator[DeadLetter]:
    """Each once, oldest first. A worker that restarts may have written one twice."""
    seen = set()
    for _, value in read_whole(settings, settings.dead_letters, "dead-letters"):
        if (letter := decode_dead_letter(value or b""))[:4] not in seen:
            seen.add(letter[:4])
            yield letter


def replay(settings: KafkaSettings, messages: Iterator[tuple[str, bytes]]) -> int:
    """Send each agent's id and record to the mutation topic, and return how many there were."""
    sender, sent = Sender(settings), 0
    while batch := list(islice(messages, REPLAY_BATCH_MESSAGES)):
        try:
            sender.send(settings.mutations, [(agent_id.encode(), message) for agent_id, message in batch])
        except Unavailable as outage:
            raise Unavailable(f"{outage} Replay again: repeats do no harm.") from None
        sent += len(batch)
    return sent
