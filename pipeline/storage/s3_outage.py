"""Waiting out a store's restart once for the whole process, rather than once for each file."""

import random
import time
from typing import Any

from botocore import exceptions as aws

PATIENCE_SECONDS = 35.0
ATTEMPTS = 14  # their pauses add up to between 31 and 40 seconds
_REST_SECONDS = 5.0  # once the store is taken for gone, how long requests fail without being sent
_FORGET_SECONDS = 60.0  # a failure this long after the last belongs to a new outage


class Outage:
    """One client's retry policy. boto3's own pauses add up to only a few seconds."""

    def __init__(self, attempts: int) -> None:
        self.attempts = attempts
        self._began: float | None = None
        self._last_failure = 0.0
        self._gone: tuple[float, Exception] | None = None  # until when, and why

    def refuse_if_gone(self) -> None:
        """Call before a request, so that thousands of files do not each wait for a timeout."""
        if (gone := self._gone) and time.monotonic() < gone[0]:
            raise gone[1].with_traceback(None)

    def pause_before_retry(
        self, attempts: int, response: Any, caught_exception: Exception | None, **_more: Any
    ) -> float | bool | None:
        """For botocore's `needs-retry` event: seconds, False to stop, or None to leave it to it."""
        unreachable = isinstance(caught_exception, aws.ConnectionError | aws.HTTPClientError)
        overloaded = response is not None and response[0].status_code in (429, 500, 502, 503, 504)
        if not (unreachable or overloaded):
            self._began = self._gone = None
            return None
        now, began = time.monotonic(), self._began
        if began is None or now - self._last_failure > _FORGET_SECONDS:
            began = now
        self._began, self._last_failure = began, now
        if now - began < PATIENCE_SECONDS:
            return pause(attempts) if attempts < self.attempts else False
        # One object may fail for ever in a healthy store, so it takes a new request to be sure.
        if caught_exception and attempts == 1:
            self._gone = now + _REST_SECONDS, caught_exception
        return False


def pause(attempt: int) -> float:
    return min(0.125 * 2**attempt, 4) * random.uniform(0.8, 1)
