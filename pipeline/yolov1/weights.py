"""Moving a network into and out of a model file."""

from collections.abc import Collection
from contextlib import nullcontext

import torch
from safetensors.torch import load_file

from pipeline.yolov1 import detr
from pipeline.yolov1.files import TRAINED_ON, ModelFile, write_model_file
from pipeline.yolov1.networks import Network
from pipeline.yolov1.spec import ModelCard, ModelSpec
from pipeline.yolov1.trunk import fetch_trunk


def empty_network(spec: ModelSpec) -> Network:
    """A network whose weights are about to be assigned, so none are drawn or stored."""
    # timm computes some buffers in its constructors, and those are not in the file.
    with nullcontext() if spec.architecture["kind"] == "timm" else torch.device("meta"):
        return Network(spec)


def load_network(model: ModelFile) -> Network:
    """The model as fp32, in eval mode."""
    network = empty_network(model.spec)
    weights = load_file(model.path)
    del weights[TRAINED_ON]
    if model.needs_trunk:
        published = detr.pretrained_weights(fetch_trunk(), network.trunk)
        weights |= {f"trunk.{name}": values for name, values in published.items()}
    network.load_state_dict(weights, assign=True)
    return network.eval()


def save_network(
    uri: str,
    network: Network,
    card: ModelCard,
    trained_on: Collection[str] = (),
    head_only: bool = False,
) -> None:
    """With `head_only`, the file refers to the published trunk instead of holding it."""
    weights = {
        name: values.cpu().contiguous().numpy()
        for name, values in network.state_dict().items()
        if not (head_only and name.startswith("trunk."))
    }
    write_model_file(uri, weights, network.spec, card, trained_on, needs_trunk=head_only)
