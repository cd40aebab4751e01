"""The redactor's quick first test lets nothing through that its stages would mask."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnspan._text.redact import DEFAULT_KINDS, Redactor
from turnspan._text.redact.secrets import may_hold_secret

quick = Redactor(DEFAULT_KINDS)
thorough = Redactor(DEFAULT_KINDS, custom=str)  # a callable of the user's must see every text
SECRETS = [
    "password=Zq7hunter2",
    "sk-" + "Zq7" * 12,
    "Basic YW5uOlpxN3g=",
    "db:5432:shop:ann:Zq7x9w",
    "https://ann:Zq7x9w@host/",
    "密码是Zq7x9w",
    '"\\u5bc6\\u7801\\u662fZq7x9w"',
    "mysql -u ann -pZq7x9w",
    "4111 1111 1111 1111",
    "ghp_" + "Zq7" * 12,
    "hooks.slack.com/services/T0/B0/" + "Zq7" * 8,
]
PIECES = [*SECRETS, *'"\\{}[]:,=-@/ \n', "order 7", "key", "pass", "word", "\\u0070", "Zq7x9w", "é"]
PIECES += ["call_1ec68f2a8940cd86743c2e44", "\\n", "%3D"]


def test_each_kind_of_secret_gets_past_it():
    assert [secret for secret in SECRETS if quick(secret) == secret] == []


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_it_changes_no_result(text):
    assert quick(text) == thorough(text)


def test_a_replys_counts_of_tokens_are_not_read_as_labels():
    usage = '{"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens":null}}'
    assert not may_hold_secret(usage, usage.encode())


@pytest.mark.parametrize(
    "member", ['"access_tokens": 739184', '"password": 739184', '"cached_tokens": "password=739184Zq"']
)
def test_a_secret_beside_those_counts_is_masked(member):
    assert "739184" not in quick(f'{{"prompt_tokens": 900, {member}, "total_tokens": 940}}')
