"""The driver's hold on an OUTPUT: the only code that removes or changes rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline import storage
from pipeline.core.progress import Progress
from pipeline.core.threads import threaded_map
from pipeline.metrics.thresholds import Thresholds
from pipeline.results import amending, journal, scoring
from pipeline.results.copies import count_copies
from pipeline.results.destination import Destination
from pipeline.results.model_records import record_model
from pipeline.results.output import Output
from pipeline.results.runs import Run, refuse_foreign_files
from pipeline.results.staging import StagedPart, Staging
from pipeline.results.swap import Change, finish_swap, swap
from pipeline.results.units import Unit, table_file
from pipeline.storage import parquet
from pipeline.storage.lease import check_held, exclusive


@contextmanager
def writing(uri: str, progress: Progress) -> Iterator["OutputWriter"]:
    """Wait for other runs, take the lease, and finish whatever a dead run left."""
    refuse_foreign_files(uri)
    with exclusive(uri, progress) as lease:
        finish_swap(uri, lease)
        output = OutputWriter(uri, lease)
        output.ledger.settle()
        output.commit_revisions()
        yield output


class OutputWriter(Output):
    def __init__(self, uri: str, lease: str) -> None:
        super().__init__(uri)
        self._lease = lease

    def begin(
        self,
        run: Run,
        classes: Sequence[str],
        trained_on: Iterable[str],
        revisions: Collection[str],
    ) -> Destination:
        """Let workers add rows. Anything staged, but for these revisions, is out of date."""
        storage.delete(Staging(self.uri).files_except(revisions))
        record_model(self.uri, run.model, classes, trained_on)
        journal.mark_started(self.uri, run.id, run.night)
        return Destination(self.uri, self._lease, run.night)

    def commit(self) -> int:
        """Take in what workers wrote. Returns how many new images are copies of earlier ones."""
        new = self.ledger.catch_up()
        self.check_held()
        self.ledger.settle()
        self.commit_revisions()
        return count_copies(self, new)

    def commit_revisions(self) -> None:
        """Replace the rows of each source whose new ones are whole."""
        staging, taken, ready = Staging(self.uri), set[str](), []
        whole = staging.whole()
        for parts in whole:
            if taken.isdisjoint(parts[0].earlier) and all(map(self._still_fits, parts)):
                taken.update(parts[0].earlier)
                ready.append(parts)
        self._swap(threaded_map(lambda parts: amending.revised(self, parts), ready, 8))
        unfinished = staging.revisions.keys() - {parts[0].revision for parts in whole}
        storage.delete(staging.files_except(unfinished))

    def remove_sources(self, names: Mapping[str, Collection[str]]) -> None:
        """Remove every row of these sources, which are given by the id of their unit."""
        units = [self.ledger.units[id] for id in names if id in self.ledger.units]
        self._swap(threaded_map(lambda u: amending.without_sources(self, u, names[u.id]), units, 8))

    def update_ap(self) -> tuple[pa.Table, list[list[str]]]:
        """Bring `ap` up to date. Also returns each group of pictures that took the same label.

        They lose their scores, since nothing tells which of them the label describes.
        """
        if (ap := scoring.current_ap(self.uri, self.units)) is not None:
            return ap, []
        contests = scoring.contests(self.uri, self.units)
        contested: dict[Unit, list[str]] = defaultdict(list)
        for rivals in contests:
            for image, unit in rivals.items():
                if unit:
                    contested[unit].append(image)
        self._swap(amending.without_scores(self, *losing) for losing in contested.items())
        return scoring.write_ap(self.uri, self.units), [sorted(rivals) for rivals in contests]

    def update_verdicts(self, thresholds: Thresholds) -> int:
        """Give the thresholds' own model's boxes new verdicts. Returns how many images that is."""
        stale = self.stale_verdicts(thresholds)

        def mark(version: str) -> None:
            self.ledger.units |= {unit.id: replace(unit, thresholds=version) for unit in stale}
            self.ledger.save()

        def rewrite(unit: Unit) -> None:
            rows = self.table("detections", unit)
            verdicts = thresholds.verdicts(rows["label"], np.asarray(rows["score"]))
            rows = rows.set_column(rows.column_names.index("verdict"), "verdict", verdicts)
            parquet.write_table(table_file(self.uri, "detections", unit), rows)

        if stale:
            mark("being rewritten")  # so that an interruption leaves none of them looking current
            list(threaded_map(rewrite, stale))
            mark(thresholds.version)
        return sum(unit.images for unit in stale)

    def check_held(self) -> None:
        check_held(self._lease)

    def _still_fits(self, staged: StagedPart) -> bool:
        """Whether the units that it revises are as they were when it was staged."""
        for id, stamp in staged.earlier.items():
            unit = self.ledger.units.get(id)
            if not unit or unit.stamp != stamp or (id in staged.kept and self.missing(unit)):
                return False
        return True

    def _swap(self, changes: Iterable[Change]) -> None:
        swap(self.ledger, self._lease, list(changes))
