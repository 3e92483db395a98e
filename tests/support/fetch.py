"""Fetches the large programs that tests need, side by side: python -m tests.support.fetch

The tests fetch them too, on first use. But then all of pytest's workers wait for the one that does it.
"""

from concurrent.futures import ThreadPoolExecutor

from statelog_infra.java import kafka_jars
from tests.support.clickhouse import library
from tests.support.older_clickhouse import LONG_TERM
from tests.support.packages import folder_with
from tests.support.release import installed_release

FETCHES = (kafka_jars, library, installed_release, lambda: folder_with(f"chdb-core=={LONG_TERM}"))

if __name__ == "__main__":
    with ThreadPoolExecutor(len(FETCHES)) as pool:
        for fetched in [pool.submit(fetch) for fetch in FETCHES]:
            fetched.result()
