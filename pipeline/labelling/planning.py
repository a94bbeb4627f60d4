"""Comparing an input with the ledger, to find the work that is new or has changed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.kinds import Kind
from pipeline.core.names import counted
from pipeline.inputs.sources import UNIT_BYTES, Input, Source, group_sources
from pipeline.results import Output, Unit
from pipeline.results.earlier import Revision
from pipeline.results.holdings import Alias, Held, Holdings
from pipeline.results.units import Covered

Existing = Literal["refuse", "relabel", "keep"]
# A video's length is unknown until it is opened. This many bytes times --fps may fill a unit.
_VIDEO_UNIT_BYTES = UNIT_BYTES // 4


@dataclass(frozen=True)
class Task:
    """A shard, a video, or a group of loose files. No two tasks touch the same earlier unit."""

    sources: tuple[Source, ...]
    done_parts: frozenset[int] = frozenset()
    revision: Revision | None = None  # set if OUTPUT holds rows of these sources that are stale

    @property
    def size(self) -> int:
        return max(1, sum(source.entry.size for source in self.sources))

    @property
    def units(self) -> int:
        """About how many slices it has."""
        source = self.sources[0]
        if source.kind is Kind.VIDEO:
            return math.ceil(self.size * min(max(source.fps, 1), 30) / _VIDEO_UNIT_BYTES)
        return math.ceil(self.size / UNIT_BYTES) if source.kind is Kind.SHARD else 1

    @property
    def is_large(self) -> bool:
        """A large source is indexed once and its slices shared out, so that no actor waits."""
        return self.units > 1


@dataclass(frozen=True, kw_only=True)
class Policy:
    model: str
    min_score: float
    existing: Existing = "refuse"
    retry_errors: bool = False
    keeps_fps: bool = False  # none was asked for, so a video stays at the rate that OUTPUT has
    class_names: Mapping[str, str] = field(default_factory=dict)

    def made(self, unit: Unit) -> bool:
        return (unit.model, unit.min_score) == (self.model, self.min_score)

    def accepts(self, unit: Unit) -> bool:
        """Whether the unit's boxes may stay."""
        return self.made(unit) or self.existing == "keep"

    def others_in(self, output: Output) -> list[Unit]:
        """The units that hold another model's or threshold's boxes."""
        return [
            unit for unit in output.ledger.units.values() if unit.images and not self.made(unit)
        ]


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    aliases: list[Alias] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by identity, where rows have another
    skipped_images: int = 0
    skipped_errors: int = 0
    resampled_videos: int = 0  # those that OUTPUT holds at another --fps
    revised_images: int = 0  # the rows that are checked, and replaced where they are stale


def plan_work(found: Input, output: Output, policy: Policy) -> Plan:
    if policy.existing == "refuse":
        _refuse_mixing(output, policy)
    holdings, plan = Holdings(output, found.sources), Plan()
    fresh: list[Source] = []
    revised: dict[tuple[Unit, ...], list[Source]] = defaultdict(list)
    for source in found.sources:
        source, earlier = holdings.find(source)
        if source.name != source.identity:
            plan.names[source.identity] = source.name
        if policy.keeps_fps and source.fps and earlier:
            source = source._replace(fps=_fps_of(earlier[0][1]) or source.fps)
        source = _with_class_names(_with_earlier_splits(source, earlier), policy)
        if any(
            output.missing(unit)
            or _rows_are_stale(unit, covered, source, policy)
            or _scores_are_stale(unit, covered, source, policy, found.labels is not None)
            for unit, covered in earlier
        ):
            revised[tuple(unit for unit, _ in earlier)].append(source)
            plan.resampled_videos += bool(source.fps) and source.fps != _fps_of(earlier[0][1])
            plan.revised_images += sum(covered.images for _, covered in earlier)
            continue
        plan.skipped_images += sum(covered.images for _, covered in earlier)
        plan.skipped_errors += sum(covered.errors for _, covered in earlier)
        done = frozenset(unit.part for unit, _ in earlier)
        if not earlier:
            fresh.append(source)
        elif len(done) < earlier[0][0].parts:
            plan.tasks.append(Task((source,), done))

    staged = output.staged_parts() if revised else {}
    for units, sources in revised.items():
        revision = _revision(sources, units, output, policy)
        plan.tasks.append(Task(tuple(sources), staged.get(revision.key, frozenset()), revision))
    plan.tasks += map(Task, group_sources(fresh))
    plan.aliases = holdings.aliases
    return plan


def _revision(
    sources: Sequence[Source], units: tuple[Unit, ...], output: Output, policy: Policy
) -> Revision:
    missing = {unit.id: lost for unit in units if (lost := output.missing(unit))}
    stamps = sorted(unit.stamp for unit in units)
    key = fingerprint(list(map(Covered.of, sources)), stamps, missing, vars(policy))
    return Revision(key, units, missing)


def _with_earlier_splits(source: Source, earlier: Held) -> Source:
    """Asking for another of a shard's lists adds to what OUTPUT holds of it."""
    if not source.splits or not earlier:
        return source
    before = earlier[0][1].splits
    return source._replace(splits=tuple(sorted({*before, *source.splits})) if before else ())


def _with_class_names(source: Source, policy: Policy) -> Source:
    """Renaming a class changes the labels."""
    if not policy.class_names or not _may_show_labels(source):
        return source
    version = fingerprint(source.labels_version, policy.class_names)
    return source._replace(labels_version=version)


def _may_show_labels(source: Source) -> bool:
    """A shard may hold labels that only reading it shows."""
    return bool(source.labels_version) or source.kind is Kind.SHARD


def _fps_of(covered: Covered) -> float:
    """0 for a file that was not taken for a video."""
    _, sampled, fps = covered.version.rpartition("@")
    return float(fps) if sampled else 0


def _rows_are_stale(unit: Unit, covered: Covered, source: Source, policy: Policy) -> bool:
    return (
        (covered.identity, covered.version) != (source.identity, source.version)
        or tuple(covered.splits) != source.splits
        or not policy.accepts(unit)
        or (policy.retry_errors and covered.errors > 0)
    )


def _scores_are_stale(
    unit: Unit, covered: Covered, source: Source, policy: Policy, labels_are_named: bool
) -> bool:
    """Labels that this run is not shown have not changed."""
    if _may_show_labels(source):
        is_scorable_now = covered.unscored and policy.made(unit)
        return is_scorable_now or source.labels_version != covered.labels_version
    return labels_are_named and covered.claims > covered.labelled  # a lost contest is now settled


def _refuse_mixing(output: Output, policy: Policy) -> None:
    if others := policy.others_in(output):
        images = counted(sum(unit.images for unit in others), "image")
        raise UsageError(
            f"{output.uri} holds {images} labelled by "
            f"{others[0].model} at --min-score {others[0].min_score:g}, and this run would use "
            f"{policy.model} at {policy.min_score:g}. Add --relabel to replace those labels, or "
            "--keep-existing to label only what is new."
        )
