"""Objects in S3 or a compatible store, through boto3's own credential chain and endpoint."""

import base64
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from itertools import groupby
from typing import IO, Any

import boto3
from botocore import UNSIGNED
from botocore import exceptions as aws
from botocore.config import Config
from urllib3.exceptions import HTTPError

from pipeline.core.limits import MIB
from pipeline.core.threads import chunks, threaded_map
from pipeline.storage.remote import RemoteStore
from pipeline.storage.s3_errors import explained, status_of
from pipeline.storage.s3_outage import ATTEMPTS, Outage, pause
from pipeline.storage.store import Entry

_CUT_STREAM = (aws.IncompleteReadError, aws.ResponseStreamingError, aws.ReadTimeoutError, HTTPError)


def has_credentials() -> bool:
    with explained("reach", "S3"):
        return boto3.Session().get_credentials() is not None


class S3Store(RemoteStore):
    def __init__(self) -> None:
        with explained("reach", "S3"):
            session = boto3.Session()
            self._anonymous = session.get_credentials() is None
            config = Config(
                connect_timeout=10,
                read_timeout=20,
                max_pool_connections=64,
                signature_version=UNSIGNED if self._anonymous else None,
                # Several compatible stores reject the checksums that boto3 otherwise adds.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            self._client = session.client("s3", config=config)
        self._outage = Outage(int(os.environ.get("AWS_MAX_ATTEMPTS", ATTEMPTS)))
        events = self._client.meta.events
        events.register_first("needs-retry.s3", self._outage.pause_before_retry)
        for write in ("PutObject", "UploadPart"):
            events.register(f"before-call.s3.{write}", _add_content_md5)
        if os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester":
            events.register("before-call.s3", _accept_the_charge)

    def stat(self, uri: str) -> Entry | None:
        bucket, key = _split(uri)
        if not key:
            return None
        with self._asking("read", uri):
            try:
                head = self._client.head_object(Bucket=bucket, Key=key)
            except aws.ClientError as error:
                if status_of(error) == 404:
                    return None
                if status_of(error) not in (400, 403):
                    raise
                # HEAD has no body in which to say why, and some policies deny it for missing keys.
                listed = self._listed(bucket, key, recursive=False)
                first = next((entry for entry in listed if entry.uri >= uri), None)
                return first if first and first.uri == uri else None
        return _entry(uri, head["ContentLength"], head)

    def list_files(self, folder: str, recursive: bool, skip: str | None) -> Iterator[Entry]:
        with self._asking("list", folder):
            for entry in self._listed(*_split(folder + "/"), recursive):
                if not (skip and entry.uri.startswith(skip + "/")):
                    yield entry

    def read(self, uri: str, version: str | None) -> bytes:
        buffer = BytesIO()
        self._download(uri, version, buffer)
        return buffer.getvalue()

    def fetch(self, entry: Entry, file: IO[bytes], start: int, end: int) -> None:
        self._download(entry.uri, entry.version, file, start, end)

    @contextmanager
    def writing(self, uri: str) -> Iterator[IO[bytes]]:
        bucket, key = _split(uri)
        with (
            self._asking("write", uri),
            tempfile.SpooledTemporaryFile(self.IN_MEMORY_BYTES) as file,
        ):
            yield file
            small = file.tell() <= self.IN_MEMORY_BYTES
            file.seek(0)
            if small:
                self._client.put_object(Bucket=bucket, Key=key, Body=file.read())
            else:
                self._client.upload_fileobj(file, bucket, key)

    def move(self, source: str, destination: str) -> None:
        """Copy within the server, then delete. One request copies up to 5 GB."""
        (from_bucket, from_key), (bucket, key) = _split(source), _split(destination)
        with self._asking("move", source):
            origin = {"Bucket": from_bucket, "Key": from_key}
            self._client.copy_object(Bucket=bucket, Key=key, CopySource=origin)
            self._client.delete_object(**origin)

    def delete(self, uris: Sequence[str]) -> None:
        for bucket, places in groupby(map(_split, uris), key=lambda place: place[0]):
            for keys in chunks((key for _, key in places), 1000):
                left = self._delete_together(bucket, keys) if len(keys) > 1 else keys
                for _ in threaded_map(partial(self._delete_alone, bucket), left):
                    pass

    def _delete_together(self, bucket: str, keys: list[str]) -> list[str]:
        """Returns the keys that are left. Some compatible stores refuse the whole request."""
        batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        with self._asking("delete from", f"s3://{bucket}"), suppress(aws.ClientError):
            answer = self._client.delete_objects(Bucket=bucket, Delete=batch)
            return [refusal["Key"] for refusal in answer.get("Errors", [])]
        return keys

    def _delete_alone(self, bucket: str, key: str) -> None:
        with (
            self._asking("delete", f"s3://{bucket}/{key}"),
            suppress(self._client.exceptions.NoSuchKey),
        ):
            self._client.delete_object(Bucket=bucket, Key=key)

    def _listed(self, bucket: str, prefix: str, recursive: bool) -> Iterator[Entry]:
        request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        for page in self._client.get_paginator("list_objects_v2").paginate(**request):
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # consoles store folders as empty objects
                    yield _entry(f"s3://{bucket}/{item['Key']}", item["Size"], item)

    def _download(
        self, uri: str, version: str | None, file: IO[bytes], start: int = 0, end: int = 0
    ) -> None:
        """boto3 retries a request, but not a body that ends early. This carries on from there."""
        (bucket, key), shift = _split(uri), start - file.tell()
        with self._asking("read", uri):
            for attempt in range(1, self._outage.attempts + 1):
                request = {"IfMatch": f'"{version}"'} if version else {}
                if (first := file.tell() + shift) or end:
                    request["Range"] = f"bytes={first}-{end - 1 if end else ''}"
                answer = self._client.get_object(Bucket=bucket, Key=key, **request)
                version = answer["ETag"].strip('"')
                try:
                    shutil.copyfileobj(answer["Body"], file, MIB)
                    break
                except _CUT_STREAM:
                    if attempt == self._outage.attempts:
                        raise
                    time.sleep(pause(attempt))

    @contextmanager
    def _asking(self, action: str, uri: str) -> Iterator[None]:
        with explained(action, uri, self._anonymous):
            self._outage.refuse_if_gone()
            yield


def _add_content_md5(params: dict[str, Any], **_more: Any) -> None:
    """Object Lock refuses a write with no checksum, and this is the one that every store knows."""
    body = params["body"]
    start = body.tell()
    digest = hashlib.md5(body.read(), usedforsecurity=False).digest()
    body.seek(start)
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _accept_the_charge(params: dict[str, Any], **_more: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def _split(uri: str) -> tuple[str, str]:
    """Keys are taken as typed. A URL parser would cut them at `#` and `?`."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _entry(uri: str, size: int, answer: dict[str, Any]) -> Entry:
    return Entry(uri, size, answer["ETag"].strip('"'), answer["LastModified"].timestamp())
