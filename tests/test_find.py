"""Finding things by name."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms, box_convert

import pipeline
from pipeline.core.errors import UsageError
from pipeline.core.pictures import DecodedPicture, EncodedPicture
from pipeline.detectors.batched import BatchedDetector
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.hub.owl import OwlModel
from pipeline.detectors.hub.owl_processing import OwlProcessing, TowerShape
from pipeline.detectors.hub.owl_ranges import save_ranges
from pipeline.detectors.hub.owl_torch import BatchedTower
from pipeline.detectors.hub.prompts import as_entries, parse_prompts, phrases
from pipeline.workflows.nightly import nightly
from pipeline.workflows.promote import promote
from tests.support import hub
from tests.support.results import table
from tests.support.scenes import encoded, put, scene, shard

NAMES = "red, green, blue"
VOC = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,"
    "person,pottedplant,sheep,sofa,train,tvmonitor"
)


@pytest.fixture(scope="module")
def owl(tmp_path_factory):
    return hub.save_colour_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture
def no_helpers(monkeypatch):
    hub.help_in_process(monkeypatch)


@pytest.fixture
def every_box(no_helpers, monkeypatch):
    """Seeded boxes overlap so much that rounding would change which are suppressed."""
    monkeypatch.setattr("pipeline.detectors.hub.owl_processing.NMS_IOU", 1)


def assert_matches_transformers(model, folder, images, floor, **tolerance):
    """Their processor and network, given our embeddings, then torchvision's suppression."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    network = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    model.pin()
    queries = torch.from_numpy(np.load(model.queries_file))
    ours = hub.detections(model.open("cpu", "fp32", 2), images, floor)
    for image, found in zip(images, ours, strict=True):
        with torch.no_grad():
            grid = network.image_embedder(processor(image, return_tensors="pt").pixel_values)[0]
            scores = network.class_predictor(grid.flatten(1, 2), queries[None])[0][0].sigmoid()
            boxes = box_convert(
                network.box_predictor(grid.flatten(1, 2), grid)[0], "cxcywh", "xyxy"
            )
        patch, name = torch.where(scores >= floor)
        boxes, scores = boxes[patch].numpy(), scores[patch, name]
        kept = batched_nms(torch.from_numpy(boxes), scores, name, 0.5).numpy()
        scale = max(image.size) if "v2" in model.id else image.size * 2
        boxes = (boxes[kept] * scale).clip(0, image.size * 2)
        hub.assert_among(found, boxes, scores[kept], name[kept], **tolerance)
        assert len(found.scores) == (boxes[:, 2:] > boxes[:, :2]).all(1).sum()


@pytest.mark.parametrize(
    "typed",
    [
        "raccoon, van=a white van",
        " van = a  white van ,raccoon, ",
        "\ufeffraccoon\r\n\r\nvan=a white van\r\n",
        "raccoon; van='a white van'",
        '"raccoon, van=a white van"',
        "\u201craccoon\u201d\uff0cvan=\u201ca white van\u201d",
        "raccoon, Raccoon, van=a white van",
        ["raccoon", "van=a white van"],
        ["raccoon, van=a white van"],
    ],
)
def test_names_are_read_however_they_are_typed(typed):
    assert [*parse_prompts(typed).items()] == [("raccoon", "raccoon"), ("van", "a white van")]


def test_commas_in_quotes_and_in_a_list_stay_in_the_description():
    expected = {"men's hat": "men's hat", "van": "a tall, white van"}
    assert parse_prompts('men\'s hat, van="a tall, white van"') == expected
    assert parse_prompts(["van=a tall, white van", "men's hat"]) == expected


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (" , ", "names nothing"),
        ([], "names nothing"),
        ("van=", "no description"),
        ("=a van", "no name"),
        ("van=a white van, Van=a lorry", "one class twice"),
        ("van=a white van cat=a cat", "cannot tell the names"),
        ([7], "not a name"),
    ],
)
def test_unclear_names_are_refused(typed, said):
    with pytest.raises(UsageError, match=said):
        parse_prompts(typed)


@given(st.text("ab ,;='\"", max_size=16))
def test_what_a_registry_keeps_of_the_names_reads_back_the_same(typed):
    try:
        prompts = parse_prompts(typed)
    except UsageError:
        return
    assert parse_prompts(as_entries(prompts)) == prompts


def test_class_spellings_become_plain_phrases():
    assert phrases("Fire_Hydrant") == phrases("A photo of a fire hydrant.")
    assert "a photo of a potted plant" in phrases("pottedplant")


def test_the_id_follows_weights_and_prompts_but_not_their_order_or_place(owl, tmp_path):
    def id_of(find, folder=owl):
        return open_model(folder, find=find).id

    assert id_of("red, blue") == id_of("blue,red", shutil.copytree(owl, tmp_path / "copy"))
    other = hub.save_seeded_owl(tmp_path / "other")
    others = "red", "red, blue=green", "red, navy=blue"
    assert len({id_of("red, blue"), id_of("red, blue", other), *map(id_of, others)}) == 5


