"""Each way to give two containers one GPU. The two GPUs are simulated."""

import json

import pytest
import yaml

from tests.cluster.lab import needs_dra, run, verdict
from tests.programs import summary
from tests.testbed import demo
from tests.testbed.cluster import RUNTIME_CLASS, SYSTEM, manifest
from tests.testbed.commands import wait_until
from tests.testbed.node import layout

pytestmark = pytest.mark.cluster

# On the trainer's path, it keeps a probe that has passed from exiting, so that its pod holds the GPU.
HOLD = """
import atexit, os, sys, time
def hold():
    print("holding", flush=True)
    while not os.path.exists("/tmp/go"):
        time.sleep(0.1)
if sys.orig_argv[2:3] == ["probe"]:
    atexit.register(hold)
"""
HOLDING = {
    "env": [{"name": "PYTHONPATH", "value": "/hold"}],
    "mounts": [{"configMapName": "hold", "mountPath": "/hold"}],
}


@needs_dra
def test_the_demos_three_runs(lab, capsys):
    demo.train_under_mps(lab.cluster, lab.namespace)
    demo.train_on_the_cpu(lab.cluster, lab.namespace)
    assert "SIMULATED" in capsys.readouterr().out
    assert {"JobCreated", "Validated", "Completed"} <= {event["reason"] for event in lab.items("events")}
    columns = lab.kubectl("get", "cmt", "pendulum-cpu").stdout.split()
    assert columns[:11] == [
        "NAME",
        "PHASE",
        "REASON",
        "MPS",
        "PROGRESS",
        "AGE",
        "pendulum-cpu",
        "Succeeded",
        "Completed",
        "NotRequested",
        "1000/1000",
    ]
    lab.kubectl("delete", "cmt,jobs", "--all")
    wait_until(lambda: not lab.items("pods"), "the pods to go")
    assert len(lab.items("pvc")) == 2, "results outlive their run"
    lab.cluster.kubectl("label", "namespace", lab.namespace, f"{layout.DRIVER_LABEL}=real")
    demo.fail_closed(lab.cluster, lab.namespace)


def test_the_g1_example_survives_an_eviction_on_null_kernels_and_compiles_only_once(lab):
    walk = yaml.safe_load((demo.EXAMPLES / "g1-walk.yaml").read_text())
    assert "overrides" not in walk["spec"]
    walk["spec"]["pod"] = {"env": [{"name": "SIMULATED_KERNELS", "value": "null"}], "resources": {"limits": {"cpu": 2}}}
    lab.apply(walk)
    running = lab.until("g1-walk", lambda status: status.get("progress", {}).get("iteration"), timeout=900)
    lab.evict(running["status"]["pod"]["name"])
    results = lab.cluster.results(running)

    def compiled():
        files = (file for kind in ("cubin", "ptx") for file in results.parent.glob(f"kernel_caches_*/**/*.{kind}"))
        return {file: file.stat().st_mtime for file in files}

    before = compiled()
    ended = lab.until("g1-walk", phase="Succeeded", timeout=600)
    assert {verdict(ended, kind)[0] for kind in ("MpsValidated", "ReplayIntact")} == {"True"}
    assert (ended["status"]["attempts"], ended["status"]["retries"]) == (2, 0)
    found = summary(results)
    execution = found["runtime_manifest"]["execution"]
    assert all(part["compiled"] and part["cuda_graph"] for part in (execution, *execution["collector"].values()))
    assert 0 < found["resumed_from_iteration"] < found["completed_iterations"]
    # Null kernels compute no measure.
    others = [warning for warning in found["warnings"] if not warning.startswith("the policy has no score")]
    assert (others, (results / "policy.onnx").exists()) == ([], True)
    assert {file.relative_to(results.parent).parts[1] for file in before} >= {"triton", "warp"}
    assert compiled() == before


