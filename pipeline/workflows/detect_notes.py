"""What a labelling run has to tell its user, beyond its counts."""

from pipeline.core.names import counted, first_few
from pipeline.labelling.planning import Plan, Policy
from pipeline.metrics.drift import FEW_ERRORS
from pipeline.metrics.thresholds import Thresholds
from pipeline.results.ledger import Ledger
from pipeline.results.runs import Run
from pipeline.results.scoring import stale_verdicts
from pipeline.workflows.detect_settings import DetectSettings


def review_run(
    run: Run, plan: Plan, ledger: Ledger, policy: Policy, settings: DetectSettings
) -> None:
    tally = run.tally
    too_many = tally.errors > max(FEW_ERRORS, settings.max_error_share * tally.images)
    nothing_readable = (
        tally.errors == tally.images > 0 and plan.skipped_errors == plan.skipped_images
    )
    if too_many or (nothing_readable and settings.max_error_share < 1):
        run.problems.append(
            f"{tally.errors:,} of {counted(tally.images, 'image')} could not be "
            "read, which is more than "
            f"--max-error-share {settings.max_error_share:g} allows. See "
            f"`error` in {run.output}/images."
        )
    if plan.skipped_errors:
        run.notes.append(
            f"{counted(plan.skipped_errors, 'image')} failed earlier; --retry-errors tries again."
        )
    if tally.unknown_classes:
        names = (f"{name} ({count:,})" for name, count in tally.unknown_classes.most_common())
        run.notes.append(f"Not scored, because the model lacks them: {first_few(names, 20)}.")
    if settings.labels and tally.images > tally.errors and not tally.labelled:
        run.notes.append(f"No label in {settings.labels} is named like any of the new images.")
    if settings.relabel and (unreached := policy.others_in(ledger)):
        run.notes.append(
            "--relabel could not reach "
            f"{counted(sum(u.images for u in unreached), 'image')}, which "
            f"keep their earlier labels: {first_few(dict.fromkeys(u.first for u in unreached), 3)}."
        )


def describe_plan(run: Run, plan: Plan, ledger: Ledger, thresholds: Thresholds | None) -> None:
    sources = [source for task in plan.tasks for source in task.sources]
    size = sum(source.entry.size for source in sources) / 1e6
    run.skipped_images = plan.skipped_images
    run.notes += [
        f"Would label {counted(len(sources), 'file')} ({size:,.1f} MB) with {run.model}"
        + (f": {first_few(source.entry.uri for source in sources)}" if sources else "."),
        f"Would replace the rows of {counted(plan.replaced_images, 'image')}, "
        f"and skip {plan.skipped_images:,} that are done.",
    ]
    if thresholds:
        images = sum(unit.images for unit in stale_verdicts(ledger, thresholds))
        run.notes.append(f"Would rewrite the verdicts of {counted(images, 'image')}.")
