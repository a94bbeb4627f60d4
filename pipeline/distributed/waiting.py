"""Waiting for nodes: saying what for, and giving up after a stated time."""

import os
import time

import ray
from ray.util import placement_group, remove_placement_group

from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.progress import Progress
from pipeline.distributed import internals

WAIT_MINUTES = 30.0
_WAIT_VARIABLE = "LOOKONCE_NODE_WAIT_MINUTES"
_CHECK_SECONDS = 2


def wait_for_room(worker: dict[str, float], count: int, progress: Progress) -> None:
    """Return once `count` such workers fit. Until then, the autoscaler sees them as demand."""
    [(resource, amount)] = worker.items()
    if sum(int(node.get(resource, 0) / amount) for node in internals.free_by_node()) >= count:
        return
    noun = "GPU" if resource == "GPU" else "core"
    wanted = f"a {noun}" if count * amount <= 1 else f"{count * amount:g} {noun}s"
    minutes, up = _minutes(), ray.cluster_resources().get(resource, 0)
    group = placement_group([worker] * count)
    try:
        if group.wait(_CHECK_SECONDS):  # a run that has just ended takes a moment to leave
            return
        state = f"The cluster has {up:g} {noun}{'s' * (up != 1)}" if up else f"No {noun} is up yet"
        progress.say(f"{state}. Waiting up to {minutes:g} minutes for {wanted} to be free.")
        deadline = time.monotonic() + 60 * minutes
        while not group.wait(1):  # a longer wait could not be interrupted
            if time.monotonic() > deadline:
                raise _gave_up(wanted, resource)
    finally:
        remove_placement_group(group)


class Vigil:
    """For the middle of a run, when every node that has `resource` may be lost."""

    def __init__(self, resource: str, progress: Progress) -> None:
        self._resource, self._progress, self._minutes = resource, progress, _minutes()
        self._checked = time.monotonic()
        self._lacking_since: float | None = None

    def check(self) -> None:
        """Call as often as is convenient. Raises once the wait is over."""
        if (now := time.monotonic()) - self._checked < _CHECK_SECONDS:
            return
        self._checked = now
        if ray.cluster_resources().get(self._resource):
            self._lacking_since = None
        elif internals.started_by_this_process():  # so no node will come
            raise LookonceError(
                "Ray's processes on this machine have died, most likely for want of memory. "
                "Run again to resume."
            )
        elif self._lacking_since is None:
            self._lacking_since = now
            self._progress.say(
                f"The last {self._resource} node was lost. "
                f"Waiting up to {self._minutes:g} minutes for another."
            )
        elif now - self._lacking_since > 60 * self._minutes:
            raise _gave_up(f"a {self._resource} node", self._resource)


def _minutes() -> float:
    text = os.environ.get(_WAIT_VARIABLE) or str(WAIT_MINUTES)
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"{_WAIT_VARIABLE} is {text!r}. Give a number, such as 30.") from None


def _gave_up(wanted: str, resource: str) -> LookonceError:
    other_way = ", or use --device cpu" if resource == "GPU" else ""
    return LookonceError(
        f"Gave up waiting for {wanted} after {_minutes():g} minutes. `ray status` says why no node "
        f"came. Run again to resume, with more nodes allowed or fewer --workers{other_way}."
    )
