"""A shop's support agent: a plain tool-calling loop that knows nothing of turnspan."""

import json

import openai
import scripted_model

ORDERS = {"1042": {"item": "glass teapot", "price": 34.5}}


def find_order(order_id):
    return ORDERS.get(order_id, {"error": f"there is no order {order_id}"})


def refund(order_id):
    print(f"The bank paid back order {order_id}.")
    return {"refunded": True}


TOOLS = {"find_order": find_order, "refund": refund}
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in TOOLS
]


def solve(client, question):
    messages = [
        {"role": "system", "content": "You work for a tea shop."},
        {"role": "user", "content": question},
    ]
    while True:
        completion = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=OFFERED)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


if __name__ == "__main__":
    client = openai.OpenAI(api_key="unused", base_url=scripted_model.serve())
    for question in ("My teapot from order 1042 is cracked.", "Please refund order 9999."):
        try:
            print(solve(client, question))
        except Exception as error:
            print(f"Stopped: {error}")
