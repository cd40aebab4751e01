"""Tools on real MCP servers: traced, guarded and replayed. These pass on mcp 1 and on mcp 2."""

import asyncio
import contextvars
import json
import sys
from pathlib import Path

import mcp
import pytest
from mcp import stdio_client, types
from mcp.client.sse import sse_client
from opentelemetry import baggage
from opentelemetry import context as otel_context
from support import mcp_shop, programs
from support.loops import native_loop, offer, opening
from support.mcp_shop import IS_MCP_1, SECRET, McpError, connected, serving, shop, wire
from support.model import Model
from support.wire import Say, call
from testing.test_replay import failure, recording

import turnspan
from turnspan import Guard
from turnspan.testing import replay

TOOLS = ("lookup", "stock", "refund", "sign_in", "photo", "audit")
needs_mcp_2 = pytest.mark.skipif(IS_MCP_1, reason="mcp 1 has no Client")


@pytest.fixture(scope="module")
def server():
    ran = []
    with serving(shop(ran).streamable_http_app()) as url:
        yield f"{url}/mcp", ran


@pytest.fixture
def url(server):
    return server[0]


@pytest.fixture
def ran(server):
    server[1].clear()
    return server[1]


async def directly(session, name, arguments):
    return await session.call_tool(name.removeprefix("shop__"), arguments)


async def loop(model, session, execute=directly, prefix="", apart=False):
    """Returns what each call gave. With `apart`, the model is called from a task of its own."""
    client, messages, got = model.async_client(), opening(), []
    tools = offer(*(prefix + name for name in TOOLS))
    while True:
        asking = client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools)
        reply = await (asyncio.create_task(asking, context=contextvars.Context()) if apart else asking)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return got
        for asked in reversed(message.tool_calls):
            try:
                result = await execute(session, asked.function.name, json.loads(asked.function.arguments))
                text = result if isinstance(result, str) else getattr(result.content[0], "text", "a photo")
            except McpError as error:
                result, text = error, str(error)
            got.append(result)
            messages.append({"role": "tool", "tool_call_id": asked.id, "content": text})


def solve(transport, *replies, guard=None, connect=connected, **options):
    async def main():
        async with connect(transport) as session:
            agent = loop if guard is None else turnspan.agent(loop, guard=guard)
            try:
                return await agent(Model(*replies, "Done."), session, **options)
            except turnspan.Blocked as refusal:
                return refusal

    return asyncio.run(main())


def test_a_call_over_http_is_the_action_with_its_time_and_server(traced, url, ran):
    (result,) = solve(url, call("lookup", order="7"))

    spans = traced.spans()
    (tool,) = spans.tools
    assert result.content[0].text == tool["gen_ai.tool.call.result"] == "order 7 has shipped"
    assert [span.name for span in spans if span.role is None] == []
    assert (tool.name, tool.parent, tool["react.inferred"]) == ("execute_tool lookup", spans.turns[0], False)
    assert (tool.end - tool.start >= 2e7, tool.failed, spans.turns[0].flags) == (True, False, set())
    assert (tool["mcp.method.name"], tool["service.peer.name"]) == ("tools/call", "shop")
    assert (tool["network.transport"], tool["network.protocol.name"]) == ("tcp", "http")
    assert url == f"http://{tool['server.address']}:{tool['server.port']}/mcp"
    assert tool["mcp.session.id"] and tool["mcp.protocol.version"].startswith("202")
    assert ran[0][1]["traceparent"].startswith(f"00-{tool.trace_id}-{tool.span_id}-")


def test_a_server_over_stdio_works_in_the_callers_trace(traced, receiver):
    environment = {**receiver.environment, "PYTHONPATH": str(Path(mcp.__file__).parents[1])}
    command = mcp.StdioServerParameters(
        command=sys.executable, args=["-P", mcp_shop.__file__], env=environment
    )

    solve(stdio_client(command, errlog=sys.__stderr__), call("audit", order="7"))

    outer, inner = traced.spans().tools
    assert (outer["network.transport"], outer["service.peer.name"]) == ("pipe", "shop")
    assert "server.address" not in outer
    assert (inner.name, inner.parent) == ("execute_tool read_ledger", outer)


def test_the_older_http_transport_names_its_server(traced):
    with serving(shop([]).sse_app()) as url:
        solve(sse_client(f"{url}/sse"), call("audit", order="7"))

    outer, inner = traced.spans().tools
    assert (f"http://{outer['server.address']}:{outer['server.port']}", inner.parent) == (url, outer)


