"""The files of a training folder, and its record of each epoch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline import storage
from pipeline.storage import parquet
from pipeline.storage.lease import STATE_FOLDER

if TYPE_CHECKING:
    from pipeline.training.standing import Standing

LOSSES = parquet.schema_of(epoch=pa.int32(), term=pa.string(), loss=pa.float64())
EPOCH_AP = parquet.schema_of(
    epoch=pa.int32(), label=pa.string(), ap=pa.float64(), truths=pa.int64()
)
TRAINING_IMAGES = parquet.schema_of(image=pa.string(), content_hash=pa.string(), split=pa.string())


def checkpoint_uri(dest: str) -> str:
    return f"{dest}/{STATE_FOLDER}/checkpoint.safetensors"


def write_history(dest: str, history: Sequence[dict[str, Any]]) -> None:
    epochs = list(enumerate(history, 1))
    losses = [{"epoch": n, "term": t, "loss": x} for n, e in epochs for t, x in e["losses"].items()]
    ap = [
        {"epoch": n, "label": label, "ap": value, "truths": e["truths"][label]}
        for n, e in epochs
        for label, value in e["ap"].items()
    ]
    parquet.write_table(f"{dest}/losses/losses.parquet", pa.Table.from_pylist(losses, LOSSES))
    parquet.write_table(f"{dest}/ap/ap.parquet", pa.Table.from_pylist(ap, EPOCH_AP))


def plot_history(dest: str, standing: "Standing", measure: str) -> None:
    from matplotlib.figure import Figure

    history, kept = standing.history, standing.kept_epoch
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    losses, accuracy = figure.subplots(1, 2)
    epochs = range(1, len(history) + 1)
    for term in history[0]["losses"]:
        losses.plot(epochs, [epoch["losses"][term] for epoch in history], ".-", label=term)
    losses.set(xlabel="epoch", title="Loss per image", yscale="log")
    scores = [100 * epoch["map"] for epoch in history]
    accuracy.plot(epochs, scores, ".-")
    if standing.start is not None:
        start = 100 * standing.start
        accuracy.axhline(start, color="grey", linestyle=":", label=f"start: {start:.1f}")
    if kept >= 0:
        accuracy.plot(kept + 1, scores[kept], "o", label=f"kept: {scores[kept]:.1f}")
    accuracy.set(xlabel="epoch", title=f"Validation {measure} (VOC07)")
    for axes in (losses, accuracy):
        axes.legend(frameon=False)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    with storage.writing(f"{dest}/training.png") as file:
        figure.savefig(file, format="png")
