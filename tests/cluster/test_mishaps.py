"""What happens to runs in the field."""

import json
from datetime import datetime, timedelta

import pytest

from tests.cluster.admission import injected
from tests.cluster.lab import needs_dra, refused, run, tiny, verdict
from tests.programs import summary
from tests.testbed.cluster import SYSTEM, manifest
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster

ODD = ['it\'s "quoted"', "two\nlines: yes", "{{ 7 * 7 }}", "$(HOME) $$ $(", "no", "é😀\x85\u2028", "--help"]
ECHO = """
import json, os
def task(context, **options):
    variables = {k: v for k, v in os.environ.items() if k.startswith("ODD")}
    print("GOT", json.dumps([options["text"], variables]), flush=True)
"""
GREEDY = """
from mpstrain.tasks.pendulum import Pendulum
import time
class Greedy(Pendulum):
    def step(self, action):
        time.sleep(0.05)
        self.hoard = [b"x" * 2**26 for _ in range(99)] if self.state["clock"] == 40 else None
        return super().step(action)
"""


def test_an_evicted_deleted_and_suspended_run_ends_with_the_same_hash_and_no_retry(lab):
    settings = {"iterations": 4000, "overrides": {"algo.save_interval": 0}, "backoffLimit": 0}
    lab.apply(tiny("cut", **settings))

    def training_anew(attempt):
        done = lab.get("cmt", "cut").get("status", {}).get("progress", {}).get("iteration", 0)
        found = lab.until(
            "cut",
            lambda status: status.get("progress", {}).get("iteration", 0) > done,
            attempts=attempt,
            phase="Running",
        )
        return found["status"]["pod"]["name"]

    training_anew(1)
    lab.patch("cut", suspend=True)
    suspended = lab.until("cut", phase="Suspended")
    assert (verdict(suspended, "Suspended")[0], verdict(suspended, "ReplayIntact")[0]) == ("True", "True")
    assert (lab.cluster.results(suspended) / suspended["status"]["output"]["lastCheckpoint"]).is_dir()
    lab.patch("cut", suspend=False)
    lab.evict(training_anew(2))
    assert "waits before" in lab.until("cut", reason="BackingOff")["status"]["message"]
    lab.kubectl("delete", "pod", training_anew(3), "--wait=false")
    lab.apply(tiny("whole", **settings))
    whole, cut = (lab.until(name, phase="Succeeded") for name in ("whole", "cut"))
    assert (cut["status"]["attempts"], cut["status"]["retries"], "lastFailure" in cut["status"]) == (4, 0, False)
    assert cut["status"]["output"]["policySha256"] == whole["status"]["output"]["policySha256"]
    assert 0 < summary(lab.cluster.results(cut))["resumed_from_iteration"] < 4000


def test_an_oom_kill_is_named_with_the_last_progress_and_too_large_a_replay_is_refused_up_front(lab):
    limited = {"resources": {"limits": {"memory": "1Gi"}}, "shmSize": "64Mi"}
    lab.apply(
        tiny("greedy", task="own:Greedy", iterations=99, backoffLimit=0, pod=lab.module("own", GREEDY) | limited),
        tiny("large", {"algo.replay_buffer_n": 10**7}, iterations=10**7, pod=limited),
    )
    killed = lab.until("greedy", phase="Failed", reason="OOMKilled")["status"]
    assert f"at iteration {killed['progress']['iteration']} of 99" in killed["message"]
    assert killed["progress"]["iteration"] > 0
    large = lab.until("large", phase="Failed", reason="InsufficientMemory")["status"]
    assert "needs at least 1,734," in large["message"]
    assert (large["attempts"], large["retries"]) == (1, 0)


def test_the_g1_trains_and_an_update_compiles_in_the_restricted_pod_with_no_network(lab):
    small = {
        "algo.algo_params.use_compile": True,
        "algo.algo_params.actor_layers": [8],
        "algo.algo_params.critic_layers": [8],
    }
    longest = "g" * 63
    lab.apply(
        tiny(
            longest,
            small,
            task="g1_walk_flat",
            pod={"shmSize": "64Mi", "runAsUser": 1234, "resources": {"limits": {"cpu": 2}}},
        )
    )
    done = lab.until(longest, phase="Succeeded", timeout=600)
    assert summary(lab.cluster.results(done))["runtime_manifest"]["execution"]["compiled"]


