"""A 200-step chat under three ways to keep it: python -m benchmarks.langgraph

Messages are 1 KB pieces of the recorded runs' text.

ClickHouse compresses our tables with zstd at level 1, so each SQLite file is also measured under that.
"""

import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

import zstandard
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

import statelog
from benchmarks.loads import pages
from statelog.integrations.langgraph import logged
from statelog_sinks.clickhouse.store import Store
from tests.support.server import Server
from tests.support.stores import put

STEPS = 200


class DeltaState(TypedDict):
    messages: Annotated[
        list, DeltaChannel(lambda old, batches: [*old, *(each for new in batches for each in new)])
    ]


def builder_for(pieces, schema):
    def speak(state):
        count = len(state["messages"])
        return {"messages": [(AIMessage if count % 2 else HumanMessage)(pieces[count])]}

    builder = StateGraph(schema).add_node("speak", speak).add_edge(START, "speak")
    return builder.add_conditional_edges(
        "speak", lambda state: END if len(state["messages"]) == STEPS else "speak"
    )


def chat(file, pieces, schema=MessagesState, wrap=lambda graph: graph):
    with SqliteSaver.from_conn_string(str(file)) as saver:
        graph = wrap(builder_for(pieces, schema).compile(checkpointer=saver))
        graph.invoke({"messages": []}, {"configurable": {"thread_id": file.stem}, "recursion_limit": 1000})


def file_bytes(file):
    """The size of a file as it is, and compressed."""
    content = file.read_bytes()
    return len(content), len(zstandard.compress(content, level=1))


def stored_bytes(folder, records):
    """The size of the tables' data before compression, and all that they take on disk."""
    with Store.open(folder) as store:
        put(store, records)
        query = """
            SELECT sum(data_uncompressed_bytes), sum(bytes_on_disk) FROM system.parts
            WHERE active AND table IN %(tables)s
        """
        return store.engine.rows(query, {"tables": ["records", "timeline", "heads"]})[0]


def main(folder):
    pieces = pages()
    with Server(folder, quiet=True) as server, statelog.Log(server.url, journal=folder / "journal") as log:
        chat(folder / "logged.db", pieces, wrap=lambda graph: logged(graph, log))
        records = list(log._delivery.past.stored("logged", 0))
    assert len(records) == STEPS + 2
    chat(folder / "plain.db", pieces)
    chat(folder / "delta.db", pieces, DeltaState)
    sizes = {
        "SqliteSaver": file_bytes(folder / "plain.db"),
        "SqliteSaver with DeltaChannel": (delta := file_bytes(folder / "delta.db")),
        "statelog's tables, anchors included": stored_bytes(folder / "store", records),
    }
    for name, (raw, packed) in sizes.items():
        print(f"{name:<38}{raw:>11,} bytes,{packed:>11,} compressed: {packed / delta[1]:.2f} x DeltaChannel")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
