"""What S3 and boto3 raise, as one line that keeps S3's own words and adds the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

from boto3.exceptions import Boto3Error
from botocore import exceptions as aws
from urllib3.exceptions import HTTPError

from pipeline.core.errors import DeniedError, StorageError
from pipeline.storage.store import changed_meanwhile

_CREDENTIALS = "Check your AWS credentials and the bucket's policy."
_POLICY = f"{_CREDENTIALS} For a requester-pays bucket, set AWS_REQUEST_PAYER=requester."
_ANONYMOUS = "No AWS credentials were found, so only public buckets can be read."
_ENDPOINT = "Check the network and AWS_ENDPOINT_URL, then run again."
_EXPIRED = "Renew your AWS credentials, or use a role, whose own are renewed. Then run again."
_KMS = "Check that the bucket's KMS key is enabled, and allow kms:Decrypt and kms:GenerateDataKey."
_REMEDIES = {
    "InvalidObjectState": "It is archived. Restore it, or set it aside with --exclude.",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": _EXPIRED,
    "RequestTimeTooSkewed": "Correct this machine's clock.",
    "PermanentRedirect": "Set AWS_DEFAULT_REGION to the bucket's region.",
}
_NO_CREDENTIALS = (
    aws.NoCredentialsError,
    aws.PartialCredentialsError,
    aws.ProfileNotFound,
    aws.CredentialRetrievalError,
)


def status_of(error: aws.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


@contextmanager
def explained(action: str, uri: str, anonymous: bool = False) -> Iterator[None]:
    failed = f"Cannot {action} {uri}"
    try:
        yield
    except aws.ClientError as error:
        if status_of(error) == 412:
            raise StorageError(changed_meanwhile(uri)) from error
        raise _refusal(failed, error, anonymous) from error
    except _NO_CREDENTIALS as error:
        raise StorageError(f"{failed}: {error}. {_CREDENTIALS}") from error
    except (aws.SSOError, aws.TokenRetrievalError) as error:
        raise StorageError(f"{failed}: {error}. {_EXPIRED}") from error
    except aws.ParamValidationError as error:
        raise StorageError(f"{uri} is not a valid S3 address. Use s3://bucket/prefix.") from error
    except (aws.BotoCoreError, Boto3Error, HTTPError) as error:
        # Their text quotes the endpoint, which may hold a password.
        raise StorageError(f"{failed}: {type(error).__name__}. {_ENDPOINT}") from error
    except OSError as error:
        raise StorageError(f"{failed}: {error}. Check the space in TMPDIR.") from error


def _refusal(failed: str, error: aws.ClientError, anonymous: bool) -> StorageError:
    code = error.response["Error"].get("Code") or str(status_of(error))
    message = " ".join((error.response["Error"].get("Message") or "").split()).rstrip(".")
    said = f"{failed}: {code} ({message})." if message else f"{failed}: {code}."
    if code in _REMEDIES:
        return StorageError(f"{said} {_REMEDIES[code]}")
    if code.startswith("KMS.") or "kms:" in message:
        return StorageError(f"{said} {_KMS}")
    if status_of(error) == 403:
        remedy = _ANONYMOUS if anonymous else _POLICY if code == "AccessDenied" else _CREDENTIALS
        return DeniedError(f"{said} {remedy}")
    return StorageError(f"{said} {'Check the name.' if status_of(error) == 404 else 'Run again.'}")
