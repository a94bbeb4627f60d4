"""An export as a `Model`. Describing one imports neither OpenVINO nor ONNX Runtime."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath

from pipeline.core.digest import fingerprint
from pipeline.core.errors import UsageError
from pipeline.core.progress import SILENT, Progress
from pipeline.detectors import Detector, Device, Portable, Precision
from pipeline.detectors.exported import graphs, metadata
from pipeline.detectors.precisions import choose_precision
from pipeline.storage.cache import file_hash, pin_file, pinned_path

_CHECKPOINTS = (".pt", ".pth")
_OTHER_EXPORTS = (".engine", ".torchscript", ".tflite", ".mlpackage", ".mlmodel", ".mnn", ".pb")
_METADATA_FILE = "metadata.yaml"


@dataclass(frozen=True)
class ExportedModel:
    called: str
    spec: metadata.ExportSpec
    outline: graphs.Outline
    files: Mapping[str, tuple[Path, str]]  # each file and its SHA-256, by its suffix

    thresholds_uri = None
    origin = None

    @property
    def id(self) -> str:
        """It does not depend on the file's name, so a renamed copy is the same model."""
        hashes = [sha256 for suffix, (_, sha256) in self.files.items() if suffix != ".yaml"]
        return f"{self.spec.name}-{fingerprint(hashes, asdict(self.spec))[:12]}"

    @property
    def classes(self) -> tuple[str, ...]:
        return self.spec.classes

    @property
    def input_size(self) -> int:
        return max(self.spec.height, self.spec.width)

    def trained_on(self) -> frozenset[str]:
        return frozenset()

    def choose_precision(self, device: Device, precision: Precision) -> Precision:
        """On CPUs, `auto` is the precision that Ultralytics' `predict` runs the same file in."""
        is_onnx, is_int8 = ".onnx" in self.files, self.outline.is_int8
        if device == "cuda" and (is_int8 or not is_onnx):
            raise UsageError(
                f"{self.called} is an {'int8' if is_onnx else 'OpenVINO'} export, which runs on "
                "CPUs only. Add --device cpu, or export it with format=onnx dynamic=True."
            )
        if is_int8 and precision not in ("auto", "int8"):
            raise UsageError(f"{self.called} is an int8 export. Leave out --precision.")
        if device == "cuda" and precision == "bf16":
            raise UsageError("On GPUs, an ONNX file runs in fp16 or fp32. Use --precision fp16.")
        if device == "cuda" and precision == "fp32" and self.outline.half_weights:
            raise UsageError(f"{self.called} is an fp16 export. Leave out --precision.")
        if precision == "auto" and not (is_onnx or is_int8) and cpu_has("avx512_bf16"):
            return "bf16"
        no_int8 = (
            f"{self.called} is not an int8 export. Leave out --precision, "
            "or export it with format=openvino quantize=8 data=YOUR_DATA.yaml."
        )
        return choose_precision(
            device, precision, int8_is_safe=is_int8, no_int8=None if is_int8 else no_int8
        )

    def pin(self, progress: Progress = SILENT) -> Sequence[str]:
        return [path.name for path in self.portable().files.values()]

    def portable(self) -> Portable:
        return Portable(
            {
                _METADATA_FILE if suffix == ".yaml" else f"model{suffix}": pin_file(*file, suffix)
                for suffix, file in self.files.items()
            }
        )

    def open(self, device: Device, precision: Precision, threads: int) -> Detector:
        from pipeline.detectors.exported.letterbox import Letterboxed

        pinned = [pinned_path(sha, s) for s, (_, sha) in self.files.items() if s != ".yaml"]
        processing = Letterboxed(self.spec, self.called, rectangular=device == "cpu")
        if device == "cpu":
            from pipeline.detectors.exported.cpu import open_on_cpu

            return open_on_cpu(pinned, processing, precision, threads)

        from pipeline.detectors.exported.gpu import open_on_gpu

        to_half = precision == "fp16" and not self.outline.half_weights
        return open_on_gpu(pinned[0], processing, threads, to_half=to_half)


def recognises(path: Path) -> bool:
    """Whether `open_export` is the one to open `path`, or to say why it cannot be run."""
    return (
        path.suffix.lower() in (*_CHECKPOINTS, *_OTHER_EXPORTS)
        or (path.is_file() and path.suffix.lower() in (".onnx", ".xml"))
        or (path.is_dir() and path.name.endswith("_openvino_model"))
        or any(xml.with_suffix(".bin").is_file() for xml in _graphs_in(path))
    )


def refuse_unexported(name: str) -> None:
    """Judge by the suffix alone: a checkpoint is a pickle, and is never opened."""
    suffix = PurePath(name).suffix.lower()
    if suffix in (*_CHECKPOINTS, *_OTHER_EXPORTS):
        is_checkpoint = suffix in _CHECKPOINTS
        kind = "a PyTorch checkpoint" if is_checkpoint else "an export in another format"
        checkpoint = shlex.quote(name if is_checkpoint and "://" not in name else "best.pt")
        raise UsageError(
            f"{name} is {kind}, which lookonce does not load. For an Ultralytics model, run "
            f"`yolo export model={checkpoint} format=onnx dynamic=True` and give the .onnx file."
        )


def open_export(path: Path, called: str | None = None) -> ExportedModel:
    """An ONNX file, or an OpenVINO folder or its .xml. Messages name it as `called`."""
    called = called or str(path)
    refuse_unexported(called)
    try:
        if path.is_file() and path.suffix.lower() == ".onnx":
            files = {".onnx": path}
            outline, stored = graphs.read_onnx(path, called)
            described = metadata.parse_literals(stored, called)
        else:
            files = _openvino_files(path, called)
            outline = graphs.read_openvino(files[".xml"], files[".bin"], called)
            described = metadata.read_yaml(files[".yaml"], called)
        spec = metadata.describe(described, outline, called)
        hashed = {suffix: (file.absolute(), file_hash(file)) for suffix, file in files.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {called}: {error.strerror or error}.") from error
    return ExportedModel(called, spec, outline, hashed)


def _openvino_files(path: Path, called: str) -> dict[str, Path]:
    found = [path] if path.is_file() else _graphs_in(path)
    if len(found) != 1:
        raise UsageError(f"{called} holds {len(found)} .xml files. An OpenVINO export has one.")
    [xml] = found
    files = {".xml": xml, ".bin": xml.with_suffix(".bin"), ".yaml": xml.with_name(_METADATA_FILE)}
    if missing := [file.name for file in files.values() if not file.is_file()]:
        raise UsageError(
            f"{called} lacks {' and '.join(missing)}. Give the whole folder that Ultralytics wrote."
        )
    return files


def _graphs_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.xml") if not path.name.startswith(".")]


def cpu_has(flag: str) -> bool:
    described = Path("/proc/cpuinfo")
    return described.exists() and flag in described.read_text()
