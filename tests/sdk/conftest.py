import pytest

import statelog


@pytest.fixture
def log(tmp_path):
    with statelog.Log(journal=tmp_path / "journal", crash_records=False) as opened:
        yield opened
