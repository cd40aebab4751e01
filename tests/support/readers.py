"""Ways to send a JSON body and read the response. Each gives `see` the bytes as the program gets them."""

import asyncio
import json

import aiohttp
import httpx
import httpx2
import requests
import urllib3


def httpx_whole(url, body, see, library=httpx):
    with library.Client(verify=False) as client:  # loading the certificates is slow
        see(client.post(url, json=body).content)


def httpx_chunks(url, body, see, method="iter_bytes"):
    with httpx2.Client(verify=False) as client, client.stream("POST", url, json=body) as response:
        for chunk in getattr(response, method)():
            see(chunk)


async def httpx_async(url, body, see):
    async with httpx.AsyncClient(verify=False) as client, client.stream("POST", url, json=body) as response:
        async for chunk in response.aiter_bytes():
            see(chunk)


def requests_chunks(url, body, see):
    with requests.post(url, json=body, stream=True) as response:
        for chunk in response.iter_content(None):
            see(chunk)


def urllib3_reads(url, body, see):
    response = urllib3.PoolManager().request("POST", url, json=body, preload_content=False, retries=False)
    while chunk := response.read(7):
        see(chunk)


async def aiohttp_whole(url, body, see):
    async with aiohttp.ClientSession() as session:
        see(await (await session.request("POST", url, data=json.dumps(body))).read())


async def aiohttp_chunks(url, body, see, pieces=lambda content: content.iter_any(), **options):
    async with aiohttp.ClientSession(**options) as session, session.post(url, json=body) as response:
        async for chunk in pieces(response.content):
            see(chunk)


CHUNKED = {
    "httpx2 chunks": httpx_chunks,
    "httpx async": lambda *given: asyncio.run(httpx_async(*given)),
    "requests chunks": requests_chunks,
    "aiohttp chunks": lambda *given: asyncio.run(aiohttp_chunks(*given)),
}
WAYS = {
    **CHUNKED,
    "httpx": httpx_whole,
    "requests": lambda url, body, see: see(requests.post(url, json=body).content),
    "urllib3": lambda url, body, see: see(urllib3.request("POST", url, json=body, retries=False).data),
    "urllib3 reads": urllib3_reads,
    "aiohttp": lambda *given: asyncio.run(aiohttp_whole(*given)),
    "aiohttp lines": lambda *given: asyncio.run(aiohttp_chunks(*given, pieces=aiter)),
}
UNDECODED = {
    "httpx": lambda *given: httpx_chunks(*given, "iter_raw"),
    "urllib3": lambda url, body, see: see(requests.post(url, json=body, stream=True).raw.read()),
    "aiohttp": lambda *given: asyncio.run(aiohttp_chunks(*given, auto_decompress=False)),
}


def post(way, url, body):
    chunks = []
    way(url, body, chunks.append)
    return b"".join(chunks)
