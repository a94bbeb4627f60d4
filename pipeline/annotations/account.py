"""The account of a run's label files and entries: how many there were, and what became of them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

from pipeline.core.names import counted, printable

_EXAMPLES = 3


class Note(Enum):
    """What a user must hear about, as it is said of a number of files or entries."""

    UNREADABLE = "Left out {files} that could not be read."
    FOREIGN = "Left out {files} in a form that lookonce does not read:"
    SCORED = "Left out {files} whose scores show that a model drew the boxes:"
    VOID = "Left {images} unlabelled, for shapes that make no box:"
    MARKS = "Left out points, lines and the like beside the boxes of {images}:"
    NUMBERED = "Classes go by their numbers in {files}, for want of a list of names:"
    STRAY = "No image fits {entries}:"


@dataclass
class LabelAccount:
    """An *entry* is what one label file says about one image."""

    files: int = 0
    entries: int = 0
    fitted: int = 0
    outranked: int = 0  # entries whose image took its labels from a file of another format
    shards: int = 0  # how many were opened
    notes: Counter[Note] = field(default_factory=Counter)
    examples: dict[Note, list[str]] = field(default_factory=dict)
    # Entries of --labels may fit in any shard, so these are their places in its index.
    named_fitted: set[int] = field(default_factory=set)
    named_outranked: set[int] = field(default_factory=set)

    def note(self, note: Note, example: str) -> None:
        self.notes[note] += 1
        self._keep(note, [example])

    def note_skipped(self, skipped: str, where: str, is_void: bool) -> None:
        """Record a shape that gave no box, if there was one."""
        if skipped:
            self.note(Note.VOID if is_void else Note.MARKS, f"{where} ({skipped})")

    def add(self, other: "LabelAccount") -> None:
        self.files += other.files
        self.entries += other.entries
        self.fitted += other.fitted
        self.outranked += other.outranked
        self.shards += other.shards
        self.notes.update(other.notes)
        for note, examples in other.examples.items():
            self._keep(note, examples)
        self.named_fitted |= other.named_fitted
        self.named_outranked |= other.named_outranked

    def summary(self) -> str:
        files, entries = counted(self.files, "label file"), _entries(self.entries)
        outranked = f", and {self.outranked:,} gave way to another file's" * bool(self.outranked)
        return f"Found {files} with {entries}, of which {self.fitted:,} fitted an image{outranked}."

    def remarks(self) -> list[str]:
        """A sentence for each kind of note, with a few examples."""
        lines = []
        for note in (note for note in Note if self.notes[note]):
            count, examples = self.notes[note], self.examples[note]
            start = note.value.format(
                files=counted(count, "label file"),
                images=counted(count, "image"),
                entries=_entries(count).replace(" ", " label "),
            )
            if note is Note.UNREADABLE:  # its examples are whole messages
                lines.append(" ".join([start, *examples]))
            else:
                rest = f" and {count - len(examples):,} more" if count > len(examples) else ""
                lines.append(f"{start} {', '.join(examples)}{rest}.")
        return [printable(line) for line in lines]

    def _keep(self, note: Note, examples: list[str]) -> None:
        self.examples[note] = list(dict.fromkeys([*self.examples.get(note, []), *examples]))[
            :_EXAMPLES
        ]


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
