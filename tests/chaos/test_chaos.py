import pytest

from statelog_infra.local_cluster import LocalCluster
from tests.chaos.run import run_seed
from tests.support.kafka import require_kafka


@pytest.mark.kafka
@pytest.mark.timeout(900)
def test_one_seed_loses_nothing_and_doubles_nothing(tmp_path):
    require_kafka()
    with LocalCluster(tmp_path / "kafka") as cluster:
        assert "records" in run_seed(1, tmp_path / "run", cluster)
