"""Models that transformers loads, from the Hugging Face hub or from a folder that it saved.

Describing one reads its JSON files and imports neither torch nor transformers.
"""

from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import UsageError
from pipeline.detectors import Model
from pipeline.detectors.hub.client import PREFIX
from pipeline.detectors.hub.fixed import FixedClassModel
from pipeline.detectors.hub.owl import OWL_FAMILY, OwlModel
from pipeline.detectors.hub.prompts import parse_prompts
from pipeline.detectors.hub.snapshot import CONFIG, WEIGHTS, open_snapshot

DEFAULT_FINDER = f"{PREFIX}google/owlvit-base-patch32"
_OTHER_ZERO_SHOT = ("grounding-dino", "mm-grounding-dino", "omdet-turbo")


def is_hub_name(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(PREFIX)


def recognises(path: Path) -> bool:
    """Whether this is a folder that transformers saved, or the config or weights in one."""
    config = _folder_of(path) / CONFIG
    return config.is_file() and b'"model_type"' in config.read_bytes()


def open_hub_model(model: str | Path, find: str | Sequence[str] | None = None) -> Model:
    """Describe `hf:OWNER/NAME[@REVISION]` or a saved folder. Its weights are not downloaded yet."""
    prompts = None if find is None else parse_prompts(find)
    snapshot = open_snapshot(str(model) if is_hub_name(model) else _folder_of(Path(model)))
    kind = snapshot.model_type
    if kind in _OTHER_ZERO_SHOT:
        raise UsageError(
            f"{model} is a {kind} model. Of those that find things by name, only OWL-ViT and "
            f"OWLv2 are supported, such as {DEFAULT_FINDER}."
        )
    if kind not in OWL_FAMILY:
        if prompts:
            raise cannot_find(model)
        return FixedClassModel(snapshot)
    if not prompts:
        raise UsageError(f'{model} finds things by name. Say which, as in --find "cat, dog".')
    return OwlModel(snapshot, prompts)


def cannot_find(model: object) -> UsageError:
    return UsageError(
        f"{model} has fixed classes, so it cannot take --find. Keep some of them with --classes, "
        f"or leave out --model to find things by name with {DEFAULT_FINDER}."
    )


def _folder_of(path: Path) -> Path:
    return path.parent if path.name in (CONFIG, WEIGHTS) else path