def test_errors_are_typed_by_the_conventions_and_redacted(traced, url):
    _, error = solve(url, call("refund", order="secret"), call("sign_in", order="secret"))

    refund, sign_in = traced.spans().tools
    assert SECRET in str(error) and SECRET.encode() not in traced.exported_bytes()
    assert (refund.failed, refund["error.type"]) == (True, "tool_error")
    assert (sign_in.failed, sign_in["error.type"], sign_in["rpc.response.status_code"]) == (
        True,
        "-32042",
        "-32042",
    )


@pytest.mark.parametrize("apart", [False, True])
def test_prefixed_names_claim_their_own_actions(traced, url, apart):
    both = Say(calls=[("a", "shop__lookup", {"order": "7"}), ("b", "shop__stock", {"order": "7"})])

    solve(url, both, prefix="shop__", apart=apart)

    spans = traced.spans()
    claimed = [(tool.name, tool["gen_ai.tool.call.id"], tool.parent) for tool in spans.tools]
    assert claimed == [
        ("execute_tool stock", "b", spans.turns[0]),
        ("execute_tool lookup", "a", spans.turns[0]),
    ]
    assert spans.turns[0].flags == set()


@pytest.mark.parametrize("way", ["tool", "prefixed tool", "dispatcher", "target", "target, then settings"])
def test_a_wrapper_round_the_call_makes_no_second_action(traced, url, ran, way):
    prefix, execute = "shop__" if way == "prefixed tool" else "", directly
    if way.endswith("tool"):
        execute = turnspan.tool(directly, name=f"{prefix}refund")
    elif way == "dispatcher":

        async def execute(session, name, arguments):
            @turnspan.tool
            async def dispatch(name, arguments):
                return (await session.call_tool(name, arguments)).content[0].text

            return await dispatch(name, arguments)
    else:
        turnspan.instrument(tool="mcp.client.session:ClientSession.call_tool")
        if way != "target":
            turnspan.instrument(idle_timeout=50)

    solve(
        url,
        call(f"{prefix}refund", order="7"),
        execute=execute,
        prefix=prefix,
        guard=Guard(rate_limit=(1, 60)),
    )

    (tool,) = traced.spans().tools
    assert (tool["error.type"], tool["gen_ai.tool.call.result"]) == ("tool_error", "too late")
    assert (tool["service.peer.name"], len(ran)) == ("shop", 1)


def test_meta_and_arguments_stay_the_programs_and_no_baggage_is_added(url, ran):
    meta, arguments = {"tenant": "a"}, {"order": "7"}

    async def main():
        otel_context.attach(baggage.set_baggage("user.id", "ada"))
        async with connected(url) as session:
            return await session.call_tool(name="lookup", arguments=arguments, meta=meta)

    untraced = asyncio.run(main())
    with recording():  # a journal, and no exporter
        assert asyncio.run(turnspan.agent(main)()) == untraced

    (_, before), (_, after) = ran
    assert after.pop("traceparent").endswith("-01")
    assert (after, after["tenant"]) == (before, "a")
    assert (meta, arguments) == ({"tenant": "a"}, {"order": "7"})


def test_a_refusal_comes_back_as_an_error_result(traced, url, ran):
    guard = Guard(allow=["shop__lookup", "stock"], on_block="return")
    calls = [call(f"shop__{name}", order="7") for name in ("refund", "lookup", "stock")]

    refused, *_ = solve(url, *calls, guard=guard, prefix="shop__")

    assert (type(refused), wire(refused)["isError"]) == (types.CallToolResult, True)
    assert "refund is not on the list" in refused.content[0].text
    assert [name for name, _ in ran] == ["lookup", "stock"]
    assert traced.spans().tools[0]["react.guard.rule"] == "allow"


@pytest.mark.parametrize(
    "execute", [directly, turnspan.tool(directly, name="shop__refund")], ids=["bare", "wrapped"]
)
def test_approval_goes_by_the_servers_name_too(traced, url, ran, execute):
    guard = Guard(risky=["refund"], approve=lambda name, arguments: False)

    refusal = solve(url, call("shop__refund", order="7"), guard=guard, prefix="shop__", execute=execute)

    assert (refusal.rule, ran) == ("approve", [])


