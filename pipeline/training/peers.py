"""The other workers of a data-parallel run, if there are any."""

from typing import Any, TypeVar

from torch import distributed, nn

Item = TypeVar("Item")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_gather(mine: list[Item]) -> list[Item]:
    """Every worker's items, in order of rank."""
    if count() == 1:
        return mine
    everyones: list[Any] = [None] * count()
    distributed.all_gather_object(everyones, mine)
    return [item for items in everyones for item in items]


def averaging_gradients(module: nn.Module) -> nn.Module:
    if count() == 1:
        return module
    return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False)


def average_statistics(module: nn.Module) -> None:
    """Each worker's batch norm has seen only its own images."""
    for norm in module.modules() if count() > 1 else ():
        for statistic in norm.buffers(recurse=False) if norm.training else ():
            if statistic.is_floating_point():
                distributed.all_reduce(statistic)
                statistic.div_(count())
