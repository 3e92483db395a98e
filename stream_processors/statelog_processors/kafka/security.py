"""Kafka's TLS and SASL options, from librdkafka's names to Faust's."""

import asyncio
import importlib.util
import logging
import ssl
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import faust
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError
from faust.auth import OAuthCredentials

from statelog_infra.tokens import METHOD, MSK_REGION, OIDC_OPTIONS, OIDC_SCOPE, token_source
from statelog_schemas.errors import SetupError, Unavailable

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_MECHANISMS = (*_PASSWORD_MECHANISMS, "OAUTHBEARER")
_EXTENSIONS = "sasl.oauthbearer.extensions"
_KNOWN = {
    "sasl.mechanism", "sasl.mechanisms", "sasl.username", "sasl.password",
    METHOD, MSK_REGION, *OIDC_OPTIONS, OIDC_SCOPE, _EXTENSIONS,
    "ssl.ca.location", "ssl.ca.pem", "ssl.certificate.location", "ssl.certificate.pem",
    "ssl.key.location", "ssl.key.pem", "ssl.key.password",
    "ssl.cipher.suites", "ssl.endpoint.identification.algorithm",
}  # fmt: skip
# Kerberos works only for those who build confluent-kafka themselves and install gssapi.
_KERBEROS_SERVICE = "sasl.kerberos.service.name"
# A token is fetched anew once this share of its life has passed.
_TOKEN_LIFE_SHARE = 0.5

log = logging.getLogger(__name__)


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka asks at each new connection. When a session ends, the broker closes it and a new one opens."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._fetch = token_source(options)
        pairs = (each.partition("=") for each in options.get(_EXTENSIONS, "").split(",") if each.strip())
        self._extensions = {name.strip(): value.strip() for name, _, value in pairs}
        self._token, self._renew_at = "", 0.0

    async def token(self) -> str:
        if (now := time.time()) >= self._renew_at:
            try:
                self._token, expires_at = await asyncio.to_thread(self._fetch)
                self._renew_at = now + (expires_at - now) * _TOKEN_LIFE_SHARE
            except Unavailable as outage:
                log.warning("%s", outage)
                # aiokafka tries again after this kind of error.
                raise KafkaConnectionError(str(outage)) from None
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions


def credentials(options: Mapping[str, str]) -> Any:
    """Raises SetupError for a security option that the worker cannot honour, rather than go without it."""
    given = {name for name in options if name.startswith(("ssl.", "sasl."))}
    if unknown := sorted(given - _KNOWN - {_KERBEROS_SERVICE}):
        raise SetupError(
            f"The worker cannot use the Kafka option {unknown[0]}; it takes {', '.join(sorted(_KNOWN))}."
        )
    protocol = options.get("security.protocol", "PLAINTEXT").upper()
    if protocol not in _PROTOCOLS:
        raise SetupError(f"The Kafka option security.protocol must be one of {', '.join(_PROTOCOLS)}.")
    context = _context(options) if protocol.endswith("SSL") else None
    if not protocol.startswith("SASL"):
        return faust.SSLCredentials(context) if context else None
    mechanism = options.get("sasl.mechanism", options.get("sasl.mechanisms", "GSSAPI")).upper()
    if mechanism == "GSSAPI" and importlib.util.find_spec("gssapi"):
        service = options.get(_KERBEROS_SERVICE, "kafka")
        return faust.GSSAPICredentials(kerberos_service_name=service, ssl_context=context)
    if mechanism not in _MECHANISMS:
        raise SetupError(f"The Kafka option sasl.mechanism must be one of {', '.join(_MECHANISMS)}.")
    if mechanism == "OAUTHBEARER":
        return OAuthCredentials(oauth_cb=_TokenProvider(options), ssl_context=context)
    if not {"sasl.username", "sasl.password"} <= options.keys():
        raise SetupError(f"The SASL mechanism {mechanism} needs the options sasl.username and sasl.password.")
    return faust.SASLCredentials(
        username=options["sasl.username"],
        password=options["sasl.password"],
        mechanism=mechanism,
        ssl_context=context,
    )


def _context(options: Mapping[str, str]) -> ssl.SSLContext:
    authority = options.get("ssl.ca.location")
    places: dict[str, Any] = {"cadata": options.get("ssl.ca.pem")}
    if authority and authority != "probe":
        places["capath" if Path(authority).is_dir() else "cafile"] = authority
    try:
        context = ssl.create_default_context(**places)
        # From Python 3.13 on, this would refuse authorities that our other Kafka clients accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        _load_identity(context, options)
        if ciphers := options.get("ssl.cipher.suites"):
            context.set_ciphers(ciphers)
    except OSError as error:
        raise SetupError(
            f"A certificate, key or cipher in the Kafka options cannot be used: {error}"
        ) from None
    if options.get("ssl.endpoint.identification.algorithm", "https").lower() == "none":
        context.check_hostname = False
    if options.get("enable.ssl.certificate.verification", "true").lower() == "false":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _load_identity(context: ssl.SSLContext, options: Mapping[str, str]) -> None:
    """Python takes a certificate and its key only from files, so text is in a private one for a moment."""
    with tempfile.TemporaryDirectory() as folder:
        files: dict[str, str | Path | None] = {}
        for name in ("certificate", "key"):
            files[name] = options.get(f"ssl.{name}.location")
            if text := options.get(f"ssl.{name}.pem"):
                files[name] = file = Path(folder, name)
                file.write_text(text)
        if certificate := files["certificate"]:
            context.load_cert_chain(certificate, files["key"], options.get("ssl.key.password", ""))
