"""Loading a pinned snapshot in transformers: offline, from safetensors, with no code from a hub."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from pipeline.core.errors import UsageError
from pipeline.core.names import first_few
from pipeline.detectors.hub.snapshot import CONFIG, Snapshot

#: With these a config can ask for kernels from the hub, or for another weights file.
_DROPPED_SETTINGS = ("attn_implementation", "experts_implementation", "transformers_weights")
_switching = threading.Lock()


def load_network(snapshot: Snapshot, auto_class: str) -> Any:
    """The network in fp32 on the CPU. `auto_class` names a class of transformers."""
    network, report = load(
        snapshot, auto_class, use_safetensors=True, dtype="float32", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise UsageError(
            f"{snapshot} has no weights for {first_few(missing, 3)}. "
            "Save the whole trained model with save_pretrained."
        )
    return network.eval().requires_grad_(False)


def load(snapshot: Snapshot, auto_class: str, **arguments: object) -> Any:
    with offline_and_quiet(), _as_saved(snapshot) as folder:
        import transformers
        from huggingface_hub import errors

        try:
            return getattr(transformers, auto_class).from_pretrained(
                folder, local_files_only=True, trust_remote_code=False, **arguments
            )
        except MemoryError:
            raise
        except Exception as error:  # a config that does not fit can raise nearly any type
            reason = str(error).strip().partition("\n")[0].replace(folder, str(snapshot))
            if "custom code" in reason:
                reason = "it needs its own Python code, which lookonce never runs."
            elif isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
                reason = "it names a backbone to download. Describe that in its backbone_config."
            raise UsageError(
                f"transformers {transformers.__version__} cannot load {snapshot}: {reason}"
            ) from error


@contextmanager
def _as_saved(snapshot: Snapshot) -> Iterator[str]:
    """A folder that holds the pinned files under their own names, and nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in snapshot.pinned().items():
            if name == CONFIG:
                Path(folder, name).write_text(json.dumps(_harmless(snapshot.config)))
            elif name.endswith(".json"):  # transformers does not expect a byte-order mark
                Path(folder, name).write_bytes(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
            else:
                Path(folder, name).symlink_to(path)
        yield folder


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _harmless(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not any(dropped in name for dropped in _DROPPED_SETTINGS)
    }


@contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Only for a while: under `load_detector`, the process and its settings are the caller's."""
    from huggingface_hub import constants

    with _switching, ExitStack() as restore:
        restore.enter_context(mock.patch.object(constants, "HF_HUB_OFFLINE", True))
        restore.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        from transformers import logging

        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
