"""The worker process of transports.py: the agent on one real HTTP client."""

import asyncio
import json
import random

import aiohttp
import contenders
import httpx
import openai
import requests
import workload
from openai.types.chat import ChatCompletion
from worker import Contender, Invalid, serve


def chat_request(messages):
    return {"model": workload.MODEL, "messages": messages, "tools": workload.TOOLS, "temperature": 0}


class OpenAIAgent(workload.Agent):
    def __init__(self, url):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        super().__init__(openai.OpenAI(api_key="unused", base_url=url, http_client=http_client))

    def send_others(self, body, count):
        for _ in range(count):
            self.client.models.list()


class PostingAgent(workload.Agent):
    """On httpx or requests."""

    def __init__(self, url, session):
        super().__init__(session)
        self.url = url

    def post(self, path, body):
        return self.client.post(f"{self.url}/{path}", json=body).content

    def ask(self, messages):
        return ChatCompletion.model_validate_json(self.post("chat/completions", chat_request(messages)))

    def send_others(self, body, count):
        for _ in range(count):
            self.post("orders", body)


class AiohttpAgent(workload.AsyncAgent):
    def __init__(self, url):
        async def make_session():
            return aiohttp.ClientSession()

        self.url, self.run = url, asyncio.new_event_loop().run_until_complete
        super().__init__(self.run(make_session()))

    def play(self, script):
        return self.run(super().play(script))

    async def post(self, path, body):
        async with self.client.post(f"{self.url}/{path}", json=body) as response:
            return await response.read()

    async def ask(self, messages):
        return ChatCompletion.model_validate_json(await self.post("chat/completions", chat_request(messages)))

    def send_others(self, body, count):
        async def send():
            for _ in range(count):
                await self.post("orders", body)

        self.run(send())


def requests_session():
    session = requests.Session()
    session.trust_env = False
    return session


AGENTS = {
    "openai": OpenAIAgent,
    "httpx": lambda url: PostingAgent(url, httpx.Client(trust_env=False)),
    "requests": lambda url: PostingAgent(url, requests_session()),
    "aiohttp": AiohttpAgent,
}


class OverHttp(Contender):
    def __init__(self, name, client, port):
        contenders.forbid_network(but=("127.0.0.1", int(port)))
        workload.stub_request_building()
        self.trace(name, AGENTS[client](f"http://127.0.0.1:{port}/v1"))

    def other_requests(self, count, seed):
        body = json.loads(workload.order_json(random.Random(seed), "ORD-1234567", "none"))
        # An export of metrics would outweigh what is measured, so the flush comes after.
        seconds = self.timed(lambda: self.agent.send_others(body, count), count, flush=False)
        self.flush()
        if contenders.received["spans"]:
            raise Invalid("it traced a request that is no model's")
        return seconds


if __name__ == "__main__":
    serve(OverHttp)
