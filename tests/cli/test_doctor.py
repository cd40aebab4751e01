"""`turnspan doctor` against real HTTP, gRPC and TLS servers on loopback."""

import contextlib
import datetime
import ipaddress
import json
import os
import select
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import openai
import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from turnspan._offline.cli import main

SECRET = "opensesame"
PROTOCOLS = ["http/protobuf", "grpc"]


@pytest.fixture
def doctor(monkeypatch, capsys, caplog, tmp_path):
    """Gives the exit status and the output. A lower-case keyword is an OTEL_EXPORTER_OTLP_ variable."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("OTEL_", "TURNSPAN_")) or name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)

    def run(*words, **variables):
        with monkeypatch.context() as scoped:
            for name, value in variables.items():
                scoped.setenv(name if name.isupper() else f"OTEL_EXPORTER_OTLP_{name.upper()}", str(value))
            status = main(["doctor", *words])
        output = capsys.readouterr()
        assert SECRET not in output.out + output.err + caplog.text
        return status, json.loads(output.out) if words else " ".join(output.out.split())

    return run


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A PEM file with a self-signed certificate for 127.0.0.1, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=collector"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = tmp_path_factory.mktemp("tls") / "collector.pem"
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


class Collector(stubs.TraceServiceServicer):
    """Takes spans over either protocol, and keeps their trace ids."""

    def __init__(self, stack):
        self.stack, self.trace_ids = stack, []
        self.token = self.http_answer = None
        self.wants_certificate = False
        self.response = messages.ExportTraceServiceResponse()

    def take(self, request):
        self.trace_ids.append(request.resource_spans[0].scope_spans[0].spans[0].trace_id.hex())
        return self.response

    def Export(self, request, context):
        given = dict(context.invocation_metadata()).get("authorization")
        if given != self.token:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{given} is not known")
        return self.take(request)

    def answer(self, path, headers, body):
        if self.http_answer:
            return self.http_answer
        if path.partition("?")[0] != "/v1/traces":
            return 404, {}, b""
        if (given := headers["authorization"]) != self.token:
            return 401, {"Content-Type": "text/plain"}, f"{given} is not known".encode()
        return 200, {}, self.take(messages.ExportTraceServiceRequest.FromString(body)).SerializeToString()

    def serve(self, protocol, certificate=None):
        port = (self._grpc if protocol == "grpc" else self._http)(certificate)
        return f"127.0.0.1:{port}"

    def _grpc(self, certificate):
        server = grpc.server(ThreadPoolExecutor(1))
        stubs.add_TraceServiceServicer_to_server(self, server)
        if certificate:
            pem = certificate.read_bytes()
            credentials = grpc.ssl_server_credentials([(pem, pem)], pem, self.wants_certificate)
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.stack.callback(lambda: server.stop(None).wait())
        return port

    def _http(collector, certificate):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = self.rfile.read(int(self.headers["Content-Length"]))
                status, headers, body = collector.answer(self.path, self.headers, sent)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def handle(self):
                with contextlib.suppress(OSError):
                    super().handle()

            def log_message(self, *_):
                pass

        server = collector.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            if collector.wants_certificate:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        collector.stack.callback(server.shutdown)
        return server.server_port


@pytest.fixture
def collector():
    with contextlib.ExitStack() as stack:
        yield Collector(stack)


@pytest.fixture
def idle_socket():
    """Holds a port that refuses connections, until `listen` is called."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def url(held):
    return f"http://127.0.0.1:{held.getsockname()[1]}"


def test_with_no_endpoint_it_says_where_spans_go_and_changes_nothing(doctor, tmp_path):
    request = openai.OpenAI.request
    status, output = doctor(TURNSPAN_CONTENT="thought,action", TURNSPAN_GUARD="max_turns=20,allow=a+b")
    assert status == 0
    assert output.startswith("No problems. No endpoint was tested. Test span Not sent")
    assert "not installed" not in output
    assert "content * action, thought content_budget" in output
    assert "guard * max_turns=20, allow=(a, b)," in output
    assert "openai._base_client:SyncAPIClient.request patched" in output
    assert "Not sent: OTEL_EXPORTER_OTLP_ENDPOINT is not set" in output
    assert openai.OpenAI.request is request
    assert list(tmp_path.iterdir()) == []


def test_a_client_without_the_patched_method_is_a_problem(doctor, monkeypatch):
    monkeypatch.delattr(openai._base_client.AsyncAPIClient, "request")
    status, report = doctor("--json")
    assert (status, report["problems"]) == (
        1,
        ["openai._base_client:AsyncAPIClient.request could not be patched."],
    )


