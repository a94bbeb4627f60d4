"""The deployment files and the docs' snippets, as far as they can be checked offline."""

import json
import re
import shutil
import subprocess
from fnmatch import fnmatch
from importlib.resources import files

import jsonschema
import pytest
import yaml

from pipeline.cli.app import app
from tests.conftest import require
from tests.support.scenes import put
from tests.support.servers import BIN, ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_launcher_file():
    text = (ROOT / "ray_cluster.yaml").read_text()
    config = yaml.safe_load(text)
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    head, worker = (
        config["available_node_types"][name] for name in (config["head_node_type"], "gpu_spot")
    )
    assert (
        "GPU" not in head["resources"] and worker["resources"]["GPU"] and worker["min_workers"] == 0
    )
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert (
        "RAY_AUTH_MODE=token" in text
        and "LOOKONCE_DEVICE=cuda" in text
        and "AWS_SECRET" not in text
    )


def test_the_launcher_can_start_its_nodes_and_pull_the_image():
    config = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())
    nodes = [node["node_config"] for node in config["available_node_types"].values()]
    workers = [node for node in config["available_node_types"].values() if node.get("max_workers")]
    assert any("InstanceMarketOptions" not in node["node_config"] for node in workers)
    assert config["docker"]["image"].partition("/")[0] in config["initialization_commands"][0]
    assert all(
        source == "~/.ray" or (ROOT / source).is_dir() for source in config["file_mounts"].values()
    )
    for path in re.findall(r"=(/\S+)", " ".join(config["docker"]["run_options"])):
        assert path.rpartition("/")[0] in config["file_mounts"]

    def allowed(action, resource):
        return any(
            action in statement["Action"]
            and any(fnmatch(resource, r) for r in statement["Resource"])
            for name in ("head", "image")
            for statement in json.loads((ROOT / f"infra/iam-{name}.json").read_text())["Statement"]
        )

    region, account = config["provider"]["region"], config["docker"]["image"].partition(".")[0]
    for node in nodes:
        parameter = node["ImageId"].removeprefix("resolve:ssm:")
        assert allowed("ssm:GetParameters", f"arn:aws:ssm:{region}::parameter{parameter}")
        role = f"arn:aws:iam::{account}:role/{node['IamInstanceProfile']['Name']}"
        assert allowed("iam:PassRole", role) == role.endswith("worker")
    for action in ("RunInstances", "CreateTags", "DescribeInstances", "TerminateInstances"):
        assert allowed(f"ec2:{action}", f"arn:aws:ec2:{region}:{account}:instance/i-0")
    assert allowed("ecr:BatchGetImage", f"arn:aws:ecr:{region}:{account}:repository/lookonce")


def test_the_image_passes_hadolint_and_can_start_workers_and_see_gpus():
    require((BIN / "hadolint").exists(), "hadolint is not installed")
    subprocess.run([BIN / "hadolint", ROOT / "infra/Dockerfile"], check=True)
    text = (ROOT / "infra/Dockerfile").read_text()
    for needed in ("openssh-client", "NVIDIA_VISIBLE_DEVICES=all", "CAPABILITIES=compute,utility"):
        assert needed in text


def test_the_cron_job_forbids_overlap_and_waits_for_the_ray_job():
    objects = {
        o["kind"]: o
        for o in yaml.safe_load_all((ROOT / "infra/kubernetes/cronjob.yaml").read_text())
    }
    ray_job = yaml.safe_load((ROOT / "infra/kubernetes/rayjob.yaml").read_text())
    assert objects["CronJob"]["spec"]["concurrencyPolicy"] == "Forbid"
    assert f"rayjob/{ray_job['metadata']['name']}" in str(objects["CronJob"])
    assert (ROOT / ray_job["spec"]["entrypoint"]).is_file()


def test_the_kubernetes_objects_fit_its_schemas():
    from kubernetes_validate import utils

    objects = list(yaml.safe_load_all((ROOT / "infra/kubernetes/cronjob.yaml").read_text()))
    cluster = yaml.safe_load((ROOT / "infra/kubernetes/rayjob.yaml").read_text())["spec"][
        "rayClusterSpec"
    ]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["restartPolicy"] == "Never"
        objects.append({"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]})
    for described in objects:
        assert utils.validate(described, utils.latest_version(), strict=True)


def test_the_iam_policy_can_change_only_the_output():
    for statement in json.loads((ROOT / "infra/iam-policy.json").read_text())["Statement"]:
        if statement["Action"][0].startswith("kms:"):
            assert "kms:ViaService" in statement["Condition"]["StringEquals"]
        elif not set(statement["Action"]) <= {"s3:GetObject", "s3:ListBucket"}:
            assert statement["Resource"] == ["arn:aws:s3:::my-bucket/labels/*"]
        assert not any("*" in action for action in statement["Action"])


def test_the_systemd_units(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd is not installed")
    for unit in (ROOT / "infra/systemd").iterdir():
        put(
            tmp_path,
            {unit.name: re.sub(r"ExecStart=\S+", "ExecStart=/bin/true", unit.read_text()).encode()},
        )
    checked = subprocess.run(
        ["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert checked.returncode == 0 and "lookonce" not in checked.stderr, checked.stderr


def test_the_example_settings_are_accepted():
    from typer.main import get_command

    root = get_command(app)
    parent = root.context_class(root, info_name="lookonce")
    context = root.commands["nightly"].make_context(
        "nightly", ["--config", str(ROOT / "infra/lookonce.toml")], parent
    )
    assert context.params["output"] == "s3://my-bucket/labels"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
