"""What all readers share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.marks import Family
from statelog_schemas.record.model import Ref
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.fields import time_of


class FormatReader:
    """Reads one file, without I/O. read() gets each of its values in order, and then finish() is called.

    Both add to `changes`, which the caller takes away. If read() raises InvalidInput, that value is reported
    and the next one is read. A file is read twice, by two readers: the first only finds out which agents it
    names, and whether it must be refused.

    The changes for a value must not depend on later values, or a file that has grown would not continue
    what was stored of it. A Conversation takes care of the cases where they have to.
    """

    agent_type: ClassVar[str] = ""
    # The problem with a file that gives no change.
    if_empty: ClassVar[str] = "It holds no state and no tool call."
    # Whether that is no problem, where the file itself has shown its format.
    may_be_empty: ClassVar[bool] = False

    def __init__(
        self,
        stem: str,
        cuts: Callable[[str], Collection[int]] = lambda _: (),
        first_state: Callable[[str], Any] = lambda _: MISSING,
    ) -> None:
        """`stem` names the agents that the file does not. The other two tell what is stored of an agent."""
        self.stem, self._cuts, self.stored_first_state = stem, cuts, first_state
        self.changes: list[JsonChange] = []
        self.conversations: dict[str, Conversation] = {}
        # What the file holds in a shape that this reader does not know, such as "tool calls".
        self.unknown = ""
        self.unreadable_times = 0
        # What the user should know of a file, though it is no problem.
        self.notes: list[str] = []
        self._documents = 0

    @staticmethod
    def recognises(value: Any) -> bool:
        """Whether this value, from near the start of a file, shows that the file has this format."""
        raise NotImplementedError

    def read(self, value: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        for conversation in self.conversations.values():
            conversation.cut()

    def conversation(
        self, agent_id: str, initial: Any = MISSING, parent: Ref | None = None, family: Family | None = None
    ) -> Conversation:
        """The agent's conversation. The other arguments count only when it is new."""
        if agent_id not in self.conversations:
            initial = {"messages": []} if initial is MISSING else initial
            self.conversations[agent_id] = Conversation(
                agent_id, self.agent_type, self.changes.append, self._cuts(agent_id), initial, parent, family
            )
        return self.conversations[agent_id]

    def child(self, parent: Conversation, name: str, initial: Any = MISSING) -> Conversation:
        agent_id = f"{parent.agent_id}/{name}"
        return self.conversations.get(agent_id) or self.conversation(
            agent_id, initial, parent.spawning(), parent.family.of_child()
        )

    def next_name(self) -> str:
        """For each run in turn of a file that holds several: "name", "name/2" and so on."""
        self._documents += 1
        return self.stem if self._documents == 1 else f"{self.stem}/{self._documents}"

    def time(self, holder: dict[str, Any]) -> int | None:
        """A time that a program wrote. Nobody can correct a bad one, so it only counts as unknown."""
        try:
            return time_of(holder)
        except InvalidInput:
            self.unreadable_times += 1
            return None


def each_numbered(word: str, values: Iterable[Any], read: Callable[[Any], object]) -> None:
    """Read the parts of a document, so that an error says which one it was."""
    for number, value in enumerate(values, 1):
        try:
            read(value)
        except InvalidInput as error:
            raise InvalidInput(f"{word} {number}: {error}") from None
