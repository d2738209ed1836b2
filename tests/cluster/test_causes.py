"""Whatever keeps a run from starting or ends it, its status gives the true cause."""

import json

import pytest

from mpstrain.api.spec import QUEUE_LABEL
from tests.cluster import admission
from tests.cluster.lab import refused, run, tiny, verdict
from tests.testbed import commands
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster

# Python runs this before any of the trainer's own code, and so before it has a handler for any signal.
SLOW_START = """
import sys, time
if "mps" not in sys.orig_argv:
    print("started", flush=True)
    {}
    time.sleep(600)
"""


def starting_slowly(lab, name, code="pass", **spec):
    pod = lab.module("sitecustomize", SLOW_START.format(code)) | spec.pop("pod", {})
    lab.apply(tiny(name, storage={"ephemeral": True}, pod=pod, **spec))
    lab.until(name, lambda status: "startTime" in status)
    wait_until(lambda: "started" in lab.kubectl("logs", f"job/{name}", "--limit-bytes=99").stdout, "its first line")


def test_a_runs_labels_reach_its_job_and_pods_and_a_policys_refusal_only_waits(lab):
    with admission.demanding_a_label(lab, "batch/jobs", "team"), admission.demanding_a_label(lab, "pods", "team"):
        lab.apply(refused("labelled", {"team": "legs"}), refused("bare"))
        assert "needs team" in lab.until("bare", phase="Pending", reason="JobRefused")["status"]["message"]
        lab.kubectl("label", "cmt", "bare", "team=arms")
        for name in ("labelled", "bare"):
            lab.until(name, reason="InvalidConfig")


def test_an_eviction_for_ephemeral_storage_quotes_the_kubelet_and_is_not_repeated_for_ever(lab):
    limit = {"resources": {"limits": {"ephemeral-storage": "1Mi"}}}
    starting_slowly(lab, "chatty", 'print(("x" * 999 + "\\n") * 3000, flush=True)', pod=limit)
    message = lab.until("chatty", phase="Failed", reason="Evicted")["status"]["message"]
    assert "ephemeral" in message
    assert "1Mi" in message


def test_a_full_volume_ends_a_run_at_once_and_retry_goes_on_once_it_is_larger(lab):
    folder = lab.add_disk("small")
    mount = (*lab.cluster.inside("--mount"), "mount", "-t", "tmpfs")
    commands.run(*mount, "-o", "size=2m", "tmpfs", folder)
    keeps_all = {"algo.save_interval": 5, "training.keep_checkpoints": 20}
    lab.apply(tiny("full", keeps_all, iterations=60, storage={"claimName": "small"}), tiny("whole", iterations=60))
    full = lab.until("full", phase="Failed", reason="StorageFailed")["status"]
    assert (full["attempts"], full["retries"]) == (1, 0)
    for words in ("The claim small is full", f"/runs/{full['output']['path']}", "checkpoints need"):
        assert words in full["message"]

    commands.run(*mount, "-o", "remount,size=200m", "tmpfs", folder)
    retried = lab.plugin("retry", "full").stdout.strip()
    assert f"{full['output']['path']}/{full['output']['lastCheckpoint']}" in lab.plugin("logs", retried, "-f").stdout
    hashes = {lab.until(name, phase="Succeeded")["status"]["output"]["policySha256"] for name in (retried, "whole")}
    assert len(hashes) == 1


def test_a_limit_ranges_refusal_names_the_container_and_the_charts_value(lab):
    lab.apply(manifest("v1", "LimitRange", "bounds", spec={"limits": [{"type": "Container", "min": {"cpu": "50m"}}]}))
    lab.apply(run("probe", probeOnly=True, pod={"resources": {"requests": {"cpu": "50m"}}}))
    message = lab.until("probe", reason="PodRefused")["status"]["message"]
    assert "Container mps must request at least 50m of cpu" in message
    assert "runDefaults.sidecarResources.requests.cpu" in message
    assert "Container trainer" not in message


def test_deleting_in_the_foreground_waits_until_the_gpu_is_free(lab):
    starting_slowly(
        lab,
        "stubborn",
        "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        device="cuda",
        processSharing="none",
        pod={"terminationGracePeriodSeconds": 4},
    )
    lab.kubectl("delete", "cmt", "stubborn", "--cascade=foreground")
    assert not lab.items("jobs,pods")


def test_a_sigterm_before_the_trainer_has_a_handler_is_honoured(lab):
    starting_slowly(lab, "young", pod={"terminationGracePeriodSeconds": 600})
    lab.patch("young", suspend=True)
    status = lab.until("young", phase="Suspended", timeout=100)["status"]
    assert (status["pod"]["exitCode"], status["retries"]) == (143, 0)


def test_a_cause_never_comes_from_a_users_name_and_a_missing_class_is_named(lab):
    lab.apply(
        refused("study", pod={"mounts": [{"configMapName": "quota-study", "mountPath": "/study"}]}),
        refused("classless", storage={"storageClassName": "gold"}),
    )
    assert "quota-study" in lab.until("study", reason="VolumeUnavailable")["status"]["message"]
    status = lab.until("classless", lambda status: '"gold" not found' in status["message"])["status"]
    assert (status["reason"], status["output"]["claimName"] in status["message"]) == ("VolumeUnavailable", True)


@pytest.mark.parametrize("size", [200_000, 1_500_000])
def test_too_large_an_override_is_refused_with_the_limit(lab, size):
    lab.apply(tiny("large", {"env.text": "x" * size}, task="own:task"), verb="create")
    assert "131,071" in lab.until("large", phase="Failed", reason="InvalidSpec")["status"]["message"]
    assert not lab.items("jobs,pvc")


def test_a_queue_label_that_comes_too_late_is_said_to_be_ignored(lab):
    lab.apply(refused("late", suspend=True))
    lab.until("late", phase="Suspended")
    lab.kubectl("label", "cmt", "late", f"{QUEUE_LABEL}=robots")
    found = lab.until("late", lambda status: "QueueLabelApplied" in json.dumps(status["conditions"]))
    assert verdict(found, "QueueLabelApplied") == ("False", "QueueLabelIgnored")


def test_an_unknown_key_is_left_to_a_runs_own_image_and_otherwise_refused_before_a_gpu_is_taken(lab):
    lab.apply(
        refused("newer", overrides={"algo.of_a_later_release": 1}),
        run("typo", task="g1_walk_flat", overrides={"env.action_scael": 1}),
    )
    typo = lab.until("typo", phase="Failed", reason="InvalidSpec")["status"]
    assert ("env.action_scael" in typo["message"], "job" in typo) == (True, False)
    assert lab.until("newer", reason="InvalidConfig")["status"]["pod"]["exitCode"] == 2
    # The plugin's fallback serves a run that has no claim.
    assert "algo.of_a_later_release" in lab.plugin("logs", "newer").stdout
