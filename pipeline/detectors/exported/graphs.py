"""What an ONNX or OpenVINO file says of its graph, read without either library or any weights."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from pipeline.core.errors import UsageError

#: A dynamic axis is None.
Shape = tuple[int | None, ...]

_ROUNDING_OPERATIONS = {"FakeQuantize", "QuantizeLinear", "DynamicQuantizeLinear"}
# Field numbers and values from onnx.proto.
_MODEL_GRAPH, _MODEL_METADATA, _ENTRY_KEY, _ENTRY_VALUE = 7, 14, 1, 2
_GRAPH_NODE, _GRAPH_WEIGHTS, _GRAPH_INPUT, _GRAPH_OUTPUT, _NODE_OPERATION = 1, 5, 11, 12, 4
_WEIGHTS_TYPE, _WEIGHTS_LOCATION, _FLOAT16, _EXTERNAL = 2, 14, 10, 1
_PORT_AXES, _AXIS_LENGTH = (2, 1, 2, 1), 1  # type, tensor_type, shape, dim


@dataclass(frozen=True)
class Outline:
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    operations: frozenset[str]
    half_weights: bool = False

    @property
    def is_int8(self) -> bool:
        return bool(self.operations & _ROUNDING_OPERATIONS)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(shape_text, s)) for s in (self.inputs, self.outputs))
        return f"It takes {inputs or 'nothing'} and gives {outputs or 'nothing'}."


def shape_text(shape: Shape) -> str:
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"


def read_openvino(xml: Path, weights: Path, called: str) -> Outline:
    def shapes(kind: str) -> tuple[Shape, ...]:
        ports = (layer.iterfind("*/port/dim") for layer in layers if layer.get("type") == kind)
        lengths = ([int(axis.text or "") for axis in port] for port in ports)
        return tuple(tuple(n if n >= 0 else None for n in shape) for shape in lengths)

    try:
        layers = ElementTree.parse(xml).findall("layers/layer")
        constants = (data for layer in layers for data in layer.iterfind("data[@offset][@size]"))
        needed = max(int(data.attrib["offset"]) + int(data.attrib["size"]) for data in constants)
        operations = frozenset(layer.get("type", "") for layer in layers)
        outline = Outline(shapes("Parameter"), shapes("Result"), operations)
    except (ElementTree.ParseError, ValueError) as error:
        raise UsageError(
            f"{xml.name} in {called} is not an OpenVINO graph, or is cut short. Copy it again."
        ) from error
    if weights.stat().st_size < needed:
        raise UsageError(f"{weights.name} in {called} is cut short. Copy it again.")
    return outline


def read_onnx(path: Path, called: str) -> tuple[Outline, dict[str, str]]:
    """The graph's outline and the file's metadata. Importing `onnx` would slow every rerun."""
    try:
        with path.open("rb") as file:
            model = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        [graph] = _messages(model, _MODEL_GRAPH)
        weights = list(_messages(graph, _GRAPH_WEIGHTS))
        outline = Outline(
            tuple(map(_onnx_shape, _messages(graph, _GRAPH_INPUT))),
            tuple(map(_onnx_shape, _messages(graph, _GRAPH_OUTPUT))),
            frozenset(_text(node, _NODE_OPERATION) for node in _messages(graph, _GRAPH_NODE)),
            half_weights=any(_number(tensor, _WEIGHTS_TYPE) == _FLOAT16 for tensor in weights),
        )
        external = any(_number(tensor, _WEIGHTS_LOCATION) == _EXTERNAL for tensor in weights)
        entries = _messages(model, _MODEL_METADATA)
        metadata = {_text(entry, _ENTRY_KEY): _text(entry, _ENTRY_VALUE) for entry in entries}
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"{called} is not an ONNX file, or is cut short. Copy it again."
        ) from error
    if external:
        raise UsageError(f"{called} keeps its weights in other files. Save it as a single file.")
    return outline, metadata


def _onnx_shape(port: memoryview) -> Shape:
    return tuple(_number(axis, _AXIS_LENGTH) or None for axis in _messages(port, *_PORT_AXES))


def _text(message: memoryview, field: int) -> str:
    return b"".join(_messages(message, field)).decode()


def _number(message: memoryview, field: int) -> int:
    return next((v for n, v in _fields(message) if n == field and isinstance(v, int)), 0)


def _messages(message: memoryview, field: int, *deeper: int) -> Iterator[memoryview]:
    for number, value in _fields(message):
        if number == field and isinstance(value, memoryview):
            yield from _messages(value, *deeper) if deeper else [value]


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """A protobuf message's integer and nested fields. Those that are read here have no others."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        value, position = _varint(message, position)
        field, wire_type = divmod(tag, 8)
        if field and wire_type == 0:
            yield field, value
        elif field and wire_type == 2 and position + value <= len(message):
            yield field, message[position : position + value]
            position += value
        else:
            raise ValueError("not a whole protobuf message")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for n, byte in enumerate(message[position : position + 10]):
        value |= (byte & 127) << 7 * n
        if byte < 128:
            return value, position + n + 1
    raise ValueError("a number is cut short")
