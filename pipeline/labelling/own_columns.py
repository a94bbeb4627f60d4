"""Bringing the `inputs` table up to date with a run's manifests and Parquet shards."""

import hashlib
from collections.abc import Container, Mapping
from functools import partial

import pyarrow as pa

from pipeline.core.digest import fingerprint
from pipeline.core.kinds import Kind, suffix_of
from pipeline.core.names import printable
from pipeline.inputs.manifests.files import Manifest
from pipeline.inputs.own_columns import inputs_rows, rows_of_shard
from pipeline.inputs.sources import Input
from pipeline.labelling.planning import Plan
from pipeline.results import OutputWriter
from pipeline.results.input_tables import InputTables, Origin


def keep_own_columns(
    found: Input, plan: Plan, output: OutputWriter, unfinished: Container[str]
) -> dict[str, str]:
    """Returns why any shard's columns could not be read."""
    origins = [_origin_of(manifest, plan.names) for manifest in found.manifests]
    uris = {}
    for source in found.sources:
        entry = source.entry
        if source.kind is Kind.SHARD and suffix_of(entry.uri) == "parquet":
            name = printable(plan.names.get(source.identity, source.identity))
            if entry.uri not in unfinished:
                uris[name] = entry.uri
                read = partial(rows_of_shard, entry, name)
                origins.append(Origin(name, entry.version, False, read))
    if not origins:
        return {}
    output.check_held()
    failures = InputTables(output.uri).update(origins)
    return {uris[name]: why for name, why in failures.items()}


def _origin_of(manifest: Manifest, names: Mapping[str, str]) -> Origin:
    images = manifest.files
    if names:
        named = {printable(identity): printable(name) for identity, name in names.items()}
        images = pa.array([named.get(file, file) for file in images.to_pylist()], pa.string())
    # The same file names other images with another --image-column, or once a link has changed.
    digest = hashlib.sha256(images.buffers()[2] or b"").hexdigest()
    read = partial(inputs_rows, images, manifest.rows)
    return Origin(
        printable(manifest.entry.uri), fingerprint(manifest.entry.version, digest), True, read
    )
