"""Fetching single files from the Hugging Face hub, by way of its own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import LookonceError, UsageError
from pipeline.storage.cache import hub_cache

PREFIX = "hf:"
_NAME = re.compile(r"hf:/*(?P<repository>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>[\w./-]+))?", re.I)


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

    def describe(self, file: str) -> tuple[str, int] | None:
        """A file's ETag and size, without its bytes. A large file's ETag is its SHA-256."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with self._asking():
            try:
                found = get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None
        return found.etag or "", found.size or 0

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
            raise LookonceError(
                f"Cannot get {self} from Hugging Face ({type(error.__cause__ or error).__name__}). "
                "Run once while online, or give --model a folder with its files."
            ) from error
