"""A store and its auditor behind the real routes, in this process, so that a test can edit the tables."""

import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI

from statelog.history.integrity import IntegrityMethods
from statelog.http import Http
from statelog_history.auditor import Auditor
from statelog_history.reader import Reader
from statelog_schemas.record.masking import WideSecrets
from statelog_server.api.integrity import routes
from statelog_server.api.routing import install
from statelog_server.auth.access_log import AccessLog
from statelog_server.auth.doorkeeper import Doorkeeper
from statelog_server.auth.grant_book import GrantBook
from statelog_server.auth.ownership import Ownership
from statelog_server.ingest.resolving import resolution
from statelog_server.runtime.retention import StandingRetention
from tests.support.chains import Chain
from tests.support.stores import put


class Audited(IntegrityMethods):
    """The client's methods, beside the server's `store` and `auditor`. No fold runs here."""

    def __init__(self, store, folder, url):
        self._http = Http(url)
        self.store, self.folder, self.forgotten = store, folder, {}
        self.settings = SimpleNamespace(
            retention=StandingRetention(), tokens=[], proxy=None, secrets=WideSecrets(())
        )
        self.door = Doorkeeper(GrantBook(store.engine), [], folder, may_be_open=True)
        self.pipeline, self.forget = SimpleNamespace(wait_stored=lambda _: None), self.forgotten.update
        self.ownership = Ownership(store.engine, lambda *_: None, None)
        self.make_readable, self.in_use = lambda: None, lambda _: set()
        self.restart()

    def restart(self):
        self.auditor = Auditor(self.store, self.folder / "keys", self.folder / "seals")
        # In memory, so that the folder holds only what an auditor's does.
        self.access_log = AccessLog(Path(":memory:"), self.store.engine, self.auditor.access)

    def resolve(self, agent_id, keep="main"):
        """What the admin's route does."""
        record = resolution(Reader(self.store), agent_id, keep, None, "").record
        self.auditor.resolve(record, lambda: put(self.store, [record]))
        return record

    def problems(self, *agent, **options):
        return [(p.kind, p.agent_id, p.version) for p in self.verify(*agent, **options).problems]


@contextmanager
def audited(store, folder):
    app = FastAPI()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        install(app, Audited(store, folder, f"http://127.0.0.1:{listener.getsockname()[1]}"), [routes])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield app.state.services
        finally:
            server.should_exit = True
            thread.join()


def counting(agent_id, last, anchors=(), **fields):
    """An agent whose state at each version is {"n": version}."""
    chain = Chain(agent_id, {"n": 0}, **fields)
    for version in range(1, last + 1):
        chain.add({"n": version}, intent="counted", anchor_reason="checkpoint" if version in anchors else "")
    return chain
