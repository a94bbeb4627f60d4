"""Which of a model's classes a name in the labels means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.names import class_key, first_few
from pipeline.core.records import Truth

#: VOC's `diningtable` and `pottedplant` need no entry, because `class_key` ignores spaces.
_VOC_TO_COCO = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_OTHER_SPELLING = _VOC_TO_COCO | {coco: voc for voc, coco in _VOC_TO_COCO.items()}


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """The class that is spelt as `name` is or, failing that, as VOC or COCO would spell it."""
    by_key = {class_key(known): known for known in reversed(classes)}
    key = class_key(name)
    return name if name in classes else by_key.get(key) or by_key.get(_OTHER_SPELLING.get(key, key))


def require_class(name: str, classes: Sequence[str], owner: str) -> str:
    """`find_class`, or an error that suggests near names."""
    if (found := find_class(name, classes)) is not None:
        return found
    by_key = {class_key(known): known for known in classes}
    near = [by_key[key] for key in get_close_matches(class_key(name), by_key, cutoff=0.65)]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"It has {first_few(classes, 80)}."
    raise UsageError(f"{owner} has no class {name!r}. {hint}")


def require_classes(names: str | Sequence[str], classes: Sequence[str], owner: str) -> list[str]:
    """The classes that `--classes` names."""
    listed = names.split(",") if isinstance(names, str) else names
    if not (found := [require_class(n.strip(), classes, owner) for n in listed if n.strip()]):
        raise UsageError("--classes is empty. Name some classes, or leave it out to keep them all.")
    return found


def names_known_to(classes: Sequence[str], class_names: Mapping[str, str]) -> dict[str, str]:
    """The part of the user's `class_names` that suits another model than it was written for."""
    return {a: b for a, b in class_names.items() if a == b or find_class(b, classes)}


@dataclass(frozen=True)
class ClassNames:
    """Renames labels to a model's classes, so that they can be scored."""

    chosen: Mapping[str, str]  # by the user: `class_key` of a label's name, to a class
    respelt: Mapping[str, str]  # likewise, from VOC's spelling to COCO's or back

    @classmethod
    def of(
        cls, classes: Sequence[str], class_names: Mapping[str, str] | None = None
    ) -> "ClassNames":
        """`class_names` maps names in the labels to `classes`. One mapped to itself is left so.

        Where the model has both spellings, such as `sofa` and `couch`, they stay two classes.
        """
        chosen: dict[str, str] = {}
        for name, target in (class_names or {}).items():
            key = class_key(name)
            if key != class_key(target):
                target = require_class(target, classes, f"class_names maps {name!r}, but the model")
            if chosen.setdefault(key, target) != target:
                raise UsageError(f"class_names maps {name!r} twice, in two spellings. Keep one.")
        known = {class_key(name): name for name in classes}
        respelt = {
            key: known[other]
            for key, other in _OTHER_SPELLING.items()
            if other in known and key not in known and key not in chosen
        }
        return cls(chosen, respelt)

    @property
    def version(self) -> str:
        return fingerprint({**self.respelt, **self.chosen})

    def again(self) -> "ClassNames":
        """For labels that may have been renamed already. Where a is b and b is c, b stays b."""
        targets = set(map(class_key, self.chosen.values()))
        return replace(self, chosen={k: v for k, v in self.chosen.items() if k not in targets})

    def name_of(self, label_name: str) -> str:
        key = class_key(label_name)
        return self.chosen.get(key) or self.respelt.get(key, label_name)

    def rename(self, truth: Truth) -> Truth:
        objects = (o._replace(class_name=self.name_of(o.class_name)) for o in truth.objects)
        return replace(truth, objects=tuple(objects))
