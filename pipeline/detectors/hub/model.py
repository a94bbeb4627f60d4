"""What every model from a transformers snapshot has in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Portable
from pipeline.detectors.hub.snapshot import Snapshot


@dataclass(frozen=True)
class SnapshotModel:
    snapshot: Snapshot

    @property
    def origin(self) -> str | None:
        """`hf:OWNER/NAME@COMMIT`, for a model from the hub."""
        return str(self.snapshot) if self.snapshot.repository else None

    @property
    def thresholds_uri(self) -> str | None:
        return None

    def trained_on(self) -> frozenset[str]:
        return frozenset()

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        return self.snapshot.pin(progress)

    def portable(self) -> Portable:
        self.snapshot.pin(SILENT)
        return Portable(self.snapshot.pinned())
