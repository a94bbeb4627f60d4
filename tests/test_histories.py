"""Random histories of inputs, labels, runs and faults, against a plain model of OUTPUT."""

import itertools
import os
import shutil
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pipeline
from pipeline.core.digest import content_hash
from pipeline.core.errors import LookonceError
from pipeline.core.pictures import EncodedPicture
from pipeline.core.progress import SILENT
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.wrapper import ModelWrapper
from pipeline.results import Output, writing
from pipeline.results.runs import Run
from tests.support.faults import CHANGES, EVERY_CALL, Death, die_at, fill_disk_after
from tests.support.history import UNREADABLE, Request, Setup, after_run, is_refused
from tests.support.scenes import COLOURS, put, scene, tar_bytes, zip_bytes

LOOSE = ["a.png", "b.png", "c.png", "sub/d.png", "sub/e.png"]
SHARDS = {"s.tar": tar_bytes, "sub/t.zip": zip_bytes}
LINKS = {"latest": "sub", "link.png": "a.png", "link.tar": "s.tar"}
#: Each place for a picture, as its source and its key. No two share a name.
SLOTS = [(path, os.path.basename(path)) for path in LOOSE] + [
    (shard, f"{shard[-5]}{number}.png") for shard in SHARDS for number in range(5)
]
TABLES = ("images", "detections", "matches", "truths")

slots, sources = st.sampled_from(SLOTS), st.sampled_from([*LOOSE, *SHARDS])
faults = st.one_of(
    st.tuples(st.just(die_at), st.integers(1, 120), st.just(EVERY_CALL)),
    st.tuples(st.just(die_at), st.integers(1, 45), st.just(CHANGES)),
    st.tuples(st.just(fill_disk_after), st.integers(0, 25)),
)
requests = st.fixed_dictionaries(
    {
        "scope": st.sampled_from(["", "", "", "", "sub", "a.png", *LINKS]),
        "named": st.booleans(),
        "model": st.sampled_from([0, 0, 1]),
        "min_score": st.sampled_from([0.2, 0.2, 0.2, 0.6]),
        "existing": st.sampled_from(["refuse", "relabel", "keep", "keep"]),
        "retry_errors": st.booleans(),
    }
)


@cache
def png(seed):
    return b"no picture" if seed == UNREADABLE else scene(seed, 2).png()


@cache
def xml(seed):
    return b"<annotation>" if seed == UNREADABLE else scene(seed, 2).xml()


@dataclass(frozen=True)
class Watched(ModelWrapper):
    """A real model, opened once, that notes each picture that it is given."""

    detector: object
    seen: set

    def open(self, *_how):
        return self

    def predict(self, pictures, floor):
        self.seen.update(picture.encoded for picture in pictures)
        return self.detector.predict(pictures, floor)


def change(**strategies):
    """A rule that is most often followed by a run, since hypothesis would pick too few."""

    def decorate(function):
        def step(self, arguments, request, fault, second_fault):
            function(self, **arguments)
            if request:
                self.detect(fault, second_fault, **request)

        step.__name__ = function.__name__
        return rule(
            arguments=st.fixed_dictionaries(strategies),
            request=st.one_of(requests, requests.map(dict), st.none()),
            fault=st.none() | faults,
            second_fault=st.none() | faults,
        )(step)

    return decorate


