"""Ultralytics' exports give the boxes that its own `predict` does, on every engine."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms

from pipeline.core.errors import ImageError, UsageError
from pipeline.core.pictures import DecodedPicture, EncodedPicture
from pipeline.detectors.batched import BatchedDetector
from pipeline.detectors.exported import cpu, gpu, open_export
from pipeline.detectors.exported.letterbox import Letterboxed, best_after_nms
from pipeline.metrics.matching import SCORE_FLOOR
from tests.support.exported_models import RUNNABLE, share_with_a_twin

pytest_plugins = ["tests.support.exported_models"]

#: The share of boxes that have a twin, within so many pixels and so much score.
EXACT, HALF, OTHER_CPU = (1, 0.01, 1e-4), (0.95, 1, 0.01), (0.8, 2, 0.05)


def on_cpu(path):
    model = open_export(path)
    model.pin()
    return model.open("cpu", model.choose_precision("cpu", "auto"), threads=2)


def batched(path, *, to_half, size=None):
    """The GPU's path, with the CPU for its device."""
    spec = open_export(path).spec
    network = gpu.OnnxNetwork(path, torch.device("cpu"), to_half=to_half)
    processing = Letterboxed(spec, path.name, rectangular=False)
    return BatchedDetector(processing, network, 2, size or gpu.batch_size(spec))


def photos(exports):
    return [EncodedPicture(path.read_bytes()) for path in sorted((exports / "photos").iterdir())]


def rows(results):
    found = (result.detections for result in results)
    return [np.column_stack([one.boxes, one.scores, one.classes]) for one in found]


def assert_as_predict(detector, exports, name, tolerance):
    theirs = [found for _, found in sorted(np.load(exports / f"{name}.npz").items())]
    ours = rows(detector.predict(photos(exports), SCORE_FLOOR))
    assert share_with_a_twin(ours, theirs, *tolerance[1:]) >= tolerance[0]


@pytest.mark.parametrize("name", RUNNABLE)
def test_boxes_are_those_of_its_own_predict(exports, name):
    tolerance = HALF if "half" in name else EXACT
    assert_as_predict(on_cpu(exports / name), exports, name, tolerance)


def test_a_dynamic_int8_graph_can_be_compiled_for_each_shape(exports, monkeypatch):
    has = cpu.cpu_has
    monkeypatch.setattr(cpu, "cpu_has", lambda flag: flag == "amx_int8" or has(flag))
    name = "v8_int8_openvino_model"
    assert_as_predict(on_cpu(exports / name), exports, name, EXACT)


@pytest.mark.parametrize("name", ["v8_int8_openvino_model", "26_openvino_model"])
def test_a_node_without_bf16_gives_nearly_the_same(exports, monkeypatch, name):
    monkeypatch.setattr(cpu, "cpu_has", lambda flag: False)
    assert_as_predict(on_cpu(exports / name), exports, name, OTHER_CPU)


@pytest.mark.parametrize(
    ("name", "to_half"), [("v8.onnx", False), ("v8-wide-batch.onnx", True), ("v8-half.onnx", False)]
)
def test_the_batched_path_gives_them_too(exports, name, to_half):
    assert_as_predict(batched(exports / name, to_half=to_half), exports, name, HALF)


@pytest.mark.parametrize("name", ["11-dynamic.onnx", "26-dynamic.onnx", "v8-nms.onnx"])
def test_dynamic_graphs_run_in_batches_in_half_precision(exports, name):
    """On square pictures, since a batch is padded to the full square and a CPU's input is not."""
    square = [DecodedPicture(p.decode()[0].resize((200, 200))) for p in photos(exports)]
    detector = batched(exports / name, to_half=True, size=None if "nms" in name else 4)
    assert detector.batch_size > 1
    ours, exact = (rows(d.predict(square, SCORE_FLOOR)) for d in (detector, on_cpu(exports / name)))
    assert share_with_a_twin(ours, exact, *HALF[1:]) >= HALF[0]
    assert share_with_a_twin(ours, exact, *EXACT[1:]) < 1


def test_a_gpu_without_its_build_of_onnx_runtime_is_refused(exports):
    if "CUDAExecutionProvider" in gpu.onnxruntime.get_available_providers():
        pytest.skip("this build has CUDA")
    with pytest.raises(UsageError, match="pip install onnxruntime-gpu"):
        gpu.OnnxNetwork(exports / "v8.onnx", torch.device("cuda"), to_half=True)


@pytest.mark.parametrize("name", ["v8-wide-batch.onnx", "11-dynamic.onnx"])
def test_odd_pictures_do_not_change_their_neighbours(exports, name):
    detector, [first, *_, last] = on_cpu(exports / name), photos(exports)
    slivers = [DecodedPicture(Image.new("L", size)) for size in ((1, 1), (3000, 1), (1, 3000))]
    results = list(detector.predict([first, EncodedPicture(b"no"), *slivers, last], 0.01))
    assert [isinstance(result, ImageError) for result in results] == [False, True] + [False] * 4
    alone = rows(next(detector.predict([picture], 0.01)) for picture in (first, last))
    for own, among in zip(alone, rows([results[0], results[-1]]), strict=True):
        np.testing.assert_allclose(own, among, atol=1e-3)
    assert not len(next(detector.predict([first], 1.0)).detections.boxes)


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 2, 40, 700, 2000]), st.sampled_from([3, 300]))
def test_suppression_is_torchvisions(seed, count, spread):
    random = np.random.default_rng(seed)
    corners = random.uniform(-spread, spread, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(20, 60, (count, 2))])
    scores, classes = random.random(count), random.integers(3, size=count)
    # torchvision keeps classes apart only if no coordinate is negative.
    expected = batched_nms(*map(torch.from_numpy, (boxes + spread, scores, classes)), 0.7)[:300]
    assert best_after_nms(boxes, scores, classes).tolist() == expected.tolist()
