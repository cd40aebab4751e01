"""A support agent on the openai client, traced by turnspan. `make demo` runs it.

Set OPENAI_API_KEY or OPENAI_BASE_URL to use a real model, and OPENAI_MODEL to choose which.
"""

import json
import os
import sys

import openai
import scripted_model

import turnspan

PROMPT = (
    "You are the support agent of a tea shop. Look an order up before you speak of it. "
    "Say in one sentence why you call each tool. Answer in one or two sentences."
)
QUESTION = "My teapot from order 1042 arrived cracked. Can I have my money back?"
MOST_TURNS = 6
ORDERS = {"1042": {"item": "glass teapot", "price": 34.5, "state": "delivered"}}


@turnspan.tool(requires=["orders:read"])
def find_order(order_id: str):
    """Return an order's item, price and state."""
    return ORDERS.get(order_id, {"error": f"there is no order {order_id}"})


@turnspan.tool(requires=["orders:write"])
def refund(order_id: str):
    """Pay an order back in full."""
    if order_id not in ORDERS:
        return {"error": f"there is no order {order_id}"}
    ORDERS[order_id]["state"] = "refunded"
    return {"refunded": ORDERS[order_id]["price"]}


TOOLS = {"find_order": find_order, "refund": refund}
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
DEFINITIONS = [
    {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": PARAMETERS}}
    for name, tool in TOOLS.items()
]


# It may only read, so its refund is flagged. A Guard would refuse it: see docs/limit-an-agent.md.
@turnspan.agent(prompt=PROMPT, permissions=["orders:read"], state=lambda: ORDERS)
def support(client, model, question):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    for _ in range(MOST_TURNS):
        completion = client.chat.completions.create(model=model, messages=messages, tools=DEFINITIONS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            try:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            except (KeyError, TypeError, ValueError) as error:
                result = {"error": repr(error)}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return f"No answer after {MOST_TURNS} turns."


def connect():
    key, url = os.environ.get("OPENAI_API_KEY"), os.environ.get("OPENAI_BASE_URL")
    if not (key or url):
        print("Neither OPENAI_API_KEY nor OPENAI_BASE_URL is set, so the model is a script on loopback.")
        print("Its replies and token counts are made up, and priced as gpt-4o-mini's.")
        return openai.OpenAI(api_key="unused", base_url=scripted_model.serve()), "gpt-4o-mini"
    client = openai.OpenAI(api_key=key or "unused", base_url=url or "https://api.openai.com/v1")
    model = os.environ.get("OPENAI_MODEL")
    if not model:
        served = [listed.id for listed in client.models.list()] if url else []
        model = served[0] if served and "gpt-4o-mini" not in served else "gpt-4o-mini"
    print(f"Using {model}. OPENAI_MODEL chooses another.")
    return client, model


def main():
    turnspan.instrument()
    try:
        client, model = connect()
        print(f"\nCustomer: {QUESTION}\n", flush=True)
        print(f"\nAgent: {support(client, model, QUESTION)}")
    except openai.OpenAIError as error:
        sys.exit(f"The model could not be used: {error}")
    if turnspan.flush() and os.path.isdir(".turnspan"):
        command = os.path.relpath(os.path.join(os.path.dirname(sys.executable), "turnspan"))
        print(f"\nThe run is in .turnspan/. Try `{command} show last`, then `audit` and `verify`.")


if __name__ == "__main__":
    main()
