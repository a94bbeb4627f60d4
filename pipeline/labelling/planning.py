"""Comparing an input with the ledger, to find the work that is new or has changed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pipeline.core.errors import UsageError
from pipeline.core.kinds import Kind
from pipeline.core.names import counted, printable
from pipeline.inputs.sources import UNIT_BYTES, Source, group_sources
from pipeline.results.ledger import Ledger
from pipeline.results.units import Covered, Eviction, Unit

Existing = Literal["refuse", "relabel", "keep"]
Held = list[tuple[Unit, Covered]]


@dataclass(frozen=True)
class Task:
    """A shard, or a group of loose files. No two tasks ever touch the same earlier unit."""

    sources: tuple[Source, ...]
    evictions: tuple[Eviction, ...] = ()
    done_parts: frozenset[int] = frozenset()

    @property
    def size(self) -> int:
        return max(1, sum(source.entry.size for source in self.sources))

    @property
    def is_large(self) -> bool:
        """A large shard is read once and its slices shared out, so that no actor waits."""
        return self.sources[0].kind is Kind.SHARD and self.size > UNIT_BYTES


@dataclass(frozen=True, kw_only=True)
class Policy:
    model: str
    min_score: float
    existing: Existing = "refuse"
    retry_errors: bool = False

    def made(self, unit: Unit) -> bool:
        return (unit.model, unit.min_score) == (self.model, self.min_score)

    def others_in(self, ledger: Ledger) -> list[Unit]:
        """The units that hold another model's or threshold's labels."""
        return [unit for unit in ledger.units.values() if unit.images and not self.made(unit)]


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    skipped_images: int = 0
    skipped_errors: int = 0
    replaced_images: int = 0


def plan_work(sources: Sequence[Source], ledger: Ledger, policy: Policy) -> Plan:
    if policy.existing == "refuse":
        _refuse_mixing(ledger, policy)
    held = _held_for(sources, ledger.units.values())
    plan = Plan()
    fresh: list[Source] = []
    replacing: dict[Unit, list[Source]] = defaultdict(list)
    for source in sources:
        earlier = held.get(source.entry.uri, [])
        source = _with_earlier_splits(source, earlier)
        stale = [
            unit for unit, covered in earlier if not _is_current(unit, covered, source, policy)
        ]
        done = {unit.part for unit, _ in earlier} - {unit.part for unit in stale}
        for unit, covered in earlier:
            plan.skipped_images += covered.images * (unit.part in done)
            plan.skipped_errors += covered.errors * (unit.part in done)
            plan.replaced_images += covered.images * (unit.part not in done)
        if earlier and len(done) == earlier[0][0].parts:
            continue
        if source.kind is Kind.SHARD:
            evictions = tuple(
                Eviction(u.id, u.night, [source.entry.uri], whole=True) for u in stale
            )
            plan.tasks.append(Task((source,), evictions, frozenset(done)))
        else:
            (replacing[stale[0]] if stale else fresh).append(source)

    for unit, changed in replacing.items():
        uris = [source.entry.uri for source in changed]
        eviction = Eviction(unit.id, unit.night, uris, whole=len(uris) == len(unit.covered))
        plan.tasks.append(Task(tuple(changed), (eviction,)))
    plan.tasks += map(Task, group_sources(fresh))
    return plan


def _held_for(sources: Sequence[Source], units: Iterable[Unit]) -> dict[str, Held]:
    uris = [printable(source.entry.uri) for source in sources]
    first, last = min(uris, default=""), max(uris, default="")
    held: dict[str, Held] = defaultdict(list)
    for unit in units:
        if unit.first <= last and unit.last >= first:
            for covered in unit.covered:
                held[covered.uri].append((unit, covered))
    return held


def _with_earlier_splits(source: Source, earlier: Held) -> Source:
    """Asking for another of a shard's lists adds to what OUTPUT holds of it."""
    if not source.splits or not earlier:
        return source
    before = earlier[0][1].splits
    return source._replace(splits=tuple(sorted({*before, *source.splits})) if before else ())


def _is_current(unit: Unit, covered: Covered, source: Source, policy: Policy) -> bool:
    if covered.version != source.entry.version or tuple(covered.splits) != source.splits:
        return False
    if not policy.made(unit):
        only_failed = policy.retry_errors and covered.errors == covered.images > 0
        return policy.existing == "keep" and not only_failed
    return covered.labels_version == source.labels_version and not (
        policy.retry_errors and covered.errors
    )


def _refuse_mixing(ledger: Ledger, policy: Policy) -> None:
    if others := policy.others_in(ledger):
        images = counted(sum(unit.images for unit in others), "image")
        raise UsageError(
            f"{ledger.output} holds {images} labelled by "
            f"{others[0].model} at --min-score {others[0].min_score:g}, and this run would use "
            f"{policy.model} at {policy.min_score:g}. Add --relabel to replace those labels, or "
            "--keep-existing to label only what is new."
        )
