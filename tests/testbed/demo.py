"""`make demo`: three runs on a real cluster, each held to what it should show."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from tests.mps.machine import workstation
from tests.programs import MPSTRAIN, environment, is_clean, summary
from tests.testbed import drivers, lifecycle
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import TestbedError, Unavailable, run, wait_until
from tests.testbed.node import layout

EXAMPLES = REPOSITORY / "docs/examples"


def main():
    with contextlib.ExitStack() as stack:
        try:
            cluster = stack.enter_context(lifecycle.running())
        except Unavailable as reason:
            print(f"The demo {reason}\nIt shows the trainer on its own instead.", flush=True)
            train_without_a_cluster()
            return
        namespaces = {"demo": {}, "demo-real-daemon": {layout.DRIVER_LABEL: "real"}}
        try:
            for name, labels in namespaces.items():
                cluster.add_namespace(name, labels)
            print("\nBoth namespaces enforce the `restricted` Pod Security profile.")
            train_under_mps(cluster, "demo")
            train_on_the_cpu(cluster, "demo")
            fail_closed(cluster, "demo-real-daemon")
            print("\n$ kubectl get cmt --all-namespaces -o wide")
            print(cluster.kubectl("get", "cmt", "--all-namespaces", "-owide").stdout)
        finally:
            cluster.kubectl("delete", "namespace", *namespaces, "--wait=false", check=False)
    print("All three went as they should. No real GPU took part.")


def train_without_a_cluster():
    """Trains under MPS on the simulated GPU, or on the CPU where this machine cannot build that."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        try:
            machine = stack.enter_context(workstation(drivers.simulated_driver())).run_torch("values")
        except Unavailable as reason:
            print(f"\nThere is no simulated GPU here either: {reason}\nTraining on the CPU.", flush=True)
            example, variables = "pendulum-cpu", {}
        else:
            print("\nTraining under MPS, on a SIMULATED GPU. The driver and the MPS daemon are stand-ins.")
            print("$ mpstrain mps start")
            machine.start()
            example, variables = "pendulum-mps", machine.env
        print(f"$ mpstrain train -f docs/examples/{example}.yaml", flush=True)
        training = [*MPSTRAIN, "train", "-f", EXAMPLES / f"{example}.yaml", f"training.log_dir={folder}"]
        expect(subprocess.call(training, env=environment(variables)) == 0, "the training completed")
        if variables:
            evidence = summary(Path(folder))["runtime_manifest"]["cuda_process_sharing"]
            print(yaml.safe_dump({"cuda_process_sharing (simulated GPU)": evidence}, indent=6))
            expect(evidence["validated"], "the trainer proved that MPS was in effect")
        expect(is_clean(Path(folder)), "its replay was intact")
        play(folder)
    print("No real GPU took part.")


def train_under_mps(cluster, namespace):
    print("\n1. Training under MPS, on a SIMULATED GPU. The driver and the MPS daemon are stand-ins.")
    print("   The image's own CUDA build of torch runs on them, and the CPU computes its results.")
    ended = train(cluster, namespace, "pendulum-mps")
    expect(condition(ended, "MpsValidated")["status"] == "True", "MpsValidated is True")
    evidence = ended["status"]["evidence"]["cudaProcessSharing"]
    print(yaml.safe_dump({"status.evidence.cudaProcessSharing (simulated GPU)": evidence}, indent=6))
    expect(evidence["learnerGpuUuid"] == evidence["collectorGpuUuid"], "both processes had one GPU")
    pids = {evidence[name] for name in ("serverPid", "learnerPid", "collectorPid")}
    expect(len(pids) == 3, "the server and both clients have their PIDs in the status")
    execution = summary(cluster.results(ended))["runtime_manifest"]["execution"]
    expect(execution["cuda_graph"] and execution["collector"]["task"]["cuda_graph"], "both replayed CUDA graphs")


def train_on_the_cpu(cluster, namespace):
    print("\n2. Training on the CPU, with no stand-in.")
    train(cluster, namespace, "pendulum-cpu")


def train(cluster, namespace, name):
    ended, seen = follow(cluster, namespace, name)
    expect(ended["status"]["phase"] == "Succeeded", "it succeeded")
    expect(condition(ended, "ReplayIntact")["status"] == "True", "ReplayIntact is True")
    progress = [status["progress"] for status in seen if status["phase"] == "Running" and "progress" in status]
    expect(any(0 < p["iteration"] < p["total"] for p in progress), "its progress showed while it ran")
    play(cluster.results(ended))
    return ended


def fail_closed(cluster, namespace):
    print("\n3. An MPS run against NVIDIA's REAL daemon, with no GPU behind it.")
    ended, _ = follow(cluster, namespace, "pendulum-mps")
    daemon = condition(ended, "MpsDaemonReady")
    print(f"   MpsDaemonReady={daemon['status']} {daemon['reason']}: {daemon['message']}")
    expect(ended["status"]["phase"] == "Failed", "it failed")
    expect("no CUDA-capable device" in daemon["message"], "a condition has the server's own cause")
    expect(not cluster.results(ended).exists(), "nothing was trained")
    wait_until(lambda: not cluster.items("-n", namespace, "pods"), "the pod to go")
    expect(not cluster.items("-n", namespace, "jobs"), "its Job and its pod are gone")


def follow(cluster, namespace, name):
    """Applies an example, and prints its status until it ends. Returns it, and each status that it had."""
    print(f"$ kubectl apply -f docs/examples/{name}.yaml")
    cluster.kubectl("apply", "-n", namespace, "-f", EXAMPLES / f"{name}.yaml")
    started, seen, lines = time.monotonic(), [], []

    def ended():
        found = cluster.get("-n", namespace, "cmt", name)
        if "phase" in (status := found["status"]):
            seen.append(status)
            lines.append(f"{status['phase']:10}{status['reason']:20}{status.get('progress', {}).get('summary', '')}")
            if lines[-2:-1] != lines[-1:]:
                print(f"   {time.monotonic() - started:3.0f} s  {lines[-1]}", flush=True)
            return found if status["phase"] in ("Succeeded", "Failed") else None
        return None

    return wait_until(ended, f"{name} to end", timeout=600, interval=1), seen


def play(folder):
    score = json.loads(run(*MPSTRAIN, "play", folder, "--episodes=20", "--json").stdout)["mean_return"]
    expect(score > -200, f"the policy scores above -200 over 20 episodes: {score:.1f}")


def condition(run_object, kind):
    return next(found for found in run_object["status"]["conditions"] if found["type"] == kind)


def expect(holds, what):
    if not holds:
        raise TestbedError(f"this should hold, and does not: {what}")
    print(f"   ok: {what}", flush=True)
