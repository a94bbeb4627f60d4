"""What an image at a URL is called. Its name holds no secret, and outlasts a new signature."""

import re
from urllib.parse import unquote, urlsplit

from pipeline.core.digest import fingerprint
from pipeline.core.kinds import Kind, kind_of

_URL = re.compile(r"https?://", re.IGNORECASE)
_ADDRESS = re.compile(r"\b[a-z][a-z0-9]{1,9}://[^\s\"<>]*", re.IGNORECASE)
_SIGNATURE = re.compile(r"(x-(amz|goog|oss)-|oauth_)?signature|sig")
#: What the clouds put beside a signature.
_WITH_SIGNATURE = re.compile(
    r"x-(amz|goog|oss)-.*|oauth_.*|(aws|oss)accesskeyid|googleaccessid|expires|policy|key-pair-id"
    r"|security-token|s[vetprsi]|spr|sip|srt|sdd|ses|sk(oid|tid|[tesv])|s[au]oid|scid"
)
_SECRET = re.compile(
    r"(.*[-_])?(token|sig|signature|hmac|secret|password|auth|jwt|(api|access|auth)[-_]?key)"
    r"|.*token|key|credentials?"
)


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def url_name(url: str) -> str:
    """Raises `ValueError` for a malformed URL. The query stays: it may say which image is meant."""
    scheme, _, rest = url.partition("#")[0].partition("://")
    host = re.split("[/?]", rest, maxsplit=1)[0]
    if not host or (not host.replace(".", "").isalnum() and not _has_host(url)):
        raise ValueError("no host")
    return _unsigned(f"{scheme.lower()}://{host.rpartition('@')[2].lower()}{rest[len(host) :]}")


def without_signatures(text: str) -> str:
    """The text, less the keys and signatures of any address in it."""
    return _ADDRESS.sub(lambda found: _unsigned(found[0]), text) if "://" in text else text


def _has_host(url: str) -> bool:
    parts = urlsplit(url)
    return bool(parts.hostname) and parts.port != 0


def _unsigned(url: str) -> str:
    place, _, query = url.partition("?")
    if "@" in place:
        place = re.sub(r"://[^/]*@", "://", place, count=1)
    if not query:
        return place
    pairs = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in query.split("&")]
    is_signed = any(_SIGNATURE.fullmatch(name) for name, _ in pairs)
    kept = []
    for name, pair in pairs:
        if is_signed and (_SIGNATURE.fullmatch(name) or _WITH_SIGNATURE.fullmatch(name)):
            continue
        if not _SECRET.fullmatch(name):
            kept.append(pair)
        elif kind_of(place) is not Kind.IMAGE:  # it may be all that tells two images apart
            kept.append(f"{pair.partition('=')[0]}=~{fingerprint(pair)[:16]}")
    return f"{place}?{'&'.join(kept)}" if kept else place
