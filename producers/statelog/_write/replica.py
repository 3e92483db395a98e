"""An agent's copy of a shared resource, and the two ways to bring it up to date."""

from collections.abc import Mapping
from typing import Any

from statelog._write.writer import Writer
from statelog_schemas.errors import InvalidInput
from statelog_schemas.merge.replicas import Knowledge
from statelog_schemas.merge.resources import RESOURCE, SEEN, WRITES, merges
from statelog_schemas.merge.strategies import Strategies
from statelog_schemas.record import Record, Ref, chain
from statelog_schemas.record.clocks import Stamp, decode_token, encode_token, is_clock
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor
from statelog_schemas.state.pointer import MISSING


class Replica:
    """Made by Agent.share(). The agent changes its copy as it changes any other part of its state."""

    def __init__(self, writer: Writer, resource: str, path: str, strategies: Strategies) -> None:
        self.resource, self.path = resource, path
        self._writer, self._tokens = writer, pointer.parse(path)
        self._knowledge = Knowledge(resource, strategies)
        # The agent's last version that the knowledge covers. After a resume, it is read from the log.
        self._head = chain.Head()
        # For catch_up(): how far each other replica's log was read, and the writes found in them.
        self._peers: dict[str, chain.Head] = {}
        self._logged = Knowledge(resource, strategies)
        declared = writer.head.base.resources
        if declared.get(resource, path) != path:
            raise InvalidInput(f"This agent keeps its copy of {resource!r} at {declared[resource]!r}.")
        if resource not in declared:
            if pointer.lookup(writer.live, self._tokens) is MISSING:
                raise InvalidInput(
                    f"There is nothing at {path!r} to share. Give it a first value, such as {{}}."
                )
            before = writer.head
            writer.commit(writer.live, "mutate", f"shared_{resource}", resources={**declared, resource: path})
            self._knowledge.note(writer.agent_id, before, writer.head)
            self._head = writer.head
        writer.followers[resource] = self._follow

    @property
    def seen(self) -> dict[str, int]:
        """For each replica, the version of its latest write that this copy holds."""
        with self._writer.lock:
            return self._known().seen

    def deltas(self, since: Mapping[str, int] | None = None, *, intent: str = "") -> dict[str, Any]:
        """Log a send, and return a JSON-safe message for merge(). `since` is the receiver's `seen`."""
        if not is_clock(since := dict(since or {})):
            raise InvalidInput("`since` is what another replica's `seen` returned.")
        with self._writer.writing() as writer:
            deltas = jsontext.loads(jsontext.dumps(self._known().deltas(since)))
            writer.commit(writer.live, "send", intent, ext={RESOURCE: self.resource})
            token = encode_token(writer.stamp())
        return {"resource": self.resource, "token": token, "deltas": deltas}

    def merge(self, message: Mapping[str, Any], *, intent: str = "") -> int:
        """Take in another replica's deltas(), as one logged merge. They may come late or twice."""
        if not isinstance(message, Mapping) or message.get("resource") != self.resource:
            raise InvalidInput(f"This is no message from deltas() of the resource {self.resource!r}.")
        sender, _ = decode_token(message.get("token"))
        try:
            deltas = jsontext.loads(jsontext.dumps(message.get("deltas")))
        except TypeError:
            raise InvalidInput("The message holds something other than JSON.") from None
        with self._writer.writing():
            return self._merge(deltas, [sender], intent)

    def catch_up(self, *, intent: str = "") -> int:
        """Merge what every other replica has delivered to the log. If nothing is new, nothing is logged."""
        writer, logged = self._writer, self._logged
        for name in writer.delivery.past.replicas(self.resource):
            if name != writer.agent_id:
                self._read_peer(name)
        with writer.writing():
            if not (deltas := logged.deltas(self._known().seen)):
                return writer.head.version
            return self._merge(deltas, [logged.writes[name][-1].stamp for name in deltas], intent)

    def _read_peer(self, name: str) -> None:
        for record in self._writer.delivery.past.stored(
            name, self._peers.get(name, chain.Head()).version + 1
        ):
            with self._writer.lock:
                before = self._peers.get(name, chain.Head())
                if record.version > before.version:
                    self._peers[name] = after = chain.advance(before, record)
                    if not merges(record, self.resource):
                        self._logged.note(name, before, after)

    def _merge(self, deltas: Json, sides: list[Stamp], intent: str) -> int:
        writer, known = self._writer, self._known()
        wider = known.with_deltas(deltas)
        editor, news = Editor(writer.head.state), wider.deltas(known.seen)
        if news:
            editor.put(self._tokens, wider.value())
        clock: dict[str, int] = {}
        for side in sides:
            clock |= side.news_for(writer.agent_id, writer.head.clock | clock)
        return writer.commit(
            writer.with_secrets(editor.state),
            "merge",
            intent or f"merged_{self.resource}",
            parents=[Ref(writer.agent_id, writer.head.version), *(Ref(*side[:2]) for side in sides)],
            clock=clock,
            ext={RESOURCE: self.resource, WRITES: jsontext.dumps(news), SEEN: jsontext.dumps(wider.seen)},
        )

    def _known(self) -> Knowledge:
        writer = self._writer
        for record in writer.delivery.past.forwards(
            writer.agent_id, self._head.version + 1, writer.head.version
        ):
            self._follow(record, chain.advance(self._head, record))
        return self._knowledge

    def _follow(self, record: Record, after: chain.Head) -> None:
        if record.prev_hash == self._head.hash:
            self._knowledge.follow(record, self._head, after)
            self._head = after
