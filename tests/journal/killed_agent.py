"""An agent that dies by `kill -9` inside a tool, in its second turn.

Usage, from `tests`: python -m journal.killed_agent JOURNAL flush|wait
"""

import os
import signal
import sys
import time

from support.loops import native_loop, offer, opening
from support.model import Model
from support.wire import call

import turnspan

RECEIPT = "receipt-4711. " + "The money is on its way. " * 10


@turnspan.tool
def lookup(order):
    return f"order {order} has shipped"


@turnspan.tool
def book(order):
    raise ValueError("the ledger is locked")


@turnspan.tool(requires=["orders:write"])
def refund(order):
    try:
        book(order)
    except ValueError:
        return RECEIPT


@turnspan.tool
def erase(order):
    raise AssertionError("the guard refuses this")


@turnspan.tool
def notify(order):
    if sys.argv[2] == "flush":
        assert turnspan.flush()
    else:
        time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


def refund_and_go_on(order):
    refund(order)
    erase(order)
    notify(order)


GUARD = turnspan.Guard(allow=["lookup", "book", "refund", "notify"], on_block="return")


@turnspan.agent(permissions=["orders:read"], guard=GUARD)
def support():
    client = Model(call("lookup", order="7"), call("refund", order="7")).client()
    native_loop(client, {"lookup": lookup, "refund": refund_and_go_on}, opening(), offer("lookup", "refund"))


if __name__ == "__main__":
    turnspan.instrument(journal=sys.argv[1], console=False)
    support()
