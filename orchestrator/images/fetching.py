"""Fetching images from the hosts that --allowed-media-domains names, and from no other."""

import asyncio
from collections.abc import Collection, Iterable

import httpx

from draftwire.errors import InvalidRequestError, first_line, require
from draftwire.limits import FETCH_SECONDS, MAX_IMAGE_BYTES, MAX_REQUEST_BYTES

_MOST_REDIRECTS = 5
_HEADERS = {"accept-encoding": "identity", "user-agent": "draftwire"}  # a compressed reply could be of any size


async def fetch_images(urls: Iterable[str], hosts: Collection[str]) -> dict[str, bytes]:
    """The files, by URL."""
    allowed = {url: _allowed(url, hosts) for url in urls}  # before any is fetched
    files: dict[str, bytes] = {}
    client = await asyncio.to_thread(httpx.AsyncClient, headers=_HEADERS, timeout=None)  # it reads certificates
    try:
        async with client, asyncio.timeout(FETCH_SECONDS):
            for url, address in allowed.items():
                files[url] = await _fetch(client, address, hosts)
                total = sum(map(len, files.values()))
                require(total <= MAX_REQUEST_BYTES, f"the images are larger than {MAX_REQUEST_BYTES} bytes together")
    except TimeoutError:
        raise InvalidRequestError(f"the images could not be fetched within {FETCH_SECONDS:g} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InvalidRequestError(f"an image could not be fetched: {first_line(error)}") from None
    return files


def _allowed(url: str | httpx.URL, hosts: Collection[str]) -> httpx.URL:
    try:
        address = httpx.URL(url)
        host = address.host
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidRequestError(f"an image's URL is not valid: {first_line(error):.200}") from None
    require(address.scheme in ("http", "https"), "an image is fetched only over http or https")
    require(0 <= (address.port or 0) < 1 << 16, "an image's URL is not valid: there is no such port")
    remedy = "send the image itself as a data URL, or name its host in the server's --allowed-media-domains"
    require(host in hosts, f"images are not fetched from {host[:100]}: {remedy}")
    return address


async def _fetch(client: httpx.AsyncClient, address: httpx.URL, hosts: Collection[str]) -> bytes:
    for _ in range(1 + _MOST_REDIRECTS):
        async with client.stream("GET", address) as reply:
            if reply.next_request:
                address = _allowed(reply.next_request.url, hosts)
                continue
            require(reply.is_success, f"an image could not be fetched: {address.host} answered {reply.status_code}")
            data = bytearray()
            async for part in reply.aiter_raw():
                data += part
                require(len(data) <= MAX_IMAGE_BYTES, f"a fetched image is larger than {MAX_IMAGE_BYTES} bytes")
            return bytes(data)
    raise InvalidRequestError(f"an image could not be fetched: it was redirected more than {_MOST_REDIRECTS} times")
