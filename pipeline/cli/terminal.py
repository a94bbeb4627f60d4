"""Printing: a bar on a terminal, plain lines in a log."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from pipeline.core.errors import LookonceError
from pipeline.core.names import printable
from pipeline.core.progress import Progress

_LOG_SECONDS = 15
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def as_text(message: str) -> str:
    """A file or class name must not be able to move the cursor."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], printable(message))


def show(message: str = "") -> None:
    print(as_text(message), flush=True)


def complain(message: str) -> None:
    for line in message.splitlines():
        print(f"error: {as_text(line)}", file=sys.stderr, flush=True)


class Lines(Progress):
    def __init__(self) -> None:
        self.start("", 0)

    def say(self, message: str) -> None:
        print(as_text(message), file=sys.stderr, flush=True)

    def start(self, stage: str, total: float) -> None:
        self._stage, self._total, self._done, self._images = stage, total, 0.0, 0
        self._first: tuple[float, float, int] | None = None
        self._last_line = time.monotonic()

    def advance(self, work: float, images: int) -> None:
        self._done, self._images = self._done + work, self._images + images
        # Rates count from the first result, so that start-up does not drag them down.
        self._first = self._first or (time.monotonic(), self._done, self._images)
        self._draw()

    def _draw(self) -> None:
        if time.monotonic() - self._last_line > _LOG_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"{self._stage}: {min(self._done / self._total, 1):.0%}, {self._status()}")

    def _status(self) -> str:
        since, done, images = self._first or (0, self._done, 0)
        seconds, status = time.monotonic() - since, f"{self._images:,} images"
        if self._done == done or seconds < 1:
            return status
        left = max(self._total - self._done, 0) * seconds / (self._done - done)
        rate = (self._images - images) / seconds
        return f"{status}, {rate:,.1f}/s, {timedelta(seconds=round(left))} left"


class Bar(Lines):
    detailed = True

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self.display = progress.Progress(
            progress.SpinnerColumn(),
            "{task.description}",
            progress.BarColumn(bar_width=24),
            progress.TaskProgressColumn(),
            "{task.fields[status]}",
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self._task = self.display.add_task("", status="")
        super().__init__()

    def say(self, message: str) -> None:
        self.display.console.out(as_text(message), highlight=False)

    def start(self, stage: str, total: float) -> None:
        super().start(stage, total)
        self.display.reset(
            self._task, total=total or None, description=stage or "Starting", status=""
        )

    def _draw(self) -> None:
        self.display.update(self._task, completed=self._done, status=self._status())


@contextmanager
def showing_progress() -> Iterator[Progress]:
    try:
        if sys.stderr.isatty():
            bar = Bar()
            with bar.display:
                yield bar
        else:
            yield Lines()
    except KeyboardInterrupt:
        raise LookonceError("Interrupted. The same command carries on from here.") from None
