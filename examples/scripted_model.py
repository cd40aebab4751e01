"""A stand-in for a model, on loopback, so that the example runs with no key and no network."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

# For each order that a customer may ask about: what the model says at each turn, and the tool that it calls.
SCRIPTS = {
    "1042": [
        ("I need to see the order first.", "find_order"),
        ("It was delivered damaged, so I will refund it.", "refund"),
        ("I am sorry about the teapot. I have refunded the full $34.50.", None),
    ],
    "9999": [
        ("I need to see the order first.", "find_order"),
        ("I cannot find it, but the customer seems sure.", "refund"),
        ("Your order has been refunded.", None),
    ],
}


def completion(request):
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    order = "9999" if "9999" in request["messages"][1]["content"] else "1042"
    text, tool = SCRIPTS[order][turn]
    message = {"role": "assistant", "content": text}
    if tool:
        function = {"name": tool, "arguments": json.dumps({"order_id": order})}
        message["tool_calls"] = [{"id": f"call_{turn}", "type": "function", "function": function}]
    read, written = len(json.dumps(request)) // 4, len(json.dumps(message)) // 4
    return {
        "id": f"scripted-{turn}",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "finish_reason": "tool_calls" if tool else "stop", "message": message}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(completion(request)).encode())

    def log_message(self, *_):
        pass


def serve():
    """Starts the server, and returns its base URL."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
