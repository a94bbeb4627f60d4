"""Noticing that work is stranded with a lost node.

Ray keeps a dead actor's tasks for when it restarts. With no room for it on the nodes that are
left, that is never, and the other actors sit idle beside work that they could do.
"""

import time

import ray

_LEAST_PATIENCE_SECONDS = 10


class Watchdog:
    def __init__(self) -> None:
        self.has_given_up = False
        self._dead_before = _dead_nodes()
        self._last_result = time.monotonic()
        self._patience: float = _LEAST_PATIENCE_SECONDS

    def saw_result(self, took_seconds: float) -> None:
        self._last_result = time.monotonic()
        self._patience = max(self._patience, 2 * took_seconds)

    def gives_up(self) -> bool:
        """True once a node has died, and no result has come for longer than units take."""
        silent = time.monotonic() - self._last_result > self._patience
        self.has_given_up = silent and bool(_dead_nodes() - self._dead_before)
        return self.has_given_up


def _dead_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
