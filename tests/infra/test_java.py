import pytest

from statelog_infra import java
from statelog_schemas.errors import SetupError


@pytest.fixture(autouse=True)
def _bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.delenv("KAFKA_HOME", raising=False)
    monkeypatch.setattr(java, "user_cache_path", lambda *_, **__: tmp_path)


def install(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_missing_java():
    with pytest.raises(SetupError, match="Java 17 or later: install it"):
        java.find_java()


@pytest.mark.parametrize(
    ("banner", "advice"),
    [
        ('java version "1.8.0_402"', "is Java 8"),
        ('openjdk version "11.0.2"', "is Java 11"),
        ("", "does not run"),
    ],
)
def test_unfit_java(tmp_path, banner, advice):
    install(tmp_path / "java", f"echo '{banner}' >&2")
    with pytest.raises(SetupError, match=advice):
        java.find_java()


@pytest.mark.parametrize(
    ("variable", "find"), [("JAVA_HOME", java.find_java), ("KAFKA_HOME", java.kafka_jars)]
)
def test_a_wrong_home(tmp_path, monkeypatch, variable, find):
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(SetupError, match=f"{variable} .*correct it or unset it"):
        find()


def test_kafka_home_needs_no_maven(tmp_path, monkeypatch):
    (tmp_path / "libs").mkdir()
    (tmp_path / "libs" / "kafka_2.13-4.0.1.jar").touch()
    monkeypatch.setenv("KAFKA_HOME", str(tmp_path))
    assert java.kafka_jars() == tmp_path / "libs"


def test_missing_maven():
    with pytest.raises(SetupError, match="Maven: install it"):
        java.kafka_jars()


def test_a_failed_download_leaves_nothing_that_passes_for_kafka(tmp_path):
    install(tmp_path / "mvn", "/bin/mkdir jars; echo offline; exit 1")
    with pytest.raises(SetupError, match="maven.log"):
        java.kafka_jars()
    assert (tmp_path / "maven.log").read_text() == "offline\n"
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
