"""Kafka's TLS and SASL options, from librdkafka's names to Faust's."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import faust

from statelog_schemas.errors import SetupError

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_KNOWN = {
    "sasl.mechanism", "sasl.mechanisms", "sasl.username", "sasl.password", "sasl.kerberos.service.name",
    "ssl.ca.location", "ssl.ca.pem", "ssl.certificate.location", "ssl.key.location", "ssl.key.password",
    "ssl.cipher.suites", "ssl.endpoint.identification.algorithm",
}  # fmt: skip


def credentials(options: Mapping[str, str]) -> Any:
    """Raises SetupError for a security option that the worker cannot honour, rather than go without it."""
    if unknown := sorted(
        name for name in options if name.startswith(("ssl.", "sasl.")) and name not in _KNOWN
    ):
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
    if mechanism == "GSSAPI":
        service = options.get("sasl.kerberos.service.name", "kafka")
        return faust.GSSAPICredentials(kerberos_service_name=service, ssl_context=context)
    if mechanism not in _PASSWORD_MECHANISMS:
        raise SetupError(f"The worker takes the SASL mechanisms GSSAPI, {', '.join(_PASSWORD_MECHANISMS)}.")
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
        if certificate := options.get("ssl.certificate.location"):
            context.load_cert_chain(
                certificate, options.get("ssl.key.location"), options.get("ssl.key.password", "")
            )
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
