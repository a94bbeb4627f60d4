"""An OWL image tower as an OpenVINO graph, built straight from the weights.

Tracing transformers' module instead would take several times as long on every machine's first run.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

from pipeline.core.boxes import Array
from pipeline.core.errors import UsageError
from pipeline.detectors.hub.owl_int8 import (
    PIXEL_RANGES,
    balanced,
    constant,
    float_linear,
    int8_attention,
    int8_linear,
)
from pipeline.detectors.hub.owl_processing import TowerShape
from pipeline.detectors.hub.snapshot import Snapshot
from pipeline.detectors.quiet_openvino import openvino, ops

Node = Any
_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "quick_gelu": lambda x: ops.swish(x, ops.constant(np.float32(1.702))),
    "gelu": lambda x: ops.gelu(x, "erf"),
}


def build_tower(snapshot: Snapshot, ranges: Path | None) -> Any:
    """uint8 [1, side, side, 3] to what `OwlProcessing` takes. With `ranges`, it runs in int8."""
    tower = Tower(snapshot, load_file(ranges) if ranges else {})
    return openvino.Model(tower.outputs, [tower.pixels])


class Tower:
    def __init__(self, snapshot: Snapshot, ranges: dict[str, Array]) -> None:
        self._shape, self._ranges = TowerShape.of(snapshot), ranges
        if self._shape.activation not in _ACTIVATIONS:
            raise UsageError(f"{snapshot} uses {self._shape.activation}, which runs only on GPUs.")
        self._weights = _read_weights(snapshot)
        #: The input of each layer that int8 would round, by the name that its ranges have.
        self.rounded: dict[str, Node] = {}
        self.pixels = ops.parameter([1, self._shape.side, self._shape.side, 3], np.uint8)
        try:
            self.outputs = self._heads(self._encode(self._embed(self.pixels)))
        except KeyError as error:
            raise UsageError(f"{snapshot} has no weights for {error.args[0]}.") from error

    def _embed(self, pixels: Node) -> Node:
        """Patches go through one linear layer, which also does the normalising."""
        grid, patch = self._shape.grid, self._shape.patch
        rows = ops.transpose(ops.reshape(pixels, [grid, patch, grid, -1], False), [0, 2, 1, 3])
        patches = ops.convert(ops.reshape(rows, [1, grid * grid, -1], False), "f32")
        filters = self._weights["embeddings.patch_embedding.weight"].transpose(0, 2, 3, 1)
        filters = filters / np.array(self._shape.std, np.float32)
        weight = filters.reshape(len(filters), -1) / 255
        bias = -(filters * np.array(self._shape.mean, np.float32)).sum((1, 2, 3))
        if self._ranges:
            tokens = int8_linear(patches, weight, bias, PIXEL_RANGES, exact_inputs=True)
        else:
            tokens = float_linear(patches, weight, bias)
        tokens = ops.concat([constant(self._weights["embeddings.class_embedding"]), tokens], 1)
        return ops.add(tokens, constant(self._weights["embeddings.position_embedding.weight"]))

    def _encode(self, tokens: Node) -> Node:
        activate = _ACTIVATIONS[self._shape.activation]
        tokens = self._norm(tokens, "pre_layernorm")
        for n in range(self._shape.layers):
            layer = f"encoder.layers.{n}"
            attended = self._attend(self._norm(tokens, f"{layer}.layer_norm1"), layer)
            tokens = ops.add(tokens, self._linear(attended, f"{layer}.self_attn.out_proj"))
            wide = self._linear(self._norm(tokens, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
            tokens = ops.add(tokens, self._linear(activate(wide), f"{layer}.mlp.fc2"))
        return self._norm(tokens, "post_layernorm")

    def _attend(self, tokens: Node, layer: str) -> Node:
        _, count, width = tokens.shape

        def projected(name: str) -> Node:
            return self._linear(tokens, f"{layer}.self_attn.{name}_proj", f"{layer}.qkv")

        def by_head(projection: Node) -> Node:
            split = ops.reshape(projection, [1, count, self._shape.heads, -1], False)
            return ops.transpose(split, [0, 2, 1, 3])

        queries, keys, values = map(projected, "qkv")
        self.rounded |= {f"{layer}.queries": queries, f"{layer}.keys": keys}
        if self._ranges:
            ranges = self._ranges[f"{layer}.queries"], self._ranges[f"{layer}.keys"]
            queries, keys = balanced(queries, keys, *ranges)
            attended = int8_attention(by_head(queries), by_head(keys), by_head(values), ranges)
        else:
            attended = ops.scaled_dot_product_attention(*map(by_head, (queries, keys, values)))
        return ops.reshape(ops.transpose(attended, [0, 2, 1, 3]), [1, count, width], False)

    def _heads(self, tokens: Node) -> list[Node]:
        whole, patches = ops.variadic_split(tokens, 1, [1, self._shape.grid**2]).outputs()
        hidden = patches = self._norm(ops.multiply(patches, whole), "layer_norm")
        for name in ("dense0", "dense1"):
            hidden = ops.gelu(self._linear(hidden, f"box_head.{name}"), "erf")
        names = "dense0", "logit_shift", "logit_scale"
        return [
            self._linear(hidden, "box_head.dense2"),
            *(self._linear(patches, f"class_head.{name}") for name in names),
        ]

    def _linear(self, inputs: Node, name: str, inputs_name: str | None = None) -> Node:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        if name.startswith("encoder."):
            self.rounded[inputs_name or name] = inputs
            if self._ranges:
                ranges = self._ranges[inputs_name or name]
                return int8_linear(inputs, weight, bias, ranges, one_sided=name.endswith("fc2"))
        return float_linear(inputs, weight, bias)

    def _norm(self, inputs: Node, name: str) -> Node:
        standard = ops.mvn(inputs, np.array([-1]), True, self._shape.epsilon, "inside_sqrt")
        scaled = ops.multiply(standard, constant(self._weights[f"{name}.weight"]))
        return ops.add(scaled, constant(self._weights[f"{name}.bias"]))


def _read_weights(snapshot: Snapshot) -> dict[str, Array]:
    """All but the text tower's, in fp32, without the image tower's prefix."""
    weights = {}
    for name in snapshot.weights:
        with safe_open(snapshot.pinned()[name], "numpy") as file:
            wanted = [key for key in file.keys() if ".text_model." not in key]  # noqa: SIM118
            is_bf16 = any(file.get_slice(key).get_dtype() == "BF16" for key in wanted)
        with safe_open(snapshot.pinned()[name], "pt" if is_bf16 else "numpy") as file:
            for key in wanted:
                tensor = file.get_tensor(key).float() if is_bf16 else file.get_tensor(key)
                weights[key.partition(".vision_model.")[2] or key] = np.asarray(tensor, np.float32)
    return weights
