"""A transport in one file, for `Courier`: a library that no other transport knows."""

import json

from turnspan._wrap.requests import exchanges, http_calls
from turnspan._wrap.requests.response_body import Head


class Courier:
    def __init__(self, model):
        self._model = model

    def send(self, url, body):
        return b"".join(self._model.answer(url, json.dumps(body))[2])


PATCH_POINTS = (f"{__name__}:Courier.send",)


def install(runtime):
    original = Courier.send

    def send(courier, url, body):
        exchange = http_calls.exchange("courier", "POST", url, lambda: (url, body))
        if exchange is None or (traced := exchanges.begin(runtime, exchange)) is None:
            return original(courier, url, body)
        with traced:
            replayed = http_calls.replayed_response(traced)
            content = original(courier, url, body) if replayed is None else b"".join(replayed.content())
        traced.finish_with_content(Head(200, {}), lambda: content)
        return content

    runtime.patches.replace(Courier, "send", send)
