"""Getting the pretrained trunk that the bundled models share, and do not contain."""

import os
import shutil
from pathlib import Path

from pipeline.core.errors import LookonceError, UsageError
from pipeline.core.progress import SILENT, Progress
from pipeline.storage.cache import cached, file_hash, hub_cache

REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
FILE_NAME = "model.safetensors"
SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"


def fetch_trunk(folder: str | os.PathLike[str] | None = None, progress: Progress = SILENT) -> Path:
    """The trunk in this machine's cache, first copied from `folder` or the hub, and verified."""

    def copy(destination: Path) -> None:
        named = folder or os.environ.get("LOOKONCE_TRUNK")
        source = Path(named) / FILE_NAME if named else _download(progress)
        if not source.is_file():
            raise UsageError(f"{source} does not exist. Save {FILE_NAME} of {REPOSITORY} there.")
        if (found := file_hash(source)) != SHA256:
            raise LookonceError(
                f"{source} has SHA-256 {found}, not {SHA256}. Delete it and download it again."
            )
        shutil.copyfile(source, destination)

    return cached("models", f"trunk-{SHA256[:16]}.safetensors", copy)


def _download(progress: Progress) -> Path:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    if isinstance(held := try_to_load_from_cache(REPOSITORY, FILE_NAME, revision=REVISION), str):
        return Path(held)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    progress.say(f"Fetching {REPOSITORY} (167 MB), once for this machine.")
    try:
        return Path(
            hf_hub_download(REPOSITORY, FILE_NAME, revision=REVISION, cache_dir=hub_cache())
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors as they are
        raise LookonceError(
            f"Cannot download {REPOSITORY} from Hugging Face ({type(error).__name__}). Run "
            "`lookonce models fetch` when online, or set LOOKONCE_TRUNK to a "
            f"folder with its {FILE_NAME}."
        ) from error
