"""Makes every confluent-kafka client, so that each takes the same options and says the same of mistakes."""

import logging
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from statelog_infra.tokens import METHOD, MSK_IAM, MSK_REGION, NEEDS_METHOD, token_source
from statelog_schemas.errors import InvalidInput
from statelog_schemas.topics import KafkaSettings

T = TypeVar("T")
Config = Mapping[str, Any]

# What a broker, TLS and an OIDC endpoint say when they refuse. The codes also cover passing troubles.
_REFUSAL = re.compile(
    "SASL authentication error|certificate verify failed|alert [a-z ]*(certificate|unknown ca)"
    "|invalid_client|invalid_scope|unauthorized_client|access_denied"
)
# Without any of these, librdkafka would wait for ever for a token.
_TOKEN_OPTIONS = {METHOD, "oauth_cb", "enable.sasl.oauthbearer.unsecure.jwt"}

log = logging.getLogger("statelog.kafka")


class ConnectionErrors:
    """Give it to a client as its `error_cb`. A request that times out does not say why, and this does."""

    def __init__(self) -> None:
        self.all_down = False
        self._errors: deque[KafkaError] = deque(maxlen=32)

    def __call__(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self.all_down = True
        else:
            self._errors.append(error)

    def clear(self) -> None:
        """Call after a success, and no sooner: a client reports an error once, however long it lasts."""
        self._errors.clear()

    @property
    def reason(self) -> str | None:
        return self.refusal or next((error.str() for error in reversed(list(self._errors))), None)

    @property
    def refusal(self) -> str | None:
        """Why credentials or a certificate were turned down, which no waiting will mend."""
        for error in list(self._errors):
            if _REFUSAL.search(error.str()):
                return error.str()
        return None


def admin_client(settings: KafkaSettings, defaults: Config | None = None) -> AdminClient:
    """An admin client that keeps connection errors off stderr; its calls report them."""
    quiet = {"reconnect.backoff.max.ms": 500, "log_level": 0}
    return _made(AdminClient, {**quiet, **(defaults or {}), **settings.client_config()})


def new_producer(settings: KafkaSettings, defaults: Config) -> Producer:
    return _made(Producer, {**defaults, **settings.producer_config()})


def new_consumer(settings: KafkaSettings, group: str, overrides: Config) -> Consumer:
    return _made(Consumer, {**settings.consumer_config(group), **overrides})


def _made(kind: Callable[..., T], config: dict[str, Any]) -> T:
    mechanism = str(config.get("sasl.mechanism", config.get("sasl.mechanisms"))).upper()
    if mechanism == "OAUTHBEARER" and not _TOKEN_OPTIONS & config.keys():
        raise InvalidInput(NEEDS_METHOD)
    if str(config.get(METHOD, "")).lower() == MSK_IAM:
        fetch_token = token_source(config)
        del config[METHOD], config[MSK_REGION]
        config["oauth_cb"] = lambda _: fetch_token()
    try:
        return kind(config, logger=log)
    except KafkaException as error:
        reason = error.args[0].str()
        if "GSSAPI" in reason:
            reason = "set sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER."
            reason += " Kerberos (GSSAPI) is not in confluent-kafka's wheel."
        raise InvalidInput(f"A Kafka option is wrong: {reason}") from None
