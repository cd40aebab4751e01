"""Past a limit on work the rest is withheld, and no secret leaves because of it."""

import json

import pytest

from turnspan._text.redact import DEFAULT_KINDS, MASK, REST_WITHHELD, Redactor
from turnspan._text.sanitizer import Sanitizer

redact = Redactor(DEFAULT_KINDS)
SECRET = "Hb4tWq9Zc2Lp7Vx5"
COSTLY = 'auth=("' * 10_000
PROSE = "The order left the depot on Monday.\n"


def test_the_start_is_kept_and_the_rest_is_said_to_be_withheld():
    start = f"password={SECRET}\n{PROSE * 500}"
    clean = redact(f"{start}{COSTLY}\npassword={SECRET}")
    assert clean.startswith(start.replace(SECRET, MASK)[:-1100])
    assert clean.endswith(REST_WITHHELD)
    assert SECRET not in clean


@pytest.mark.parametrize(
    "place",
    [
        '<add value="§" key="ApiKey"/>',
        "echo § | docker login --password-stdin",
        "postgres://ada:§@db/shop",
        "eyJ§§§.§§§.§",
        "Paid with 4111 1111 1111 1111 at the shop.",
    ],
)
def test_a_secret_that_the_cut_would_hide_does_not_leave(place):
    line = place.replace("§", SECRET) + "\n"
    for shift in range(0, len(line), 29):
        text = " " * shift + line * (100_000 // len(line)) + COSTLY
        for clean in (redact(text), redact(json.dumps([text]))):
            assert clean.endswith(REST_WITHHELD)
            assert MASK in clean
            assert SECRET[:4] not in clean
            assert "4111" not in clean


def test_the_start_of_json_is_still_read_decoded():
    hidden = json.dumps([f"password={SECRET}", PROSE * 200, COSTLY]).replace("pass", "\\u0070ass")
    assert redact(hidden).startswith(f'["password={MASK}"')


@pytest.mark.parametrize(
    "shape", [list, lambda texts: [{"note": text} for text in texts], lambda texts: dict.fromkeys(texts, 1)]
)
def test_the_strings_of_a_structure_share_one_limit(shape):
    ordinary = [f"{number} password={SECRET}\n{PROSE * 3}" for number in range(30)]
    value = shape(ordinary + [f"{number} {COSTLY[:70]} password={SECRET}" for number in range(500)])
    for clean in (Sanitizer(redact).value(value), Sanitizer(redact).pieces([value])[0]):
        assert "too costly to redact" in str(clean)
        assert SECRET[:4] not in str(clean)
    text = Sanitizer(redact).rendered(value)
    assert REST_WITHHELD in text
    assert MASK in text
    assert SECRET[:4] not in text


def test_the_result_does_not_depend_on_what_was_redacted_before():
    value = [{"note": f"{number} {COSTLY[:700]}"} for number in range(40)]
    used = Sanitizer(redact)
    for row in value:
        used.value(row)
    assert REST_WITHHELD in used.rendered(value)
    assert used.rendered(value) == Sanitizer(redact).rendered(value)


@pytest.mark.parametrize(
    "line",
    [
        "function r§(e,t){var n=e.length,o=[];for(;n--;)o.push({key:n,ref:t.current});return{token:e,all:o}}",
        '{"id": §, "name": "Item §", "price": 4.5, "tags": ["new", "sale"], "at": 1715785200§}\n',
        "2031-05-15T10:00:00Z INFO [worker-§] GET /v1/orders/§?page=2 200 12ms user=ada max_tokens=§\n",
    ],
)
def test_ordinary_dense_text_is_kept_whole(line):
    lines = [line.replace("§", str(number)) for number in range(1500)]
    text = "".join(lines)
    for value in (text, {"page": text}, lines):
        assert Sanitizer(redact).value(value) == value


def test_a_settings_file_of_nothing_but_secrets_is_kept_whole():
    text = "".join(f"APP{number}_PASSWORD={SECRET}\n" for number in range(300))
    assert redact(text) == text.replace(SECRET, MASK)
