"""The demo command."""

import contextlib
import shlex
import signal
import sys
import uuid
from importlib import import_module, resources
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from statelog_server.cli.common import DEFAULT_PREFIX, server_extra
from statelog_server.cli.services import DEFAULT_PORT

app = typer.Typer()


@app.command()
def demo(
    data: Annotated[
        Path,
        Option(
            envvar="STATELOG_DEMO_DATA", help="Where the demo keeps its data. An earlier demo's is replaced."
        ),
    ] = Path("var/demo"),
    kafka: Annotated[
        str | None,
        Option(metavar="HOST:PORT|local", envvar="STATELOG_DEMO_KAFKA", help="Go through Kafka and Faust."),
    ] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="The console's port. By default a free one.")
    ] = None,
    keep: Annotated[bool, Option("--keep", help="Leave the server running until Ctrl-C.")] = False,
) -> None:
    """Run a small fleet in which agents go wrong, and show how they are caught, paused and rolled back."""
    with server_extra():
        import_module("uvicorn")
    from statelog_server.demo import stage, tour

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stage.fresh_folder(data)
    rules = data / "rules.yml"
    rules.write_bytes((resources.files("statelog_server.demo") / "rules.yml").read_bytes())
    options, bootstrap, prefix = ["--rules", str(rules)], kafka, DEFAULT_PREFIX
    if kafka == "local":
        kafka_port = stage.free_port()
        options += ["--kafka", kafka, "--kafka-port", str(kafka_port)]
        bootstrap = f"127.0.0.1:{kafka_port}"
    elif kafka:
        prefix = f"statelog-demo-{uuid.uuid4().hex[:8]}"
        options += ["--kafka", kafka, "--kafka-prefix", prefix]
    port = port or stage.free_port(DEFAULT_PORT if keep else 0)
    url = f"http://127.0.0.1:{port}"

    print(
        "Starting Kafka, a Faust worker and ClickHouse..." if kafka else "Starting the embedded pipeline..."
    )
    with stage.running_server(data, port, options) as server:
        tour.run_tour(url, data / "journal", bootstrap, prefix)
        if keep:
            print(f"\nThe console is at {url}. Press Ctrl-C to stop.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.wait()
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "statelog" else ["statelog"]
    print(f"\nTo explore this data in the console, run this and open http://127.0.0.1:{DEFAULT_PORT}\n")
    print("    " + shlex.join([*program, "serve", "--data", str(data), *options]))
