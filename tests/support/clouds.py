"""Azurite, Microsoft's emulator of Blob Storage; and a stand-in for Google Cloud Storage."""

import base64
import hmac
import json
import os
import secrets
import subprocess
import threading
import urllib.request
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import free_port, kill_tree, listening, wait_until

_ACCOUNT = "tests"


class Azurite:
    """With the interface of `S3Server`. It keeps its blobs in `folder`."""

    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self._key = base64.b64encode(secrets.token_bytes(32)).decode()
        self._endpoint = f"http://127.0.0.1:{self.port}/{_ACCOUNT}"
        self.environment = {
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName={_ACCOUNT};"
            f"AccountKey={self._key};BlobEndpoint={self._endpoint};"
        }

    def start(self):
        where = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", self.folder]
        self.process = subprocess.Popen(
            ["azurite-blob", *where, "--silent", "--disableTelemetry", "--skipApiVersionCheck"],
            env=os.environ | {"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{self._key}"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: listening(self.port))
        return self

    def stop(self):
        kill_tree(self.process)

    def new_bucket(self):
        """obstore cannot make a container, so this signs the request itself."""
        name = f"box-{secrets.token_hex(4)}"
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *(f"{key}:{value}" for key, value in headers.items())]
        lines += [f"/{_ACCOUNT}/{_ACCOUNT}/{name}", "restype:container"]
        digest = hmac.digest(base64.b64decode(self._key), "\n".join(lines).encode(), "sha256")
        headers["Authorization"] = f"SharedKey {_ACCOUNT}:{base64.b64encode(digest).decode()}"
        address = f"{self._endpoint}/{name}?restype=container"
        urllib.request.urlopen(urllib.request.Request(address, None, headers, method="PUT")).close()
        return f"az://{name}"


class _Unsigning(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Authorization"]
        with closing(HTTPConnection("127.0.0.1", self.server.s3_port)) as connection:
            path = self.path.replace("%2D", "-")  # MinIO does not decode a bucket's name
            connection.request(self.command, path, body, dict(self.headers))
            answer = connection.getresponse()
            body = answer.read()
        self.send_response_only(answer.status)
        del answer.headers["Transfer-Encoding"]
        for name, value in {"Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def google_bucket(s3_server):
    """An open bucket of the S3 server, and the variables that reach it as `gs://`.

    obstore speaks Google's XML API, which is S3's but for signing, so a relay drops its token.
    The key turns OAuth off, so that no token is asked for anywhere.
    """
    import boto3

    name = s3_server.new_bucket().removeprefix("s3://")
    everything = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": everything}
    settings = s3_server.environment
    keys = {key.lower(): value for key, value in settings.items() if "ACCESS" in key}
    client = boto3.client("s3", "us-east-1", endpoint_url=settings["AWS_ENDPOINT_URL"], **keys)
    policy = {"Version": "2012-10-17", "Statement": [grant]}
    client.put_bucket_policy(Bucket=name, Policy=json.dumps(policy))
    unsigned = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Unsigning) as relay:
        relay.s3_port = s3_server.port
        relay.socket.listen(128)
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        variables = {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{relay.server_port}",
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(unsigned),
        }
        yield f"gs://{name}", variables
        relay.shutdown()
