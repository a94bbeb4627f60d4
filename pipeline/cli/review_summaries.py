"""What `calibrate` and `compare` print."""

from pipeline.cli.summaries import percent, show_table
from pipeline.cli.terminal import show
from pipeline.core.names import counted, first_few
from pipeline.metrics.thresholds import ENOUGH_HITS, Thresholds


def show_thresholds(thresholds: Thresholds) -> None:
    target, fits = f"{percent(thresholds.target_precision)}%", thresholds.classes
    show(f"Thresholds for {target} precision, from {counted(thresholds.images, 'image')}")
    rows: list[list[object]] = [["class", "threshold", "precision", "recall", "boxes", ""]]
    for name, fit in fits.items():
        missing = "unreachable" if fit.ruled_out is None else "ruled out"
        threshold = missing if fit.threshold is None else f"{fit.threshold:.3f}"
        figures = percent(fit.precision), percent(fit.recall), f"{fit.accepted:,}"
        rows.append([name, threshold, *figures, "pooled" if fit.pooled else ""])
    show_table(rows)
    if any(fit.pooled and fit.threshold is not None for fit in fits.values()):
        show(
            f"Pooled classes have fewer than {ENOUGH_HITS} correct boxes each. They hold {target} "
            "only together, and any one of them may fall short."
        )
    low = [f"{n} ({percent(f.ruled_out)}%)" for n, f in fits.items() if f.ruled_out is not None]
    if low:
        show(
            f"At the pooled threshold, their own boxes rule out {target} for {first_few(low, 20)}."
        )
    if any(fit.threshold is None for fit in fits.values()):
        show("Where there is no threshold, every box goes to review. More labels may help.")
