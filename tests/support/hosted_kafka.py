"""A real broker that is set up as hosted ones are: logins of each kind, ACLs, and a policy on new topics."""

import base64
import json
import subprocess
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from statelog_infra.java import kafka_jars
from statelog_infra.local_kafka import LocalKafka
from statelog_infra.ports import reserve_port
from tests.support.kafka import NO_FSYNC, require_kafka
from tests.support.programs import require

PLUGINS = Path(__file__).with_name("broker_plugins")
USERS = ("admin", "agent", "server", "worker", "sink", "operator")
TOKEN_SECONDS = 8
LISTENERS = {"PASSWORD": "SASL_SSL", "OIDC": "SASL_SSL", "MSK": "SASL_SSL", "MUTUAL": "SSL"}
REFUSAL = {"error": "invalid_client"}
SECURITY = "org.apache.kafka.common.security"


def _base64(content):
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


class Issuer(ThreadingHTTPServer):
    """An OIDC token endpoint, for the client `statelog` with the secret `right`."""

    def __init__(self):
        self.key, self.issued = rsa.generate_private_key(65537, 2048), 0
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                form = self.rfile.read(int(self.headers["Content-Length"]))
                is_known = (
                    self.headers["Authorization"] == f"Basic {base64.b64encode(b'statelog:right').decode()}"
                )
                is_good = is_known and b"grant_type=client_credentials" in form and b"scope=kafka" in form
                answer = {"access_token": issuer.token(), "expires_in": TOKEN_SECONDS} if is_good else REFUSAL
                self.send_response(200 if is_good else 401)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def token(self):
        self.issued += 1
        now = int(time.time())
        claims = {"sub": "oidc", "aud": "kafka", "iss": "test", "iat": now, "exp": now + TOKEN_SECONDS}
        signed = ".".join(
            _base64(json.dumps(each).encode()) for each in ({"alg": "RS256", "kid": "1"}, claims)
        )
        return f"{signed}.{_base64(self.key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"

    def key_set(self):
        modulus = _base64(self.key.public_key().public_numbers().n.to_bytes(256))
        return json.dumps({"keys": [{"kty": "RSA", "kid": "1", "alg": "RS256", "n": modulus, "e": "AQAB"}]})


def _identity(folder, name):
    """A key and a certificate that signs itself, as PEM text. It has no key usage, as many in use do not."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    command = [require("openssl", install="openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return SimpleNamespace(key=key.read_text(), certificate=certificate.read_text(), file=certificate)


def _home_with_plugins(folder):
    (libs := folder / "home/libs").mkdir(parents=True)
    for jar in kafka_jars().iterdir():
        (libs / jar.name).symlink_to(jar)
    javac = require("javac", install="a JDK, such as default-jdk-headless")
    subprocess.run(
        [javac, "-proc:none", "-cp", libs / "*", "-d", folder, *PLUGINS.glob("*.java")], check=True
    )
    with zipfile.ZipFile(libs / "plugins.jar", "w") as jar:
        for compiled in folder.glob("*.class"):
            jar.write(compiled, compiled.name)
    return libs.parent


@contextmanager
def hosted_kafka(folder):
    """`addresses` has one for each listener. Anybody may do anything on PLAINTEXT."""
    require_kafka()
    broker, client = _identity(folder, "broker"), _identity(folder, "client")
    (folder / "both.pem").write_text(broker.key + broker.certificate)
    protocols = {"PLAINTEXT": "PLAINTEXT", **LISTENERS, "CONTROLLER": "PLAINTEXT"}
    ports = {name: reserve_port() for name in protocols}
    addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    listeners = [f"{name}://{address}" for name, address in addresses.items()]
    oauth = f"{SECURITY}.oauthbearer.OAuthBearer"
    passwords = " ".join(f'user_{name}="right"' for name in USERS)
    plain = f"{SECURITY}.plain.PlainLoginModule required {passwords};"
    validator = f"{oauth}ValidatorCallbackHandler"
    keys_url = (folder / "keys.json").as_uri()
    properties = {
        **NO_FSYNC,
        "listeners": ",".join(listeners),
        "advertised.listeners": ",".join(listeners[:-1]),
        "controller.quorum.voters": f"1@{addresses['CONTROLLER']}",
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "message.max.bytes": 1_048_588,
        "create.topic.policy.class.name": "HostedPolicy",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:admin;User:oidc;User:msk;User:CN=client",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "both.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": client.file,
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.password.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.password.plain.sasl.jaas.config": plain,
        "listener.name.msk.oauthbearer.sasl.jaas.config": f"{oauth}LoginModule required;",
        "listener.name.msk.oauthbearer.sasl.server.callback.handler.class": "MskValidator",
        "listener.name.oidc.oauthbearer.sasl.jaas.config": f"{oauth}LoginModule required;",
        "listener.name.oidc.oauthbearer.sasl.server.callback.handler.class": validator,
        # A session then ends with its token.
        "listener.name.oidc.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "sasl.oauthbearer.jwks.endpoint.url": keys_url,
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.expected.issuer": "test",
    }
    local = LocalKafka(folder / "kafka", ports["PLAINTEXT"], properties=properties)
    with Issuer() as issuer:
        (folder / "keys.json").write_text(issuer.key_set())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KAFKA_HOME", str(_home_with_plugins(folder)))
            patch.setenv("JAVA_TOOL_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys_url}")
            local.start()
        try:
            yield SimpleNamespace(addresses=addresses, authority=broker, client=client, issuer=issuer)
        finally:
            local.kill()
            issuer.shutdown()
