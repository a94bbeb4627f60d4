"""Training data as the job would see it, without Ray."""

from pipeline.inputs.sources import find_input, group_sources
from pipeline.training.dataset import Dataset, survey


def surveyed(folder):
    groups = list(group_sources(find_input(folder).sources))
    records, remarks = survey((0, groups[0]), None, False)
    return Dataset(groups, None, records), remarks
