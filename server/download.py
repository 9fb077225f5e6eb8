"""Fetches a client's URL, without letting the client reach the server's own network."""

import asyncio
import errno
import socket
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from safehttpx import is_public_ip

from vllm_pti.errors import PTIError

ANY_PUBLIC_HOST = "*"
FLAG = "--allowed-media-domains"
# vLLM gives a slow host three ever longer tries. One long try does as much, and logs no URL.
PATIENCE = 6

# Whether the operator named the host that is being connected to.
is_named: ContextVar[bool] = ContextVar("pti_host_is_named", default=False)


def open_socket(address: Any) -> socket.socket:
    """Each connection passes here, so no redirect, spelling or second look-up goes round it."""
    family, kind, protocol, _, (ip, *_) = address
    if not (is_named.get() or is_public_ip(ip)):
        cause = f"its address is not public, and {FLAG} does not name it"
        raise PermissionError(errno.EACCES, cause)
    return socket.socket(family, kind, protocol)


@dataclass
class Downloader:
    hosts: list[str]
    session: aiohttp.ClientSession | None = None

    async def admit(self, request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
        """For the URL, and then for each redirect."""
        is_named.set(named := request.url.host in set(self.hosts) - {ANY_PUBLIC_HOST})
        if not named and self.hosts and ANY_PUBLIC_HOST not in self.hosts:
            raise PTIError(f"{FLAG} does not name its host")
        if not named and request.proxy:
            raise PTIError(f"the server's proxy would hide its address, so {FLAG} must name it")
        return await send(request)

    async def get(self, url: str, seconds: float, redirects: bool, spend: Any) -> bytes:
        """`spend` hears each chunk's size, and may raise. No error holds the URL."""
        self.session = self.session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=open_socket),
            middlewares=[self.admit],
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "vllm-pti"},
            trust_env=True,
        )
        chunks = []
        try:
            async with (
                asyncio.timeout(PATIENCE * seconds),
                self.session.get(url, allow_redirects=redirects) as response,
            ):
                if response.status >= 300:
                    raise PTIError(f"its host answered with HTTP {response.status}")
                async for chunk in response.content.iter_any():
                    spend(len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            raise PTIError(f"its host took over {PATIENCE * seconds:g} seconds") from None
        except aiohttp.ClientConnectorError as error:
            is_ours = error.errno == errno.EACCES
            cause = f"its host cannot be reached ({type(error.os_error).__name__})"
            raise PTIError(str(error.strerror) if is_ours else cause) from None
        except aiohttp.ClientError as error:
            raise PTIError(f"the download failed ({type(error).__name__})") from None
        return b"".join(chunks)