@pytest.mark.parametrize("kind", ["OwlViT", "Owlv2"])
def test_boxes_are_those_of_transformers(kind, no_helpers, tmp_path):
    model = open_model(hub.save_seeded_owl(tmp_path, kind), find="red, cat=a small cat")
    images = hub.textures((64, 40), (23, 51), (64, 64))
    assert_matches_transformers(model, tmp_path, images, 0.001, score=0.01)

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    network = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(tmp_path)
    inputs = processor(
        text=phrases("small cat"), images=images[0], padding=True, return_tensors="pt"
    )
    mean = network(**inputs).text_embeds[0].detach().mean(0)
    np.testing.assert_allclose(np.load(model.queries_file)[0], mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize(("precision", "pixels", "score"), [("fp32", 1, 0.02), ("bf16", 3, 0.1)])
def test_the_batched_path_agrees_with_the_cpu(precision, pixels, score, every_box, tmp_path):
    model = open_model(hub.save_seeded_owl(tmp_path), find="red")
    model.pin()
    images = hub.textures((160, 96), (40, 50), (160, 96))
    pictures = [EncodedPicture(encoded(image, "JPEG", quality=95)) for image in images]
    processing = OwlProcessing(TowerShape.of(model.snapshot), np.load(model.queries_file))
    tower = BatchedTower(model.snapshot, torch.device("cpu"), precision)
    batched = BatchedDetector(processing, tower, 2, batch_size=2).predict(pictures, 0.001)
    for ours, plain in zip(batched, model.open("cpu", "fp32", 1).predict(pictures, 0), strict=True):
        found = plain.detections
        hub.assert_among(ours.detections, found.boxes, found.scores, found.classes, pixels, score)


def test_int8_needs_measured_ranges_and_stays_close(every_box, tmp_path, monkeypatch):
    model = open_model(hub.save_seeded_owl(tmp_path / "owl"), find="red")
    assert model.choose_precision("cpu", "auto") == "fp32"
    with pytest.raises(UsageError, match="no int8 calibration"):
        model.choose_precision("cpu", "int8")

    model.pin()
    images = hub.textures(*[(64, 64)] * 20)
    save_ranges(model.snapshot, map(DecodedPicture, images[2:]), tmp_path / "ranges")
    monkeypatch.setattr(OwlModel, "ranges_file", tmp_path / "ranges")
    rounded, exact = (hub.detections(model.open("cpu", p, 1), images[:2]) for p in ("int8", "fp32"))
    for ours, theirs in zip(rounded, exact, strict=True):
        hub.assert_same(ours, theirs, pixels=2, score=0.1)
        assert not np.array_equal(ours.scores, theirs.scores)


def test_a_description_that_the_model_cannot_read_whole_is_refused(owl, no_helpers):
    with pytest.raises(UsageError, match="40 tokens long, and this model reads 30"):
        open_model(owl, find="x=" + "red " * 40).pin()


def test_find_and_the_model_must_suit_each_other(owl, tmp_path):
    with pytest.raises(UsageError, match="finds things by name"):
        open_model(owl)
    for fixed in ("voc", hub.save_seeded_yolos(tmp_path)):
        with pytest.raises(UsageError, match="has fixed classes"):
            open_model(fixed, find="red")
    with pytest.raises(UsageError, match="only OWL-ViT and OWLv2"):
        open_model(hub.edit_config(tmp_path, model_type="grounding-dino"), find="red")


def test_names_work_through_reruns_calibration_a_registry_a_night_and_export(
    owl, detect, no_helpers, tmp_path
):
    folder = shutil.copytree(owl, tmp_path / "owl")
    put(tmp_path / "in", {"a.tar": shard(range(60))})
    find = "red, green, blue=a blue box, zebra"
    assert detect(model=folder, find=find).tally.images == 60
    found = table(tmp_path / "out", "detections")
    assert len(found) == 180 and set(found.label) == {"red", "green", "blue"}
    assert (table(tmp_path / "out", "matches").outcome == "correct").sum() == 180

    assert detect(model=folder, find=",".join(find.split(",")[::-1])).skipped_images == 60
    with pytest.raises(UsageError, match="--relabel"):
        detect(model=folder, find="red")
    pipeline.calibrate(tmp_path / "out", tmp_path / "thresholds.json", target_precision=0.8)
    detect(model=folder, find=find, thresholds=tmp_path / "thresholds.json")
    pipeline.export(tmp_path / "out", tmp_path / "voc", format="voc")
    assert len([*(tmp_path / "voc").rglob("*.xml")]) == 60

    promote(tmp_path / "registry", folder, find=find)
    shutil.rmtree(folder)
    put(tmp_path / "in", {"b.tar": shard([100])})
    night = nightly([tmp_path / "in"], tmp_path / "out", model=tmp_path / "registry")
    assert (night.problems, night.tally.images, night.model) == ([], 1, found.model[0])


def test_a_real_actor_finds_things(owl, ray_cluster, tmp_path):
    hub.embed_here(owl, NAMES)
    run = pipeline.detect(
        put(tmp_path / "in", {"a.tar": shard(range(4))}), tmp_path / "out", model=owl, find=NAMES
    )
    assert run.precision == "fp32" and len(table(tmp_path / "out", "detections")) == 12


def test_neither_driver_nor_worker_imports_torch_or_transformers(owl):
    hub.embed_here(owl, NAMES)
    program = f"""if True:
        import sys, pipeline
        found = pipeline.load_detector({str(owl)!r}, find={NAMES!r}, device="cpu")
        assert len(found.predict({scene(0).png()!r})) == 3
        assert not {{"torch", "transformers"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_real_model_gives_the_boxes_of_transformers(data):
    from benchmarks.harness import photos_in

    model = open_model(find="person, bird, car")
    # Already of the network's size, so that both sides see the very same pixels.
    images = [s.picture.decode()[0].resize((768, 768)) for s in photos_in(data / "voc/dev", 3)]
    assert_matches_transformers(model, model.snapshot.folder, images, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("photos", "find", "least"), [("kangaroo/test.tar", "kangaroo", 0.87), ("voc/dev", VOC, 0.79)]
)
def test_the_default_model_reaches_its_accuracy(photos, find, least, data, detect):
    run = detect(data / photos, model=None, find=find)
    print(f"{photos}: {run.mean_ap():.1%}")
    assert run.precision == "int8" and run.mean_ap() >= least
