"""A transformers detector on CPUs: traced into OpenVINO, where that is seen to keep its answer."""

import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from pipeline.core.digest import fingerprint
from pipeline.core.errors import LookonceError
from pipeline.detectors import Precision
from pipeline.detectors.engine import OpenVinoRunner, compiled_graph
from pipeline.detectors.hub.loading import load, load_network, offline_and_quiet
from pipeline.detectors.hub.snapshot import Snapshot
from pipeline.storage.cache import cache_folder

#: Raise it when the same weights would give another graph.
_GRAPH_VERSION = 1
#: A trace keeps the branches that its example took. Odd sides take those that pad.
_TRACED_SHAPE, _CHECKED_SHAPES = (301, 403), [(517, 333), (256, 384)]
_TOLERANCE = 5e-4  # of a box's coordinates in 0-1, and of a logit


class UntraceableError(LookonceError):
    """The network has to run in torch."""


class CompiledNetwork:
    """Stands in for the network, for one picture at a time. Threads may call it at once."""

    def __init__(
        self, snapshot: Snapshot, processor: Any, precision: Precision, threads: int
    ) -> None:
        import transformers

        key = snapshot.content, transformers.__version__, _GRAPH_VERSION
        refusal = cache_folder("engines") / f"{fingerprint(key)}.untraceable"
        if refusal.exists():
            raise UntraceableError(refusal.read_text())
        try:
            build = f"{__name__}:trace"
            graph = compiled_graph(key, build, snapshot, precision=precision, snippets=True)
        except UntraceableError as error:
            refusal.write_text(str(error))
            raise
        example = _stacked(**_processed(processor, 96, 32))
        self._run = OpenVinoRunner(graph, threads, precision, example.shape, snippets=True)

    def __call__(self, **inputs: Tensor) -> SimpleNamespace:
        logits, boxes = map(torch.from_numpy, self._run(_stacked(**inputs).numpy()))
        return SimpleNamespace(logits=logits, pred_boxes=boxes)


@torch.no_grad()
def trace(snapshot: Snapshot) -> Any:
    """The network as an OpenVINO model, which has been compared with torch on other inputs."""
    from pipeline.detectors.quiet_openvino import openvino

    processor = load(snapshot, "AutoImageProcessor")
    network = _OneInput(load_network(snapshot, "AutoModelForObjectDetection")).eval()
    try:
        example, *checks = _examples(processor)
        shape = (
            [*example.shape] if example.shape == checks[0].shape else [1, len(example[0]), -1, -1]
        )
        with offline_and_quiet(), warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(network, example, check_trace=False)
            graph = openvino.convert_model(traced, example_input=example, input=[shape])
        _resize_as_torch_does(graph)
        run = OpenVinoRunner(graph, 1, "fp32", example.shape, snippets=True)
        for check in checks:
            logits, boxes = map(torch.from_numpy, run(check.numpy()))
            for ours, theirs in zip((logits, boxes), network(check), strict=True):
                # Some networks rank their queries, and a near tie may go either way.
                ours, theirs = ours.sort(1).values, theirs.sort(1).values
                torch.testing.assert_close(ours, theirs, atol=_TOLERANCE, rtol=_TOLERANCE)
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        processor.post_process_object_detection(outputs, target_sizes=[_TRACED_SHAPE])
    except MemoryError:
        raise
    except Exception as error:  # each tracer and converter has errors of its own
        raise UntraceableError(f"{snapshot} cannot be compiled: {error}") from None
    return graph


def _resize_as_torch_does(graph: Any) -> None:
    """Resizing to one row, the converter's rule takes the first, where torch takes the middle."""
    for node in graph.get_ops():
        if node.get_type_name() == "Interpolate":
            rule = "coordinate_transformation_mode"
            if node.get_attributes()[rule] == "pytorch_half_pixel":
                node.set_attribute(rule, "half_pixel")


class _OneInput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, stacked: Tensor) -> tuple[Tensor, Tensor]:
        mask = {"pixel_mask": stacked[:, 3].long()} if stacked.shape[1] > 3 else {}
        outputs = self.network(pixel_values=stacked[:, :3], **mask)
        return outputs.logits, outputs.pred_boxes


def _stacked(pixel_values: Tensor, pixel_mask: Tensor | None = None) -> Tensor:
    """The runner takes one input, so a mask goes in as a fourth channel."""
    return pixel_values if pixel_mask is None else torch.cat([pixel_values, pixel_mask[:, None]], 1)


def _examples(processor: Any) -> Iterator[Tensor]:
    """In the processor's one shape, or else in small shapes that differ in every way."""
    shapes = [_TRACED_SHAPE, *_CHECKED_SHAPES]
    examples = [_stacked(**_processed(processor, *shape)) for shape in shapes]
    has_one_shape = len({example.shape for example in examples}) == 1
    for example, shape in zip(examples, shapes, strict=True):
        yield example if has_one_shape else nn.functional.interpolate(example, shape)


def _processed(processor: Any, height: int, width: int) -> dict[str, Tensor]:
    pattern = Image.effect_mandelbrot((width, height), (-2, -1, 1, 1.5), 20)
    ramps = (
        ramp("L").resize(pattern.size) for ramp in (Image.linear_gradient, Image.radial_gradient)
    )
    return dict(processor([Image.merge("RGB", [pattern, *ramps])], return_tensors="pt"))
