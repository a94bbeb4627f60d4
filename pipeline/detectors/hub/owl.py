"""OWL-ViT and OWLv2: models that find whatever they are given the name of.

The image tower gives a box and an embedding for each patch, and knows nothing of the names. So one
compiled tower serves every `--find`, and a name costs one dot product for each patch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.core.digest import fingerprint
from pipeline.core.helper import Helper
from pipeline.core.names import counted
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Detector, Device, Portable, Precision
from pipeline.detectors.engine import OpenVinoRunner, compiled_graph
from pipeline.detectors.hub.model import SnapshotModel
from pipeline.detectors.hub.owl_processing import OwlProcessing, TowerShape
from pipeline.detectors.hub.prompts import as_entries, phrases
from pipeline.detectors.hub.snapshot import WEIGHTS
from pipeline.detectors.precisions import choose_precision
from pipeline.storage.cache import cache_folder, cached, file_hash

OWL_FAMILY = ("owlvit", "owlv2")
#: Raise it when the same weights would give another graph.
_GRAPH_VERSION = 2
#: Measured activation ranges, by the SHA-256 of the weights. See docs/find.md for the loss in mAP.
_RANGES = {
    "4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b": "owlvit-base-patch32",
}
_GPU_BATCH_SIZE = 32


@dataclass(frozen=True)
class OwlModel(SnapshotModel):
    prompts: dict[str, str]  # each class's description, sorted by name

    @property
    def id(self) -> str:
        content = fingerprint(self.snapshot.content, self.classes, self._phrases)
        return f"{self.snapshot.model_type}-{content[:12]}"

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.prompts)

    @property
    def input_size(self) -> int:
        return TowerShape.of(self.snapshot).side

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        measured = self.ranges_file is not None
        no_int8 = f"{self.snapshot} has no int8 calibration. Use --precision bf16 or fp32."
        return choose_precision(
            device, precision, int8_is_safe=measured, no_int8=None if measured else no_int8
        )

    @property
    def ranges_file(self) -> Path | None:
        weights = self.snapshot.files.get(WEIGHTS)
        name = weights and _RANGES.get(weights.sha256)
        return Path(__file__).with_name(f"{name}.safetensors") if name else None

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        """The names are embedded here, so every worker compares with the very same numbers."""
        names = super().pin(progress)

        def embed(path: Path) -> None:
            progress.say(f"Embedding {counted(len(self.prompts), 'name')} to find.")
            with Helper() as helper:
                function = "pipeline.detectors.hub.owl_torch:save_queries"
                helper.call(function, self.snapshot, self._phrases, path)

        return [*names, cached("models", self.queries_file.name, embed).name]

    @property
    def queries_file(self) -> Path:
        """An embedding for each class, [C, D]."""
        return cache_folder("models") / f"{fingerprint(self.snapshot.files, self._phrases)}.npy"

    def portable(self) -> Portable:
        return replace(super().portable(), find=as_entries(self.prompts))

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        """On CPUs, this imports neither torch nor transformers."""
        processing = OwlProcessing(TowerShape.of(self.snapshot), np.load(self.queries_file))
        if device == "cpu":
            from pipeline.detectors.cpu import CpuDetector

            tower = self._compiled_tower(precision)
            run = OpenVinoRunner(tower, threads, precision, snippets=True)
            return CpuDetector(processing, run, threads)

        from pipeline.detectors.cuda import CudaDetector, cuda_device
        from pipeline.detectors.hub.owl_torch import BatchedTower

        network = BatchedTower(self.snapshot, cuda_device(), precision)
        return CudaDetector(processing, network, threads, _GPU_BATCH_SIZE, record=False)

    def _compiled_tower(self, precision: Precision) -> Path:
        ranges = self.ranges_file if precision == "int8" else None
        key = self.snapshot.content, ranges and file_hash(ranges), _GRAPH_VERSION
        build = "pipeline.detectors.hub.owl_graph:build_tower"
        return compiled_graph(key, build, self.snapshot, ranges, precision=precision, snippets=True)

    @property
    def _phrases(self) -> list[list[str]]:
        return [phrases(description) for description in self.prompts.values()]
