"""Every request to a URL that a caller chose. It connects to the very address that it checked."""

import asyncio
import base64
import ipaddress
import socket
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import httpx

from inkmill.infra.errors import Misconfigured

Address = IPv4Address | IPv6Address

_REDIRECTS = 5
_LONGEST_URL = 8192
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Not public, although some versions of `is_global` say so.
_SPECIAL = (
    IPv4Network("192.0.0.0/24"),  # protocol assignments, and one cloud's metadata service
    IPv4Network("168.63.129.16/32"),  # Azure's host agent
    IPv6Network("2001::/23"),  # Teredo and other tunnels
    IPv6Network("2002::/16"),  # 6to4
)


class OutboundError(Exception):
    """The message completes "The URL ...", and is safe to show: it never holds a path, query or password."""

    code = "url_unreachable"


class UrlRefused(OutboundError):
    code = "url_not_allowed"


class DownloadTooLarge(OutboundError):
    code = "too_large"


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _SPECIAL)


class AddressPolicy:
    """Public addresses, and the hosts and networks of --allow-private-hosts."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: set[str] = set()
        for entry in allowed:
            try:
                self._networks.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if any(mark in entry for mark in "/:* "):
                    raise Misconfigured(
                        f"--allow-private-hosts has {entry}, but takes host names, addresses and networks "
                        "such as 10.0.0.0/8, with no scheme, port or wildcard."
                    ) from None
                self._hosts.add(entry.lower().rstrip("."))

    def permits(self, host: str, address: Address) -> bool:
        return (
            is_public(address)
            or host.lower().rstrip(".") in self._hosts
            or any(_unwrapped(address) in network for network in self._networks)
        )


def is_loopback(host: str) -> bool:
    """By its spelling alone: a name that merely resolves to this machine may be anyone's."""
    try:
        return _unwrapped(ipaddress.ip_address(host.strip("[]"))).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it stands for one."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def look_up(host: str) -> list[Address]:
    """Ask the system's resolver, so that `0x7f.1` and `2130706433` mean what they would to a socket."""
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))


def parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and (url.port is None or 0 < url.port < 65536):
            if len(text) > _LONGEST_URL:
                raise UrlRefused(f"has {len(text):,} characters, and may have {_LONGEST_URL:,}")
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise UrlRefused("is not a valid http:// or https:// URL")


class Outbound:
    """Fetches callers' files and posts their webhooks, and refuses addresses that are not allowed."""

    def __init__(self, policy: AddressPolicy, resolve: Callable[[str], list[Address]] = look_up) -> None:
        self._policy = policy
        self._resolve = resolve
        # Look-ups have threads of their own, one for each webhook under way, so slow ones delay nothing.
        self._resolvers = ThreadPoolExecutor(1024, "dns")
        self._look_ups: dict[str, asyncio.Future[list[Address]]] = {}
        self._tls = httpx.create_ssl_context()
        self._agent = f"inkmill/{version('inkmill')}"

    async def check(self, url: httpx.URL) -> list[Address]:
        """The addresses of the URL's host, provided that all are permitted."""
        host = url.raw_host.decode()
        try:
            addresses = [ipaddress.ip_address(host)]
        except ValueError:
            try:
                addresses = await self._look_up(host)
            except (OSError, ValueError):
                raise OutboundError(f"names the host {host[:253]}, which was not found") from None
        if not all(self._policy.permits(host, address) for address in addresses):
            raise UrlRefused(
                f"leads to {host}, a private address. Use a public one, or have the operator add it to "
                "--allow-private-hosts"
            )
        return addresses

    async def post(
        self, url: str, body: bytes, headers: Mapping[str, str], seconds: float
    ) -> tuple[int, httpx.Headers]:
        """The answer's status and headers. Its body is never read, and a redirect is not followed."""
        async with _within(seconds), self._open("POST", parse_url(url), headers, body) as response:
            return response.status_code, response.headers

    async def download(self, text: str, max_bytes: int, seconds: float) -> bytes:
        url = parse_url(text)
        async with _within(seconds):
            for _ in range(_REDIRECTS + 1):
                async with self._open(
                    "GET", url, {"Accept-Encoding": "identity", "Accept": "*/*"}
                ) as response:
                    if response.is_success:
                        return await _read(response, max_bytes)
                    if not response.has_redirect_location:
                        raise OutboundError(f"was answered with HTTP {response.status_code}")
                    url = parse_url(str(url.join(response.headers["Location"])))
        raise OutboundError(f"redirects more than {_REDIRECTS} times")

    async def _look_up(self, host: str) -> list[Address]:
        """Simultaneous look-ups of one host share a thread, so that a slow name server holds only one."""

        def forget(done: asyncio.Future[list[Address]]) -> None:
            del self._look_ups[host]
            done.exception()  # they may all have given up, and asyncio would log it as unseen

        if host not in self._look_ups:
            self._look_ups[host] = asyncio.wrap_future(self._resolvers.submit(self._resolve, host))
            self._look_ups[host].add_done_callback(forget)
        return await asyncio.shield(self._look_ups[host])

    @asynccontextmanager
    async def _open(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        sent = {"Host": url.netloc.decode(), "User-Agent": self._agent, **headers}
        if url.userinfo:
            sent["Authorization"] = (
                "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            )
        addresses = await self.check(url)
        # A bare transport has no proxies, cookies or redirects of its own. Each request gets a new one.
        # A pool could use another host's TLS session for it, and is slow with many requests open.
        transport = httpx.AsyncHTTPTransport(verify=self._tls)
        for address in addresses:
            last = address == addresses[-1]
            extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": None if last else 2}}
            pinned = url.copy_with(host=str(address))
            try:
                response = await transport.handle_async_request(
                    httpx.Request(method, pinned, headers=sent, content=body, extensions=extensions)
                )
                break
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if last:
                    raise
        try:
            yield response
        finally:
            await response.aclose()
            await transport.aclose()


@asynccontextmanager
async def _within(seconds: float) -> AsyncIterator[None]:
    """One limit for the whole exchange: a limit for each read lets a server drip bytes for ever."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise OutboundError(f"did not answer in full within {seconds:g} s") from None
    except httpx.ConnectError as error:
        refused = "has a TLS certificate that is not trusted" if "CERTIFICATE" in str(error) else None
        raise OutboundError(refused or "could not be connected to") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error):
        raise OutboundError("sent a broken or incomplete answer") from None


async def _read(response: httpx.Response, max_bytes: int) -> bytes:
    too_large = DownloadTooLarge(f"holds more than {max_bytes:,} bytes, the most that a file may have")
    if int(response.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise too_large
    if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):  # stored so, on some CDNs
        unpacked = await asyncio.to_thread(zlib.decompressobj(wbits=47).decompress, data, max_bytes + 1)
        if len(unpacked) > max_bytes:
            raise too_large
        return unpacked
    return bytes(data)
