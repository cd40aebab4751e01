"""OTLP over HTTP: its login, proxies and redirects, and the program's mocks that must not see it."""

import base64
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import responses
import vcr
from support import programs

import turnspan


@pytest.fixture
def server(monkeypatch):
    """Keeps each request's target and headers, and answers with each of `answers`, then with 200."""
    seen = SimpleNamespace(requests=[], answers=[], ports=set())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.requests.append((self.path, self.headers))
            seen.ports.add(self.client_address[1])
            answer = seen.answers.pop(0) if seen.answers else "200 OK\r\ncontent-length: 0"
            self.wfile.write(f"HTTP/1.1 {answer}\r\n\r\n".encode())
            self.close_connection = "Bye" in answer

        def log_message(self, *_):
            pass

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        listening.handle_error = lambda *_: None  # the exporter may hang up on a long answer
        seen.port = listening.server_port
        seen.address = f"127.0.0.1:{seen.port}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://{seen.address}/spans")
        yield seen
        turnspan.uninstrument()
        listening.shutdown()


def send():
    turnspan.tool("echo")(lambda: "hi")()
    return turnspan.flush()


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


@pytest.mark.parametrize(
    ("user", "headers", "login"),
    [("", "authorization=Bearer%20key", "Bearer key"), ("me:p%40ss@", "", basic("me:p@ss")), ("", "", None)],
)
def test_the_login_never_comes_from_netrc(server, monkeypatch, user, headers, login):
    Path("netrc").write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://{user}{server.address}/spans")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)
    server.answers = ["307 Moved\r\nlocation: /moved\r\ncontent-length: 0"]
    turnspan.instrument()

    assert send()
    assert [(path, sent["authorization"]) for path, sent in server.requests] == [
        ("/spans", login),
        ("/moved", login),
    ]


def test_a_redirect_to_another_host_does_not_get_the_key(server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=opensesame")
    server.answers = [f"308 Moved\r\nlocation: http://localhost:{server.port}/\r\ncontent-length: 0"]
    turnspan.instrument()

    assert send()
    assert [sent["x-api-key"] for _, sent in server.requests] == ["opensesame", None]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("mode", ["all", "none"])
def test_a_cassette_neither_records_nor_blocks_it(server, mode, is_first):
    with contextlib.ExitStack() as stack:
        if not is_first:
            turnspan.instrument()
        cassette = stack.enter_context(vcr.use_cassette("cassette.yaml", record_mode=mode))
        if is_first:
            turnspan.instrument()
        assert send()

    assert (len(cassette), len(server.requests), Path("cassette.yaml").exists()) == (0, 1, False)


def test_responses_does_not_count_it(server):
    turnspan.instrument()
    with responses.RequestsMock() as mock:
        assert (send(), len(mock.calls), len(server.requests)) == (True, 0, 1)


def test_a_connection_is_kept_and_opened_again_when_the_server_drops_it(server):
    server.answers = ["200 OK\r\ntransfer-encoding: chunked\r\n\r\n0", "200 Bye\r\ncontent-length: 0"]
    turnspan.instrument()

    assert [send(), send(), len(server.ports), send(), len(server.ports)] == [True, True, 1, True, 2]


def test_an_answer_that_is_cut_off_still_counts(server):
    server.answers = ["200 Bye\r\ncontent-length: 50"]
    turnspan.instrument()

    assert (send(), len(server.requests)) == (True, 1)


def test_a_warning_in_a_full_success_is_logged_once(server, caplog):
    body = '{"partialSuccess": {"errorMessage": "schema is old"}}'
    server.answers = [f"200 Bye\r\nconnection: close\r\n\r\n{body}"] * 2
    turnspan.instrument()

    assert send() and send()
    assert caplog.text.count("the backend took the traces, and warns: schema is old") == 1


@pytest.mark.parametrize("credential_provider", ["", "plain"])
def test_an_endless_answer_is_not_read_to_its_end(server, monkeypatch, tmp_path, credential_provider):
    entry_point = "[opentelemetry_otlp_credential_provider]\nplain = requests:Session"
    programs.write("plain_login-1.dist-info/entry_points.txt", entry_point)
    programs.write("plain_login-1.dist-info/METADATA", "Name: plain-login\nVersion: 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER", credential_provider)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")  # longer than `flush` waits
    server.answers = [f"200 OK\r\ncontent-length: {2**40}\r\n\r\n{' ' * (2**20 + 2**17)}"]
    turnspan.instrument()

    assert (send(), len(server.requests)) == (True, 1)


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.0/8"])
def test_a_proxy_gets_the_whole_address_and_its_own_login(server, monkeypatch, no_proxy):
    monkeypatch.setenv("HTTP_PROXY", f"http://me:pass@{server.address}")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    turnspan.instrument()

    assert send()
    [(path, sent)] = server.requests
    expected = ("/spans", None) if no_proxy else (f"http://{server.address}/spans", basic("me:pass"))
    assert (path, sent["proxy-authorization"]) == expected
