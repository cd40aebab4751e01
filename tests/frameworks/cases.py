"""What the model says in each case, and the runs that this must give."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from support.wire import Say, call


@dataclass
class Case:
    replies: list | Callable
    runs: list  # as `harness.outline` gives them
    flags: set = field(default_factory=set)


class Holding:
    """Equal to any text that holds this one."""

    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return isinstance(other, str) and self.text in other

    def __repr__(self):
        return f"Holding({self.text!r})"


def shipped(order):
    return ("lookup", f"order {order} has shipped")


def refunded(order):
    return ("refund", f"refunded $5 on order {order}")


def about_its_order(request):
    """For agents that run at once, each asked `Order N?`. Their calls' ids are all alike."""
    history = json.dumps(request.get("messages") or request["input"])
    order = history.partition("Order ")[2].partition("?")[0]
    if "refunded" in history:
        return f"Done with {order}."
    if "shipped" in history:
        return Say(calls=[("call_2", "refund", {"order": order, "amount": 5})])
    return Say(calls=[("call_1", "lookup", {"order": order})])


THOUGHT, ANSWER, TASK = "First find it.", "It has shipped, and is refunded.", "Find out about order 7."
LOOKUP, REFUND = call("lookup", THOUGHT, order="7"), call("refund", order="7", amount=5)
AT_ONCE = Say(calls=[*LOOKUP.calls, (None, "lookup", {"order": "8"}), *REFUND.calls])

ONE_BY_ONE = Case([LOOKUP, REFUND, ANSWER], [[[shipped(7)], [refunded(7)], ANSWER]])
PARALLEL = Case([AT_ONCE, ANSWER], [[[shipped(7), shipped(8), refunded(7)], ANSWER]])
SEVERAL = Case(about_its_order, [[[shipped(n)], [refunded(n)], f"Done with {n}."] for n in range(6)])
FOLLOW_UP = Case(
    [LOOKUP, ANSWER, call("lookup", order="8"), "That too."],
    [[[shipped(7)], ANSWER], [[shipped(8)], "That too."]],
)


def failing(result=None, last=ANSWER):
    """`result` is what the tool's span holds, if the framework makes one of its exception."""
    replies = [call("lookup", order="missing"), LOOKUP, last]
    return Case(replies, [[[("lookup", result)], [shipped(7)], ANSWER]], {"tool_error"})


def delegating(parameter):
    return Case(
        [call("clerk", **{parameter: TASK}), LOOKUP, "Shipped.", ANSWER],
        [[[("clerk", "Shipped.", [[shipped(7)], "Shipped."])], ANSWER]],
    )


def final(answer=ANSWER):
    return call("final_answer", answer=answer)


def code(source, thought="Next."):
    """It has no closing tag, since the request makes that a stop sequence."""
    return f"Thought: {thought}\n<code>\n{source}\n"


_CODE_LOOKUP, _CODE_REFUND = code('print(lookup("7"))', THOUGHT), code('print(refund("7"))')
_CODE_FINAL, _CODE_CLERK = code(f"final_answer({ANSWER!r})"), code(f"print(clerk(task={TASK!r}))")
_CALLING = Case([LOOKUP, REFUND, final()], ONE_BY_ONE.runs)
_CODING = Case([_CODE_LOOKUP, _CODE_REFUND, _CODE_FINAL], ONE_BY_ONE.runs)
_PLAN, _NEW_PLAN = "1. Find the order.", "1. Give the answer."


def _managing(asking, last, *, clerk_codes):
    clerk = [_CODE_LOOKUP, code("final_answer('Shipped.')")] if clerk_codes else [LOOKUP, final("Shipped.")]
    runs = [[[("clerk", Holding("Shipped."), [[shipped(7)], "Shipped."])], ANSWER]]
    return Case([asking, *clerk, last], runs)


CASES = {
    "on_smolagents.py": {
        "tool_calling": _CALLING,
        "streamed": _CALLING,
        "through_litellm": _CALLING,
        "parallel": Case([AT_ONCE, final()], PARALLEL.runs),
        "failing": failing(last=final()),
        "follow_up": Case([LOOKUP, final(), call("lookup", order="8"), final("That too.")], FOLLOW_UP.runs),
        "planning": Case([_PLAN, LOOKUP, REFUND, _NEW_PLAN, final()], ONE_BY_ONE.runs),
        "code": _CODING,
        "code_streamed": _CODING,
        "code_structured": Case(
            [
                json.dumps({"thought": THOUGHT, "code": source})
                for source in ('print(lookup("7"))', 'print(refund("7"))', f"final_answer({ANSWER!r})")
            ],
            _CODING.runs,
        ),
        "code_failing": Case(
            [code("print('trying')\nprint(missing)"), "I forgot the code.", _CODE_FINAL],
            [[[("code", None)], None, ANSWER]],
            {"tool_error", "unparsed_output"},
        ),
        "code_follow_up": Case([_CODE_FINAL, code("final_answer('That too.')")], [[ANSWER], ["That too."]]),
        "managed": _managing(call("clerk", task=TASK), final(), clerk_codes=False),
        "managing_code": _managing(call("clerk", task=TASK), final(), clerk_codes=True),
        "code_managed": _managing(_CODE_CLERK, _CODE_FINAL, clerk_codes=False),
        "code_managing_code": _managing(_CODE_CLERK, _CODE_FINAL, clerk_codes=True),
    },
    "on_langgraph.py": {
        **dict.fromkeys(
            ("plain", "awaited", "streamed", "awaited_stream", "successor", "responses"), ONE_BY_ONE
        ),
        "parallel": PARALLEL,
        "failing": failing(),
        "in_threads": SEVERAL,
        "in_tasks": SEVERAL,
        "follow_up": FOLLOW_UP,
        "as_tool": delegating("task"),
    },
    "on_agents_sdk.py": {
        **dict.fromkeys(("plain", "chat", "streamed", "chat_streamed", "chained"), ONE_BY_ONE),
        "parallel": PARALLEL,
        "failing": failing(Holding("An error occurred")),
        "in_tasks": SEVERAL,
        "follow_up": FOLLOW_UP,
        "as_tool": delegating("input"),
    },
    "on_litellm.py": {
        **dict.fromkeys(("plain", "streamed", "awaited", "awaited_stream", "routed"), ONE_BY_ONE),
        "parallel": PARALLEL,
    },
}
