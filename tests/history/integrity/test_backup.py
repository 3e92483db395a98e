import io
import tarfile

import pytest

from statelog_history.admin.backup import MARK, back_up, restore
from statelog_schemas.errors import InvalidInput


@pytest.fixture
def archive(tmp_path):
    data = tmp_path / "data"
    (data / "keys").mkdir(parents=True)
    (data / "clickhouse/store").mkdir(parents=True)
    (data / "keys/secret.json").write_text("secret")
    (data / "keys/secret.json").chmod(0o600)
    (data / "clickhouse/table").symlink_to(data / "clickhouse/store")
    back_up(data, tmp_path / "backup.tar.gz")
    return tmp_path / "backup.tar.gz"


def test_a_restored_folder_stands_alone_and_keeps_its_key_private(archive, tmp_path):
    restore(archive, copy := tmp_path / "copy")
    assert (copy / "clickhouse/table").resolve() == copy / "clickhouse/store"
    assert [path.stat().st_mode & 0o777 for path in (archive, copy / "keys/secret.json")] == [0o600, 0o600]


def test_nothing_is_overwritten(archive, tmp_path):
    with pytest.raises(InvalidInput, match="not empty"):
        restore(archive, tmp_path / "data")
    with pytest.raises(InvalidInput, match="exists already"):
        back_up(tmp_path / "data", archive)
    with pytest.raises(InvalidInput, match="outside the data folder"):
        back_up(tmp_path / "data", tmp_path / "data/inside.tar.gz")
    with pytest.raises(InvalidInput, match="not a statelog data folder"):
        back_up(tmp_path / "absent", tmp_path / "other.tar.gz")


def archive_of(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


def test_a_damaged_or_foreign_archive_restores_nothing(archive, tmp_path):
    good = archive.read_bytes()
    wrong_checksum = good[:-8] + bytes(4) + good[-4:]
    for bad in (
        good[:-20],
        wrong_checksum,
        b"",
        b"text",
        archive_of("keys"),
        archive_of(MARK, "../../outside"),
    ):
        archive.write_bytes(bad)
        with pytest.raises(InvalidInput, match="backup"):
            restore(archive, tmp_path / "copy")
        assert {path.name for path in (tmp_path / "copy").iterdir()} <= {"lock"}
    assert not (tmp_path / "outside").exists()
