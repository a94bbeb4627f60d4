"""The batched engine against the reference: on the CPU always, and on a GPU if there is one.

These need no Ray, no network and no data: `pytest tests/test_engines.py`.
"""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.io import decode_jpeg

from pipeline.core.errors import ImageError, LookonceError
from pipeline.core.pictures import EncodedPicture
from pipeline.core.threads import threaded_map
from pipeline.detectors import device_images
from pipeline.detectors.batched import BatchedDetector
from pipeline.detectors.cpu import CpuDetector
from pipeline.detectors.cuda import CudaDetector
from pipeline.detectors.fusion import FusedConvolution, fuse_activations
from pipeline.detectors.graph import TorchRunner, detector, feature_extractor
from pipeline.detectors.processing import processing_of
from pipeline.training.initial import new_network
from pipeline.training.settings import TrainSettings
from tests.support.models import colour_network
from tests.support.scenes import encoded, scene, stored_with

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
JPEGS = [stored_with(1 + n, scene(n).picture) for n in range(8)]
#: Its header reads, but its first component names a quantisation table that does not exist.
UNDECODABLE = JPEGS[0].replace(b"\x03\x01\x22\x00", b"\x03\x01\x22\x03", 1)
OTHERS = [
    scene(8).png(),
    encoded(scene(9).picture.convert("CMYK"), "JPEG"),
    encoded(Image.new("RGB", (1, 1))),
]


@pytest.fixture(
    params=[
        "cpu-fp32",
        *(pytest.param(f"cuda-{p}", marks=needs_gpu) for p in ("fp32", "fp16", "bf16")),
    ]
)
def batched(request):
    device, precision = request.param.split("-")
    kind = CudaDetector if device == "cuda" else BatchedDetector

    def engine(network, size=4):
        graph = detector(network).for_batches(kind.device, precision)
        return kind(processing_of(network.spec), graph, 2, batch_size=size)

    return engine


def pictures(files):
    return [EncodedPicture(data) for data in files]


def reference(network):
    return CpuDetector(processing_of(network.spec), TorchRunner(detector(network), "fp32"), 1)


def assert_agree(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert isinstance(ours, ImageError) == isinstance(theirs, ImageError)
        if not isinstance(ours, ImageError):
            assert ours.geometry == theirs.geometry
            mine, other = (
                np.column_stack([d.classes, d.boxes, d.scores]) for _, d in (ours, theirs)
            )
            mine, other = (rows[np.lexsort(rows[:, :3].round().T)] for rows in (mine, other))
            np.testing.assert_allclose(mine, other, atol=0.03)


@pytest.mark.parametrize(
    "broken", [b"", JPEGS[0][:700], JPEGS[0][:600] + b"\xff\xd8\xff\xd9", UNDECODABLE], ids=len
)
def test_mixed_batches_agree_with_the_reference(batched, broken):
    images, network = [*JPEGS[:3], broken, *JPEGS[3:], *OTHERS], colour_network()
    expected = list(reference(network).predict(pictures(images), 0.3))
    assert isinstance(expected[3], ImageError) and len(expected[0].detections.scores) == 3
    assert_agree(batched(network).predict(pictures(images), 0.3), expected)


@pytest.mark.parametrize("marks", ["adobe", "names", "both"])
def test_a_jpeg_stored_as_rgb_is_kept_from_the_devices_decoder(batched, marks, monkeypatch):
    stored = encoded(scene(0).picture, "JPEG", keep_rgb=True, quality=98)
    edits = {
        "adobe": {b"R\x11\0G\x11\0B": b"\1\x11\0\2\x11\0\3", b"R\0G\0B": b"\1\0\2\0\3"},
        "names": {b"Adobe": b"Other"},
    }
    for old, new in edits.get(marks, {}).items():
        assert old in stored
        stored = stored.replace(old, new, 1)
    expected = list(reference(colour_network()).predict(pictures(JPEGS[:1]), 0.3))
    monkeypatch.setattr(device_images, "decode_jpeg", lambda *_: pytest.fail("sent to the device"))
    assert_agree(batched(colour_network()).predict(pictures([stored]), 0.3), expected)


@pytest.mark.parametrize("head", ["plain", "pyramid"])
def test_an_images_result_does_not_depend_on_its_batch(batched, head):
    settings = TrainSettings(input_size=64, stride=16, head=head, pretrained=False)
    network, _ = new_network(settings, "tuned", ("a", "b"))
    engine = batched(network)
    [alone], among = (
        engine.predict(pictures(JPEGS[5:6]), 0.001),
        list(engine.predict(pictures(JPEGS), 0.001))[5],
    )
    assert len(alone.detections.scores)
    np.testing.assert_allclose(alone.detections.boxes, among.detections.boxes, atol=0.01)
    np.testing.assert_allclose(alone.detections.scores, among.detections.scores, atol=1e-4)


def test_a_broken_neighbour_changes_no_result(batched):
    network, _ = new_network(TrainSettings(input_size=64, pretrained=False), "tuned", ("a", "b"))
    noise = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)
    engine, good = batched(network), encoded(Image.fromarray(noise), "JPEG")
    [alone], [beside, error] = (
        engine.predict(pictures(files), 0.001) for files in ([good], [good, UNDECODABLE])
    )
    assert isinstance(error, ImageError) and len(alone.detections.scores)
    np.testing.assert_array_equal(alone.detections.scores, beside.detections.scores)


