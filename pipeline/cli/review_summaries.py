"""What `calibrate` and `compare` print."""

from pipeline.cli.summaries import percent, show_table
from pipeline.cli.terminal import show
from pipeline.core.names import counted, first_few
from pipeline.metrics.comparison import ENOUGH_IMAGES, ENOUGH_TRUTHS, Comparison, Difference
from pipeline.metrics.thresholds import ENOUGH_HITS, Thresholds
from pipeline.workflows.compare import CompareResult

_MOST_CLASSES = 20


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


def show_comparison(result: CompareResult) -> None:
    show(f"A is {result.models[0]} and B is {result.models[1]}.")
    if result.ap:
        _show_differences(result.ap, result.labelled)
    if result.labelled < result.images:
        _show_agreement(result)
    for note in result.notes:
        show(f"note: {note}")


def _show_differences(ap: Comparison, images: int) -> None:
    def row(name: str, own: Difference) -> list[str]:
        low, high = own.interval()
        is_sure = images >= ENOUGH_IMAGES and own.truths >= ENOUGH_TRUTHS
        better = "B is better" if low > 0 else "A is better" if high < 0 else ""
        change = f"{100 * own.change:+.1f}", f"{100 * low:+.1f} to {100 * high:+.1f}"
        figures = f"{own.truths:,}", percent(own.before), percent(own.after), *change
        return [name, *figures, better if is_sure else ""]

    show(f"\nVOC07 AP on {counted(images, 'labelled image')}")
    classes = sorted(ap.classes.items(), key=lambda item: -item[1].change)
    heading = ["class", "objects", "A", "B", "B - A", "95% interval", ""]
    show_table([heading, *(row(*item) for item in classes), row("mean", ap.mean)])


def _show_agreement(result: CompareResult) -> None:
    def listed(boxes: list[tuple[str, float]]) -> str:
        return first_few((f"{name} {score:.2f}" for name, score in boxes), 3) or "nothing"

    classes = list(result.agreement.classes.items())
    show(
        f"\nBoxes that score {result.min_score:g} or more on {counted(result.images, 'image')}. "
        "Agreement does not say which is right."
    )
    totals = [sum(own[column] for _, own in classes) for column in range(3)]
    rows = [
        [name, *(f"{n:,}" for n in own)]
        for name, own in [*classes[:_MOST_CLASSES], ("all", totals)]
    ]
    show_table([["class", "in both", "only in A", "only in B"], *rows])
    if result.agreement.images:
        show("\nThey disagree most on")
    for image, ours, theirs in result.agreement.images:
        show(f"{image}\n  only in A: {listed(ours)}; only in B: {listed(theirs)}")
