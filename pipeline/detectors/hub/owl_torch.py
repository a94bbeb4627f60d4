"""The parts of an OWL model that transformers runs: its text tower, and its image tower on GPUs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.core.errors import UsageError
from pipeline.detectors import Precision
from pipeline.detectors.graph import DTYPES
from pipeline.detectors.hub.loading import load, load_network
from pipeline.detectors.hub.owl_processing import TowerShape
from pipeline.detectors.hub.snapshot import Snapshot

_AUTO_CLASS = "AutoModelForZeroShotObjectDetection"


@torch.inference_mode()
def save_queries(snapshot: Snapshot, phrases: Sequence[Sequence[str]], path: Path) -> None:
    """Save each class's mean embedding over those of its phrases that the text tower can hold."""
    tokenizer, network = load(snapshot, "AutoTokenizer"), load_network(snapshot, _AUTO_CLASS)
    most = network.config.text_config.max_position_embeddings
    queries = []
    for own in phrases:
        tokens = [tokenizer(phrase, verbose=False).input_ids for phrase in own]
        if not (fitting := [ids for ids in tokens if len(ids) <= most]):
            raise UsageError(
                f"--find: {own[0]!r} is {len(tokens[0]) - 2} tokens long, and this model reads "
                f"{most - 2}. Use fewer words."
            )
        # Each token sees only those before it, so the padding changes nothing.
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in fitting], True)
        embeddings = network.base_model.get_text_features(padded).pooler_output
        queries.append(normalize(normalize(embeddings).mean(0), dim=0))
    with path.open("wb") as file:
        np.save(file, torch.stack(queries).numpy())


class BatchedTower:
    """Pixels [N, side, side, 3] in 0-255 to what `OwlProcessing` takes. The heads stay in fp32."""

    def __init__(self, snapshot: Snapshot, device: torch.device, precision: Precision) -> None:
        self._network = load_network(snapshot, _AUTO_CLASS)
        del self._network.base_model.text_model
        self._network.to(device)
        self._dtype = DTYPES[precision]
        shape = TowerShape.of(snapshot)
        self._mean, self._std = torch.tensor([shape.mean, shape.std], device=device) * 255

    def __call__(self, pixels: Tensor) -> Sequence[Tensor]:
        network, head = self._network, self._network.class_head
        pixel_values = ((pixels - self._mean) / self._std).permute(0, 3, 1, 2)
        with torch.autocast(pixels.device.type, self._dtype, self._dtype != torch.float32):
            patches = network.image_embedder(pixel_values)[0].flatten(1, 2)
        layers = network.box_head, head.dense0, head.logit_shift, head.logit_scale
        return [layer(patches.float()) for layer in layers]
