"""Promotion, and what a registry keeps of each kind of model."""

import shutil
from functools import partial

import pytest

import pipeline
from pipeline.core.digest import content_hash
from pipeline.core.errors import UsageError
from pipeline.detectors.catalogue import open_model
from pipeline.storage.registry import Registry
from pipeline.workflows import promote as workflow
from pipeline.workflows.calibrate import calibrate
from pipeline.workflows.nightly import nightly
from tests.support.models import save_colour_model
from tests.support.results import table
from tests.support.scenes import put, scene, shard

promote = partial(workflow.promote, precision="fp32")  # or each tiny model is compiled first


@pytest.fixture
def val(in_process, tmp_path):
    return put(tmp_path / "val", {"a.tar": shard(range(1000, 1040), 2)})


def test_promotion_refuses_the_worse_and_rollback_undoes_it(model, worse_model, val, place):
    registry = f"{place}/registry"
    promote(registry, worse_model)
    with pytest.raises(UsageError, match="--val"):
        promote(registry, model)
    better = promote(registry, model, val=val)
    change, low, high = better.gain
    assert better.number == 2 and 0 < low < change < high and change == pytest.approx(1 / 3, 0.1)
    with pytest.raises(UsageError, match=r"worse than .* overall .* on blue"):
        promote(registry, worse_model, val=val)
    assert open_model(registry).id == open_model(model).id
    assert (
        workflow.rollback(registry).model == open_model(registry).id == open_model(worse_model).id
    )
    assert promote(registry, model, val=val).number == 3 == len(Registry(registry).versions())


def test_a_loss_on_one_class_is_refused_even_if_the_mean_holds(worse_model, val, tmp_path):
    promote(tmp_path / "registry", worse_model)
    with pytest.raises(UsageError, match=r"than \S+ on red by [\d.]+ AP\.$"):
        promote(tmp_path / "registry", save_colour_model(tmp_path / "m", (0, 1, 1)), val=val)


def test_promotion_leaves_out_what_either_model_was_trained_on_and_needs_enough(val, tmp_path):
    hashes, registry = [content_hash(scene(n, 2).png()) for n in range(1000, 1040)], tmp_path / "r"
    promote(registry, save_colour_model(tmp_path / "a", trained_on=hashes[:4]))
    with pytest.raises(UsageError, match=r"5 labelled images .* too few"):
        promote(registry, save_colour_model(tmp_path / "b", trained_on=hashes[2:35]), val=val)
    equal = save_colour_model(tmp_path / "c", trained_on=hashes[2:8])
    assert promote(registry, equal, val=val).images == 32


def test_a_version_keeps_its_options_and_outlives_its_file(model, tmp_path, place, monkeypatch):
    original = shutil.copy(model, tmp_path / "mine.safetensors")
    options = {"classes": "blue, RED", "tile": 80}
    expected = pipeline.load_detector(original, **options, precision="fp32")
    promote(f"{place}/registry", original, **options)
    original.unlink()
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "another machine"))

    kept = pipeline.load_detector(f"{place}/registry", precision="fp32")
    assert (kept.id, kept.classes) == (expected.id, ("red", "blue"))
    ours, theirs = (detector.predict(scene(0).png()) for detector in (kept, expected))
    assert len(ours) and ours.equals(theirs)


def test_a_model_that_finds_by_name_is_promoted_with_its_names(val, tmp_path, bucket):
    from tests.support.hub import embed_here, save_colour_owl

    owl, registry = save_colour_owl(tmp_path / "owl"), f"{bucket}/registry"
    described = embed_here(owl, "red, green, blue")
    promote(registry, owl, find="red, green, blue", val=val, target_precision=0.8)
    shutil.rmtree(owl)
    night = nightly([val], tmp_path / "out", model=registry, precision="fp32")
    assert (night.status, night.model) == ("ok", described.id) and night.mean_ap() > 0.9
    assert "accept" in set(table(tmp_path / "out", "detections").verdict)
    assert calibrate(tmp_path / "out", tmp_path / "thresholds.json").model == described.id
    with pytest.raises(UsageError, match="cannot take --find"):
        open_model(registry, find="cat")


def test_a_built_in_model_is_kept_by_name(tmp_path):
    promote(tmp_path, "coco", classes="sofa")
    assert open_model(tmp_path).classes == ("couch",)
    with pytest.raises(UsageError, match=r"coco-\S+ is not one.*load_detector"):
        pipeline.load_model(tmp_path)


def test_a_registrys_thresholds_hold_for_some_of_its_classes(model, val, detect, tmp_path):
    promote(tmp_path / "registry", model, val=val, target_precision=0.9)
    detect(val, tmp_path / "all", model=tmp_path / "registry")
    detect(val, tmp_path / "red", model=tmp_path / "registry", classes="red")
    whole, red = (table(tmp_path / name, "detections") for name in ("all", "red"))
    assert red.verdict.tolist() == whole[whole.label == "red"].verdict.tolist()
    assert set(red.verdict) == {"accept", "review"}


def test_the_first_releases_registry_opens_and_takes_a_new_version(released, model, val, tmp_path):
    program = """
        import sys
        from pipeline.workflows.promote import promote
        print(promote(sys.argv[1], "voc-fast").model)
    """
    old = released(program, tmp_path / "registry").strip()
    assert open_model(tmp_path / "registry").id == old
    assert pipeline.load_model(tmp_path / "registry").input_size == 256
    assert promote(tmp_path / "registry", model, val=val).number == 2
    assert workflow.rollback(tmp_path / "registry").model == old
