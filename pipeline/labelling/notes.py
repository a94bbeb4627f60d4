"""What a labelling run has to tell its user, beyond its counts."""

from collections.abc import Mapping, Sequence

from pipeline.core.errors import LookonceError
from pipeline.core.names import class_key, counted, first_few
from pipeline.detectors import Model
from pipeline.detectors.tiling import tile_of
from pipeline.labelling.planning import Plan, Policy
from pipeline.metrics.drift import FEW_ERRORS
from pipeline.metrics.thresholds import Thresholds
from pipeline.results import Output
from pipeline.results.runs import Run

_MOST_PROBLEMS = 20
_TILE_FROM = 4  # times the network's input size


def note_problems(
    run: Run,
    plan: Plan,
    unfinished: Mapping[str, str],
    contests: Sequence[Sequence[str]],
    max_error_share: float,
) -> None:
    """Record whatever fails the run."""
    run.problems += list(dict.fromkeys(unfinished.values()))[:_MOST_PROBLEMS]
    if unfinished:
        run.problems.append(
            f"{counted(len(unfinished), 'input')} unfinished: {first_few(sorted(unfinished))}. "
            "The next run tries again."
        )
    if contests:
        first, second, *_ = contests[0]
        run.problems.append(
            f"One of the --labels fits both {first} and {second}, so neither is scored"
            + (f", and {len(contests) - 1:,} more are like it. " if contests[1:] else ". ")
            + "Keep each shard's or folder's labels in a folder named for it, such as "
            "000.tar/a.xml, and run on all of them together."
        )
    tally = run.tally
    too_many = tally.errors > max(FEW_ERRORS, max_error_share * tally.images)
    nothing_readable = (
        tally.errors == tally.images > 0 and plan.skipped_errors == run.skipped_images
    )
    if too_many or (nothing_readable and max_error_share < 1):
        run.problems.append(
            f"{tally.errors:,} of {counted(tally.images, 'image')} could not be read, which is "
            f"more than --max-error-share {max_error_share:g} allows. "
            f"Most often, {tally.causes.most_common(1)[0][0].rstrip('.')}. "
            f"See `error` in {run.output}/images."
        )


def note_leftovers(
    run: Run, plan: Plan, output: Output, policy: Policy, model_classes: Sequence[str]
) -> None:
    """Record what the run left as it was, or could not use."""
    tally, known = run.tally, set(map(class_key, model_classes))
    if plan.skipped_errors:
        run.notes.append(
            f"{counted(plan.skipped_errors, 'image')} failed earlier; --retry-errors tries again."
        )
    if unknown := [
        item for item in tally.unknown_classes.most_common() if class_key(item[0]) not in known
    ]:
        names = (f"{name} ({count:,})" for name, count in unknown)
        run.notes.append(f"Not scored, because the model lacks them: {first_few(names, 20)}.")
    labels = run.settings["labels"]
    if labels and tally.images > tally.errors and not tally.labelled:
        run.notes.append(f"No label in {labels} is named like any of the new images.")
    if damage := output.describe_damage():
        run.notes.append(damage)
    if policy.existing == "relabel" and (unreached := policy.others_in(output)):
        run.notes.append(
            f"--relabel could not reach {counted(sum(u.images for u in unreached), 'image')}, "
            "which keep their earlier labels: "
            f"{first_few(dict.fromkeys(u.first for u in unreached), 3)}."
        )


def suggest_tiles(run: Run, model: Model) -> None:
    sides = run.tally.longer_sides
    large = sum(count for side, count in sides.items() if side > _TILE_FROM * model.input_size)
    if large > sides.total() / 2 and not tile_of(model):
        run.notes.append(
            f"Most pictures are over {_TILE_FROM} times the network's {model.input_size} pixels, "
            f"so small objects are lost. Try --tile {max(640, model.input_size)}."
        )


def note_copies(run: Run, copies: int) -> None:
    run.copies = copies
    if copies:
        run.notes.append(
            f"{counted(copies, 'new image')} {'has' if copies == 1 else 'have'} the same bytes as "
            "images that OUTPUT already held. If files were moved or renamed, remove the rows of "
            "their old names with `lookonce forget`."
        )


def note_aliases(run: Run, images: int) -> None:
    if images:
        run.notes.append(
            f"Removed the second rows of {counted(images, 'image')} that a link had doubled."
        )


def note_verdicts(run: Run, images: int) -> None:
    if images:
        run.notes.append(f"Verdicts were rewritten for {counted(images, 'image')}.")


def describe_failure(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted."
    return str(error) if isinstance(error, LookonceError) else f"{type(error).__name__}: {error}"


def describe_plan(run: Run, plan: Plan, output: Output, thresholds: Thresholds | None) -> None:
    sources = [source for task in plan.tasks for source in task.sources]
    size = sum(source.entry.size for source in sources if not source.url) / 1e6
    run.skipped_images = plan.skipped_images
    run.notes += [
        f"Would label {counted(len(sources), 'file')} ({size:,.1f} MB) with {run.model}"
        + (f": {first_few(source.entry.uri for source in sources)}" if sources else "."),
        f"Would check the rows of {counted(plan.revised_images, 'image')} and replace those that "
        f"are out of date, and skip {plan.skipped_images:,} that are done.",
    ]
    if thresholds:
        images = sum(unit.images for unit in output.stale_verdicts(thresholds))
        run.notes.append(f"Would rewrite the verdicts of {counted(images, 'image')}.")


def note_resampling(run: Run, plan: Plan) -> None:
    if plan.resampled_videos:
        run.notes.append(
            f"OUTPUT held {counted(plan.resampled_videos, 'video')} at another --fps. "
            "Frames that this one does not take were removed."
        )
