"""The places where a program's requests to a model are intercepted, one module each."""

from typing import Protocol

from turnspan._integrations.clients import (
    aiohttp_sessions,
    generated_clients,
    httpx_clients,
    live_sessions,
    lm15_sockets,
    openai_polls,
    openai_sockets,
    urllib3_pools,
)
from turnspan._runs.runtime import Runtime


class Transport(Protocol):
    """A module that patches a library, and hands the requests that it sees to `trace_request`."""

    @property
    def PATCH_POINTS(self) -> tuple[str, ...]:
        """What it patches, as `package.module:Class.method`, for `turnspan doctor` to check."""

    def install(self, runtime: Runtime) -> None:
        """Patch through `runtime.patches`, once the program has imported the library."""


TRANSPORTS: list[Transport] = [
    generated_clients,
    httpx_clients,
    urllib3_pools,
    aiohttp_sessions,
    live_sessions,
    lm15_sockets,
    openai_polls,
    openai_sockets,
]


def install(runtime: Runtime) -> None:
    for transport in TRANSPORTS:
        transport.install(runtime)


def patch_points() -> list[str]:
    return [point for transport in TRANSPORTS for point in transport.PATCH_POINTS]


def libraries() -> list[str]:
    """The packages that the transports patch."""
    return list(dict.fromkeys(point.partition(":")[0].partition(".")[0] for point in patch_points()))
