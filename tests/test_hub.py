"""Detectors that transformers loads, from a folder or from a hub."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.core.errors import ImageError, LookonceError, UsageError
from pipeline.core.pictures import DecodedPicture, EncodedPicture
from pipeline.core.progress import Progress
from pipeline.core.records import Detections
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.hub import fixed_graph
from pipeline.detectors.hub.fixed_detector import TorchNetwork, TransformersDetector
from pipeline.detectors.hub.loading import load, load_network
from pipeline.storage.cache import cache_folder
from pipeline.workflows.nightly import nightly
from pipeline.workflows.promote import promote
from tests.support import hub
from tests.support.hub_server import serving_hub
from tests.support.results import table
from tests.support.scenes import put, shard

IMAGES = hub.textures((160, 96), (70, 110), (160, 96), (300, 40))


@pytest.fixture(autouse=True)
def _no_helpers(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        hub.help_in_process(monkeypatch)


@pytest.fixture(scope="module")
def saved_yolos(tmp_path_factory):
    return hub.save_seeded_yolos(tmp_path_factory.mktemp("yolos"))


@pytest.fixture
def yolos(saved_yolos, tmp_path):
    return shutil.copytree(saved_yolos, tmp_path / "yolos")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub cache"))
    with serving_hub(tmp_path / "hub cache", monkeypatch) as started:
        yield started


def opened(model):
    model.pin()
    return model.open("cpu", "fp32", 2)


def network_of(folder):
    model = open_model(folder)
    model.pin()
    return load_network(model.snapshot, "AutoModelForObjectDetection")


def assert_matches_transformers(model, detector, images, floor=0.001):
    processor = transformers.AutoImageProcessor.from_pretrained(model.snapshot.folder)
    network = transformers.AutoModelForObjectDetection.from_pretrained(model.snapshot.folder)
    for image, found in zip(images, hub.detections(detector, images, floor), strict=True):
        with torch.no_grad():
            outputs = network(**processor(image, return_tensors="pt"))
        [theirs] = processor.post_process_object_detection(outputs, floor, [image.size[::-1]])
        names = np.array([network.config.id2label[n].lower() for n in theirs["labels"].tolist()])
        boxes, named = theirs["boxes"].numpy().clip(0, image.size * 2), names != "n/a"
        expected = Detections(boxes[named], theirs["scores"].numpy()[named], names[named])
        found = replace(found, classes=np.array(model.classes)[found.classes])
        hub.assert_same(found, expected, pixels=0.05, score=0.001)


@pytest.mark.parametrize(
    "save", [hub.save_seeded_yolos, hub.save_seeded_rt_detr, hub.save_seeded_detr]
)
def test_boxes_are_those_of_transformers_compiled_or_batched(save, tmp_path):
    model = open_model(save(tmp_path))
    detector = opened(model)
    assert isinstance(detector._network, fixed_graph.CompiledNetwork)
    assert_matches_transformers(model, detector, IMAGES)

    network = TorchNetwork(model.snapshot, torch.device("cpu"), "fp32")
    processor = load(model.snapshot, "AutoImageProcessor")
    batched = TransformersDetector(processor, model.class_of_output, 2, network, group_size=3)
    assert_matches_transformers(model, batched, IMAGES)


def test_a_network_that_its_trace_would_change_runs_in_torch(tmp_path, monkeypatch):
    forward = transformers.YolosForObjectDetection.forward

    def by_shape(self, pixel_values, **_mask):
        return forward(self, pixel_values * (1 if pixel_values.shape[2] < 500 else -1))

    monkeypatch.setattr(transformers.YolosForObjectDetection, "forward", by_shape)
    model = open_model(hub.save_seeded_yolos(tmp_path, seed=1))
    assert isinstance(opened(model)._network, TorchNetwork)
    monkeypatch.delattr(fixed_graph, "trace")  # the outcome is remembered
    assert_matches_transformers(model, opened(model), IMAGES)


def test_a_batch_that_does_not_fit_is_halved_and_half_precision_stays_close(yolos):
    model = open_model(yolos)
    expected = hub.detections(opened(model), IMAGES)
    network = TorchNetwork(model.snapshot, torch.device("cpu"), "bf16")

    def room_for_one(pixel_values, **_mask):
        if len(pixel_values) > 1:
            raise torch.OutOfMemoryError
        return network(pixel_values=pixel_values)

    processor = load(model.snapshot, "AutoImageProcessor")
    detector = TransformersDetector(processor, model.class_of_output, 1, room_for_one, 4)
    for ours, theirs in zip(hub.detections(detector, IMAGES), expected, strict=True):
        np.testing.assert_allclose(np.sort(ours.boxes, 0), np.sort(theirs.boxes, 0), atol=4)


def test_odd_pictures_never_hold_back_the_others(yolos):
    odd = hub.textures((1, 1), (3, 3), (5000, 1), (2, 900), (400, 20))
    pictures = [EncodedPicture(b"junk"), *map(DecodedPicture, odd)]
    results = opened(open_model(yolos)).predict(pictures, 0.1)
    assert [isinstance(result, ImageError) for result in results] == [1, 0, 0, 1, 1, 1]


def test_a_hub_model_is_fetched_once_says_so_and_stays_at_its_revision(
    server, detect, tmp_path, monkeypatch
):
    said, progress = [], Progress()
    progress.say = said.append
    commit = server.push("me/yolos", hub.save_seeded_yolos(tmp_path / "first", seed=2))
    put(tmp_path / "in", {"a.tar": shard(range(3))})
    first = open_model("hf:me/yolos")
    assert first.origin == f"hf:me/yolos@{commit}" and not server.downloads("model.safetensors")
    assert first.id == open_model(tmp_path / "first").id and len(pickle.dumps(first)) < 5000

    first.pin(progress), first.pin(progress)
    assert detect(model="hf:me/yolos").tally.images == 3 and len(said) == 2
    assert "Downloading model.safetensors of me/yolos" in said[0] and "compiles" in said[1]
    assert commit in str(table(tmp_path / "out", "runs").iloc[0].to_dict())
    assert server.downloads("model.safetensors") == 1
    assert all("/me/yolos/" in path and "torch" not in agent for _, path, agent in server.requests)

    server.push("me/yolos", hub.save_seeded_yolos(tmp_path / "second", seed=3))
    server.requests.clear()
    assert detect(model="hf:me/yolos").skipped_images == 3 and not server.requests
    second = open_model("hf:me/yolos@main")
    second.pin()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(first.origin).id == first.id != second.id == open_model("hf:me/yolos").id


def test_downloads_go_under_our_cache_and_a_worker_needs_only_the_pinned_files(
    server, yolos, tmp_path, monkeypatch
):
    monkeypatch.delenv("HF_HUB_CACHE"), monkeypatch.delenv("HF_HOME", raising=False)
    server.push("me/yolos", yolos)
    model, driver = open_model("hf:me/yolos"), cache_folder("models")
    names = model.pin()
    assert not (tmp_path / "hub cache").exists()
    shutil.rmtree(cache_folder("huggingface"))
    server.requests.clear()
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "worker"))
    put(cache_folder("models"), {name: (driver / name).read_bytes() for name in names})
    assert len(hub.detections(model.open("cpu", "fp32", 1), IMAGES)) == 4 and not server.requests


def test_what_the_hub_cannot_give_is_explained(server, yolos, monkeypatch):
    server.push("me/yolos", yolos)
    server.gated.add("me/gated")
    (yolos / "model.safetensors").rename(yolos / "pytorch_model.bin")
    server.push("me/pickled", yolos)
    server.push("me/classifier", hub.edit_config(yolos, architectures=["ViTModel"]))
    (yolos / "config.json").unlink()
    server.push("me/other", yolos)
    for name, said in {
        "yolos": "not of the form hf:OWNER/NAME",
        "me/missing": "has no model me/missing",
        "me/gated": "gated.*HF_TOKEN",
        "me/yolos@v2": "has no revision v2",
        "me/pickled": "no model.safetensors.*pickles",
        "me/classifier": "not an object detector.*ViTModel",
        "me/other": "not a transformers model",
    }.items():
        with pytest.raises(UsageError, match=said):
            open_model(f"hf:{name}")
    assert not server.downloads(".bin") and not server.downloads(".safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LookonceError, match=r"Cannot get hf:me/yolos .* while online"):
        open_model("hf:me/yolos")


def test_a_config_can_run_no_code_and_fetch_nothing(server, yolos, tmp_path):
    (yolos / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = dict.fromkeys(["AutoConfig", "AutoModelForObjectDetection"], "mine.Mine")
    hub.edit_config(yolos, auto_map=code, attn_implementation="me/kernel")
    assert type(network_of(yolos)) is transformers.YolosForObjectDetection
    with pytest.raises(UsageError, match="its own Python code"):
        network_of(hub.edit_config(yolos, model_type="mine"))

    detr = hub.save_seeded_detr(tmp_path / "detr")
    backbone = json.loads((detr / "config.json").read_text())["backbone_config"]
    pretrained = {"use_pretrained_backbone": True}
    network_of(hub.edit_config(detr, backbone_config=backbone | pretrained, **pretrained))
    with pytest.raises(UsageError, match="names a backbone"):
        network_of(hub.edit_config(detr, backbone_config=backbone | {"backbone": "hf-hub:me/net"}))
    assert not server.requests and not (tmp_path / "ran").exists()
    assert not constants.HF_HUB_OFFLINE


def test_a_folder_is_read_however_it_was_saved(yolos, tmp_path):
    model, expected = open_model(yolos), network_of(yolos).state_dict()
    for path in yolos.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert open_model(yolos / "model.safetensors").id == model.id
    network_of(yolos).save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    shutil.copy(yolos / "preprocessor_config.json", tmp_path / "shards")
    assert len(open_model(tmp_path / "shards").snapshot.weights) > 1
    torch.testing.assert_close(network_of(tmp_path / "shards").state_dict(), expected)


def test_a_damaged_folder_is_refused(yolos):
    weights = load_file(yolos / "model.safetensors")
    del weights["bbox_predictor.layers.0.bias"]
    save_file(weights, yolos / "changed")
    (yolos / "changed").replace(yolos / "model.safetensors")
    with pytest.raises(UsageError, match="no weights for bbox_predictor"):
        network_of(yolos)
    (yolos / "model.safetensors").write_bytes((yolos / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"model\.safetensors is cut short"):
        open_model(yolos)
    (yolos / "preprocessor_config.json").write_text("[1")
    with pytest.raises(UsageError, match=r"preprocessor_config\.json is not a JSON object"):
        open_model(yolos)
    (yolos / "preprocessor_config.json").unlink()
    with pytest.raises(UsageError, match="Save the image processor"):
        open_model(yolos)


def test_a_folder_works_through_scoring_a_registry_a_night_and_export(yolos, detect, bucket):
    put(f"{bucket}/model", {path.name: path.read_bytes() for path in yolos.iterdir()})
    photos, out = put(f"{bucket}/in", {"a.tar": shard(range(5))}), f"{bucket}/out"
    run = detect(photos, out, model=f"{bucket}/model")
    assert set(table(out, "ap").label) >= {"red", "green", "blue"}
    assert (table(out, "matches").outcome != "missed").sum() == 50
    pipeline.calibrate(out, f"{bucket}/thresholds.json")
    pipeline.export(out, f"{bucket}/coco", format="coco")

    promote(f"{bucket}/registry", yolos)
    shutil.rmtree(yolos)
    put(photos, {"b.tar": shard([9])})
    night = nightly([photos], out, model=f"{bucket}/registry")
    assert (night.problems, night.tally.images, night.model) == ([], 1, run.model)


@pytest.mark.slow
def test_the_real_detr_gives_the_boxes_of_transformers_and_runs_in_an_actor(
    data, ray_cluster, tmp_path
):
    from benchmarks.harness import photos_in

    samples = photos_in(data / "voc/dev", 6)
    photos = put(tmp_path / "in", {sample.key: sample.data for sample in samples})
    pipeline.detect(photos, tmp_path / "out", model="hf:facebook/detr-resnet-50")
    assert "person" in set(table(tmp_path / "out", "detections").label)

    model = open_model("hf:facebook/detr-resnet-50")
    detector = opened(model)
    assert isinstance(detector._network, fixed_graph.CompiledNetwork)
    assert_matches_transformers(model, detector, [s.picture.decode()[0] for s in samples], 0.05)
