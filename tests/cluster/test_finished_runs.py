"""What a user can do with a run that has ended and whose pod is gone. The tests share one such run."""

import json
import socket
import subprocess
import urllib.request

import pytest
import yaml

from tests.cluster import admission
from tests.cluster.lab import new_lab, tiny
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until
from tests.testbed.node import layout

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def lab(cluster):
    with new_lab(cluster) as made:
        document = tiny("done", ttlSecondsAfterFinished=0)
        document["metadata"]["labels"] = {"team": "legs"}
        made.apply(document)
        made.until("done", phase="Succeeded")
        wait_until(lambda: not made.items("pods"), "the pod to go")
        yield made


def test_kubectl_lists_it_with_all_by_phase_and_in_wide_columns(lab):
    assert "cudampstraining.mpstrain.dev/done" in lab.kubectl("get", "all", "-oname").stdout
    by_phase = [len(lab.items("cmt", f"--field-selector=status.phase={phase}")) for phase in ("Succeeded", "Running")]
    assert by_phase == [1, 0]
    row = dict(zip(*(line.split() for line in lab.kubectl("get", "cmt", "-owide").stdout.splitlines()), strict=False))
    assert (row["TASK"], row["NODE"], row["RETRIES"], "STEPS/S" in row) == ("pendulum", layout.NAME, "0", True)


def test_its_log_outlives_its_pod_and_the_helper_carries_its_labels(lab):
    with admission.demanding_a_label(lab, "batch/jobs", "team"):
        assert "completed 25 iterations" in lab.plugin("logs", "done").stdout


def test_fetch_works_between_a_limit_ranges_bounds(lab, tmp_path):
    bounds = {"min": {"cpu": "100m", "memory": "128Mi"}, "max": {"cpu": "500m", "memory": "256Mi"}}
    limit_range = manifest("v1", "LimitRange", "bounds", spec={"limits": [{"type": "Container"} | bounds]})
    lab.apply(limit_range)
    try:
        lab.plugin("fetch", "done", "-o", tmp_path)
    finally:
        lab.apply(limit_range, verb="delete")
    assert list(tmp_path.glob("*/run_summary.json"))


def test_a_pruned_helper_image_is_named_at_once_and_another_can_be_used(lab, tmp_path):
    def record(image):
        patch = json.dumps({"status": {"output": {"access": {"image": image}}}})
        lab.kubectl("patch", "cmt/done", "--subresource=status", "--type=merge", "-p", patch)

    record("testbed.invalid/pruned")
    try:
        said = lab.plugin("fetch", "done", "-o", tmp_path, code=1).stderr
        assert "testbed.invalid/pruned" in said
        assert "--helper-image" in said
        lab.plugin("fetch", "done", "-o", tmp_path, "--helper-image", lab.image("mps"))
    finally:
        record(lab.image("mps"))


def test_a_viewer_is_told_which_right_is_missing(lab, tmp_path):
    lab.kubectl("create", "rolebinding", "view", "--clusterrole=view", "--user=viewer")
    config = yaml.safe_load(layout.KUBECONFIG.read_text())
    config["users"][0]["user"]["as"] = "viewer"
    (tmp_path / "config").write_text(json.dumps(config))
    said = lab.plugin("fetch", "done", "-o", tmp_path, "--kubeconfig", tmp_path / "config", code=1).stderr
    assert "may not create jobs, or create pods/exec" in said


def test_retry_trains_on_and_tensorboard_shows_both_runs_the_new_one_live(lab):
    assert "iterations=50" in lab.plugin("retry", "done", code=2).stderr
    longer = lab.plugin("retry", "done", "iterations=40000").stdout.strip()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def steps(name):
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?tag=env_steps&run={name}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
                return [point[1] for point in json.load(answer)]
        except OSError:
            return []

    command = ["kubectl", "mpstrain", "tensorboard", "-l", "team=legs", f"--port={port}", "-n", lab.namespace]
    with subprocess.Popen(command, env=lab.cluster.environment) as board:
        try:
            assert wait_until(lambda: steps("done"), "the finished run's curve")[-1] == 25
            seen = wait_until(lambda: steps(longer), "the live run's curve")
            wait_until(lambda: len(steps(longer)) > len(seen), "the curve to grow")
        finally:
            board.terminate()
    assert (
        f"resuming from /runs/{lab.get('cmt', 'done')['status']['output']['path']}" in lab.plugin("logs", longer).stdout
    )
