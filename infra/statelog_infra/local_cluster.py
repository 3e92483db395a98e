"""Three local brokers, for seeing what happens when one of them fails."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from statelog_infra.local_kafka import LocalKafka, new_cluster_id, node_properties
from statelog_infra.ports import reserve_port

NODES = 3
REPLICATED: dict[str, str | int] = {
    "default.replication.factor": NODES,
    "min.insync.replicas": 2,
    "offsets.topic.replication.factor": NODES,
    "transaction.state.log.replication.factor": NODES,
    "transaction.state.log.min.isr": 2,
    # As in production, replicas protect a write and the operating system decides when to sync.
    "log.flush.interval.messages": 2**63 - 1,
    # A dead broker's partitions have no leader for this long.
    "broker.session.timeout.ms": 5000,
}


class LocalCluster:
    """A cluster on free loopback ports. Each of `brokers` has its own kill(), stop() and start()."""

    def __init__(
        self, folder: Path, *, properties: Mapping[str, str | int] | None = None, heap_mib: int = 512
    ) -> None:
        ports = [reserve_port() for _ in range(2 * NODES)]
        cluster_id = new_cluster_id()
        self.brokers = [
            LocalKafka(
                Path(folder, f"broker-{node}"),
                port,
                properties={**REPLICATED, **node_properties(node, port, ports[NODES:]), **(properties or {})},
                heap_mib=heap_mib,
                cluster_id=cluster_id,
            )
            for node, port in enumerate(ports[:NODES], start=1)
        ]

    @property
    def bootstrap(self) -> str:
        return ",".join(broker.bootstrap for broker in self.brokers)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            # No broker becomes ready before a majority of them runs.
            for broker in self.brokers:
                broker.start(wait=False)
            for broker in self.brokers:
                broker.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        # The last broker would wait in vain for a quorum to approve a clean shutdown.
        for broker in self.brokers:
            broker.kill()
