"""Tiny transformers models, saved as folders. Each takes `--model FOLDER`."""

import json
import pkgutil
import string

import numpy as np
import torch
import transformers
from PIL import Image

from pipeline.core.helper import Helper
from pipeline.core.pictures import DecodedPicture
from pipeline.detectors.hub import open_hub_model
from pipeline.detectors.hub.owl_torch import save_queries
from pipeline.detectors.hub.prompts import phrases
from tests.support.scenes import COLOURS, scene

_MERGES = ["g r", "gr e", "gre e", "gree n</w>", "r e", "re d</w>", "b l", "bl u", "blu e</w>"]
_LAYERS = {"intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LABELS = {"id2label": dict(enumerate(COLOURS))}


def _tokenizer():
    """Spells every word out but the three colours."""
    letters = [c + end for c in string.ascii_lowercase + "!" for end in ("", "</w>")]
    words = [merge.replace(" ", "") for merge in _MERGES]
    tokens = [*letters, *words, "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab={token: n for n, token in enumerate(tokens)},
        merges=[tuple(merge.split()) for merge in _MERGES],
    )


def _seeded(kind, config, seed):
    """Far from transformers' own start, where every query gives nearly the same box."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        network = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
        for name, values in network.state_dict().items():
            if values.ndim > 1:
                values.normal_(0, values[0].numel() ** -0.5)
            elif values.is_floating_point():
                values.normal_(name.endswith(("weight", "running_var")), 0.1)
    return network


def _owl(kind, seed):
    """Reads 64 pixels, in 4 by 4 patches."""
    tokenizer = _tokenizer()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = {"hidden_size": 8, "vocab_size": len(tokenizer), "max_position_embeddings": 32}
    config = getattr(transformers, f"{kind}Config")(
        text_config=_LAYERS | text | ends,
        vision_config=_LAYERS | {"hidden_size": 32, "image_size": 64, "patch_size": 16},
        projection_dim=8,
    )
    images = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 64, "width": 64})
    processor = getattr(transformers, f"{kind}Processor")(images, tokenizer)
    return _seeded(kind, config, seed), processor


def _save(folder, network, processor):
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_seeded_owl(folder, kind="OwlViT", seed=0):
    """`kind` is OwlViT or Owlv2."""
    return _save(folder, *_owl(kind, seed))


@torch.no_grad()
def save_colour_owl(folder):
    """An OWL-ViT that finds the squares of `scene` as red, green and blue, and nothing else.

    A square scores more the brighter it is: from 0.7 for the labelled ones, and 0.01 for black.
    """
    network, processor = _owl("OwlViT", 0)
    for name, values in network.named_parameters():
        values.fill_("norm" in name and name.endswith("weight"))
    _embed_colour_words(network.owlvit, processor.tokenizer)

    embeddings = network.owlvit.vision_model.embeddings
    embeddings.patch_embedding.weight[:3] = torch.eye(3)[:, :, None, None] * 0.005 / 256
    embeddings.position_embedding.weight[1:, 3:19] = torch.eye(16)
    embeddings.class_embedding[:] = torch.tensor([1, -1] * 16)
    pictures = [scene(seed, decoys=9).picture for seed in range(12)]
    pixels = processor.image_processor(pictures, return_tensors="pt").pixel_values
    features = network.image_embedder(pixels)[0].flatten(0, 2)

    def fit(layer, targets):
        inputs = np.c_[features.double().numpy(), np.ones(len(features))]
        solution = torch.from_numpy(np.linalg.lstsq(inputs, np.asarray(targets), rcond=1e-5)[0])
        layer.weight[:], layer.bias[:] = solution[:-1].T, solution[-1]

    colours = np.concatenate([np.asarray(p)[12::24, 20::40].reshape(16, 3) / 255 for p in pictures])
    directions = np.c_[colours, np.zeros(len(colours)), np.full(len(colours), 0.4)]
    fit(network.class_head.dense0, np.c_[directions, np.zeros((len(colours), 3))])
    network.class_head.logit_shift.bias[:], network.class_head.logit_scale.bias[:] = -0.6, 7

    row, column = np.indices((4, 4)).reshape(2, -1)
    cells = torch.tensor(np.c_[column + 0.5, row + 0.5, np.ones((16, 2))] / 4)
    fit(network.box_head.dense2, (cells.logit() - network.box_bias).repeat(len(pictures), 1))
    # Far above 0, GELU passes values on unchanged.
    box_head = network.box_head
    box_head.dense0.weight[:], box_head.dense1.weight[:] = torch.eye(32), torch.eye(32)
    box_head.dense0.bias += 12
    box_head.dense2.bias -= 12 * box_head.dense2.weight.sum(1)
    return _save(folder, network, processor)


def _embed_colour_words(owl, tokenizer):
    """A phrase's embedding is then the axis of the colour in it, or else a fourth axis."""
    axes = torch.eye(8)[:4] - torch.eye(8)[4:]
    table = owl.text_model.embeddings.token_embedding.weight
    table[tokenizer.convert_tokens_to_ids([f"{colour}</w>" for colour in COLOURS])] = axes[:3]
    table[tokenizer.eos_token_id] = axes[3] * 1e-5
    attention = owl.text_model.encoder.layers[0].self_attn
    attention.v_proj.weight[:], attention.out_proj.weight[:] = torch.eye(8), torch.eye(8)
    owl.text_projection.weight[:4] = torch.eye(8)[:4]


def embed_here(folder, find):
    """Embed the names in this process, which spares `pin` a helper that imports transformers."""
    from pipeline.core.progress import SILENT

    model = open_hub_model(folder, find)
    model.snapshot.pin(SILENT)
    save_queries(model.snapshot, [phrases(d) for d in model.prompts.values()], model.queries_file)
    return model


def save_seeded_yolos(folder, seed=0):
    """Its input follows the picture's shape."""
    config = transformers.YolosConfig(
        hidden_size=32, image_size=[64, 96], num_detection_tokens=10, **_LAYERS, **_LABELS
    )
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 128})
    return _save(folder, _seeded("Yolos", config, seed), processor)


