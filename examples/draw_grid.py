"""Draw docs/grid.jpg: a real prediction at three stages of its decoding."""

import numpy as np
import skimage.data
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

import pipeline
from pipeline.core.pictures import stretch
from pipeline.detectors.graph import detector
from pipeline.yolov1.nms import batch_survivors

network = pipeline.load_model("voc")
spec, side = network.spec, network.spec.grid
pixels = stretch(Image.fromarray(skimage.data.stereo_motorcycle()[0]), spec.input_size, spec.resize)
with torch.no_grad():
    boxes, scores = detector(network)(torch.from_numpy(pixels[None]))
_, kept, labels = (t.numpy() for t in batch_survivors(boxes, scores, 0.2, spec.nms_iou))
boxes, scores = boxes[0].numpy().clip(0, 1), scores[0].numpy()

figure = Figure(figsize=(12, 4.3), layout="constrained")
titles = f"{side} by {side} cells, a box each", "Class scores", "After NMS"
every, classes, final = panels = figure.subplots(1, 3)
for panel, title in zip(panels, titles, strict=True):
    panel.imshow(pixels, extent=(0, 1, 1, 0))
    panel.set(title=title, xticks=[], yticks=[])
for panel in (every, classes):
    for lines in (panel.hlines, panel.vlines):
        lines(np.linspace(0, 1, side + 1), 0, 1, "white", linewidth=0.4, alpha=0.6)


def outline(panel, box, **style):
    panel.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, **style))


colours = colormaps["tab20"]((np.arange(len(spec.classes)) + 9) % 20)
for box, confidence in zip(boxes, scores.sum(1).clip(0.04, 1), strict=True):
    outline(every, box, edgecolor="yellow", alpha=confidence, linewidth=0.5 + confidence)
shading = colours[scores.argmax(1)]
shading[:, 3] = scores.max(1) ** 0.5
classes.imshow(shading.reshape(side, side, 4), extent=(0, 1, 1, 0))
for row, label in zip(kept, labels, strict=True):
    outline(final, boxes[row], edgecolor=colours[label], linewidth=2.5)
    text = f"{spec.classes[label]} {scores[row, label]:.2f}"
    final.text(*boxes[row, :2] + 0.01, text, va="top", backgroundcolor=colours[label])
figure.savefig("docs/grid.jpg", dpi=90, pil_kwargs={"quality": 85})
