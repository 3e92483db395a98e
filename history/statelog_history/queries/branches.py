"""Reading an agent as a second writer saw it."""

from itertools import groupby
from operator import itemgetter

from statelog_history.reader import NOT_OFF_LINE, Reader
from statelog_schemas.errors import NotFound

_AGENT = "agent_id = %(agent)s"
_ON_MAIN_LINE = NOT_OFF_LINE.format(agents=_AGENT)


class BranchReader(Reader):
    """A Reader of one agent, whose line is the main line up to where a writer's branch leaves, and then that.

    Every read checks hashes and links as it does on the main line.
    """

    def __init__(self, reader: Reader, agent_id: str, writer: str) -> None:
        super().__init__(reader.store)
        reader.latest(agent_id)  # An unknown agent is refused as such.
        links = self.engine.rows(
            f"""SELECT version, writer, hash, prev_hash FROM branches
            WHERE {_AGENT} AND reason = 'diverged' ORDER BY version, hash""",
            {"agent": agent_id},
        )
        if not (line := [link for link in links if link[1] == writer][-1:]):
            raise NotFound(f"Agent {agent_id!r} has no branch by writer {writer!r}.", agent_id=agent_id)
        by_hash = {link[2]: link for link in links}
        while earlier := by_hash.pop(line[-1][3], None):
            line.append(earlier)
        # A branch may leave another writer's branch.
        stretches = []
        for name, own in groupby(line, itemgetter(1)):
            versions = [link[0] for link in own]
            written = f"writer = unhex('{name.encode().hex()}')"
            stretches.append(f"({written} AND version BETWEEN {versions[-1]} AND {versions[0]})")
        self._last: int = line[0][0]
        self._condition = (
            f"{_AGENT} AND if({_ON_MAIN_LINE}, version < {line[-1][0]}, {' OR '.join(stretches)})"
        )
        self._sound = f"{self._condition} AND _wrong_hash = ''"

    def latest(self, agent_id: str) -> int:
        return self._last

    def _own(self, agent_id: str) -> str:
        return self._condition


def line_of(reader: Reader, agent_id: str, writer: str | None) -> Reader:
    """The reader of a writer's branch, or without a writer of the main line."""
    return reader if writer is None else BranchReader(reader, agent_id, writer)
