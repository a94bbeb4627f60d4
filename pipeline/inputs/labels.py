"""Giving the images of a folder or a shard their labels, and accounting for all that were found."""

from collections.abc import Mapping

from pipeline.annotations.account import LabelAccount, Note
from pipeline.annotations.candidates import Candidate
from pipeline.annotations.discovery import Discovery
from pipeline.annotations.named import NamedLabels
from pipeline.annotations.pairing import LabelIndex
from pipeline.annotations.paths import shared_folder
from pipeline.annotations.surroundings import labels_around
from pipeline.annotations.yolo import may_list_classes
from pipeline.core.names import counted
from pipeline.storage import Entry, name_of
from pipeline.storage.archives import Member
from pipeline.storage.listing import Listing, is_clutter, is_excluded


def files_near(listing: Listing, data_yaml: Entry | None) -> dict[str, Member]:
    """The files among which an input's labels and split lists are looked for.

    A `data_yaml` that the user gave stands at the top, in place of every other class list.
    """
    nearby = [e for e in listing.nearby if not is_clutter(listing.relative(e.uri)) and not e.fault]
    nearby += [e for e in labels_around(listing) if not is_clutter(name_of(e.uri))]
    if listing.exclude:
        nearby = [e for e in nearby if not _is_excluded(e.uri, listing)]
    if data_yaml is None:
        return {entry.uri: Member.of(entry) for entry in nearby}
    files = {e.uri: Member.of(e) for e in nearby if not may_list_classes(name_of(e.uri))}
    return files | {f"{listing.root}/{name_of(data_yaml.uri)}": Member.of(data_yaml)}


def _is_excluded(uri: str, listing: Listing) -> bool:
    """A pattern is not matched against the folders above the input."""
    shared = shared_folder([uri, listing.root + "/"])
    return is_excluded(uri, uri[len(shared) + 1 :], listing.exclude)


def labels_among(
    images: Mapping[str, str], files: Mapping[str, Member], prefix: str, account: LabelAccount
) -> dict[str, Candidate]:
    """The labels that lie with the images. `images` maps each path to its short form."""
    found = Discovery(files, prefix)
    index, outranked = LabelIndex(found.candidates, prefix, elsewhere=False), set[int]()
    pairs = index.pair(images, outranked=outranked)
    account.add(found.account)
    index.tally(set(pairs.values()), outranked, account)
    return {path: index.candidates[i] for path, i in pairs.items()}


def named_labels_of(
    images: Mapping[str, str],
    named: NamedLabels,
    account: LabelAccount,
    names: Mapping[str, str] | None = None,
) -> dict[str, Candidate]:
    """Each image's part of --labels. `images` maps each full path to its short form."""
    pairs = named.index.pair(images, names, account.named_outranked)
    account.named_fitted.update(pairs.values())
    return {path: named.index.candidates[i] for path, i in pairs.items()}


def describe_account(account: LabelAccount, named: NamedLabels | None, shards: int) -> list[str]:
    """What to tell the user of a run over so many shards. Empty if there were no labels."""
    total, unopened = LabelAccount(), shards - account.shards
    if named:
        total.add(named.account)
        named.index.tally(account.named_fitted, account.named_outranked, total)
        if unopened > 0:  # the rest may fit there
            del total.notes[Note.STRAY]
    total.add(account)
    if not total.files:
        return total.remarks()
    partly = f" This leaves out {counted(unopened, 'shard')} that the run did not open."
    return [total.summary() + partly * (unopened > 0), *total.remarks()]
