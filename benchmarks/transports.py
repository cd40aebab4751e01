"""What turnspan adds to a turn through each HTTP client, and to a request that is no model's.

The agent is that of overhead.py under `@agent`, on the stock providers, in runs of 10 turns. Here the
clients are real, and talk to a server on loopback whose time is not counted. Only the openai client's
request building is stubbed. The other request is a POST of 2 KB of JSON, outside any run, and must
make no span; through the openai client it lists the models.

Added CPU is that of all threads, less that of an untraced process in the same round. A figure is the median
over the rounds, and a range is the middle half. A range that spans zero is a cost too small to tell from
the client's own. Waiting on a socket cools the processor's caches, so compare these figures with one
another and not with those of overhead.py.
"""

import argparse
import json
import random
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

import workload
from harness import Worker, added, interleave, positive, print_machine, print_table, quartiles

CLIENTS = ("openai", "httpx", "requests", "aiohttp")
TURNS, RUNS, OTHER_REQUESTS = 10, 6, 100


class Model(BaseHTTPRequestHandler):
    """Answers a chat request with the server's next reply, and any other with an empty list."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        is_chat = self.path.endswith("/chat/completions")
        body = json.dumps(next(self.server.replies) if is_chat else {"object": "list", "data": []}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass


def turns_job(server, worker):
    def job(seed):
        rng = random.Random(seed)  # the worker makes the same runs from it
        server.replies = (turn.body for _ in range(RUNS) for turn in workload.make_script(rng, TURNS).turns)
        return worker.call("sample", turns=TURNS, runs=RUNS, seed=seed)

    return job


def compare(jobs, rounds, scale, digits):
    """The cells of a row: the untraced cost, what is added, its range, and the part in the agent's thread."""
    samples = interleave(jobs, rounds, "transports")
    traced, untraced = samples["turnspan_agent"], samples["untraced"]
    low, middle, high = quartiles(added(traced, untraced))
    bare, thread = median(sample["cpu"] for sample in untraced), median(added(traced, untraced, "thread"))
    bare, middle, low, high, thread = (
        f"{value * scale:,.{digits}f}" for value in (bare, middle, low, high, thread)
    )
    return bare, middle, f"{low} to {high}", thread


def measure(server, client, rounds):
    with ExitStack() as stack:
        options = {"script": "transports_worker.py", "arguments": [client, str(server.server_port)]}
        workers = {
            name: stack.enter_context(Worker(name, **options)) for name in ("untraced", "turnspan_agent")
        }
        turns = {name: turns_job(server, worker) for name, worker in workers.items()}
        others = {
            name: worker.job("other_requests", count=OTHER_REQUESTS) for name, worker in workers.items()
        }
        for name, worker in workers.items():
            turns[name](seed="warm")
            others[name](seed="warm")
            worker.call("freeze")
        return compare(turns, rounds, 1e3, 2), compare(others, rounds, 1e6, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS, help="measure only these")
    parser.add_argument("--rounds", type=positive, default=5, metavar="N", help="samples of each (5)")
    arguments = parser.parse_args()
    print_machine()
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        results = {client: measure(server, client, arguments.rounds) for client in arguments.clients}
        server.shutdown()
    columns = ("untraced", "added", "range", "in its thread")
    for part, heading in enumerate(("A turn, CPU ms", "A request that is no model's, CPU µs")):
        print_table((heading, *columns), *[(client, *cells[part]) for client, cells in results.items()])


if __name__ == "__main__":
    main()