def test_odd_text_reaches_the_container_as_it_was_stored(lab):
    own, variables = lab.module("own", ECHO), {f"ODD{i}": text for i, text in enumerate(ODD)}
    own["env"] += [{"name": name, "value": text} for name, text in variables.items()]
    lab.apply(
        refused("odd", task="own:task", overrides={"env.text": " ".join(ODD)}, pod=own | {"annotations": variables})
    )
    lab.until("odd", phase="Failed", reason="InvalidTask")
    said = lab.kubectl("logs", "job/odd").stdout.partition("GOT ")[2].partition("\n")[0]
    assert json.loads(said) == [" ".join(ODD), variables]
    assert lab.pods("odd")[0]["metadata"]["annotations"].items() >= variables.items()


@needs_dra
def test_a_pod_refused_by_quota_or_pod_security_goes_on_once_that_is_lifted(lab):
    lab.apply(manifest("v1", "ResourceQuota", "none", spec={"hard": {"pods": 0}}))
    lab.apply(refused("held"))
    held = lab.until("held", reason="QuotaExceeded")
    assert (verdict(held, "Started"), "exceeded quota: none" in held["status"]["message"]) == (
        ("False", "QuotaExceeded"),
        True,
    )
    with injected(lab, as_root=True):
        lab.until("held", reason="PodSecurity")
        lab.kubectl("delete", "resourcequota", "none")
    lab.until("held", phase="Failed", reason="InvalidConfig")


@needs_dra
def test_an_injected_container_that_never_exits_does_not_hold_the_gpu(lab):
    with injected(lab, as_root=False):
        lab.apply(run("meshed", probeOnly=True, pod={"terminationGracePeriodSeconds": 2}))
        lab.until("meshed", phase="Running")
    assert [container["name"] for container in lab.pods("meshed")[0]["spec"]["containers"]] == ["trainer", "proxy"]
    assert verdict(lab.until("meshed", phase="Succeeded"), "MpsValidated")[0] == "True"
    wait_until(lambda: not lab.items("pods,resourceclaims"), "the GPU to be freed")


def test_both_deadlines_end_a_run_that_cannot_start_and_say_why(lab):
    lab.apply(
        refused("no-image", startDeadlineSeconds=3600, pod={"image": "testbed.invalid/absent"}),
        refused("no-claim", storage={"claimName": "absent"}),
    )
    lab.until("no-image", reason="ImageUnavailable")
    lab.until("no-claim", reason="VolumeUnavailable")
    lab.patch("no-image", startDeadlineSeconds=1)
    lab.patch("no-claim", activeDeadlineSeconds=1)
    assert (
        "testbed.invalid/absent"
        in lab.until("no-image", phase="Failed", reason="StartDeadlineExceeded")["status"]["message"]
    )
    lab.until("no-claim", phase="Failed", reason="DeadlineExceeded")
    wait_until(lambda: not lab.items("pods"), "the pods to go")


def test_a_deleted_job_never_trains_twice_and_a_ttl_fires_across_an_operator_restart(lab):
    lab.apply(
        run("done", probeOnly=True),
        run("brief", probeOnly=True, ttlSecondsAfterFinished=12),
        refused("waiting", suspend=True),
    )
    lab.until("waiting", phase="Suspended")
    before = [lab.until(name, phase="Succeeded")["status"] for name in ("done", "brief")]
    lab.kubectl("delete", "jobs", "done", "waiting")
    lab.until("waiting", phase="Failed", reason="JobDeleted")
    lab.cluster.kubectl("delete", "pods", "-n", SYSTEM, "-l", "app.kubernetes.io/name=mpstrain-operator")
    wait_until(lambda: not lab.items("jobs,pods"), "the TTL")
    lab.cluster.wait_for_operator()
    assert [lab.get("cmt", name)["status"] for name in ("done", "brief")] == before
    (deletion,) = (
        e for e in lab.cluster.audit(lab.namespace) if e["verb"] == "delete" and e["objectRef"].get("name") == "brief"
    )
    due = datetime.fromisoformat(before[1]["completionTime"]) + timedelta(seconds=12)
    assert datetime.fromisoformat(deletion["requestReceivedTimestamp"]) >= due
