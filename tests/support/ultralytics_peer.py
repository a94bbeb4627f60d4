"""Runs in Ultralytics' own environment: makes exports, and records what its `predict` finds.

python -m tests.support.ultralytics_peer FOLDER RECIPES_AS_JSON
"""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
import ultralytics
import yaml
from PIL import Image
from ultralytics.cfg import get_cfg

import pipeline.detectors.quiet_openvino  # noqa: F401

SCORE_FLOOR = 0.001


@cache
def new_model(network, scale, classes, weights, photos):
    """`weights` is `seeded`, `rescaled` or `trained`. Files are written to the current folder."""
    [source] = Path(ultralytics.__file__).parent.glob(f"cfg/models/*/{network}.yaml")
    layout = yaml.safe_load(source.read_text()) | {"scales": {"n": list(scale)}, "nc": classes}
    Path(source.name).write_text(yaml.safe_dump(layout))
    torch.manual_seed(0)
    model = (ultralytics.RTDETR if "rtdetr" in network else ultralytics.YOLO)(source.name)
    if weights == "trained":
        train_on_rectangles(model.model, classes)
    if weights == "rescaled":
        rescale(model.model, photos)
    model.model.eval()
    return model


def train_on_rectangles(network, classes, steps=200, batch=8, side=64):
    """A few seconds' training to find red, green and blue rectangles.

    Random weights would magnify every rounding error, so that no two engines could be compared.
    """
    random = np.random.default_rng(0)
    settings, network.args = network.args, get_cfg()
    _set_momentum(network.train(), 0.2)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, steps, pct_start=0.1)
    for _ in range(steps):
        pixels = torch.rand(batch, 1, 1, 1) * 0.6 + torch.rand(batch, 3, side, side) * 0.1
        sizes = random.integers(14, 48, (batch, 2))
        corners, colours = random.integers(side - sizes), random.integers(classes, size=batch)
        for image, (x, y), (w, h), colour in zip(pixels, corners, sizes, colours, strict=True):
            image[:, y : y + h, x : x + w] = 0
            image[colour, y : y + h, x : x + w] = random.uniform(0.5, 1)
        targets = {
            "batch_idx": np.arange(batch),
            "cls": colours[:, None],
            "bboxes": np.hstack([corners + sizes / 2, sizes]) / side,
        }
        loss, _ = network(
            {"img": pixels} | {k: torch.tensor(v).float() for k, v in targets.items()}
        )
        optimiser.zero_grad()
        loss.sum().backward()
        optimiser.step()
        schedule.step()
    network.args, network.criterion = settings, None


@torch.no_grad()
def rescale(network, photos, side=640):
    """Scale random weights on `photos`, so that a timing has a usual number of boxes."""

    def scores(layer, _inputs, logits):
        """A twelfth of the places pass the score floor, and one in 400 scores above a quarter."""
        means = logits.mean((0, 2, 3))
        best = (logits - means[:, None, None]).amax(1)
        low, high = best.quantile(torch.tensor([11 / 12, 399 / 400]))
        floor, quarter = torch.tensor([SCORE_FLOOR, 0.25]).logit()
        gain = (quarter - floor) / (high - low)
        layer.weight *= gain
        layer.bias[:] = (layer.bias - means - low) * gain + floor

    head = network.model[-1]
    hooks = [branch[-1].register_forward_hook(scores) for branch in head.cv3]
    pixels = np.stack([Image.open(photo).convert("RGB").resize((side, side)) for photo in photos])
    _set_momentum(network.train(), 1.0)
    network(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    for hook in hooks:
        hook.remove()


def _set_momentum(network, momentum):
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = momentum


def calibration_set(photos, classes):
    Path("images").mkdir(exist_ok=True)
    for photo in photos:
        shutil.copy(photo, "images")
    described = {"path": str(Path.cwd()), "train": "images", "val": "images", "names": classes}
    Path("data.yaml").write_text(yaml.safe_dump(described))
    return "data.yaml"


def predictions(export, photos, options):
    """Rows of xyxy, score and class for each photo. A static graph wants its batch full."""
    model, batch = ultralytics.YOLO(export, task="detect"), options.get("batch", 1)
    settings = {"conf": SCORE_FLOOR, "imgsz": options["imgsz"], "batch": batch}
    results = {photo.name: model.predict([str(photo)] * batch, **settings) for photo in photos}
    return {name: result[0].boxes.data.numpy() for name, result in results.items()}


def main(folder, recipes):
    photos = tuple(sorted((folder / "photos").iterdir()))
    for name, recipe in recipes.items():
        classes, options = recipe["classes"], recipe["export"]
        shape = recipe["network"], tuple(recipe["scale"]), len(classes)
        model = new_model(*shape, recipe["weights"], photos)
        model.model.names = dict(enumerate(classes))
        if options.get("quantize") == 8:
            options = options | {"data": calibration_set(photos, classes)}
        shutil.rmtree(folder / name, ignore_errors=True)
        Path(model.export(**options)).rename(folder / name)
        if recipe["weights"] != "seeded":
            np.savez(folder / f"{name}.npz", **predictions(folder / name, photos, options))
        (folder / f"{name}.json").write_text(json.dumps(recipe))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
