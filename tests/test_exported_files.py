"""Reading an export's description, and refusing what cannot be run."""

import shutil
import subprocess
import sys

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from pipeline.core.errors import UsageError
from pipeline.core.pictures import EncodedPicture
from pipeline.detectors.catalogue import open_model
from pipeline.detectors.exported import open_export
from pipeline.detectors.exported.graphs import read_onnx
from tests.support.exported_models import ODD_NAMES, RUNNABLE
from tests.support.scenes import scene

pytest_plugins = ["tests.support.exported_models"]


def edited(source, destination, **metadata):
    """A copy with other metadata. None removes an entry."""
    model = onnx.load(source)
    merged = {entry.key: entry.value for entry in model.metadata_props} | metadata
    helper.set_model_props(model, {k: v for k, v in merged.items() if v is not None})
    onnx.save(model, destination)
    return destination


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name.endswith(".onnx")])
def test_an_onnx_file_reads_as_with_its_own_library(exports, name):
    model, (outline, metadata) = onnx.load(exports / name), read_onnx(exports / name, name)
    assert metadata == {entry.key: entry.value for entry in model.metadata_props}
    assert outline.operations == {node.op_type for node in model.graph.node}
    assert [*outline.inputs, *outline.outputs] == [
        tuple(axis.dim_value or None for axis in port.type.tensor_type.shape.dim)
        for port in (*model.graph.input, *model.graph.output)
    ]
    assert (outline.is_int8, outline.half_weights) == ("int8" in name, "half" in name)


def test_describing_an_export_imports_no_engine(exports):
    program = (
        "import sys; from pipeline.detectors.catalogue import open_model\n"
        "for path in sys.argv[1:]: open_model(path).pin()\n"
        "assert not {'torch', 'openvino', 'onnx', 'onnxruntime', 'cv2'} & set(sys.modules)"
    )
    paths = exports / "v8.onnx", exports / "26_openvino_model"
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


def test_classes_and_identity_come_from_the_content(exports, tmp_path):
    for name in ("26-dynamic.onnx", "26_openvino_model", "26_openvino_model/yolo26.xml"):
        model = open_model(exports / name)
        assert (model.classes, model.input_size, model.id[:7]) == (ODD_NAMES, 160, "yolo26-")
    original = exports / "v8.onnx"
    renamed = shutil.copy(original, tmp_path / "Best (1).ONNX")
    swapped = edited(original, tmp_path / "b.onnx", names="{0: 'green', 1: 'red'}")
    assert open_model(renamed).id == open_model(original).id != open_model(swapped).id


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows_is_the_same_model(exports, tmp_path, encoding):
    folder = shutil.copytree(exports / "26_openvino_model", tmp_path / "renamed")
    text = (folder / "metadata.yaml").read_text().replace("'no'", "no").replace("'007'", "007")
    (folder / "metadata.yaml").write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))
    (folder / "._yolo26.xml").write_bytes(b"\0")
    assert open_model(folder).id == open_model(exports / "26_openvino_model").id


