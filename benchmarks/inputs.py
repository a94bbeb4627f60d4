"""Each form of input, on disk and on a slow S3, against a local tar. And very large photos."""

import asyncio
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.harness import detect, photos_in, show
from pipeline.core.threads import chunks
from tests.support.scenes import encoded, put, tar_bytes, zip_bytes
from tests.support.servers import S3Server, free_port, listening, wait_until

DELAY = 0.03


def parquet_bytes(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(pa.table({"image": [{"bytes": d, "path": n} for n, d in files.items()]}), buffer)
    return buffer.getvalue()


@contextmanager
def s3_server(scratch: Path) -> Iterator[S3Server]:
    server, before = S3Server(scratch / "s3").start(), dict(os.environ)
    os.environ.update(server.environment)
    try:
        yield server
    finally:
        server.stop()
        os.environ.clear()
        os.environ.update(before)


def add_latency(server: S3Server) -> None:
    """From now on, reach the server through a proxy that holds each request back."""

    async def connect(client_in: asyncio.StreamReader, client_out: asyncio.StreamWriter) -> None:
        server_in, server_out = await asyncio.open_connection("127.0.0.1", server.port)

        async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with suppress(ConnectionError):
                while data := await source.read(1 << 20):
                    if data.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")):
                        await asyncio.sleep(DELAY)
                    sink.write(data)
                    await sink.drain()
            sink.close()

        await asyncio.gather(carry(client_in, server_out), carry(server_in, client_out))

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    port = free_port()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    wait_until(lambda: listening(port))
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"


def run(photos: Path, scratch: Path) -> None:
    loose = {sample.key: sample.data for sample in photos_in(photos, 2000)}
    parts = list(map(dict, chunks(loose.items(), 100)))
    packers = {"tar": tar_bytes, "zip": zip_bytes, "parquet": parquet_bytes}
    forms = {
        form: {f"{n}.{form}": pack(p) for n, p in enumerate(parts)}
        for form, pack in packers.items()
    }
    with s3_server(scratch) as server:
        places = {"disk": str(scratch), "S3": server.new_bucket()}
        for place in places.values():
            for form, files in (forms | {"loose": loose}).items():
                put(f"{place}/{form}", files)
        add_latency(server)
        rates = []
        for where, place in places.items():
            for form in (*forms, "loose"):
                rates.append(
                    detect(f"{place}/{form}", f"{place}/out-{form}", "--model", "voc-fast").rate
                )
                show(
                    f"voc-fast, {form} on {where}",
                    f"{rates[-1]:5.1f}/s, {rates[-1] / rates[0]:.0%} of local tar",
                )

    small = dict(list(loose.items())[:60])
    large = {n: enlarged(data) for n, data in small.items()}
    usual, slow = (
        detect(put(scratch / n, f), scratch / f"out-{n}").rate
        for n, f in (("s", small), ("l", large))
    )
    size = sum(map(len, large.values())) / len(large) / 1e6
    show(
        f"voc, 12-megapixel JPEGs of {size:.1f} MB",
        f"{slow:5.1f}/s, {slow / usual:.0%} of the rate on VOC photos",
    )


def enlarged(data: bytes) -> bytes:
    """With grain, so that it is as heavy to decode as a camera's file."""
    photo = (
        Image.open(io.BytesIO(data)).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR)
    )
    grain = Image.frombytes("L", photo.size, os.urandom(4000 * 3000)).convert("RGB")
    return encoded(Image.blend(photo, grain, 0.06), "JPEG", quality=92)
