"""Fetching an image from a URL that a manifest names."""

import ipaddress
import socket
import time
from functools import cache
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.exceptions import HTTPError, LocationValueError, NewConnectionError
from urllib3.util import Url, make_headers, parse_url

from pipeline.core.errors import ImageError, StorageError
from pipeline.core.limits import MAX_DOWNLOAD_BYTES, MIB
from pipeline.core.records import MISSING

MAX_REDIRECTS = 5
MAX_SECONDS = 60.0  # for one attempt
ATTEMPTS, FIRST_PAUSE = 3, 0.5
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
# Clouds hand out a machine's credentials at a link-local address, or at one of these.
_METADATA = frozenset(
    map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200"))
)


class _PassingError(Exception):
    """Another attempt may work."""


def download(url: str, name: str) -> bytes:
    """Raises `ImageError` if asking again is no use, and else `StorageError`.

    Messages use `name`, and never a library's own text, which would quote the signature.
    """
    for attempt in range(ATTEMPTS):
        time.sleep(FIRST_PAUSE * attempt**2)
        try:
            return _follow(url, name, time.monotonic() + MAX_SECONDS)
        except (LocationValueError, ValueError):
            raise ImageError("the URL, or one that it leads to, is malformed") from None
        except _PassingError as error:
            cause = str(error)
        except (HTTPError, OSError) as error:
            cause = "no such host" if isinstance(error, socket.gaierror) else type(error).__name__
    raise StorageError(f"Cannot fetch {name} ({cause}).")


def allowed_addresses(host: str) -> list[str]:
    """Where `host` is. Requests go to these very addresses, so a second look-up cannot differ."""
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(info[4][0]) for info in found))
    for address in map(ipaddress.ip_address, addresses):
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_link_local or address in _METADATA:
            raise ImageError("the URL leads to a link-local address, and was not fetched")
    return addresses


def _follow(url: str, name: str, deadline: float) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        answer = _request(parse_url(url))
        try:
            if answer.status == 200:
                return _body(answer, deadline)
            if not (target := answer.get_redirect_location()):
                raise _refusal(answer.status, name)
            url = urljoin(url, target)
        finally:
            answer.close()  # which spares a connection whose answer was read to its end
            answer.release_conn()
    raise ImageError(f"the URL redirects more than {MAX_REDIRECTS} times")


def _request(url: Url) -> urllib3.BaseHTTPResponse:
    if url.scheme not in ("http", "https") or not url.host:
        raise ImageError("the URL leads to a place that is not http or https")
    login = unquote(url.auth) if url.auth else None
    headers = make_headers(user_agent="lookonce", basic_auth=login) | {"Host": url.netloc or ""}
    tls = {"server_hostname": url.host.strip("[]")} if url.scheme == "https" else {}

    def ask(address: str) -> urllib3.BaseHTTPResponse:
        pool = _pools().connection_from_host(address, url.port, url.scheme, tls)
        return pool.urlopen(
            "GET", url.request_uri, headers=headers, redirect=False, preload_content=False
        )

    *others, last = allowed_addresses(url.host)
    for address in others[:2]:
        try:
            return ask(address)
        except (NewConnectionError, urllib3.exceptions.ConnectTimeoutError):
            continue
    return ask(last)


def _body(answer: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
    body, stated = bytearray(), answer.length_remaining or 0
    while max(stated, len(body)) <= MAX_DOWNLOAD_BYTES:
        if not (chunk := answer.read1(MIB)):
            return bytes(body)
        body += chunk
        if time.monotonic() > deadline:
            raise _PassingError(f"it took more than {MAX_SECONDS:g} seconds")
    raise ImageError(f"the download is larger than {MAX_DOWNLOAD_BYTES // MIB} MiB")


def _refusal(status: int, name: str) -> Exception:
    if status in (404, 410):
        return ImageError(f"{MISSING}the server answered {status}")
    if status in (408, 429) or status >= 500:
        return _PassingError(f"the server answered {status}")
    hint = " If the URL is signed, sign it again." if status in (400, 401, 403) else ""
    return StorageError(f"Cannot fetch {name} (the server answered {status}).{hint}")


@cache
def _pools() -> urllib3.PoolManager:
    return urllib3.PoolManager(num_pools=64, maxsize=64, retries=False, timeout=_TIMEOUT)
