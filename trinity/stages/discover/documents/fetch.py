"""Fetching untrusted URLs, within robots.txt and our limits, and from a private address only if it is allowed."""

import asyncio
import ipaddress
import re
import socket
import time
from collections import defaultdict

import httpx2
from protego import Protego

from trinity.config.tables import Discover
from trinity.core.text import clip
from trinity.stages.discover.documents.reader import Document, Unreadable

AGENT = "TrinityDiscover"
_ROBOTS_BYTES, _LONGEST_DELAY = 512_000, 30
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    """Whether an IP address is public. An IPv6 address that embeds an IPv4 one is judged by the IPv4 one."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip.sixtofour or (ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip)
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


async def read_body(response: httpx2.Response, most: int) -> bytes:
    """Read a response's body, stopping once it exceeds `most` bytes after decompression."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > most:
            break
    return bytes(body)


class Fetcher:
    def __init__(self, config: Discover) -> None:
        self._config = config
        # A bare transport keeps no cookie, follows no redirect, and takes no proxy that would go around the guard.
        self._transport = httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_keepalive_connections=0))
        self._rules: dict[str, Protego] = {}
        self._robots_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._host_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_request: dict[str, float] = {}

    async def fetch(self, place: str) -> Document:
        """Download a page. Raises Unreadable."""
        most = self._config.source_bytes
        url, answer, body = await self._follow(_parse(place), most, obey_robots=True)
        if answer.status_code != 200:
            raise Unreadable(f"answered HTTP {answer.status_code}")
        if len(body) > most:
            raise too_large(most)
        return Document(data=body, label=answer.headers.get("content-type", ""), place=str(url))

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _follow(
        self, url: httpx2.URL, most: int, *, obey_robots: bool
    ) -> tuple[httpx2.URL, httpx2.Response, bytes]:
        """Follow redirects, checking each URL anew. Return the last URL, its response and its body."""
        for _ in range(self._config.redirects + 1):
            delay = self._config.fetch_delay
            if obey_robots:
                rules = await self._rules_for(url)
                if not rules.can_fetch(str(url), AGENT):
                    raise Unreadable("is forbidden by its site's robots.txt")
                if (asked := rules.crawl_delay(AGENT) or 0) > max(_LONGEST_DELAY, delay):
                    raise Unreadable(
                        f"is on a site that asks for {asked:g} s between pages; raise discover.fetch_delay"
                    )
                delay = max(delay, asked)
            answer, body = await self._throttled_get(url, most, delay)
            if not answer.has_redirect_location:
                return url, answer, body
            url = _parse(answer.headers["location"], url)
        raise Unreadable(f"redirects more than discover.redirects = {self._config.redirects} times")

    async def _rules_for(self, url: httpx2.URL) -> Protego:
        """Return a site's robots.txt rules. By RFC 9309, a missing file allows all, and a server error nothing."""
        file = url.join("/robots.txt")
        async with self._robots_locks[key := str(file)]:
            if key not in self._rules:
                _, answer, body = await self._follow(file, _ROBOTS_BYTES, obey_robots=False)
                if answer.status_code >= 500 or answer.status_code == 429:
                    raise Unreadable(f"is on a site whose robots.txt answered HTTP {answer.status_code}")
                text = body.decode("utf-8-sig", "replace") if answer.status_code == 200 else ""
                self._rules[key] = Protego.parse(text)
        return self._rules[key]

    async def _throttled_get(self, url: httpx2.URL, most: int, delay: float) -> tuple[httpx2.Response, bytes]:
        """Send a GET, with one request at a time to each host and `delay` seconds between them."""
        async with self._host_locks[url.host]:
            if url.host in self._last_request:
                await asyncio.sleep(self._last_request[url.host] + delay - time.monotonic())
            try:
                async with asyncio.timeout(self._config.fetch_seconds):
                    return await self._get(url, most)
            except TimeoutError:
                raise Unreadable(f"took longer than discover.fetch_seconds = {self._config.fetch_seconds:g}") from None
            except (httpx2.HTTPError, OSError, ValueError) as error:
                raise Unreadable(f"could not be fetched ({type(error).__name__}: {clip(str(error), 200)})") from None
            finally:
                self._last_request[url.host] = time.monotonic()

    async def _get(self, url: httpx2.URL, most: int) -> tuple[httpx2.Response, bytes]:
        """Try each of the host's addresses until one accepts the connection."""
        *others, last = await self._checked_addresses(url)
        for address in others:
            try:
                return await self._get_from(address, url, most)
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                continue
        return await self._get_from(last, url, most)

    async def _get_from(self, address: str, url: httpx2.URL, most: int) -> tuple[httpx2.Response, bytes]:
        """Send a GET to the IP address that was checked, since a second DNS look-up could give a different one."""
        headers = {"host": url.netloc.decode(), "user-agent": AGENT, "accept-encoding": "gzip"}
        options = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": self._config.fetch_seconds / 3}}
        request = httpx2.Request("GET", url.copy_with(host=address), headers=headers, extensions=options)
        response = await self._transport.handle_async_request(request)
        response.request = request
        try:
            return response, await read_body(response, most) if response.status_code == 200 else b""
        finally:
            await response.aclose()

    async def _checked_addresses(self, url: httpx2.URL) -> list[str]:
        """Return the host's IP addresses. Raises Unreadable if one is private and the host is not allowed."""
        port = url.port or (443 if url.scheme == "https" else 80)
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), port, type=socket.SOCK_STREAM)
        addresses = [*dict.fromkeys(str(entry[4][0]) for entry in found)]
        host = f"[{url.host}]" if ":" in url.host else url.host
        if not {host, f"{host}:{port}"} & {*self._config.allow_private} and not all(map(is_public, addresses)):
            raise Unreadable(f"leads to the private address {host}:{port}, which is not in discover.allow_private")
        return addresses


def _parse(text: str, base: httpx2.URL | None = None) -> httpx2.URL:
    try:
        url = base.join(text) if base else httpx2.URL(text)
        named = re.fullmatch(rb"[\w.:-]+", url.raw_host)
        usable = url.scheme in ("http", "https") and named and not url.userinfo and 0 <= (url.port or 0) < 65_536
    except (httpx2.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise Unreadable(f"leads to {clip(text, 100)!r}, which is not a plain http or https URL")
    return url.copy_with(fragment=None)


def too_large(most: int) -> Unreadable:
    return Unreadable(f"is larger than discover.source_mb = {most / 1e6:g}")
