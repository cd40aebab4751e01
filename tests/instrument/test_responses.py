"""The body of a response, or any other lazy result, runs inside the agent that returned it."""

import asyncio
import io
import itertools

import django.conf
import django.http
import fastapi
import flask
import pytest
from fastapi.testclient import TestClient
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, StreamingResponse
from support.loops import ask
from support.model import Model

import turnspan

if not django.conf.settings.configured:
    django.conf.settings.configure()


def attempt():
    try:
        return turnspan.tool(lambda: "ran", name="refund")()
    except turnspan.Blocked:
        return "refused"


def body(log=None):
    try:
        yield attempt()
        yield ask(Model(" Shipped.").client(), "Where is order 7?").choices[0].message.content
    finally:
        if log is not None:
            log.append(attempt())


async def async_body():
    for chunk in body():
        yield chunk


@pytest.fixture
def answers():
    return []


@pytest.fixture
def desk(traced, answers):
    guard = turnspan.Guard(allow=["search"], check_answer=lambda answer: answers.append(answer) or True)
    return turnspan.agent(name="desk", guard=guard)


def ended(traced):
    return [s for s in traced.spans() if "react.run.turns" in s and s["gen_ai.agent.name"] == "desk"]


def through_fastapi(view):
    app = fastapi.FastAPI()
    app.get("/")(view)
    return TestClient(app).get("/").text


def through_flask(view):
    app = flask.Flask("desk")
    app.get("/")(view)
    return app.test_client().get("/").text


def through_django(view):
    async def read(response):
        return b"".join([chunk async for chunk in response])

    response = view()
    return (asyncio.run(read(response)) if response.is_async else b"".join(response)).decode()


async def async_view():
    return StreamingResponse(async_body())


