"""`lookonce train` on Ray Train."""

import os
import signal
import subprocess

import psutil
import pytest

import pipeline
from pipeline.core.errors import UsageError
from pipeline.core.progress import Progress
from pipeline.yolov1.files import open_model_file
from tests.support.results import command, lookonce, table
from tests.support.scenes import labelled_files, put, shard
from tests.support.servers import kill_tree, wait_until
from tests.support.training import SMALL


class KillsAWorker(Progress):
    def __init__(self):
        self.lines = []

    def say(self, message):
        self.lines.append(message)
        if message.startswith("Epoch 3/") and not any("Resuming" in line for line in self.lines):
            family = psutil.Process().children(recursive=True)
            worker = next(
                p
                for p in family
                if p.is_running() and "RayTrainWorker" in p.name() + "".join(p.cmdline())
            )
            os.kill(worker.pid, signal.SIGKILL)


def test_two_workers_stream_from_s3_to_a_model_that_detect_uses(ray_cluster, bucket, detect):
    put(bucket, {f"in/{n}.tar": shard(range(40 * n, 40 * n + 40)) for n in range(3)})
    options = SMALL | {
        "epochs": 8,
        "learning_rate": 0.01,
        "val": put(f"{bucket}/val", labelled_files(range(200, 221))),
    }
    trained = pipeline.train(f"{bucket}/in", f"{bucket}/model", workers=2, **options).model
    scores = table(bucket, "model/ap").groupby("epoch").ap.mean()
    assert trained.card.validation_images == 21 and len(trained.trained_on()) == 120
    assert (
        trained.card.accuracy["fp32"] == pytest.approx(scores.iloc[-1], abs=0.005)
        and scores.iloc[-1] > 0.3
    )
    assert set(table(bucket, "model/losses").term) == {"box", "object", "no_object", "class"}

    run = detect(f"{bucket}/val", f"{bucket}/out", model=f"{bucket}/model", precision="int8")
    assert run.mean_ap() == pytest.approx(trained.card.accuracy["int8"], abs=1e-9)
    with pytest.raises(UsageError, match=r"another training.*epochs"):
        pipeline.train(f"{bucket}/in", f"{bucket}/model", **options | {"epochs": 9})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_killed_worker_or_driver_ends_as_an_undisturbed_run_does(ray_cluster, model, tmp_path):
    put(tmp_path / "in", {"a.tar": shard(range(600), 3)})
    options = {"from_model": model, "recipe": "tuned", "epochs": 30, "views": 3, "name": "same"}
    calm = pipeline.train(tmp_path / "in", tmp_path / "calm", workers=2, **options).model
    killer = KillsAWorker()
    disturbed = pipeline.train(
        tmp_path / "in", tmp_path / "worker", workers=2, progress=killer, **options
    ).model
    assert any("Resuming" in line for line in killer.lines)

    flags = [f"--{name.replace('_model', '')}={value}" for name, value in options.items()]
    arguments = "train", tmp_path / "in", tmp_path / "driver", "--workers=2", *flags
    driver = subprocess.Popen(command(*arguments))
    wait_until((tmp_path / "driver/losses").exists)
    kill_tree(driver)
    assert "Resuming" in lookonce(*arguments, check=True).stderr
    assert calm.id == disturbed.id == open_model_file(tmp_path / "driver").id
