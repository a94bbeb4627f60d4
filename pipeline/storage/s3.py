"""Objects in S3 or a compatible store, through boto3's own credential chain and endpoint."""

import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import groupby
from typing import IO, Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions as aws
from botocore.config import Config
from urllib3.exceptions import HTTPError

from pipeline.core.errors import DeniedError, StorageError
from pipeline.core.limits import MIB
from pipeline.core.threads import threaded_map
from pipeline.storage.store import Entry, changed_meanwhile

ATTEMPTS = 9  # with `_pause`, about half a minute: enough for a server to restart
IN_MEMORY_BYTES = 64 * MIB
_CUT_STREAM = (aws.IncompleteReadError, aws.ResponseStreamingError, aws.ReadTimeoutError, HTTPError)
_CREDENTIALS = "Check your AWS credentials and the bucket's policy."
_ENDPOINT = "Check the network and AWS_ENDPOINT_URL, then run again."


class S3Store:
    def __init__(self) -> None:
        config = Config(
            connect_timeout=10,
            max_pool_connections=64,
            # Several compatible stores reject the checksums that boto3 otherwise adds.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with _explained("reach", "S3"):
            self._client = boto3.Session().client("s3", config=config)
        self._attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", ATTEMPTS))
        self._client.meta.events.register_first("needs-retry.s3", self._wait_out_an_outage)

    def _wait_out_an_outage(
        self, attempts: int, response: Any, caught_exception: Exception | None, **_more: Any
    ) -> float | None:
        """Seconds until the next attempt. boto3's own pauses add up to only a few seconds."""
        unreachable = isinstance(caught_exception, aws.ConnectionError | aws.HTTPClientError)
        overloaded = response is not None and response[0].status_code in (429, 500, 502, 503, 504)
        return (
            _pause(attempts) if (unreachable or overloaded) and attempts < self._attempts else None
        )

    def stat(self, uri: str) -> Entry | None:
        # HEAD has no body in which to tell a missing key from a missing bucket or a wrong secret.
        bucket, key = _split(uri)
        with _explained("read", uri):
            page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        return next((entry for entry in _entries(bucket, page) if entry.uri == uri), None)

    def list_files(self, folder: str, recursive: bool, skip: str | None) -> Iterator[Entry]:
        bucket, prefix = _split(folder + "/")
        request = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        with _explained("list", folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(**request):
                for entry in _entries(bucket, page):
                    if not (skip and entry.uri.startswith(skip + "/")):
                        yield entry

    def read(self, uri: str, version: str | None) -> bytes:
        buffer = BytesIO()
        self._download(uri, version, buffer)
        return buffer.getvalue()

    @contextmanager
    def open_seekable(self, entry: Entry) -> Iterator[IO[bytes]]:
        with BytesIO() if entry.size <= IN_MEMORY_BYTES else tempfile.TemporaryFile() as file:
            self._download(entry.uri, entry.version, file)
            file.seek(0)
            yield file

    @contextmanager
    def writing(self, uri: str) -> Iterator[IO[bytes]]:
        bucket, key = _split(uri)
        with _explained("write", uri), tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
            yield file
            small = file.tell() <= IN_MEMORY_BYTES
            file.seek(0)
            if small:
                self._client.put_object(Bucket=bucket, Key=key, Body=file.read())
            else:
                self._client.upload_fileobj(file, bucket, key)

    def write_many(self, files: Iterable[tuple[str, bytes]]) -> None:
        def write(uri: str, data: bytes) -> None:
            with self.writing(uri) as file:
                file.write(data)

        for _ in threaded_map(lambda named: write(*named), files):
            pass

    def move(self, source: str, destination: str) -> None:
        """Copy within the server, then delete. One request copies up to 5 GB."""
        (from_bucket, from_key), (bucket, key) = _split(source), _split(destination)
        with _explained("move", source):
            origin = {"Bucket": from_bucket, "Key": from_key}
            self._client.copy_object(Bucket=bucket, Key=key, CopySource=origin)
            self._client.delete_object(**origin)

    def delete(self, uris: Sequence[str]) -> None:
        for bucket, places in groupby(map(_split, uris), key=lambda place: place[0]):
            keys = [{"Key": key} for _, key in places]
            for start in range(0, len(keys), 1000):
                batch = {"Objects": keys[start : start + 1000], "Quiet": True}
                with _explained("delete from", f"s3://{bucket}"):
                    answer = self._client.delete_objects(Bucket=bucket, Delete=batch)
                for refusal in answer.get("Errors", []):
                    uri = f"s3://{bucket}/{refusal['Key']}"
                    raise StorageError(f"Cannot delete {uri}: {refusal['Code']}. {_CREDENTIALS}")

    def _download(self, uri: str, version: str | None, file: IO[bytes]) -> None:
        """boto3 retries a request, but not a body that ends early. This carries on from there."""
        bucket, key = _split(uri)
        with _explained("read", uri):
            for attempt in range(1, self._attempts + 1):
                request = {"IfMatch": f'"{version}"'} if version else {}
                if file.tell():
                    request["Range"] = f"bytes={file.tell()}-"
                answer = self._client.get_object(Bucket=bucket, Key=key, **request)
                version = answer["ETag"].strip('"')
                try:
                    shutil.copyfileobj(answer["Body"], file, MIB)
                    break
                except _CUT_STREAM:
                    if attempt == self._attempts:
                        raise
                    time.sleep(_pause(attempt))


def _pause(attempt: int) -> float:
    return min(0.125 * 2**attempt, 8) * random.uniform(0.6, 1)


def _split(uri: str) -> tuple[str, str]:
    """Keys are taken as typed. A URL parser would cut them at `#` and `?`."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _entries(bucket: str, page: dict) -> Iterator[Entry]:
    for item in page.get("Contents", []):
        if not item["Key"].endswith("/"):  # consoles store folders as empty objects
            uri = f"s3://{bucket}/{item['Key']}"
            yield Entry(
                uri, item["Size"], item["ETag"].strip('"'), item["LastModified"].timestamp()
            )


@contextmanager
def _explained(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except aws.ClientError as error:
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status == 412:
            raise StorageError(changed_meanwhile(uri)) from error
        if status == 403:
            raise DeniedError(f"Cannot {action} {uri}: {code}. {_CREDENTIALS}") from error
        remedy = "Check the name." if status == 404 else "Run again."
        raise StorageError(f"Cannot {action} {uri}: {code}. {remedy}") from error
    except (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ProfileNotFound) as error:
        raise StorageError(f"Cannot {action} {uri}: {error}. {_CREDENTIALS}") from error
    except aws.ParamValidationError as error:
        raise StorageError(f"{uri} is not a valid S3 address. Use s3://bucket/prefix.") from error
    except (aws.BotoCoreError, Boto3Error, HTTPError) as error:
        # Their text quotes the endpoint, which may hold a password.
        raise StorageError(f"Cannot {action} {uri}: {type(error).__name__}. {_ENDPOINT}") from error
    except OSError as error:
        raise StorageError(f"Cannot {action} {uri}: {error}. Check the space in TMPDIR.") from error
