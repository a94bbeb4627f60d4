"""Debian's Darknet as an oracle. It runs in a helper process, since it exits on any fault."""

import ctypes as c
import struct
from pathlib import Path

import numpy as np

LIBRARY = Path("/usr/lib/darknet/libdarknet.so")
SHARE = Path("/usr/share/darknet")
Floats = c.POINTER(c.c_float)


def _structure(**fields):
    return type("Structure", (c.Structure,), {"_fields_": list(fields.items())})


Picture = _structure(w=c.c_int, h=c.c_int, channels=c.c_int, data=Floats)
Matrix = _structure(rows=c.c_int, columns=c.c_int, values=c.POINTER(Floats))
Data = _structure(
    w=c.c_int, h=c.c_int, x=Matrix, y=Matrix, shallow=c.c_int, a=c.c_void_p, b=c.c_void_p
)
Detection = _structure(
    box=c.c_float * 4, n=c.c_int, scores=Floats, mask=Floats, object=c.c_float, by=c.c_int
)


def _load(cfg, weights):
    library = c.CDLL(str(LIBRARY))
    library.load_network.restype = c.c_void_p
    return library, c.c_void_p(library.load_network(bytes(cfg), bytes(weights), 0))


def predict(cfg, weights, pixels, side, outputs, classes, floor):
    """For uint8 [H, W, 3]: the raw output, and (class, score, cx, cy, w, h) in 0-1 after NMS."""
    library, network = _load(cfg, weights)
    library.resize_image.restype, library.network_predict.restype = Picture, Floats
    library.get_network_boxes.restype = c.POINTER(Detection)
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 255
    original = Picture(pixels.shape[1], pixels.shape[0], 3, planes.ctypes.data_as(Floats))
    raw = library.network_predict(network, library.resize_image(original, side, side).data)[
        :outputs
    ]
    count = c.c_int()
    found = library.get_network_boxes(
        network, 1, 1, c.c_float(floor), c.c_float(0), None, 0, c.byref(count)
    )
    library.do_nms_sort(found, count, classes, c.c_float(0.5))
    rows = [
        (n, d.scores[n], *d.box)
        for d in found[: count.value]
        for n in range(classes)
        if d.scores[n]
    ]
    return np.array(raw), np.array(rows)


def train_one_step(cfg, weights, image, truth, saved):
    library, network = _load(cfg, weights)
    rows = [Matrix(1, a.size, c.pointer(a.ctypes.data_as(Floats))) for a in (image, truth)]
    library.train_network(network, Data(0, 0, *rows))
    library.save_weights(network, bytes(saved))


HEADERS = {
    "narrow": struct.pack("<4i", 0, 1, 0, 7),
    "wide": struct.pack("<3iq", 0, 2, 0, 7),
    "2015": struct.pack("<3fi", 0.01, 0.9, 0.0005, 7),
}


def seeded_weights(spec, header="narrow"):
    """A weights file for a spec's layers, with variances small enough to show a wrong epsilon."""
    random, parts = np.random.default_rng(0), [HEADERS[header]]
    channels, side = 3, spec.input_size
    for layer in spec.architecture["layers"]:
        side = -(-side // 2) if layer["type"] == "maxpool" else side
        if "activation" not in layer:
            continue
        if layer["type"] == "connected":
            inputs, channels, side = channels * side * side, layer["outputs"], 1
        else:
            inputs, channels = channels * layer["size"] ** 2, layer["filters"]
            side = (side + 2 * layer["padding"] - layer["size"]) // layer["stride"] + 1
        units = channels * (side * side if layer["type"] == "local" else 1)
        weights = (2 * random.random((units, inputs), np.float32) - 1) * np.float32(
            (6 / inputs) ** 0.5
        )
        biases, statistics = random.uniform(-0.1, 0.1, units), []
        if layer["batch_norm"]:
            variance = random.uniform(1e-4, 1e-3, units)
            weights *= np.sqrt(variance)[:, None]
            statistics = [random.uniform(0.8, 1.2, units), random.normal(0, 1e-3, units), variance]
        if layer is spec.architecture["layers"][-1]:
            weights *= 0.03
            counts = spec.grid**2 * np.array([len(spec.classes), spec.boxes, 4 * spec.boxes])
            biases = random.uniform(*(np.repeat(e, counts) for e in ([0, 0, 0.3], [0.5, 0.8, 0.7])))
        is_connected = layer["type"] == "connected"
        weights = weights.T if is_connected and header == "2015" else weights
        order = [biases, weights, *statistics] if is_connected else [biases, *statistics, weights]
        parts += [np.asarray(values, "<f4").tobytes() for values in order]
    return b"".join(parts)


def small_cfg(batch_norm=1):
    """Every kind of layer, an odd side for the pool, and B=3."""
    leaky = "activation=leaky"
    return f"""
[net]
batch=1
width=52
height=52
channels=3
learning_rate=1
momentum=0
decay=0
{"[crop]" if batch_norm else "# no random crop while training"}
crop_width=52
crop_height=52
[convolutional]
batch_normalize={batch_norm}
filters=32
size=7
stride=2
pad=1
{leaky}
[maxpool]
size=2
stride=2
[maxpool]
size=2
stride=2
[convolutional]
filters=8
size=1
pad=1
{leaky}
[local]
filters=4
size=3
stride=1
pad=1
{leaky}
[connected]
batch_normalize={batch_norm}
output=32
{leaky}
[dropout]
probability=0
[connected]
output=315
activation=linear
[detection]
classes=20
coords=4
rescore=1
side=3
num=3
softmax=0
sqrt=1
object_scale=1
noobject_scale=.5
class_scale=1
coord_scale=5
""".encode()
