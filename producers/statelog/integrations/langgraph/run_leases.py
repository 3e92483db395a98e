"""The lease that a run of a graph holds on its thread, from before it loads a checkpoint until it ends."""

from typing import Any

from statelog import adapter
from statelog.adapter import HeldLease
from statelog.integrations.langgraph import channels
from statelog.log import Log
from statelog.options import Exclusive, Lease


class RunLeases:
    """A subgraph takes none of its own: it runs inside its parent's run."""

    def __init__(self, log: Log, exclusive: Exclusive) -> None:
        self._log, self._exclusive = log, exclusive
        self._terms = exclusive if isinstance(exclusive, Lease) else None
        self._held: dict[str, HeldLease] = {}

    def of(self, config: Any) -> Exclusive | HeldLease:
        """What to open the agent of this thread or subgraph with. Outside a run it takes its own lease."""
        return False if _is_subgraph(config) else self._held.get(_thread_id(config), self._exclusive)

    def run_that_begins(self, config: Any) -> Any:
        """The calling run, if it needs a lease and has none yet. Call it from get_tuple()."""
        return channels.beginning_run() if self._exclusive and not _is_subgraph(config) else None

    def take(self, config: Any) -> HeldLease:
        return self._keep(adapter.take_lease(self._log, _thread_id(config), self._terms))

    async def atake(self, config: Any) -> HeldLease:
        return self._keep(await adapter.atake_lease(self._log, _thread_id(config), self._terms))

    def held(self, config: Any) -> HeldLease | None:
        return self._held.get(_thread_id(config))

    def give_back(self, lease: HeldLease) -> None:
        if self._held.get(lease.agent_id) is lease:
            del self._held[lease.agent_id]
        lease.release()

    def _keep(self, lease: HeldLease) -> HeldLease:
        self._held[lease.agent_id] = lease
        return lease


def _thread_id(config: Any) -> str:
    return str(config["configurable"]["thread_id"])


def _is_subgraph(config: Any) -> bool:
    return bool(config["configurable"].get("checkpoint_ns"))
