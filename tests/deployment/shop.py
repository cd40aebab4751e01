"""One agent behind an ASGI app, a WSGI app and a Celery task. It knows nothing of turnspan."""

import os

import celery
import fastapi
import flask
import openai

client = openai.OpenAI(max_retries=0)


def solve(question):
    messages = [{"role": "user", "content": question}]
    try:
        while True:
            reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages += [
                reply,
                {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "shipped"},
            ]
    except Exception as error:
        return type(error).__name__


def answer(question):
    return {"question": question, "answer": solve(question), "process": os.getpid()}


asgi = fastapi.FastAPI()
asgi.get("/{question}")(answer)

wsgi = flask.Flask(__name__)
wsgi.get("/<question>")(answer)

FOLDERS = {"data_folder_in": "queue", "data_folder_out": "queue", "control_folder": "control"}
tasks = celery.Celery("shop", broker="filesystem://")
tasks.conf.broker_transport_options = {**FOLDERS, "polling_interval": 0.05}


@tasks.task(name="ask")
def ask(question):
    with open("answers.jsonl", "a") as answers:
        answers.write(flask.json.dumps(answer(question)) + "\n")
