"""Carrying progress from workers to the driver's terminal."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from pipeline.core.progress import Progress

_POLL_SECONDS = 0.25
Message = tuple[str, tuple[Any, ...]]


@ray.remote(num_cpus=0, max_restarts=-1)
class _Mailbox:
    def __init__(self) -> None:
        self._messages: list[Message] = []

    def post(self, message: Message) -> None:
        self._messages.append(message)

    def collect(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages


class _RemoteProgress(Progress):
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def say(self, message: str) -> None:
        self._mailbox.post.remote(("say", (message,)))

    def start(self, stage: str, total: float) -> None:
        self._mailbox.post.remote(("start", (stage, total)))

    def advance(self, work: float, images: int) -> None:
        self._mailbox.post.remote(("advance", (work, images)))


@contextmanager
def relayed(progress: Progress) -> Iterator[Progress]:
    """A `Progress` that workers can be given, whose calls reach `progress` here."""
    mailbox: Any = _Mailbox.remote()  # type: ignore[attr-defined]
    over = threading.Event()

    def deliver() -> None:
        last_round = False
        while not last_round:
            last_round = over.wait(_POLL_SECONDS)
            with suppress(ray.exceptions.RayError):  # a lost message loses no work
                for method, arguments in ray.get(mailbox.collect.remote(), timeout=2):
                    getattr(progress, method)(*arguments)

    courier = threading.Thread(target=deliver, daemon=True)
    courier.start()
    try:
        yield _RemoteProgress(mailbox)
    finally:
        over.set()
        courier.join()
        ray.kill(mailbox)
