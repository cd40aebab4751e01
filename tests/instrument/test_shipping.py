"""Decorated functions that dill or cloudpickle sends to another process."""

import dill
import pytest
from support import programs

SENDER = """
import cloudpickle, dill, turnspan

@turnspan.tool(requires=["pay"])
def refund(left):
    return refund(left - 1) if left else "refunded"

def make(permissions):
    guard = turnspan.Guard(enforce_permissions=True, on_block="return")
    @turnspan.agent(guard=guard, permissions=permissions)
    def solve():
        return refund(1)
    return solve

class Desk:
    @turnspan.tool
    def double(self, number):
        return 2 * number

    @turnspan.agent(guard=turnspan.Guard(allow=[], on_block="return"))
    def solve(self):
        return self.double(1)

sent = make(["pay"]), make([]), Desk().double, Desk.solve, Desk(), refund
"""
RECEIVER = """
import dill, turnspan
turnspan.instrument()
granted, refused, double, solve, desk, refund = dill.load(open("sent", "rb"))
print(granted(), refused(), double(4), solve(desk), sep="\\n")
"""


def dill_sends_plain_functions():
    try:
        dill.dumps(dill_sends_plain_functions.__code__)
    except AttributeError:  # dill 0.4.1 reads `co_lnotab`, which Python 3.15 removed
        return False
    return True


needs_dill = pytest.mark.skipif(
    not dill_sends_plain_functions(), reason="dill sends no function on this Python"
)


@pytest.mark.parametrize(
    "dumps",
    [
        pytest.param("dill.dumps(sent, recurse=True)", marks=needs_dill),
        pytest.param("dill.dumps(sent)", marks=needs_dill),
        "cloudpickle.dumps(sent)",
    ],
)
def test_functions_closures_and_methods_arrive_with_their_guards(dumps):
    sender = programs.python("-c", SENDER + f"open('sent', 'wb').write({dumps})")
    assert (sender.returncode, sender.stderr) == (0, "")
    done = programs.python("-c", RECEIVER)
    assert done.stdout.splitlines() == [
        "refunded",
        "Error: the call was refused: refund requires pay, which was not granted.",
        "8",
        "Error: the call was refused: double is not on the list of allowed tools.",
    ], done.stderr


def test_uninstrument_restores_cloudpickle_unless_a_decorator_has_a_guard_to_send():
    source = """
import cloudpickle, turnspan
original = cloudpickle.CloudPickler.reducer_override
for decorate in (turnspan.agent, turnspan.agent(guard=turnspan.Guard(allow=[]))):
    turnspan.instrument(guard="max_turns=3")
    decorate(lambda: None)
    assert cloudpickle.CloudPickler.reducer_override is not original
    turnspan.uninstrument()
    print(cloudpickle.CloudPickler.reducer_override is original)
"""
    done = programs.python("-c", source)

    assert done.stdout.split() == ["True", "False"], done.stderr
