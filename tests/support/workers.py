"""Labelling without Ray, to save starting an actor where that is not at issue."""

from contextlib import contextmanager
from functools import partial

from pipeline.labelling.labeller import Labeller


class InProcessWorkers:
    device, most_at_once = "cpu", 1

    def __init__(self, model, precision):
        self.model, self.precision = model, model.choose_precision("cpu", precision)

    def label(self, tasks, job):
        labeller = Labeller(job, partial(self.model.open, "cpu", self.precision, 2))
        return map(labeller.label, tasks)


def label_in_process(monkeypatch):
    @contextmanager
    def workers(model, tasks, *, precision, **_others):
        model.pin()
        yield InProcessWorkers(model, precision)

    monkeypatch.setattr("pipeline.distributed.labelling.labelling_workers", workers)
