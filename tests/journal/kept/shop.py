"""The program that wrote the kept journals: one run for each user named, all in one process."""

import sys

from support.loops import native_loop, offer, opening
from support.model import Model
from support.wire import Say, call

import turnspan

SEATS = {"ada-1815": "seat 14C", "bo-1902": "seat 22A", "cy-1956": "seat 31F"}
POLICY = "Returns are free for thirty days. " * 7


@turnspan.tool
def account(user):
    return SEATS[user]


@turnspan.tool
def policy():
    return POLICY


@turnspan.agent
def billing(user):
    client = Model(Say(f"{user} owes nothing.")).client()
    return native_loop(client, {}, opening(f"What does {user} owe?"), offer())


@turnspan.agent
def support(user):
    client = Model(call("account", user=user), call("policy"), Say(f"Goodbye, {user}.")).client()
    tools = {"account": account, "policy": policy}
    native_loop(client, tools, opening(f"I am {user}."), offer(*tools))
    if user == "ada-1815":
        billing(user)
    turnspan.score("solved", True)


if __name__ == "__main__":
    turnspan.instrument(console=False)
    for name in sys.argv[1:]:
        with turnspan.context(conversation_id=f"chat-{name}", user_id=name):
            support(name)
