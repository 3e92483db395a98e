"""Every part on a broker with logins, ACLs and a policy on new topics."""

import random
import re
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from confluent_kafka.admin import AclBinding, AclPermissionType

import statelog
from statelog_infra.admin import KafkaAdmin
from statelog_infra.reading import latest_snapshots
from statelog_infra.topics import admin_client, ensure_topics, message_limits, topic_risks
from statelog_schemas.errors import InvalidInput, SetupError
from statelog_schemas.limits import MIB
from statelog_schemas.topics import KafkaSettings
from tests.support.hosted_kafka import TOKEN_SECONDS, hosted_kafka
from tests.support.programs import eventually, free_port
from tests.support.server import Server, Service, cli
from tests.support.workers import produce

pytestmark = pytest.mark.kafka

MANUAL = Path(__file__).parents[2] / "docs/operate/kafka-security.md"
LARGE = random.Random(1).randbytes(1_500_000).hex()
AWS = {"AWS_ACCESS_KEY_ID": "TESTKEY", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with hosted_kafka(tmp_path_factory.mktemp("hosted")) as running:
        yield running


@pytest.fixture(autouse=True)
def aws_credentials(monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


def login(hosted, listener, user="admin", **changes):
    tls = {"security.protocol": "SASL_SSL", "ssl.ca.pem": hosted.authority.certificate}
    oauth = tls | {"sasl.mechanism": "OAUTHBEARER"}
    options = {
        "PASSWORD": {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(hosted.authority.file),
            "sasl.mechanism": "PLAIN",
            "sasl.username": user,
            "sasl.password": "right",
        },
        "OIDC": oauth
        | {
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.token.endpoint.url": hosted.issuer.url,
            "sasl.oauthbearer.client.id": "statelog",
            "sasl.oauthbearer.client.secret": "right",
            "sasl.oauthbearer.scope": "kafka",
            "compression.type": "none",
        },
        "MSK": oauth
        | {
            "sasl.oauthbearer.method": "msk_iam",
            "sasl.oauthbearer.aws.region": "eu-west-1",
            "compression.type": "snappy",
        },
        "MUTUAL": tls
        | {
            "security.protocol": "SSL",
            "ssl.certificate.pem": hosted.client.certificate,
            "ssl.key.pem": hosted.client.key,
            "compression.type": "zstd",
        },
    }[listener]
    changed = {name.replace("_", "."): value for name, value in changes.items()}
    return KafkaSettings(hosted.addresses[listener], f"fixed-{listener}", options | changed)


def variables(kafka):
    return {f"STATELOG_KAFKA_OPTION_{name.upper().replace('.', '_')}": v for name, v in kafka.options.items()}


def open_log(kafka, folder, **options):
    route = {"kafka": kafka.bootstrap, "kafka_prefix": kafka.prefix, "kafka_options": kafka.options}
    return statelog.Log(journal=folder / "journal", **route, **options)


def loop(log, name):
    agent = log.agent(name, initial={"text": LARGE}, resume="never")
    for _ in range(3):
        agent.record(agent.state, cause=statelog.Cause("tool_call", "search"))
    agent.end()
    assert log.flush(60), log.status()


def assert_seen_by_all(server, name):
    history = statelog.History(server.url)
    assert [alert.rule for alert in eventually(lambda: history.alerts(name))] == ["Loop"]
    history.sync()
    assert history.state(name) == {"text": LARGE}


@pytest.mark.parametrize("listener", ["OIDC", "MSK", "MUTUAL"])
def test_each_login_serves_the_sdk_the_server_the_worker_and_the_sink(hosted, tmp_path, listener):
    kafka = login(hosted, listener)
    server = Server(tmp_path, "--partitions", 2, kafka=kafka)
    server.variables = variables(kafka)
    with server, open_log(kafka, tmp_path) as log:
        loop(log, "first")
        assert_seen_by_all(server, "first")
        if listener == "OIDC":
            time.sleep(TOKEN_SECONDS + 1)  # Every session has ended by then.
            loop(log, "second")
            assert_seen_by_all(server, "second")
        assert eventually(lambda: latest_snapshots(kafka).get("first")).ended
        assert "Restarting" not in server.output.read_text()


@pytest.mark.parametrize(
    ("listener", "change", "words"),
    [
        ("PASSWORD", {"sasl_password": "wrong"}, "Invalid username or password"),
        ("OIDC", {"sasl_oauthbearer_client_secret": "wrong"}, "invalid_client"),
        ("MSK", {"sasl_oauthbearer_aws_region": "us-east-1"}, "invalid_token"),
        ("MUTUAL", {"ssl_certificate_pem": None, "ssl_key_pem": None}, "certificate"),
        ("MUTUAL", {"ssl_ca_pem": None}, "certificate verify failed"),
    ],
)
def test_a_refused_login_says_why_and_does_not_wait(hosted, tmp_path, listener, change, words):
    kafka = login(hosted, listener, **change)
    kafka = replace(kafka, options={name: value for name, value in kafka.options.items() if value})
    with pytest.raises(SetupError, match=words):
        ensure_topics(kafka)
    with open_log(kafka, tmp_path, close_timeout_seconds=0) as log:
        log.agent("a", initial={}, resume="never")
        assert words in eventually(lambda: log.status().error)
        assert log.status().pending == 1


@pytest.mark.parametrize(
    ("mechanism", "words"),
    [("GSSAPI", "SCRAM-SHA-512 or OAUTHBEARER"), ("OAUTHBEARER", "as oidc or msk_iam")],
)
def test_a_login_that_cannot_work_is_refused_with_what_would(tmp_path, mechanism, words):
    options = {"security.protocol": "SASL_SSL", "sasl.mechanism": mechanism}
    with pytest.raises(InvalidInput, match=words):
        statelog.Log(journal=tmp_path, kafka="127.0.0.1:1", kafka_options=options)


def test_topics_are_created_with_as_much_as_the_service_allows(hosted):
    def limits(prefix):
        ensure_topics(kafka := KafkaSettings(hosted.addresses["PLAINTEXT"], prefix), partitions=1)
        return set(message_limits(kafka).values())

    assert (limits("free"), limits("capped"), limits("fixed")) == ({65 * MIB}, {8 * MIB}, {1_048_588})
    with pytest.raises(SetupError, match="cleanup.policy cannot be set"):
        limits("plain")


def grant_what_the_manual_lists(kafka, all_to=None, without=None):
    bindings = []
    for who, operations, kind, names in re.findall(
        r"(?m)^\| ([A-Za-z, ]+) \| ([A-Za-z, ]+) \| (Topic|Group)s? (`.+`) \|$", MANUAL.read_text()
    ):
        for user in [all_to] if all_to else who.lower().split(", "):
            for operation in operations.split(", "):
                for name in re.findall("`statelog(.+?)`", names):
                    if name == without:
                        continue
                    bindings.append(
                        AclBinding(
                            kind.upper(), kafka.prefix + name.rstrip("*"),
                            "PREFIXED" if "*" in name else "LITERAL", f"User:{user}", "*",
                            operation.upper().replace("CONFIGS", "_CONFIGS"), AclPermissionType.ALLOW,
                        )
                    )  # fmt: skip
    admin = admin_client(kafka)
    assert [done.result() for done in admin.create_acls([*set(bindings)]).values()]


def test_the_acls_in_the_manual_are_enough(hosted, tmp_path, clickhouse_server):
    def service(command, user, *options):
        port, route = free_port(), ["--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix]
        arguments = [command, *route, "--data", tmp_path / user, "--metrics-port", port, *options]
        return Service(tmp_path, port, arguments, variables(login(hosted, "PASSWORD", user)))

    def operate(*arguments):
        route = ["--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix]
        done = cli(*arguments, *route, **variables(login(hosted, "PASSWORD", "operator")))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    kafka, agents = login(hosted, "PASSWORD"), login(hosted, "PASSWORD", "agent")
    with pytest.raises(SetupError, match="neither see the topic fixed-PASSWORD.mutations nor create it"):
        ensure_topics(agents)
    ensure_topics(kafka, partitions=2)
    grant_what_the_manual_lists(kafka)
    store = ["--clickhouse", clickhouse_server.url, "--database", "with_acls"]
    server = Server(tmp_path, *store, "--no-worker", "--no-sink", kafka=kafka)
    server.variables = variables(login(hosted, "PASSWORD", "server"))
    with ExitStack() as stack, open_log(agents, tmp_path) as log:
        parts = [
            stack.enter_context(each)
            for each in (server, service("process", "worker"), service("sink", "sink", *store))
        ]
        loop(log, "direct")
        with statelog.Log(server.url, journal=tmp_path / "other", verdict_timeout_seconds=60) as by_http:
            loop(by_http, "by-http")
            by_http.agent("direct", initial={"rival": True}, resume="never")
            by_http.agent("guarded", initial={}).guard(statelog.Cause("tool_call", "pay"), wait=True)
        assert_seen_by_all(server, "by-http")
        history = statelog.History(server.url)
        eventually(lambda: {each.rule for each in history.alerts("direct")} == {"Loop", "Divergence"})
        produce(agents, [("direct", b"not a record")])
        eventually(lambda: "neither an Avro" in operate("dead-letters"))
        assert "WARNING" in operate("doctor")
        history.erase(["direct"])
        assert latest_snapshots(kafka).keys() == {"by-http", "guarded"}
        assert KafkaAdmin(kafka).lag("workers", kafka.mutations) == 0
        assert all(part.ready() and "uthoriz" not in part.output.read_text() for part in parts)


def test_without_the_topic_of_verdicts_or_its_acls_only_guarded_calls_fail(hosted, tmp_path):
    def refusal():
        try:
            agent.guard(statelog.Cause("tool_call", "pay", input=time.time()), wait=True)
        except statelog.Denied as denial:
            return str(denial)
        return ""

    kafka, limited = (
        replace(login(hosted, "PASSWORD", user), prefix="fixed-old") for user in ("admin", "server")
    )
    ensure_topics(kafka, partitions=1)
    admin = admin_client(kafka)
    admin.delete_topics([kafka.verdicts.name])[kafka.verdicts.name].result()
    eventually(lambda: any("guarded calls get no verdict" in each for each in topic_risks(kafka)))
    grant_what_the_manual_lists(kafka, all_to="server", without=".verdicts")
    server = Server(tmp_path, kafka=kafka)
    server.variables = variables(limited)
    with server, statelog.Log(server.url, journal=tmp_path / "journal", verdict_timeout_seconds=2) as log:
        agent = log.agent("guarded", initial={})
        assert "fixed-old.verdicts does not exist" in refusal()
        ensure_topics(kafka)
        eventually(lambda: "do not let this principal read" in refusal())
        eventually(lambda: refusal() and "may not write" in server.output.read_text())
        loop(log, "looper")
        assert_seen_by_all(server, "looper")
        grant_what_the_manual_lists(kafka, all_to="server")
        eventually(lambda: not refusal())
        assert "Restarting" not in server.output.read_text()
