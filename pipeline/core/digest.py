"""Short, stable names for content."""

import hashlib
import json


def content_hash(data: bytes) -> str:
    """Identifies an image whatever it is called: the first 64 bits of its SHA-256."""
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(*values: object) -> str:
    """Identifies a combination of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