def two_run_at_once_and_a_third_waits(lab, allocation, shortage):
    lab.apply(manifest("v1", "ConfigMap", "hold", data={"sitecustomize.py": HOLD}))
    lab.apply(*(run(name, probeOnly=True, pod=HOLDING) for name in "ab"))
    for name in "ab":
        lab.until(name, phase="Running", allocation=allocation)
        wait_until(
            lambda name=name: "holding" in lab.kubectl("logs", f"job/{name}", "-c", "trainer").stdout, "the probe"
        )
        # The pod's containers share their processes. One that `exec` starts gets nothing from the stand-in runtime.
        command = "sh", "-c", "grep -hsz ^SIMULATED_GPUS= /proc/[0-9]*/environ; true"
        *shown, _ = lab.kubectl("exec", f"job/{name}", "-c", "trainer", "--", *command).stdout.split("\0")
        assert len(shown) > 2 and {entry.partition("=")[2] for entry in shown} in [{gpu} for gpu in layout.GPUS]
    lab.apply(run("c", probeOnly=True))
    assert shortage in lab.until("c", phase="Pending", reason="Unschedulable")["status"]["message"]
    lab.cluster.restart_kubelet()
    for name in "ab":
        lab.kubectl("exec", f"job/{name}", "-c", "trainer", "--", "touch", "/tmp/go")
    ended = [lab.until(name, phase="Succeeded") for name in "abc"]
    assert {verdict(found, kind)[0] for found in ended for kind in ("MpsValidated", "MpsDaemonReady")} == {"True"}
    assert [found["status"]["attempts"] for found in ended[:2]] == [1, 1], "they outlive a restart of the kubelet"
    first, second = (found["status"]["evidence"]["cudaProcessSharing"] for found in ended[:2])
    assert first["learnerGpuUuid"] != second["learnerGpuUuid"]
    assert first["daemon"] != second["daemon"]


@needs_dra
def test_auto_takes_dra_where_the_device_class_exists(lab):
    two_run_at_once_and_a_third_waits(lab, "dra", "cannot allocate all claims")


@needs_dra
def test_auto_takes_the_device_plugin_where_nvidias_runtime_is_and_a_hardened_toolkit_is_named(without_dra, lab):
    two_run_at_once_and_a_third_waits(lab, "devicePlugin", "Insufficient nvidia.com/gpu")
    assert lab.pods("a")[0]["spec"]["runtimeClassName"] == "nvidia"
    # This runtime ignores NVIDIA_VISIBLE_DEVICES, as a hardened toolkit does.
    lab.cluster.apply(RUNTIME_CLASS, verb="delete")
    lab.cluster.apply(RUNTIME_CLASS | {"handler": "runc"})
    try:
        lab.apply(run("blind", probeOnly=True))
        assert "inContainer" in lab.until("blind", phase="Failed", reason="NoGpu")["status"]["message"]
        wait_until(lambda: lab.pods("blind")[0]["status"]["phase"] == "Failed", "the GPU to be freed")
    finally:
        lab.cluster.apply(RUNTIME_CLASS, verb="delete")


def test_in_container_needs_no_sidecar_and_helm_test_proves_it(reinstalled, lab):
    reinstalled.install("gpu.allocation=inContainer")
    two_run_at_once_and_a_third_waits(lab, "inContainer", "Insufficient nvidia.com/gpu")
    assert "initContainers" not in lab.pods("a")[0]["spec"]
    reinstalled.helm("test", "mpstrain", "-n", SYSTEM)
    assert '"validated": true' in reinstalled.kubectl("logs", "-n", SYSTEM, "mpstrain-test").stdout


def test_a_mistyped_image_gives_its_gpu_back_and_flux_never_takes_a_new_run_for_healthy(reinstalled, lab):
    reinstalled.install("runDefaults.gpuStartSeconds=5")
    typo = run("typo", probeOnly=True, pod={"image": "testbed.invalid/typo"})
    created = lab.kubectl("create", "-ojson", "-f-", input=json.dumps(typo)).stdout
    assert json.loads(created)["status"] == {"observedGeneration": -1}
    lab.until("typo", phase="Failed", reason="StartDeadlineExceeded")
    wait_until(lambda: not lab.pods("typo"), "the GPU to be freed")


@needs_dra
def test_a_node_that_runs_mps_itself_is_kept_off_and_a_dra_quota_is_named(lab):
    node = ("label", "node", layout.NAME)
    lab.cluster.kubectl(*node, "nvidia.com/mps.capable=true")
    try:
        lab.apply(run("kept-off", probeOnly=True))
        assert "node affinity" in lab.until("kept-off", reason="Unschedulable")["status"]["message"]
        lab.kubectl("delete", "cmt", "kept-off")
        lab.apply(
            manifest(
                "v1",
                "ResourceQuota",
                "gpus",
                spec={"hard": {f"{layout.DRA_DRIVER}.deviceclass.resource.k8s.io/devices": 0}},
            )
        )
        lab.apply(run("over-quota", probeOnly=True))
        lab.until("over-quota", reason="QuotaExceeded")
    finally:
        lab.cluster.kubectl(*node, "nvidia.com/mps.capable-")
