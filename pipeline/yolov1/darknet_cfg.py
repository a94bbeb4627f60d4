"""Reading a Darknet YOLOv1 `.cfg` file into a model spec."""

from collections.abc import Sequence

from pipeline.annotations.parsing import lines_of
from pipeline.core.errors import UsageError
from pipeline.yolov1.darknet_layers import Layer
from pipeline.yolov1.spec import ModelSpec

VOC_CLASSES = tuple(
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "  # noqa: SIM905
    "person pottedplant sheep sofa train tvmonitor".split()
)
_ALIASES = {"network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool"}

Section = dict[str, str]


def parse_cfg(data: bytes, where: str, classes: Sequence[str] | None = None) -> ModelSpec:
    try:
        net, *body, detection = _sections(data, where)
        _require(net["type"] == "net", "it does not start with [net]")
        _require(detection["type"] == "detection", "it does not end with [detection]")
        side = int(net["width"])
        _require(int(net["height"]) == side, "the input is not square")
        _require(int(net.get("channels", 3)) == 3, "the input is not RGB")
        _require(int(detection.get("sqrt", 0)) == 1, "[detection] lacks sqrt=1")
        _require(int(detection.get("softmax", 0)) == 0, "[detection] has softmax=1")
        count = int(detection["classes"])
        spec = ModelSpec(
            architecture={"kind": "darknet", "layers": [x for s in body if (x := _layer(s, side))]},
            classes=tuple(classes or VOC_CLASSES),
            input_size=side,
            grid=int(detection.get("side", 7)),
            boxes=int(detection.get("num", 1)),
            activation="linear",
            resize="darknet",
        )
        if len(spec.classes) != count:
            raise UsageError(
                f"{where} has {count} classes, and {len(spec.classes)} names are known. "
                "Give a file with one name per line as --classes."
            )
        last, outputs = spec.architecture["layers"][-1], spec.grid**2 * spec.depth
        _require(
            last.get("outputs") == outputs and not last["batch_norm"],
            f"the last layer is not [connected] with output={outputs} and no batch norm",
        )
    except (KeyError, ValueError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot import {where}: {cause}. Give a YOLOv1 cfg file.") from error
    return spec


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _sections(data: bytes, where: str) -> list[Section]:
    sections: list[Section] = []
    for number, text in lines_of(data, where):
        line = "".join(text.partition("#")[0].lower().split())
        if line.startswith("["):
            sections.append({"type": _ALIASES.get(line[1:-1], line[1:-1])})
        elif line and not line.startswith(";"):
            key, equals, value = line.partition("=")
            _require(bool(equals and sections), f"line {number} is not a setting of a section")
            sections[-1].setdefault(key, value)
    _require(len(sections) > 2, "it has no layers")
    return sections


def _layer(section: Section, side: int) -> Layer | None:
    kind = section["type"]

    def whole(key: str, default: int) -> int:
        return int(section.get(key, default))

    if kind == "crop":
        _require(whole("crop_width", side) == whole("crop_height", side) == side, "[crop] cuts")
        return None if whole("noadjust", 0) else {"type": kind}
    if kind == "dropout":
        return {"type": kind, "probability": float(section.get("probability", 0.5))}
    if kind == "maxpool":
        stride = whole("stride", 1)
        _require(whole("size", stride) == stride == 2, "a [maxpool] is not 2 by 2 with stride 2")
        return {"type": kind, "size": 2, "stride": 2}

    _require(kind in ("convolutional", "local", "connected"), f"[{kind}] is not a YOLOv1 layer")
    activation = section.get("activation", "logistic")
    _require(activation in ("leaky", "linear", "relu"), f"activation {activation} is not supported")
    layer = {
        "type": kind,
        "batch_norm": bool(whole("batch_normalize", 0)),
        "activation": activation,
    }
    if kind == "connected":
        return layer | {"outputs": int(section["output"])}
    size, stride, filters = whole("size", 1), whole("stride", 1), whole("filters", 1)
    _require(min(size, stride, filters) > 0 and whole("groups", 1) == 1, f"a [{kind}] is unusual")
    # For a convolution, `pad` is a switch and not a width.
    padding = size // 2 if whole("pad", 0) else whole("padding", 0)
    return layer | {"size": size, "filters": filters, "stride": stride, "padding": padding}