def test_threads_that_share_the_engine_each_get_their_own_results(batched):
    orders = [np.random.default_rng(seed).integers(8, size=30) for seed in range(16)]
    expected = list(reference(colour_network()).predict(pictures(JPEGS), 0.3))
    engine = batched(colour_network())
    answers = threaded_map(
        lambda o: list(engine.predict(pictures([JPEGS[n] for n in o]), 0.3)), orders, 4
    )
    for order, results in zip(orders, answers, strict=True):
        assert_agree(results, [expected[n] for n in order])


@needs_gpu
@pytest.mark.parametrize("stride", [16, 32])
def test_fused_convolutions_give_the_same_features(stride):
    settings = TrainSettings(input_size=128, stride=stride, head="plain", pretrained=False)
    network, _ = new_network(settings, "tuned", ("a",))
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(norm.bias)
    pixels = 255 * torch.rand(2, 128, 128, 3)
    with torch.no_grad():
        [expected] = feature_extractor(network)(pixels)
        graph = feature_extractor(network).optimised(torch.device("cuda"), "fp32")
        fuse_activations(graph.trunk)
        [fused] = graph(pixels.cuda())
    assert sum(isinstance(part, FusedConvolution) for part in graph.modules()) == 55
    assert (fused.cpu() - expected).norm() < 0.01 * expected.norm()


def with_room_for(images, function, batch_at):
    def limited(*arguments):
        if len(arguments[batch_at]) > images:
            raise torch.OutOfMemoryError
        return function(*arguments)

    return limited


def test_the_batch_shrinks_when_memory_runs_out(batched, monkeypatch):
    expected = list(reference(colour_network()).predict(pictures(JPEGS), 0.3))
    for kind in (BatchedDetector, CudaDetector):
        monkeypatch.setattr(kind, "compile", with_room_for(2, kind.compile, batch_at=1))
    engine = batched(colour_network(), size=8)
    assert engine.batch_size == 2
    assert_agree(engine.predict(pictures(JPEGS), 0.3), expected)


def test_photos_too_large_to_decode_together_are_decoded_apart(batched, monkeypatch):
    expected = list(reference(colour_network()).predict(pictures(JPEGS), 0.3))
    monkeypatch.setattr(device_images, "decode_jpeg", with_room_for(1, decode_jpeg, batch_at=0))
    assert_agree(batched(colour_network(), size=5).predict(pictures(JPEGS), 0.3), expected)


def test_a_batch_with_no_readable_image_gives_its_errors(batched):
    results = batched(colour_network()).predict(pictures([b"", UNDECODABLE]), 0.3)
    assert [type(result) for result in results] == [ImageError] * 2


def test_overflow_is_an_error_and_not_an_empty_image(batched):
    with pytest.raises(LookonceError, match="not finite"):
        list(batched(colour_network((float("inf"),) * 3)).predict(pictures(JPEGS), 0.3))
