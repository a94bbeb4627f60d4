"""The command as a user meets it: settings, messages and exit statuses."""

import subprocess
import sys

import pytest

import pipeline
from pipeline import cli
from pipeline.core.errors import UsageError
from tests.support.results import lookonce, table
from tests.support.scenes import labelled_files, put, shard


@pytest.fixture
def run(in_process, model, tmp_path, monkeypatch, capsys):
    """Run the command here, in a folder with `in` and `m`. Gives its status and all it printed."""
    put(tmp_path, {"m": model.read_bytes(), "in/a.tar": shard(range(4))})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["lookonce", *line.split()])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, "".join(capsys.readouterr())

    return call


def min_scores(tmp_path, output="out"):
    return (
        table(tmp_path / output, "runs").settings.str.extract(r'"min_score": ([\d.]+)')[0].tolist()
    )


def test_an_embedded_run_prints_its_summary_and_nothing_of_rays(model, tmp_path):
    arguments = (
        "detect",
        put(tmp_path / "in", labelled_files(range(3))),
        tmp_path / "out",
        "--model",
        model,
    )
    first = lookonce(*arguments)
    assert first.returncode == 0, first.stderr
    assert all(line.startswith("Labelling: ") for line in first.stderr.splitlines()), first.stderr
    assert first.stdout.startswith("Labelled 3 images") and "voc07" in first.stdout
    pasted = first.stdout.splitlines()[-1].replace("pd.read", "rows = pd.read")
    exec(pasted, scope := {})
    assert len(scope["rows"]) == 9

    imports = [sys.executable, "-X", "importtime", "-m", "pipeline", *map(str, arguments)]
    again = subprocess.run(imports, capture_output=True, text=True)
    assert again.stdout.startswith("Nothing new: 3 images")
    assert not {"ray", "torch"} & {
        line.split("|")[-1].strip() for line in again.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("detect nowhere out --model m", "nowhere does not exist"),
        ("detect m out --model m", "holds no images"),
        ("detect in out --model in/a.tar", "not a lookonce model"),
        ("detect in m --model m", "m is a file"),
        ("detect in in --model m", "both INPUT and OUTPUT"),
        ("detect ftp://b out --model m", "not supported"),
        ("detect in out --model m --min-score 20", "from 0 to 1"),
        ("detect in out --model m --precision fp16", "GPUs only"),
        ("detect in out --model m --relabel --keep-existing", "Pick one"),
        ("detect in out --model m --labels m", "holds no labels"),
        ("detect in out --config absent.toml", "not a settings file"),
        ("detect in out --model m --classes rde", "Did you mean red"),
        ("forget in a.tar", "holds no results"),
        ("report in", "holds no runs"),
        ("calibrate in t.json", "holds no results"),
        ("export in e --format coco", "holds no results"),
        ("train in model --epochs 0", "above 0"),
        ("models rollback in", "not a registry"),
        ("models import m m d", "error: "),
    ],
)
def test_wrong_requests_get_one_line(line, message, run):
    status, printed = run(line)
    assert status and message in printed and printed.count("\n") == 1
    assert status == 2 or "import" in line


def test_a_gpu_is_refused_where_there_is_none(ray_cluster, model, inputs, out):
    with pytest.raises(UsageError, match="no GPU"):
        pipeline.detect(put(inputs, labelled_files([0])), out, model=model, device="cuda")


def test_an_unfinished_shard_is_named_and_exits_1(run, tmp_path):
    put(tmp_path, {"in/\x1b[2Jcut.tar": b"cut"})
    status, printed = run("detect in out --model m")
    assert status == 1 and "Labelled 4 images" in printed and "\\x1b[2Jcut.tar is cut" in printed


def test_flags_beat_variables_which_beat_the_file(run, tmp_path, monkeypatch):
    settings = 'input = "in"\r\noutput = "out"\r\nmin_score = 0.1\r\n'
    settings += '[detect]\r\nModel = "m"\r\nmin-score = 0.3'
    put(tmp_path, {"lookonce.toml": f"\ufeff{settings}\r\nkeep_existing = true".encode()})
    assert run("detect")[0] == 0
    monkeypatch.setenv("LOOKONCE_MIN_SCORE", "0.4")
    assert run("detect")[0] == 0
    assert "Labelled 4" in run("detect --min-score 0.5 --relabel")[1]
    assert min_scores(tmp_path) == ["0.3", "0.4", "0.5"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("min_scor = 1", "Did you mean min_score"),
        ("[detcet]", "Did you mean detect"),
        ("[train]\nmin_score = 1", "under [train]"),
        ('workers = "many"', "workers is wrong"),
        ("workers = 1.5", "workers is wrong"),
        ('model = ["a"]', "one value"),
        ("model = ", "not valid TOML"),
    ],
)
def test_wrong_settings_name_the_file(settings, message, run, tmp_path):
    put(tmp_path, {"lookonce.toml": settings.encode()})
    status, printed = run("detect in out")
    assert status == 2 and "lookonce.toml" in printed and message in printed


def test_a_variable_that_lists_names_may_hold_spaces(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKONCE_CLASS_NAMES", "deep red=red, sky blue=blue")
    monkeypatch.setenv("LOOKONCE_CLASSES", "red, blue")
    assert run("detect in out --model m")[0] == 0
    assert set(table(tmp_path / "out", "detections").label) == {"red", "blue"}
    assert '"deep red": "red"' in table(tmp_path / "out", "runs").settings[0]


def test_every_command_in_turn(run):
    for line, expected in [
        ("pack in packed", "Packed 4 images (4 labelled) into 1 shard"),
        ("models promote registry m --val packed --target-precision 0.7", "Version 1 is current"),
        ("models list registry", "current"),
        ("models list", "voc-fast"),
        ("detect packed out --model registry --dry-run", "Would label 1 file"),
        ("nightly --input packed --output out --model registry", "Labelled 4 images"),
        ("calibrate out t.json --target-precision 0.99", "unreachable"),
        ("evaluate out scored --labels packed", "boxes on 4 images"),
        ("export out export --format yolo --review 2", "6 model-labelled boxes on 2 images"),
        ("report scored", "report.html"),
        ("forget out packed --dry-run", "Would forget 4 images of 1 file"),
        ("forget out *.tar", "Forgot 4 images"),
    ]:
        status, printed = run(line)
        assert status == 0 and expected in printed, printed


def test_the_lower_packages_import_without_what_a_gpu_machine_may_lack():
    """Nor does any of them change a warning filter."""
    program = """if True:
        import importlib, pkgutil, sys, warnings, pipeline
        def refuse_ours(*_arguments, **_options):
            assert not sys._getframe(1).f_globals["__name__"].startswith("pipeline.")
        warnings.filterwarnings = warnings.simplefilter = refuse_ours
        absent = "ray boto3 pydantic openvino pycocotools transformers nncf onnxruntime av obstore"
        sys.modules |= dict.fromkeys(absent.split())
        skipped = "distributed __main__ storage.s3 detectors.int8 quiet_openvino".split()
        skipped += "exported.cpu exported.gpu exported.letterbox quiet_onnxruntime".split()
        skipped += "hub.owl_graph hub.owl_int8 storage.clouds storage.web".split()
        skipped += "video.container video.index video.decoding".split()
        for module in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
            if not any(name in module.name for name in skipped):
                importlib.import_module(module.name)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
