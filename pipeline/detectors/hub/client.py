"""Fetching single files from the Hugging Face hub, by way of its own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.core.errors import LookonceError, UsageError
from pipeline.storage.cache import hub_cache

PREFIX = "hf:"
_NAME = re.compile(r"hf:/*(?P<repository>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>[\w./-]+))?", re.I)


class File(NamedTuple):
    sha256: str
    size: int


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None  # a commit, branch or tag

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}" + (f"@{self.revision}" if self.revision else "")

    @classmethod
    def named(cls, model: str) -> "Repository":
        if not (parts := _NAME.fullmatch(model.strip())):
            raise UsageError(f"{model} is not of the form hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
        return cls(parts["repository"], parts["revision"])

    @property
    def names_a_branch(self) -> bool:
        """Or a tag: either way, only the hub knows which commit that is now."""
        return not re.fullmatch("([0-9a-f]{40})?", self.revision or "")

    def cached(self, file: str) -> list[Path]:
        """Copies in our download folder and then in the client's own. The hub is not asked."""
        from huggingface_hub import try_to_load_from_cache

        with self._asking():
            paths = [
                try_to_load_from_cache(self.name, file, cache_dir=folder, revision=self.revision)
                for folder in (hub_cache(), None)
            ]
        return [Path(path) for path in paths if isinstance(path, str)]

    def download(self, file: str) -> Path | None:
        """The file in the hub's cache, in a folder named for its commit. None if there is none."""
        from huggingface_hub import errors, hf_hub_download

        with self._asking():
            try:
                path = hf_hub_download(
                    self.name, file, revision=self.revision, cache_dir=hub_cache()
                )
            except errors.RemoteEntryNotFoundError:
                return None
        return Path(path)

    def listing(self) -> dict[str, File | None]:
        """Every file's name. Of a large one, the hub also tells the hash and size."""
        from huggingface_hub import HfApi, RepoFile

        with self._asking():
            entries = list(HfApi().list_repo_tree(self.name, revision=self.revision))
        return {
            entry.path: File(entry.lfs.sha256, entry.size) if entry.lfs else None
            for entry in entries
            if isinstance(entry, RepoFile)
        }

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turn the client's telemetry off, and explain its errors."""
        from huggingface_hub import constants, errors
        from huggingface_hub.utils import disable_progress_bars

        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            with disable_progress_bars():
                yield
        except errors.GatedRepoError as error:
            raise UsageError(
                f"{self} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UsageError(f"{self.name} has no revision {self.revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UsageError(
                f"Hugging Face has no model {self.name}. Check the spelling, or set HF_TOKEN if "
                "it is private."
            ) from error
        except Exception as error:  # the client raises its HTTP library's errors as they are
            cause = error.__cause__ or error
            refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code
            reason = f"status {refused}" if refused else type(cause).__name__
            raise LookonceError(
                f"Cannot get {self} from Hugging Face ({reason}). Check its name and run once "
                "while online, or give --model a folder with its files."
            ) from error
