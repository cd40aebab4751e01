"""What is masked, what is left alone, and what survives masking."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnspan._text.redact import DEFAULT_KINDS, KINDS, MASK, Redactor, is_secret_key

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
dumps = partial(json.dumps, ensure_ascii=False)
redact = Redactor(DEFAULT_KINDS)
redact_all = Redactor(KINDS)
seeded = settings(derandomize=True, max_examples=250, deadline=None, database=None)

# Put together here, so that no scanner takes this file for a leak.
TAIL = "Zq7" * 12
KEYS = [
    *(prefix + TAIL for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_")),
    *(prefix + TAIL for prefix in ("glpat-", "xoxb-", "AIza", "hf_", "gsk_", "xai-", "tvly-", "ya29.")),
    "AKIA" + "ZQ7A" * 4,
    f"eyJ{TAIL}.eyJ{TAIL}.{TAIL}",
]
BEGIN, END = (f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END"))

# A secret stands at §.
PLACES = [
    '{"api_key": "§", "n": 1}',
    'Observation: {"user": {"accessToken":"§"}} ok',
    "{'password': '§', 'n': 1}",
    "Config(client_secret='§', n=1)",
    'connect(password="§")',
    "connect(password=§, n=1)",
    "connect(password=§)",
    'os.environ["OPENAI_API_KEY"] = "§"',
    'api_key: str = "§"',
    "GET /v1?api_key=§&page=2",
    "https://maps.example/v1?key=§&page=2",
    "A=1\nDB_PASSWORD=§\nB=2",
    "A=1\r\nexport AWS_SECRET_ACCESS_KEY=§\r\nB=2",
    "API_KEY_PROD=§",
    "API_KEY_SERPER=§",
    "PGPASSWORD=§ psql -h db",
    "Server=db;Pwd=§;Database=x",
    "Host: a\r\nAuthorization: §\r\nAccept: b",
    "X-Api-Key: §",
    "curl -H 'x-api-key: §' https://a.example",
    "curl -u ada:§ https://a.example",
    '[{"name": "DB_PASSWORD", "value": "§"}]',
    "send Bearer § with it",
    "db:\n  password: §\n  port: 5432",
    "db:\n  password: |\n    §\n  port: 5432",
    "**Password:** §",
    "Your API key: §",
    "My password is § and it works.",
    "密码：§",
    "postgres://ada:§@db:5432/x",
    "redis://:§@db",
    "login --password § --verbose",
    "<password>§</password>",
    "héllo 你好 😀 token=§",
]
HARMLESS = [
    "The session starts at 9.",
    "The secret: always be kind.",
    "He was the bearer of bad news. Bearer bonds are rare. Use Bearer authentication.",
    "Basic economy has no bags. Basic Instinct is a film.",
    "Password: must be at least 8 characters",
    "Your password is incorrect. The password is case-sensitive.",
    "Authorization: required for refunds",
    "A token: the smallest unit of text",
    "The key: practice. Boarding pass: 12A",
    'name = input("Password: ") + "x"',
    "def login(password: str, token: str | None = None): ...",
    'api_key = os.environ["KEY"]; token = fetch_token(); secret=${SECRET}',
    "if password == other: pass",
    '{"max_tokens": 5, "token_count": 2, "author": "Ada", "key": "a", "password": null, "secret": false}',
    '{"password": {"type": "string"}, "log": "password=", "next": "x"}',
    "https://example.com:8080/a@b and ssh://git@example.com/x",
    "task-management-system-overview-2024 and sk-learn-is-a-python-library",
    "550e8400-e29b-41d4-a716-446655440000 " + "0123abcd" * 8,
    "PWD=/home/ada\n--- PASS: TestLogin",
    "ada@example.com 415-555-2671",
]


@pytest.mark.parametrize("key", KEYS)
def test_a_providers_key_is_masked_wherever_it_stands(key):
    for place in ("§", "Use § now.", "key\n§", "'a\\n§'", "密钥§。", "?k=§&a=1"):
        text, expected = place.replace("§", key), place.replace("§", MASK)
        assert (redact(text), redact(json.dumps(text))) == (expected, json.dumps(expected))


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_masked_and_nothing_else_is(place):
    text, expected = place.replace("§", "hunter2Zq7xK9"), place.replace("§", MASK)
    for _ in range(3):
        assert redact(text) == redact(expected) == expected
        text, expected = json.dumps({"result": text}), json.dumps({"result": expected})


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_masked_in_escaped_text_that_is_not_whole_json(place):
    text = place.replace("§", "hunter2Zq7xK9")
    for wrapped in (f"Got {dumps(text)}", repr([text]), dumps([dumps([text])])[:-1]):
        assert redact(wrapped) == wrapped.replace("hunter2Zq7xK9", MASK)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Authorization: Bearer abc\nAccept: b", "Authorization: §\nAccept: b"),
        ("Cookie: a=1; b=2\nAccept: b", "Cookie: §\nAccept: b"),
        ("use Basic YWRhOmh1bnRlcjI= here", "use Basic § here"),
        ("password: correct horse battery\nport: 1", "password: §\nport: 1"),
        ("PASSWORD=a&b;c,d!", "PASSWORD=§"),
        ("PASSWORD=Tr(ub[4)", "PASSWORD=§"),
        ("mysql://ada:p@ss#1@db/x", "mysql://ada:§@db/x"),
        ("x password='a \\' b' y", "x password='§' y"),
        ('x {"password": "a \\" b", "n": 1}', 'x {"password": "§", "n": 1}'),
        ('x {"password": "cut sho', 'x {"password": "§'),
        ('{"password": 1234, "credentials": {"a": ["}"]}}', '{"password": "§", "credentials": "§"}'),
        ('x {"password": 1234, "api_keys": ["a", "]"]}', 'x {"password": "§", "api_keys": "§"}'),
        (f"a {BEGIN}\n{TAIL}\nZq==\n{END} b", "a § b"),
        (f'x {{"k": "{BEGIN}\\n{TAIL}\\n{END}\\n"}}', 'x {"k": "§\\n"}'),
        (f"{BEGIN}\n{TAIL}\n{TAIL}\nZq7", "§"),
        (f"{BEGIN}\n{TAIL}\nZq7xK9 [cut short]", "§ [cut short]"),
        (f'["{BEGIN}\\n{TAIL}", "b"]', '["§", "b"]'),
        (f'["{BEGIN}", "{TAIL}", "{END}"]', '["§", "§", "§"]'),
    ],
)
def test_the_whole_secret_goes(text, expected):
    assert redact(text) == expected.replace("§", MASK)


@pytest.mark.parametrize("text", HARMLESS)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_secret_keys():
    secret = "api_key password Authorization accessToken X-API-Key APIKey db.passwd SECRET_KEY password2 auth"
    harmless = "max_tokens token_count session author key passenger next_page_token secret_name public_key"
    assert [key for key in secret.split() if not is_secret_key(key)] == []
    assert [key for key in harmless.split() if is_secret_key(key)] == []


@pytest.mark.parametrize(
    ("kind", "values", "others"),
    [
        ("email", ["ada.l+x@mail.example.co.uk"], ["@ada", "left-pad@1.3.0"]),
        ("phone", ["+44 20 7946 0958", "(415) 555-2671", "415-555-2671"], ["2024-05-15", "1715785200"]),
        ("national_id", ["078-05-1120", "AB 12 34 56 C", "11010519491231002X"], ["2024-05-15", "HAT136"]),
    ],
)  # fmt: skip
def test_personal_data_is_masked_on_request(kind, values, others):
    chosen = Redactor([kind])
    for value in values:
        assert chosen(f"It is {value}.") == f"It is {MASK}."
        assert chosen(json.dumps([f"a\n{value}"])) == json.dumps([f"a\n{MASK}"])
        assert redact(value) == value
    assert [chosen(other) for other in others] == others


@pytest.mark.parametrize(
    "card",
    [
        *("4111111111111111", "4111 1111 1111 1111", "5555-5555-5555-4444", "2223003122003222"),
        *("378282246310005", "3782 822463 10005", "3056 930902 5904", "6011111111111117", "4222222222222"),
        *("3566002020360505", "6200 0000 0000 0005", "6205 5000 0000 0000 004"),
    ],
)
def test_a_card_number_is_masked_by_default(card):
    places = ["§", "Pay with §.", "§ 12/31", "a,§,b", "2031 §", "card_id=§", "visa-§", "卡号§。", "?n=§&a=1"]
    for place in places:
        text, expected = place.replace("§", card), place.replace("§", MASK)
        assert (redact(text), redact(json.dumps([f"a\n{text}"]))) == (
            expected,
            json.dumps([f"a\n{expected}"]),
        )


def test_a_security_code_after_a_card_number_does_not_hide_it():
    assert redact("4111 1111 1111 1111 123") == MASK


@pytest.mark.parametrize(
    "text",
    [
        "4111111111111112",  # fails Luhn's check, which the rest pass
        *("1715785200009", "1715785200000003", "20310515100004", "2031051510000000", "9780306406156"),
        *("490154203237518", "0.4111111111111111", "4111111111111111.25", "a4111111111111111"),
        *("41111111111111110000", "order 4111111111111111", '{"id": 4111111111111111}'),
        *("userId=4111111111111111", "/v1/tracking/4111111111111111"),
    ],
)
def test_other_long_numbers_are_left_alone(text):
    assert redact(text) == text


def test_a_masked_number_becomes_a_json_string():
    text, expected = ({"card": card, "n": 1} for card in (4111111111111111, MASK))
    assert json.loads(redact_all(json.dumps(text))) == expected
    assert json.loads(json.loads(redact_all(json.dumps([json.dumps(text)])))[0]) == expected


def test_the_users_patterns():
    own = Redactor([], [re.compile(r"[A-Z]{4}\d*"), re.compile("x*"), re.compile(r'(?<="pin": )\d+')])
    assert own("a ACME12 b") == own(f"a {MASK} b") == f"a {MASK} b"
    assert own('{"pin": 12, "n": 3}') == f'{{"pin": "{MASK}", "n": 3}}'


def test_the_users_callable_runs_last_and_its_failures_are_raised():
    assert Redactor(["secrets"], custom=str.lower)("A token=Zq7") == "a token=[redacted]"
    with pytest.raises(TypeError, match="returned NoneType"):
        Redactor([], custom=lambda text: None)("a")
    with pytest.raises(ZeroDivisionError):
        Redactor([], custom=lambda text: 1 / 0)("a")


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match=r"'emails'.*secrets, email"):
        Redactor(["emails"])


PIECES = [
    *("password", "api_key", "token", "Authorization", "Cookie", "Bearer ", "Basic ", "--password ", "://"),
    *("hunter2", "a@b.cd", "4111111111111111", "415-555-2671", KEYS[0], BEGIN, END, MASK),
    *(": ", '": "', "\\n"),
    *"\"'\\:=&,;{}[]()<>/@ \né\ud83dx1",
]  # fmt: skip
awkward = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
documents = st.recursive(
    awkward | st.sampled_from([None, True, 1.5, 4111111111111111]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(PIECES) | awkward, inner, max_size=3)
        | inner.map(json.dumps)
    ),
    max_leaves=6,
)


@seeded
@given(awkward)
def test_masking_twice_changes_nothing_more(text):
    for redactor in (redact, redact_all):
        assert redactor(redactor(text)) == redactor(text)


@seeded
@given(documents, st.booleans())
def test_json_stays_json(document, escape):
    for redactor in (redact, redact_all):
        clean = redactor(json.dumps([document], ensure_ascii=escape))
        assert isinstance(json.loads(clean), list)
        assert redactor(clean) == clean


@seeded
@given(awkward, awkward, st.sampled_from(KEYS))
def test_no_surroundings_hide_a_key(before, after, key):
    assert "9Z" not in redact(f"{before} {key.replace('7', '9')} {after}")


@pytest.mark.parametrize("name", ["tau-bench-airline.jsonl", "fireact-hotpotqa.jsonl"])
def test_the_default_changes_no_public_run(name):
    if not (DATA / name).exists():
        pytest.skip(f"the public runs in ../shared/data/{name} are not here")
    runs = (DATA / name).read_text("utf-8").splitlines()
    texts = [message["content"] or "" for run in runs for message in json.loads(run)["messages"]]
    assert len(texts) > 1000
    assert [text for text in texts + runs if redact(text) != text] == []
