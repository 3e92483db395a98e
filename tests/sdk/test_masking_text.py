"""Wide masking of single values: names, free text, JSON text and patterns."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import statelog
from statelog_schemas.record.masking import DEFAULT_SECRETS, Patterns, WideMasker, WideSecrets
from statelog_schemas.state import values
from statelog_schemas.state.type_tags import MASKED

SECRET, KEY = "Zx81-hush-4417", "0123456789abcdef"
CARD = "4111 1111 1111 1111"
USUAL = WideSecrets([*DEFAULT_SECRETS, "ssn"])
ALL = WideSecrets(DEFAULT_SECRETS, patterns=Patterns(["card", "provider_key"], ["email"], KEY))

SECRET_NAMES = """stripe_api_key refreshToken OPENAI_API_KEY X-Api-Key apiKey db_password passwd newPassword
clientSecret aws_secret_access_key AWS_SESSION_TOKEN github_token token Set-Cookie Proxy-Authorization
secret webhook_secret privateKey passphrase credentials id_token db.password api_key_2 DB_PASS PGPASSWORD
API_KEY_PROD SecretString jwt pass"""
OTHER_NAMES = """max_tokens input_tokens token_count next_page_token tool_call_id sort_key keyword key tokens
nextPageToken NextToken eos_token primary_key public_key password_hint secretary author token_type PWD_HINT
idempotency_key secret_name api_key_id monkey bypass favorite_cookie continuationToken"""


def masked(value, secrets=USUAL):
    return WideMasker(secrets).state(value)


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_the_usual_spellings_are_masked(name):
    assert masked({name: SECRET}) == {name: MASKED}
    assert masked([json.dumps({name: SECRET})]) == [json.dumps({name: "[masked]"})]
    assert masked(f"Sent {name}={SECRET} today") == f"Sent {name}=[masked] today"


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_other_names_are_left_alone(name):
    state = [{name: SECRET}, json.dumps({name: SECRET}), f"{name}={SECRET}", repr({name: SECRET})]
    assert masked(state) is state


@pytest.mark.parametrize(
    "template",
    [
        "KeyError: {'user': 'ada', 'password': '%s'}",
        "Login(user='ada', db_password='%s')",
        "Settings(api_key=SecretStr('%s'))",
        'Got {"a": 1, "refreshToken": "%s", "b": ',
        'Cut off: {"password": "%s',
        'Body: "{\\"password\\": \\"%s\\", \\"n\\": 1}"',
        "curl -H 'Authorization: %s' https://example.com",
        "[('X-Auth', 'Bearer %s')]",
        "GET /search?q=tea&access_token=%s&page=2",
        "postgres://shop:%s@db.example.com/shop",
        "mysql --password %s --host db",
        "export STRIPE_SECRET_KEY=%s\nexport HOME=/root",
        "db:\n  password: %s\n  port: 5432",
        "<password>%s</password>",
        "Your API key: %s",
        "'one\\nssn: %s\\ntwo'",
        "İİİ password=%s",
        "Cookie: %s\nHost: shop",
        "- **Password:** %s",
        "**API key**: `%s`, as you asked",
        "db:\n  password: |\n    %s\n  port: 5432",
        "env:\n- name: API_KEY\n  value: %s\n- name: HOME\n  value: /root",
        "EnvVar(name='DB_PASSWORD', value='%s')",
        'Cut off: [{"name": "DB_PASSWORD", "value": "%s"}, ',
        '<input name="password" value="%s">',
        "headers=[(b'host', b'shop'), (b'x-api-key', b'%s')]",
        "Command '['psql', '--password', '%s']' returned 1",
        "curl -sS https://example.com -u admin:%s -o page",
        "CREATE USER ada WITH PASSWORD '%s';",
        "CREATE USER ada IDENTIFIED BY '%s';",
    ],
)
def test_only_the_secret_leaves_free_text(template):
    assert masked(template % SECRET) == template % "[masked]"


@pytest.mark.parametrize(
    "text",
    [
        "def login(password: str, api_key: str | None = None):",
        "client = Client(api_key=api_key, password=self.password)",
        'api_key = os.environ["API_KEY"]',
        'password = input("Your password: ")',
        "if password == other or form['password'] == other: pass",
        "if settings['PASSWORD']:\n    user, password = parse_auth(url)",
        "connect(password=request.url.password, cookies: Jar | None)",
        "api_key: ${API_KEY}\npassword: $DB_PASSWORD",
        '{"token": "Hello", "logprob": -0.1, "is_secret": true, "password": null}',
        "The bearer instrument has no password. The key: be kind.",
        "PWD=/home/ada/work https://example.com:8080/a@b",
        "http://[::1]:80/@ada ssh://git@example.com https://example.com/?design=1234567890123456",
        '{"required": ["password", "address_line_1"], "name": "password", "type": "string"}',
        "fields = ('api_key', 'client_id'); run(['login', '--password', '--verbose'])",
        "curl -u $USER:$PASSWORD x; docker run -u 1000:1000 shop",
        """option("--password", "password"); add_row("--password", "The password to use")""",
        'print("Wrong password ", name)',
    ],
)
def test_code_and_prose_stay(text):
    assert masked(text) is text


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("postgres://shop:%s@db/shop", "Zx81/hush+4417"),
        ("git clone https://%s@example.com/shop.git", "0f3a" * 10),
        ("https://example.com/a.pdf?X-Amz-Signature=%s&X-Amz-Expires=60", "0f3a" * 16),
        ("https://example.com/a.pdf?sv=2024&sig=%s", "Zx81%2Bhush%2F4417%3D"),
    ],
)
def test_a_secret_in_a_url(template, secret):
    assert masked(template % secret) == template % "[masked]"


@pytest.mark.parametrize(
    "shape",
    [
        lambda it: [{"name": "DB_PASSWORD", "value": it}, {"name": "HOME", "value": "/root"}],
        lambda it: {"value": it, "type": "textbox", "name": "Password"},
        lambda it: {"Key": "api_key", "Value": it},
        lambda it: [["Host", "shop"], ["Authorization", it]],
        lambda it: ["psql", "--password", it, "--host", "db"],
    ],
)
def test_a_secret_whose_name_stands_beside_it(shape):
    assert masked([shape(SECRET), f"{SECRET} is wrong"]) == [shape(MASKED), "[masked] is wrong"]
    assert masked(json.dumps(shape(SECRET), indent=1)) == json.dumps(shape("[masked]"), indent=1)


def test_a_value_is_masked_once_a_secrets_name_comes_to_stand_beside_it():
    before = {"field": {"name": "city", "value": "4417"}, "command": ["psql", "4418"]}
    after = {"field": {"name": "password", "value": "4417"}, "command": ["psql", "--password", "4418"]}
    assert WideMasker(USUAL).state(after, before, masked(before)) == masked(after) != after


def test_a_urls_password_is_struck_as_it_was_decoded():
    assert masked(["redis://:hush%404417@db", "No: hush@4417"]) == ["redis://:[masked]@db", "No: [masked]"]


def test_json_text_changes_only_where_it_is_masked():
    template = '{ "n":1.50,\n\t"caf\\u00e9" : [1e3, {"pass\\u0077ord"\n: %s}], "inner": "{\\"ssn\\": %s}" }'
    for value in ('"a\\"b"', "12345", '{"a": ["}", 1]}'):
        assert masked(template % (value, 7)) == template % ('"[masked]"', '\\"[masked]\\"')


def test_a_secret_object_keeps_its_shape():
    state = {"credentials": {"user": "ada-lovelace", "pin": 4417, "ok": True}, "note": "For ada-lovelace."}
    assert masked(state) == {**state, "credentials": {"user": MASKED, "pin": MASKED, "ok": True}}


def test_a_value_is_struck_however_it_is_quoted():
    secret = "pä\"ss' w\\rd"
    quotes = [
        secret,
        repr(secret),
        json.dumps({"said": secret}),
        "p%C3%A4%22ss%27%20w%5Crd",
        f"\ud800{secret}",
        repr(secret.encode()),
    ]
    state = values.encode({"before": quotes, "set": {secret}, "db_password": secret})
    assert values.decode(masked(state)) == {
        "before": [
            "[masked]",
            "'[masked]'",
            '{"said": "[masked]"}',
            "[masked]",
            "\ud800[masked]",
            "b'[masked]'",
        ],
        "set": {"[masked]"},
        "db_password": statelog.Masked(),
    }


def test_common_words_are_not_struck():
    state = {"password": {"type": "string"}, "secret": "winter", "said": "A string of winters. In winter."}
    assert masked(state)["said"] == "A string of winters. In [masked]."


def test_names_can_be_exempt_and_the_usual_ones_turned_off():
    state = {"share_token": SECRET}
    assert masked(state, WideSecrets((), exempt=["Share_Token"])) is state
    assert masked(state, WideSecrets((), usual=False)) is state


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Pay with {CARD} 12/29.", "Pay with [masked card] 12/29."),
        ("3782-822463-10005, 5555555555554444", "[masked card], [masked card]"),
        ("Order 4111111111111112 at 1750000000000000, 0.4111111111111111", None),
        ("Use sk-proj-" + "aB3" * 9 + ".", "Use [masked provider_key]."),
        (CARD.replace(" ", "\u00a0"), "[masked card]"),
        ("slt_" + "0f3a" * 12, "[masked provider_key]"),
        ("hooks.slack.com/services/T01/B02/Zx81hush", "hooks.slack.com/services/[masked provider_key]"),
        ("AKIA" + "A1" * 8, "[masked provider_key]"),
        (
            "a\n-----BEGIN EC PRIVATE KEY-----\nAAAA\n-----END EC PRIVATE KEY-----\nb",
            "a\n[masked provider_key]\nb",
        ),
        ("The task-Force-of-a-very-long-name and sk-learn-is-a-library-for-models, @ada, a@b", None),
    ],
)
def test_patterns(text, expected):
    assert masked(text, ALL) == (expected or text)


def test_a_pseudonym_depends_only_on_the_value_and_the_key():
    name = statelog.pseudonym("email", "ada@example.com", KEY)
    state = {"ADA@example.com": "请联系Ada@Example.com.", "json": json.dumps(["x\nada@example.com"])}
    assert masked(state, ALL) == {name: f"请联系{name}.", "json": json.dumps([f"x\n{name}"])}
    assert masked("/find?q=to%20Ada%40example.com&n=1", ALL) == f"/find?q=to%20{name}&n=1"
    # The first 80 bits of HMAC-SHA256("email:ada@example.com"), in base 32, as openssl computes them.
    assert name == "[email:ce5ebrs5c2ow3pgg]"
    assert statelog.pseudonym("email", "ada@example.com", KEY + "0") != name
    assert statelog.pseudonym("card", CARD, KEY) == statelog.pseudonym("card", CARD.replace(" ", ""), KEY)


def test_keys_that_are_masked_alike_stay_apart():
    secrets = WideSecrets((), patterns=Patterns(["email"]))
    state = {"b@example.com": 2, "a@example.com": 1}
    assert masked(state, secrets) == {"[masked email] 2": 2, "[masked email]": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": ["e-mail"]}, "no pattern 'e-mail'"),
        ({"pseudonyms": ["email"]}, "need a key"),
        ({"pseudonyms": ["email"], "pseudonym_key": "short"}, "at least 16 bytes"),
        ({"mask": ["email"], "pseudonym_key": KEY}, "no pattern whose matches"),
        ({"mask": ["email"], "wide_masking": False}, "need wide masking"),
        ({"not_secrets": ["/a/b"]}, "key name"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(statelog.InvalidInput, match=message):
        statelog.Log(journal=tmp_path, **options)


HOSTILE = """password= password=" password:\\" token=a( "token":[ 'password':{ key a@ a. @a. 4111 sk- eyJ
://a: \\ [masked] <password> --password token='a' [ " \\"password\\":\\" token=/
('password', "--password", password:` ://a:a/ %2B%40 ?sig= ://1"""


@pytest.mark.parametrize(
    "piece",
    [
        *HOSTILE.split(),
        " ",
        "bearer a",
        "4 ",
        "password=None ",
        "-----BEGIN PRIVATE KEY-----",
        "curl ",
        "token: |\n ",
    ],
)
def test_hostile_text_is_read_in_linear_time(piece):
    """A search that is quadratic in so many characters would run into the suite's time limit."""
    text = piece * (250_000 // len(piece))
    result = masked([text, f"password={SECRET}"], ALL)
    assert result[1] == "password=[masked]"


PIECES = st.sampled_from(
    [
        f" {SECRET} ",
        CARD,
        "ada@example.com",
        "password",
        "token",
        "=",
        ": ",
        '"',
        "'",
        "\\",
        " ",
        "\n",
        "{",
        "]",
        "é",
    ]
)
TEXTS = st.lists(PIECES, max_size=8).map("".join)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3) | inner.map(json.dumps)
    ),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(VALUES)
def test_json_text_stays_json_and_masking_again_changes_nothing(value):
    text = json.dumps([value, {"db_password": SECRET}])
    once = masked(text, ALL)
    assert len(json.loads(once)) == 2
    assert SECRET not in once
    assert masked(once, ALL) == once
