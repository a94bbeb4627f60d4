"""Objects in Google Cloud Storage (`gs://`) and Azure Blob Storage (`az://`), through obstore."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import IO, Any

from obstore import exceptions as obstore_errors
from obstore.store import AzureStore, GCSStore

from pipeline.core.errors import DeniedError, StorageError
from pipeline.core.kinds import suffix_of
from pipeline.core.limits import MIB
from pipeline.core.threads import threaded_map
from pipeline.storage.files import without_secrets
from pipeline.storage.lease import STATE_FOLDER
from pipeline.storage.remote import RemoteStore
from pipeline.storage.store import Entry, changed_meanwhile

RETRY: Any = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=120),
    "backoff": {
        "init_backoff": timedelta(seconds=0.5),
        "max_backoff": timedelta(seconds=8),
        "base": 3,
    },
}
_CREDENTIALS = {
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and a key or identity",
}
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}


class CloudStore(RemoteStore):
    """One bucket or container."""

    def __init__(self, bucket: str) -> None:
        self._top, (self._scheme, _, name) = bucket + "/", bucket.partition("://")
        with self._explained("reach", bucket):
            self._client = _azure(name) if self._scheme == "az" else _google(name)

    def stat(self, uri: str) -> Entry | None:
        with self._explained("read", uri), suppress(FileNotFoundError):
            return self._entry(self._client.head(key)) if (key := self._key(uri)) else None
        return None

    def list_files(self, folder: str, recursive: bool, skip: str | None) -> Iterator[Entry]:
        prefix = self._key(folder) or None
        with self._explained("list", folder):
            if recursive:
                pages: Iterable = self._client.list(prefix, chunk_size=1000)
            else:
                pages = [self._client.list_with_delimiter(prefix)["objects"]]
            for entry in filter(None, (self._entry(item) for page in pages for item in page)):
                if not (skip and entry.uri.startswith(skip + "/")):
                    yield entry

    def read(self, uri: str, version: str | None) -> bytes:
        return self._get(uri, version, {})

    def fetch(self, entry: Entry, file: IO[bytes], start: int, end: int) -> None:
        with self._explained("read", entry.uri):
            file.write(self._get(entry.uri, entry.version, {"range": (start, end)}))

    @contextmanager
    def writing(self, uri: str) -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(self.IN_MEMORY_BYTES) as file:
            yield file
            is_small = file.tell() <= self.IN_MEMORY_BYTES
            file.seek(0)
            content = file.read() if is_small else iter(partial(file.read, 8 * MIB), b"")
            with self._explained("write", uri):
                self._client.put(self._key(uri), content, use_multipart=not is_small)

    def move(self, source: str, destination: str) -> None:
        """Through this machine: Azure may finish a copy after it has answered."""
        self.write(destination, self.read(source, None))
        self.delete([source])

    def delete(self, uris: Sequence[str]) -> None:
        def delete(uri: str) -> None:
            with self._explained("delete", uri), suppress(FileNotFoundError):
                self._client.delete(self._key(uri))

        for _ in threaded_map(delete, uris):
            pass

    def _get(self, uri: str, version: str | None, options: Any) -> bytes:
        options = options | ({"if_match": f'"{version}"'} if version else {})
        with self._explained("read", uri):
            return bytes(self._client.get(self._key(uri), options=options).bytes())

    def _key(self, uri: str) -> str:
        return uri[len(self._top) :]

    def _entry(self, item: Any) -> Entry | None:
        """None for a folder's marker, which obstore shows as an empty file with no final slash."""
        path = item["path"]
        if not (item["size"] or suffix_of(path) or f"{STATE_FOLDER}/leases/" in path):
            return None
        version = (item["e_tag"] or "").strip('"')
        return Entry(self._top + path, item["size"], version, item["last_modified"].timestamp())

    @contextmanager
    def _explained(self, action: str, uri: str) -> Iterator[None]:
        remedy = f"Set {_CREDENTIALS[self._scheme]}."
        try:
            yield
        except obstore_errors.PreconditionError as error:
            raise StorageError(changed_meanwhile(uri)) from error
        except (obstore_errors.BaseError, OSError, ValueError) as error:
            said = without_secrets(str(error).partition("\n")[0])[:300].rstrip(". :")
            denials = obstore_errors.PermissionDeniedError, obstore_errors.UnauthenticatedError
            if isinstance(error, denials) or re.search(r"status code: 40[13]", str(error)):
                raise DeniedError(f"Cannot {action} {uri}: access is denied. {remedy}") from None
            if isinstance(error, FileNotFoundError) or "status code: 404" in str(error):
                said = "it does not exist, or its bucket does not"
            lacks_keys = action == "reach" or "token request" in said
            advice = remedy if lacks_keys else "Fix that and run again."
            raise StorageError(f"Cannot {action} {uri}: {said}. {advice}") from None


def _google(bucket: str) -> GCSStore:
    options = _client_options(os.environ.get("GOOGLE_BASE_URL", ""))
    return GCSStore(bucket, client_options=options, retry_config=RETRY)


def _azure(container: str) -> AzureStore:
    """obstore reads every variable but the two that Azure's own tools use most."""
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    given = {name.strip().lower(): value for name, _, value in (p.partition("=") for p in parts)}
    config: Any = {ours: given[name] for name, ours in _CONNECTION_STRING.items() if name in given}
    if not config:
        usual = {"account_name": "AZURE_STORAGE_ACCOUNT", "account_key": "AZURE_STORAGE_KEY"}
        config = {ours: os.environ[name] for ours, name in usual.items() if name in os.environ}
    if "endpoint" in config:
        config.setdefault("account_name", re.split(r"[/.]+", config["endpoint"] + "/")[1])
    elif given.get("endpointsuffix") and "account_name" in config:
        config["endpoint"] = f"https://{config['account_name']}.blob.{given['endpointsuffix']}"
    if given.get("usedevelopmentstorage", "").lower() == "true":
        config["use_emulator"] = True
    options = _client_options(config.get("endpoint", os.environ.get("AZURE_STORAGE_ENDPOINT", "")))
    return AzureStore(container, config=config, client_options=options, retry_config=RETRY)


def _client_options(endpoint: str) -> Any:
    """obstore's own limit of 30 seconds covers a whole transfer, which a large one would pass."""
    limits = {"connect_timeout": "10s", "read_timeout": "60s", "timeout": "15m"}
    return limits | ({"allow_http": True} if endpoint.startswith("http://") else {})