def test_a_guard_cuts_a_slow_call_short(traced, url):
    (result,) = solve(url, call("lookup", order="7"), guard=Guard(tool_timeout=0.01, on_block="return"))

    assert (wire(result)["isError"], traced.spans().tools[0]["error.type"]) == (True, "TimeoutError")


def test_a_model_call_on_the_server_is_in_the_callers_trace(traced):
    server = shop([])

    @server.tool()
    async def ask(order: str) -> str:
        await Model("Soon.").async_client().chat.completions.create(model="gpt-4o", messages=opening(order))
        return "asked"

    with serving(server.streamable_http_app()) as url:
        solve(f"{url}/mcp", call("ask", order="When does 7 come?"))

    spans = traced.final_spans()
    assert [run.parent for run in spans.runs] == [None, *spans.tools]


@pytest.mark.parametrize("prefix", ["", "shop__"])
def test_a_replay_gives_equal_results_and_runs_no_tool(url, ran, prefix):
    calls = [call(prefix + name, order="7") for name in ("lookup", "stock", "refund", "audit", "sign_in")]
    options = {"prefix": prefix, "guard": Guard(allow=set(TOOLS) - {"audit"}, on_block="return")}
    with recording():
        *results, error = solve(url, *calls, **options)
    ran.clear()

    with replay("last"):
        *again, error_again = solve(url, **options)

    assert (again, wire(again[1])["structuredContent"], ran) == (results, {"left": 3}, [])
    assert (type(error_again), error_again.error, str(error_again)) == (type(error), error.error, str(error))


def test_a_replay_says_that_it_has_no_image(url):
    with recording():
        solve(url, call("photo", order="7"))

    assert "gave base64 data" in failure(lambda: solve(url), kind=ValueError)


def test_other_tools_still_count_as_unwrapped():
    with recording():
        native_loop(Model(call("lookup", order="7"), "Done.").client())

    assert "lookup is not wrapped" in failure(lambda: native_loop(Model().client()), kind=ValueError)


@needs_mcp_2
def test_the_client_of_mcp_2_is_traced_once_and_replayed(traced, url, ran):
    with recording():
        results = solve(url, call("lookup", order="7"), connect=mcp.Client, guard=Guard(rate_limit=(1, 60)))
    (tool,) = traced.spans().tools

    with replay("last"):
        assert solve(url, connect=mcp.Client, guard=Guard(rate_limit=(1, 60))) == results

    assert (tool["server.address"], tool["service.peer.name"], len(ran)) == ("127.0.0.1", "shop", 1)
    assert tool.span_id in ran[0][1]["traceparent"]


def test_mcp_is_patched_only_once_imported_and_put_back():
    script = """
        import sys, turnspan
        turnspan.instrument()
        assert "mcp" not in sys.modules
        from mcp import ClientSession
        assert hasattr(ClientSession.call_tool, "__wrapped__")
        turnspan.uninstrument()
        assert not hasattr(ClientSession.call_tool, "__wrapped__")
    """
    done = programs.python(programs.write("program.py", script))

    assert done.returncode == 0, done.stderr


@needs_mcp_2
def test_the_rounds_of_a_call_that_needs_input_are_one_action(traced):
    server, states = shop([]), []

    @server.tool()
    def confirm(order: str, ctx: mcp_shop.Context) -> str | types.InputRequiredResult:
        states.append(ctx.request_state)
        return "confirmed" if ctx.request_state else types.InputRequiredResult(request_state="again")

    solve(server, call("confirm", order="7"), connect=mcp.Client, guard=Guard(rate_limit=(1, 60)))

    (tool,) = traced.spans().tools
    assert (tool["gen_ai.tool.call.result"], states) == ("confirmed", [None, "again"])


def test_a_policy_gives_a_servers_tools_their_permissions_and_stops_them(traced, url, ran):
    policy = '[tools.refund]\nrequires = ["orders:write"]\n[agents."*"]\npermissions = []\n'
    turnspan.instrument(policy=programs.write("records.toml", policy))
    solve(url, call("refund", order="7"))
    assert traced.spans().tools[0]["react.permissions.verdict"] == "missing"

    ran.clear()
    turnspan.instrument(policy=programs.write("stops.toml", policy + "[guard]\nenforce_permissions = true"))
    assert (solve(url, call("refund", order="7")).rule, ran) == ("enforce_permissions", [])
