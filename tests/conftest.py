import gc

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest_plugins = [
    f"tests.support.{name}"
    for name in ("clickhouse", "older_clickhouse", "kafka", "server", "release", "stores")
]

# These take longest. They go first, so that no worker is left alone with one at the end.
SLOW_FOLDERS = (
    "chaos",
    "e2e",
    "release",
    "infra",
    "teams",
    "sdk",
    "console",
    "processors",
    "history",
    "server",
    "adapters",
)


def pytest_configure():
    # Not at the top, since pytest must be the first to import its plugins.
    from tests.support import forking, server

    forking.enable(server.environment())


def pytest_collection_modifyitems(items):
    def turn(item):
        folder = item.nodeid.split("/")[1]
        return SLOW_FOLDERS.index(folder) if folder in SLOW_FOLDERS else len(SLOW_FOLDERS)

    items.sort(key=turn)


def pytest_collection():
    """Python searches all objects for cycles again and again, and the frameworks' imports make very many."""
    gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()
