"""Measuring the activation ranges that an OWL model needs for int8. See docs/find.md."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from pipeline.core.pictures import Picture
from pipeline.detectors.engine import OpenVinoRunner
from pipeline.detectors.hub.owl_processing import OwlProcessing, TowerShape
from pipeline.detectors.hub.snapshot import Snapshot


def save_ranges(snapshot: Snapshot, pictures: Iterable[Picture], path: Path) -> None:
    """Save each channel's least, greatest and mean value over `pictures`. Pin `snapshot` first."""
    from pipeline.detectors.hub.owl_graph import Tower
    from pipeline.detectors.quiet_openvino import openvino, ops

    tower = Tower(snapshot, {})
    reductions = ops.reduce_min, ops.reduce_max, ops.reduce_mean
    outputs = [
        ops.concat([reduce(inputs, 1) for reduce in reductions], 0)
        for inputs in tower.rounded.values()
    ]
    run = OpenVinoRunner(openvino.Model(outputs, [tower.pixels]), 1, "fp32", snippets=True)
    processing = OwlProcessing(TowerShape.of(snapshot), np.empty(0))
    by_picture = [run(processing.prepare(picture)[0][None]) for picture in pictures]
    ranges = {}
    for name, seen in zip(tower.rounded, zip(*by_picture, strict=True), strict=True):
        low, high, mean = np.stack(seen, 1)
        ranges[name] = np.array([low.min(0), high.max(0), mean.mean(0)], np.float16)
    save_file(ranges, path)
