"""Every use of Ray's private parts, each with the reason that no public call will do.

These are what tie the project to one minor version of Ray.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import ray_constants, state, utils, worker
from ray._private.node import Node

_WATCHER = "lookonce.watcher"
_GROWTH = 4  # an actor pool may ask for this many times the cluster that is up


@contextmanager
def starting_quietly(log_monitor: bool) -> Iterator[None]:
    """Leave out three processes for which `ray.init` has no switch.

    The API server probes cloud metadata addresses, even with no dashboard and no usage reports.
    The monitors would only slow the start.
    """
    unwanted = ["start_api_server", "start_monitor"] + ["start_log_monitor"] * (not log_monitor)
    with ExitStack() as undo:
        for name in unwanted:
            undo.callback(setattr, Node, name, getattr(Node, name))
            setattr(Node, name, lambda *_, **__: None)
        yield


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray reads the variable for this as it is imported, before we know that it will be ours."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def container_limits() -> tuple[float, int]:
    """Cores and bytes of free memory, as `ray.init` will count them once it is too late to ask."""
    cores = utils.get_num_cpus(override_docker_cpu_warning=True, truncate=False)
    return cores, utils.estimate_available_memory()


def started_by_this_process() -> bool:
    """Whether `ray.init` made this Ray, rather than joined it. Such a one cannot grow."""
    return worker._global_node is not None and worker._global_node.is_head()


def free_by_node() -> list[dict[str, float]]:
    """The public call gives only the sum, which does not say how wide a worker can be."""
    return list(state.available_resources_per_node().values())


class Execution:
    """One run of a Dataset, on our terms. `watch` hears how many actors are busy, and may raise.

    Left alone, Ray Data asks the autoscaler for a spare worker's room even when the pool is as
    large as it may get, so that a node is rented and never used. Here the only demand is the
    pool's own pending actors. And where Ray would let busy actors finish after an error or an
    interrupt, they are killed, since the run is about to give up its lease. That is also the only
    sure end: Ray forgets an actor that it has asked to exit, and if a thread then keeps Python from
    finishing, the process outlives Ray itself.
    """

    def __init__(self, dataset: Any, watch: Callable[[int], None]) -> None:
        self.watch, self._key = watch, uuid.uuid4().hex
        self.executor: Any = None
        # The context is pickled for workers, so it can hold only our key.
        dataset.context.set_config(_WATCHER, self._key)
        dataset.context.custom_execution_callback_classes = [_Hooks]

    def __enter__(self) -> None:
        _executions[self._key] = self

    def __exit__(self, *_error: object) -> None:
        del _executions[self._key]
        if self.executor:
            self.executor.shutdown(force=True)


_executions: dict[str, Execution] = {}


class _Hooks:
    """A Ray Data `ExecutionCallback`."""

    def before_execution_starts(self, executor: Any) -> None:
        self._execution = _executions[executor._data_context.get_config(_WATCHER)]
        self._execution.executor = executor
        self._pools = [p for op in executor._topology for p in op.get_autoscaling_actor_pools()]
        executor._cluster_autoscaler.on_executor_shutdown()
        executor._cluster_autoscaler = _AsksForNothing(_GROWTH if self._pools else 1)
        shut_down = executor.shutdown
        executor.shutdown = lambda force, exception=None: shut_down(True, exception)

    def on_execution_step(self, _executor: Any) -> None:
        self._execution.watch(sum(pool.num_active_actors() for pool in self._pools))

    def after_execution_succeeds(self, _executor: Any) -> None: ...

    def after_execution_fails(self, _executor: Any, _error: Exception) -> None: ...


class _AsksForNothing:
    """A Ray Data `ClusterAutoscaler` that only sets the budget within which pools may grow."""

    def __init__(self, growth: int) -> None:
        self._growth = growth

    def get_total_resources(self) -> Any:
        from ray.data import ExecutionResources

        total = ray.cluster_resources()
        allowed = {name: self._growth * max(total.get(name, 0), 1) for name in ("CPU", "GPU")}
        return ExecutionResources.from_resource_dict(total | allowed)

    def try_trigger_scaling(self) -> None: ...

    def on_executor_shutdown(self) -> None: ...
