"""A transport in one file, for `Courier`: a library that no other transport knows."""

import json

from turnspan._base.steps import run_steps
from turnspan._offline.replay.responses import make_response
from turnspan._wrap.requests import http_calls
from turnspan._wrap.requests.exchanges import Exchange, trace_request
from turnspan._wrap.requests.response_body import Head


class Courier:
    def __init__(self, model):
        self._model = model

    def send(self, url, body):
        return b"".join(self._model.answer(url, json.dumps(body))[2])


PATCH_POINTS = (f"{__name__}:Courier.send",)


class CourierExchange(Exchange):
    can_add_fields = False

    def __init__(self, runtime, send, url, body):
        super().__init__(runtime, is_async=False)
        self._send, self._url, self._given = send, url, body

    def read(self):
        return http_calls.read(self._url, self._given)

    def send(self, added):
        return self._send(self._url, self._given)

    def read_reply(self, response):
        return self.reply_in(Head(200, {}), response)


@make_response.register
def _replayed(exchange: CourierExchange, recorded):
    return b"".join(recorded.content())


def install(runtime):
    original = Courier.send

    def send(courier, url, body):
        return run_steps(trace_request(CourierExchange(runtime, original.__get__(courier), url, body)))

    runtime.patches.replace(Courier, "send", send)
