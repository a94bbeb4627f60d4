"""Working through a stream, in chunks or on threads, without holding all of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Enough requests at once to hide an object store's latency.
IO_THREADS = 16


def threaded_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = IO_THREADS
) -> Iterator[Result]:
    """`map` on threads, in order, holding at most two results per thread."""
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) >= 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
