"""Tool definitions are cut once for all the runs that offer them."""

from support.loops import ask, offer
from support.model import Model

import turnspan
from turnspan._text import fit


def test_runs_share_the_cut_definitions_until_those_change(traced, monkeypatch):
    fitted, original = [], fit.fit
    monkeypatch.setattr(fit, "fit", lambda name, *rest: fitted.append(name) or original(name, *rest))
    client, tools = Model(*["Done."] * 3).client(), offer("lookup", "refund")
    solve = turnspan.agent("solve")(lambda: ask(client, "Where is order 7?", tools=tools))
    solve()
    solve()
    tools[1]["function"]["name"] = "cancel"
    solve()

    offered = [chat.json("gen_ai.tool.definitions")[1]["name"] for chat in traced.spans().chats]
    assert offered == ["refund", "refund", "cancel"]
    assert fitted.count("gen_ai.tool.definitions") == 2