def test_a_name_listed_twice_is_one_class(exports, tmp_path):
    names = "['crane', 'crane', 'blue']"
    model = open_model(edited(exports / "11-dynamic.onnx", tmp_path / "a.onnx", names=names))
    model.pin()
    picture = EncodedPicture((exports / "photos/wide.jpg").read_bytes())
    [result] = model.open("cpu", "fp32", 1).predict([picture], 0.01)
    assert (model.classes, set(result.detections.classes)) == (("crane", "blue"), {0, 1})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seg.onnx", r"'segment'.* gives \[1, 37, 525\], \[1, 32, 40, 40\]"),
        ("pose.onnx", "'pose'"),
        ("obb.onnx", r"'obb'.* gives \[1, 6, 525\]"),
        ("cls.onnx", "'classify'"),
        ("rtdetr.onnx", "RT-DETR"),
    ],
)
def test_other_kinds_of_network_are_refused(exports, name, message):
    with pytest.raises(UsageError, match=message):
        open_model(exports / name)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"task": None, "imgsz": None}, r"lacks the metadata.*task, imgsz.* gives \[1, 6, 525\]"),
        ({"names": "['a', 'b', 'c']"}, r"layout.* gives \[1, 6, 525\].*\[batch, 7, places\]"),
        ({"end2end": "True"}, "layout"),
        ({"names": "{1: 'a', 2: 'b'}"}, "numbered from 0"),
        ({"names": "open('ran', 'w')"}, "cannot be read"),
        ({"names": "[" * 100_000}, "cannot be read"),
        ({"imgsz": "640"}, "cannot be read"),
        ({"stride": "0"}, "cannot be read"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(exports, tmp_path, monkeypatch, metadata, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        open_model(edited(exports / "v8.onnx", tmp_path / "a.onnx", **metadata))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("columns", "message"), [(6, "not a class number"), (5, r"\[\?, 2, 5\]")])
def test_a_layout_that_shows_only_when_run_is_refused(exports, tmp_path, columns, message):
    model = onnx.load(exports / "v8.onnx")
    halves = helper.make_tensor(
        "halves", onnx.TensorProto.FLOAT, [1, 2, columns], [0.5] * 2 * columns
    )
    model.graph.node.append(helper.make_node("Constant", [], ["rows"], value=halves))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("rows", 1, ["n", "k", "c"]))
    onnx.save(model, tmp_path / "a.onnx")
    opened = open_model(tmp_path / "a.onnx")
    opened.pin()
    with pytest.raises(UsageError, match=message):
        list(opened.open("cpu", "fp32", 1).predict([EncodedPicture(scene(0).png())], 0.1))


@pytest.mark.parametrize("name", ["best.pt", "s3://bucket/BEST.PT", "best.engine"])
def test_a_checkpoint_is_refused_with_the_export_command(name):
    with pytest.raises(UsageError, match=r"`yolo export model=best\.pt format=onnx"):
        open_model(name)


@pytest.mark.parametrize("name", ["yolo26.xml", "yolo26.bin", "metadata.yaml"])
def test_a_folder_that_is_not_whole_is_refused(exports, tmp_path, name):
    folder = shutil.copytree(exports / "26_openvino_model", tmp_path / "a_openvino_model")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(UsageError, match=r"cut short|metadata"):
        open_model(folder)
    (folder / name).unlink()
    with pytest.raises(UsageError, match=f"lacks {name}|0 .xml files"):
        open_model(folder)


@given(kept=st.floats(0, 0.999), junk=st.binary(max_size=40))
def test_an_onnx_file_that_is_cut_short_is_refused(exports, tmp_path_factory, kept, junk):
    data, path = (exports / "v8.onnx").read_bytes(), tmp_path_factory.getbasetemp() / "cut.onnx"
    path.write_bytes(data[: int(kept * len(data))] + junk)
    with pytest.raises(UsageError, match="cut short"):
        open_export(path)


@pytest.mark.parametrize(
    ("name", "device", "asked", "expected"),
    [
        ("v8.onnx", "cpu", "auto", "^fp32$"),
        ("v8.onnx", "cuda", "auto", "^fp16$"),
        ("v8.onnx", "cpu", "int8", "not an int8 export"),
        ("v8.onnx", "cuda", "bf16", "fp16 or fp32"),
        ("v8-half.onnx", "cuda", "fp32", "is an fp16 export"),
        ("v8-int8.onnx", "cuda", "auto", "CPUs only"),
        ("26_openvino_model", "cuda", "auto", "CPUs only"),
        ("v8_int8_openvino_model", "cpu", "auto", "^int8$"),
        ("v8_int8_openvino_model", "cpu", "fp32", "is an int8 export"),
    ],
)
def test_precision_follows_the_file(exports, name, device, asked, expected):
    model = open_model(exports / name)
    if expected.startswith("^"):
        assert f"^{model.choose_precision(device, asked)}$" == expected
    else:
        with pytest.raises(UsageError, match=expected):
            model.choose_precision(device, asked)
