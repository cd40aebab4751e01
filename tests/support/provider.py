"""A model on loopback that speaks every wire format. It looks order 7 up, and then answers."""

import base64
import json
import struct
import threading
import zlib
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import wire
from support.wire import Say, sse

ANSWER, RESULT, ARGUMENTS = "It is on its way.", "order 7 has shipped", {"order": "7"}
HALVES = ANSWER[:6], ANSWER[6:]
JSON, EVENTS, LINES = "application/json", "text/event-stream", "application/x-ndjson"
AWS = "application/vnd.amazon.eventstream"


def aws_frame(kind, event):
    fields = {":event-type": kind, ":content-type": JSON, ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(event).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def gemini(acts, streams):
    def event(part, **end):
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
        candidate = {"content": {"role": "model", "parts": [part]}, "index": 0, **end}
        return {"candidates": [candidate], **({"usageMetadata": usage} if end else {})}

    if acts:
        events = [event({"functionCall": {"name": "lookup", "args": ARGUMENTS}}, finishReason="STOP")]
    elif streams:
        events = [event({"text": HALVES[0]}), event({"text": HALVES[1]}, finishReason="STOP")]
    else:
        events = [event({"text": ANSWER}, finishReason="STOP")]
    return (EVENTS, sse(events)) if streams else (JSON, events[0])


def converse(acts, streams):
    use, reason = {"toolUseId": "tooluse_1", "name": "lookup"}, "tool_use" if acts else "end_turn"
    totals = {
        "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
        "metrics": {"latencyMs": 1},
    }
    if not streams:
        block = {"toolUse": {**use, "input": ARGUMENTS}} if acts else {"text": ANSWER}
        return JSON, {
            "output": {"message": {"role": "assistant", "content": [block]}},
            "stopReason": reason,
            **totals,
        }
    at = {"contentBlockIndex": 0}
    deltas = [{"toolUse": {"input": json.dumps(ARGUMENTS)}}] if acts else [{"text": half} for half in HALVES]
    events = [
        ("messageStart", {"role": "assistant"}),
        *([("contentBlockStart", {**at, "start": {"toolUse": use}})] if acts else []),
        *[("contentBlockDelta", {**at, "delta": delta}) for delta in deltas],
        ("contentBlockStop", at),
        ("messageStop", {"stopReason": reason}),
        ("metadata", totals),
    ]
    return AWS, [aws_frame(*event) for event in events]


def ollama(acts, streams):
    def line(content, end=None, **more):
        message = {"role": "assistant", "content": content, **more}
        return {"model": "llama3.1", "message": message, "done": bool(end), **(end or {})}

    end = {"done_reason": "stop", "prompt_eval_count": 100, "eval_count": 10}
    calls = {"tool_calls": [{"function": {"name": "lookup", "arguments": ARGUMENTS}}]} if acts else {}
    if not streams:
        return JSON, line("" if acts else ANSWER, end, **calls)
    lines = [*([line("", **calls)] if acts else map(line, HALVES)), line("", end)]
    return LINES, [json.dumps(each).encode() + b"\n" for each in lines]


def cohere(acts, streams):
    usage = {kind: {"input_tokens": 100, "output_tokens": 10} for kind in ("billed_units", "tokens")}
    end = {"finish_reason": "TOOL_CALL" if acts else "COMPLETE", "usage": usage}
    function = {"name": "lookup", "arguments": json.dumps(ARGUMENTS)}
    call = {"id": "lookup_1", "type": "function", "function": function}
    if not streams:
        said = {"tool_calls": [call]} if acts else {"content": [{"type": "text", "text": ANSWER}]}
        return JSON, {"id": "1", "message": {"role": "assistant", **said}, **end}

    def piece(kind, **message):
        return {"type": kind, "index": 0, "delta": {"message": message}}

    if acts:
        middle = [
            piece("tool-call-start", tool_calls={**call, "function": {"name": "lookup", "arguments": ""}}),
            piece("tool-call-delta", tool_calls={"function": {"arguments": function["arguments"]}}),
            {"type": "tool-call-end", "index": 0},
        ]
    else:
        middle = [
            piece("content-start", content={"type": "text", "text": ""}),
            *[piece("content-delta", content={"text": half}) for half in HALVES],
            {"type": "content-end", "index": 0},
        ]
    start = {"type": "message-start", "id": "1", "delta": {"message": {"role": "assistant"}}}
    return EVENTS, sse([start, *middle, {"type": "message-end", "delta": end}], named=True)


def mistral_call():
    """Mistral streams a call in one piece, and its client takes no other way."""
    call = {"id": "lookup001", "index": 0, "function": {"name": "lookup", "arguments": json.dumps(ARGUMENTS)}}
    choice = {"index": 0, "delta": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    event = {"id": "1", "model": "mistral-large-latest", "choices": [choice], "usage": usage}
    return EVENTS, [*sse([event]), b"data: [DONE]\n\n"]


def answer(path, request):
    """The content type, and a body or a list of chunks."""
    acts, streams = RESULT not in json.dumps(request), request.get("stream") is True
    say = wire.call("lookup", **ARGUMENTS) if acts else Say(ANSWER)
    end = path.partition("?")[0].rpartition("/")[2]
    if "enerateContent" in end:
        return gemini(acts, "stream" in end)
    if end.startswith("converse"):
        return converse(acts, "stream" in end)
    if path.endswith("/api/chat"):
        return ollama(acts, request.get("stream", True))
    if path.endswith("/v2/chat"):
        return cohere(acts, streams)
    if acts and streams and request.get("model", "").startswith("mistral"):
        return mistral_call()
    if end.startswith("invoke") or end.endswith("awPredict"):
        request = {**request, "model": "claude-sonnet-4-5"}
        if end == "invoke-with-response-stream":
            events = [frame.partition(b"data: ")[2] for frame in wire.messages_stream(say, request, 1)]
            return AWS, [aws_frame("chunk", {"bytes": base64.b64encode(each).decode()}) for each in events]
        end = "messages"
    whole, streamed = wire.FORMATS[end]
    if streams:  # as most servers but OpenAI's do, it gives the usage unasked
        return EVENTS, streamed(say, {"stream_options": {"include_usage": True}, **request}, 1)
    return JSON, whole(say, request, 1)


class Provider:
    """`replies` come before the usual ones, each as (status, content type, body). With `gate`, each chunk
    after the first waits until that semaphore is released.
    """

    def __init__(self, answer=answer):
        self.requests, self.replies, self.compresses, self.gate = [], deque(), False, None
        provider = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                content = self.rfile.read(int(self.headers["content-length"]))
                provider.requests.append((self.path, content.decode(), sorted(map(str.lower, self.headers))))
                if provider.replies:
                    self.reply(*provider.replies.popleft())
                else:
                    self.reply(200, *answer(self.path, json.loads(content)))

            def reply(self, status, kind, body):
                chunks = (
                    body
                    if type(body) is list
                    else [body if type(body) is bytes else json.dumps(body).encode()]
                )
                self.send_response(status)
                self.send_header("content-type", kind)
                if provider.compresses:
                    self.send_header("content-encoding", "gzip")
                    packer = zlib.compressobj(wbits=31)
                    chunks = [packer.compress(each) + packer.flush(zlib.Z_SYNC_FLUSH) for each in chunks]
                    chunks[-1] += packer.flush()
                if type(body) is not list:
                    self.send_header("content-length", str(len(chunks[0])))
                    self.end_headers()
                    self.wfile.write(chunks[0])
                    return
                self.send_header("transfer-encoding", "chunked")
                self.end_headers()
                for position, chunk in enumerate([*chunks, b""]):
                    is_gated = provider.gate is not None and position and chunk is not None
                    if chunk is None or (is_gated and not provider.gate.acquire(timeout=20)):
                        self.close_connection = True  # the stream breaks off here
                        return
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client may hang up at any time
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
