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
        is_first_use = not all(path.exists() for path in self.snapshot.pinned().values())
        names = self.snapshot.pin(progress)
        if is_first_use:
            progress.say(
                f"Each machine that runs {self.snapshot} on CPUs first compiles it, "
                "which takes up to a minute. Later runs reuse that."
            )
        return names

    def portable(self) -> Portable:
        self.snapshot.pin(SILENT)
        return Portable(self.snapshot.pinned())
