"""Finds Java and Apache Kafka's jars."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from statelog_schemas.errors import SetupError

JAVA_VERSION_MIN = 17
POM = Path(__file__).with_name("pom.xml")
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def find_java() -> str:
    """Return the `java` of JAVA_HOME, or else of PATH, if it is new enough for Kafka."""
    needs = f"A local Kafka needs Java {JAVA_VERSION_MIN} or later"
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=Path(home, "bin") if home else None)
    if java is None and home:
        raise SetupError(f"{needs}, but JAVA_HOME ({home}) has no bin/java: correct it or unset it.")
    if java is None:
        raise SetupError(f"{needs}: install it (on Debian, `apt install default-jre-headless`).")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    # Java 8 calls itself 1.8.
    version = re.search(r'version "(?:1\.)?(\d+)', banner)
    if version is None:
        raise SetupError(f"{needs}, but {java} does not run: install Java and set JAVA_HOME to it.")
    if int(version[1]) < JAVA_VERSION_MIN:
        raise SetupError(f"{needs}, but {java} is Java {version[1]}: set JAVA_HOME to a newer one.")
    return os.path.abspath(java)


def kafka_jars() -> Path:
    """Return the folder of Kafka's jars. Without KAFKA_HOME, the first call downloads them with Maven."""
    if home := os.environ.get("KAFKA_HOME"):
        jars = Path(home, "libs").resolve()
        if not any(jars.glob("kafka_2.13-4.*.jar")):
            raise SetupError(f"KAFKA_HOME ({home}) holds no Apache Kafka 4.x: correct it or unset it.")
        return jars
    cache = user_cache_path("statelog", ensure_exists=True)
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    with FileLock(cache / "kafka.lock"):
        if not jars.exists():
            _download(jars)
    return jars


def _download(jars: Path) -> None:
    maven = shutil.which("mvn")
    if maven is None:
        raise SetupError(
            "A local Kafka is downloaded with Maven: install it (on Debian, `apt install maven`), "
            "or set KAFKA_HOME to an unpacked Apache Kafka 4.x."
        )
    log = jars.with_name("maven.log")
    # The folder appears whole or not at all, so an interrupted download is simply done again.
    with tempfile.TemporaryDirectory(dir=jars.parent) as work, log.open("wb") as output:
        shutil.copy(POM, work)
        command = [maven, "-B", COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        if subprocess.run(command, cwd=work, stdout=output, stderr=output).returncode:
            raise SetupError(
                f"Maven could not download Kafka (see {log}): check the network, "
                "or set KAFKA_HOME to an unpacked Apache Kafka 4.x."
            )
        Path(work, "jars").rename(jars)