def test_switched_off(doctor, idle_socket):
    status, output = doctor(endpoint=url(idle_socket), OTEL_SDK_DISABLED="true")
    assert status == 0 and "switches export off" in output


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"TURNSPAN_CONTENT": "thoughts"}, "TURNSPAN_CONTENT cannot be 'thoughts'"),
        ({"TURNSPAN_SIGNING_KEY": "absent.pem"}, "cannot read the signing key"),
        ({"TURNSPAN_REDACT_PATTERNS": f"({SECRET}"}, "TURNSPAN_REDACT_PATTERNS cannot be"),
        ({"endpoint": "127.0.0.1:4318"}, "must be a URL that starts with http://"),
        ({"endpoint": "http://127.0.0.1:port"}, "The endpoint is not a host and a port"),
    ],
)
def test_a_bad_setting_is_named(doctor, variables, problem):
    status, output = doctor(**variables)
    assert status == 1 and problem in output


@pytest.mark.parametrize(
    "name", ["EXPORTER_OTLP_PROTOCOL", "TRACES_SAMPLER", "METRICS_EXPORTER", "BSP_SCHEDULE_DELAY"]
)
def test_a_value_that_a_program_would_ignore_is_a_warning(doctor, collector, name):
    endpoint = f"http://{collector.serve('http/protobuf')}"
    status, report = doctor("--json", endpoint=endpoint, **{f"OTEL_{name}": "http/json"})
    [warning] = report["warnings"]
    assert (status, len(collector.trace_ids), warning.split()[0]) == (0, 1, f"OTEL_{name}")


def test_the_console_exporter_gets_no_test_span(doctor, idle_socket):
    status, output = doctor(endpoint=url(idle_socket), OTEL_TRACES_EXPORTER="console")
    assert status == 0 and "to standard output" in output


def test_a_mistyped_variable_gets_a_warning(doctor):
    status, output = doctor(TURNSPAN_JORNAL="off")
    assert (
        status == 0
        and "TURNSPAN_JORNAL is not a setting, and is ignored. Did you mean TURNSPAN_JOURNAL" in output
    )


def test_a_missing_certificate_file_gets_a_warning(doctor):
    assert "OTEL_EXPORTER_OTLP_CERTIFICATE names no file" in doctor(certificate="absent.pem")[1]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_span_arrives_with_the_headers(doctor, collector, protocol):
    collector.token = f"Bearer {SECRET}"
    endpoint = f"http://{collector.serve(protocol)}"
    headers = f"authorization=Bearer%20{SECRET}"
    status, report = doctor("--json", endpoint=endpoint, protocol=protocol, headers=headers)
    assert (status, report["problems"], report["test_span"]["accepted"]) == (0, [], True)
    assert collector.trace_ids == [report["test_span"]["trace_id"]]
    assert report["variables"]["OTEL_EXPORTER_OTLP_HEADERS"] == "authorization=[REDACTED]"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_refused_connection(doctor, idle_socket, protocol):
    status, output = doctor(endpoint=url(idle_socket), protocol=protocol)
    assert status == 1 and f"nothing listens on port {idle_socket.getsockname()[1]}" in output


def test_a_port_that_never_answers(doctor, idle_socket, monkeypatch):
    monkeypatch.setattr("turnspan._offline.cli.doctor.diagnosis._SECONDS", 0.3)
    idle_socket.listen()
    status, output = doctor(endpoint=url(idle_socket), timeout="0.2")
    assert status == 1 and "The port is open, but the span got no answer" in output


def test_a_proxy_that_is_down(doctor, collector, idle_socket):
    status, output = doctor(
        endpoint=f"http://{collector.serve('http/protobuf')}", HTTP_PROXY=url(idle_socket)
    )
    assert status == 1 and "The proxy could not be used" in output


@pytest.mark.parametrize(("served", "sent"), [PROTOCOLS, PROTOCOLS[::-1]])
def test_wrong_port_for_the_protocol(doctor, collector, served, sent):
    status, output = doctor(endpoint=f"http://{collector.serve(served)}", protocol=sent)
    assert status == 1 and f"Set OTEL_EXPORTER_OTLP_PROTOCOL={served}," in output


@pytest.mark.parametrize(("variable", "path"), [("endpoint", "/v1/traces"), ("traces_endpoint", "")])
def test_wrong_path(doctor, collector, variable, path):
    status, output = doctor(**{variable: f"http://{collector.serve('http/protobuf')}{path}"})
    assert status == 1 and "no OTLP receiver at this path" in output


