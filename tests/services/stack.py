"""The services of collector-config/ as processes, each on a loopback address of its own."""

import contextlib
import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import requests
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from services.servers import CONFIG, INSTALLED, get, listening, need_own_network, server

OTLP_PORTS = {"grpc": 4317, "http/protobuf": 4318}
TRACE_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
_HOSTS = ("collector", "tempo", "jaeger", "prometheus")
_networks = itertools.count(1)


def shipped(name):
    return yaml.safe_load((CONFIG / name).read_text())


def row_name(series):
    return " ".join(value for _, value in sorted(series["metric"].items()))


class Stack(contextlib.ExitStack):
    """Starts each service when asked, on its shipped file with other addresses and folders."""

    def __init__(self, folder):
        super().__init__()
        need_own_network()
        self._folder = folder
        network = next(_networks)
        self.hosts = {name: f"127.0.{network}.{number}" for number, name in enumerate(_HOSTS, 1)}
        self.tempo_requests = []

    def start_collector(self, file="collector.yaml", *options):
        """Returns the process. A second Collector takes over the queue of the first."""
        folder, config = self._configure("collector", file)
        return self._start(
            [INSTALLED / "collector/out/otelcol", _config_option(folder, config), *options],
            folder,
            lambda: listening(4317, self.hosts["collector"]) and self.counted("process_uptime"),
        )

    def start_mapper(self, file, **variables):
        """A Collector on a file for another backend, which takes its addresses from the environment."""
        folder, config = self._configure("collector", file)
        command = [INSTALLED / "collector/out/otelcol", _config_option(folder, config)]
        host = self.hosts["collector"]
        self.enter_context(
            server(command, folder, lambda: listening(4318, host), COLLECTOR_HOST=host, **variables)
        )

    def start_jaeger(self):
        host = self.hosts["jaeger"]
        folder, config = self._configure("jaeger", "jaeger.yaml")
        config["extensions"]["jaeger_query"]["grpc"] = {"endpoint": f"{host}:16685"}
        command = [INSTALLED / "jaeger/jaeger", _config_option(folder, config)]
        self._start(command, folder, lambda: listening(4317, host) and listening(16686, host))

    def start_prometheus(self):
        folder = self._home("prometheus")
        for name in ("prometheus.yaml", "alerts.yaml"):
            shutil.copy(CONFIG / name, folder)
        options = [
            option.replace("=/etc/prometheus/", "=").replace("=/prometheus", "=data")
            for option in shipped("compose.yaml")["services"]["prometheus"]["command"]
        ]
        address = f"{self.hosts['prometheus']}:9090"
        command = [INSTALLED / "prometheus/prometheus", *options, f"--web.listen-address={address}"]
        self._start(command, folder, lambda: requests.get(f"http://{address}/-/ready", timeout=60).ok)

    def start_tempo_stand_in(self):
        """Keeps what the Collector sends to Tempo in `tempo_requests`."""
        self.start_receiver("tempo", self.tempo_requests.append)

    def start_receiver(self, name, receive):
        """An OTLP/gRPC server with gRPC's default limits, in the place of a backend."""

        def export(body, _context):
            receive(body)
            return b""

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        handler = grpc.method_handlers_generic_handler(TRACE_SERVICE, methods)
        receiver = grpc.server(self.enter_context(ThreadPoolExecutor(2)), [handler])
        receiver.add_insecure_port(f"{self.hosts[name]}:4317")
        receiver.start()
        self.callback(lambda: receiver.stop(None).wait())

    def variables(self, protocol):
        """What points a program at the Collector."""
        return {
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self.hosts['collector']}:{OTLP_PORTS[protocol]}",
        }

    def send(self, bodies):
        """Sends encoded trace requests to the Collector."""
        address = f"{self.hosts['collector']}:4317"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            export = channel.unary_unary(f"/{TRACE_SERVICE}/Export")
            for body in bodies:
                export(body, timeout=60)

    def counted(self, metric, **labels):
        """One of the Collector's own metrics, summed over the series with these labels."""
        page = requests.get(f"http://{self.hosts['collector']}:8888/metrics", timeout=60).text
        samples = re.findall(rf"^otelcol_{metric}(?:_seconds)?(?:_total)?(\{{.*\}})? (\S+)$", page, re.M)
        wanted = [f'{name}="{value}"' for name, value in labels.items()]
        return sum(float(value) for held, value in samples if all(label in held for label in wanted))

    def spans_in_tempo(self):
        """The ids of the spans that the stand-in has had, as often as it had them."""
        return sorted(
            span.span_id.hex()
            for body in list(self.tempo_requests)
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        )

    def spans_in_jaeger(self, service):
        return sorted(span["spanID"] for trace in self.traces(service) for span in trace)

    def traces(self, service, min_duration=None, **tags):
        """Jaeger's search, as its page asks it. Each trace is a list of spans."""
        url = f"http://{self.hosts['jaeger']}:16686/api/traces"
        found = get(url, service=service, tags=json.dumps(tags), minDuration=min_duration, limit=1500)["data"]
        return [trace["spans"] for trace in found]

    def prometheus(self, path, **parameters):
        return get(f"http://{self.hosts['prometheus']}:9090/api/v1/{path}", **parameters)["data"]

    def rows(self, query, when=None):
        """A PromQL query's values, by their label values."""
        result = self.prometheus("query", query=query, time=when)["result"]
        return {row_name(series): float(series["value"][1]) for series in result}

    def _home(self, name):
        folder = self._folder / name
        folder.mkdir(exist_ok=True)
        return folder

    def _configure(self, name, file):
        folder = self._home(name)
        text = (CONFIG / file).read_text().replace("/var/lib/otelcol", str(folder))
        hosts = self.hosts | {"0.0.0.0": self.hosts[name]}
        config = yaml.safe_load(re.sub(r"[\w.]+(?=:\d{4})", lambda host: hosts[host[0]], text))
        # Each serves its own metrics, by default on the same port of localhost.
        reader = {"pull": {"exporter": {"prometheus": {"host": self.hosts[name], "port": 8888}}}}
        config["service"]["telemetry"] = {"metrics": {"readers": [reader]}}
        return folder, config

    def _start(self, command, folder, ready):
        return self.enter_context(server(command, folder, ready))


def _config_option(folder, config):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return "--config=config.yaml"