class History(RuleBasedStateMachine):
    def __init__(self, folder, models, counts):
        super().__init__()
        self.folder, self.models, self.counts = folder, models, counts
        self.inputs, self.named, self.out = folder / "in", folder / "labels", folder / "out"
        self.seeds, self.clock = itertools.count(), itertools.count(10**9)
        self.pictures, self.labels = {}, {False: {}, True: {}}  # by slot; True is under --labels
        self.damaged, self.unfinished = set(), set()
        self.known_rows = {}
        self.held = {}  # rows by source, then by key
        put(self.named, {"spare.xml": xml(0)})
        (self.inputs / "sub").mkdir(parents=True)
        counts["histories"] += 1

    def teardown(self):
        shutil.rmtree(self.folder)

    # The inputs and their labels

    @initialize(
        chosen=st.lists(st.sampled_from(["", "beside", "named", "none"]), min_size=15),
        request=requests,
        fault=st.none() | faults,
    )
    def fill(self, chosen, request, fault):
        for slot, labels in zip(SLOTS, chosen, strict=False):
            if labels != "none":
                self.pictures[slot] = seed = next(self.seeds)
                if labels:
                    self.labels[labels == "named"][slot] = seed
        for source in (*LOOSE, *SHARDS):
            self.save(source)
        for slot in self.labels[True]:
            self.save_label(slot, named=True)
        self.detect(fault, None, **request | {"scope": ""})

    @change(slot=slots, how=st.sampled_from(["new", "new", "unreadable", "gone"]))
    def change_picture(self, slot, how):
        self.pictures[slot] = next(self.seeds) if how == "new" else UNREADABLE
        if how == "gone":
            del self.pictures[slot]
        self.save(slot[0])

    @change(slot=slots, named=st.booleans(), how=st.sampled_from(["new", "right", "bad", "gone"]))
    def change_label(self, slot, named, how):
        seeds = {"right": max(self.pictures.get(slot, 0), 0), "bad": UNREADABLE if named else 0}
        self.labels[named][slot] = seeds.get(how, next(self.seeds))
        if how == "gone":
            del self.labels[named][slot]
        self.save_label(slot, named)

    @change(source=sources)
    def touch(self, source):
        self.save(source)

    @change(link=st.sampled_from(list(LINKS)))
    def link(self, link):
        with suppress(FileExistsError):
            (self.inputs / link).symlink_to(LINKS[link])

    @change(source=st.sampled_from(list(SHARDS)))
    def damage(self, source):
        """A tar is cut short. A zip reads well up to its last picture."""
        if (path := self.inputs / source).exists() and source not in self.damaged:
            data = bytearray(path.read_bytes())
            if source.endswith(".zip"):
                key = max(key for own, key in self.pictures if own == source)
                data[data.index(key.encode()) + len(key) + 4] ^= 0xFF
            self.write(path, data if source.endswith(".zip") else data[:600])
            self.damaged.add(source)

    def save(self, source):
        own = [slot for slot in SLOTS if slot[0] == source and slot in self.pictures]
        files = {key: png(self.pictures[source, key]) for _, key in own}
        self.damaged.discard(source)
        if source in SHARDS:
            beside = [slot for slot in own if slot in self.labels[False]]
            files |= {slot[1][:-3] + "xml": xml(self.labels[False][slot]) for slot in beside}
            self.write(self.inputs / source, SHARDS[source](files) if own else None)
        else:
            self.write(self.inputs / source, files.get(os.path.basename(source)))
            self.save_label((source, os.path.basename(source)), named=False)

    def save_label(self, slot, named):
        if slot[0] in SHARDS and not named:
            return self.save(slot[0])
        path = self.named / slot[1] if named else self.inputs / slot[0]
        seed = self.labels[named].get(slot)
        return self.write(path.with_suffix(".xml"), None if seed is None else xml(seed))

    def write(self, path, data):
        if data is None:
            return path.unlink(missing_ok=True)
        path.write_bytes(data)
        return os.utime(path, (now := next(self.clock), now))

    # What happens to OUTPUT

    @change()
    def wait(self):
        """Nothing changes."""

    @precondition(lambda self: self.held)
    @rule(source=sources, fault=st.none() | faults)
    def forget(self, source, fault):
        if source in self.held:
            expected = {name: rows for name, rows in self.held.items() if name != source}
            went_well = self.attempt(fault, pipeline.forget, self.out, self.inputs / source)
            assert went_well or fault
            if not went_well:
                self.recover(None)
            self.check(expected, may_lag=() if went_well else [source])
            self.check_ap()

    @change(table=st.sampled_from(TABLES), number=st.integers(0, 9))
    def delete_a_table_file(self, table, number):
        whole = [unit for unit in Output(self.out).units if table in unit.tables]
        if whole:
            unit = whole[number % len(whole)]
            for row in Output(self.out).table("images", unit).to_pylist():
                source, key = self.slot_of(row["image"])
                self.held[source][key] = self.held[source][key]._replace(lost=frozenset([table]))
            (self.out / table / f"night={unit.night}/{unit.id}.parquet").unlink()
            self.counts["files deleted"] += 1

    def detect(self, fault, second_fault, scope, named, model, min_score, existing, retry_errors):
        watched = self.models[model]
        request = Request(Setup(watched.id, min_score), existing, retry_errors)
        expected, needed, failing = self.predict(scope, named, request)
        is_refusal = is_refused(self.held, request)
        watched.seen.clear()
        went_well = self.attempt(
            fault,
            pipeline.detect,
            self.inputs / scope,
            self.out,
            model=watched,
            labels=self.named if named else None,
            min_score=min_score,
            relabel=existing == "relabel",
            keep_existing=existing == "keep",
            retry_errors=retry_errors,
            max_error_share=1,
        )
        assert watched.seen <= needed, "the network ran on a picture for no reason"
        is_disturbed = fault and not went_well
        if is_disturbed:
            self.recover(second_fault)
        if is_refusal or not self.reached(scope):
            assert not went_well
            self.check(self.held, may_lag=())
            return
        assert went_well or fault or failing or (not scope and any(map(self.dangles, LINKS)))
        self.check(expected, may_lag=expected if is_disturbed else failing)
        self.check_ap()
        self.counts["runs that met a fault" if is_disturbed else "runs"] += 1

    def recover(self, fault):
        """Do what the next run does first, which may meet a fault of its own."""

        def reopen():
            with writing(str(self.out), SILENT) as output:
                output.update_ap()

        self.read_tables()
        if fault:
            self.attempt(fault, reopen)
            self.read_tables()
        reopen()

    def attempt(self, fault, function, *arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Run, "night", f"2030-01-{next(self.clock) // 8 % 28 + 1:02}")
            if fault:
                fault[0](fault[1], patch, *fault[2:])
            try:
                function(*arguments, **options)
            except (Death, LookonceError):
                return False
        return True

    def dangles(self, link):
        return (self.inputs / link).is_symlink() and not (self.inputs / link).exists()

    def reached(self, scope):
        if not (self.inputs / scope).exists():
            return set()
        present = {source for source, _ in self.pictures}
        return {source for source in present if source.startswith(LINKS.get(scope, scope))}

    def predict(self, scope, named, request):
        """What a run should leave, the pictures that it may look at, and the sources that fail."""
        expected, needed, failing = dict(self.held), set(), set()
        for source in self.reached(scope):
            rows = expected[source] = {}
            for slot in (slot for slot in self.pictures if slot[0] == source):
                # Nothing is named like a link to a loose picture.
                label = None if scope == "link.png" else self.labels[named].get(slot)
                if label == UNREADABLE or source in self.damaged:
                    failing.add(source)
                old, picture = self.held.get(source, {}).get(slot[1]), self.pictures[slot]
                rows[slot[1]], takes_network = after_run(old, picture, label, request)
                needed |= {png(picture)} if takes_network else set()
        return expected, needed, failing

    # Looking at it

    def check(self, expected, may_lag):
        """Each source is as `expected`, or, if it may lag, whole as it was before."""
        tables, output = self.read_tables(), Output(self.out)
        damaged = {self.slot_of(c.name)[0] for u in output.damaged_units for c in u.covered}
        found = {source for source, _ in tables}
        now = {}
        for source in {*expected, *self.held, *found}:
            old, new = self.held.get(source, {}), expected.get(source, {})
            seen = {key: rows for (own, key), rows in tables.items() if own == source}
            states = [new, old] if source in may_lag else [new]
            # Only a shard that OUTPUT has never held whole may be there in part.
            may_grow = source in may_lag and (not old or source in self.unfinished)
            if may_grow and old.items() <= new.items():
                states.append({key: row for key, row in new.items() if key in seen or key in old})
            fitting = [state for state in states if self.fits(state, seen, source in damaged)]
            assert fitting, f"{source} holds {seen}, and should hold one of {states}"
            state = fitting[0]
            if state is new and source not in may_lag:
                self.unfinished.discard(source)
            elif may_grow:
                self.unfinished.add(source)
            now |= {source: state} if state else {}
        self.held = now

    def fits(self, state, seen, is_damaged):
        if is_damaged != any(row.lost for row in state.values()) or seen.keys() - state.keys():
            return False
        if any(row.truth == UNREADABLE for row in state.values()):
            return False  # no run can have read that label
        whole = {key: row for key, row in state.items() if not row.lost}
        return all(seen.get(key) == self.rows_of(row) for key, row in whole.items())

    def rows_of(self, row):
        if row not in self.known_rows:
            self.known_rows[row] = self.work_out(row)
        return self.known_rows[row]

    def work_out(self, row):
        rows = {
            "images": [(content_hash(png(row.picture)), row.setup.model, row.truth is not None)]
        }
        if row.picture == UNREADABLE:
            return rows
        [model] = [model for model in self.models if model.id == row.setup.model]
        [(_, found)] = model.detector.predict([EncodedPicture(png(row.picture))], 0.001)
        boxes = [
            (COLOURS[number], round(score, 4), tuple(box.round().tolist()))
            for number, score, box in zip(
                found.classes, found.scores.tolist(), found.boxes, strict=True
            )
        ]
        rows["detections"] = [box[:2] for box in boxes if box[1] >= row.setup.min_score]
        if row.truth is not None:
            truth = {(name, tuple(box)) for name, box in scene(row.truth, 2).objects}
            rows["truths"] = list(truth)
            hits = {(name, box) for name, _, box in boxes} & truth
            rows["matches"] = [(name, score, (name, box) in hits) for name, score, box in boxes]
            rows["matches"] += [(name, 0, False) for name, _ in truth - hits]
        return {table: sorted(listed) for table, listed in rows.items() if listed}

    def read_tables(self):
        """Every row by slot, straight from the files. None may be there twice, at any moment."""
        tables = defaultdict(dict)
        for table in TABLES:
            for file in (self.out / table).glob("*/[!.]*"):
                own = defaultdict(list)
                for row in pq.ParquetFile(file).read().to_pylist():
                    own[self.slot_of(row["image"])].append(essence(table, row))
                for slot, rows in own.items():
                    assert table not in tables[slot], f"{slot} is in two files of {table}"
                    tables[slot][table] = sorted(rows)
        return tables

    def slot_of(self, image):
        path, _, key = image.removeprefix(f"{self.inputs}/").partition("#")
        source = LINKS.get(path, path)
        return source, key or os.path.basename(source)

    def check_ap(self):
        rows = [row for rows in self.held.values() for row in rows.values()]
        expected = Counter(
            (row.setup.model, name)
            for row in rows
            if row.truth is not None and not row.lost
            for name, _ in scene(row.truth, 2).objects
        )
        ap = [r for r in Output(self.out).read("ap").to_pylist() if r["protocol"] == "voc07"]
        assert {(r["model"], r["label"]): r["truths"] for r in ap if r["truths"]} == expected


def essence(table, row):
    if table == "images":
        return row["content_hash"], row["model"], row["has_labels"]
    if table == "truths":
        return row["label"], (row["x_min"], row["y_min"], row["x_max"], row["y_max"])
    box = row["label"], round(row["score"] or 0, 4)
    return box if table == "detections" else (*box, row["outcome"] == "correct")


@pytest.mark.parametrize(
    "histories", [15, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_output_holds_what_its_history_says(
    histories, in_process, model, worse_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipeline.inputs.shards.SLICE_IMAGES", 2)
    monkeypatch.setattr("pipeline.inputs.sources.GROUP_FILES", 3)
    monkeypatch.setattr(os, "fsync", lambda _descriptor: None)  # no power is cut here
    models, counts, numbers = [], Counter(), itertools.count()
    for described in map(open_model, (model, worse_model)):
        described.pin()
        models.append(Watched(described, described.open("cpu", "int8", 1), set()))
    run_state_machine_as_test(
        lambda: History(tmp_path / str(next(numbers)), models, counts),
        settings=settings(
            max_examples=histories,
            stateful_step_count=8,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(dict(counts))
    assert counts["histories"] >= histories and counts["runs that met a fault"] > histories / 4