def save_seeded_rt_detr(folder, seed=0):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[8, 16, 16],
        decoder_in_channels=[32] * 3,
        **dict.fromkeys(["encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        d_model=32,
        decoder_layers=2,
        num_queries=10,
        **_LABELS,
    )
    processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 96})
    return _save(folder, _seeded("RTDetr", config, seed), processor)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def save_seeded_detr(folder, seed=0):
    """With a timm backbone, and padded to one size under a mask, as fine-tuned ones often are."""
    config = transformers.DetrConfig(
        backbone="test_resnet",
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
        encoder_layers=1,
        decoder_layers=1,
        num_queries=10,
        id2label={0: "N/A", 1: "red", 2: "N/A", 3: "green", 4: "Red"},
    )
    processor = transformers.DetrImageProcessor(
        size={"max_height": 128, "max_width": 128}, pad_size={"height": 128, "width": 128}
    )
    return _save(folder, _seeded("Detr", config, seed), processor)


def help_in_process(monkeypatch):
    """Spare each helper process its import of transformers."""
    monkeypatch.setattr(Helper, "__enter__", lambda self: self)
    monkeypatch.setattr(Helper, "__exit__", lambda *_: None)
    monkeypatch.setattr(Helper, "call", lambda _, name, *given: pkgutil.resolve_name(name)(*given))


def textures(*sizes):
    """Smooth, seeded pictures."""
    noise = np.random.default_rng(0).integers(0, 256, (len(sizes), 6, 6, 3), np.uint8)
    return [Image.fromarray(own).resize(size) for own, size in zip(noise, sizes, strict=True)]


def assert_among(found, boxes, scores, classes, pixels=0.5, score=0.005):
    """Each of our `Detections` is one of these boxes, with its class and nearly its score."""
    assert len(found.scores)
    moved = np.abs(found.boxes[:, None] - np.asarray(boxes)).max(2) / pixels
    changed = np.abs(found.scores[:, None] - np.asarray(scores)) / score
    same_class = found.classes[:, None] == np.asarray(classes)
    tolerances = np.where(same_class, np.maximum(moved, changed), np.inf).min(1)
    assert tolerances.max() <= 1, tolerances


def assert_same(found, other, **tolerance):
    assert_among(found, other.boxes, other.scores, other.classes, **tolerance)
    assert_among(other, found.boxes, found.scores, found.classes, **tolerance)


def detections(detector, images, floor=0.001):
    results = detector.predict([DecodedPicture(image) for image in images], floor)
    return [result.detections for result in results]