VIEWS = {
    "starlette": (through_fastapi, lambda: StreamingResponse(body())),
    "starlette_async": (through_fastapi, async_view),
    "flask": (through_flask, lambda: flask.Response(body())),
    "flask_context": (through_flask, lambda: flask.Response(flask.stream_with_context(body()))),
    "flask_tuple": (through_flask, lambda: (body(), 201, {"x-desk": "1"})),
    "flask_response_tuple": (through_flask, lambda: (flask.Response(body()), 201)),
    "flask_map": (through_flask, lambda: map(str, body())),
    "django": (through_django, lambda: django.http.StreamingHttpResponse(body())),
    "django_async": (through_django, lambda: django.http.StreamingHttpResponse(async_body())),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_streamed_body_is_guarded_and_in_the_run(traced, desk, answers, name):
    serve, view = VIEWS[name]
    assert serve(desk(view)) == "refused Shipped."
    (run,) = ended(traced)
    assert (run["react.run.turns"], run.get("react.guard.unmeasured")) == (1, None)
    assert [answer.strip() for answer in answers] == ["Shipped."]


def test_server_sent_events(traced, desk):
    async def view():
        return EventSourceResponse(async_body())

    assert through_fastapi(desk(view)).split() == ["data:", "refused", "data:", "Shipped."]
    assert [run["react.run.turns"] for run in ended(traced)] == [1]


RESPONSES = [StreamingResponse, EventSourceResponse, flask.Response, django.http.StreamingHttpResponse]


@pytest.mark.parametrize("kind", RESPONSES)
def test_the_same_response_is_returned_and_dropping_it_ends_the_run(traced, desk, kind):
    made = [kind(body())]
    assert desk(lambda: made[0])() is made[0]
    assert not ended(traced)
    made.clear()
    assert len(ended(traced)) == 1


@pytest.mark.parametrize("kind", RESPONSES[2:])
@pytest.mark.parametrize("chunks_read", [0, 1])
def test_closing_ends_the_run_and_the_bodys_cleanup_is_guarded(traced, desk, kind, chunks_read):
    log = []
    response = desk(lambda: kind(body(log)))()
    chunks = response.response if kind is flask.Response else iter(response)
    assert len(list(itertools.islice(chunks, chunks_read))) == chunks_read
    response.close()
    assert (log, len(ended(traced))) == (["refused"] * chunks_read, 1)


def test_a_client_that_disconnects_ends_the_run(traced, desk):
    async def send(message):
        if message["type"] == "http.response.body":
            raise OSError

    async def serve():
        with pytest.raises(ClientDisconnect):
            await response({"type": "http", "asgi": {"spec_version": "2.4"}}, None, send)
        assert len(ended(traced)) == 1

    response = desk(lambda: StreamingResponse(async_body()))()
    asyncio.run(serve())


def test_a_body_that_fails_fails_the_run(traced, desk):
    response = desk(lambda: flask.Response(str(1 / n) for n in [0]))()
    with pytest.raises(ZeroDivisionError):
        response.get_data()
    assert [run["error.type"] for run in ended(traced)] == ["ZeroDivisionError"]


def test_a_body_with_no_turns_has_its_text_checked(traced):
    guard = turnspan.Guard(check_answer=lambda answer: answer != "a secret")
    response = turnspan.agent(lambda: flask.Response(iter(["a ", b"secret"])), guard=guard)()
    with pytest.raises(turnspan.Blocked):
        response.get_data()


def test_plain_and_file_responses_end_the_run_at_once(traced, desk):
    with flask.Flask("desk").test_request_context():
        responses = [
            PlainTextResponse("text"),
            flask.Response("text"),
            flask.send_file(io.BytesIO(b"text"), "text/plain"),
            django.http.HttpResponse("text"),
            django.http.FileResponse(io.BytesIO(b"text")),
        ]
    for response in responses:
        desk(lambda kept=response: kept)()
    assert [run.get("react.guard.unmeasured") for run in ended(traced)] == [None] * len(responses)


def test_work_put_off_until_after_the_response_is_guarded(desk):
    log = []

    def later():
        log.append(attempt())

    def injected(tasks: fastapi.BackgroundTasks):
        tasks.add_task(later)

    def on_close():
        response = flask.Response("text")
        assert response.call_on_close(later) is later
        return response

    made_outside = BackgroundTask(later)
    through_fastapi(desk(injected))
    through_fastapi(desk(lambda: StreamingResponse(body(), background=BackgroundTask(later))))
    through_fastapi(desk(lambda: PlainTextResponse("text", background=made_outside)))
    desk(on_close)().close()
    asyncio.run(made_outside())
    assert log == ["refused"] * 4 + ["ran"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.chain(body(), []),
        lambda: filter(None, body()),
        lambda: itertools.islice(body(), 5),
        lambda: itertools.starmap(str, ((chunk,) for chunk in body())),
    ],
)
def test_a_lazy_iterator_is_followed_and_keeps_its_type(traced, desk, make):
    result = desk(make)()
    assert type(result) is type(make())
    assert list(result) == ["refused", " Shipped."]
    assert len(ended(traced)) == 1


def test_a_map_goes_on_after_an_error(desk):
    numbers = desk(lambda: map(int, ["x", "2"]))()
    with pytest.raises(ValueError):
        next(numbers)
    assert list(numbers) == [2]


def test_a_run_lasts_until_all_its_generators_end_and_leading_text_is_checked_at_once(traced, desk, answers):
    _, first, second = desk(lambda: ("Shipped.", body(), body()))()
    assert [answer[0] for answer in answers] == ["Shipped."]
    list(first)
    assert not ended(traced)
    assert next(second) == "refused"
    second.close()
    assert len(ended(traced)) == 1


@pytest.mark.parametrize(
    ("make", "is_said"),
    [(lambda: enumerate(body()), True), (lambda: {"chunks": body()}, True), (lambda: iter([1]), False)],
)
def test_an_iterator_that_cannot_be_followed_is_not_silent(traced, desk, caplog, make, is_said):
    desk(make)()
    assert ("allow" in ended(traced)[0].get("react.guard.unmeasured", ())) is is_said
    assert ("read outside its run" in caplog.text) is is_said