@pytest.mark.parametrize(
    ("answer", "diagnosis"),
    [
        ((200, {"Content-Type": "text/html"}, b"<html>"), "A web page answered"),
        ((308, {"Location": "/otlp"}, b""), "Permanent Redirect /otlp"),
        ((308, {"Location": "/otlp"}, b""), "Problem: The endpoint redirects"),
        ((503, {}, b""), "overloaded"),
        ((500, {"Content-Type": "text/plain"}, b"\x1b[2Jfull"), r"\x1b[2Jfull"),
        ((500, {}, b""), "1 problem. The test span was not accepted. Problem: The server answered"),
    ],
)
def test_other_answers(doctor, collector, answer, diagnosis):
    collector.http_answer = answer
    status, output = doctor(endpoint=f"http://{collector.serve('http/protobuf')}")
    assert status == 1 and diagnosis in output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_rejected_span_is_not_a_success(doctor, collector, protocol):
    collector.response.partial_success.rejected_spans = 1
    collector.response.partial_success.error_message = "no such project"
    status, output = doctor(endpoint=f"http://{collector.serve(protocol)}", protocol=protocol)
    assert status == 1 and "no such project" in output and "speaks OTLP, but rejected" in output


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_refused_credentials_are_not_echoed(doctor, collector, protocol):
    endpoint = f"http://{collector.serve(protocol)}"
    status, output = doctor(endpoint=endpoint, protocol=protocol, headers=f"authorization=Key%20{SECRET}")
    assert status == 1 and "Key [REDACTED] is not known" in output and "wants credentials" in output


@pytest.mark.parametrize("words", [(), ("--json",)])
def test_secrets_are_hidden_wherever_they_are_set(doctor, idle_socket, words):
    status, output = doctor(
        *words,
        traces_endpoint=url(idle_socket).replace("//", f"//me:{SECRET}@") + f"/v1/traces?k={SECRET}",
        headers=f"Authorization: Basic {SECRET}==,{SECRET}==",
        OTEL_RESOURCE_ATTRIBUTES=f"team=shop,api_key={SECRET}",
        metrics_endpoint=f"me:{SECRET}@127.0.0.1:4317",
        logs_client_key=f"-----BEGIN {SECRET}",
        OTEL_VENDOR_TOKEN=SECRET,
        TURNSPAN_REDACT_PATTERNS=SECRET,
    )
    assert status == 1
    assert "team=shop" in str(output) and "has a part that is not name=value" in str(output)


@pytest.mark.parametrize("protocol", PROTOCOLS)
class TestTls:
    def test_an_unknown_authority_and_its_cure(self, doctor, collector, certificate, protocol):
        endpoint = f"https://{collector.serve(protocol, certificate)}"
        status, output = doctor(endpoint=endpoint, protocol=protocol)
        assert status == 1 and "set OTEL_EXPORTER_OTLP_CERTIFICATE" in output
        assert doctor(endpoint=endpoint, protocol=protocol, certificate=certificate)[0] == 0

    def test_plain_text_to_a_tls_port(self, doctor, collector, certificate, protocol):
        status, output = doctor(
            endpoint=f"http://{collector.serve(protocol, certificate)}", protocol=protocol
        )
        assert status == 1 and "Start the endpoint with https://" in output

    def test_tls_to_a_plain_port(self, doctor, collector, protocol):
        status, output = doctor(endpoint=f"https://{collector.serve(protocol)}", protocol=protocol, timeout=2)
        assert status == 1 and "Start the endpoint with http://" in output


def test_the_insecure_variable_overrules_a_missing_scheme(doctor, collector):
    assert doctor(endpoint=collector.serve("grpc"), protocol="grpc", insecure="true")[0] == 0


def test_a_scheme_overrules_the_insecure_variable(doctor, collector):
    assert doctor(endpoint=f"http://{collector.serve('grpc')}", protocol="grpc", insecure="false")[0] == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mutual_tls(doctor, collector, certificate, protocol):
    collector.wants_certificate = True
    endpoint = f"https://{collector.serve(protocol, certificate)}"
    variables = {"endpoint": endpoint, "protocol": protocol, "certificate": certificate}
    assert doctor(**variables)[0] == 1
    assert doctor(**variables, client_certificate=certificate, client_key=certificate)[0] == 0


def test_an_authority_file_for_all_of_requests_is_pointed_out(doctor, collector, certificate):
    endpoint = f"https://{collector.serve('http/protobuf', certificate)}"
    status, output = doctor(endpoint=endpoint, REQUESTS_CA_BUNDLE=requests.certs.where())
    assert status == 1 and "REQUESTS_CA_BUNDLE is set" in output


def test_grpc_without_a_scheme_means_tls(doctor, collector):
    status, output = doctor(endpoint=collector.serve("grpc"), protocol="grpc")
    assert status == 1 and "Start the endpoint with http://" in output


def test_tls_through_a_proxys_tunnel(doctor, collector, certificate):
    address, asked = collector.serve("http/protobuf", certificate), []

    def tunnel(listener):
        with listener.accept()[0] as near, socket.create_connection(tuple(address.split(":"))) as far:
            asked.append(near.recv(4096))
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError):
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if ready is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, args=[listener], daemon=True).start()
        variables = {"HTTPS_PROXY": url(listener), "REQUESTS_CA_BUNDLE": str(certificate)}
        assert doctor(endpoint=f"https://{address}", headers="key=opensesame", **variables)[0] == 0

    assert asked[0].startswith(f"CONNECT {address} ".encode()) and b"opensesame" not in asked[0]
    assert len(collector.trace_ids) == 1
