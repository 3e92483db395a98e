"""Bearer tokens for Kafka's OAUTHBEARER mechanism, where the client library cannot fetch them itself."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import urlencode

import urllib3

from statelog_schemas.errors import InvalidInput, SetupError, Unavailable

METHOD = "sasl.oauthbearer.method"
MSK_IAM, MSK_REGION = "msk_iam", "sasl.oauthbearer.aws.region"
OIDC_OPTIONS = tuple(
    f"sasl.oauthbearer.{name}" for name in ("token.endpoint.url", "client.id", "client.secret")
)
OIDC_SCOPE = "sasl.oauthbearer.scope"
NEEDS_METHOD = f"OAUTHBEARER needs the Kafka option {METHOD}, as oidc or {MSK_IAM}."
ANSWER_SECONDS_MAX = 10.0

# Fetches a new token, and returns it with the time at which it expires, in seconds since 1970.
TokenSource = Callable[[], tuple[str, float]]


def token_source(options: Mapping[str, str]) -> TokenSource:
    method = options.get(METHOD, "").lower()
    if method == MSK_IAM:
        return _msk_source(options)
    if method != "oidc":
        raise InvalidInput(NEEDS_METHOD)
    if missing := [name for name in OIDC_OPTIONS if not options.get(name)]:
        raise InvalidInput(f"OIDC needs the Kafka option {missing[0]}.")
    return partial(_fetch_oidc_token, options)


def _msk_source(options: Mapping[str, str]) -> TokenSource:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise SetupError('MSK IAM needs the msk extra: pip install ".[msk]"') from None
    if not (region := options.get(MSK_REGION)):
        raise InvalidInput(f"MSK IAM needs the Kafka option {MSK_REGION}, such as eu-west-1.")

    def sign() -> tuple[str, float]:
        try:
            token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(region)
        except Exception as error:  # Without credentials, the signer fails with an AttributeError.
            raise Unavailable(f"AWS gave no credentials to sign a token for MSK with ({error}).") from None
        return token, expiry_ms / 1000

    return sign


def _fetch_oidc_token(options: Mapping[str, str]) -> tuple[str, float]:
    """OAuth's client credentials grant, asked for as librdkafka does."""
    url, client_id, secret = (options[name] for name in OIDC_OPTIONS)
    form = {"grant_type": "client_credentials"} | (
        {"scope": options[OIDC_SCOPE]} if OIDC_SCOPE in options else {}
    )
    headers = urllib3.make_headers(basic_auth=f"{client_id}:{secret}")
    headers["Content-Type"] = "application/x-www-form-urlencoded"
    authority = {"ca_certs": options.get("https.ca.location"), "ca_cert_data": options.get("https.ca.pem")}
    try:
        with urllib3.PoolManager(timeout=ANSWER_SECONDS_MAX, retries=False, **authority) as pool:  # type: ignore[arg-type]
            response = pool.request("POST", url, body=urlencode(form), headers=headers)
        if response.status != 200:
            raise Unavailable(f"The OIDC token endpoint answered {response.status}.")
        answer = json.loads(response.data)
        return answer["access_token"], time.time() + float(answer.get("expires_in", 0))
    except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError) as error:
        raise Unavailable(f"The OIDC token endpoint gave no token ({error!r}).") from None
